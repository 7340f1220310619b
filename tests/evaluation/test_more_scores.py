"""Mathematical answers, patterns on raw text, scores over thresholds, and several scores from one function."""

import json

import numpy as np
import pytest
from harness import Results
from hypothesis import given
from hypothesis import strategies as st
from labelling import label
from sklearn.metrics import average_precision_score, roc_auc_score
from task_rows import use

import report
from metrics import Record, text, thresholds
from plainloop.evaluation.metric import add_counts


@pytest.mark.parametrize(
    ("reference", "prediction", "is_right"),
    [
        (r"4\sqrt{3}", r"\boxed{4\sqrt{3}}", True),
        (r"4\sqrt{3}", r"\boxed{4}", False),
        (r"4\sqrt{3}", r"So it is $\sqrt{48}$.", True),
        ("4", r"The answer is 4\sqrt{3}.", False),
        ("4", r"4\pi", False),
        ("2^{10}", "1024", True),
        ("x^2 + 1", r"\boxed{1+x^2}", True),
        (r"Two of nine, so \boxed{\frac{2}{9}}.", r"\boxed{\frac{2}{5}}", False),
        (r"\frac{2}{9}", r"First \boxed{1}. No: \boxed{\dfrac{4}{18}}", True),
        ("1", r"First \boxed{1}. No: \boxed{2}", False),
        ("She pays 3*6 = $<<3*6=18>>18 and keeps $2.\n#### 1,800", "That makes 1800 dollars.", True),
        ("18", "She has $3 and $15, so the total is $18.", True),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", True),
        (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}", True),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix} 1 \\ 3 \end{pmatrix}}", False),
        ("0.5", "1/2", True),
        ("12", "", False),
    ],
)
def test_the_same_maths(reference, prediction, is_right):
    assert text.same_maths(None, "first").count(Record(prediction=prediction, reference=reference))["sum"] == is_right


@pytest.mark.parametrize(
    ("pattern", "raw", "thought", "prediction", "reference", "is_right"),
    [
        (r"boxed\{(.*?)\}", None, None, r"\boxed{\frac{2}{9}} it is", r"\frac{2}{9}", True),
        (r"boxed\{(.*)\}", None, None, r"\boxed{\{1, 2\}} \text{ok}", r"\{1, 2\}", True),
        (r"boxed\{(\d+)", None, None, r"\boxed{12 apples}", "12", True),
        (r"(?s)</think>(.*)", "<think>6+6</think>\n12", "6+6", "12", "12", True),
        (r"boxed\{(.*?)\}", r"<think>\boxed{12}</think>No idea.", r"\boxed{12}", "No idea.", "12", False),
    ],
)
def test_what_a_pattern_sees(pattern, raw, thought, prediction, reference, is_right):
    record = Record(prediction=prediction, reference=reference, raw=raw, thought=thought)
    assert text.exact_match(str, pattern).count(record)["sum"] == is_right


def test_token_f1_counts_characters_where_there_are_no_spaces():
    record = Record(prediction="東京、2020年", reference="東京タワー")
    assert text.token_f1(str).count(record)["sum"] == pytest.approx(2 * 2 / (4 + 5))


@given(st.integers(0, 2**20), st.integers(2, 4), st.booleans())
def test_the_areas_are_scikit_learns(seed, classes, several):
    generator, names = np.random.default_rng(seed), list("abcd"[:classes])
    chances = generator.dirichlet(np.ones(classes), 30).round(1)  # With ties.
    true = np.eye(classes, dtype=int)[np.arange(30) % classes]
    true[classes:] |= generator.integers(2, size=(30 - classes, classes)) * several
    for metric, theirs in ((thresholds.auroc, roc_auc_score), (thresholds.average_precision, average_precision_score)):
        sums = {}
        for own, flags in zip(chances.tolist(), true, strict=True):
            labels = [name for name, flag in zip(names, flags, strict=True) if flag]
            values = {"probabilities": dict(zip(names, own, strict=True))}
            add_counts(sums, metric.count(Record(values=values, reference=labels if several else labels[0])))
        counted = slice(1, 2) if classes == 2 and not several else slice(None)
        assert metric.score(sums) == pytest.approx(theirs(true[:, counted], chances[:, counted]))


