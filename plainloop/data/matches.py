"""Which passages are right for which query, in a step or in an evaluation's pool.

An example's `texts` are its query, its `targets` positives and its negatives. Two texts are the same if the model gets
the same tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from plainloop.batch import Example
from plainloop.data.passages import Judgements
from plainloop.tensors import send

Places = Sequence[Sequence[int]]  # For each query, some of the passages.
Tokenize = Callable[[str], dict[str, Any]]
Key = tuple[int, ...]


class StepMatches:
    def __init__(self, judgements: Judgements, tokenize: Tokenize) -> None:
        self.judgements = judgements
        self.tokenize = tokenize
        self._known: dict[int, set[Key]] = {}

    def places(self, examples: list[Example]) -> tuple[Places, Places]:
        """Among the step's passages, end to end: each row's own positives, and all that are right for its query."""
        places: dict[Key, list[int]] = defaultdict(list)
        own, start = [], 0
        for example in examples:
            passages = example.inputs["texts"][1:]
            for place, text in enumerate(passages, start):
                places[_key(text)].append(place)
            own.append(range(start, start + example.targets))
            start += len(passages)
        in_the_step = _positives_by_query(examples)
        right = [in_the_step[_query(example)] | self._in_the_set(example) for example in examples]
        return own, [[place for key in places.keys() & keys for place in places[key]] for keys in right]

    def _in_the_set(self, example: Example) -> set[Key]:
        if (query := example.inputs["query"]) not in self._known:
            if not (texts := self.judgements.positives_of(query)):
                return set()
            self._known[query] = {_key(self.tokenize(text)) for text in texts}
        return self._known[query]


class Pool:
    """Each distinct passage of a set and a corpus: as `examples` for the model, and as `texts`."""

    def __init__(self, examples: Iterable[Example], corpus: Iterable[str], tokenize: Tokenize, tokenizer: Any) -> None:
        self._positives = _positives_by_query(examples)
        found: dict[Key, tuple[dict[str, Any], str]] = {}
        for example in examples:
            for text, written in zip_longest(example.inputs["texts"][1:], example.references or [example.reference]):
                found.setdefault(_key(text), (text, written or tokenizer.decode(text["ids"], True)))
        for written in corpus:
            text = tokenize(written)
            found.setdefault(_key(text), (text, written))
        self.examples = [Example({"texts": [text]}, len(text["ids"]), 0) for text, _ in found.values()]
        self.texts = [written for _, written in found.values()]
        self._indices = {key: index for index, key in enumerate(found)}

    def places(self, examples: list[Example]) -> tuple[Places, Places]:
        """In the pool: each row's own positives, and all that are right for its query."""
        own = [[self._indices[key] for key in _positives(example)] for example in examples]
        right = [[self._indices[key] for key in self._positives[_query(example)]] for example in examples]
        return own, right


def as_indices(places: Places, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows and columns of those places in a matrix of queries by passages."""
    rows, columns = send([(row, place) for row, own in enumerate(places) for place in own], device).T
    return rows, columns


def _key(text: dict[str, Any]) -> Key:
    return tuple(text["ids"])


def _query(example: Example) -> Key:
    return _key(example.inputs["texts"][0])


def _positives(example: Example) -> list[Key]:
    return [_key(text) for text in example.inputs["texts"][1 : 1 + example.targets]]


def _positives_by_query(examples: Iterable[Example]) -> dict[Key, set[Key]]:
    found = defaultdict(set)
    for example in examples:
        found[_query(example)].update(_positives(example))
    return found
