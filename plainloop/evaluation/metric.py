"""What a metric is: counts made from one record, and a score made from summed counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from plainloop.record import Record
from plainloop.waiting import call

# Numbers add up over rows. Lists are joined, for a metric that needs the whole set at once.
Counts = dict[str, Any]
Kind = Literal["tokens", "text", "labels", "tags", "choices"]
SHARE = (0.0, 1.0)


@dataclass(frozen=True)
class Metric:
    count: Callable[[Record], Counts | None]  # None leaves the row out.
    score: Callable[[Counts], float]
    higher_is_better: bool = True
    needs: tuple[Kind, ...] = ()  # The task must produce one of these.
    reduction: Callable[[Any, Any], Any] | None = None  # See `per_token`.
    bounds: tuple[float, float] | None = None  # The lowest and highest possible score, for intervals and axes.
    reads_text: bool = True  # For a metric of your own. See `without_text`.
    count_many: Callable[[list[Record]], list[Counts | None]] | None = None  # In place of `count`. See `batched`.
    combine: Callable[[dict[str, Counts]], Counts | None] | None = None  # Likewise, from a row's other counts.
    has_interval: bool = True  # False if resampling the rows would mislead.
    is_built_in: bool = True  # False once it is loaded as my_module.my_metric.


def without_text(metric: Any) -> Any:
    """Say that a metric of your own, or a function of one record, needs no generated text. That saves the time."""
    if isinstance(metric, Metric):
        return replace(metric, reads_text=False)
    metric.reads_text = False
    return metric


def ratio(sums: Counts) -> float:
    return sums["sum"] / max(sums["n"], 1)


class Several(dict[str, Counts]):
    """The counts of a function that gave a dict. Each is logged by itself, as METRIC_NAME."""


def _counts_of(value: Any) -> Counts | None:
    if isinstance(value, Mapping):
        return Several({str(name): {"sum": float(own), "n": 1} for name, own in value.items() if own is not None})
    return None if value is None else {"sum": float(value), "n": 1}


def averaged(function: Callable[[Record], Any], higher_is_better: bool = True) -> Metric:
    """The mean over rows of a function of one record. If that gives a dict, of each of its values."""

    def count(record: Record) -> Counts | None:
        return _counts_of(call(function, record))

    return Metric(count, ratio, higher_is_better, reads_text=getattr(function, "reads_text", True))


def batched(function: Callable[[list[Record]], Sequence[Any]], higher_is_better: bool = True) -> Metric:
    """The mean over rows of a function that takes many records, and gives a value for each. It sees a row once."""

    def count_many(records: list[Record]) -> list[Counts | None]:
        return [_counts_of(value) for value in call(function, records)]

    reads_text = getattr(function, "reads_text", True)
    return Metric(lambda r: count_many([r])[0], ratio, higher_is_better, reads_text=reads_text, count_many=count_many)


def per_token(function: Callable[[Any, Any], Any], higher_is_better: bool = True) -> Metric:
    """The mean over target tokens of `function(logits, targets)`, which sees one chunk of logits at a time."""
    count = partial(count_per_token, getattr(function, "__name__", ""))
    return Metric(count, ratio, higher_is_better, ("tokens",), reduction=function, reads_text=False)


def count_per_token(key: str, record: Record) -> Counts | None:
    """A row's sum stands in its values, under the key that the metric is logged with."""
    return {"sum": record.values[key], "n": record.tokens} if record.tokens else None


def add_counts(sums: Counts, counts: Counts) -> None:
    for key, value in counts.items():
        if isinstance(value, list):
            sums.setdefault(key, []).extend(value)
        else:
            sums[key] = sums.get(key, 0) + value


def judges_output(key: str, metric: Metric) -> bool:
    """As against a score on the tokens of the row's own answer."""
    return key not in ("loss", "cut_off") and metric.needs != ("tokens",)