@pytest.mark.slow
def test_a_threshold_from_the_report_is_applied_by_predict_py(project, model_folder):
    rows = [{"text": row["prompt"], "label": "spam" if row["kind"] == "a" else "ham"} for row in project.train_rows]
    use(project, rows, task="classification", model__name=model_folder("bert", initializer_range=0.3))
    run = project.run(eval__metrics=["auroc", "average_precision"], eval__group_by=["label"], train__max_steps=1)
    chances = [line["values"]["probabilities"]["spam"] for line in run.predictions()]
    true = [row["label"] == "spam" for row in rows[:11]]
    assert run.scores()["auroc"] == pytest.approx(roc_auc_score(true, chances))

    report.report([run.path], [], [])
    findings = json.loads((run.path / "report.json").read_text())
    assert "average_precision is of 'spam'" in run.output and "of the class 'spam'" in str(findings["notes"])
    step = run.path / f"predictions/eval/step-{findings['best_step']:06d}.jsonl"
    chances = [json.loads(line)["values"]["probabilities"]["spam"] for line in step.read_text().splitlines()]
    table = [line for line in findings["thresholds"]["eval"] if line["class"] == "spam"]
    chosen = min(table, key=lambda line: abs(line["predicted"] - 5))
    lines, _ = label(project, run.path / "best", rows[:11], f"--eval.threshold={{spam: {chosen['threshold']}}}")
    said = [line["prediction"] == "spam" for line in lines]
    assert said == [chance >= chosen["threshold"] for chance in chances] and 0 < sum(said) < 11
    hits = sum(np.logical_and(said, true))
    assert (chosen["precision"], chosen["recall"]) == pytest.approx((hits / sum(said), hits / sum(true)))


@pytest.mark.slow
def test_a_metric_that_gives_a_dict(project):
    project.module(
        "own",
        """
        def fields(record):
            return {"length": len(record.prediction), "is_a": record.row["kind"] == "a" or None}
        """,
    )
    project.keys |= {"eval__metrics": ["own.fields"], "eval__generate__max_new_tokens": 4, "eval__group_by": ["kind"]}
    run = project.run(train__max_steps=1)
    assert run.scores()["fields_length"] == pytest.approx(np.mean(list(map(len, run.texts()))))
    assert run.scores()["fields_is_a"] == 1 and "fields_is_a" not in run.scores(kind="b")
    assert (run.path / "best").exists() and "Note: " not in run.output

    assert "fields_length" in report.report([run.path], ["chrf"], [])
    assert Results(run.path / "rescored").scores().items() >= run.scores().items()
    assert json.loads((run.path / "rescored/report.json").read_text())["best_by"] == "eval_eval_fields_length"
    assert "eval_eval_fields_length" in project.refusal("typo", checkpoint__best="eval_eval_fields_lenght")


@pytest.mark.parametrize(
    ("reference", "prediction", "is_right"),
    [
        ("1591", "To calculate 37 * 43, follow these", 0),
        ("1591", r"\boxed{37 \times 43}", 0),
        ("4", "2 + 2 is a simple operation that", 0),
        ("42", "84 / 2 is what", 0),
        ("1024", r"$2^{10}$", 0),
        ("1591", "37 * 43 = 1591", 1),
        ("-5", "It is -5", 1),
        ("0.5", "1/2", 1),
        ("300000", r"$3 \times 10^5$", 1),
        ("2^{10}", r"$2^{10}$", 1),
    ],
)
def test_a_calculation_that_was_not_done_is_no_answer(reference, prediction, is_right):
    assert text.same_maths(None, "first").count(Record(prediction=prediction, reference=reference))["sum"] == is_right
