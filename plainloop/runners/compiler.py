"""train.compile: run a model's layers, and its head's softmax, through torch.compile.

Layers are compiled one by one, so that they share a graph, and only for the length of a pass, so that the model stays
plain. Each new graph is compared with the plain code on the tensors at hand before it is used.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from plainloop.console import say
from plainloop.errors import brief
from plainloop.models.hooks import users_hooks
from plainloop.models.layers import layers_of, setting_attribute
from plainloop.tensors import HALF_DTYPES, compute_dtype

# What compiling saves grows with tokens x layers x width. By an estimate for an H100, this much repays a minute.
_WORTH_COMPILING = 5e11
_DYNAMO = {
    "recompile_limit": 64,  # Training, scoring and decoding each have their graphs.
    "specialize_float": True,
    "optimize_ddp": False,  # A graph is one layer, so DDP can already send gradients between two.
}
_INDUCTOR = {"fallback_random": True}  # Dropout then draws what the plain code draws.


def repays_compiling(model: PreTrainedModel, token_passes: int) -> bool:
    config = model.config.get_text_config(decoder=True)
    return token_passes * config.num_hidden_layers * config.hidden_size >= _WORTH_COMPILING


class Compiler:
    """It is off until `start`, and again after a graph that fails or is wrong. Then it calls the plain code."""

    def __init__(self) -> None:
        self.is_on = False
        self._checked: set[Hashable] = set()

    def start(self) -> None:
        self.is_on = True
        self._compiled = torch.compile(_call, dynamic=True, options=_INDUCTOR)  # type: ignore[arg-type]

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a function that needs no autograd, and changes none of its arguments when it is compiled."""
        return self._run_checked(function, partial(self._fast, function), function, [], *arguments)

    @contextmanager
    def layers(self, model: nn.Module) -> Iterator[None]:
        """Within this, the model's layers are compiled. A user's hook expects the plain ones."""
        with ExitStack() as changes:
            if self.is_on and not users_hooks(model):
                for number, layer in enumerate(layers_of(model) or [model.base_model]):
                    changes.enter_context(self._compiling(number, layer))
            yield

    def _compiling(self, number: int, layer: Any) -> Any:
        is_checkpointed = getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()
        name = "_gradient_checkpointing_func" if is_checkpointed else "forward"
        plain = getattr(layer, name)
        if isinstance(plain, partial) and plain.func == self._run_layer:  # An outer scope has done it.
            return ExitStack()
        if is_checkpointed:  # Around a checkpoint, torch would give up at the first graph break.
            fast = partial(plain, self._fast)
        else:
            fast = partial(self._fast, plain)
        return setting_attribute(layer, name, partial(self._run_layer, number, layer, fast, plain))

    def _run_layer(self, number: int, layer: nn.Module, fast: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):  # It grows with every call.
            return plain(*args, **kwargs)
        if _active_collector.get():  # Router logits or hidden states are recorded, and a check would add its own.
            return plain(*args, **kwargs)
        key: Any = number, torch.is_grad_enabled(), type(kwargs.get("layout"))
        return self._run_checked(key, fast, plain, layer.parameters(), *args, **kwargs)

    def _fast(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With duck shapes, two sizes that happen to be equal in the first batch would have to stay so.
        with torch._dynamo.config.patch(_DYNAMO), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._compiled(function, *args, **kwargs)

    def _run_checked(self, key: Hashable, fast: Any, plain: Any, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return plain(*args, **kwargs)
        try:
            if key in self._checked:
                graphs = _graphs_made()
                result = fast(*args, **kwargs)
                if _graphs_made() == graphs:
                    return result
            _compare(fast, plain, list(weights), args, kwargs)
            self._checked.add(key)
            return fast(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Any of the compiler's. If the fault is the model's, the plain code raises it too.
            result = plain(*args, **kwargs)
            self.is_on = False
            say(f"Note: the model runs uncompiled, as train.compile failed: {brief(error, 200)}")
            return result


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _graphs_made() -> int:
    return counters["stats"]["unique_graphs"]


def _compare(fast: Any, plain: Any, weights: list[Tensor], args: Any, kwargs: Any) -> None:
    """The compiled code goes first, so that it finds no KV cache filled in by the other."""
    ours, own = (_outputs_and_gradients(function, weights, args, kwargs) for function in (fast, plain))
    if not _graphs_made():
        raise RuntimeError("torch made no graph.")
    is_half = any(compute_dtype(tensor) in HALF_DTYPES for tensor in _floats([args, kwargs, own]))
    for found, wanted in zip(ours, own, strict=True):
        error = _error(found, wanted)
        if error > (0.05 if is_half else 1e-3):
            raise RuntimeError(f"its result is off by {error:.1%}.")


def _outputs_and_gradients(function: Any, weights: list[Tensor], args: Any, kwargs: Any) -> list[Tensor]:
    """On copies of the inputs, and with the generators left as they were, so that the run cannot tell."""
    args, kwargs = tree_map_only(Tensor, _detached, (args, kwargs))
    inputs = [tensor for tensor in _floats([args, kwargs, weights]) if tensor.requires_grad]
    gpus = {tensor.device for tensor in _floats([args, kwargs]) if tensor.is_cuda}
    with torch.random.fork_rng(gpus):
        outputs = _floats(function(*args, **kwargs))
        if not (inputs and outputs[0].requires_grad):
            return outputs
        direction = torch.arange(outputs[0].numel(), device=outputs[0].device).float().sin().view_as(outputs[0])
        with torch.autocast(outputs[0].device.type, enabled=False):
            gradients = torch.autograd.grad(outputs[0], inputs, direction.to(outputs[0]), materialize_grads=True)
    # As one vector: a gradient that should be zero is all rounding.
    return [*(output.detach() for output in outputs), torch.cat([gradient.flatten() for gradient in gradients])]


def _error(found: Tensor, wanted: Tensor) -> float:
    """Token by token, as a few tokens' states are far larger than the rest. Where the plain code overflows, none."""
    found, wanted = (torch.atleast_1d(tensor).float() for tensor in (found, wanted))
    sizes = wanted.norm(dim=-1)
    errors = (found - wanted).norm(dim=-1) / sizes.clamp(min=1e-3)
    return errors.nan_to_num(1).where(sizes.isfinite(), 0).mean().item()


def _detached(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _floats(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if torch.is_tensor(value) and value.is_floating_point()]
