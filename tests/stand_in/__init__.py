"""A stand-in for a CUDA GPU, so that the libraries take their GPU branches on a machine that has none.

It has a GPU's rules on devices, autocast, TF32, FlashAttention and CUDA graphs, and NCCL's rule on host tensors. It
has no real kernels, compiler, memory, streams or FSDP, and says nothing of speed.
"""

import os
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import _pop_mode_temporarily
from torch.utils import checkpoint

from .flash import flash_kernel
from .graphs import Graph, capturing
from .tensors import GPU, Gpu

with suppress(ImportError):
    import bitsandbytes  # noqa: F401  Imported later, it would look for its CUDA library.


@dataclass
class Kind:
    name: str
    capability: tuple[int, int]
    memory: int


KINDS = {"bf16": Kind("stand-in with bf16", (9, 0), 80 * 10**9), "t4": Kind("stand-in T4", (7, 5), 16 * 10**9)}


def _cuda_answers(kind):
    major, minor = kind.capability
    properties = SimpleNamespace(name=kind.name, total_memory=kind.memory, major=major, minor=minor)
    properties.memory_clock_rate = properties.memory_bus_width = properties.multi_processor_count = 1
    nothing = "set_device empty_cache synchronize _lazy_init manual_seed manual_seed_all set_rng_state get_rng_state"
    return dict.fromkeys([*nothing.split(), "reset_peak_memory_stats"]) | {
        "is_available": True,
        "is_initialized": False,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": kind.name,
        "get_device_capability": kind.capability,
        "get_device_properties": properties,
        "mem_get_info": (kind.memory, kind.memory),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
    }


def _answering(answer):
    return lambda *arguments, **options: answer


def _refuse_sharding(*arguments, **options):
    raise SystemExit("The stand-in has no FSDP. Try train.shard on the CPU.")


def _over_gloo(start=torch.distributed.init_process_group):
    return lambda backend=None, device_id=None, **options: start("gloo", **options)


def _unpinned(start=torch.utils.data.DataLoader.__init__):
    return lambda *arguments, **options: start(*arguments, **options | {"pin_memory": False})


def _ddp_on_the_cpu(start=DistributedDataParallel.__init__):
    """Its reducer is native code, which sees the tensors as they are."""

    def init(self, module, device_ids=None, output_device=None, **options):
        with _pop_mode_temporarily():
            start(self, module, **options)

    return init


def _left_plain(function, **options):
    counters["stats"]["unique_graphs"] += 1
    return function


@contextmanager
def stand_in(kind="bf16"):
    gpu = Gpu()
    answers = _cuda_answers(KINDS[kind])
    changes = [patch.object(torch.cuda, name, _answering(answer)) for name, answer in answers.items()]
    has_bf16 = KINDS[kind].capability >= (8, 0)
    changes += [
        patch.object(torch.cuda, "is_bf16_supported", lambda including_emulation=True: has_bf16 or including_emulation),
        patch.object(torch.cuda, "CUDAGraph", Graph),
        patch.object(torch.cuda, "graph", partial(capturing, gpu)),
        patch.object(torch.cuda, "get_sync_debug_mode", lambda: gpu.refuses_waits),
        patch.object(torch.cuda, "set_sync_debug_mode", partial(setattr, gpu, "refuses_waits")),
        patch.object(torch, "compile", _left_plain),
        patch.object(torch.accelerator, "is_available", _answering(True)),
        patch.object(torch.accelerator, "current_accelerator", _answering(torch.device("cuda"))),
        patch.object(torch.accelerator, "current_device_index", _answering(0)),
        patch.object(torch.accelerator, "current_stream", _answering(SimpleNamespace(is_capturing=_answering(False)))),
        patch.object(torch.distributed, "init_process_group", _over_gloo()),
        patch.object(torch.distributed.distributed_c10d, "_get_object_coll_device", _answering("cuda")),
        patch.object(torch.distributed, "init_device_mesh", _refuse_sharding),
        patch.object(DistributedDataParallel, "__init__", _ddp_on_the_cpu()),
        patch.object(torch.utils.data.DataLoader, "__init__", _unpinned()),
        patch("accelerate.state.PartialState.default_device", GPU),
        # What is recomputed is compared with what was saved, whose device was read outside the mode.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: [tensor.shape, tensor.dtype]),
        # The mode holds in one thread alone, so transformers must load in that one.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", ACCELERATE_USE_CPU="false"),
    ]
    with ExitStack() as stack:
        for change in [*changes, *([flash_kernel()] if has_bf16 else []), gpu]:
            stack.enter_context(change)
        yield
