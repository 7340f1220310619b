"""Scores by class or entity type, and a classifier's confusions, counted from predictions and references."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from scipy import stats

from plainloop.labels import class_hits, entities


@dataclass
class ClassScore:
    name: str
    true: int
    predicted: int
    hits: int
    before: "ClassScore | None" = None
    chance: float = 1.0  # That its recall would fall so far by chance, on these rows.
    fell: bool = False
    against: str = ""  # In a ranking, the entry that `chance` is against, with its hits.
    hits_there: int = 0

    @property
    def scores(self) -> dict[str, float]:
        """As scikit-learn and seqeval have them: 0 where there is nothing to divide by."""
        return {
            "precision": self.hits / max(self.predicted, 1),
            "recall": self.hits / max(self.true, 1),
            "f1": 2 * self.hits / max(self.predicted + self.true, 1),
        }

    def to_json(self) -> dict[str, Any]:
        counts = {"name": self.name, "true": self.true, "predicted": self.predicted}
        return counts | self.scores | {"before": self.before and self.before.scores, "fell": self.fell}


class Tally:
    """One evaluation's counts by class. It stays empty unless the task predicts labels or tags."""

    def __init__(self) -> None:
        self.labels: list[Counter[str]] = [Counter(), Counter(), Counter()]  # Hits, predicted and true.
        self.entities: list[Counter[str]] = [Counter(), Counter(), Counter()]
        self.pairs: Counter[tuple[str, str]] = Counter()  # True and predicted, where a row has one label.
        self.unit = "rows"
        self._rows_with_hits: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]  # Labels, entities.
        self._row = 0

    def watch(self, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Counts the lines as they pass, so that a file is read once."""
        for line in lines:
            values = line.get("values", ())
            if ("probabilities" in values or "words" in values) and "reference" in line and "prediction" in line:
                self._add(line["prediction"], line["reference"], "words" in values)
            yield line

    def _add(self, prediction: Any, reference: Any, are_tags: bool) -> None:
        if not all(isinstance(value, str | list) for value in (prediction, reference)):  # A task of the user's own.
            return
        self._row += 1
        found = class_hits(prediction, reference, are_tags)
        for counter, labels in zip(self.labels, found, strict=True):
            counter.update(labels)
        for label in found[0]:
            self._rows_with_hits[0][label].append(self._row)
        if are_tags:
            self.unit, predicted, true = "words", entities(prediction), entities(reference)
            for counter, spans in zip(self.entities, (predicted & true, predicted, true), strict=True):
                counter.update(kind for kind, _, _ in spans)
            for kind, _, _ in predicted & true:
                self._rows_with_hits[1][kind].append(self._row)
        elif isinstance(prediction, str):
            self.pairs[reference, prediction] += 1

    @property
    def has_entities(self) -> bool:
        """Other tags, such as parts of speech, are scored word by word."""
        return self.unit == "words" and any(tag[:2] in ("B-", "I-", "S-", "U-") for tag in self.labels[2])

    def score(self, name: str) -> ClassScore:
        hits, predicted, true = self.entities if self.has_entities else self.labels
        return ClassScore(name, true[name], predicted[name], hits[name])

    def chance_of_fall(self, name: str, before: "Tally") -> float:
        """A sign test: of the rows in which the class's hits changed, do so many have fewer now?"""
        now, then = (Counter(tally._rows_with_hits[self.has_entities].get(name, ())) for tally in (self, before))
        fewer, more = len(then - now), len(now - then)
        return float(stats.binom.sf(fewer - 1, fewer + more, 0.5))

    def table(self, before: "Tally | None" = None) -> "ClassTable | None":
        """The worst class comes first."""
        _, predicted, true = self.entities if self.has_entities else self.labels
        rows = [self.score(name) for name in sorted({*true, *predicted})]
        for row in rows:
            row.before = before.score(row.name) if before else None
            if before and row.before and row.hits < row.before.hits:
                row.chance, row.hits_there = self.chance_of_fall(row.name, before), row.before.hits
        rows.sort(key=lambda row: (not row.true, row.scores["f1"], -row.true))
        return ClassTable("entities" if self.has_entities else self.unit, rows, self.pairs) if rows else None


@dataclass
class ClassTable:
    unit: str  # What is counted: rows, words or entities.
    rows: list[ClassScore]
    pairs: Counter[tuple[str, str]]

    @property
    def missed(self) -> list[ClassScore]:
        """The classes that are never right."""
        return [row for row in self.rows if row.true and not row.hits]

    def confusion(self, most: int) -> tuple[list[str], list[list[int]]] | None:
        """The commonest classes, and counts by true class (rows) and predicted class (columns)."""
        names = sorted(row.name for row in sorted(self.rows, key=lambda row: -row.true - row.predicted)[:most])
        return (names, [[self.pairs[true, said] for said in names] for true in names]) if self.pairs else None
