"""Start the processes right: what Accelerator is given, and what is checked and set once it exists."""

import logging
import math
import os
from datetime import timedelta
from typing import Any

import psutil
import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs

from plainloop.config import Config
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.hardware.cpu_matmul import use_fastest_cpu_matmul
from plainloop.hardware.cpu_memory import keep_large_tensors_off_the_heap


def accelerator_options(precision: str) -> dict[str, Any]:
    for name in ("FSDP", "DeepSpeed", "Megatron_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise UserError(f"The launcher is set up for {name}. Launch without it, and set train.shard: true instead.")
    on_cpu = not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    # Accumulation is the loop's business: a launcher's setting would divide the loss a second time.
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    # Ranks wait while one saves or runs a slow metric. One that dies is noticed by its heartbeat.
    patient = InitProcessGroupKwargs(backend=None, timeout=timedelta(days=1))
    # A rank's gradient is multiplied by the number of ranks before it is averaged. With fp16's loss scale divided by
    # that, the same steps overflow on any number.
    scaler = GradScalerKwargs(init_scale=2**16 / int(os.environ.get("WORLD_SIZE", 1)))
    return {"cpu": on_cpu, "mixed_precision": _mixed_precision(precision, on_cpu), "kwargs_handlers": [patient, scaler]}


def working_dtype(accelerator: Accelerator) -> torch.dtype:
    """The type that matrices are multiplied in."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)


def ddp_options() -> DistributedDataParallelKwargs:
    return DistributedDataParallelKwargs(
        # Any batch or loss may leave part of the model unused. This also keeps DDP from regrouping the gradients
        # after the first step, which would change the order of sums between a resumed run and an unbroken one.
        find_unused_parameters=True,
        broadcast_buffers=False,  # That would be one more collective call for ranks to disagree about.
        gradient_as_bucket_view=True,
    )


def configure_process(accelerator: Accelerator, config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) != accelerator.num_processes:
        raise UserError(
            f"{os.environ['WORLD_SIZE']} processes were started, but they did not join into one run. "
            "Launch with: accelerate launch --multi_gpu --num_processes N train.py"
        )
    accelerator.sync_gradients = True  # A Trainer that failed in this process leaves it off, and no update is made.
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It misses a kernel that we never use.
    on_cpu = accelerator.device.type == "cpu"
    if config.threads or on_cpu:  # The launcher would allow one thread.
        cores = min(psutil.cpu_count(logical=False) or 1, len(_allowed_cpus()))
        torch.set_num_threads(
            config.threads or _threads_asked_for() or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        )
    if on_cpu:
        keep_large_tensors_off_the_heap()
    if on_cpu and config.fast_cpu_matmul and use_fastest_cpu_matmul():
        say("This process multiplies with oneDNN where that is faster. fast_cpu_matmul: false turns it off.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each shape, and every batch has a new one.


def _is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def seconds_before_a_kill() -> float:
    """How long the launcher waits after a stop signal."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    return 5 if _is_launched() else math.inf


def _threads_asked_for() -> int:
    """The user's OMP_NUM_THREADS. A launcher sets that to 1 by itself, so under one, its own environment counts."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if _is_launched() and asked == "1":
        asked = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS", "")
    first = asked.partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _mixed_precision(precision: str, on_cpu: bool) -> str:
    on_cuda = not on_cpu and torch.cuda.is_available()
    has_bf16 = on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        precision = launcher if launcher != "no" else "bf16" if has_bf16 else "fp32"
    if precision == "fp16" and on_cpu:
        raise UserError("precision: fp16 needs a GPU. On a CPU use fp32 or bf16.")
    if precision == "bf16" and on_cuda and not has_bf16:
        raise UserError("precision: this GPU has no bf16. Use fp16 or fp32.")
    return "no" if precision == "fp32" else precision
