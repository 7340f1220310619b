"""Try a faster way to run a model against the model itself, on a few made-up rows."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.models.layers import BUILT_OTHERWISE, attempt
from plainloop.models.load import Tokenizer
from plainloop.runners.fp32 import in_fp32
from plainloop.tensors import compute_dtype

_IN_FP32 = 3e-4  # The error that rounding explains, as a share of the logits' size.
_TEXT = """when the old ferry left port at dawn, seven sailors counted every crate of salt and tea, while a grey cat
slept under their map; nobody knew why it rained so hard on such quiet water, or how far north home still was"""


def probe_rows(tokenizer: Tokenizer, seed: int, limit: int) -> list[list[int]]:
    """Three rows of unequal length. All share a prefix, and the first two a longer one."""
    words = random.Random(seed).sample(_TEXT.split(), 34)
    ids = tokenizer(" ".join(words), add_special_tokens=False)["input_ids"]
    return [row[:limit] for row in (ids[:20], ids[:7] + ids[20:26], ids[:2] + ids[26:29])]


def passes(check: Callable[[int], bool]) -> bool:
    """`check` gets a seed. Rounding can send a token to another expert, so one failure proves nothing."""
    return any(check(seed) for seed in range(3))


def reproduces(shortcut: Callable[[], Tensor], own: Tensor, tolerance: float) -> bool:
    """Whether a faster way to compute logits works for this model, and gives the model's own at every position."""
    ours = attempt(shortcut)
    if ours is None or ours.shape != own.shape:
        return False
    return bool(errors_of(ours, own).max() <= tolerance)


def is_unmoved(model: PreTrainedModel, logits: Tensor, before: Tensor, tolerance: float) -> bool:
    """For two passes of one shape. They round alike in any precision, unless tokens are grouped by their experts."""
    return bool(errors_of(logits, before).max() <= (tolerance if has_experts(model) else _IN_FP32))


def has_experts(model: PreTrainedModel) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def errors_of(ours: Tensor, own: Tensor) -> Tensor:
    """At each position, as a share of the logits' usual size."""
    ours, own = (logits.float().where(~(logits < -1e4), 0) for logits in (ours, own))  # Tokens that are masked out.
    # What all of a vocabulary's logits have in common can be large, and would hide an error.
    centred = own - own.mean(-1, keepdim=True) if own.shape[-1] > 100 else own
    size = centred.norm(dim=-1).mean().clamp(min=1e-30)
    return (ours - own).norm(dim=-1) / size


