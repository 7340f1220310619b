"""About how much a run will compute, from its data alone. It decides whether compiling repays its time."""

import math
import os

from plainloop.config import Config
from plainloop.data.encoding import Summary

_SAMPLED = 1024  # The tokens that a rollout writes for a row: a guess at 8 samples of 128.


def token_passes(config: Config, train: list[Summary], evaluated: list[Summary], rolls_out: bool) -> int:
    """For one rank. A scored token is one pass, and a trained one three. Of a stream, only the start is known."""
    examples = sum(summary.examples for summary in train)
    steps = config.train.max_steps or config.train.epochs * math.ceil(examples / config.train.batch_size)
    tokens_a_row = sum(summary.tokens for summary in train) / max(examples, 1)
    if rolls_out:
        tokens_a_row += _SAMPLED
    trained = steps * config.train.batch_size * tokens_a_row
    evaluations = 1 + steps // (config.eval.every or math.inf)
    scored = evaluations * sum(summary.tokens for summary in evaluated)
    return int(3 * trained + scored) // int(os.environ.get("WORLD_SIZE", 1))
