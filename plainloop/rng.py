"""Seed the global generators of torch, NumPy and `random`, and keep one part's draws from moving another's."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from accelerate.utils import set_seed


def mix_seeds(numbers: Sequence[int]) -> int:
    return int(np.random.SeedSequence(list(numbers)).generate_state(1)[0])


def seed_everything(*numbers: int) -> None:
    """Seeded from (seed, step, rank), a step's dropout does not depend on evaluations or restarts before it."""
    set_seed(mix_seeds(numbers))


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """On the way out, the CPU's generators are as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.default_generator.get_state()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)
