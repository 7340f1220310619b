"""Turn off all that makes a model random in training. Much of it is a number that a layer holds."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.models.layers import in_evaluation_mode

_RATE = re.compile("dropout|pdrop|layerdrop|jitter")


def turn_off_dropout(model: PreTrainedModel, probe: dict[str, Tensor]) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in _rates(module):
            setattr(module, name, 0.0)
    config = model.config.get_text_config(decoder=True)
    if (in_the_config := _rates(config)) and _is_random(model, probe):
        for name in in_the_config:
            setattr(config, name, 0.0)
        say(f"Note: this model reads {', '.join(in_the_config)} from its config, so the saved one has 0 there too.")


def _rates(holder: Any) -> list[str]:
    return [name for name, value in vars(holder).items() if _RATE.search(name) and isinstance(value, float) and value]


def _is_random(model: PreTrainedModel, probe: dict[str, Tensor]) -> bool:
    inputs = {name: tensor.to(model.device) for name, tensor in probe.items()}
    with torch.no_grad(), in_evaluation_mode(model):  # It puts each part's mode back.
        model.train()
        first, second = (model(**inputs).logits.float() for _ in range(2))
    return not torch.allclose(first, second, rtol=1e-5, atol=1e-5)
