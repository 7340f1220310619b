"""A seeded, paired bootstrap over rows, for any metric that is a function of summed counts.

Up to MAX_BLOCKS rows are resampled one by one. More are first dealt at random into that many blocks, which are
resampled in their place: the blocks are independent, so the spread is the same, and the work no longer grows with
the rows. An interval is the estimate plus or minus a Student t multiple of the bootstrap's standard error. That
reaches the far tails that a correction for many groups asks for, where percentiles of the draws would not.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse, stats

from plainloop.evaluation.metric import SHARE, Counts, Metric, add_counts, ratio

MAX_BLOCKS = 1000
UNBOUNDED = (-math.inf, math.inf)


@dataclass
class Column:
    """One metric's counts at one evaluation."""

    rows: np.ndarray  # The positions of the rows that have it.
    keys: list[str]
    counts: sparse.csr_array  # [rows, keys]
    listed: list[Counts] | None  # In place of `counts`, for a whole-set metric.

    def without(self, rows: set[int]) -> "Column":
        kept = np.flatnonzero(~np.isin(self.rows, list(rows)))
        listed = self.listed and [self.listed[number] for number in kept.tolist()]
        return Column(self.rows[kept], self.keys, self.counts[kept], listed)

    def bounds(self, metric: Metric) -> tuple[float, float]:
        """The metric's own; or, if it says nothing and counts so many out of so many on each row, 0 and 1."""
        if metric.bounds is None and metric.score is ratio and self.keys == ["sum", "n"]:
            hits, tries = self.counts.toarray().T
            if ((hits == hits.round()) & (hits >= 0) & (hits <= tries)).all():
                return SHARE
        if metric.bounds == UNBOUNDED and (self.counts.data >= 0).all():  # A loss, unless a task makes its own.
            return 0, math.inf
        return metric.bounds or UNBOUNDED


class _Counts:
    """Rows' counts, flat, as a dict for each would take several times the memory."""

    def __init__(self) -> None:
        self.rows, self.key_indices, self.ends, self.values = list[int](), list[int](), [0], list[Any]()
        self.keys: dict[str, int] = {}
        self.last_names, self.last_indices = tuple[str, ...](), list[int]()

    def add(self, row: int, counts: Counts) -> None:
        self.rows.append(row)
        if (names := tuple(counts)) != self.last_names:  # Most metrics count the same things on every row.
            self.last_names, self.last_indices = names, [self.keys.setdefault(key, len(self.keys)) for key in names]
        self.key_indices += self.last_indices
        self.values += counts.values()
        self.ends.append(len(self.values))

    def column(self) -> Column:
        rows, keys = np.array(self.rows), list(self.keys)
        if list in set(map(type, self.values)):
            listed = [{keys[self.key_indices[n]]: self.values[n] for n in range(*ends)} for ends in pairwise(self.ends)]
            return Column(rows, [], sparse.csr_array((len(rows), 0)), listed)
        parts = np.array(self.values, dtype=float), self.key_indices, self.ends
        return Column(rows, keys, sparse.csr_array(parts, shape=(len(rows), len(keys))), None)


def read_columns(lines: Iterable[dict[str, Any]]) -> dict[str, Column]:
    found: dict[str, _Counts] = defaultdict(_Counts)
    for position, line in enumerate(lines):
        for name, counts in line["counts"].items():
            found[name].add(position, counts)
    return {name: counts.column() for name, counts in found.items()}


@dataclass
class Estimate:
    value: float
    rows: int
    draws: np.ndarray  # The score on each resampling of the rows.


class Resampler:
    """Resamples the same rows in the same way every time, which is what pairs two evaluations."""

    def __init__(self, rows: np.ndarray, seed: int) -> None:
        self.rows, self.seed, self.size = rows, seed, min(len(rows), MAX_BLOCKS)
        self.blocks = np.random.default_rng([seed, 0]).permutation(len(rows)) % self.size

    def estimate(self, metric: Metric, column: Column, draws: int) -> Estimate:
        present = np.searchsorted(column.rows, self.rows).clip(max=len(column.rows) - 1)
        has = column.rows[present] == self.rows
        present, blocks = present[has], self.blocks[has]
        if not len(present):
            return Estimate(math.nan, 0, np.full(draws, math.nan))
        weights = _weights(self.seed, self.size, draws)
        if column.listed is None:
            into_blocks = sparse.csr_array((np.ones(len(present)), (blocks, present)), (self.size, len(column.rows)))
            totals = weights @ (into_blocks @ column.counts)
            sums: Iterable[Counts] = (dict(zip(column.keys, total, strict=True)) for total in totals.tolist())
        else:
            sums = (_join(column.listed, np.repeat(present, times[blocks].astype(int))) for times in weights)
        scores = np.array([_score(metric, total) for total in sums], dtype=float)
        if not metric.has_interval or (column.listed and draws and _misleads(metric, column.listed, present, scores)):
            scores[1:] = math.nan
        return Estimate(float(scores[0]), len(present), scores[1:])


def _misleads(metric: Metric, counts: list[Counts], rows: np.ndarray, scores: np.ndarray) -> bool:
    """A draw holds some rows twice and lacks others. A metric that sets rows against each other is moved by that."""
    value, draws = scores[0], scores[1:][np.isfinite(scores[1:])]
    doubled = _score(metric, _join(counts, np.tile(rows, 2)))
    slack = 0.1 * draws.std() + 1e-9 if len(draws) > 1 else math.inf
    return abs(doubled - value) > 5 * slack or (len(draws) > 1 and abs(draws.mean() - value) > 7 * slack)


@lru_cache(2)
def _weights(seed: int, size: int, draws: int) -> np.ndarray:
    """How often each block is in each draw. The first row holds every block once."""
    picks = np.random.default_rng([seed, 1]).integers(size, size=(draws, size))
    picks += np.arange(draws)[:, None] * size
    return np.vstack([np.ones(size), np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)])


def _join(counts: list[Counts], rows: np.ndarray) -> Counts:
    sums: Counts = {}
    for row in rows.tolist():
        add_counts(sums, counts[row])
    return sums


def _score(metric: Metric, sums: Counts) -> float:
    try:
        return metric.score(sums)
    except (ArithmeticError, ValueError, KeyError):  # A draw can lack a class that the metric needs.
        return math.nan


def margin(draws: np.ndarray, rows: int, tail: float = 0.025) -> float:
    """Half the width of the interval that misses with this probability on each side. NaN if it cannot be known."""
    draws, units = draws[np.isfinite(draws)], min(rows, MAX_BLOCKS)
    if units < 2 or len(draws) < 2:
        return math.nan
    with np.errstate(over="ignore"):
        return float(stats.t.isf(tail, units - 1) * draws.std(ddof=1) * math.sqrt(units / (units - 1)))
