"""The rows behind the scores, picked by the task's own metric: the worst, and those that changed most."""

import heapq
import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from plainloop.console import group_name
from plainloop.data.rows import Row
from plainloop.errors import UserError
from plainloop.evaluation.metric import Metric, ratio
from plainloop.evaluation.scoreboard import GroupKey
from plainloop.privacy import without_folders
from plainloop.reports.classes import Tally
from plainloop.reports.runs import Run
from plainloop.text import transcript

SHOWN_ROWS = 5
SHOWN_CHARACTERS = 1200
SHOWN_CLASSES = 30
MOST_LISTED = 500  # Wrong or changed rows that a page holds, over all its sets.
_SHOWN_OF_A_GROUP = 3
_BY_TOKEN = ("loss", "perplexity", "cut_off")


@dataclass
class Change:
    index: int
    hash: str
    scores: tuple[float, float]
    outputs: tuple[str, str]
    reference: str
    columns: dict[str, str] = field(default_factory=dict)
    lines: list[dict[str, Any]] = field(default_factory=list)  # Of the predictions: the earlier, if any, and the later.
    row: Row | None = None

    @property
    def name(self) -> str:
        """By its line in the file, if that could be read again."""
        return self.row.where.rpartition("/")[2] if self.row else f"the row of index {self.index}"


@dataclass
class Changes:
    metric: str
    improved: list[Change]
    worsened: list[Change]
    note: str = ""
    worst: list[Change] = field(default_factory=list)
    warned: dict[GroupKey, list[Change]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # Of rows: all, wrong, improved and worsened.
    perfect: float | None = None  # The score of a row that is right, if the metric has one.
    listed: list[Change] = field(default_factory=list)  # Every wrong or changed row, up to a limit.

    def folded(self) -> dict[str, list[Change]]:
        """The listed rows by their true class, or else by their first group."""
        folds = defaultdict(list)
        for change in self.listed:
            line = change.lines[-1]
            if "probabilities" in line.get("values", {}) and isinstance(line.get("reference"), str):
                folds[line["reference"]].append(change)
            else:
                folds[group_name(dict(list(line.get("group", {}).items())[:1])) or "rows"].append(change)
        return dict(sorted(folds.items(), key=lambda fold: -len(fold[1])))

    def every_row(self) -> list[Change]:
        return [change for part in (self.improved, self.worsened, self.worst, *self.warned.values()) for change in part]


def shown(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def episode_text(line: dict[str, Any]) -> str:
    """From the model's first turn on. Empty for a line with no episode."""
    messages = line.get("messages", [])
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    own_turns = line.get("episode", {}).get("turns", len(turns))
    return "\n".join(transcript(messages[turns[-own_turns] :])) if turns else ""


def pick_rows(
    name: str,
    earlier: tuple[Run, int] | None,
    later: tuple[Run, int],
    keys: list[str],
    warned: Sequence[GroupKey] = (),
    bounds: dict[str, tuple[float, float]] | None = None,
    most_listed: int = 0,
) -> Changes | None:
    """By the first of `keys` that judges a row's output; or else by one on its tokens.

    `warned` are groups to take rows from as well. (None, label) stands for the rows that hold a class.
    """
    run, step = later
    metrics = {key: metric for key, metric in run.metrics(name).items() if key in keys}
    keys = sorted((key for key in keys if key in metrics and key != "cut_off"), key=lambda k: _aptness(k, metrics[k]))
    for key in keys:
        metric, sign = metrics[key], 1 if metrics[key].higher_is_better else -1
        perfect = ((bounds or {}).get(key) or metric.bounds or (-math.inf, math.inf))[metric.higher_is_better]
        changes = Changes(key, [], [], perfect=perfect if math.isfinite(perfect) and key not in _BY_TOKEN else None)
        heaps: dict[Any, list[Any]] = defaultdict(list)
        olds = earlier[0].predictions(name, earlier[1]) if earlier else repeat(None)
        for old, new in zip(olds, run.predictions(name, step), strict=False):
            if math.isnan(score := _row_score(metric, key, new)):
                continue
            before = _row_score(metric, key, old) if old else math.nan
            gain, is_wrong = sign * (score - before), score != changes.perfect
            size = new["counts"][key].get("n", 1)  # A sentence with no entity teaches nothing.
            ranks: dict[Any, tuple[Any, ...]] = {"wrong": (-sign * score, size, new["loss"])} if is_wrong else {}
            if abs(gain) > 1e-5 * abs(before):
                ranks["improved" if gain > 0 else "worsened"] = (
                    size > 0,
                    abs(gain),
                    abs(new["loss"] - (old or new)["loss"]),
                )
            changes.counts["all"] += 1
            for kind in ranks:
                changes.counts[kind] += 1
            changes.counts["wrong or changed"] += bool(ranks)
            if ranks and len(changes.listed) < most_listed:
                changes.listed.append(_change(before, score, old, new))
            for group_key in warned if is_wrong else ():
                if _belongs(new, group_key):
                    ranks[group_key] = (-gain if gain < 0 and group_key[0] else 0, *ranks["wrong"])
            for kind, rank in ranks.items():
                heap, entry = heaps[kind], (rank, -new["index"], before, score, old, new)
                (heapq.heappush if len(heap) < 2 * SHOWN_ROWS else heapq.heappushpop)(heap, entry)
        if changes.counts["all"]:
            return _fill(changes, heaps, warned, run, name)
    return None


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


def _fill(changes: Changes, heaps: dict[Any, list[Any]], warned: Sequence[GroupKey], run: Run, name: str) -> Changes:
    taken: set[int] = set()

    def take(kind: Any, count: int, again: bool = True) -> list[Change]:
        entries = [entry for entry in sorted(heaps[kind], reverse=True) if again or entry[1] not in taken][:count]
        taken.update(entry[1] for entry in entries)
        return [_change(*entry[2:]) for entry in entries]

    changes.warned = {group_key: take(group_key, _SHOWN_OF_A_GROUP, again=False) for group_key in warned}
    changes.worst = take("wrong", SHOWN_ROWS, again=False)
    changes.improved, changes.worsened = take("improved", SHOWN_ROWS), take("worsened", SHOWN_ROWS)
    changes.note = _add_inputs(run, name, changes.every_row() + changes.listed)
    return changes


def _change(before: float, score: float, old: dict[str, Any] | None, new: dict[str, Any]) -> Change:
    outputs, lines = (shown((old or {}).get("prediction")), shown(new.get("prediction"))), [old, new] if old else [new]
    return Change(new["index"], new["hash"], (before, score), outputs, shown(new.get("reference")), lines=lines)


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
                        change.columns = {k: shown(v) for k, v in row.data.items() if shown(v) != change.reference}
                if row.index >= last:
                    break
    except UserError as error:
        return f"The inputs cannot be shown. {without_folders(str(error))}"
    return "" if all(c.row for c in changes) else "The data has changed since the run, so some inputs are not shown."


def confusion(run: Run, set_name: str) -> tuple[list[str], list[list[int]]] | None:
    """The commonest classes at the latest step, and counts by true class (rows) and predicted class (columns)."""
    tally = Tally()
    deque(tally.watch(run.predictions(set_name, run.steps[set_name][-1])), maxlen=0)
    table = tally.table()
    return table.confusion(SHOWN_CLASSES) if table else None
