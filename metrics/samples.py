"""Metrics over the several texts that eval.generate.samples draws for a row."""

from collections import Counter
from collections.abc import Callable
from math import comb

from plainloop.evaluation.metric import SHARE, Counts, Metric, ratio
from plainloop.record import Record

from .text import answer_of


def _each(record: Record) -> list[Record]:
    if not record.samples:
        return [record]
    parts = record.sample_parts or [{} for _ in record.samples]
    return [record.with_prediction(text, **own) for text, own in zip(record.samples, parts, strict=True)]


def pass_at(k: int, is_right: Callable[[Record], float]) -> Metric:
    """The chance that any of k samples is right, unbiased. `is_right` gets a record with one as its prediction."""

    def count(record: Record) -> Counts:
        if len(samples := _each(record)) < k:
            raise ValueError(f"it needs {k} samples, and there are {len(samples)}. Raise eval.generate.samples.")
        wrong = sum(not is_right(sample) for sample in samples)
        return {"sum": 1 - comb(wrong, k) / comb(len(samples), k), "n": 1}

    return Metric(count, ratio, needs=("text",), bounds=SHARE)


def majority_vote(answer_in: Callable[[str], str | None], is_right: Callable[[Record], float]) -> Metric:
    """A sample with no answer in it has no vote. Equally common answers share the point."""

    def count(record: Record) -> Counts:
        voters = [(answer, sample) for sample in _each(record) if (answer := answer_of(sample, answer_in))]
        votes = Counter(answer for answer, _ in voters)
        winners = {answer: sample for answer, sample in reversed(voters) if votes[answer] == max(votes.values())}
        return {"sum": sum(bool(is_right(sample)) for sample in winners.values()) / max(len(winners), 1), "n": 1}

    return Metric(count, ratio, needs=("text",), bounds=SHARE)
