import ctypes
import platform

import pytest
import torch
from accelerate import Accelerator
from harness import Job

from plainloop.config import Config
from plainloop.hardware.processes import configure_process


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("after", ctypes.c_int * 6)]


def mapped_share():
    """Of tensors the size of a layer, the share that glibc maps singly, and so gives back when they are freed."""
    configure_process(Accelerator(cpu=True), Config(threads=1, fast_cpu_matmul=False))
    info = ctypes.CDLL(None).mallinfo
    info.restype = MallocInfo
    torch.empty(30 * 2**20, dtype=torch.uint8)  # Freeing this would move all smaller blocks to the heap.
    before = info().mapped_blocks
    tensors = [torch.empty(14 * 2**20, dtype=torch.uint8) for _ in range(50)]
    return (info().mapped_blocks - before) / len(tensors)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Needs glibc.")
def test_large_tensors_stay_off_the_heap_on_any_processor(tmp_path):
    [share] = Job(tmp_path, 1, mapped_share).values
    assert share > 0.9  # A few may fill gaps that the heap already had.
