"""Retrieval scores, for a task whose `values["rank"]` says where a query's one right passage came, from 1.

If `values["tied"]` others have the same score, `rank` is the last of their places, and the gain is the mean over them.
"""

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
        last, tied = record.values["rank"], record.values.get("tied", 0)
        ranks = range(max(last - tied, 1), min(last, k) + 1)
        return {"sum": sum(map(gain, ranks)) / (tied + 1), "n": 1}

    return Metric(count, ratio, bounds=SHARE, reads_text=False)
