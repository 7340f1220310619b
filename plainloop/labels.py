"""Class labels and word tags, as the tasks, the metrics and the report all read them."""

from typing import Any

# In a group whose rows all have one label, these look like that class's score, and are not. So they are never shown.
OVER_CLASSES = ("f1", "precision", "recall", "auroc", "average_precision")


def is_unnamed(label: str) -> bool:
    """A number, or what transformers calls a class that was given no name."""
    return label.removeprefix("LABEL_").isdecimal()


def class_hits(prediction: Any, reference: Any, by_word: bool) -> tuple[list[str], list[str], list[str]]:
    """A row's labels: those that were found, those that were predicted, and the true ones."""
    predicted, true = ([value] if isinstance(value, str) else value for value in (prediction, reference))
    if by_word:
        return [tag for tag, wanted in zip(predicted, true, strict=True) if tag == wanted], predicted, true
    return [label for label in predicted if label in true], predicted, true


def entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """The (type, start, end) spans in IOB1, IOB2 or IOBES tags. A stray I- starts an entity, as in conlleval."""
    spans: list[tuple[str, int, int]] = []
    inside = None
    for position, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] in ("-", "") else ("I", tag)
        if prefix in "IEL" and kind == inside:
            spans[-1] = (kind, spans[-1][1], position)
        elif tag != "O":
            spans.append((kind, position, position))
        inside = kind if prefix in "BI" else None
    return set(spans)


class GroupLabels:
    """Finds the groups in which every row has the same true label."""

    def __init__(self) -> None:
        self.labels: dict[tuple[Any, ...], Any] = {}  # None once they differ.

    def add(self, group: dict[str, Any], values: dict[str, Any], reference: Any) -> None:
        for group_key in group.items() if "probabilities" in values and reference is not None else ():
            if self.labels.setdefault(group_key, reference) != reference:
                self.labels[group_key] = None

    def is_one_class(self, group_key: tuple[Any, ...]) -> bool:
        return self.labels.get(group_key) is not None
