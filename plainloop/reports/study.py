"""The findings on one run: its first evaluation against the model to use and against the latest, and every curve."""

import math
from collections import defaultdict
from functools import partial

from plainloop.evaluation.metric import Metric, judges_output
from plainloop.evaluation.scoreboard import GroupKey
from plainloop.reports.baselines import Answers
from plainloop.reports.bootstrap import UNBOUNDED, Column, margin, read_columns
from plainloop.reports.classes import Tally
from plainloop.reports.cuts import CutRows
from plainloop.reports.runs import Run
from plainloop.reports.thresholds import by_threshold
from plainloop.reports.verdict import DRAWS, Comparison, Findings, Key, SetRows, find_cuts
from plainloop.training.progress import BestScore, Progress

CURVE_DRAWS = 100  # For the bands around curves.
MOST_GROUP_CURVES = 40


def study_run(run: Run) -> Findings:
    findings = Findings(run=run, key=run.deciding_score())
    findings.lead = _leading_score(run, findings.key)
    findings.best_step = _best_step(run, findings.key)
    led = [step for step, _ in run.curve(findings.lead)] if findings.lead else []
    # The best of many steps has a lucky score, so its intervals are wider.
    tail = min(0.025, 0.04 / max(len(led) - 1, 1))
    for name, steps in run.steps.items():
        is_at_best = findings.best_step in led[1:] and findings.best_step in steps
        findings.steps[name] = step = findings.best_step if is_at_best and findings.best_step else steps[-1]
        _study_set(run, name, findings, tail)
        findings.caveats[name] = run.caveats(name, step)
        if steps[0] != 0 and len(steps) > 1:
            findings.notes.append(f"{name} was not evaluated at step 0, so step {steps[0]} is the baseline.")
    if run.config.eval.threshold is not None:
        findings.notes.append(f"Classes are predicted with eval.threshold: {run.config.eval.threshold}.")
    findings.notes += run.code_notes()
    return findings.judge(tail)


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


def _study_set(run: Run, name: str, findings: Findings, tail: float) -> None:
    steps, described, lead = run.steps[name], findings.steps[name], findings.lead
    rows, metrics = SetRows(run, name, steps[0]), run.metrics(name)
    drawn = sorted(rows.members, key=lambda group_key: -len(rows.members[group_key]))
    if len(steps) > 1 and len(drawn) > MOST_GROUP_CURVES + 1:
        drawn = drawn[: MOST_GROUP_CURVES + 1]
        findings.notes.append(f"{name}: curves are drawn for the {MOST_GROUP_CURVES} largest groups.")
    led = [step for step, _ in run.curve(lead)] if lead and lead[0] == name else []
    ends = [led[0], described if described in led else led[-1]] if led else []  # The headline's two evaluations.
    tallies = {steps[0]: Tally(), described: Tally()}
    cuts = {step: CutRows() for step in ends}
    kept: dict[str, dict[int, Column]] = defaultdict(dict)  # By metric: its first, the described and its latest.
    for step in steps:
        lines = run.predictions(name, step)
        lines = tallies[step].watch(lines) if step in tallies else lines
        lines = cuts[step].watch(lines) if step in cuts else lines
        if ends and step == ends[1]:
            findings.answers = Answers()
            lines = findings.answers.watch(lines)
        for key, column in read_columns(lines).items():
            _add_to_curves(findings, rows, key, metrics[key], column, step, drawn)
            wanted = {min(kept[key], default=step), described, *ends}
            kept[key] = {at: own for at, own in kept[key].items() if at in wanted} | {step: column}

    for key, columns in kept.items():
        first, last = min(columns), max(columns)
        is_earlier = described in columns and first < described < last
        if first < last:
            sides = (columns[first], columns[last]), (first, last)
            findings.comparisons += rows.compare(key, metrics[key], *sides, "latest", only=() if is_earlier else None)
        if is_earlier:
            sides = (columns[first], columns[described]), (first, described)
            findings.comparisons += rows.compare(key, metrics[key], *sides, "best")
    if lead and ends:
        _study_lead(findings, lead, rows, metrics, kept, cuts, tail)
    if table := tallies[described].table(tallies[steps[0]] if len(steps) > 1 else None):
        findings.classes[name] = table
        if len(table.rows) <= 2 and (thresholds := by_threshold(run.predictions(name, described))):
            findings.thresholds[name] = thresholds
            if "average_precision" in metrics:
                *_, second = next(iter(run.predictions(name, described)))["values"]["probabilities"]
                findings.notes.append(f"In {name}, average_precision is of the class '{second}'.")


def _add_to_curves(
    findings: Findings, rows: SetRows, name: str, metric: Metric, column: Column, step: int, drawn: list[GroupKey]
) -> None:
    bounds = column.bounds(metric)
    findings.bounds[rows.name, name] = bounds if findings.bounds.get((rows.name, name), bounds) == bounds else UNBOUNDED
    is_alone = findings.run is not None and len(findings.run.steps[rows.name]) == 1
    for group_key, resampler in rows.resamplers(column).items():
        key = (rows.name, group_key, name)
        if key == findings.key or (group_key in drawn and not rows.misleads(group_key, name)):
            estimate = resampler.estimate(metric, column, DRAWS if is_alone and not group_key else CURVE_DRAWS)
            findings.sizes[key] = estimate.rows
            findings.curves.setdefault(key, []).append((step, estimate.value, margin(estimate.draws, estimate.rows)))


def _study_lead(
    findings: Findings,
    lead: Key,
    rows: SetRows,
    metrics: dict[str, Metric],
    kept: dict[str, dict[int, Column]],
    cuts: dict[int, CutRows],
    tail: float,
) -> None:
    _, group_key, lead_name = lead
    if group_key:  # The answers are those of the whole set.
        findings.answers = None
    if findings.answers:
        findings.baseline = findings.answers.baseline(lead_name, metrics[lead_name])
    if len(cuts) < 2:
        return
    first, last = cuts

    def compare(name: str, left_out: set[int], tail: float) -> Comparison | None:
        before, after = (kept[name][step].without(left_out) for step in (first, last))
        against = "latest" if last == max(kept[name]) else "best"
        found = rows.compare(name, metrics[name], (before, after), (first, last), against, group_key)
        for comparison in found:
            comparison.judge(tail)
        return next(iter(found), None)

    findings.main = compare(lead_name, set(), tail)
    others = [
        name for name in kept if name not in (lead_name, "cut_off", "perplexity") and {first, last} <= kept[name].keys()
    ]
    others = [name for name in others if not rows.misleads(group_key, name)]
    findings.beside = list(filter(None, (compare(name, set(), tail / len(others)) for name in others)))
    compared = rows.resamplers(kept[lead_name][first], kept[lead_name][last]).get(group_key)
    if compared:
        sides, without = [[cuts[first]], [cuts[last]]], partial(compare, lead_name, tail=tail)
        findings.cuts = find_cuts(lead_name, metrics[lead_name], sides, compared.rows, without)
