"""A second model, such as a teacher or a reference."""

from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel

from plainloop.config import Model
from plainloop.errors import UserError
from plainloop.models.load import (
    Tokenizer,
    grow_embeddings,
    load_as_stored,
    load_part,
    load_tokenizer,
    load_weights,
    position_limit,
)
from plainloop.models.lockstep import lockstep_of
from plainloop.models.origins import base_of
from plainloop.models.quantize import will_be_quantized
from plainloop.models.shards import place_unsharded, shard_layers
from plainloop.tensors import compute_dtype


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
    """On the device of the first, and sharded if that is."""

    def load(dtype: torch.dtype | str) -> PreTrainedModel:
        model = load_weights(auto_class, options, lora_task, **options.kwargs | {"dtype": dtype})
        if options.add_tokens:
            grow_embeddings(model, len(load_tokenizer(options)))
        return model.requires_grad_(False).eval()

    lockstep = lockstep_of(beside)
    if lockstep is None or will_be_quantized(options):
        return load(compute_dtype(next(beside.parameters()))).to(beside.device)
    model = load(lockstep.dtype) if base_of(options) else load_as_stored(load, lockstep.dtype)
    shard_layers(model, lockstep, will_train=False)
    place_unsharded(model, lockstep.device, lockstep.dtype)
    return model
