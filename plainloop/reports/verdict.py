"""Better, worse, unchanged or unclear: two evaluations of the same rows, compared for each metric and group."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash
from scipy import stats

from plainloop.evaluation.metric import SHARE, Metric, judges_output
from plainloop.evaluation.results import flat_name
from plainloop.evaluation.scoreboard import GroupKey
from plainloop.labels import OVER_CLASSES, GroupLabels
from plainloop.reports.baselines import Answers, Baseline
from plainloop.reports.bootstrap import UNBOUNDED, Column, Estimate, Resampler, margin
from plainloop.reports.classes import ClassScore, ClassTable
from plainloop.reports.cuts import KINDS, CutRows
from plainloop.reports.runs import Run
from plainloop.reports.seeds import spread

DRAWS = 1000  # For verdicts.
MIN_ROWS = 10  # Fewer are too few to judge.
FALSE_ALARMS = 0.05  # The chance that a report calls any group worse when none is.
Key = tuple[str, GroupKey, str]  # A score: its set, its group and its metric.


@dataclass
class Comparison:
    set: str
    group: dict[str, str | None]
    metric: str
    higher_is_better: bool
    against: str  # The later side: "latest"; "best", if that is an earlier step; or "other run".
    steps: tuple[int, int]
    rows: int
    before: float
    after: float
    difference: float
    draws: np.ndarray = field(repr=False)
    low: float = math.nan
    high: float = math.nan
    verdict: str = ""
    bounds: tuple[float, float] = UNBOUNDED
    runs: tuple[str, str] | None = None  # Those of `before` and `after`, if they are two.
    with_seeds: tuple[float, float] | None = None  # Its standard error over rows and seeds, and degrees of freedom.

    def judge(self, tail: float) -> None:
        half, widest = margin(self.draws, self.rows, tail), self.bounds[1] - self.bounds[0]
        if self.with_seeds:
            half = self.with_seeds[0] * float(stats.t.isf(tail, self.with_seeds[1]))
        self.low, self.high = np.clip([self.difference - half, self.difference + half], -widest, widest).tolist()
        if abs(self.difference) <= 1e-5 * abs(self.before):  # Rounding differs between batch splits.
            self.verdict = "unchanged"
        elif self.rows < MIN_ROWS:
            self.verdict = "too few rows"
        elif math.isnan(half) and not math.isnan(self.difference):
            self.verdict = "not tested"
        elif abs(self.difference) > half:
            self.verdict = "better" if (self.difference > 0) == self.higher_is_better else "worse"
        else:
            self.verdict = "unclear"

    @property
    def key(self) -> Key:
        return self.set, next(iter(self.group.items()), ()), self.metric

    @property
    def is_slight(self) -> bool:
        """Under a point of a share, or under 1% of any other score."""
        return abs(self.difference) < 0.01 * (1 if self.bounds == SHARE else abs(self.before))

    def turned(self) -> "Comparison":
        """The same, seen from the other side."""
        verdict = {"better": "worse", "worse": "better"}.get(self.verdict, self.verdict)
        sides: dict[str, Any] = {"steps": self.steps[::-1], "runs": self.runs and self.runs[::-1]}
        sides |= {"before": self.after, "after": self.before, "low": -self.high, "high": -self.low}
        return replace(self, verdict=verdict, difference=-self.difference, draws=-self.draws, **sides)

    def to_json(self) -> dict[str, Any]:
        values = {key: value for key, value in vars(self).items() if key not in ("draws", "bounds", "with_seeds")}
        values = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
        return values | {"slight": self.is_slight}


@dataclass
class Cuts:
    """How far a limit touched the headline's comparison."""

    rows: int
    counts: tuple[int, int]  # On each side.
    touched: int  # On either.
    rest: Comparison | None  # On the other rows.


@dataclass
class Standing:
    """An entry's rank among several: one run, or those that differ only in their seed."""

    name: str
    run: Run  # The first of its runs.
    value: float  # Their mean.
    settings: dict[str, str]  # Its value of each key on which the runs differ.
    behind: Comparison | None = None  # From the winner to this run.
    runs: list[Run] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # Each run's score.
    names: list[str] = field(default_factory=list)  # And its name.

    @property
    def spread(self) -> float:
        return spread(self.values)


