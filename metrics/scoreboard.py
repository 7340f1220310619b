"""Sum the records of one set into scores, for the whole set and for each group."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from config import Config
from errors import UserError
from loading.columns import tidy
from metrics import find_metrics
from metrics.base import Counts, Metric, Record, add_counts

MAX_GROUPS = 500
Group = dict[str, str | None]


def check_group_count(column: str, count: int) -> None:
    if count > MAX_GROUPS:
        raise UserError(f"eval.group_by: '{column}' has over {MAX_GROUPS} values, the limit. Use a coarser column.")


def flat_name(set_name: str, group: Group, metric: str) -> str:
    """The name for trackers and checkpoint.best: eval_dolly_loss, or eval_dolly_category_open_qa_loss."""
    parts = [f"{column}_{'none' if value is None else value}" for column, value in group.items()]
    return "_".join(["eval", set_name, *parts, metric])


def parse_selector(selector: str) -> tuple[str | None, Group]:
    """A key of eval.metrics_for, as the set and the group that it selects."""
    place, is_group, value = selector.partition("=")
    set_name, _, column = place.rpartition("/")
    return (set_name or None, {column: tidy(value)}) if is_group else (selector, {})


@dataclass
class GroupResult:
    group: Group  # Empty for the whole set.
    examples: int
    tokens: int
    scores: dict[str, float]


@dataclass
class EvalResult:
    name: str
    groups: list[GroupResult]  # The whole set comes first.
    non_finite: list[int]  # Indices of the first rows whose loss is NaN or infinite.
    seconds: float = 0.0
    lost: dict[str, int] = field(default_factory=dict)  # Rows dropped, truncated or left with no target.

    @property
    def examples(self) -> int:
        return self.groups[0].examples

    @property
    def tokens(self) -> int:
        return self.groups[0].tokens

    @property
    def scores(self) -> dict[str, float]:
        return self.groups[0].scores

    def flat(self) -> dict[str, float]:
        return {
            flat_name(self.name, part.group, key): value for part in self.groups for key, value in part.scores.items()
        }

    def lines(self, step: int) -> list[dict[str, Any]]:
        """Its lines in metrics.jsonl."""
        start = {"step": step, "split": "eval", "set": self.name}
        lines = [start | {"group": g.group, "examples": g.examples, "tokens": g.tokens} | g.scores for g in self.groups]
        lines[0] |= {kind: rows for kind, rows in self.lost.items() if rows} | {"seconds": round(self.seconds, 3)}
        return lines


class Scoreboard:
    def __init__(self, config: Config, set_name: str) -> None:
        self.name = set_name
        rules: list[tuple[Group, list[str]]] = [({}, ["loss", *(config.eval.metrics or []), "cut_off"])]
        for selector, names in config.eval.metrics_for.items():
            selected_set, group = parse_selector(selector)
            rules += [(group, names)] if selected_set in (None, set_name) else []
        self.rules = [(group, find_metrics(names, config)) for group, names in rules]
        self.metrics = {key: metric for _, metrics in self.rules for key, metric in metrics.items()}
        self.sums: dict[tuple[Any, ...], dict[str, Counts]] = defaultdict(lambda: defaultdict(dict))
        self.examples: Counter[tuple[Any, ...]] = Counter()
        self.values_seen: Counter[str] = Counter()
        self.non_finite: list[int] = []

    def metrics_for(self, group: Group) -> dict[str, Metric]:
        return {
            key: m for wanted, metrics in self.rules if wanted.items() <= group.items() for key, m in metrics.items()
        }

    def needs_text(self, group: Group) -> bool:
        return any("text" in metric.needs for metric in self.metrics_for(group).values())

    def add(self, record: Record) -> dict[str, Any]:
        """Count one row, and return its line for the predictions file."""
        counts = {}
        comparable = record.prediction is not None and record.reference is not None
        for key, metric in self.metrics_for(record.group).items():
            if (comparable or metric.needs in ((), ("tokens",))) and (counted := metric.count(record)) is not None:
                counts[key] = counted
        places: list[tuple[Any, ...]] = [(), *record.group.items()]
        for place in places:
            if place and place not in self.examples:
                self.values_seen[place[0]] += 1
                check_group_count(place[0], self.values_seen[place[0]])
            self.examples[place] += 1
            for key, counted in counts.items():
                add_counts(self.sums[place][key], counted)
        if not math.isfinite(record.loss) and len(self.non_finite) < 10:
            self.non_finite.append(record.index)
        line = {key: value for key, value in vars(record).items() if key != "row" and value not in (None, {})}
        return line | {"counts": counts}

    def result(self) -> EvalResult:
        groups = []
        for place in sorted(self.examples, key=lambda place: [(part is None, part) for part in place]):
            sums = self.sums[place]
            scores = {key: float(metric.score(sums[key])) for key, metric in self.metrics.items() if key in sums}
            group = {place[0]: place[1]} if place else {}
            groups.append(GroupResult(group, self.examples[place], sums.get("loss", {}).get("n", 0), scores))
        return EvalResult(self.name, groups, self.non_finite)
