"""Retrieval scores, for a task whose `values["rank"]` says where a query's one right passage came, from 1."""

import math
from collections.abc import Callable

from plainloop.evaluation.metric import SHARE, Counts, Metric, ratio
from plainloop.record import Record


def recall_at(k: int) -> Metric:
    return _within(k, lambda rank: 1)


def ndcg_at(k: int) -> Metric:
    return _within(k, lambda rank: 1 / math.log2(rank + 1))


def mrr_at(k: int) -> Metric:
    return _within(k, lambda rank: 1 / rank)


def _within(k: int, gain: Callable[[int], float]) -> Metric:
    def count(record: Record) -> Counts:
        rank = record.values["rank"]
        return {"sum": gain(rank) if 1 <= rank <= k else 0, "n": 1}

    return Metric(count, ratio, bounds=SHARE, reads_text=False)
