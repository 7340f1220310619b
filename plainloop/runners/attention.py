"""Our own attention function for transformers, set on our models alone. A layout, if it is given one, does the work."""

from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from plainloop.runners.probes import own_logits, probing, reproduces
from plainloop.tensors import compute_dtype

_NAME = "packed_rows"
_sdpa, sdpa_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]
_HANDED_ON = ("position_ids", "token_type_ids")  # A model may pass these to attention, which has no use for them.
_LAYOUT: ContextVar[Any] = ContextVar("layout", default=None)


def takes_our_attention(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config(decoder=True)
    is_replaceable = model.is_backend_compatible() or config is not model.config
    return is_replaceable and config._attn_implementation in ("sdpa", _NAME)


def can_pack(model: PreTrainedModel) -> bool:
    """Whether the config promises that tokens meet in plain causal attention alone."""
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or []
    return takes_our_attention(model) and set(layer_types) <= {"full_attention", "sliding_attention"}


def has_packed_attention(model: PreTrainedModel) -> bool:
    return model.config.get_text_config(decoder=True)._attn_implementation == _NAME


def use_packed_attention(model: PreTrainedModel, wanted: bool) -> None:
    """In the language model alone, not in its towers."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    text = model.config.get_text_config(decoder=True)
    keys = [key for key in model.config.sub_configs if getattr(model.config, key) is text]
    model.set_attn_implementation(dict.fromkeys(keys or [""], _NAME if wanted else "sdpa"))


def repeat_keys_if_needed(model: PreTrainedModel, probe: dict[str, Tensor]) -> None:
    """A model that is not packed gets our attention too where transformers' own would take quadratic memory."""
    weight = next(model.parameters())
    has_groups = any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())
    if (
        has_groups
        and takes_our_attention(model)
        and lacks_grouped_kernel(weight.new_empty(0).to(compute_dtype(weight)))
    ):
        with probing(model, probe) as tolerance:
            own = own_logits(model, **probe)
            inputs = {name: tensor.to(model.device) for name, tensor in probe.items()}
            use_packed_attention(model, True)
            use_packed_attention(model, reproduces(lambda: model(**inputs).logits, own, tolerance))


def lacks_grouped_kernel(query: Tensor) -> bool:
    """Only flash attention takes grouped key heads, and it needs half precision and a GPU from Ampere on."""
    if not query.is_cuda:
        return False
    return query.dtype == torch.float32 or torch.cuda.get_device_capability(query.device)[0] < 8


def run_in_layout(model: PreTrainedModel, ids: Tensor, positions: Tensor, layout: Any) -> Tensor:
    """The last hidden states, with masks and attention left to the layout's `make_mask` and `attend`."""
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
    before = _LAYOUT.set(layout)  # The model hands no argument of ours on to the function that makes its masks.
    try:
        return model.base_model(**inputs, use_cache=False, layout=layout).last_hidden_state
    finally:
        _LAYOUT.reset(before)


def lean_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **arguments: Any
) -> tuple[Tensor, None]:
    """transformers' sdpa. Given no mask, that leaves key heads grouped, even where only the quadratic kernel can."""
    query, key, value = (states.to(compute_dtype(value)) for states in (query, key, value))  # Before any copy.
    groups = getattr(module, "num_key_value_groups", 1)
    if groups > 1 and attention_mask is None and lacks_grouped_kernel(query):
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # One that has no groups.
    return _sdpa(module, query, key, value, attention_mask, *more, **arguments)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    layout: Any = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if layout is None:  # An ordinary call of the model works as before.
        return lean_sdpa(module, query, key, value, attention_mask, **arguments)
    if more := [name for name, given in arguments.items() if torch.is_tensor(given) and name not in _HANDED_ON]:
        raise ValueError(f"Packed attention would ignore {more}.")
    # Under autocast, rotary keys and queries are fp32. Cast now, they are laid out and kept at half the size.
    query, key, value = (states.to(compute_dtype(value)) for states in (query, key, value))
    return layout.attend(module, query, key, value, mask=attention_mask, **arguments), None


def _mask(**arguments: Any) -> Tensor | None:
    layout = _LAYOUT.get()
    return layout.make_mask(**arguments) if layout else sdpa_mask(**arguments)
