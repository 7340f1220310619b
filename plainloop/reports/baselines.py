"""What a score is worth beside an answer that needs no model."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from plainloop.evaluation.metric import Counts, Metric, add_counts
from plainloop.record import Record

_MOST_DISTINCT = 2000  # With more references than this, no one answer is right often.


@dataclass
class Baseline:
    what: str  # As in "no better than always guessing the commonest class".
    score: float


class Answers:
    """One evaluation's predictions and references, as far as they repeat."""

    def __init__(self) -> None:
        self.rows, self.kind = 0, ""
        self.predictions: set[str] = set()  # The first few distinct ones.
        self.references: Counter[Any] = Counter()
        self.finds_entities = False
        self.rankings: Counter[tuple[int, int]] = Counter()  # Rows, by their numbers of passages and of right ones.
        self.classes: list[str] = []

    def watch(self, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for line in lines:
            if "candidates" in (values := line.get("values", {})):
                self.rankings[values["candidates"], len(values.get("ranks", [1]))] += 1
            if "prediction" in line and "reference" in line:
                self._add(line["prediction"], line["reference"], values)
            yield line

    def _add(self, prediction: Any, reference: Any, values: dict[str, Any]) -> None:
        self.rows += 1
        if "words" in values:
            self.kind = "tags"
            self.finds_entities = self.finds_entities or any(tag != "O" for tag in prediction)
            self.references.update(reference)
            return
        self.kind = "choices" if "log_likelihoods" in values else "labels" if "probabilities" in values else "text"
        self.classes = self.classes or list(values.get("probabilities", ()))
        if len(self.predictions) < 2:
            self.predictions.add(prediction if isinstance(prediction, str) else json.dumps(prediction))
        key = tuple(reference) if isinstance(reference, list) else reference
        if self.kind == "choices":
            key = values.get("right")
        if isinstance(key, str | int | tuple) and (key in self.references or len(self.references) <= _MOST_DISTINCT):
            self.references[key] += 1

    @property
    def one_answer(self) -> str | None:
        """What the model says to every row, though the rows want different things."""
        if len(self.references) < 2:
            return None
        if self.kind == "tags":
            return None if self.finds_entities or "O" not in self.references else "O"
        return next(iter(self.predictions)) if len(self.predictions) == 1 else None

    def baseline(self, key: str, metric: Metric) -> Baseline | None:
        """For our own metrics: the score of a random order, or of always giving the commonest answer."""
        if key in ("preference_accuracy", "auroc"):
            return Baseline("a random order", 0.5)
        if self.rankings and re.fullmatch(r"(recall|ndcg|mrr)_at_\d+", key):
            return Baseline("a random order", self._of_a_random_order(metric))
        if key == "average_precision" and len(self.classes) == 2 and self.classes[1] in self.references:
            return Baseline("a random order", self.references[self.classes[1]] / self.references.total())
        if not self.references or len(self.references) > _MOST_DISTINCT:
            return None
        [(commonest, times)] = self.references.most_common(1)
        if self.kind == "choices" and key in ("accuracy", "accuracy_norm"):
            return Baseline(f"always picking choice {commonest + 1}", times / self.references.total())
        if self.kind == "tags" and key == "accuracy":
            return Baseline(f"tagging every word {commonest}", times / self.references.total())
        fitting = {"labels": ("accuracy", "f1", "precision", "recall"), "text": ("exact_match",)}.get(self.kind, ())
        if key not in fitting or (self.kind == "text" and not isinstance(commonest, str)):
            return None
        sums: Counts = {}
        for reference, count in self.references.items():
            pair = [list(value) if isinstance(value, tuple) else value for value in (commonest, reference)]
            counts = metric.count(Record(prediction=pair[0], reference=pair[1])) or {}
            add_counts(sums, {name: count * value for name, value in counts.items()})
        return Baseline(
            f"always guessing the commonest {'class' if self.kind == 'labels' else 'answer'}", metric.score(sums)
        )

    def _of_a_random_order(self, metric: Metric) -> float:
        """That is the score when all passages tie."""
        total = 0.0
        for (passages, right), rows in self.rankings.items():
            values = {"rank": passages, "tied": passages - 1, "ranks": [[passages, passages - 1]] * right}
            total += rows * metric.score(metric.count(Record(values=values)) or {})
        return total / self.rankings.total()
