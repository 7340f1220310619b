"""Most classifiers read only each row's first token. Most of their last layer is then needed for that token alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.models.layers import layers_of
from plainloop.runners.probes import reproduces


@contextmanager
def only_first_tokens(linears: list[Any], inputs: dict[str, Any]) -> Iterator[None]:
    """These linear layers give NaN for all other tokens, so a model that does read one cannot go wrong in silence."""
    ids, layout = inputs["input_ids"], inputs.get("layout")
    shape = (1, len(layout.positions)) if layout else ids.shape
    firsts = layout.firsts() if layout else torch.arange(len(ids), device=ids.device) * ids.shape[1]

    def select(linear: nn.Linear, arguments: tuple[Tensor]) -> Tensor:
        return arguments[0].reshape(shape[0] * shape[1], linear.in_features).index_select(0, firsts)

    def spread(linear: nn.Linear, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        every = output.new_full((shape[0] * shape[1], output.shape[1]), torch.nan)
        return every.index_put_((firsts,), output).unflatten(0, shape)

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(select))
            hooks.enter_context(linear.register_forward_hook(spread))
        yield


def find_first_token_linears(
    model: PreTrainedModel, run: Callable[[dict[str, Any]], Tensor], inputs: dict[str, Any], tolerance: float
) -> list[Any]:
    """Each is tried by itself. NaN spreads through a weight of zero too, so what is found holds after training."""
    own, layers = run(inputs), layers_of(model)
    if own.ndim != 2 or not layers:
        return []

    def shortcut(linears: list[Any]) -> Tensor:
        with only_first_tokens(linears, inputs):
            return run(inputs)

    def works(linears: list[Any]) -> bool:
        return reproduces(partial(shortcut, linears), own, tolerance)

    linears = [module for module in layers[-1].modules() if isinstance(module, torch.nn.Linear)]
    if not (linears and works(linears[-1:])):  # This model reads other tokens. No need to try the rest.
        return []
    found = [linear for linear in linears if works([linear])]
    return found if works(found) else []
