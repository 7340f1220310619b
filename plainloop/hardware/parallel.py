"""How the ranks hold a model: a copy each (DDP), or a share each (sharding.py). Both stand behind these few calls."""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from plainloop.config import RunConfig
from plainloop.hardware.processes import ddp_options
from plainloop.hardware.sharding import Sharded
from plainloop.models.lockstep import in_step

PATIENCE = 15  # Seconds that a rank with an error waits for the others to meet it too.


class Replicated:
    """Every rank has the whole model, unless it is only evaluated. One process is the simplest case of that."""

    in_lockstep = False  # Whether every rank must take part in every micro-batch, and in saving.

    def __init__(self, accelerator: Accelerator, model: PreTrainedModel) -> None:
        self.accelerator, self.model = accelerator, model

    @property
    def names(self) -> dict[Any, str]:
        """Of the parameters that the optimizer holds."""
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def wrap(self, objective: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        """An objective that syncs its gradients, and the optimizer to step with."""
        self.accelerator.ddp_handler = ddp_options()
        return self.accelerator.prepare(objective, optimizer)

    def gathered(self, model: nn.Module) -> AbstractContextManager[None]:
        """To evaluate the model, or a copy of it: each rank may run any number of batches. All must enter this."""
        return in_step(model)

    def whole(self, model: nn.Module, folder: Path, with_frozen: bool = False) -> AbstractContextManager[None]:
        """To save into `folder`: the main process has a plain model."""
        return nullcontext()

    def recover(self) -> None:
        """After an error that may have cut a pass short."""


Parallel = Replicated | Sharded


def parallelize(
    accelerator: Accelerator, model: PreTrainedModel, stored: dict[Tensor, Tensor], config: RunConfig
) -> Parallel:
    """`stored` has the weights outside a sharded model's layers, as they were before any rounding."""
    if config.gathers and config.trains:
        return Sharded(accelerator, model, stored, by_layer=config.gathers == "layers")
    return Replicated(accelerator, model)


def all_meet_an_error(accelerator: Accelerator) -> bool:
    """For a rank that has met one. If the others have too, they can still act together."""
    if accelerator.num_processes == 1:
        return True
    store = dist.distributed_c10d._get_default_store()
    deadline = time.monotonic() + PATIENCE
    store.add("plainloop-failed", 1)
    while store.add("plainloop-failed", 0) < accelerator.num_processes:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
