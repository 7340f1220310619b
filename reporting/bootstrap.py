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
from typing import Any

import numpy as np
from scipy import sparse, stats

from metrics.base import Counts, Metric, add_counts

MAX_BLOCKS = 1000
Place = tuple[Any, ...]  # () for the whole set, or (column, value).


@dataclass
class Column:
    """One metric's counts at one evaluation."""

    rows: np.ndarray  # The positions of the rows that have it.
    keys: list[str]
    counts: sparse.csr_array  # [rows, keys]
    listed: list[Counts] | None  # In place of `counts`, for a whole-set metric.


def read_columns(lines: Iterable[dict[str, Any]]) -> dict[str, Column]:
    found: dict[str, tuple[list[int], list[Counts]]] = defaultdict(lambda: ([], []))
    for position, line in enumerate(lines):
        for name, counts in line["counts"].items():
            found[name][0].append(position)
            found[name][1].append(counts)
    columns = {}
    for name, (rows, counted) in found.items():
        keys = {key: place for place, key in enumerate(dict.fromkeys(key for counts in counted for key in counts))}
        values = [value for counts in counted for value in counts.values()]
        if list in set(map(type, values)):
            columns[name] = Column(np.array(rows), [], sparse.csr_array((len(rows), 0)), counted)
            continue
        places, ends = [keys[key] for counts in counted for key in counts], np.cumsum([0, *map(len, counted)])
        matrix = sparse.csr_array((np.array(values, dtype=float), places, ends), shape=(len(rows), len(keys)))
        columns[name] = Column(np.array(rows), list(keys), matrix, None)
    return columns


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
        picks = np.random.default_rng([self.seed, 1]).integers(self.size, size=(draws, self.size))
        picks += np.arange(draws)[:, None] * self.size
        weights = np.vstack([np.ones(self.size), np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)])
        if column.listed is None:
            into_blocks = sparse.csr_array((np.ones(len(present)), (blocks, present)), (self.size, len(column.rows)))
            totals = weights @ (into_blocks @ column.counts)
            sums: Iterable[Counts] = (dict(zip(column.keys, total, strict=True)) for total in totals.tolist())
        else:
            sums = (_join(column.listed, np.repeat(present, times[blocks].astype(int))) for times in weights)
        scores = np.array([_score(metric, total) for total in sums])
        return Estimate(float(scores[0]), len(present), scores[1:])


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
