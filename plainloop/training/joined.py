"""Several optimizers as one, for a task that defines `optimizers`. The schedule and checkpoints then cover them all."""

from collections import Counter
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from plainloop.errors import UserError


class Joined(Optimizer):
    """It holds every group and all the state, and lends each optimizer its own for a step."""

    def __init__(self, optimizers: list[Optimizer], model: nn.Module) -> None:
        groups = [group | {"optimizer": n} for n, own in enumerate(optimizers) for group in own.param_groups]
        _check_each_has_one(groups, model)
        super().__init__([group | {"peak_lr": group["lr"]} for group in groups], {})
        self.kind = " and ".join(type(own).__name__ for own in optimizers)
        self.steps = [partial(_step_with, own) for own in optimizers]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for number, step in enumerate(self.steps):
            step([group for group in self.param_groups if group["optimizer"] == number], self.state)


def _step_with(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> None:
    optimizer.param_groups, optimizer.state = groups, state
    optimizer.step()


def _check_each_has_one(groups: list[dict[str, Any]], model: nn.Module) -> None:
    times = Counter(parameter for group in groups for parameter in group["params"])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and times[parameter] != 1:
            raise UserError(
                f"`optimizers` must give each trained weight to one, and gives {name} to {times[parameter]}."
            )
