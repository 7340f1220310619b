"""Decode without the host: a KV cache of fixed size, and one step, with the sampler in it, as a CUDA graph.

Every tensor that the step reads or writes keeps its address, so the host only replays it, and looks for finished rows
every few tokens. A graph serves one batch, as the weights may move between two.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from transformers import PreTrainedModel

from plainloop.batch import Example
from plainloop.console import say
from plainloop.data.prefixes import shared_prefix
from plainloop.errors import brief
from plainloop.models.layers import cache_bytes, layers_of
from plainloop.models.weights import is_sharded
from plainloop.runners.attention import run_in_layout
from plainloop.runners.compiler import Compiler
from plainloop.runners.decoding import Decoder
from plainloop.runners.head import Head
from plainloop.runners.varlen import has_varlen_kernel
from plainloop.scores import Generated
from plainloop.tensors import compute_dtype, send

TOKENS_A_LOOK = 8
_SHRINK = 4  # The batch sizes are n, n / 4, n / 16 and so on, as each needs a graph of its own.
_FEWEST_ROWS = 8


class FixedCache:
    """A layout. Each row has a stretch of every layer's cache, for its prompt and its new tokens, and never moves."""

    def __init__(self, kept: list[tuple[Tensor, Tensor]], prompts: list[np.ndarray], new_tokens: list[int]) -> None:
        """`kept` has each layer's keys and values of the packed batch, and `prompts` each row's slots in it."""
        device = kept[0][0].device
        stretches = [np.pad(slots, (0, count)) for slots, count in zip(prompts, new_tokens, strict=True)]
        sizes = np.array([len(stretch) for stretch in stretches])
        sources = send(np.concatenate(stretches), device)
        self.layers = [[states[0].transpose(0, 1).index_select(0, sources) for states in layer] for layer in kept]
        self.first = send(sizes.cumsum() - sizes, device)
        self.last = send(sizes.cumsum() - 1, device)
        self.current = send(sizes.cumsum() - new_tokens, device)  # Where the token at hand goes.
        self.widest = int(sizes.max())
        self.has_kernel = has_varlen_kernel(kept[0][0])

    def select_layer(self, number: int, *_: Any) -> None:
        """A hook, which runs outside the compiled layer. So all layers share one graph."""
        self.keys, self.values = self.layers[number]

    def keep(self, rows: Tensor) -> None:
        self.first, self.last, self.current = self.first[rows], self.last[rows], self.current[rows]

    def rest(self, is_finished: Tensor) -> None:
        """A finished row goes on in its last slot alone, and so reads no other keys."""
        self.first.copy_(self.last.where(is_finished, self.first))
        self.current.copy_(self.last.where(is_finished, self.current))

    def make_mask(self, local_size: int | None = None, **_: Any) -> Tensor:
        """The bounds of what each row sees: 0, start, end, start, end, and so on, and the cache's size."""
        starts = self.first.maximum(self.current + 1 - local_size) if local_size else self.first
        pairs = torch.stack([starts, self.current + 1], 1).flatten()
        size = len(self.layers[0][0])
        return torch.cat([pairs.new_zeros(1), pairs, pairs.new_full((1,), size)]).int().view(1, 1, 1, -1)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        self.keys[self.current], self.values[self.current] = key[:, :, 0], value[:, :, 0]
        rows, heads, _, size = query.shape
        # Query heads that share a key head go in as that head's queries, so the keys are read once.
        grouped = query.reshape(rows, key.shape[1], -1, size)
        attend = self._with_kernel if self.has_kernel else self._without_kernel
        output = attend(grouped, arguments["mask"].flatten(), arguments.get("scaling") or size**-0.5)
        return output.reshape(rows, 1, heads, -1)

    def _with_kernel(self, grouped: Tensor, bounds: Tensor, scale: float) -> Tensor:
        """What lies between two rows' keys is a sequence too, with no queries."""
        rows, _, group, _ = grouped.shape
        query_starts = torch.arange(len(bounds), device=bounds.device, dtype=torch.int32) // 2 * group
        queries = grouped.transpose(1, 2).flatten(0, 1).contiguous()
        output: Any = varlen.varlen_attn(
            queries, self.keys, self.values, query_starts, bounds, group, self.widest, scale=scale
        )
        return output.unflatten(0, (rows, group)).transpose(1, 2)

    def _without_kernel(self, grouped: Tensor, bounds: Tensor, scale: float) -> Tensor:
        """For the compiler, which turns each product and sum into one loop that copies nothing."""
        starts, ends = bounds[1:-1].view(-1, 2, 1).unbind(1)
        slots = starts + torch.arange(self.widest, device=bounds.device)
        keys, values = (store[slots.minimum(ends - 1)][:, :, :, None] for store in (self.keys, self.values))
        scores = (grouped[:, None].float() * keys).sum(-1) * scale  # [rows, slots, heads, group]
        weights = scores.masked_fill((slots >= ends)[:, :, None, None], -torch.inf).softmax(1)
        return (weights[..., None] * values).sum(1).to(grouped.dtype)


