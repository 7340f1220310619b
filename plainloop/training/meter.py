"""How fast a step was. On a GPU, also the peak memory, and the share of the GPU's peak rate that was reached."""

import time

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from plainloop.batch import Sample
from plainloop.models.quantize import true_shape
from plainloop.training.steps import Step
from plainloop.training.sums import StepResult

# NVIDIA's figures for dense half-precision products, in TFLOP/s. The first name that fits counts.
PEAK_RATES = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


class Meter:
    def __init__(self, accelerator: Accelerator, model: PreTrainedModel) -> None:
        self.ranks = accelerator.num_processes
        self.started = time.perf_counter()
        self.gpu = gpu_name(accelerator.device)
        self.peak = None
        if self.gpu and accelerator.mixed_precision != "no" and _is_dense_decoder(model):
            self.peak = peak_rate(self.gpu)
            self.per_token, self.per_target = count_products(model, trains=True)

    def start(self) -> None:
        self.started = time.perf_counter()

    def read(self, step: Step, result: StepResult) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        values = {"tokens_per_second": round(step.tokens / seconds, 1)}
        if samples := [example for example in step.examples if isinstance(example, Sample)]:
            values["update_seconds"] = round(seconds - sum(sum(sample.seconds.values()) for sample in samples), 3)
        if self.gpu:
            values["peak_memory_gb"] = peak_memory_gb()
        if self.peak:
            operations = result.tokens_computed * self.per_token + step.targets / self.ranks * self.per_target
            values["share_of_peak"] = operations / seconds / self.peak
        return values


def _is_dense_decoder(model: PreTrainedModel) -> bool:
    """There, and only there, every token meets every matrix once."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None or not model.can_generate():
        return False
    return not (
        model.config.is_encoder_decoder or model.config.sub_configs or any(p.ndim > 2 for p in model.parameters())
    )


def peak_rate(gpu: str) -> float | None:
    return next((1e12 * rate for name, rate in PEAK_RATES.items() if name in gpu), None)


def count_products(model: PreTrainedModel, trains: bool) -> tuple[int, int]:
    """The layers' operations for a token, and the head's for a target. Attention and recomputing do not count."""

    def operations(layer: nn.Module) -> int:
        total = 0
        for weight in layer.parameters(recurse=False):
            products = 1 if not trains else 3 if weight.requires_grad else 2  # A frozen matrix needs no gradient.
            total += 2 * products * true_shape(weight).numel() if weight.ndim == 2 else 0
        return total

    head = model.get_output_embeddings()
    layers = [m for m in model.modules() if m is not head and not isinstance(m, torch.nn.Embedding)]
    return sum(map(operations, layers)), operations(head)


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def peak_memory_gb() -> float:
    return round(torch.cuda.max_memory_allocated() / 1e9, 2)
