"""Each metric against its reference library."""

import jiwer
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from seqeval.metrics import f1_score as seqeval_f1
from simulated import scoreboard_of
from sklearn.metrics import accuracy_score, f1_score

from metrics import Record
from metrics.normalizers import basic, words

TEXT = st.lists(st.sampled_from(["the", "The", "cat", "sat,", "it's", "3.5", "mat."]), max_size=9).map(" ".join)
PAIRS = st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=6)


def score(name, pairs, values=None, **options):
    scoreboard = scoreboard_of([name], **options)
    for reference, prediction in pairs:
        scoreboard.add([Record(reference=reference, prediction=prediction, values=values or {})])
    return scoreboard.result().scores[name]


@given(PAIRS)
def test_text_metrics_match_their_libraries(pairs):
    references, predictions = map(list, zip(*pairs, strict=True))
    assert score("wer", pairs) == pytest.approx(jiwer.wer(references, predictions))
    assert score("cer", pairs) == pytest.approx(jiwer.cer(references, predictions))
    assert score("bleu", pairs) == pytest.approx(sacrebleu.corpus_bleu(predictions, [references]).score)
    assert score("chrf", pairs) == pytest.approx(sacrebleu.corpus_chrf(predictions, [references]).score)
    for name in ("rouge1", "rouge2", "rougeL"):
        rows = [RougeScorer([name]).score(*pair)[name].fmeasure for pair in pairs]
        assert score(name, pairs) == pytest.approx(sum(rows) / len(rows))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1))
def test_label_metrics_match_scikit_learn(pairs):
    true, predicted = zip(*pairs, strict=True)
    assert score("accuracy", pairs) == pytest.approx(accuracy_score(true, predicted))
    assert score("f1", pairs) == pytest.approx(f1_score(true, predicted, average="macro"))


TAG = st.sampled_from(["O", "B-PER", "I-PER", "E-PER", "S-PER", "B-LOC", "I-LOC"])


@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=8), min_size=1, max_size=4))
def test_entity_f1_matches_seqeval(rows):
    true, predicted = ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
    expected = seqeval_f1(true, predicted, zero_division=0)
    assert score("entity_f1", zip(true, predicted, strict=True), {"words": 1}) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["मुझे हिन्दी में किताबें पढ़ना पसंद है", "我喜欢读中文书", "Я люблю читать книги дома"])
@pytest.mark.parametrize("normalizer", ["none", "basic"])
def test_identical_text_in_any_script_is_perfect(text, normalizer):
    perfect = {"wer": 0, "cer": 0, "rouge1": 1, "rouge2": 1, "rougeL": 1, "bleu": 100, "chrf": 100, "exact_match": 1}
    assert {name: score(name, [(text, text)], normalizer=normalizer) for name in perfect} == pytest.approx(perfect)
    assert score("rouge1", [(text, text[:4])]) < 1


def test_words_keep_their_combining_marks():
    assert words("हिन्दी किताब") == basic("हिन्दी, किताब!").split() == ["हिन्दी", "किताब"]
    assert score("wer", [("किताब", "कताब")], normalizer="basic") == 1


def test_the_normalizer_is_explicit():
    assert score("wer", [("Hello, world.", "hello\nworld")]) == 1
    assert score("wer", [("Hello, world.", "hello\nworld")], normalizer="basic") == 0


def test_exact_match_extracts_the_answer():
    pairs = [("9 + 9\n#### 18", "I think\n#### 18"), ("#### 18", "#### 180"), ("#### 18", "18"), ("18", "#### 18")]
    assert [score("exact_match", [pair], answer_pattern=r"#### (-?\d+)") for pair in pairs] == [1, 0, 0, 1]
