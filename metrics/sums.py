"""One metric as a weighted sum of others, as a reward of several parts is."""

import math

from plainloop.evaluation.metric import Counts, Metric, ratio


def weights_of(names: str | list[str] | dict[str, float]) -> dict[str, float]:
    if isinstance(names, dict):
        return names
    return dict.fromkeys([names] if isinstance(names, str) else names, 1.0)


def weighted_sum(parts: dict[str, Metric], weights: list[float]) -> Metric:
    """Of each row's scores. A part where lower is better is negated, and one that leaves the row out adds nothing."""

    def combine(counts: dict[str, Counts]) -> Counts | None:
        terms = []
        for (key, part), weight in zip(parts.items(), weights, strict=True):
            if key in counts:
                terms.append((weight if part.higher_is_better else -weight) * float(part.score(counts[key])))
        return {"sum": sum(terms), "n": 1} if terms else None

    return Metric(lambda record: None, ratio, bounds=(-math.inf, math.inf), combine=combine)
