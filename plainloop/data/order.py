"""Which examples form each training step. That depends on the seed and on nothing else."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np

from plainloop.batch import Example
from plainloop.chunks import chunks
from plainloop.config import Config
from plainloop.data.sets import ExampleSet, StoredSet, StreamedSet
from plainloop.errors import UserError
from plainloop.rng import mix_seeds


def count_steps(config: Config, data: ExampleSet | None) -> int:
    if data is None:
        return 0
    if isinstance(data, StoredSet):
        return config.train.max_steps or config.train.epochs * _steps_per_epoch(config, data)
    if config.train.max_steps is None:
        raise UserError("A stream's length is unknown, so training on one needs train.max_steps.")
    return config.train.max_steps


def _steps_per_epoch(config: Config, data: StoredSet) -> int:
    steps = data.epoch_size() / config.train.batch_size
    if config.train.drop_last and steps < 1:
        raise UserError(
            f"train.drop_last leaves no step: there are only {data.epoch_size()} examples. Lower train.batch_size."
        )
    return math.floor(steps) if config.train.drop_last else math.ceil(steps)


def step_examples(config: Config, data: ExampleSet, start: int) -> Iterator[list[Example]]:
    """The examples of each step after `start`, without end."""
    for step, examples in enumerate(_draw_steps(config, data, start), start + 1):
        yield [
            replace(example, seed=(config.seed, step, index), in_training=True)
            for index, example in enumerate(examples)
        ]


def spare_examples(config: Config, data: ExampleSet, step: int, taken: list[Example], count: int) -> list[Example]:
    """Up to `count` other rows for a step. They are drawn apart, so the order of the steps' own rows stays as it is."""
    if not count:
        return []
    if not isinstance(data, StoredSet):
        raise UserError(
            "Further prompts cannot be drawn from a stream. Turn data.streaming or task_options.refill off."
        )
    order = data.order(mix_seeds([config.seed, step]), 0)
    found = {(example.source, example.index): example for example in data.take(order[: count + len(taken)].tolist())}
    for example in taken:
        found.pop((example.source, example.index), None)
    return [
        replace(example, seed=(config.seed, step, index), in_training=True, is_spare=True)
        for index, example in enumerate(islice(found.values(), count), len(taken))
    ]


def _draw_steps(config: Config, data: ExampleSet, start: int) -> Iterator[list[Example]]:
    size = config.train.batch_size
    if isinstance(data, StoredSet):
        per_epoch = _steps_per_epoch(config, data)
        for epoch in count(start // per_epoch):
            order = data.order(config.seed, epoch)
            for step in range(max(0, start - epoch * per_epoch), per_epoch):
                yield data.take(order[step * size : (step + 1) * size].tolist())
    else:
        yield from islice(_stream_steps(config, data), start, None)  # Resuming reads the stream again up to `start`.


def _stream_steps(config: Config, data: StreamedSet) -> Iterator[list[Example]]:
    for epoch in count():
        rows = data.epoch(config.seed, epoch)
        shuffled = _shuffle(rows, config.data.shuffle_buffer, np.random.default_rng([config.seed, epoch]))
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
