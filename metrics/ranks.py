"""Retrieval scores, for a task whose `values["rank"]` says where a query's best right passage came, from 1.

If `values["tied"]` others have the same score, `rank` is the last of their places, and the gain is the mean over their
orders. With several right passages, `values["ranks"]` has that pair for each.
"""

import math
from collections.abc import Callable
from typing import Any

from plainloop.evaluation.metric import SHARE, Metric, ratio
from plainloop.record import Record

Ranks = list[list[int]]


def rank_values(ranks: Ranks) -> dict[str, Any]:
    """A row's values, from [rank, tied] for each of its right passages."""
    (rank, tied), *others = ranks = sorted(ranks)
    return {"rank": rank, "tied": tied} | ({"ranks": ranks} if others else {})


def recall_at(k: int) -> Metric:
    """The share of the right passages that are among the first k."""
    return _of_ranks(lambda ranks: _gain(ranks, k, lambda place: 1) / len(ranks))


def ndcg_at(k: int) -> Metric:
    def discount(place: int) -> float:
        return 1 / math.log2(place + 1)

    def ndcg(ranks: Ranks) -> float:
        perfect = [[place, 0] for place in range(1, len(ranks) + 1)]
        return _gain(ranks, k, discount) / _gain(perfect, k, discount)

    return _of_ranks(ndcg)


def mrr_at(k: int) -> Metric:
    def reciprocal_rank(ranks: Ranks) -> float:
        last, tied = ranks[0]
        right = ranks.count(ranks[0])
        orders = math.comb(tied + 1, right)
        # In so many of the orders, the first right passage stands at this place.
        return sum(math.comb(last - place, right - 1) / orders / place for place in _places(last, tied, k))

    return _of_ranks(reciprocal_rank)


def _places(last: int, tied: int, k: int) -> range:
    return range(max(last - tied, 1), min(last, k) + 1)


def _gain(ranks: Ranks, k: int, worth: Callable[[int], float]) -> float:
    return sum(sum(map(worth, _places(last, tied, k))) / (tied + 1) for last, tied in ranks)


def _of_ranks(score: Callable[[Ranks], float]) -> Metric:
    def count(record: Record) -> dict[str, float]:
        ranks = record.values.get("ranks") or [[record.values["rank"], record.values.get("tied", 0)]]
        return {"sum": score(ranks), "n": 1}

    return Metric(count, ratio, bounds=SHARE, reads_text=False)


recall_at_1, recall_at_10, ndcg_at_10, mrr_at_10 = recall_at(1), recall_at(10), ndcg_at(10), mrr_at(10)
