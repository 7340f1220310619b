"""Notes on columns that look as if they matter, and that encoding a row never read."""

from typing import Any

from plainloop.data.fields import Fields, kind_of_file, simplify

_WINNER = "If it says which answer won, a `map` must put that one in `chosen`"
_ADVICE = {
    "chosen rejected rejected_response response_rejected": "To learn from pairs, see configs/dpo.yaml",
    "image images image_path image_url img picture audio_path video videos audio audios": (
        "The model gets the text alone. It needs task: multimodal, and for a column of another name, `columns`"
    ),
    "weight weights loss_weight sample_weight": "To weight rows, see configs/row_weights.yaml",
    "negative negatives neg hard_negative hard_negatives negative_passages negative_ctxs": (
        "To learn from wrong passages, see configs/embedding.yaml and configs/reranker.yaml"
    ),
    "winner preference overall_preference better_response_id preferred": _WINNER,
    """history system system_prompt system_message tools functions context input passage choices options reasoning
    reasoning_content thinking thought rationale complex_cot text_pair sentence2 question2 hypothesis query""": (
        "If the model should see it, name it in the source's `columns`, or put it in with `map`"
    ),
}
_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def note_unused(fields: Fields, also_used: list[str]) -> None:
    for column, value in fields.row.items():
        if column in fields.read or column in also_used:
            continue
        picks_a_side = simplify(column) in ("label", "labels") and "chosen" in fields.columns
        if advice := _WINNER if picks_a_side else _advice(simplify(column), value):
            fields.note(f"the column '{column}' is not used. {advice}")


def _advice(name: str, value: Any) -> str | None:
    if name in ("label", "kto_tag") and (value is False or value in ("false", "False", "FALSE")):
        return "It is false, as for a rejected answer, but the row counts like any other. A `map` can leave it out"
    if name == "file_name" and kind_of_file(value):
        return _BY_NAME["image"]
    name = "thought" if "thinking" in name or "reasoning_" in name else name
    return _BY_NAME.get(name) if value not in (None, "", [], "[]") else None
