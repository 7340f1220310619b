"""train.shard: each rank keeps a share of the weights, gradients and optimizer state, through torch's FSDP2.

Each layer is gathered while it runs. The rest (embeddings, head, towers) is gathered for a whole micro-batch, so a
task may use it in any way. parallel.py explains the calls that the rest of the code makes.
"""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer
from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.errors import UserError, brief
from plainloop.hardware.processes import working_dtype
from plainloop.models.layers import layers_of
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.weights import is_new, is_own, mark_as_new


class Sharded(nn.Module):
    """Stands where DDP's wrapper would. `stored` has each weight as it was loaded, before any rounding."""

    in_lockstep = True

    def __init__(self, accelerator: Accelerator, model: PreTrainedModel, stored: dict[Any, Tensor]) -> None:
        super().__init__()
        self.accelerator, self.model = accelerator, model
        self.call: Any = None
        self.order: list[Any] | None = None  # The layers that the first micro-batch ran.
        self.ran: list[Any] | None = None  # Those that this one has run so far.
        self.used: set[str] = set()  # The parameters that have had a gradient in this step.
        self.gathered_parameters: set[Any] = set()  # They stand for the trained ones while a layer runs.
        self.units: list[Any] = [*_layers(model), self]
        if not dist.is_initialized():
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        mesh = dist.init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
        policy = MixedPrecisionPolicy(working_dtype(accelerator), torch.float32, cast_forward_inputs=False)
        names = {parameter: name for name, parameter in model.named_parameters()}
        new = [name for parameter, name in names.items() if is_new(parameter)]
        for unit in self.units:
            self._shard(unit, stored, names, mesh, policy)
        mark_as_new(map(model.get_parameter, new))
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            self.units[-1].set_reduce_scatter_unused_params(True)  # Else ranks would send gradients of unequal size.
        if _has_parts(model):  # So the backward pass is the same with and without a tower's output.
            model.enable_input_require_grads()
        for part in (module for module in model.modules() if hasattr(module, "generate")):
            vars(part)["_is_fsdp_managed_module"] = False  # Else `generate` waits for the other ranks at every token.
        self(None)  # FSDP takes the first module that runs for the root.
        self.units[-1].reshard()

    def _shard(
        self, unit: nn.Module, stored: dict[Any, Tensor], names: dict[Any, str], mesh: Any, policy: MixedPrecisionPolicy
    ) -> None:
        before = {p: p.data for p in unit.parameters() if p in stored}
        for parameter in before:
            dtype = torch.float32 if is_own(self.model, parameter) else None
            parameter.data = stored.pop(parameter).to(parameter.device, dtype)
        try:
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not self)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"train.shard cannot take this model: {brief(error)}") from None
        for parameter, data in before.items():  # A frozen copy of the model may share them.
            parameter.data = data
        trained = [names[parameter] for parameter in before if parameter.requires_grad]
        unit.register_forward_pre_hook(partial(self._watch_gradients, trained))
        if unit is not self:
            unit.register_forward_pre_hook(self._keep_in_step, prepend=True)

    def _watch_gradients(self, unwatched: list[str], *_: Any) -> None:
        while unwatched:
            gathered = self.model.get_parameter(name := unwatched.pop())
            self.gathered_parameters.add(gathered)
            gathered.register_post_accumulate_grad_hook(lambda _, name=name: self.used.add(name))

    def _keep_in_step(self, layer: nn.Module, inputs: Any) -> None:
        """A rank that gathered another layer than the others would hang, or get the wrong weights."""
        if self.ran is not None:
            self.ran.append(layer)
            if self.order is not None and self.order[len(self.ran) - 1 : len(self.ran)] != [layer]:
                raise _out_of_step()

    def forward(self, batch: Batch | None, sums: Any = None) -> Any:
        if batch is None:
            return None
        self.ran = [] if torch.is_grad_enabled() else None
        try:
            with self.accelerator.autocast():
                total = self.call(batch, None if batch.is_filler else sums)
        finally:
            ran, self.ran = self.ran, None
        self.order = ran if self.order is None else self.order
        if ran is not None and ran != self.order:
            raise _out_of_step()
        return total * 0 if batch.is_filler else total

    def wrap(self, objective: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        self.used.clear()
        optimizer.register_step_pre_hook(self._drop_unused_gradients)
        return self.around(objective), self.accelerator.prepare(optimizer)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The weights are gathered in the run's precision."""
        try:
            for unit in self.units:
                unit.set_reshard_after_forward(False, recurse=False)
                unit.unshard()
            yield
        finally:
            for unit in self.units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()
                unit.set_reshard_after_forward(unit is not self, recurse=False)
            self.recover()  # FSDP would prefetch by what ran here, which differs between ranks.

    @contextmanager
    def whole(self, folder: Path, with_frozen: bool = False) -> Iterator[None]:
        """The weights lie in a temporary file in `folder`. Those under an adapter come only `with_frozen`."""
        model: Any = self.model
        wanted = [p for p in model.parameters() if with_frozen or is_own(model, p)]
        slots = [(module, name, p) for module in model.modules() for name, p in module._parameters.items()]
        with tempfile.TemporaryFile(dir=folder) if self.accelerator.is_main_process else nullcontext() as file:
            starts = {}
            for parameter in wanted:
                whole = parameter.detach().full_tensor()
                if file:
                    starts[parameter] = file.seek(-file.tell() % 64, 1)
                    file.write(whole.cpu().flatten().view(torch.uint8).numpy().data)
                    file.flush()
            memory = file and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            plain = {parameter: _mapped(parameter, memory, start) for parameter, start in starts.items()}
            try:
                for module, name, parameter in slots:
                    module._parameters[name] = plain.get(parameter, parameter)
                yield
            finally:
                for module, name, parameter in slots:
                    module._parameters[name] = parameter

    def recover(self) -> None:
        if hasattr(self, "reset_iter_state"):
            self.units[-1].reset_iter_state()

    def around(self, objective: nn.Module) -> "Sharded":
        self.call = objective.__call__
        return self

    def _drop_unused_gradients(self, *_: Any) -> None:
        """On one process, a weight that no row of the step has reached gets no update, not even its momentum."""
        trained = {name: parameter for parameter, name in self.names.items() if parameter.requires_grad}
        flags = torch.tensor([name in self.used for name in trained], dtype=torch.int32, device=self.accelerator.device)
        for parameter, is_used in zip(trained.values(), self.accelerator.reduce(flags, "sum").tolist(), strict=True):
            parameter.grad = parameter.grad if is_used else None
        self.used.clear()


def _out_of_step() -> UserError:
    return UserError(
        "train.shard needs every micro-batch to run the same layers in the same order, and this one did not. Does the "
        "model skip layers (set its layerdrop to 0 in model.kwargs), or `score` call it once for each row?"
    )


def _has_parts(model: PreTrainedModel) -> bool:
    return bool(getattr(getattr(model, "config", None), "sub_configs", None))


def _layers(model: PreTrainedModel) -> list[Any]:
    """Those that every row passes through, and that share no weight with another."""
    inner = without_lora_wrapper(model)
    has_towers = _has_parts(inner) and not inner.config.is_encoder_decoder
    trunk = inner.get_decoder() if has_towers else inner
    found = layers_of(trunk)
    owners: dict[Any, set[Any]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    nested = {module for layer in found for module in layer.modules() if module is not layer}
    found = [layer for layer in found if layer not in nested]
    return [layer for layer in found if all(owners[p] <= set(layer.modules()) for p in layer.parameters())]


def check_sharding(accelerator: Accelerator) -> None:
    if accelerator.mixed_precision == "fp16":
        raise UserError("train.shard does not take fp16. Set precision to bf16 or fp32.")
    if accelerator.num_processes > 1 and not {"set_reduce_scatter_unused_params", "reset_iter_state"} <= set(
        dir(FSDPModule)
    ):
        raise UserError("train.shard on several processes needs a newer torch. It is tested with 2.13.")


def _mapped(like: Any, memory: Any, start: int) -> nn.Parameter:
    values = torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=start).view(like.shape)
    parameter = nn.Parameter(values, like.requires_grad)
    if is_new(like):
        mark_as_new([parameter])
    return parameter