class Step:
    """From each row's token to its next, in place."""

    def __init__(
        self, model: Any, head: Head, decoder: Decoder, examples: list[Example], cache: FixedCache, logits: Tensor
    ) -> None:
        """`logits` are those that follow each prompt."""
        self.model, self.head, self.cache = model, head, cache
        self.sampler = decoder.start_sampling(examples, logits)
        self.tokens = self.sampler.choose(logits)
        # The host takes part in gathering a layer, and the rule on bad words makes tensors there.
        self.may_capture = logits.is_cuda and not is_sharded(model) and not decoder.settings.bad_words_ids
        self.graph: torch.cuda.CUDAGraph | None = None
        self.has_run = False

    def advance(self) -> None:
        """The first step of a batch size runs as usual, and so compiles and loads what the graph will need."""
        if self.has_run and self.may_capture and self.graph is None:
            self._capture()
        if self.graph is not None:
            self.graph.replay()
        else:
            self.compute()
        self.has_run = True

    def compute(self) -> None:
        cache = self.cache
        positions = cache.current - cache.first
        self.logits = self.head.logits(run_in_layout(self.model, self.tokens[:, None], positions[:, None], cache)[:, 0])
        self.tokens.copy_(self.sampler.choose(self.logits))
        cache.current.copy_(cache.last.minimum(cache.current + 1))

    def _capture(self) -> None:
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Loaders and NCCL have threads too.
                self.compute()
            self.graph = graph
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.may_capture = False
            say(f"Note: this batch is decoded without a CUDA graph: {brief(error, 200)}")

    def keep(self, rows: list[int]) -> None:
        kept = send(rows, self.tokens.device)
        self.tokens = self.tokens[kept]
        self.cache.keep(kept)
        self.sampler.keep(kept)
        self.graph, self.has_run = None, False


def fits_a_fixed_cache(model: PreTrainedModel, examples: list[Example]) -> bool:
    """Each sample has its own copy of its prompt there. Where long prompts are shared, that can be too much."""
    if model.device.type != "cuda":
        return True
    tokens = sum(example.samples * (len(example.prompt or []) + example.new_tokens) for example in examples)
    size = tokens * cache_bytes(model.config.get_text_config(decoder=True), 2)
    is_within_budget = tokens <= sum(example.cost for example in examples) and not shared_prefix(examples)
    return is_within_budget or size <= torch.cuda.get_device_properties(model.device).total_memory / 4


def generate_fixed(
    model: PreTrainedModel,
    head: Head,
    decoder: Decoder,
    examples: list[Example],
    kept: list[tuple[Tensor, Tensor]],
    prompts: list[np.ndarray],
    logits: Tensor,
) -> list[Generated]:
    cache = FixedCache(kept, prompts, [example.new_tokens for example in examples])
    with decoding(model, cache, head.compiler):
        return _decode(Step(model, head, decoder, examples, cache, logits), decoder, examples)


def _decode(step: Step, decoder: Decoder, examples: list[Example]) -> list[Generated]:
    texts: list[list[int]] = [[] for _ in examples]
    finished = [False] * len(examples)
    active = list(range(len(examples)))  # The example in each row of the step. Some have finished.
    recent = [step.tokens.clone()]
    while True:
        most_left = max(examples[number].new_tokens - len(texts[number]) for number in active if not finished[number])
        while len(recent) < min(TOKENS_A_LOOK, most_left):
            step.advance()
            recent.append(step.tokens.clone())
        for number, tokens in zip(active, torch.stack(recent, 1).tolist(), strict=True):  # The one wait.
            for token in tokens:
                if not finished[number]:
                    texts[number].append(token)
                    finished[number] = decoder.is_finished(texts[number], examples[number])
        recent = []
        if all(finished):
            return [decoder.finish(ids) for ids in texts]

        step.cache.rest(send([finished[number] for number in active], step.tokens.device))
        size = len(active)
        while size // _SHRINK >= max(finished.count(False), _FEWEST_ROWS):
            size //= _SHRINK
        if size < len(active):
            going_first = sorted(range(len(active)), key=lambda row: finished[active[row]])
            rows = sorted(going_first[:size])  # The kernel needs the rows in the cache's order.
            active = [active[row] for row in rows]
            step.keep(rows)


@contextmanager
def decoding(model: PreTrainedModel, cache: FixedCache, compiler: Compiler) -> Iterator[None]:
    """Each layer finds its part of the cache, and is compiled if the compiler is on."""
    layers = layers_of(model.get_decoder())
    if len(layers) != len(cache.layers):
        raise ValueError(f"its {len(layers)} layers attend {len(cache.layers)} times.")
    with ExitStack() as changes:
        for number, layer in enumerate(layers):
            changes.enter_context(layer.register_forward_pre_hook(partial(cache.select_layer, number)))
        if compiler.is_on and not is_sharded(model):
            changes.enter_context(_casting_weights_once(layers))
        changes.enter_context(compiler.layers(model))
        yield


@contextmanager
def _casting_weights_once(layers: list[Any]) -> Iterator[None]:
    """Compiled code has no use of autocast's copies, and would cast every fp32 weight again for each token."""
    linears = [module for layer in layers for module in layer.modules() if type(module) is nn.Linear]
    weights = {linear: linear.weight for linear in linears if compute_dtype(linear.weight) != linear.weight.dtype}
    torch.clear_autocast_cache()
    try:
        for linear, weight in weights.items():
            linear.weight = nn.Parameter(weight.to(compute_dtype(weight)), requires_grad=False)
        yield
    finally:
        for linear, weight in weights.items():
            linear.weight = weight


def logits_of_steps(step: Step, count: int) -> tuple[Tensor, Tensor]:
    """For the check: the tokens [rows, count] that the steps read, and the logits that each gave."""
    tokens, logits = [], []
    for number in range(count):
        tokens.append(step.tokens.clone())
        if number == 1 and step.may_capture:
            with _refusing_waits():  # A wait would break the capture, and might leave CUDA unusable.
                step.compute()
        else:
            step.advance()
        logits.append(step.logits.clone())
    return torch.stack(tokens, 1), torch.stack(logits, 1)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
