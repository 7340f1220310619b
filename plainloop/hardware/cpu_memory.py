"""Give the memory of large CPU tensors back to the system when they are freed."""

import ctypes
import platform

LARGE = 8 * 2**20  # Bytes. Each tensor from this size on gets fresh pages, which takes time.


def keep_large_tensors_off_the_heap() -> None:
    """Left alone, glibc comes to put blocks of up to 32 MB on its heap, which fragments and keeps what is freed.

    A sharded run frees a layer after every use, and would lose most of the memory that sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, LARGE)  # M_MMAP_THRESHOLD: larger tensors stay off the heap.
        ctypes.CDLL(None).mallopt(-1, 64 * 2**20)  # M_TRIM_THRESHOLD: smaller ones reuse it without page faults.
