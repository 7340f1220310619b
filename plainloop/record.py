"""What is kept of an evaluated row, and what a metric gets."""

import copy
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Self


@dataclass
class Record:
    """All that is kept of one evaluated row."""

    index: int = 0
    hash: str = ""
    loss: float = 0.0  # Summed over the row's targets.
    tokens: int = 0  # The number of targets.
    values: dict[str, Any] = field(default_factory=dict)  # Sums of per-token metrics; a classifier's probabilities.
    # These two default to None. The class itself must not hold that default: see evaluation/counting.py.
    prediction: Any = field(default_factory=NoneType)  # Generated text, a label, or a list of labels or tags.
    reference: Any = field(default_factory=NoneType)
    cut_off: bool | None = None  # Whether max_new_tokens ended the text.
    group: dict[str, str | None] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)  # Every column of the data file.
    thought: str | None = None  # What the model thought before its answer. It is not part of the prediction.
    references: list[str] | None = None  # Every accepted answer, if the row lists them.
    samples: list[str] | None = None  # If several texts were drawn. The prediction is the first.
    messages: list[dict[str, Any]] | None = None  # A whole episode. The prediction is its last answer.
    episode: dict[str, int] | None = None  # Its numbers of turns, calls, failed_calls and cut_results.
    columns: dict[str, Any] = field(default_factory=dict)  # Those that eval.keep_columns names.
    truncated: str | None = None  # Why the row was cut to fit, if it was.
    seen: str | None = None  # Of such a row, the start and the end of what the model got.
    where: str = ""  # Its file and line, for messages.
    raw: Any = field(default_factory=NoneType)  # The text as it was written, with its thought and special tokens.
    sample_parts: list[dict[str, Any]] | None = None  # Each sample's `raw`, `thought` and `cut_off`, where they tell.

    def __post_init__(self) -> None:
        if self.raw is None and isinstance(self.prediction, str):
            self.raw = self.prediction

    def with_prediction(self, prediction: Any, **parts: Any) -> Self:
        """The same row with another answer, such as one of its samples."""
        other = copy.copy(self)
        other.prediction, other.raw, other.thought = prediction, parts.get("raw") or prediction, parts.get("thought")
        other.cut_off = parts.get("cut_off", self.cut_off)
        return other
