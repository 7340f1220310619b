"""Better, worse, unchanged or unclear: two evaluations of the same rows, compared for each metric and group."""

import math
from collections import defaultdict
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
from plainloop.reports.bootstrap import UNBOUNDED, Column, Estimate, Resampler, margin, read_columns
from plainloop.reports.classes import ClassScore, ClassTable, Tally
from plainloop.reports.runs import Run
from plainloop.reports.seeds import spread
from plainloop.training.progress import BestScore, Progress

DRAWS = 1000  # For verdicts.
CURVE_DRAWS = 100  # For the bands around curves.
MIN_ROWS = 10  # Fewer are too few to judge.
FALSE_ALARMS = 0.05  # The chance that a report calls any group worse when none is.
MOST_GROUP_CURVES = 40
Key = tuple[str, GroupKey, str]  # A score: its set, its group and its metric.


@dataclass
class Comparison:
    set: str
    group: dict[str, str | None]
    metric: str
    higher_is_better: bool
    against: str  # "latest", "best", or "other run"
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
class Standing:
    """An entry's rank among several: one run, or those that differ only in their seed."""

    name: str
    run: Run  # Of several, the one whose score is in the middle.
    value: float  # Their mean.
    settings: dict[str, str]  # Its value of each key on which the runs differ.
    behind: Comparison | None = None  # From the winner to this run.
    runs: list[Run] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # Each run's score.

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

    def judge(self, tail: float = 0.025) -> "Findings":
        """Whole sets get 95% intervals. Groups and classes share the chance of a false alarm (Bonferroni)."""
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
        whole = {(c.set, c.metric, c.runs): c.verdict for c in self.overall if c.against != "best"}
        return [(c, whole[c.set, c.metric, c.runs]) for c in self.comparisons if c.group and c.verdict == "worse"]

    @property
    def latest(self) -> list[Comparison]:
        """Those that end in the latest step, or in the winner."""
        if not self.ranking:
            return [c for c in self.comparisons if c.against != "best"]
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
        """For every group, or `only` one. Against the best step, for the whole set."""
        only = () if only is None and against == "best" else only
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


def study_run(run: Run) -> Findings:
    """The first evaluation against the latest and the best, and every curve. Each predictions file is read once."""
    findings = Findings(run=run, key=run.deciding_score())
    findings.lead = _leading_score(run, findings.key)
    findings.best_step = _best_step(run, findings.key)
    for name, steps in run.steps.items():
        _study_set(run, name, findings)
        findings.caveats[name] = run.caveats(name)
        if steps[0] != 0 and len(steps) > 1:
            findings.notes.append(f"{name} was not evaluated at step 0, so step {steps[0]} is the baseline.")
    findings.notes += run.code_notes()
    return findings.judge()


def _leading_score(run: Run, deciding: Key | None) -> Key | None:
    """That of checkpoint.best, if it judges the output; or else the first that does, on that set before any other."""
    keys: list[Key] = []
    for name in sorted(run.steps, key=lambda name: not deciding or name != deciding[0]):
        own = sorted(run.metrics(name), key=lambda key: key != "reward")  # The sum, before its parts.
        keys += [(name, (), key) for key in own if key != "cut_off"]
    keys = [key for key in [*filter(None, [deciding]), *keys] if run.curve(key)]
    on_output = [key for key in keys if judges_output(key[2], run.metrics(key[0])[key[2]])]
    if run.facts["total_steps"] and deciding:  # Another set may only be watched, as for forgetting.
        on_output = [
            key for key in on_output if key[0] == deciding[0] and len(run.curve(key)) >= len(run.steps[key[0]][:2])
        ]
    return next(iter(on_output or keys), None)


def _best_step(run: Run, key: Key | None) -> int | None:
    """As best/ is picked."""
    if not key or not (curve := run.curve(key)):
        return None
    tie_breaker = "loss" if not (run.config.checkpoint.best or run.facts.get("best_by_loss", True)) else None
    best, progress = BestScore("score", run.metrics(key[0])[key[2]].higher_is_better, tie_breaker), Progress()
    losses = dict(run.curve((key[0], (), "loss")))
    for progress.step, score in curve:
        progress.note_evaluation({"score": score, "loss": losses.get(progress.step, math.inf)}, best)
    return curve[0][0] if progress.best_step is None else progress.best_step


