"""Sum the records of one set into scores, for the whole set and for each group."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

from plainloop.console import counted
from plainloop.data.fields import check_group_count
from plainloop.errors import FAILURES, UserError, blame
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.counting import count_rows
from plainloop.evaluation.metric import Counts, Metric, add_counts
from plainloop.evaluation.results import EvalResult, Group, GroupResult
from plainloop.hashes import digest
from plainloop.labels import GroupLabels
from plainloop.record import Record
from plainloop.text import matches

MOST_CLASSES = 100  # With more, a line of the predictions keeps only the likeliest.
LIKELIEST = 10
MOST_SCORES = 200
GroupKey = tuple[Any, ...]  # A column and its value, or () for the whole set.


class ScoreError(UserError):
    """A metric could not make a score of its counts."""


class Scoreboard:
    def __init__(self, metrics: SetMetrics, skipped: Container[str] = ()) -> None:
        """The `skipped` metrics are not called."""
        self.metrics = metrics
        keys = [key for key in metrics.by_key if key not in skipped]
        self.keys = sorted(keys, key=lambda key: bool(metrics.by_key[key].combine))  # A sum of others comes last.
        self.sums: dict[GroupKey, dict[str, Counts]] = defaultdict(lambda: defaultdict(dict))
        self.examples: Counter[GroupKey] = Counter()
        self.values_seen: Counter[str] = Counter()
        self.non_finite: list[int] = []
        self.rows = ""  # A digest of those that were scored.
        self._labels = GroupLabels()
        self._several_matches = 0
        self._unjudged = 0
        self._first_failure = ""
        self._episodes: Counter[str] = Counter()

    def add(self, records: list[Record], stored: list[dict[str, Counts]] | None = None) -> list[dict[str, Any]]:
        """Count these rows, and return their lines for the predictions file. `stored` has counts to keep for each."""
        counts = stored or [{} for _ in records]
        unjudged: dict[int, str] = {}
        for key in self.keys:
            unjudged |= count_rows(self.metrics, key, records, counts)
        self._unjudged += len(unjudged)
        self._first_failure = self._first_failure or next(iter(unjudged.values()), "")
        for record, own in zip(records, counts, strict=True):
            if id(record) in unjudged:  # The sum of the parts would lack one.
                own.pop("reward", None)
            self.add_counts(record.group, own)
            self._note(record)
        if len(self.sums[()]) > MOST_SCORES:
            raise UserError(
                f"The metrics give over {MOST_SCORES} scores, the limit. Give a dict the same keys for each row."
            )
        return [_line(record, own) for record, own in zip(records, counts, strict=True)]

    def add_counts(self, group: Group, counts: dict[str, Counts]) -> None:
        group_keys: list[GroupKey] = [(), *group.items()]
        for group_key in group_keys:
            if group_key and group_key not in self.examples:
                self.values_seen[group_key[0]] += 1
                check_group_count(group_key[0], self.values_seen[group_key[0]])
            self.examples[group_key] += 1
            for key, own in counts.items():
                add_counts(self.sums[group_key][key], own)

    def _note(self, record: Record) -> None:
        self.rows = digest([self.rows, record.hash])
        if record.episode:
            self._episodes.update(record.episode, episodes=1)
        self._labels.add(record.group, record.values, record.reference)
        if not math.isfinite(record.loss) and len(self.non_finite) < 10:
            self.non_finite.append(record.index)
        if self.metrics.first_match_of and isinstance(record.prediction, str):
            found = set(matches(self.metrics.first_match_of, record.prediction))
            if len(found) > 1 and len(set(map(self.metrics.normalize, found))) > 1:
                self._several_matches += 1

    def result(self) -> EvalResult:
        groups, metrics = [], self.metrics.with_parts(self.sums[()])
        for group_key in sorted(self.examples, key=lambda parts: [(part is None, part) for part in parts]):
            sums = self.sums[group_key]
            scores = {key: self._score(key, metrics[key], sums[key], group_key) for key in metrics if key in sums}
            group = {group_key[0]: group_key[1]} if group_key else {}
            tokens = sums.get("loss", {}).get("n", 0)
            is_one_class = self._labels.is_one_class(group_key)
            groups.append(GroupResult(group, self.examples[group_key], tokens, scores, is_one_class))
        notes = []
        if self._several_matches:
            notes.append(
                f"{self._several_matches} of the texts have several different matches of eval.answer_pattern, and the "
                "first counts. For the last, set eval.answer_match: last"
            )
        if self._unjudged:
            rows = counted(self._unjudged, "row")
            notes.append(f"the reward failed on {rows}, which its score leaves out. The first is {self._first_failure}")
        count = self._episodes["episodes"]
        episodes = {name: total / count for name, total in self._episodes.items() if name != "episodes"}
        result = EvalResult(self.metrics.set_name, groups, self.non_finite, rows=self.rows, notes=notes)
        return replace(result, episodes=episodes, unjudged=self._unjudged)

    def _score(self, key: str, metric: Metric, sums: Counts, group_key: GroupKey) -> float:
        try:
            return float(metric.score(sums))
        except FAILURES as error:
            rows = f"'{self.metrics.set_name}'"
            if group_key:
                rows += f" where {group_key[0]}={group_key[1]}"
            raise ScoreError(f"The metric '{key}' failed on the summed counts of {rows}: {blame(error)}") from error


def _line(record: Record, counts: dict[str, Counts]) -> dict[str, Any]:
    fields = vars(record) | {"values": _shortened(record.values), "row": None, "where": None}
    if record.raw == record.prediction:
        del fields["raw"]
    return {key: value for key, value in fields.items() if value not in (None, {})} | {"counts": counts}


def _shortened(values: dict[str, Any]) -> dict[str, Any]:
    every = values.get("probabilities")
    if not isinstance(every, dict) or len(every) <= MOST_CLASSES:
        return values
    likeliest = {name: every[name] for name in heapq.nlargest(LIKELIEST, every, key=every.__getitem__)}
    return values | {"probabilities": likeliest, "classes_left_out": len(every) - LIKELIEST}