@dataclass
class Findings:
    comparisons: list[Comparison] = field(default_factory=list)
    curves: dict[Key, list[tuple[int, float, float]]] = field(default_factory=dict)  # Step, value and margin.
    notes: list[str] = field(default_factory=list)
    key: Key | None = None  # The score that picks the best model, or ranks the runs.
    main: Comparison | None = None  # The leading score, from the first step to best/'s; or else to the latest.
    best_step: int | None = None
    bounds: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)  # By set and metric.
    sizes: dict[Key, int] = field(default_factory=dict)  # The rows that each score is from.
    classes: dict[str, ClassTable] = field(default_factory=dict)  # By set.
    caveats: dict[str, list[str]] = field(default_factory=dict)  # By set, whatever qualifies its scores.
    ranking: list[Standing] = field(default_factory=list)  # Of several runs, with the winner first.
    run: Run | None = None  # The one run, or the winner.
    lead: Key | None = None  # The score of the headline: one on the model's output, if there is any.
    beside: list[Comparison] = field(default_factory=list)  # That set's other scores, over the steps of `main`.
    answers: Answers | None = None  # The predictions that the leading score is from.
    baseline: Baseline | None = None
    cuts: dict[str, Cuts] = field(default_factory=dict)  # By kind, those that touch the headline's comparison.
    steps: dict[str, int] = field(default_factory=dict)  # By set, the step that is described: best/'s, or the latest.
    thresholds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By set, for two classes.

    def judge(self, tail: float = 0.025) -> "Findings":
        """`tail` is for whole sets. Groups and classes share the chance of a false alarm (Bonferroni)."""
        groups = sum(1 for comparison in self.comparisons if comparison.group and comparison.rows >= MIN_ROWS)
        classes = self.tested_classes
        shared_tail = min(tail, FALSE_ALARMS / max(groups + len(classes) * max(len(self.ranking) - 1, 1), 1))
        for comparison in self.comparisons:
            comparison.judge(shared_tail if comparison.group else tail)
        for row in classes:
            row.fell = row.chance < shared_tail
        return self

    @property
    def has_seeds(self) -> bool:
        return any(len(standing.runs) > 1 for standing in self.ranking)

    @property
    def tested_classes(self) -> list[ClassScore]:
        return [row for table in self.classes.values() for row in table.rows if row.before and row.true >= MIN_ROWS]

    @property
    def overall(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.group]

    @property
    def alarms(self) -> list[tuple[Comparison, str]]:
        """Each group that got worse, with the verdict on its whole set."""
        whole = {(c.set, c.metric, c.runs, c.steps): c.verdict for c in self.overall}
        return [
            (c, whole[c.set, c.metric, c.runs, c.steps]) for c in self.comparisons if c.group and c.verdict == "worse"
        ]

    @property
    def described(self) -> list[Comparison]:
        """Those that end in the model that the page describes: best/, or the winner."""
        if not self.ranking:
            at_best = {c.key for c in self.comparisons if c.against == "best"}
            return [c for c in self.comparisons if c.against == "best" or c.key not in at_best]
        return [c.turned() if c.runs and c.runs[0] == self.ranking[0].name else c for c in self.comparisons]


class SetRows:
    """The rows of one set, and which belong to each group."""

    def __init__(self, run: Run, name: str, step: int) -> None:
        self.name, self.seed, self.labels = name, run.config.seed, GroupLabels()
        members, hashes = defaultdict(list), xxhash.xxh3_64()
        for position, line in enumerate(run.predictions(name, step)):
            hashes.update(line["hash"].encode())
            self.labels.add(line.get("group", {}), line.get("values", {}), line.get("reference"))
            for group_key in [(), *line.get("group", {}).items()]:
                members[group_key].append(position)
        ordered = sorted(members, key=lambda group_key: [(part is None, part) for part in group_key])
        self.members, self.identity = (
            {group_key: np.array(members[group_key]) for group_key in ordered},
            hashes.hexdigest(),
        )

    def resamplers(self, *columns: Column) -> dict[GroupKey, Resampler]:
        """For the rows of each group that have the metric in all these evaluations."""
        have = np.zeros(len(self.members[()]), dtype=int)
        for column in columns:
            have[column.rows] += 1
        shared = {group_key: rows[have[rows] == len(columns)] for group_key, rows in self.members.items()}
        return {group_key: Resampler(rows, self.seed) for group_key, rows in shared.items() if len(rows)}

    def misleads(self, group_key: GroupKey, key: str) -> bool:
        return key in OVER_CLASSES and self.labels.is_one_class(group_key)

    def compare(
        self,
        key: str,
        metric: Metric,
        columns: tuple[Column, Column],
        steps: tuple[int, int],
        against: str,
        only: GroupKey | None = None,
    ) -> list[Comparison]:
        """For every group, or `only` one."""
        bounds = max((column.bounds(metric) for column in columns), key=lambda ends: ends[1] - ends[0])
        comparisons = []
        for group_key, resampler in self.resamplers(*columns).items():
            if group_key == only or (only is None and not self.misleads(group_key, key)):
                before, after = (resampler.estimate(metric, column, DRAWS) for column in columns)
                about = (
                    self.name,
                    dict([group_key] if group_key else []),
                    key,
                    metric.higher_is_better,
                    against,
                    steps,
                )
                comparisons.append(Comparison(*about, after.rows, *_difference(before, after), bounds=bounds))
        return comparisons


def _difference(before: Estimate, after: Estimate) -> tuple[float, float, float, np.ndarray]:
    return before.value, after.value, after.value - before.value, after.draws - before.draws


def name_of(key: Key) -> str:
    """As checkpoint.best has it."""
    return flat_name(key[0], dict([key[1]] if key[1] else []), key[2])


def find_cuts(
    key: str,
    metric: Metric,
    sides: list[list[CutRows]],
    rows: np.ndarray,
    compare_without: Callable[[set[int]], Comparison | None],
) -> dict[str, Cuts]:
    """`sides` has each side's evaluations, and `rows` the positions of those that are compared."""
    found = {}
    reads_answers = judges_output(key, metric) and metric.reads_text
    for kind in KINDS if reads_answers else ["truncated"]:
        first, second = (set(rows.tolist()) & set().union(*(own.rows[kind] for own in side)) for side in sides)
        if touched := first | second:
            found[kind] = Cuts(len(rows), (len(first), len(second)), len(touched), compare_without(touched))
    return found
