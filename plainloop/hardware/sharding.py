"""train.shard: each rank keeps a share of the weights, gradients and optimizer state, through torch's FSDP2.

Each layer is gathered while it runs. The rest (embeddings, head, towers) is gathered for a whole micro-batch, so a
task may use it in any way. parallel.py explains the calls that the rest of the code makes.
"""

import copy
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
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.errors import UserError, brief
from plainloop.hardware.processes import working_dtype
from plainloop.models.hooks import hooks_of
from plainloop.models.layers import replace_parameters, replacing_parameters
from plainloop.models.lockstep import in_step, lockstep_of
from plainloop.models.shards import has_parts, shardable_layers
from plainloop.models.weights import is_new, is_own, mark_as_new, parameter_like


class Sharded(nn.Module):
    """Stands where DDP's wrapper would. With `by_layer`, evaluation too gathers only a layer at a time."""

    in_lockstep = True

    def __init__(
        self, accelerator: Accelerator, model: PreTrainedModel, stored: dict[Any, Tensor], by_layer: bool
    ) -> None:
        super().__init__()
        self.accelerator, self.model = accelerator, model
        self.by_layer = by_layer
        self.call: Any = None
        self.is_in_a_pass = False
        self.order: list[Any] | None = None  # The layers that the first micro-batch ran.
        self.ran: list[Any] | None = None  # Those that this one has run so far.
        self.used: set[str] = set()  # The parameters that have had a gradient in this step.
        self.gathered_parameters: set[Any] = set()  # They stand for the trained ones while a layer runs.
        self.units: list[Any] = [*shardable_layers(model), self]
        self.lockstep = lockstep_of(model)
        self.training_hooks: list[tuple[dict[int, Any], int]] = []  # Each as the dict that holds it, and its key.
        _allow_copies(model)
        mesh = self.lockstep.mesh if self.lockstep else make_mesh(accelerator)
        policy = MixedPrecisionPolicy(working_dtype(accelerator), torch.float32, cast_forward_inputs=False)
        for unit in self.units:
            self._shard(unit, stored, mesh, policy)
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            self.units[-1].set_reduce_scatter_unused_params(True)  # Else ranks would send gradients of unequal size.
        if has_parts(model):  # So the backward pass is the same with and without a tower's output.
            model.enable_input_require_grads()
        for part in (module for module in model.modules() if hasattr(module, "generate")):
            vars(part)["_is_fsdp_managed_module"] = False  # Else `generate` waits for the other ranks at every token.
        self(None)  # FSDP takes the first module that runs for the root.
        self.units[-1].reshard()

    def _shard(self, unit: nn.Module, stored: dict[Any, Tensor], mesh: Any, policy: MixedPrecisionPolicy) -> None:
        """FSDP takes whole weights, so it gets them for one unit at a time."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        is_root = unit is self
        before = [parameter for parameter in unit.parameters() if not (is_root and isinstance(parameter, DTensor))]
        replace_parameters(unit, {parameter: self._whole_again(parameter, stored) for parameter in before})
        earlier_hooks = [set(hooks) for hooks in hooks_of(unit)]
        try:
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=not is_root)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"train.shard cannot take this model: {brief(error)}") from None
        after = {parameter: self.model.get_parameter(names[parameter]) for parameter in before}
        mark_as_new(after[parameter] for parameter in before if is_new(parameter))
        if self.lockstep and not is_root:  # A frozen copy of the model shares these.
            self.lockstep.replace({old: new for old, new in after.items() if not old.requires_grad})

        trained = [names[parameter] for parameter in before if parameter.requires_grad]
        unit.register_forward_pre_hook(partial(self._watch_gradients, trained))
        if not is_root:
            unit.register_forward_pre_hook(self._keep_in_step, prepend=True)
        for hooks, earlier in zip(hooks_of(unit), earlier_hooks, strict=True):
            self.training_hooks += [(hooks, key) for key in hooks if key not in earlier]

    def _whole_again(self, parameter: Tensor, stored: dict[Any, Tensor]) -> nn.Parameter:
        """As it was loaded; in fp32 if it will be saved."""
        values = stored.pop(parameter, parameter).detach()
        if isinstance(values, DTensor):
            values = values.full_tensor()
        dtype = torch.float32 if is_own(self.model, parameter) else None
        return parameter_like(parameter, values.to(parameter.device, dtype))

    def _watch_gradients(self, unwatched: list[str], *_: Any) -> None:
        while unwatched:
            gathered = self.model.get_parameter(name := unwatched.pop())
            self.gathered_parameters.add(gathered)
            gathered.register_post_accumulate_grad_hook(lambda _, name=name: self.used.add(name))

    def _keep_in_step(self, layer: nn.Module, inputs: Any) -> None:
        """A rank that gathered another layer than the others would hang, or get the wrong weights."""
        if self.lockstep and self.is_in_a_pass and layer is self.units[0]:
            self.lockstep.serve()  # Another rank may still be running a teacher.
        if self.ran is not None:
            self.ran.append(layer)
            if self.order is not None and self.order[len(self.ran) - 1 : len(self.ran)] != [layer]:
                raise _out_of_step()

    def forward(self, batch: Batch | None, sums: Any = None) -> Any:
        if batch is None:
            return None
        self.ran = [] if torch.is_grad_enabled() else None
        self.is_in_a_pass = True
        try:
            with self.accelerator.autocast(), in_step(self.model):
                total = self.call(batch, None if batch.is_filler else sums)
        finally:
            ran, self.ran = self.ran, None
            self.is_in_a_pass = False
        self.order = ran if self.order is None else self.order
        if ran is not None and ran != self.order:
            raise _out_of_step()
        return total * 0 if batch.is_filler else total

    def wrap(self, objective: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        self.used.clear()
        optimizer.register_step_pre_hook(self._drop_unused_gradients)
        return self.around(objective), self.accelerator.prepare(optimizer)

    @contextmanager
    def gathered(self, model: nn.Module) -> Iterator[None]:
        """The weights are gathered in the run's precision, and FSDP takes no part."""
        layers = shardable_layers(model) if self.by_layer else []
        left_sharded = {parameter for layer in layers for parameter in layer.parameters()}
        shares: list[Any] = [p for p in model.parameters() if isinstance(p, DTensor) and p not in left_sharded]
        dtype = working_dtype(self.accelerator)
        whole = {share: parameter_like(share, share.detach().to(dtype).full_tensor()) for share in shares}
        with self._without_training_hooks(), replacing_parameters(model, whole), in_step(model):
            yield

    @contextmanager
    def _without_training_hooks(self) -> Iterator[None]:
        kept = [hooks[key] for hooks, key in self.training_hooks]
        try:
            for hooks, key in self.training_hooks:
                hooks[key] = lambda *_: None
            yield
        finally:
            for (hooks, key), hook in zip(self.training_hooks, kept, strict=True):
                hooks[key] = hook

    @contextmanager
    def whole(self, model: nn.Module, folder: Path, with_frozen: bool = False) -> Iterator[None]:
        """The weights lie in a temporary file in `folder`. Those under an adapter come only `with_frozen`."""
        wanted: list[Any] = [
            p for p in model.parameters() if isinstance(p, DTensor) and (with_frozen or is_own(model, p))
        ]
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
            with replacing_parameters(model, plain):
                yield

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


def _allow_copies(model: nn.Module) -> None:
    """FSDP refuses `deepcopy`. A twin from before it, which always holds the model's tensors, is copied instead."""
    shared = {id(held): held for module in model.modules() for held in (module._parameters, module._buffers)}
    twin = copy.deepcopy(model, shared)
    vars(model)["__deepcopy__"] = partial(copy.deepcopy, twin)


def make_mesh(accelerator: Accelerator) -> dist.DeviceMesh:
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    vars(mesh).get("_pg_registry", {}).clear()  # Only tracing reads it, and it would keep the group past end_training.
    return mesh


def check_sharding(accelerator: Accelerator) -> None:
    if accelerator.mixed_precision == "fp16":
        raise UserError("train.shard does not take fp16. Set precision to bf16 or fp32.")
    if accelerator.num_processes > 1 and not {"set_reduce_scatter_unused_params", "reset_iter_state"} <= set(
        dir(FSDPModule)
    ):
        raise UserError("train.shard on several processes needs a newer torch. It is tested with 2.13.")


def _mapped(like: Any, memory: Any, start: int) -> nn.Parameter:
    values = torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=start).view(like.shape)
    return parameter_like(like, values)
