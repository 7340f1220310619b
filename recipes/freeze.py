"""Freeze some layers, and give others a learning rate of their own. Patterns match parameter names, as in a shell."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from transformers import PreTrainedModel

from plainloop.config import limited
from plainloop.errors import UserError
from plainloop.tasks.causal_lm import CausalLM


class Freeze(CausalLM):
    @dataclass
    class Options:
        frozen: list[str] = field(default_factory=list)
        rates: dict[str, float] = limited({}, at_least=0)  # Peak rates. The first match counts; else train.lr.

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        model = super().load_model(frozen_dtype)
        parameters = dict(model.named_parameters())
        for pattern in [*self.options.frozen, *self.options.rates]:
            if not any(fnmatchcase(name, pattern) for name in parameters):
                raise UserError(
                    f"task_options: '{pattern}' matches no parameter. They are like {list(parameters)[:3]}."
                )
        for name, parameter in parameters.items():
            if any(fnmatchcase(name, pattern) for pattern in self.options.frozen):
                parameter.requires_grad = False
        return model

    def peak_lr_of(self, parameter_name: str) -> float | None:
        return next((lr for pattern, lr in self.options.rates.items() if fnmatchcase(parameter_name, pattern)), None)
