"""Metrics over target tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from plainloop.evaluation.metric import Counts, Metric, per_token, ratio
from plainloop.record import Record

if TYPE_CHECKING:  # Reports use metrics too, and start faster without torch.
    from torch import Tensor


def count_loss(record: Record) -> Counts | None:
    return {"sum": record.loss, "n": record.tokens} if record.tokens else None


loss = Metric(count_loss, ratio, higher_is_better=False, bounds=(-math.inf, math.inf))
perplexity = Metric(count_loss, lambda sums: math.exp(min(ratio(sums), 700)), False, ("tokens",), bounds=(1, math.inf))


def _count_bits(record: Record) -> Counts | None:
    has_bytes = record.tokens and record.values.get("bytes")
    return {"sum": record.loss / math.log(2), "n": record.values["bytes"]} if has_bytes else None


bits_per_byte = Metric(_count_bits, ratio, False, ("tokens",), bounds=(0, math.inf))


@per_token
def token_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.max(dim=-1).indices == targets


@per_token
def top5_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """Copy this for a reduction of your own: logits [tokens, vocabulary] and targets [tokens] to a value per token."""
    return (logits.topk(5, dim=-1).indices == targets[:, None]).any(dim=-1)
