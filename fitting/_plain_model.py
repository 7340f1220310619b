"""Take off a model what a run put on it for speed, so that it pickles and loads like any other."""

from typing import Any

from transformers import PreTrainedModel

from modeling._hooks import hooks_of, package_of
from modeling.packing import has_packed_attention, use_packed_attention

_FOR_THE_RUN = ("modeling._unpadded", "modeling.half", "running.meter")


def make_plain(model: Any, was_checkpointed: bool) -> None:
    for module in model.modules():
        for hooks in hooks_of(module):
            for key in [key for key, hook in hooks.items() if package_of(hook) in _FOR_THE_RUN]:
                del hooks[key]
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        return
    if has_packed_attention(inner):
        use_packed_attention(inner, False)
    if was_checkpointed:
        disable = getattr(inner, "activation_checkpointing_disable", None) or inner.gradient_checkpointing_disable
        disable()
        inner.disable_input_require_grads()
