"""Before a model is loaded: choose what evaluation gathers, and refuse a model that cannot fit, whatever the batch."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil
import torch
from accelerate import Accelerator

from plainloop.config import RunConfig
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.hardware.budgets import least_memory
from plainloop.hardware.processes import working_dtype
from plainloop.models.origins import base_of
from plainloop.models.quantize import will_be_quantized
from plainloop.models.shards import count_gathered
from plainloop.source_code import PACKAGE, is_defined_in
from plainloop.tasks.base import Task
from plainloop.training.optimizer import make_optimizer

Gathers = Literal["whole", "layers"] | None
_ROOMY = 0.75  # With more of the memory taken by weights, the batches would be too small.


@dataclass(frozen=True)
class Sizes:
    parameters: int = 0
    gathered: int = 0  # Those that a rank holds whole while it runs layer by layer.
    weight: float = 0  # This and the rest are bytes a parameter.
    gradient: int = 0
    optimizer: int = 0
    working: int = 0  # In the run's precision.


def check_capacity(accelerator: Accelerator, task: Task) -> Gathers:
    """Returns `RunConfig.gathers`. The figures are lower bounds, so a run that could work is never refused.

    Every rank must call this.
    """
    config, memory, ranks = task.config, _memory_of_a_process(accelerator), accelerator.num_processes
    sizes = _sizes(task, working_dtype(accelerator).itemsize)
    gathers = choose_gathering(config, sizes, ranks, memory)
    evaluates = _evaluates(task)
    for what, size in needs(sizes, gathers, ranks, config.trains, evaluates).items():
        if size > memory:
            raise UserError(
                f"'{config.model.name}' does not fit. With {sizes.parameters / 1e9:.3g} billion parameters, {what} "
                f"take {size / 1e9:.3g} GB in each process ({size / sizes.parameters:.3g} bytes a parameter), which "
                f"has {memory / 1e9:.3g} GB. What would help: {_remedies(config, gathers)}. See docs/large-models.md."
            )
    if gathers == "layers" and evaluates:
        say("The weights stay sharded to evaluate and generate, and are gathered a layer at a time (eval.shard).")
    elif gathers and evaluates:
        say("Each process holds the whole weights to evaluate and generate, in the run's precision (eval.shard).")
    return gathers


def choose_gathering(config: RunConfig, sizes: Sizes, ranks: int, memory: float) -> Gathers:
    def most(gathers: Gathers) -> float:
        return max(needs(sizes, gathers, ranks, config.trains, evaluates=True).values())

    if config.eval.shard is True:
        return "layers"
    least_sharded: Gathers = "whole" if config.train.shard else None
    is_free_to_shard = config.train.shard or not (config.trains or will_be_quantized(config.model))
    if config.eval.shard is False or not is_free_to_shard:
        return least_sharded
    fastest_first: list[Gathers] = [least_sharded, "whole", "layers"]
    roomy = [gathers for gathers in fastest_first if most(gathers) <= _ROOMY * memory]
    return roomy[0] if roomy else min(fastest_first, key=most)


def needs(sizes: Sizes, gathers: Gathers, ranks: int, trains: bool, evaluates: bool) -> dict[str, float]:
    """The bytes that a process holds at each stage."""
    held = "its weights, gradients and optimizer" if sizes.gradient else "its weights"
    total = sizes.parameters * (sizes.weight + sizes.gradient + sizes.optimizer)
    whole, layers = sizes.parameters * sizes.working, sizes.gathered * sizes.working
    if not gathers:
        return {held: total}
    if not trains:
        return {held: whole} if gathers == "whole" else {f"a share of {held}, and two layers": whole / ranks + layers}
    stages = {f"a share of {held}, and two layers": total / ranks + layers}
    if gathers == "whole" and evaluates:
        share = sizes.parameters * (sizes.weight + sizes.optimizer) / ranks
        stages["the whole weights that evaluation gathers, beside its share"] = share + whole
    return stages


def _sizes(task: Task, working: int) -> Sizes:
    config = task.config
    parameters = gathered = optimizer = 0
    with suppress(Exception), torch.device("meta"):  # Not every model can be built from its config alone.
        empty = task.model_class(config.model).from_config(copy.deepcopy(task.model_config), trust_remote_code=False)
        parameters = sum(parameter.numel() for parameter in empty.parameters())
        gathered = count_gathered(empty)
        if type(make_optimizer(empty, config.train)) is torch.optim.AdamW and not hasattr(task, "optimizers"):
            optimizer = 8
    if will_be_quantized(config.model):
        return Sizes(parameters, gathered, weight=0.5, working=working)
    if config.model.lora or base_of(config.model):
        return Sizes(parameters, gathered, weight=working, working=working)
    may_freeze = not is_defined_in(type(task).load_model, PACKAGE)
    if may_freeze or not config.trains:
        return Sizes(parameters, gathered, weight=4, working=working)
    return Sizes(parameters, gathered, weight=4, gradient=4, optimizer=optimizer, working=working)


def _evaluates(task: Task) -> bool:
    """Or runs the model in the same way, for samples or for a loss over the whole step."""
    config = task.config
    has_sets = bool(config.data.eval or config.data.eval_fraction or config.given.eval_rows)
    return has_sets or not config.trains or hasattr(task, "rollout") or hasattr(task, "step_loss")


def _remedies(config: RunConfig, gathers: Gathers) -> str:
    if gathers == "whole" and config.eval.shard is False:
        return "eval.shard: auto"
    if not config.trains:
        return "more processes, with eval.shard: auto; model.quantize: nf4"
    sharding = "more processes" if gathers else "train.shard: true on more processes"
    return f"{sharding}; model.lora; model.quantize: nf4 with model.lora"


def _memory_of_a_process(accelerator: Accelerator) -> float:
    on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return least_memory(accelerator) or (psutil.virtual_memory().total + psutil.swap_memory().total) / on_this_machine
