"""How fast a step was. On a GPU, also the peak memory, and the share of the card's peak rate that was reached."""

import time
from typing import Any

import torch
from accelerate import Accelerator

from loading.batches import Step
from modeling.quantized import true_shape

# NVIDIA's figures for dense half-precision products, in TFLOP/s. The first name that fits counts.
PEAK_RATES = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


class Meter:
    def __init__(self, accelerator: Accelerator, model: Any) -> None:
        self.ranks, self.tokens, self.started = accelerator.num_processes, 0, time.perf_counter()
        self.card = card_name(accelerator.device)
        self.peak = next((1e12 * rate for name, rate in PEAK_RATES.items() if name in (self.card or "")), None)
        if not (self.peak and accelerator.mixed_precision != "no" and _is_dense_decoder(model)):
            self.peak = None
        else:
            head = model.get_output_embeddings()
            layers = [m for m in model.modules() if m is not head and not isinstance(m, torch.nn.Embedding)]
            self.per_token, self.per_target = sum(map(_operations, layers)), _operations(head)
            model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, module: Any, inputs: Any) -> None:
        """The tokens that are really computed: a shared start counts once."""
        self.tokens += inputs[0].numel()

    def start(self) -> None:
        self.tokens, self.started = 0, time.perf_counter()

    def read(self, step: Step) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        values = {"tokens_per_second": round(step.tokens / seconds, 1)}
        if self.card:
            values["peak_memory_gb"] = peak_memory_gb()
        if self.peak:
            operations = self.tokens * self.per_token + step.targets / self.ranks * self.per_target
            values["share_of_peak"] = operations / seconds / self.peak
        return values


def _is_dense_decoder(model: Any) -> bool:
    """There, and only there, every token meets every matrix once."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None or not model.can_generate():
        return False
    return not (
        model.config.is_encoder_decoder or model.config.sub_configs or any(p.ndim > 2 for p in model.parameters())
    )


def _operations(layer: Any) -> int:
    """For a token, forward and backward. A frozen matrix needs no gradient. Attention and recomputing do not count."""
    return sum(
        (6 if p.requires_grad else 4) * true_shape(p).numel() for p in layer.parameters(recurse=False) if p.ndim == 2
    )


def card_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def peak_memory_gb() -> float:
    return round(torch.cuda.max_memory_allocated() / 1e9, 2)
