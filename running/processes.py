"""Start the processes right, and stop them together."""

import os
import signal
from types import FrameType

import psutil
import torch
import transformers
from accelerate import Accelerator

from config import Config
from errors import UserError
from running.cpu_matmul import use_fastest_cpu_matmul


def start_processes(config: Config) -> Accelerator:
    for name in ("FSDP", "DeepSpeed", "Megatron_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise UserError(f"{name} is not supported, only DDP. Launch without it; for a large model, use model.lora.")
    transformers.logging.disable_progress_bar()
    on_cpu = not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    # Accumulation is the loop's business: a launcher's setting would divide the loss a second time.
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=_mixed_precision(config.precision, on_cpu))
    if int(os.environ.get("WORLD_SIZE", 1)) != accelerator.num_processes:
        raise UserError(
            f"{os.environ['WORLD_SIZE']} processes were started, but they did not join into one run. "
            "Launch with: accelerate launch --multi_gpu --num_processes N train.py"
        )
    if config.threads or on_cpu:  # The launcher would allow one thread.
        cores = min(psutil.cpu_count(logical=False) or 1, len(_allowed_cpus()))
        torch.set_num_threads(config.threads or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if on_cpu:
        use_fastest_cpu_matmul()
    return accelerator


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _mixed_precision(precision: str, on_cpu: bool) -> str:
    if precision == "auto":
        has_bf16 = not on_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        precision = launcher if launcher != "no" else "bf16" if has_bf16 else "fp32"
    if precision == "fp16" and on_cpu:
        raise UserError("precision: fp16 needs a GPU. On a CPU use fp32 or bf16.")
    return "no" if precision == "fp32" else precision


class StopSignal:
    """SIGTERM or Ctrl-C on any rank asks all of them to stop at the next step boundary."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.number = accelerator, 0

    def __enter__(self) -> "StopSignal":
        self.previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.number = number

    def received(self) -> int:
        """The signal's number, or 0. Every rank must call this, and all get the same answer."""
        return int(self.accelerator.gather(torch.tensor([self.number], device=self.accelerator.device)).max())
