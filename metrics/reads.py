"""Leave a row out of a user's metric if it lacks what the metric reads. A helper, or `asdict`, hides no read."""

from typing import Any

from metrics.base import Counts, Metric, Record

# vars(), copy and pickle read __dict__.
_STANDS_FOR = dict.fromkeys(["prediction", "samples", "thought", "__dict__"], "prediction") | {"reference": "reference"}


class _NoPrediction(BaseException):
    """Ends a metric that reached for a prediction which was not made. Its own `except Exception` lets this pass."""


class _Watched(Record):
    __slots__ = ("read",)
    read: set[str]

    def __new__(cls, *values: Any, **named: Any) -> "_Watched":
        watched = super().__new__(cls)
        watched.read = set()
        return watched

    def with_prediction(self, prediction: Any) -> Record:
        """Copying a field is not reading it. What is read of the copy counts for the row."""
        fields = super().__getattribute__("__dict__")
        copy = _Watched(**fields | {"prediction": prediction})
        copy.read = self.read
        return copy

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__
        if kind := _STANDS_FOR.get(name):
            value("read").add(kind)
            if kind == "prediction" and value("prediction") is None:
                raise _NoPrediction
        return value(name)


def count_watched(metric: Metric, record: Record) -> tuple[Counts | None, set[str]]:
    """The counts of a row, and which of its prediction and its reference the metric read.

    The counts are None if the metric needs what the row lacks.
    """
    watched = _Watched(**vars(record))
    read = watched.read
    try:
        counts = metric.count(watched)
    except _NoPrediction:
        return None, read
    except Exception:
        if "reference" not in read or record.reference is not None:
            raise
        return None, read
    if "prediction" in read and record.prediction is None:  # The metric caught even _NoPrediction.
        return None, read
    if read == {"prediction", "reference"} and record.reference is None:  # It compared with nothing.
        return None, read
    return counts, read
