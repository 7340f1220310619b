"""Metrics that compare generated text with the file's own reference. All but ROUGE are corpus-level."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import jiwer
import regex
from sacrebleu.metrics import BLEU, CHRF

from plainloop.evaluation.metric import SHARE, Counts, Metric, ratio
from plainloop.record import Record
from plainloop.text import CALL_MARK, matches

from .maths import are_equal
from .normalizers import space_out, words

Normalizer = Callable[[str], str]


def _best_match(count: Callable[[Record], Counts], higher_is_better: bool = True) -> Metric:
    """Of a row's references, the one that suits the prediction best counts."""

    def count_best(record: Record) -> Counts:
        each = [count(replace(record, reference=text)) for text in record.references or []] or [count(record)]
        return (max if higher_is_better else min)(each, key=ratio)

    return Metric(count_best, ratio, higher_is_better, ("text",), bounds=SHARE if higher_is_better else (0, math.inf))


def error_rate(normalize: Normalizer, characters: bool) -> Metric:
    def count(record: Record) -> Counts:
        # jiwer splits at spaces only, and would take "a\nb" for one word.
        reference, prediction = (" ".join(normalize(text).split()) for text in (record.reference, record.prediction))
        edits = (jiwer.process_characters if characters else jiwer.process_words)(reference, prediction)
        wrong = edits.substitutions + edits.deletions
        return {"sum": wrong + edits.insertions, "n": wrong + edits.hits}

    return _best_match(count, higher_is_better=False)


def extractor(normalize: Normalizer, pattern: str | None, which: str = "first") -> Callable[[str], str | None]:
    """A function from a text to the answer in it, with its tool calls as they are. None if it holds no answer."""

    def answer_in(text: str) -> str | None:
        text, mark, calls = text.partition(CALL_MARK)
        if pattern is not None and (found := matches(pattern, text)):
            text = found[0 if which == "first" else -1]
        elif pattern is not None and not mark:
            return None
        return normalize(text).strip() + mark + calls

    return answer_in


def answer_of(record: Record, answer_in: Callable[[str], str | None]) -> str | None:
    """A pattern may name tags that the prediction has lost. It sees those, but never what stands in a thought."""
    if (answer := answer_in(record.prediction)) is not None or not record.raw:
        return answer
    thought = record.thought or ""
    return answer_in(record.raw.replace(thought, " " if thought else "", 1)) if thought in record.raw else None


def same_maths(pattern: str | None, which: str) -> Metric:
    answer_in = extractor(str, pattern, which)

    def count(record: Record) -> Counts:
        wanted, given = answer_in(record.reference) or record.reference, answer_of(record, answer_in)
        return {"sum": int(are_equal(wanted, given or "")), "n": 1}

    return _best_match(count)


def exact_match(normalize: Normalizer, pattern: str | None, which: str = "first") -> Metric:
    answer_in, whole = extractor(normalize, pattern, which), extractor(normalize, None)

    def count(record: Record) -> Counts:
        if (wanted := answer_in(record.reference)) is None:  # The file holds the bare answer.
            wanted = whole(record.reference)
        return {"sum": int(answer_of(record, answer_in) == wanted), "n": 1}

    return _best_match(count)


def token_f1(normalize: Normalizer) -> Metric:
    """SQuAD's: the F1 of the words in common. In a script without spaces, a character is a word."""

    def count(record: Record) -> Counts:
        given, wanted = (Counter(_split(normalize(text))) for text in (record.prediction, record.reference))
        return {"sum": 2 * (given & wanted).total() / (given + wanted).total() if given or wanted else 1, "n": 1}

    return _best_match(count)


def _split(text: str) -> list[str]:
    return text.split() if space_out(text) == text else space_out(regex.sub(r"\p{P}", " ", text)).split()


@cache
def _rouge_scorer(name: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # Slow to import.

    return RougeScorer([name], tokenizer=SimpleNamespace(tokenize=words))


def rouge(name: str) -> Metric:
    """The mean over rows of the F-measure, without stemming."""

    def count(record: Record) -> Counts:
        return {"sum": _rouge_scorer(name).score(record.reference, record.prediction)[name].fmeasure, "n": 1}

    return _best_match(count)


def _sacrebleu(scorer: Any, prepare: Normalizer) -> Metric:
    """sacrebleu's corpus scores are themselves sums of per-row statistics."""

    def count(record: Record) -> Counts:
        references = [[prepare(text)] for text in record.references or [record.reference]]
        [statistics] = scorer._extract_corpus_statistics([prepare(record.prediction)], references)
        return {str(position): value for position, value in enumerate(statistics)}

    def score(sums: Counts) -> float:
        return scorer._compute_score_from_stats([sums[str(position)] for position in range(len(sums))]).score

    return Metric(count, score, needs=("text",), bounds=(0, 100))


bleu = _sacrebleu(BLEU(), space_out)
chrf = _sacrebleu(CHRF(), str)
cut_off = Metric(lambda record: None if record.cut_off is None else {"sum": int(record.cut_off), "n": 1}, ratio, False)
