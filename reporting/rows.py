"""The rows behind a verdict: those that changed most, and a classifier's confusions."""

import heapq
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from errors import UserError
from reporting.runs import Run
from reporting.verdict import Comparison

SHOWN_ROWS = 5
SHOWN_CHARACTERS = 1200
SHOWN_CLASSES = 30


@dataclass
class Change:
    index: int
    hash: str
    scores: tuple[float, float]
    outputs: tuple[str, str]
    reference: str
    columns: dict[str, str] = field(default_factory=dict)


@dataclass
class Changes:
    metric: str
    improved: list[Change]
    worsened: list[Change]
    note: str = ""


def shown(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + " ..."


def find_changes(first: Run, second: Run, comparisons: list[Comparison]) -> Changes | None:
    """Ranks a set's rows by the first metric on generated text, if there is one, or else by the loss."""
    metrics = first.scoreboard(comparisons[0].set).metrics
    usable = [c for c in comparisons if metrics[c.metric].needs == ("text",) and c.rows == comparisons[0].rows]
    chosen = (usable or comparisons)[0]
    name, key, metric = chosen.set, chosen.metric, metrics[chosen.metric]
    ends: dict[int, list[tuple[float, float, int, Change]]] = {1: [], -1: []}
    for old, new in zip(
        first.predictions(name, chosen.steps[0]), second.predictions(name, chosen.steps[1]), strict=False
    ):
        try:
            scores = metric.score(old["counts"][key]), metric.score(new["counts"][key])
        except (ArithmeticError, ValueError, KeyError):  # The row lacks the metric, or it needs more than one row.
            continue
        gain = (scores[1] - scores[0]) * (1 if metric.higher_is_better else -1)
        if gain and math.isfinite(gain):
            heap, rank = ends[1 if gain > 0 else -1], (abs(gain), abs(new["loss"] - old["loss"]), -new["index"])
            if len(heap) < SHOWN_ROWS or rank > heap[0][:3]:
                outputs = shown(old.get("prediction")), shown(new.get("prediction"))
                change = Change(new["index"], new["hash"], scores, outputs, shown(new.get("reference")))
                (heapq.heappush if len(heap) < SHOWN_ROWS else heapq.heapreplace)(heap, (*rank, change))
    improved, worsened = ([entry[3] for entry in sorted(ends[sign], reverse=True)] for sign in (1, -1))
    return (
        Changes(key, improved, worsened, _add_inputs(second, name, improved + worsened))
        if improved or worsened
        else None
    )


def _add_inputs(run: Run, set_name: str, changes: list[Change]) -> str:
    """Reread the inputs from the data. Returns a note if that could not be done."""
    wanted = {change.index: change for change in changes}
    try:
        with run.at_home():
            for row in run.rows(set_name):
                if (change := wanted.get(row.index)) and row.hash == change.hash:
                    change.columns = {k: shown(v) for k, v in row.data.items() if shown(v) != change.reference}
                    del wanted[row.index]
                if row.index >= max(wanted, default=0):
                    break
    except UserError as error:
        return f"The inputs cannot be shown. {error}"
    return "The data has changed since the run, so some inputs are not shown." if wanted else ""


def confusion(run: Run, set_name: str) -> tuple[list[str], list[list[int]]] | None:
    """The commonest classes at the latest step, and counts by true class (rows) and predicted class (columns)."""
    pairs: Counter[tuple[str, str]] = Counter()
    for line in run.predictions(set_name, run.steps[set_name][-1]):
        if "probabilities" not in line.get("values", {}) or not isinstance(line["prediction"], str):
            return None
        if "reference" in line:
            pairs[line["reference"], line["prediction"]] += 1
    seen = Counter(label for pair in pairs.elements() for label in pair)
    classes = sorted(label for label, _ in seen.most_common(SHOWN_CLASSES))
    return (classes, [[pairs[true, predicted] for predicted in classes] for true in classes]) if classes else None
