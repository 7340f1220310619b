"""A language model's output head, run on target positions only and a chunk at a time.

Logits of size targets x vocabulary never exist: not in evaluation, and not for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Reduction = Callable[[Tensor, Tensor], Tensor]  # (logits [n, vocabulary], targets [n]) -> a value per token


def chunk_rows(device: torch.device, training: bool) -> int:
    """In training each chunk also passes over the whole weight gradient, so larger ones pay."""
    return 1024 if device.type != "cpu" else 128 if training else 64


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


class Head:
    """The output layer, and what common models do to its result. With `model=None`, states are logits already."""

    def __init__(self, model: Any) -> None:
        self.linear = model.get_output_embeddings() if model is not None else None
        self.extra_bias = getattr(model, "final_logits_bias", None)  # BART, Marian
        config = model.config.get_text_config(decoder=True) if model is not None else None
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma
        self.scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", 1)  # Granite
        if getattr(config, "scale_decoder_outputs", False):  # T5
            self.scale *= model.config.d_model**-0.5

    def logits(self, states: Tensor, weight: Tensor | None = None) -> Tensor:
        """In fp32, for a few states."""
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
        for start in range(0, len(targets), size := chunk_rows(states.device, training=False)):
            part = slice(start, start + size)
            logits = self.logits(states[part])
            for name, reduction in reductions.items():
                values[name][part] = reduction(logits, targets[part])
            log_probabilities = torch.log_softmax(logits, -1, out=logits)
            values["loss"][part] = -log_probabilities.gather(1, targets[part, None])[:, 0]
            del logits, log_probabilities
        return values

    def train(self, states: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The summed loss to differentiate, and the loss per token."""
        if self.linear is None:
            losses = F.cross_entropy(states.float(), targets, reduction="none", label_smoothing=smoothing)
            return losses.sum(), losses.detach()
        return _ChunkedLoss.apply(states, self.linear.weight, self.linear.bias, targets, self, smoothing)


class _ChunkedLoss(torch.autograd.Function):
    """Cross-entropy that makes its gradient in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        dtype = compute_dtype(weight)
        cast_weight = weight.to(dtype)
        losses = torch.empty(len(targets), device=states.device)
        states_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(weight) if weight.requires_grad else None
        bias_grad = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        for start in range(0, len(targets), size := chunk_rows(states.device, training=True)):
            part = slice(start, start + size)
            logits, wanted = head.logits(states[part], cast_weight), targets[part, None]
            cap_slope = 1 - (logits / head.cap) ** 2 if head.cap else None
            log_probabilities = torch.log_softmax(logits, -1, out=logits)
            losses[part] = -log_probabilities.gather(1, wanted)[:, 0] * (1 - smoothing)
            if smoothing:
                losses[part] -= log_probabilities.mean(-1) * smoothing
            # The gradient of cross-entropy by the logits is the probabilities less the (smoothed) one-hot target.
            grad = log_probabilities.exp_().scatter_add_(1, wanted, logits.new_full(wanted.shape, smoothing - 1))
            if smoothing:
                grad -= smoothing / grad.shape[1]
            if cap_slope is not None:
                grad *= cap_slope
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad, inputs = grad.to(dtype), (states[part] * head.scale).to(dtype)
            states_grad[part] = grad @ cast_weight * head.scale
            if weight_grad is not None and weight_grad.dtype == dtype:
                weight_grad.addmm_(grad.T, inputs)
            elif weight_grad is not None:
                weight_grad += grad.T @ inputs
            del logits, log_probabilities, grad
        ctx.grads = states_grad, weight_grad, bias_grad
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None, None