@contextmanager
def probing(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Iterator[float]:
    """The conditions of every check, such that a failure is the model's or the shortcut's, and never the check's own.

    The model keeps the kernels that it will run with. It computes in fp32 if it can, as half precision's rounding is
    as large as some faults; if not, as with FlashAttention, it computes as in the run. Either way, how far rounding
    moves its logits is measured on `inputs`. That gives the tolerance, which is yielded.
    """
    with ExitStack() as conditions:
        conditions.enter_context(_short_windows(model))
        dtype = compute_dtype(next(model.parameters()))
        if dtype != torch.float32:
            own_logits(model, **inputs)  # A model that fails in the run's precision is refused here, with its error.
        if dtype == torch.float32 or _runs_in_fp32(model, inputs):
            conditions.enter_context(in_fp32(model))
            dtype = torch.float32
        tolerance = _measure_tolerance(model, inputs, dtype)
        if tolerance > 10 * _IN_FP32:
            name = type(model).__name__
            say(f"Note: {name} rounds too much for exact start-up checks. They allow for {tolerance:.1%}.")
        yield tolerance


@contextmanager
def probing_as_in_the_run(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Iterator[float]:
    """The same, for a shortcut whose kernel takes no fp32."""
    with _short_windows(model):
        yield _measure_tolerance(model, inputs, compute_dtype(next(model.parameters())))


@contextmanager
def _short_windows(model: PreTrainedModel) -> Iterator[None]:
    """So that a few tokens reach past them."""
    text = model.config.get_text_config(decoder=True)
    window = vars(text).get("sliding_window")
    try:
        if isinstance(window, int) and window > 9:
            text.sliding_window = 9
        yield
    finally:
        if window:
            text.sliding_window = window


def _runs_in_fp32(model: PreTrainedModel, inputs: dict[str, Tensor]) -> bool:
    try:
        with in_fp32(model):
            own_logits(model, **inputs)
    except Exception:  # Each kernel refuses in its own way.
        return False
    return True


def _measure_tolerance(model: PreTrainedModel, inputs: dict[str, Tensor], dtype: torch.dtype) -> float:
    """A few times what the logits move by when the embeddings are rounded another way."""
    rounding = max(torch.finfo(dtype).eps / 2, 1e-6)  # In fp32, enough to show up a kernel that rounds to half inside.
    own = own_logits(model, **inputs)
    generator = torch.Generator().manual_seed(0)

    def nudge(module: nn.Module, arguments: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return output
        signs = torch.randn(output.shape, generator=generator).sign().to(output)
        return output + output * signs * rounding

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        moved = errors_of(own_logits(model, **inputs), own)
    # Not the largest: that may be a token that went to another expert, which `passes` allows for.
    allowed = 4 * moved.flatten().quantile(0.75).item()
    return allowed if allowed > _IN_FP32 else _IN_FP32


def _logits(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    no_cache = {"use_cache": False} if "decoder_input_ids" in inputs else {}  # With one, FSMT is not causal.
    output = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}, **no_cache)
    return output.logits if hasattr(output, "logits") else torch.atleast_3d(output[0])  # States, or answers' starts.


def own_logits(model: PreTrainedModel, **inputs: Any) -> Tensor:
    name = type(model).__name__
    try:
        logits = _logits(model, inputs)
    except torch.OutOfMemoryError:
        raise
    except BUILT_OTHERWISE as error:
        raise UserError(
            f"{name} gives no logits for {' and '.join(inputs)}: {brief(error)}\nCheck precision and model.kwargs. "
            "A model that needs other inputs needs a task of its own: see docs/extending.md."
        ) from None
    if logits.isnan().any():
        raise UserError(f"{name} gives NaN for ordinary text. Its weights are damaged, or overflow in this precision.")
    return logits


def ignores_padding(model: PreTrainedModel, batch_of: Callable[[int], dict[str, Tensor]], tolerance: float) -> bool:
    """Whether rows get the same logits in a padded batch as alone. `batch_of` makes one from a seed."""

    def check(seed: int) -> bool:
        inputs = {name: tensor.to(model.device) for name, tensor in batch_of(seed).items()}
        alone = [own_logits(model, **row)[0] for row in single_rows(inputs)]
        own = torch.cat([torch.atleast_2d(logits) for logits in alone])

        def together() -> Tensor:
            pairs = zip(_logits(model, inputs), alone, strict=True)
            return torch.cat([torch.atleast_2d(padded[: len(logits)]) for padded, logits in pairs])

        return reproduces(together, own, tolerance)

    return passes(check)


def single_rows(inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The rows of a batch that is padded on the right, each as a batch of one with no padding."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    for row in range(len(next(iter(tensors.values())))):
        single = {name: tensor[row, None] for name, tensor in tensors.items()}
        for prefix in ("", "decoder_"):
            if (mask := single.get(f"{prefix}attention_mask")) is not None:
                names = [prefix + name for name in ("input_ids", "attention_mask", "token_type_ids")]
                single |= {name: single[name][:, : int(mask.sum())] for name in names if name in single}
        yield inputs | single


def row_by_row(function: Callable[[dict[str, Any]], Tensor], inputs: dict[str, Any]) -> Tensor:
    """What `function` would give for a padded batch, if rows and padding did not affect each other."""
    outputs = [function(row) for row in single_rows(inputs)]
    width = inputs.get("decoder_input_ids", inputs.get("input_ids")).shape[1]  # type: ignore[union-attr]
    return torch.cat([F.pad(out, (0, 0, 0, width - out.shape[1])) if out.ndim == 3 else out for out in outputs])
