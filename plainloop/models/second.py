"""A second model, such as a teacher or a reference."""

from typing import Any

from transformers import AutoConfig, PreTrainedModel

from plainloop.config import Model
from plainloop.errors import UserError
from plainloop.models.load import (
    Tokenizer,
    grow_embeddings,
    load_part,
    load_tokenizer,
    load_weights,
    position_limit,
    run_dtype,
)


def check_second_model(name: str, tokenizer: Tokenizer, max_length: int) -> None:
    """It can score the first one's batches only if the token ids mean the same to it. It may have more."""
    its_tokenizer = load_tokenizer(Model(name))
    its_vocabulary = its_tokenizer.get_vocab()
    differing = [token for token, number in tokenizer.get_vocab().items() if its_vocabulary.get(token) != number]
    if differing:
        raise UserError(
            f"'{name}' has another vocabulary than the model that is trained: it lacks {len(differing)} tokens or "
            f"numbers them otherwise, such as {min(differing)!r}. Choose a model with that tokenizer."
        )
    limit = position_limit(load_part(AutoConfig, Model(name)), its_tokenizer)
    if limit < max_length:
        raise UserError(f"'{name}' takes only {limit} tokens. Lower model.max_length to that.")


def load_second_model(
    auto_class: Any, options: Model, lora_task: str | None, beside: PreTrainedModel
) -> PreTrainedModel:
    model = load_weights(auto_class, options, lora_task, **options.kwargs | {"dtype": run_dtype(beside)})
    if options.add_tokens:
        grow_embeddings(model, len(load_tokenizer(options)))
    return model.requires_grad_(False).eval().to(beside.device)
