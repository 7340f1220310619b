"""Examples to batches: which form a step, how they are dealt to ranks, and how a token budget cuts them."""

import math
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

from config import Config
from errors import UserError
from loading.examples import Batch, Example
from loading.sets import ExampleSet, StoredSet
from tasks.base import Task

T = TypeVar("T")


@dataclass
class Step:
    """This rank's share of a training step."""

    number: int  # From 1.
    batches: list[Batch]
    targets: int  # Over all ranks.
    tokens: int  # Over all ranks.
    weight: float  # 0 if this rank got no example, and runs a borrowed one only to join the gradient sync.


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def padded_size(examples: list[Example]) -> int:
    return len(examples) * max(example.cost for example in examples)


def cut(examples: list[Example], budget: int) -> list[list[Example]]:
    """Batches of similar length, longest first, with rows x padded length in the budget. A longer row runs alone."""
    batches: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: -example.cost):
        if batches and (len(batches[-1]) + 1) * batches[-1][0].cost <= budget:
            batches[-1].append(example)
        else:
            batches.append([example])
    return batches


def deal(items: list[T], costs: list[int], ranks: int) -> list[list[T]]:
    """Give each item, costliest first, to the rank with the least work so far."""
    shares: list[list[T]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for position in sorted(range(len(items)), key=lambda position: -costs[position]):
        rank = loads.index(min(loads))
        shares[rank].append(items[position])
        loads[rank] += costs[position]
    return shares


def count_steps(config: Config, data: ExampleSet | None) -> int:
    if data is None:
        return 0
    if isinstance(data, StoredSet):
        return config.train.max_steps or config.train.epochs * _steps_per_epoch(config, data)
    if config.train.max_steps is None:
        raise UserError("A stream's length is unknown, so training on one needs train.max_steps.")
    return config.train.max_steps


def _steps_per_epoch(config: Config, data: StoredSet) -> int:
    steps = len(data) / config.train.batch_size
    if config.train.drop_last and steps < 1:
        raise UserError(f"train.drop_last leaves no step: there are only {len(data)} examples. Lower train.batch_size.")
    return math.floor(steps) if config.train.drop_last else math.ceil(steps)


def step_examples(config: Config, data: ExampleSet, start: int) -> Iterator[list[Example]]:
    """The examples of each step after `start`, without end. They depend on the seed and on nothing else."""
    size = config.train.batch_size
    if isinstance(data, StoredSet):
        per_epoch = _steps_per_epoch(config, data)
        for epoch in count(start // per_epoch):
            order = np.random.default_rng([config.seed, epoch]).permutation(len(data))
            for step in range(max(0, start - epoch * per_epoch), per_epoch):
                yield data.take(order[step * size : (step + 1) * size].tolist())
    else:
        yield from islice(_stream_steps(config, data), start, None)  # Resuming reads the stream again up to `start`.


def _stream_steps(config: Config, data: Iterable[Example]) -> Iterator[list[Example]]:
    for epoch in count():
        shuffled = _shuffle(data, config.data.shuffle_buffer, np.random.default_rng([config.seed, epoch]))
        for number, examples in enumerate(chunks(shuffled, config.train.batch_size)):
            if len(examples) == config.train.batch_size or not config.train.drop_last:
                yield examples
            elif number == 0:
                raise UserError("train.drop_last leaves no step: the stream is too short. Lower train.batch_size.")


def _shuffle(examples: Iterable[Example], size: int, generator: np.random.Generator) -> Iterator[Example]:
    remaining = iter(examples)
    buffer = list(islice(remaining, size))
    for example in remaining:
        position = generator.integers(size)
        yield buffer[position]
        buffer[position] = example
    yield from (buffer[position] for position in generator.permutation(len(buffer)))


def load_steps(accelerator: Accelerator, task: Task, data: ExampleSet, start: int, budget: int) -> Iterator[Step]:
    """This rank's micro-batches for each step after `start`."""
    plans: list[tuple[int, int, int, float]] = []

    def batches() -> Iterator[list[Example]]:
        for examples in step_examples(task.config, data, start):
            costs = [example.cost for example in examples]
            mine = deal(examples, costs, accelerator.num_processes)[accelerator.process_index]
            parts = cut(mine or [examples[costs.index(min(costs))]], budget)
            plans.append((len(parts), sum(example.targets for example in examples), sum(costs), float(bool(mine))))
            yield from parts

    loaded = load_batches(accelerator, task, batches())
    for number, first in enumerate(loaded, start + 1):
        parts, targets, tokens, weight = plans.pop(0)
        yield Step(number, [first, *islice(loaded, parts - 1)], targets, tokens, weight)


def load_batches(accelerator: Accelerator, task: Task, batches: Iterable[list[Example]]) -> Iterator[Batch]:
    """Collate ahead of the device, in worker processes if there are any. The order is kept."""
    on_gpu = accelerator.device.type != "cpu"
    workers = task.config.data.workers
    loader = DataLoader(
        _Collated(task),
        sampler=batches,
        batch_size=None,
        num_workers=2 * on_gpu if workers is None else workers,
        pin_memory=accelerator.device.type == "cuda",
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # Leave the global generator alone.
    )
    return iter(loader)


class _Collated(Dataset[Batch]):
    """Indexed by the examples themselves, which lets streams use loader workers too."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def __getitem__(self, examples: Any) -> Batch:
        return Batch(examples, self.task.collate(examples))


def _ignore_stop_signals(worker: int) -> None:
    """A stop signal reaches the workers too. They must live until their rank has finished its step and saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
