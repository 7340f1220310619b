"""Cut examples into batches under a budget of tokens."""

from dataclasses import dataclass

from plainloop.batch import Example
from plainloop.data.prefixes import cut_sharing, shared_prefix
from plainloop.gather import cut_by_cost


@dataclass(frozen=True)
class Budget:
    """The size of a micro-batch."""

    tokens: int
    shares_prefixes: bool  # Whether the model computes a prefix that rows share only once.


def padded_size(examples: list[Example]) -> int:
    return len(examples) * max(example.cost for example in examples)


def cut(examples: list[Example], tokens: int) -> list[list[Example]]:
    """Batches of similar length, longest first, with rows x padded length in the budget. A longer row runs alone."""
    batches = cut_by_cost([example.cost for example in examples], tokens)
    return [[examples[index] for index in indices] for indices in batches]


def micro_batches(examples: list[Example], budget: Budget) -> list[list[Example]]:
    """The costliest comes first."""
    if budget.shares_prefixes and shared_prefix(examples):
        return cut_sharing(examples, budget.tokens)
    return cut(examples, budget.tokens)
