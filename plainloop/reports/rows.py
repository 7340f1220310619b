"""The rows behind the scores, picked by the task's own metric: the worst, and those that changed most."""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from plainloop.console import group_name
from plainloop.data.rows import Row
from plainloop.errors import UserError
from plainloop.evaluation.metric import Metric, ratio
from plainloop.evaluation.scoreboard import GroupKey
from plainloop.privacy import without_folders
from plainloop.reports.runs import Run
from plainloop.text import transcript

SHOWN_ROWS = 5
SHOWN_CHARACTERS = 3000
SHOWN_CLASSES = 30
MOST_LISTED = 500  # Rows of each kind that a page holds, over all its sets.
KINDS = ("worsened", "wrong", "improved")
_SHOWN_OF_A_GROUP = 3
_BY_TOKEN = ("loss", "perplexity", "cut_off")

Line = dict[str, Any]  # Of a predictions file.
Side = list[tuple[str, Run, int]]  # Evaluations, each with its title. An entry of a ranking has one for each seed.


@dataclass
class Change:
    """A row. Of several seeds, its scores are their means, and its lines those of the seeds nearest to the mean."""

    index: int
    hash: str
    metric: str  # The one that changed, if any did.
    scores: tuple[float, float]
    lines: list[Line]  # The earlier, if there is one, and the later.
    titles: list[str]
    row: Row | None = None

    @property
    def name(self) -> str:
        """By its line in the file, if that could be read again."""
        return self.row.where.rpartition("/")[2] if self.row else f"the row of index {self.index}"


