"""The answer patterns and normalizers, on answers as people write them."""

from decimal import Decimal

from harness import lines_of, write_blocks
from hypothesis import given
from hypothesis import strategies as st

from metrics import Record
from metrics.lookup import find_metrics
from metrics.normalizers import number
from plainloop.arguments import load_config
from plainloop.config import Eval, RunConfig

ECHO = """
from plainloop.runners.decoding import Generated
from plainloop.tasks.causal_lm import CausalLM

class Echo(CausalLM):
    def generate(self, model, batch, scores):
        return [Generated(example.row["said"], False) for example in batch.examples]
"""


@given(*[st.decimals(-(10**7), 10**7, places=3)] * 2, st.sampled_from(["{:,}", "{:f}0", "${:,}", "{:f}.", " {:012f} "]))
def test_numbers_are_equal_if_their_values_are(one, other, form):
    assert number(form.format(one)) == number(f"{one.normalize():f}")
    assert (number(f"{one:f}") == number(f"{other:f}")) == (one == other)
    assert Decimal(number(f"{one:,}")) == one and number("1,5") != number("15")


def judged(project, file, name="run", **keys):
    """The model's text is the row's `said`."""
    project.module("echo", ECHO)
    return project.evaluate(name, task="echo.Echo", data__eval=str(file), eval__metrics=["exact_match"], **keys)


def hits(run, name="eval"):
    return [line["counts"]["exact_match"]["sum"] for line in run.predictions(name)]


def test_right_answers_count_as_right(project, reported):
    pattern = r"#### (-?[\d,.]+)"
    run = judged(project, reported / "hash-pattern.jsonl", eval__answer_pattern=pattern)
    assert hits(run) == [1] and load_config(run.path / "config.yaml").eval.answer_pattern == pattern
    columns = {"completion": "answer", "references": "answer_aliases"}
    assert hits(judged(project, reported / "aliases.jsonl", "aliases", data__columns=columns)) == [1]
    keys = {"eval__answer_pattern": pattern, "eval__normalizer": "number"}
    assert hits(judged(project, reported / "number-forms.jsonl", "numbers", **keys)) == [1, 1, 1, 1, 0, 0]
    keys = {"eval__answer_pattern": r"\\boxed\{(.*?)\}"}
    first = judged(project, reported / "last-answer.jsonl", "first", **keys)
    last = judged(project, reported / "last-answer.jsonl", "last", **keys, eval__answer_match="last")
    assert hits(first) + hits(last) == [0, 1] and "eval.answer_match" in first.output and "Note" not in last.output


def test_number_accepts_each_chosen_solution_and_no_rejected_one(real_data):
    answers = {row["question"]: row["answer"] for row in lines_of(real_data / "gsm8k/eval.jsonl")}
    pairs = [row for split in ("train", "eval") for row in lines_of(real_data / f"pairs/{split}.jsonl")]
    pairs = [row for row in pairs if row["prompt"] in answers]
    config = RunConfig(eval=Eval(normalizer="number", answer_pattern=r"(?:####|A:) (.+)", answer_match="last"))
    count = find_metrics(["exact_match"], config)["exact_match"].count
    for role, wanted in (("chosen", 219), ("rejected", 0)):
        assert (
            sum(count(Record(prediction=row[role], reference=answers[row["prompt"]]))["sum"] for row in pairs) == wanted
        )


def test_the_gsm8k_and_maths_examples_in_the_docs_give_known_scores(project):
    write_blocks("docs/evaluation.md", project.folder)
    said = {"1,250": "#### 1250", "27": "#### 3, no: #### 27.0", "-5": "#### 5", "2.5": "#### 25", "8": "It is 8"}
    rows = [{"question": "a", "answer": f"So.\n#### {answer}", "said": text} for answer, text in said.items()]
    run = judged(project, project.write("sums", rows), config="gsm8k.yaml")
    assert hits(run) == [1, 1, 0, 0, 0] and run.scores()["exact_match"] == 0.4
    said = [r"So \boxed{0.5}", r"So \boxed{\frac{2}{4}}", r"So \boxed{\frac{1}{3}}"]
    rows = project.write("latex", [{"prompt": "a", "completion": r"$\frac{1}{2}$", "said": text} for text in said])
    run = project.evaluate("latex", task="echo.Echo", data__eval=rows, eval__metrics=["same_maths"])
    assert [line["counts"]["same_maths"]["sum"] for line in run.predictions()] == [1, 1, 0]
