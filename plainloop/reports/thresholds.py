"""For a classifier of two classes: the precision and the recall that each threshold would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_THRESHOLDS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def by_threshold(lines: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each class in turn, the rarer first. Empty for any other task."""
    rows = []
    for line in lines:
        probabilities = line.get("values", {}).get("probabilities")
        if not (isinstance(probabilities, dict) and len(probabilities) == 2 and isinstance(line["prediction"], str)):
            return []
        if "reference" in line:
            rows.append((line["reference"], probabilities))
    table = []
    for name in sorted(rows[0][1] if rows else [], key=[reference for reference, _ in rows].count):
        is_true = np.array([reference == name for reference, _ in rows])
        chances = np.array([probabilities[name] for _, probabilities in rows])
        for threshold in _THRESHOLDS if is_true.any() else ():
            is_predicted = chances >= threshold
            hits, predicted = int((is_predicted & is_true).sum()), int(is_predicted.sum())
            scores = {"precision": hits / predicted if predicted else None, "recall": hits / int(is_true.sum())}
            table.append({"class": name, "threshold": threshold, "predicted": predicted} | scores)
    return table
