"""Load a task's model for this hardware: in the right precision, on its device, and checked."""

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from plainloop.errors import UserError
from plainloop.hardware.budgets import Budgets, default_budgets, least_memory
from plainloop.hardware.modes import without_gradients
from plainloop.hardware.processes import working_dtype
from plainloop.hardware.sharding import check_sharding
from plainloop.models.experts import autocast_experts
from plainloop.models.lora import has_adapter
from plainloop.models.quantize import NEEDS_LORA, is_quantized
from plainloop.models.weights import added_parameters, restore_added
from plainloop.rng import seed_everything
from plainloop.runners.kernels import check_kernels, uses_kernels
from plainloop.startup.capacity import check_capacity
from plainloop.tasks.base import Task


def load_model(accelerator: Accelerator, task: Task) -> tuple[PreTrainedModel, dict[Tensor, Tensor]]:
    """The model. If it is to be sharded, also its weights as stored, before any rounding."""
    config, dtype = task.config, working_dtype(accelerator)
    check_capacity(accelerator, task)
    if config.train.shard:
        check_sharding(accelerator)
    seed_everything(config.seed)  # New weights are the same on every rank, and after a restart.
    model = task.load_model(torch.float32 if accelerator.device.type == "cpu" and not config.train.shard else dtype)
    if is_quantized(model) and config.trains and not has_adapter(model):
        raise UserError(NEEDS_LORA)
    if not task.loaded_names and not model.training:  # The task has loaded it by itself.
        model.train()
    restore_added(model, added_parameters(model, task.loaded_names), config.model)
    autocast_experts(model)

    stored_weights = _narrow(model, accelerator.device, dtype) if config.train.shard else {}
    model.to(accelerator.device)
    if uses_kernels(model):
        with torch.no_grad(), accelerator.autocast():
            check_kernels(model, task.probe(model))
    return model, stored_weights if config.trains else {}


def _narrow(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Until it is sharded, a model is no wider than the run's precision. Returns the weights that it had."""
    if is_quantized(model):
        raise UserError("train.shard cannot share out quantized weights. Turn it off.")
    stored: dict[Tensor, Tensor] = {parameter: parameter.data for parameter in model.parameters()}
    for parameter, data in stored.items():
        parameter.data = data.to(device, None if dtype == torch.float32 else dtype)
    return stored


def prepare(accelerator: Accelerator, task: Task, model: PreTrainedModel) -> Budgets:
    """Run the start-up checks, where a recipe also makes its teacher. Returns the default token budgets."""
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise UserError("This model is sharded. Evaluate it with the run's own `evaluator.evaluate(model, data)`.")
    with without_gradients(accelerator, model):
        budgets = default_budgets(model, task.config, accelerator.device, least_memory(accelerator))
        task.prepare_once(model)
        task.runner_for(model)
    return budgets
