"""A language model's output head, run on target positions only and a chunk at a time.

Logits of size targets x vocabulary never exist: not in evaluation, and not for the backward pass.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Reduction
from plainloop.runners.compiler import Compiler
from plainloop.scores import chunk_rows, sum_by_example
from plainloop.tensors import compute_dtype


class Head:
    """The output layer, and what common models do to its result. With `model=None`, states are logits already."""

    def __init__(self, model: PreTrainedModel | None, compiler: Compiler | None = None) -> None:
        self.compiler = compiler or Compiler()
        self.linear: Any = model.get_output_embeddings() if model is not None else None
        self.makes_gradients_early = True  # See _ChunkedLoss.
        self.extra_bias = getattr(model, "final_logits_bias", None)  # BART, Marian
        config = model.config.get_text_config(decoder=True) if model is not None else None
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma
        self.scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", 1)  # Granite
        if model is not None and getattr(config, "scale_decoder_outputs", False):  # T5
            self.scale *= model.config.d_model**-0.5
        self.temperature = 1.0
        self._others: dict[float, Head] = {}

    def at(self, temperature: float) -> "Head":
        """This head, with its logits divided by a temperature."""
        if temperature == self.temperature:
            return self
        if temperature not in self._others:
            self._others[temperature] = copy.copy(self)
            self._others[temperature].temperature = temperature
        return self._others[temperature]

    def logits(self, states: Tensor, weight: Tensor | None = None) -> Tensor:
        """In fp32, for a few states."""
        logits = self._own_logits(states, weight)
        return logits if self.temperature == 1 else logits / self.temperature

    def _own_logits(self, states: Tensor, weight: Tensor | None) -> Tensor:
        if self.linear is None:
            return states.float()
        weight = self.linear.weight if weight is None else weight
        logits = F.linear(states * self.scale, weight, self.linear.bias).float()
        if self.extra_bias is not None:
            logits += self.extra_bias[0]
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def evaluate(self, states: Tensor, targets: Tensor, reductions: dict[str, Reduction]) -> dict[str, Tensor]:
        """The loss and each reduction, per token."""
        # Filled in place: small results left between large chunks would fragment the heap.
        values = {name: torch.empty(len(targets), device=states.device) for name in ("loss", *reductions)}
        size = chunk_rows(states.device, training=False)
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            logits = self.logits(states[part])
            for name, reduction in reductions.items():
                values[name][part] = reduction(logits, targets[part])
            values["loss"][part] = self.run(_cross_entropy, logits, targets[part])
            del logits
        return values

    def run(self, function: Callable[..., Any], chunk: Tensor, *arguments: Any) -> Any:
        """A function of a chunk. torch would compile a graph of its own for a chunk of one token."""
        if len(chunk) == 1 or self.linear is None:
            return function(chunk, *arguments)
        return self.compiler.run(function, chunk, *arguments)

    def score(
        self, states: Tensor, targets: Tensor, example_of_target: Tensor, examples: int, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Each example's summed loss, and each target's log-probability. Both carry gradients."""
        if self.linear is None:
            losses, log_probs = _losses(self.logits(states).log_softmax(-1), targets, smoothing)
            return sum_by_example(losses, example_of_target, examples), log_probs
        weights = self.linear.weight, self.linear.bias
        early = self.makes_gradients_early and torch.is_grad_enabled()
        return _ChunkedLoss.apply(states, *weights, self, targets, example_of_target, examples, smoothing, early)


def _log_softmax(logits: Tensor) -> Tensor:
    """Plain code does it in place, to save memory. Compiled code stores no such tensor at all."""
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(logits, 1)  # The kernel is made for this size of vocabulary.
        return logits.log_softmax(-1)
    return torch.log_softmax(logits, -1, out=logits)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -_log_softmax(logits).gather(1, targets[:, None])[:, 0]


