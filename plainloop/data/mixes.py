"""How the sources of a mix make an epoch. It depends on the seed and on nothing else."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def short_names(paths: list[str]) -> list[str]:
    """What tells the sources apart: a/dolly/train.jsonl and a/maths/train.jsonl are dolly and maths."""
    parts = [[*PurePath(path).parent.parts, PurePath(path).name.partition(".")[0]] for path in paths]
    shared = set(parts[0]).intersection(*parts)
    names = [
        next((part for part in reversed(own) if part not in shared and part.strip("*/.")), own[-1]) for own in parts
    ]
    return [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def times_seen(size: int, weight: float) -> int:
    return max(1, round(size * weight))


def mixed_order(sizes: list[int], weights: list[float], seed: int, epoch: int) -> np.ndarray:
    """Positions in the sources laid end to end. The share that a fraction stands for is drawn anew in each epoch."""
    generator, starts = np.random.default_rng([seed, epoch]), np.cumsum([0, *sizes])
    chosen = [
        start + np.resize(generator.permutation(size), times_seen(size, weight))
        for start, size, weight in zip(starts, sizes, weights, strict=False)
    ]
    return generator.permutation(np.concatenate(chosen))


def interleave(
    streams: Sequence[Iterable[T]], sizes: list[int], weights: list[float], seed: int, epoch: int
) -> Iterator[T]:
    """The same for streams. `sizes` only spread each over the epoch, which ends when all streams have."""
    generator = np.random.default_rng([seed, epoch, 1])

    def repeated(stream: Iterable[T], weight: float) -> Iterator[T]:
        for done in range(math.ceil(weight)):
            yield from (item for item in stream if generator.random() < weight - done)

    going = [(repeated(s, weight), size * weight) for s, size, weight in zip(streams, sizes, weights, strict=True)]
    while going:
        rates = np.cumsum([rate for _, rate in going])
        chosen = int(rates.searchsorted(generator.random() * rates[-1]))
        if (item := next(going[chosen][0], None)) is None:
            del going[chosen]
        else:
            yield item
