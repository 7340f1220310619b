"""A model that gives logits over classes, or other values, for a row or for each of its tokens."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch, pad_inputs
from plainloop.console import say
from plainloop.models.load import Tokenizer
from plainloop.runners.base import Runner
from plainloop.runners.first_token import find_first_token_linears, only_first_tokens
from plainloop.runners.probes import ignores_padding, probe_rows, probing, row_by_row
from plainloop.runners.unpadded import is_as_checked, row_lengths, try_unpadded, without_padding


def text_probe(tokenizer: Tokenizer, pad_id: int, max_length: int, seed: int) -> dict[str, Tensor]:
    texts = map(tokenizer.decode, probe_rows(tokenizer, seed, max_length))
    return pad_inputs([tokenizer(text, truncation=True, max_length=max_length)["input_ids"] for text in texts], pad_id)


class ClassifierRunner(Runner):
    def __init__(
        self,
        model: PreTrainedModel,
        probe: dict[str, Tensor],
        probe_batch: Callable[[int], dict[str, Tensor]] | None,
        pick: Callable[[Any], Tensor] = attrgetter("logits"),
    ) -> None:
        """`probe_batch` makes a padded batch from a seed, if rows are padded. `pick` takes what the task needs."""
        super().__init__(model)
        self.probe, self.probe_batch, self.pick = probe, probe_batch, pick
        self.runs_alone = False
        self.skips_padding = False
        self.first_token_linears: list[Any] = []

    @classmethod
    def for_text(
        cls,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        pad_id: int,
        max_length: int,
        pick: Callable[[Any], Tensor] = attrgetter("logits"),
    ) -> "ClassifierRunner":
        probe_batch = partial(text_probe, tokenizer, pad_id, max_length)
        return cls(model, {name: tensor[:1] for name, tensor in probe_batch(0).items()}, probe_batch, pick)

    def check(self) -> None:
        if self.probe_batch is None:
            return
        with probing(self.model, self.probe) as tolerance:
            self.runs_alone = not ignores_padding(self.model, self.probe_batch, tolerance)
            inputs = {name: tensor.to(self.model.device) for name, tensor in self.probe_batch(0).items()}
            if not self.runs_alone and is_as_checked(self.model, inputs):
                self.skips_padding = try_unpadded(self.model, self._run, self.probe_batch, tolerance)
                self.first_token_linears = find_first_token_linears(self.model, self._run, inputs, tolerance)
        if self.runs_alone:
            self.batches_up_to = 0
            name = type(self.model).__name__
            say(f"Note: in {name}, padding would change a row's result, so rows run one at a time.")

    def logits(self, inputs: dict[str, Tensor], batch: Batch | None = None) -> Tensor:
        """What stands at a position of padding means nothing. The inputs' `batch` saves a wait for a GPU."""
        if self.runs_alone:
            return row_by_row(self._run, inputs)
        if not is_as_checked(self.model, inputs):
            return self._run(inputs)
        if self.skips_padding:
            inputs = without_padding(self.model, inputs, row_lengths(inputs["attention_mask"], batch))
        if self.model.training or torch.is_grad_enabled() or not self.first_token_linears:
            return self._run(inputs)
        with only_first_tokens(self.first_token_linears, inputs):
            return self._run(inputs)

    def logits_of_each(self, parts: list[dict[str, Tensor]], batch: Batch | None = None) -> list[Tensor]:
        """Each token's logits, for inputs of unlike widths. If padding is left out, they share one pass."""
        if not (self.skips_padding and all(is_as_checked(self.model, inputs) for inputs in parts)):
            return [self.logits(inputs, batch) for inputs in parts]
        rows, widths = zip(*(inputs["input_ids"].shape for inputs in parts), strict=True)
        joined = {name: torch.cat([_widened(inputs[name], max(widths)) for inputs in parts]) for name in parts[0]}
        lengths = [length for inputs in parts for length in row_lengths(inputs["attention_mask"], batch)]
        each = self._run(without_padding(self.model, joined, lengths)).split(rows)
        return [logits[:, :width] for logits, width in zip(each, widths, strict=True)]

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        return self.pick(self.model(**inputs)).float()


def _widened(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, width - rows.shape[1]))
