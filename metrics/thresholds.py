"""A classifier's scores over all thresholds. They need the whole set, so a row's counts are lists."""

import math
from collections.abc import Callable

import numpy as np

from plainloop.evaluation.metric import SHARE, Counts, Metric
from plainloop.record import Record


def _count(record: Record) -> Counts:
    """Of two classes, only the second is kept. A list of true classes marks a task with several labels a row."""
    if not isinstance(probabilities := record.values.get("probabilities"), dict):
        raise ValueError("the task gives no probabilities of classes")
    has_one_label = isinstance(record.reference, str)
    true = [record.reference] if has_one_label else record.reference
    names = list(probabilities)[1:] if has_one_label and len(probabilities) == 2 else list(probabilities)
    return {"probabilities": [[probabilities[name] for name in names]], "true": [[int(name in true) for name in names]]}


def _curve(probabilities: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the false positives at each distinct probability, from the highest down, after a first 0."""
    order = np.argsort(-probabilities)
    ends = np.append(np.flatnonzero(np.diff(probabilities[order])), len(order) - 1)
    hits = true[order].cumsum()[ends]
    return np.append(0, hits), np.append(0, ends + 1 - hits)


def _area_under_roc(hits: np.ndarray, false: np.ndarray) -> float:
    return float((np.diff(false) * (hits[1:] + hits[:-1]) / 2).sum() / (hits[-1] * false[-1]))


def _average_precision(hits: np.ndarray, false: np.ndarray) -> float:
    return float((np.diff(hits) * hits[1:] / (hits + false)[1:]).sum() / hits[-1])


def _mean_over_classes(of_a_class: Callable[[np.ndarray, np.ndarray], float]) -> Metric:
    """Each class against the rest. One that no row has, or that every row has, is left out."""

    def score(lists: Counts) -> float:
        columns = zip(np.array(lists["probabilities"]).T, np.array(lists["true"]).T, strict=True)
        scores = [of_a_class(*_curve(own, true)) for own, true in columns if 0 < true.sum() < len(true)]
        return sum(scores) / len(scores) if scores else math.nan

    return Metric(_count, score, needs=("labels",), bounds=SHARE)


auroc = _mean_over_classes(_area_under_roc)
average_precision = _mean_over_classes(_average_precision)