@dataclass
class Changes:
    metric: str  # Whether a row is right goes by this one.
    perfect: float | None  # The score of a row that is right, if the metric has one.
    scorer: "_Scorer"
    listed: dict[str, list[Change]] = field(default_factory=dict)  # By kind, the clearest first, up to a limit.
    warned: dict[GroupKey, list[Change]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # Of all rows, and of each kind.
    note: str = ""

    def folded(self, kind: str) -> dict[str, list[Change]]:
        """The listed rows by their true class, or else by their first group."""
        folds = defaultdict(list)
        for change in self.listed[kind]:
            line = change.lines[-1]
            if "probabilities" in line.get("values", {}) and isinstance(line.get("reference"), str):
                folds[line["reference"]].append(change)
            else:
                folds[group_name(dict(list(line.get("group", {}).items())[:1])) or "rows"].append(change)
        return dict(sorted(folds.items(), key=lambda fold: -len(fold[1])))

    def every_row(self) -> list[Change]:
        return [change for part in (*self.listed.values(), *self.warned.values()) for change in part]


def shown(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= SHOWN_CHARACTERS:
        return text
    start, end = text[: SHOWN_CHARACTERS // 2], text[-SHOWN_CHARACTERS // 2 :]
    start, end = start[:-40] + start[-40:].rpartition(" ")[0], end[:40].partition(" ")[2] + end[40:]  # Whole words.
    return f"{start}\n[{len(text) - len(start) - len(end):,} characters are left out here]\n{end}"


def episode_text(line: dict[str, Any]) -> str:
    """From the model's first turn on. Empty for a line with no episode."""
    messages = line.get("messages", [])
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    own_turns = line.get("episode", {}).get("turns", len(turns))
    return "\n".join(transcript(messages[turns[-own_turns] :])) if turns else ""


class _Scorer:
    """A row's own score by any of a set's metrics, or its rank."""

    def __init__(self, metrics: dict[str, Metric]) -> None:
        self.metrics = metrics

    def of_a_line(self, key: str, line: Line) -> float:
        return (
            line.get("values", {}).get("rank", math.nan) if key == "rank" else _row_score(self.metrics[key], key, line)
        )

    def mean(self, key: str, lines: Sequence[Line]) -> float:
        if len(lines) == 1:
            return self.of_a_line(key, lines[0])
        return fmean(self.of_a_line(key, line) for line in lines) if lines else math.nan

    def sign(self, key: str) -> int:
        return 1 if key != "rank" and self.metrics[key].higher_is_better else -1


def pick_rows(
    name: str,
    earlier: Side,
    later: Side,
    keys: list[str],
    warned: Sequence[GroupKey] = (),
    bounds: dict[str, tuple[float, float]] | None = None,
    most_listed: int = MOST_LISTED,
) -> Changes | None:
    """By the rank, if rows have one; or by the first of `keys` that judges the output; or else by one on tokens.

    `warned` are groups to take rows from as well. (None, label) stands for the rows that hold a class.
    """
    _, run, step = later[0]
    metrics = run.metrics(name)
    keys = sorted((key for key in keys if key in metrics and key != "cut_off"), key=lambda k: _aptness(k, metrics[k]))
    on_output = [key for key in keys if not _aptness(key, metrics[key])]
    if "rank" in next(run.predictions(name, step), {}).get("values", {}):
        keys, on_output = ["rank"], ["rank", *on_output]
    for key in keys:
        perfect = 1.0
        if key != "rank":
            ends = (bounds or {}).get(key) or metrics[key].bounds or (-math.inf, math.inf)
            perfect = math.inf if key in _BY_TOKEN else ends[metrics[key].higher_is_better]
        changes = Changes(key, perfect if math.isfinite(perfect) else None, _Scorer(metrics))
        finer = [key, *(other for other in on_output if other != key)]
        heaps = _read(name, earlier, later, changes, finer, warned, most_listed)
        if changes.counts["all"]:
            _fill(changes, heaps, warned)
            changes.note = _add_inputs(run, name, changes.every_row())
            return changes
    return None


def _read(
    name: str, earlier: Side, later: Side, changes: Changes, keys: list[str], warned: Sequence[GroupKey], most: int
) -> dict[Any, list[Any]]:
    """Count the rows, and keep the clearest of each kind. The first of `keys` that differs says how one changed."""
    scorer, heaps = changes.scorer, defaultdict[Any, list[Any]](list)
    titles = [title for title, _, _ in earlier + later]
    for lines in zip(*(run.predictions(name, step) for _, run, step in earlier + later), strict=False):
        olds, news = lines[: len(earlier)], lines[len(earlier) :]
        if math.isnan(score := scorer.mean(keys[0], news)):
            continue
        key, before, after = _first_that_changed(scorer, keys, olds, news)
        gain = scorer.sign(key) * (after - before)
        size = news[0]["counts"].get(keys[0], {}).get("n", 1)  # A sentence with no entity teaches nothing.
        ranks: dict[Any, tuple[Any, ...]] = {}
        if score != changes.perfect:
            ranks["wrong"] = (-scorer.sign(keys[0]) * score, size, news[0]["loss"])
            for group_key in (own for own in warned if _belongs(news[0], own)):
                ranks[group_key] = (-gain if gain < 0 and group_key[0] else 0, *ranks["wrong"])
        if _differ(before, after):
            moved = abs(news[0]["loss"] - olds[0]["loss"])
            ranks["improved" if gain > 0 else "worsened"] = (size > 0, key == keys[0], abs(gain), moved)
        changes.counts.update(["all", *(kind for kind in KINDS if kind in ranks)])
        for kind, rank in ranks.items():
            heap, entry = heaps[kind], (rank, -news[0]["index"], key, (before, after), lines, titles, len(earlier))
            (heapq.heappush if len(heap) < max(most, 2 * SHOWN_ROWS) else heapq.heappushpop)(heap, entry)
    return heaps


def _first_that_changed(
    scorer: _Scorer, keys: list[str], olds: Sequence[Line], news: Sequence[Line]
) -> tuple[str, float, float]:
    for key in keys if olds else ():
        if _differ(before := scorer.mean(key, olds), after := scorer.mean(key, news)):
            return key, before, after
    return keys[0], scorer.mean(keys[0], olds), scorer.mean(keys[0], news)


def _differ(before: float, after: float) -> bool:
    return abs(after - before) > 1e-5 * abs(before)


def _aptness(key: str, metric: Metric) -> int:
    return 1 if key == "loss" else 2 if key in _BY_TOKEN or metric.needs == ("tokens",) else 0


def _row_score(metric: Metric, key: str, line: dict[str, Any]) -> float:
    """NaN if the row lacks the metric, or it needs more than one row."""
    counts = line["counts"].get(key)
    if counts is None or (metric.score is not ratio and list in map(type, counts.values())):
        return math.nan
    if "tags" in metric.needs and not any(counts.values()):  # Nothing to find, and nothing found.
        return 1.0
    try:
        return float(metric.score(counts))
    except (ArithmeticError, ValueError, KeyError):
        return math.nan


def _belongs(line: dict[str, Any], group_key: GroupKey) -> bool:
    column, value = group_key
    if column is not None:
        return line.get("group", {}).get(column, ...) == value
    labels: list[Any] = line["reference"] if isinstance(line.get("reference"), list) else [line.get("reference")]
    return value in labels or ("words" in line.get("values", ()) and value in [tag[2:] for tag in labels])


def _fill(changes: Changes, heaps: dict[Any, list[Any]], warned: Sequence[GroupKey]) -> None:
    def clearest_first(kind: Any) -> list[Change]:
        return [_change(changes.scorer, *entry[2:]) for entry in sorted(heaps[kind], reverse=True)]

    changes.listed = {kind: clearest_first(kind) for kind in KINDS}
    taken: set[int] = set()
    for group_key in warned:
        changes.warned[group_key] = [own for own in clearest_first(group_key) if own.index not in taken][
            :_SHOWN_OF_A_GROUP
        ]
        taken.update(own.index for own in changes.warned[group_key])


def _change(
    scorer: _Scorer, key: str, scores: tuple[float, float], lines: Sequence[Line], titles: list[str], earlier: int
) -> Change:
    sides = zip((range(earlier), range(earlier, len(lines))), scores, strict=True)
    typical = [min(side, key=lambda n: abs(scorer.of_a_line(key, lines[n]) - mean)) for side, mean in sides if side]
    last = lines[-1]
    return Change(last["index"], last["hash"], key, scores, [lines[n] for n in typical], [titles[n] for n in typical])


def _add_inputs(run: Run, set_name: str, changes: list[Change]) -> str:
    """Reread the inputs from the data. Returns a note if that could not be done."""
    wanted = defaultdict(list)
    for change in changes:
        wanted[change.index].append(change)
    last = max(wanted, default=0)
    try:
        with run.at_home():
            for row in run.rows(set_name) if wanted else ():
                for change in wanted.get(row.index, ()):
                    if (change.index, change.hash) == (row.index, row.hash):
                        change.row = row
                if row.index >= last:
                    break
    except UserError as error:
        return f"The inputs cannot be shown. {without_folders(str(error))}"
    return "" if all(c.row for c in changes) else "The data has changed since the run, so some inputs are not shown."
