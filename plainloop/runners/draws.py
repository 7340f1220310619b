"""Sample tokens so that a row's draws depend on its seed alone, and survive the rounding of another batch.

The token with the highest logit + Gumbel noise is a sample. Rounding changes it only in a near tie, where a point on
a cumulative sum would land on a neighbour. To need less noise, a block of the vocabulary is drawn first, and then a
token in it.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.tensors import send

# SplitMix64's constants, as signed numbers.
_STEP, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Draws:
    def __init__(self, seeds: list[tuple[int, ...]], temperature: float, top_p: float, device: torch.device) -> None:
        self.temperature, self.top_p = temperature, top_p
        states = [np.random.SeedSequence(seed).generate_state(1, np.uint64) for seed in seeds]
        self.states = send(np.array(states).view(np.int64), device)  # [rows, 1]

    def choose(self, logits: Tensor) -> Tensor:
        """The next token of each row."""
        logits = logits / self.temperature
        if self.top_p < 1:
            logits = _likeliest(logits, self.top_p)
        size = math.isqrt(logits.shape[1] - 1) + 1
        blocks = F.pad(logits, (0, size * size - logits.shape[1]), value=-torch.inf).view(-1, size, size)
        for_the_block, for_the_token = self._noise(2 * size).split(size, 1)
        block = (blocks.logsumexp(-1) + for_the_block).argmax(-1)
        within = blocks[torch.arange(len(blocks), device=block.device), block]
        return block * size + (within + for_the_token).argmax(-1)

    def keep(self, rows: Tensor) -> None:
        self.states = self.states[rows]

    def _noise(self, count: int) -> Tensor:
        """Each row's next numbers. torch's own generators would need a call for each row."""
        bits = self.states + _STEP * torch.arange(1, count + 1, device=self.states.device)
        self.states.copy_(bits[:, -1:])  # In place, for a CUDA graph.
        bits = (bits ^ _shifted(bits, 30)) * _FIRST
        bits = (bits ^ _shifted(bits, 27)) * _SECOND
        uniform = (_shifted(bits, 41).float() + 0.5) / 2**23
        return -(-uniform.log()).log()


def _shifted(bits: Tensor, count: int) -> Tensor:
    """To the right, as if they had no sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _likeliest(logits: Tensor, top_p: float) -> Tensor:
    ordered = logits.sort(descending=True).values
    probabilities = ordered.softmax(-1)
    kept = (probabilities.cumsum(-1) - probabilities < top_p).sum(-1, keepdim=True)
    return logits.masked_fill(logits < ordered.gather(1, kept.clamp(min=1) - 1), -torch.inf)
