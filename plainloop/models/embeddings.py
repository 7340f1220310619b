"""Add tokens to embeddings that carry an adapter. transformers would resize the layer, and leave the adapter short."""

import torch
from transformers import PreTrainedModel

from plainloop.models.lora import embedding_layers


def has_adapter_on_embeddings(model: PreTrainedModel) -> bool:
    wrapped = ("base_layer", "original_module")  # What peft's wrappers call the layer that they hold.
    return any(hasattr(layer, name) for layer in embedding_layers(model) for name in wrapped)


def grow_adapted_embeddings(model: PreTrainedModel, tokens: int) -> None:
    """A new token starts as the mean of the others, in the layer and in its adapter alike."""
    before = len(embedding_layers(model)[0].weight)
    for layer in embedding_layers(model):
        for name, parameter in layer.named_parameters():
            axis = 1 if "lora_embedding_A" in name else 0
            if parameter.shape[axis] == before:  # A head that shares its weight has grown with the embeddings.
                mean = parameter.data.mean(axis, keepdim=True)
                parameter.data = torch.cat([parameter.data, mean.repeat_interleave(tokens - before, axis)], axis)
        for module in layer.modules():
            if isinstance(module, torch.nn.Embedding):
                module.num_embeddings = len(module.weight)
            elif isinstance(module, torch.nn.Linear):
                module.out_features = len(module.weight)
    model.config.get_text_config().vocab_size = tokens
