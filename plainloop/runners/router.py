"""A mixture of experts' load-balancing loss, taken over each row alone, so that it does not depend on the split."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.models.layers import BUILT_OTHERWISE


def wants_router_loss(model: PreTrainedModel) -> bool:
    return bool(getattr(model.config.get_text_config(decoder=True), "output_router_logits", False))


def router_weight(model: PreTrainedModel, ids: Tensor, tolerance: float) -> float | None:
    """What the model multiplies `router_losses` by in its own loss. None if it has a loss of another form."""
    try:
        with recording_routers(model) as routers:
            own = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        plain = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, output_router_logits=False).loss
        slots = torch.arange(ids.numel(), device=ids.device)[None]
        weight = model.config.get_text_config(decoder=True).router_aux_loss_coef
        ours = weight * router_losses(model, routers, slots, torch.ones_like(ids))[0]
    except torch.OutOfMemoryError:
        raise
    except BUILT_OTHERWISE:
        return None
    return weight if abs(own - plain - ours) <= max(1e-3, tolerance) * ours + 3e-7 * own else None


@contextmanager
def recording_routers(model: PreTrainedModel) -> Iterator[list[Any]]:
    """For each call of the model, each layer's router logits."""
    calls: list[Any] = []
    with model.base_model.register_forward_hook(lambda _, __, output: calls.append(output.router_logits)):
        yield calls


def router_losses(model: PreTrainedModel, calls: list[Any], slots: Tensor, mask: Tensor) -> Tensor:
    """What transformers computes for a batch of one, for each row. `slots` says where its tokens' logits are."""
    top_k = model.config.get_text_config(decoder=True).num_experts_per_tok
    layers = [torch.cat([logits.flatten(0, -2) for logits in layer]) for layer in zip(*calls, strict=True)]
    probabilities = torch.stack(layers).float().softmax(-1)  # [layers, tokens, experts]
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
    share_of_row = (mask / mask.sum(1, keepdim=True))[..., None]
    load, preference = ((values.mean(0)[slots] * share_of_row).sum(1) for values in (chosen, probabilities))
    return probabilities.shape[-1] * (load * preference).sum(-1)
