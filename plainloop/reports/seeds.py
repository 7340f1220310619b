"""Runs that differ only in their seed are one entry. A difference between entries allows for both rows and seeds."""

import math
from os.path import commonprefix
from statistics import fmean, stdev

import numpy as np

from plainloop.reports.bootstrap import MAX_BLOCKS, Estimate
from plainloop.reports.runs import Run

UNTESTED = (
    "Seeds were not tested: this covers the choice of rows only. To test them, repeat each run with another `seed` or "
    "two, and rank them all."
)


def entries_of(runs: list[Run], settings: list[dict[str, str]]) -> list[list[int]]:
    """The runs' indices, grouped. A repeat with the same seed says nothing about seeds, and stands alone."""
    entries: list[list[int]] = []
    others = [{key: value for key, value in own.items() if key != "seed"} for own in settings]
    for index, run in enumerate(runs):
        for entry in entries:
            if others[entry[0]] == others[index] and all(runs[n].config.seed != run.config.seed for n in entry):
                entry.append(index)
                break
        else:
            entries.append([index])
    return entries


def entry_names(entries: list[list[int]], names: list[str]) -> list[str]:
    """lr1-seed0 and lr1-seed1 become lr1-seed*."""
    starred = [names[e[0]] if len(e) == 1 else commonprefix([names[n] for n in e]) + "*" for e in entries]
    return [
        name if starred.count(name) == 1 and name != "*" else f"{names[entry[0]]} and its seeds"
        for name, entry in zip(starred, entries, strict=True)
    ]


def mean_of(estimates: list[Estimate]) -> Estimate:
    draws = np.mean([estimate.draws for estimate in estimates], axis=0)
    return Estimate(fmean(estimate.value for estimate in estimates), estimates[0].rows, draws)


def standard_error(sides: list[list[Estimate]], others: list[list[Estimate]]) -> tuple[float, float]:
    """Of the difference of two entries' means, with its degrees of freedom. `others` serve if neither has two runs.

    Rows and seeds are two random factors. A run's luck on single rows is part of the spread of its seeds, and also of
    the spread over resampled rows, so it is taken out of the second.
    """
    repeated = [side for side in sides if len(side) > 1] or [side for side in others if len(side) > 1]
    degrees = sum(len(side) - 1 for side in repeated)
    share = sum(1 / len(side) for side in sides)
    of_seeds = share * sum(np.var([run.value for run in side]) * len(side) for side in repeated) / degrees
    with np.errstate(all="ignore"):
        of_both = share * sum(np.var(r.draws - mean_of(side).draws) for side in repeated for r in side) / degrees
        of_rows = np.var(mean_of(sides[1]).draws - mean_of(sides[0]).draws)
    if math.isnan(of_rows):
        return math.nan, degrees
    rest, units = max(0.0, of_rows - of_both), max(min(sides[0][0].rows, MAX_BLOCKS) - 1, 1)
    variance = of_seeds + rest
    # As Cochran and Cox weight them. Satterthwaite's degrees give too many verdicts from so few seeds.
    return math.sqrt(variance), variance / (of_seeds / degrees + rest / units) if variance else degrees


def band(curves: list[list[tuple[int, float]]]) -> list[tuple[int, float, float]]:
    """The mean and the standard deviation, at the steps that all have."""
    by_step = list(map(dict, curves))
    steps = [step for step in by_step[0] if all(step in own for own in by_step)]
    each = [[own[step] for own in by_step] for step in steps]
    return [(step, fmean(values), spread(values)) for step, values in zip(steps, each, strict=True)]


def spread(values: list[float]) -> float:
    return stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else 0.0