def _study_set(run: Run, name: str, findings: Findings) -> None:
    steps, deciding, lead = run.steps[name], findings.key, findings.lead
    rows, metrics = SetRows(run, name, steps[0]), run.metrics(name)
    drawn = sorted(rows.members, key=lambda group_key: -len(rows.members[group_key]))
    if len(steps) > 1 and len(drawn) > MOST_GROUP_CURVES + 1:
        drawn = drawn[: MOST_GROUP_CURVES + 1]
        findings.notes.append(f"{name}: curves are drawn for the {MOST_GROUP_CURVES} largest groups.")
    tallies = {steps[0]: Tally(), steps[-1]: Tally()}
    kept: dict[Key, dict[str, tuple[int, Column, float]]] = defaultdict(dict)  # The first, latest and best.
    led = [step for step, _ in run.curve(lead)] if lead and lead[0] == name else []
    ends: dict[int, dict[str, Column]] = {}  # The headline's two evaluations.
    if led:
        ends = {led[0]: {}, findings.best_step if findings.best_step in led[1:] else led[-1]: {}}  # type: ignore[dict-item]
    for step in steps:
        lines = run.predictions(name, step)
        if ends and step == max(ends):
            findings.answers = Answers()
            lines = findings.answers.watch(lines)
        for metric_name, column in read_columns(tallies[step].watch(lines) if step in tallies else lines).items():
            if step in ends:
                ends[step][metric_name] = column
            metric, bounds = metrics[metric_name], column.bounds(metrics[metric_name])
            findings.bounds[name, metric_name] = (
                bounds if findings.bounds.get((name, metric_name), bounds) == bounds else UNBOUNDED
            )
            for group_key, resampler in rows.resamplers(column).items():
                key = (name, group_key, metric_name)
                if key != deciding and (group_key not in drawn or rows.misleads(group_key, metric_name)):
                    continue
                estimate = resampler.estimate(metric, column, CURVE_DRAWS if len(steps) > 1 or group_key else DRAWS)
                findings.sizes[key] = estimate.rows
                findings.curves.setdefault(key, []).append(
                    (step, estimate.value, margin(estimate.draws, estimate.rows))
                )
                if not group_key:
                    merit = estimate.value if metric.higher_is_better else -estimate.value
                    _keep(kept[key], (step, column, -math.inf if math.isnan(merit) else merit))

    for (_, _, metric_name), found in kept.items():
        first, before, _ = found["first"]
        for against in ("latest", "best"):
            step, after, _ = found[against]
            if step != first:
                sides = (before, after), (first, step)
                findings.comparisons += rows.compare(metric_name, metrics[metric_name], *sides, against)
    if lead and ends:
        _study_lead(findings, lead, rows, metrics, ends)
    if table := tallies[steps[-1]].table(tallies[steps[0]] if len(steps) > 1 else None):
        findings.classes[name] = table


def _study_lead(
    findings: Findings, lead: Key, rows: SetRows, metrics: dict[str, Metric], ends: dict[int, dict[str, Column]]
) -> None:
    _, group_key, lead_name = lead
    if group_key:  # The answers are those of the whole set.
        findings.answers = None
    if findings.answers:
        findings.baseline = findings.answers.baseline(lead_name, metrics[lead_name])
    if len(ends) < 2:
        return
    (first, before), (last, after) = ends.items()
    for name in [
        name for name in before if (name in after and name not in ("cut_off", "perplexity")) or name == lead_name
    ]:
        if not rows.misleads(group_key, name) or name == lead_name:
            against = "best" if last == findings.best_step else "latest"
            found = rows.compare(name, metrics[name], (before[name], after[name]), (first, last), against, group_key)
            for comparison in found:
                comparison.judge(0.025)
            if name == lead_name:
                findings.main = next(iter(found), None)
            else:
                findings.beside += found


def _keep(kept: dict[str, tuple[int, Column, float]], evaluation: tuple[int, Column, float]) -> None:
    kept["latest"] = evaluation
    kept.setdefault("first", evaluation)
    if evaluation[2] > kept.setdefault("best", evaluation)[2]:  # In a tie the earliest is best, as for best/.
        kept["best"] = evaluation
