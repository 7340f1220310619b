"""Put a model in training or evaluation mode, with random numbers that nothing else can disturb."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn.attention import SDPBackend, sdpa_kernel

from errors import UserError
from imports import moved
from modeling._kernels import check_kernels, uses_kernels
from modeling.half import autocast_experts, forget_casts
from modeling.lora import has_adapter
from modeling.quantized import NEEDS_LORA, is_quantized
from modeling.weights import is_new
from running.budgets import default_budgets
from running.capacity import check_capacity
from running.compiling import compile_layers as compile_layers
from running.processes import working_dtype
from running.sharding import Sharded, check_sharding, gathered
from tasks.base import Task

__getattr__ = moved(__name__, Objective="train", distribute="train")
# All but cuDNN's, as in processes.py, for `evaluate` in a user's own loop.
_ATTENTION_KERNELS = [
    kernel for name, kernel in SDPBackend.__members__.items() if name not in ("CUDNN_ATTENTION", "ERROR")
]


def seed_everything(*numbers: int) -> None:
    """Seeded from (seed, step, rank), a step's dropout does not depend on evaluations or restarts before it."""
    set_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def load_model(accelerator: Accelerator, task: Task, trains: bool | None = None) -> Any:
    config, dtype = task.config, working_dtype(accelerator)
    task.trains = task.trains if trains is None else trains
    check_capacity(accelerator, task, task.trains)
    if config.train.shard:
        model, stored = _load_narrow(accelerator, task, dtype)
    else:
        model = _load(task, torch.float32 if accelerator.device.type == "cpu" else dtype)
    model.to(accelerator.device)
    if uses_kernels(model):
        with torch.no_grad(), accelerator.autocast():
            check_kernels(model, task.probe(model))
    with evaluating(accelerator, model, task):
        pass  # Entering it runs the task's start-up checks, before anything is written.
    if config.train.shard and task.trains:
        Sharded(accelerator, model, task, stored)
    return model.train()


def _load(task: Task, frozen_dtype: torch.dtype, as_stored: bool = False) -> Any:
    seed_everything(task.config.seed)  # New weights are the same on every rank, and after a restart.
    task.loads_as_stored = as_stored
    model = task.load_model(frozen_dtype)
    if is_quantized(model) and task.trains and not has_adapter(model):
        raise UserError(NEEDS_LORA)
    task.restore_added(model)
    autocast_experts(model)
    return model


def _load_narrow(accelerator: Accelerator, task: Task, dtype: torch.dtype) -> tuple[Any, dict[Any, torch.Tensor]]:
    """A model that is to be sharded, no wider than `dtype`; and its weights as stored, mapped from their files."""
    check_sharding(accelerator)
    model = _load(task, dtype, as_stored=task.trains or dtype != torch.float32)
    if is_quantized(model):
        raise UserError("train.shard cannot share out quantized weights. Turn it off.")
    made_here = [*model.buffers(), *filter(is_new, model.parameters())]
    if dtype == torch.float32 and any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in made_here):
        model = _load(task, dtype)  # They were rounded, and would not be those of an unsharded run.
    stored = {parameter: parameter.data for parameter in model.parameters()}
    for parameter, data in stored.items():
        parameter.data = data.to(accelerator.device, None if dtype == torch.float32 else dtype)
    if task.loads_as_stored and not has_adapter(model):  # Its saved weights will be fp32.
        for part in (model.config, *(getattr(model.config, key) or model.config for key in model.config.sub_configs)):
            part.dtype = torch.float32
    model.working_dtype = dtype
    return model, stored


@contextmanager
def evaluating(accelerator: Accelerator, model: Any, task: Task) -> Iterator[None]:
    """Evaluation mode. On the way out, the model's mode and every random generator are as they were."""
    was_training, python_state, numpy_state = model.training, random.getstate(), np.random.get_state()
    device = accelerator.device
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.no_grad(),
            gathered(model),
            accelerator.autocast(),
            _uncompiled(task),
            sdpa_kernel(_ATTENTION_KERNELS),
        ):
            model.eval()
            if task.prepared_model is not model:
                task.budgets = default_budgets(accelerator, model, task.trains, task.config.train.shard)
                task.prepare(model)
            yield
    finally:
        forget_casts()
        if model.training != was_training:
            model.train(was_training)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _uncompiled(task: Task) -> Any:
    """Generation changes shape at every token, which would compile again and again."""
    return torch.compiler.set_stance("force_eager" if task.config.train.compile else "default")
