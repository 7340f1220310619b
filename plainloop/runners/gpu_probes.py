"""Check the GPU's fast paths against the model itself. Their kernels take half precision, so these do not use fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Example, pad_inputs
from plainloop.console import say
from plainloop.errors import brief
from plainloop.runners.base import RunnerOptions
from plainloop.runners.compiler import Compiler
from plainloop.runners.decoding import Decoder
from plainloop.runners.fixed_decoding import FixedCache, Step, decoding, logits_of_steps
from plainloop.runners.head import Head
from plainloop.runners.packing import Packed, pack, run_packed
from plainloop.runners.probes import own_logits, passes, probe_rows, probing_as_in_the_run, reproduces
from plainloop.runners.varlen import Varlen, check_varlen_kernel, has_varlen_kernel
from plainloop.tensors import to_device

_STEPS = 4


def varlen_works(model: PreTrainedModel, head: Head, options: RunnerOptions) -> bool:
    def logits(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        states, layout = _run(model, rows, uses_varlen=True)
        ours = [head.logits(states[layout.slots[number, : len(row)]]) for number, row in enumerate(rows)]
        return torch.cat(ours), torch.cat([_own(model, row) for row in rows])

    def check() -> None:
        check_varlen_kernel(next(model.parameters()))
        _compare(model, options, logits)

    return _works(check, "attention in one kernel")


def fixed_decoding_works(model: PreTrainedModel, head: Head, options: RunnerOptions, decoder: Decoder) -> bool:
    """It is checked uncompiled. The compiler checks its own graphs."""

    def logits(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        rows = [row[: options.position_limit - _STEPS - 1] for row in rows]
        examples = [Example({}, len(row), 0, prompt=row, new_tokens=_STEPS + 1) for row in rows]
        states, layout = _run(model, rows, has_varlen_kernel(next(model.parameters())))
        prompts = [slots[: len(row)] for slots, row in zip(layout.slots.cpu().numpy(), rows, strict=True)]
        cache = FixedCache(layout.kept or [], prompts, [_STEPS + 1] * len(rows))
        first_logits = head.logits(states[layout.slots[:, -1]])
        with decoding(model, cache, Compiler()):
            tokens, ours = logits_of_steps(Step(model, head, decoder, examples, cache, first_logits), _STEPS)
        own = [_own(model, row + new)[-_STEPS:] for row, new in zip(rows, tokens.tolist(), strict=True)]
        return ours, torch.stack(own)

    return _works(lambda: _compare(model, options, logits), "decoding with a fixed cache")


def _run(model: PreTrainedModel, rows: list[list[int]], uses_varlen: bool) -> tuple[Tensor, Packed]:
    packed = pack(rows)
    ids, slots, origins = (to_device(packed[name], model.device) for name in ("input_ids", "slots", "origins"))
    attention = Varlen(packed["slots"], packed["origins"], model.device) if uses_varlen else None
    layout = Packed(slots, origins, attention, kept=[])
    return run_packed(model, ids, layout), layout


def _own(model: PreTrainedModel, row: list[int]) -> Tensor:
    return own_logits(model, **pad_inputs([row], 0))[0]


def _compare(model: PreTrainedModel, options: RunnerOptions, logits: Callable[[Any], tuple[Tensor, Tensor]]) -> None:
    """`logits` gives the fast path's and the model's own, for some rows."""
    with probing_as_in_the_run(model, options.probe) as tolerance:

        def check(seed: int) -> bool:
            ours, own = logits(probe_rows(options.tokenizer, seed, options.position_limit))
            return reproduces(lambda: ours, own, tolerance)

        if not passes(check):
            raise RuntimeError("it gives other logits than the model.")


def _works(check: Callable[[], None], name: str) -> bool:
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each kernel and each version of torch refuses in its own way.
        say(f"Note: the plain path is used, as {name} failed its check: {brief(error, 200)}")
        return False
    return True
