"""Scores by class or entity type, and a classifier's confusions, counted from predictions and references."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from scipy import stats

from plainloop.labels import class_hits, entities


@dataclass
class ClassScore:
    name: str
    true: int
    predicted: float  # Of several seeds, this and the hits are means.
    hits: float
    before: "ClassScore | None" = None
    chance: float = 1.0  # That its recall would fall so far by chance, on these rows.
    fell: bool = False
    against: str = ""  # In a ranking, the entry that `chance` is against, with its hits.
    hits_there: float = 0
    seeds: "list[ClassScore]" = field(default_factory=list)

    @property
    def scores(self) -> dict[str, float]:
        """As scikit-learn and seqeval have them: 0 where there is nothing to divide by. Of seeds, their mean."""
        if self.seeds:
            return {key: fmean(own.scores[key] for own in self.seeds) for key in self.seeds[0].scores}
        return {
            "precision": self.hits / max(self.predicted, 1),
            "recall": self.hits / max(self.true, 1),
            "f1": 2 * self.hits / max(self.predicted + self.true, 1),
        }

    @property
    def is_missed(self) -> bool:
        """Whether it is never found, or seldom."""
        return self.true > 0 and (not self.hits or (self.true >= 10 and self.hits <= self.true / 5))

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
        table = pooled_table([self], [before] if before else [])
        for row in table.rows if table else ():
            if before and row.before and row.hits < row.before.hits:
                row.chance, row.hits_there = self.chance_of_fall(row.name, before), row.before.hits
        return table


def pooled_table(tallies: list[Tally], before: list[Tally]) -> "ClassTable | None":
    """Of one run, or of an entry's seeds. The worst class comes first."""
    names = {
        name for own in tallies for counts in (own.entities if own.has_entities else own.labels) for name in counts
    }
    rows = [_pooled(name, tallies) for name in sorted(names)]
    for row in rows if before else ():
        row.before = _pooled(row.name, before)
    rows.sort(key=lambda row: (not row.true, row.scores["f1"], -row.true))
    unit = "entities" if tallies[0].has_entities else tallies[0].unit
    return ClassTable(unit, rows, sum((own.pairs for own in tallies), Counter()), len(tallies)) if rows else None


def _pooled(name: str, tallies: list[Tally]) -> ClassScore:
    first, *others = each = [tally.score(name) for tally in tallies]
    if not others:
        return first
    return ClassScore(
        name, first.true, fmean(own.predicted for own in each), fmean(own.hits for own in each), seeds=each
    )


@dataclass
class ClassTable:
    unit: str  # What is counted: rows, words or entities.
    rows: list[ClassScore]
    pairs: Counter[tuple[str, str]]  # Summed over the seeds.
    seeds: int = 1

    @property
    def missed(self) -> list[ClassScore]:
        return [row for row in self.rows if row.is_missed]

    def confusion(self, most: int) -> tuple[list[str], list[list[int]]] | None:
        """The commonest classes, and counts by true class (rows) and predicted class (columns)."""
        names = sorted(row.name for row in sorted(self.rows, key=lambda row: -row.true - row.predicted)[:most])
        return (names, [[self.pairs[true, said] for said in names] for true in names]) if self.pairs else None
