"""A question's choices, which of them is right, and every answer that a row accepts."""

from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from plainloop.data.fields import IS_ONE_PAST_THE_END, Fields, as_list, as_text, in_cell
from plainloop.errors import UserError


def read_choices(fields: Fields) -> tuple[list[str], int | None]:
    """The choices and the place of the right one.

    `label` gives that as one of the choices' own labels, or else as an index from 0, a letter, or its text.
    """
    values, own_labels = _listed(fields.value("choices"))
    texts = [as_text(choice, "choices") for choice in values]
    if len(texts) < 2 or not all(texts):
        raise UserError("'choices' must be two or more texts, none of them empty.")
    if not fields.has_target("label") or (fields.class_names("label") and fields.value("label") == -1):
        return texts, None
    if isinstance(marks := fields.value("label"), list):  # A 0 or a 1 for each choice, as in TruthfulQA.
        if len(marks) != len(texts) or marks.count(1) != 1 or marks.count(0) != len(marks) - 1:
            raise UserError("a label that is a list must have a 1 for the one right choice, and a 0 for each other.")
        return texts, marks.index(1)
    label, indices = fields.text("label").strip(), range(len(texts))
    if len(set(texts)) < len(texts):
        fields.note("two choices are the same text. They share the point if one of them is right")
    if own_labels.count(label) == 1:
        return texts, own_labels.index(label)
    if label.isdecimal() and any(own.isdecimal() for own in own_labels):
        raise UserError(f"the label {label} is not one of the choices' own, {', '.join(own_labels)}.")
    if label not in texts or type(fields.value("label")) is int:
        fields.note_number(label, len(texts))
    if type(fields.value("label")) is int and int(label) in indices:
        if int(label) in values and texts[int(label)] != label:
            raise UserError(
                f"the label {label} could be an index or a choice. For an index, write the choices as text."
            )
        return texts, int(label)
    found = {
        n
        for n in indices
        if label in (str(n), texts[n].strip()) or (label and label.upper() == ascii_uppercase[n : n + 1])
    }
    if len({texts[n] for n in found}) != 1:
        cause = "could mean several choices" if found else f"is none of the {len(texts)} choices"
        raise UserError(f"the label '{label[:40]}' {cause}. Give an index from 0 as a number, with `map` if need be.")
    fields.signs.discard(IS_ONE_PAST_THE_END)  # It was a choice's text.
    return texts, min(found)


def _listed(value: Any) -> tuple[list[Any], list[str]]:
    """The choices, and their own labels if they have any."""
    value = in_cell(value) if isinstance(value, str) and value[:1] == "{" else value
    if isinstance(value, dict) and "text" in value:  # As ARC is on the hub.
        values, labels = as_list(value["text"], "choices"), as_list(value.get("label", []), "choices")
    elif isinstance(value, dict):  # By their labels.
        values, labels = list(value.values()), list(value)
    elif all(isinstance(one, dict) and "text" in one for one in as_list(value, "choices")):
        objects = as_list(value, "choices")
        values, labels = [one["text"] for one in objects], [one["label"] for one in objects if "label" in one]
    else:
        values, labels = as_list(value, "choices"), []
    if labels and len(labels) != len(values):
        raise UserError("'choices' must have a label for each text, or none.")
    return values, [as_text(label, "choices").strip() for label in labels]


def read_references(fields: Fields) -> list[str] | None:
    """A column of that name which holds no list of texts is some other thing, such as a paper's sources."""
    if fields.get("references") is not None:
        with suppress(UserError):
            return [as_text(text, "references") for text in fields.items("references")] or None
        fields.note("'references' is no list of texts, so it is not used")
    return None
