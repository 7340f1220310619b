"""Run sharded layers with no backward pass, while each rank does work of its own.

Before a layer runs, the ranks tell each other which one they want, and gather it together. A rank that wants another,
or has finished, only lends its share. So ranks may run any number of batches and tokens, start a pass again after
running out of memory, or fail, and none is left waiting. FSDP2's own hooks would need the same calls on every rank.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from plainloop.errors import UserError
from plainloop.gather import helping_others
from plainloop.models.layers import replace_parameters

_NONE = -1  # What a rank asks for when it has finished.
_ALIGNMENT = 64  # Values. Kernels want a weight to start at a round address.


@dataclass
class _Gather:
    number: int
    weights: dict[Tensor, Tensor]  # For each share, the whole weight, which lies in one of the two buffers.
    transfers: list[Any]

    def wait(self) -> None:
        for transfer in self.transfers:
            transfer.wait()


class Lockstep:
    """One serves all of a run's models. It holds two whole layers: the one at hand, and the next, fetched ahead."""

    def __init__(self, mesh: dist.DeviceMesh, device: torch.device, dtype: torch.dtype) -> None:
        self.mesh, self.device, self.dtype = mesh, device, dtype
        # On the host, so that no GPU waits for it. A group that outlived end_training could abort the exit.
        self.requests = weakref.ref(dist.new_group(backend="gloo", timeout=timedelta(days=1)))
        self.layers: list[weakref.ref[nn.Module]] = []
        self.is_last: list[bool] = []  # Of its model.
        self.widest = 0
        self.buffers: list[Tensor] = []
        self.latest = _NONE
        self.ahead: _Gather | None = None
        self.shares: dict[Tensor, Tensor] = {}  # What the weights of the layer at hand stand in for.

    def add(self, layer: nn.Module, is_last: bool) -> None:
        """Every rank must add the same layers, in the same order."""
        layer.register_forward_pre_hook(_Fetch(self, self.enrol(layer, is_last)), prepend=True, with_kwargs=True)
        layer.register_forward_hook(_Release(self), always_call=True)
        self.widest = max(self.widest, sum(map(self._room_for, _shares_of(layer))))

    def enrol(self, layer: nn.Module, is_last: bool) -> int:
        self.layers.append(weakref.ref(layer))
        self.is_last.append(is_last)
        return len(self.layers) - 1

    def replace(self, new: dict[Any, Any]) -> None:
        """In every layer that holds one of these shares."""
        for layer in filter(None, (reference() for reference in self.layers)):
            replace_parameters(layer, new)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Every rank must enter this. Within it, and within `failing_together`, a rank that is done serves the rest."""
        try:
            with helping_others(self.serve):
                yield
            self.serve()
        finally:
            self._forget()
            self.buffers = []

    def serve(self) -> None:
        """Lend this rank's shares until no rank wants a layer."""
        while self._round(_NONE) is not None:
            pass
        self._forget()

    def fetch(self, number: int, needs_a_copy: bool) -> None:
        """Put a layer's whole weights in place, until `release`."""
        if threading.current_thread() is not threading.main_thread():
            raise UserError("A sharded model was called from a thread, such as a reward's. Call it in the task.")
        self._allocate()  # Before asking, so that a lack of memory is this rank's alone.
        gather = None
        while gather is None or gather.number != number:
            gather = self._round(number)
        with torch._C.DisableTorchFunction():
            whole = {
                share: nn.Parameter(weight.clone() if needs_a_copy else weight, requires_grad=False)
                for share, weight in gather.weights.items()
            }
        self.shares = {weight: share for share, weight in whole.items()}
        replace_parameters(self._layer(number), whole)

    def release(self) -> None:
        if self.shares:
            replace_parameters(self._layer(self.latest), self.shares)
            self.shares = {}

    def _round(self, wanted: int) -> _Gather | None:
        """Of the layers that the ranks want, gather the one whose turn comes first. That brings the ranks into step."""
        self.release()
        with torch._C.DisableTorchFunction(), torch.no_grad():  # The start-up checks would widen the buffers.
            everyones = torch.empty(self.mesh.size(), dtype=torch.long)
            dist.all_gather_into_tensor(everyones, torch.tensor([wanted]), self.requests())
            numbers = set(everyones.tolist()) - {_NONE}
            if not numbers:
                return None
            number = min(numbers, key=lambda number: (number - self.latest - 1) % len(self.layers))
            if self.ahead is None or self.ahead.number != number:
                self._forget()
                self.ahead = self._start(number)
            gather, self.latest = self.ahead, number
            gather.wait()
            self.ahead = None if self.is_last[number] else self._start(number + 1)
            return gather

    def _start(self, number: int) -> _Gather:
        self._allocate()
        buffer, gather, rank = self.buffers[number % 2], _Gather(number, {}, []), self.mesh.get_rank()
        for share in _shares_of(self._layer(number)):
            rows, own = self._rows_a_rank(share), share.to_local()
            padded = buffer[: self.mesh.size() * rows * share.shape[1:].numel()].view(-1, *share.shape[1:])
            slots = padded.split(rows)
            slots[rank][: len(own)] = own
            if self.device.type == "cpu":  # gloo's all-gather would go through a copy of the whole weight.
                gather.transfers += [dist.broadcast(slot, owner, async_op=True) for owner, slot in enumerate(slots)]
            else:
                gather.transfers.append(dist.all_gather_into_tensor(padded, slots[rank], async_op=True))
            gather.weights[share] = padded[: len(share)]
            buffer = buffer[self._room_for(share) :]
        return gather

    def _forget(self) -> None:
        """The weights may change before the next pass."""
        self.release()
        if self.ahead is not None:
            self.ahead.wait()
        self.ahead = None

    def _allocate(self) -> None:
        if not self.buffers or len(self.buffers[0]) < self.widest:
            with torch._C.DisableTorchFunction():
                self.buffers = [torch.empty(self.widest, dtype=self.dtype, device=self.device) for _ in range(2)]

    def _layer(self, number: int) -> Any:
        return self.layers[number]()

    def _rows_a_rank(self, share: Tensor) -> int:
        return -(-len(share) // self.mesh.size())

    def _room_for(self, share: Tensor) -> int:
        values = self.mesh.size() * self._rows_a_rank(share) * share.shape[1:].numel()
        return values + -values % _ALIGNMENT

    def __deepcopy__(self, memo: Any) -> "Lockstep":
        return self


@dataclass
class _Fetch:
    """A forward pre-hook. It does nothing if the layer is whole already, as it is in a training pass."""

    lockstep: Lockstep
    number: int

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.lockstep.release()
        if _shares_of(layer):
            inputs = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
            has_a_backward_pass = torch.is_grad_enabled() and any(value.requires_grad for value in inputs)
            self.lockstep.fetch(self.number, needs_a_copy=has_a_backward_pass)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Fetch":
        """A copy of a model, such as a reference or an average, is sharded too."""
        lockstep = self.lockstep
        copied_layer = memo[id(lockstep.layers[self.number]())]
        return _Fetch(lockstep, lockstep.enrol(copied_layer, lockstep.is_last[self.number]))


@dataclass
class _Release:
    lockstep: Lockstep

    def __call__(self, *_: Any) -> None:
        self.lockstep.release()


def _shares_of(layer: nn.Module) -> list[DTensor]:
    return [parameter for parameter in layer.parameters() if isinstance(parameter, DTensor)]


def lockstep_of(model: nn.Module) -> Lockstep | None:
    """None unless the model's layers are sharded."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return next((hook.lockstep for hook in hooks if isinstance(hook, _Fetch)), None)


@contextmanager
def in_step(model: nn.Module) -> Iterator[None]:
    """Every rank must enter this. Within it, each may run the model, and any that is sharded with it, as it likes."""
    if (lockstep := lockstep_of(model)) is None:
        yield
        return
    with lockstep.running():
        yield
