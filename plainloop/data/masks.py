"""A text whose masks are to be filled in. In a long text, each mask gets a window with itself in the middle."""

from transformers import PreTrainedTokenizerBase

from plainloop.batch import Example
from plainloop.data.fields import Fields
from plainloop.errors import UserError


def around_the_masks(fields: Fields, tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Example]:
    ids = tokenizer(fields.text("text"), verbose=False)["input_ids"]
    masks = [position for position, token in enumerate(ids) if token == tokenizer.mask_token_id]
    if not masks:
        raise UserError(f"the text has no {tokenizer.mask_token} to fill in.")
    if len(ids) <= max_length:
        return [Example({"input_ids": ids, "masks": masks}, len(ids), 0, labelled=False)]
    fields.note(f"the text is over model.max_length {max_length}, so a mask sees only the tokens around it")
    alone = tokenizer(tokenizer.mask_token)["input_ids"]
    place = alone.index(tokenizer.mask_token_id)
    before, after = alone[:place], alone[place + 1 :]
    room = max(max_length - len(before + after), 1)
    examples = []
    for position in masks:
        start = min(max(position - room // 2, len(before)), len(ids) - len(after) - room)
        window = before + ids[start : start + room] + after
        inputs = {"input_ids": window, "masks": [position - start + len(before)]}
        examples.append(Example(inputs, len(window), 0, labelled=False))
    return examples