def _losses(all_log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    log_probs = all_log_probs.gather(1, targets[:, None])[:, 0]
    losses = -log_probs * (1 - smoothing)
    if smoothing:
        losses = losses - all_log_probs.mean(-1) * smoothing
    return losses, log_probs


class _ChunkedLoss(torch.autograd.Function):
    """Cross-entropy whose backward pass computes each chunk's logits again, unless it is spared that.

    The usual loss is a plain sum, whose gradient is known in the forward pass, up to one factor. So it is made early,
    while each chunk's logits are at hand. Autograd shows whether that was right: the gradient of a sum is one number
    repeated, with a stride of 0. Gradients are made early only if the last backward pass had a use for them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        example_of_target: Tensor,
        examples: int,
        smoothing: float,
        early: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, targets, example_of_target)
        ctx.head, ctx.smoothing, ctx.dtype = head, smoothing, compute_dtype(weight)
        early = early and ctx.dtype != torch.float16  # There, a gradient is only safe under the loss scale.
        wanted = [early and needed for needed in ctx.needs_input_grad[:3]]
        losses, log_probs, grads = _in_chunks(head, states, targets, smoothing, wanted)
        ctx.grads = grads if any(wanted) else None
        if any(wanted):
            head.makes_gradients_early = False  # Until a backward pass has a use for them.
        return sum_by_example(losses, example_of_target, examples), log_probs

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor | None, by_log_prob: Tensor | None) -> Any:  # type: ignore[override]
        states, targets, example_of_target = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        grads = ctx.grads
        ctx.grads = None  # They are changed in place, and so serve once.
        is_plain_sum = by_log_prob is None and by_loss is not None and by_loss.stride() == (0,)
        only_states = not any(wanted[1:]) and not ctx.smoothing  # A state's gradient is that of its own token alone.
        ctx.head.makes_gradients_early = is_plain_sum or only_states
        if grads and by_loss is not None and is_plain_sum:
            return *(None if grad is None else grad.mul_(by_loss[0]) for grad in grads), *[None] * 6
        zeros = torch.zeros(len(targets), device=states.device)
        of_loss = zeros if by_loss is None else by_loss[example_of_target].float()
        of_target = zeros if by_log_prob is None else by_log_prob
        if grads and only_states:
            return grads[0].mul_((of_loss - of_target)[:, None]), *[None] * 8
        del grads
        with torch.autocast(states.device.type, ctx.dtype, enabled=ctx.dtype != torch.float32):
            *_, grads = _in_chunks(ctx.head, states, targets, ctx.smoothing, wanted, (of_loss, of_target))
        return *grads, *[None] * 6


def _in_chunks(
    head: Head,
    states: Tensor,
    targets: Tensor,
    smoothing: float,
    wanted: Sequence[bool],
    factors: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, list[Any]]:
    """Each token's loss and log-probability, and the `wanted` gradients by the states, the weight and the bias.

    They are those of the summed loss; or, with `factors`, of the sum of loss x the first and log-probability x the
    second.
    """
    dtype = compute_dtype(head.linear.weight)
    cast_weight = head.linear.weight.to(dtype)
    losses, log_probs = (torch.empty(len(targets), device=states.device) for _ in range(2))
    summed_in = torch.promote_types(head.linear.weight.dtype, torch.float32)  # These two are sums over all chunks.
    states_grad = torch.zeros_like(states) if wanted[0] else None
    weight_grad = torch.zeros_like(head.linear.weight, dtype=summed_in) if wanted[1] else None
    bias_grad = torch.zeros_like(head.linear.bias, dtype=summed_in) if wanted[2] else None
    size = chunk_rows(states.device, training=True)
    for start in range(0, len(targets), size):
        part = slice(start, start + size)
        own_factors = factors and (factors[0][part], factors[1][part])
        inputs = states[part], head, cast_weight, targets[part], smoothing, any(wanted), own_factors
        losses[part], log_probs[part], grad = head.run(_one_chunk, *inputs)
        if bias_grad is not None:
            bias_grad += grad.sum(0, dtype=summed_in)
        if states_grad is not None:
            states_grad[part] = grad @ cast_weight * head.scale
        if weight_grad is not None:
            scaled_states = (states[part] * head.scale).to(dtype)
            if weight_grad.dtype == dtype:
                weight_grad.addmm_(grad.T, scaled_states)
            else:
                weight_grad += grad.T @ scaled_states
        del grad
    return losses, log_probs, [states_grad, weight_grad, bias_grad]


def _one_chunk(
    states: Tensor,
    head: Head,
    weight: Tensor,
    targets: Tensor,
    smoothing: float,
    wants_gradient: bool,
    factors: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Any]:
    """The losses, the log-probabilities, and the gradient by the output layer's result."""
    logits = head.logits(states, weight)
    cap_slope = 1 - (logits * (head.temperature / head.cap)) ** 2 if head.cap and wants_gradient else None
    all_log_probs = _log_softmax(logits)
    losses, log_probs = _losses(all_log_probs, targets, smoothing)
    if not wants_gradient:
        return losses, log_probs, None

    # The gradient of cross-entropy by the logits is the probabilities less the (smoothed) one-hot target.
    grad = all_log_probs.exp_()
    at_target = logits.new_full((len(logits), 1), smoothing - 1)
    of_loss: Any = 1
    if factors:
        of_loss, of_target = (factor[:, None] for factor in factors)
        grad *= of_loss - of_target
        at_target = at_target * of_loss + of_target
    if torch.compiler.is_compiling():  # A scatter would end the fused kernel.
        grad += at_target * (torch.arange(grad.shape[1], device=grad.device) == targets[:, None])
    else:
        grad.scatter_add_(1, targets[:, None], at_target)
    if smoothing:
        grad -= of_loss * smoothing / grad.shape[1]
    if cap_slope is not None:
        grad *= cap_slope
    if head.temperature != 1:
        grad /= head.temperature
    return losses, log_probs, grad.to(weight.dtype)
