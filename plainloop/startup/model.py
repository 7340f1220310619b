"""Load a task's model for this hardware: in the right precision, on its device, and checked."""

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.config import RunConfig
from plainloop.errors import UserError
from plainloop.hardware.budgets import Budgets, default_budgets, least_memory
from plainloop.hardware.modes import without_gradients
from plainloop.hardware.processes import working_dtype
from plainloop.hardware.sharding import check_sharding, make_mesh
from plainloop.models.experts import autocast_experts
from plainloop.models.lockstep import Lockstep, in_step
from plainloop.models.lora import has_adapter
from plainloop.models.quantize import CANNOT_SHARD, NEEDS_LORA, is_quantized
from plainloop.models.shards import place_unsharded, shard_layers
from plainloop.models.weights import added_parameters, restore_added
from plainloop.rng import seed_everything
from plainloop.runners.kernels import check_kernels, uses_kernels
from plainloop.startup.capacity import check_capacity
from plainloop.tasks.base import Task


def load_model(accelerator: Accelerator, task: Task) -> tuple[PreTrainedModel, dict[Tensor, Tensor]]:
    """The model. If it is to be trained sharded, also the weights outside its layers, before any rounding."""
    task.fit_to_memory(check_capacity(accelerator, task))
    config, dtype = task.config, working_dtype(accelerator)
    if config.gathers and config.trains:
        check_sharding(accelerator)
    seed_everything(config.seed)  # New weights are the same on every rank, and after a restart.
    model = task.load_model(torch.float32 if accelerator.device.type == "cpu" and not config.gathers else dtype)
    if is_quantized(model) and config.trains and not has_adapter(model):
        raise UserError(NEEDS_LORA)
    if not task.loaded_names and not model.training:  # The task has loaded it by itself.
        model.train()
    restore_added(model, added_parameters(model, task.loaded_names), config.model)
    autocast_experts(model)

    stored_weights = _place(accelerator, model, config)
    if uses_kernels(model):
        with torch.no_grad(), accelerator.autocast(), in_step(model):
            check_kernels(model, task.probe(model))
    return model, stored_weights if config.trains else {}


def _place(accelerator: Accelerator, model: PreTrainedModel, config: RunConfig) -> dict[Tensor, Tensor]:
    device, dtype = accelerator.device, working_dtype(accelerator)
    if not config.gathers:
        model.to(device)
        return {}
    if is_quantized(model):
        raise UserError(CANNOT_SHARD)
    if config.trains or config.gathers == "layers":
        shard_layers(model, Lockstep(make_mesh(accelerator), device, dtype), config.trains)
    return place_unsharded(model, device, dtype)


def prepare(accelerator: Accelerator, task: Task, model: PreTrainedModel) -> Budgets:
    """Run the start-up checks, where a recipe also makes its teacher. Returns the default token budgets."""
    memory = least_memory(accelerator)
    with in_step(model), without_gradients(accelerator, model):
        budgets = default_budgets(model, task.config, accelerator.device, memory)
        task.prepare_once(model)
        task.runner_for(model)
    return budgets
