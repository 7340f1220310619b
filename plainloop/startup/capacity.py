"""Before a model is loaded: refuse it if its weights and optimizer cannot fit, whatever the batch."""

import copy
import os
from contextlib import suppress

import psutil
import torch
from accelerate import Accelerator

from plainloop.errors import UserError
from plainloop.hardware.budgets import least_memory
from plainloop.hardware.processes import working_dtype
from plainloop.models.origins import base_of
from plainloop.models.quantize import will_be_quantized
from plainloop.source_code import PACKAGE, is_defined_in
from plainloop.tasks.base import Task
from plainloop.training.optimizer import make_optimizer


def _memory_of_a_process(accelerator: Accelerator) -> float:
    on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return least_memory(accelerator) or (psutil.virtual_memory().total + psutil.swap_memory().total) / on_this_machine


def check_capacity(accelerator: Accelerator, task: Task) -> None:
    """The figures are lower bounds, so a run that could work is never refused. Every rank must call this."""
    config, memory, ranks = task.config, _memory_of_a_process(accelerator), accelerator.num_processes
    trains = config.trains
    count = state = 0
    with suppress(Exception), torch.device("meta"):  # Not every model can be built from its config alone.
        empty = task.model_class(config.model).from_config(copy.deepcopy(task.model_config), trust_remote_code=False)
        count = sum(parameter.numel() for parameter in empty.parameters())
        if type(make_optimizer(empty, config.train)) is torch.optim.AdamW:
            state = 8
    half = working_dtype(accelerator).itemsize
    has_adapter, is_quantized = config.model.lora or base_of(config.model), will_be_quantized(config.model)
    may_freeze = not is_defined_in(type(task).load_model, PACKAGE)
    weight: float = 4
    if is_quantized:
        weight = 0.5
    elif has_adapter or (config.train.shard and not trains):
        weight = half
    state, gradient = (state, 4) if trains and not (has_adapter or may_freeze) else (0, 0)
    each = weight + gradient + state
    needs = {"its weights, gradients and optimizer" if gradient else "its weights": each}
    remedies = ["train.shard: true on more processes", "model.lora", "model.quantize: nf4 with model.lora"]
    if config.train.shard and trains:
        needs = {f"a share of {what}": size / ranks for what, size in needs.items()}
        needs["the whole weights that the start-up checks use"] = 2
        if config.data.eval or config.data.eval_fraction:
            needs["the whole weights that evaluation gathers, beside its share"] = half + (weight + state) / ranks
        remedies[0] = "more processes, or no data.eval"
    elif not trains:
        remedies = ["model.quantize: nf4", "train.shard: true, which evaluates in the run's precision"]
    for what, size in needs.items():
        if count * size > memory:
            raise UserError(
                f"'{config.model.name}' does not fit. With {count / 1e9:.3g} billion parameters, {what} take "
                f"{count * size / 1e9:.3g} GB in each process ({size:.3g} bytes a parameter), which has "
                f"{memory / 1e9:.3g} GB. What would help: {'; '.join(remedies)}. See docs/large-models.md."
            )
