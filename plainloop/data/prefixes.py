"""Batch examples with a shared prefix together, under a budget that counts each distinct token once."""

from itertools import pairwise
from os.path import commonprefix
from statistics import median

from plainloop.batch import Example, sequences_of

_WORTHWHILE = 0.3  # The share of tokens that must be spared. Below it, batches of equal length are better.


def _ids(example: Example) -> list[int]:
    """The tokens that all of its sequences start with."""
    return _common([sequence.get("input_ids", []) for sequence in sequences_of(example)])


def _common(rows: list[list[int]]) -> list[int]:
    return commonprefix(rows)  # type: ignore[return-value]


def shared_prefix(examples: list[Example]) -> int:
    """How many tokens an example typically starts with that another does too. 0 if that would spare little."""
    shared = [len(_common([*pair])) for pair in pairwise(sorted(map(_ids, examples)))]
    return int(median(shared)) if sum(shared) > _WORTHWHILE * sum(example.cost for example in examples) else 0


def widened(budget: int, prefix: int) -> int:
    """A default budget with room for a shared prefix, which every batch computes again, and many rows after it."""
    return max(budget, min(8 * prefix, prefix + 3072))


def computed(examples: list[Example]) -> int:
    """The size of one batch."""
    return _cut(examples, float("inf"))[0][1]


def cut_sharing(examples: list[Example], budget: float) -> list[list[Example]]:
    return [batch for batch, _ in sorted(_cut(examples, budget), key=lambda pair: -pair[1])]


def _cut(examples: list[Example], budget: float) -> list[tuple[list[Example], int]]:
    batches: list[tuple[list[Example], int]] = []
    previous, common, widest = list[int](), 0, 0
    for ids, example in sorted(((_ids(example), example) for example in examples), key=lambda pair: pair[0]):
        batch, size = batches[-1] if batches else ([], 0)
        shared, previous = len(_common([previous, ids])), ids
        common, widest = min(common, shared), max(widest, example.cost)
        # To generate, each row keeps keys of its own for all but the prefix that the whole batch shares.
        size = common + (len(batch) + 1) * (widest - common) if example.new_tokens else size + example.cost - shared
        if batch and size <= budget:
            batch.append(example)
            batches[-1] = batch, size
        else:
            batches.append(([example], example.cost))
            common, widest = len(ids), example.cost
    return batches
