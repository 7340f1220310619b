"""Findings as a page, as JSON, and as a few lines for the terminal."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from plainloop.console import counted, group_name, printable, table
from plainloop.errors import UserError
from plainloop.evaluation.scoreboard import GroupKey
from plainloop.privacy import without_folders
from plainloop.reports import words
from plainloop.reports.headline import headline
from plainloop.reports.plots import COLOURS, chart, chart_together, common_scale
from plainloop.reports.rows import MOST_LISTED, SHOWN_CLASSES, SHOWN_ROWS, Side, pick_rows
from plainloop.reports.runs import Run
from plainloop.reports.samples import latest_groups
from plainloop.reports.seeds import band
from plainloop.reports.study import study_run
from plainloop.reports.verdict import MIN_ROWS, Comparison, Findings, Standing, name_of
from plainloop.reports.views import Viewer
from plainloop.reports.words import number
from plainloop.storage.files import write_text
from plainloop.storage.ownership import is_our_report

MOST_CHARTS = 170  # Of groups, over all sets: a chart takes about 50 ms and 10 kB.
TRAINING_CURVES = {"loss": "training loss", "lr": "learning rate", "tokens_per_second": "tokens per second"}
_OF_SAMPLES = {
    "reward": "reward of the samples",
    "reward_std": "spread of a group's rewards",
    "equal_groups": "share of groups with equal rewards",
    "length": "tokens in a sample",
    "cut_off": "share of samples cut off",
    "turns": "turns in an episode",
    "calls": "calls in an episode",
    "failed_calls": "failed calls in an episode",
    "unjudged": "share of samples that could not be judged",
    "kl": "KL for each token",
}
_LONGEST_WORD = 14
_MOST_WARNED = 4  # Groups and classes of a set that get rows of their own.


def write_report(runs: list[Run], findings: Findings, page: Path) -> None:
    """Writes the page, and the same verdict beside it as JSON. `runs` is one run, or several to compare."""
    for file in (page, page.with_suffix(".json")):
        if file.exists() and not is_our_report(file):
            raise UserError(f"{file} is not one of our reports, and the report needs its name. Move it away.")
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"number": number, "group_name": group_name, "counted": counted, "breakable": _breakable}
    environment.filters["without_folders"] = without_folders
    environment.globals |= {"words": words, "findings": findings, "colours": COLOURS, "most_classes": SHOWN_CLASSES}
    environment.globals |= {"min_rows": MIN_ROWS, "shown_rows": SHOWN_ROWS, "headline": headline(findings)}
    named = {standing.name: standing.run for standing in findings.ranking} or {runs[0].path.name: runs[0]}
    runs = list(named.values())
    names = [name for name in runs[0].steps if all(name in run.steps for run in runs)]
    html = environment.get_template("page.html").render(
        runs=named,
        links={run: _link(run, page) for standing in findings.ranking for run in standing.runs},
        training=_training_charts(_entries(findings, runs)),
        sampled=latest_groups(runs[0]),
        sets=[
            _describe_set(named, findings, name, MOST_CHARTS // len(names), MOST_LISTED // len(names)) for name in names
        ],
    )
    write_text(page, html)
    write_text(page.with_suffix(".json"), json.dumps(_as_json(findings), indent=1, ensure_ascii=False))


def _link(run: Run, page: Path) -> str | None:
    own = run.path / "report.html"
    return quote(Path(os.path.relpath(own, page.parent)).as_posix()) if own.exists() else None


def _breakable(name: str) -> Markup:
    """A long name may then break between its words, and inside one only if that is very long."""
    pieces = re.split(r"(?<=[_/=\s-])", str(name))
    long = Markup('<span class="long">{}</span>')
    return Markup("<wbr>").join(long.format(piece) if len(piece) > _LONGEST_WORD else piece for piece in pieces)


def _entries(findings: Findings, runs: list[Run]) -> list[list[Run]]:
    return [standing.runs for standing in findings.ranking] or [runs]


def _as_json(findings: Findings) -> dict[str, Any]:
    return {
        "format_version": 1,  # Of this file.
        "overall": [comparison.to_json() for comparison in findings.overall],
        "groups": [comparison.to_json() for comparison in findings.comparisons if comparison.group],
        "worse_groups": [comparison.to_json() | {"whole_set": whole} for comparison, whole in findings.alarms],
        "notes": findings.notes,
        "answer": str(headline(findings)),
        "steps": findings.steps,
        "cuts": {
            kind: vars(cuts) | {"rest": cuts.rest and cuts.rest.to_json()} for kind, cuts in findings.cuts.items()
        },
        "chance": findings.baseline and findings.baseline.score,
        "thresholds": findings.thresholds,
        "score": findings.lead and name_of(findings.lead),
        "best_by": name_of(findings.key) if findings.key and findings.main else None,
        "best_step": findings.best_step,
        "caveats": findings.caveats,
        "classes": {name: [row.to_json() for row in table.rows] for name, table in findings.classes.items()},
        "ranking": [
            {
                "run": standing.name,
                "value": standing.value if math.isfinite(standing.value) else None,
                "runs": [run.path.name for run in standing.runs],
                "values": [value if math.isfinite(value) else None for value in standing.values],
                "spread": standing.spread if len(standing.runs) > 1 else None,
                "unfinished": any(run.is_unfinished for run in standing.runs),
                "settings": standing.settings,
                "against_winner": standing.behind and standing.behind.to_json(),
            }
            for standing in findings.ranking
        ],
    }


def _training_charts(entries: list[list[Run]]) -> list[dict[str, Any]]:
    charts = []
    sampled = any(run.facts.get("rolls_out") for runs in entries for run in runs)
    for key, title in ((_OF_SAMPLES if sampled else {}) | TRAINING_CURVES).items():
        each = [band([run.training_curve(key) for run in runs]) for runs in entries]
        lowest = -math.inf if key in ("loss", "reward") else 0
        highest = 1 if key in ("equal_groups", "cut_off", "unjudged") else math.inf
        if max(map(len, each)) > 1:
            charts.append({"title": title, "svg": chart_together(each, (lowest, highest))})
    return charts


def _describe_set(
    named: dict[str, Run], findings: Findings, name: str, most_charts: int, most_listed: int
) -> dict[str, Any]:
    """Details set the model to use beside the first evaluation, or the winner beside the runner-up."""
    (_, run), *others = named.items()
    steps = list(dict.fromkeys([run.steps[name][0], findings.steps.get(name, run.steps[name][-1])]))
    changes = [c for c in findings.described if c.set == name and (not c.runs or c.runs[0] == others[0][0])]
    keys = [key for set_name, key in findings.bounds if set_name == name]
    if not any(value for each in named.values() for _, value in each.curve((name, (), "cut_off"))):
        keys, changes = [key for key in keys if key != "cut_off"], [c for c in changes if c.metric != "cut_off"]
    keys.sort(key=lambda key: (name, (), key) != findings.lead)
    titles = [f"step {step}" for step in steps] if run.facts["total_steps"] else ["output"]
    sides: list[Side] = [[(title, run, step)] for title, step in zip(titles, steps, strict=False)]
    if findings.ranking:
        titles = [standing.name for standing in findings.ranking[1::-1]]
        sides = [_evaluations(standing, name) for standing in findings.ranking[1::-1]]
    earlier, later = sides if len(sides) == 2 else ([], sides[0])
    at_zero = {c.metric for c in changes if not c.group and c.before == c.after == 0}  # These cannot rank rows.
    rows = pick_rows(
        name,
        earlier,
        later,
        sorted(keys, key=at_zero.__contains__),
        _warned(findings, name),
        {key: findings.bounds[name, key] for key in keys},
        most_listed,
    )
    by_metric = []
    for key in keys:
        groups = [change for change in changes if change.group and change.metric == key]
        curves = [curve for curve in findings.curves if curve[1] and curve[::2] == (name, key)]
        most_charts -= len(curves)
        charts = _group_charts(findings, curves, groups) if most_charts >= 0 else []
        by_metric += (
            [{"metric": key, "changes": groups, "curves": curves, "charts": charts}] if groups or curves else []
        )
    return {
        "name": name,
        "titles": titles,
        "rows": run.evaluations(name)[-1]["examples"],
        "changes": [change for change in changes if not change.group],
        "last": {
            c.metric: c for c in findings.overall if c.set == name and c.against == "latest" and c.steps[1] > steps[-1]
        },
        "alone": [(name, (), key) for key in keys if len(findings.curves.get((name, (), key), [])) == 1],
        "charts": [found for key in keys if (found := _whole_chart(list(named.values()), findings, (name, (), key)))],
        "by_metric": by_metric,
        "picked": rows,
        "view": rows and Viewer(run, name, rows).view,
        "file": f"{run.path.name}/predictions/{name}/step-{steps[-1]:06d}.jsonl",
    }


def _evaluations(standing: Standing, set_name: str) -> Side:
    return [(name, run, run.steps[set_name][-1]) for name, run in zip(standing.names, standing.runs, strict=True)]


def _warned(findings: Findings, name: str) -> list[GroupKey]:
    groups = [c.key[1] for c in words.setbacks(findings) if c.set == name and c.group and not c.is_slight]
    classes = (
        [(None, row.name) for row in findings.classes[name].rows if row.fell or row.is_missed]
        if name in findings.classes
        else []
    )
    named = {value for _, value in classes}
    return [*classes, *(group_key for group_key in dict.fromkeys(groups) if group_key[1] not in named)][:_MOST_WARNED]


def _whole_chart(runs: list[Run], findings: Findings, key: tuple[str, GroupKey, str]) -> dict[str, Any] | None:
    bounds = findings.bounds[key[0], key[2]]
    chance = findings.baseline.score if findings.baseline and key == findings.lead else None
    about = {"title": key[2], "has_chance": chance is not None}
    if findings.ranking:
        each = [band([run.curve(key) for run in entry]) for entry in _entries(findings, runs)]
        return about | {"svg": chart_together(each, bounds, chance)} if max(map(len, each)) > 1 else None
    if len(points := findings.curves[key]) < 2:
        return None
    return about | {"svg": chart(points, best=findings.best_step, bounds=bounds, chance=chance), "banded": True}


def _group_charts(findings: Findings, keys: list[Any], changes: list[Comparison]) -> list[dict[str, Any]]:
    if not keys or len(whole := findings.curves[keys[0][0], (), keys[0][2]]) < 2:
        return []
    worse = {change.key for change in changes if change.verdict == "worse" and not change.is_slight}
    bounds = findings.bounds[keys[0][::2]]
    # The interval of a few rows would flatten every other curve.
    spans = [[(s, v, m * (findings.sizes[key] >= MIN_ROWS)) for s, v, m in findings.curves[key]] for key in keys]
    look = (whole, findings.best_step, bounds, common_scale([whole, *spans], bounds))
    return [
        {
            "title": group_name(dict([key[1]])),
            "svg": chart(findings.curves[key], "#b3261e" if key in worse else COLOURS[0], *look),
        }
        for key in keys
    ]


def summarize(findings: Findings) -> str:
    said = headline(findings)
    lines = [printable(f"{said.title}. {said.sentence}"), *(printable(f"- {caveat}") for caveat in said.caveats)]
    if findings.ranking:
        lines.append(table(_ranking_table(findings)))
    elif findings.overall:
        lines.append(table(_verdict_table(findings)))
    else:
        lines += _scores_alone(findings)
    worse = printable(f"{findings.ranking[0].name} is worse") if findings.ranking else "Worse"
    notes = [f"{worse}{', slightly' * c.is_slight}: {words.setback(c)}" for c in words.setbacks(findings)]
    notes += [f"{worse}: {sentence}." for sentence in words.fallen_classes(findings)]
    notes = notes if len(notes) <= 8 else [*notes[:7], f"{worse}: {len(notes) - 7} more, on the page."]
    missed = f"Missed by {findings.run.path.name}" if findings.ranking and findings.run else "Missed"
    notes += [f"{missed}: {sentence}." for sentence in words.missed_classes(findings)]
    notes += [f"Note: in {name}, {text}." for name, texts in findings.caveats.items() for text in texts]
    return "\n".join([*lines, *map(printable, notes + findings.notes)])


def _scores_alone(findings: Findings) -> list[str]:
    scores = [
        [key[0], key[2], number(points[-1][1]), words.interval(findings, key)]
        for key, points in findings.curves.items()
        if not key[1]
    ]
    return [table([["set", "metric", "score", "95% interval"], *scores])] if scores else []


def _with_interval(change: Comparison) -> str:
    span = "" if math.isnan(change.low) else f" [{number(change.low, '+')}, {number(change.high, '+')}]"
    return number(change.difference, "+") + span


def _verdict_table(findings: Findings) -> list[list[Any]]:
    rows: list[list[Any]] = [["set", "metric", "steps", "before", "after", "difference [95% interval]", "verdict"]]
    for c in sorted(findings.overall, key=lambda c: (list(findings.steps).index(c.set), c.steps[1])):
        if not (c.metric == "cut_off" and c.before == c.after == 0):
            steps = f"{c.steps[0]} -> {c.steps[1]}" + (" (best/)" if c.against == "best" else "")
            rows.append(
                [c.set, c.metric, steps, number(c.before), number(c.after), _with_interval(c), words.verdict(c)]
            )
    return rows


def _ranking_table(findings: Findings) -> list[list[Any]]:
    keys = list(findings.ranking[0].settings)[:3]
    rows: list[list[Any]] = [
        ["run", *keys, findings.key and findings.key[2], "against the winner [95% interval]", "verdict"]
    ]
    for standing in findings.ranking:
        behind = [_with_interval(standing.behind), words.verdict(standing.behind)] if standing.behind else ["", "first"]
        value = number(standing.value) + (f" (spread {number(standing.spread)})" if standing.runs[1:] else "")
        name = standing.name + (" (unfinished)" if any(run.is_unfinished for run in standing.runs) else "")
        rows.append([name, *(standing.settings[key][-30:] for key in keys), value, *behind])
    return rows


def report_on(run: Run) -> str:
    """Write one run's page and its JSON, and return the verdict as text."""
    findings, page = study_run(run), run.path / "report.html"
    write_report([run], findings, page)
    return f"{summarize(findings)}\nReport: {page}"
