"""Choices, several references and several samples: each against an obvious computation or a library's own."""

import os
from functools import partial
from itertools import combinations, islice

import numpy as np
import plain
import pytest
import sacrebleu
import tiny
import torch
from harness import write_blocks
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from simulated import open_run, scoreboard_of, skip_the_slow_parts, write_run

from benchmarks.harness import load_harness
from metrics import Record, pass_at
from plainloop.batch import Example
from plainloop.config import Generate
from plainloop.data.prefixes import computed, cut_sharing
from plainloop.errors import UserError
from plainloop.reports.study import study_run
from plainloop.storage.files import read_json_lines
from report import report

TEXT = st.lists(st.sampled_from([*tiny.WORDS[:6], "The", "cat,"]), min_size=1, max_size=6).map(" ".join)


def use_data(folder):
    os.environ["PLAINLOOP_DATA"] = str(folder)


def scores_of(records, metrics, **options):
    scoreboard = scoreboard_of(metrics, **options)
    scoreboard.add(list(records))
    return scoreboard.result().scores


@pytest.mark.soak
@pytest.mark.parametrize("shots", [0, 5])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_choices_are_scored_as_the_harness_does(project, real_data, name, shots):
    """PLAINLOOP_QUESTIONS=500 takes them all."""
    rows = islice(read_json_lines(real_data / "arc/eval.jsonl"), int(os.environ.get("PLAINLOOP_QUESTIONS", 4)))
    source = {"path": project.write("arc", rows)} | ({"map": "benchmarks.harness.with_five_examples"} if shots else {})
    project.seconds = 3000
    theirs = load_harness(*plain.load(name), 4, project.folder / "arc.jsonl", shots)()
    run = project.evaluate(model__name=name, data__eval={"eval": source}, before=partial(use_data, real_data))
    for ours, line in zip(run.predictions(), theirs, strict=True):
        assert ours["values"]["log_likelihoods"] == pytest.approx(line["log_likelihoods"], abs=1e-3)
        assert [ours["counts"][key]["sum"] for key in ("accuracy", "accuracy_norm")] == [line["acc"], line["acc_norm"]]


@pytest.mark.parametrize(("kind", "processes"), [("llama", 1), ("llama", 3), ("mamba", 2)])
@pytest.mark.slow
@pytest.mark.in_ci("llama-3")
def test_questions_beside_ordinary_rows_in_a_training_run(project, model_folder, kind, processes):
    choices, questions = ["the cat", "the cat sat", "a dog"], []
    for number, row in enumerate(project.eval_rows):
        asked = {"prompt": row["prompt"]} if number % 2 else {"messages": [{"role": "user", "content": row["prompt"]}]}
        right = number % 3
        questions.append(
            asked | {"choices": choices, "label": [right, "abc"[right], choices[right], str(right)][number % 4]}
        )
    sets = {"quiz": project.write("quiz", questions + project.eval_rows[:2]), "eval": project.keys["data__eval"]}
    keys = {"eval__metrics": ["token_accuracy", "chrf"], "eval__generate__max_new_tokens": 2}
    run = project.run(
        processes=processes,
        model__name=model_folder(kind),
        data__eval=sets,
        checkpoint__best="eval_quiz_accuracy",
        **keys,
    )
    model, tokenizer = plain.load(run.path / "final")

    def log_likelihood(number, choice):
        prompt = project.eval_rows[number]["prompt"]
        if number % 2:
            ids, start = torch.tensor(tokenizer(f"{prompt} {choice}")["input_ids"]), len(tokenizer(prompt)["input_ids"])
            logits, targets = model(ids[None]).logits[0, start - 1 : -1], ids[start:]
        else:
            logits, targets = plain.logits_and_targets(model, tokenizer, {"prompt": prompt, "completion": choice})
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()

    wanted, lines = np.array([[log_likelihood(n, c) for c in choices] for n in range(11)]), run.predictions("quiz")
    assert np.allclose([line["values"]["log_likelihoods"] for line in lines[:11]], wanted, atol=1e-4)
    assert [line["loss"] for line in lines[:11]] == pytest.approx([-wanted[n, n % 3] for n in range(11)], abs=1e-4)
    assert [sorted({"accuracy", "chrf"} & set(line["counts"])) for line in lines] == [["accuracy"]] * 11 + [
        ["chrf"]
    ] * 2
    scores = [line for line in run.lines("eval") if line["set"] == "quiz"][-1]
    for key, merits in (("accuracy", wanted), ("accuracy_norm", wanted / list(map(len, choices)))):
        assert scores[key] == pytest.approx(np.mean(merits.argmax(1) == np.arange(11) % 3))
    assert "accuracy_norm" in report([run.path], ["wer"], [])


@pytest.mark.parametrize(("label", "message"), [("1", "could mean several"), ("E", "none of the 3"), (7, "none of")])
def test_a_label_that_names_no_one_choice(project, label, message):
    with pytest.raises(UserError, match=message):
        project.load(data__eval=project.write("quiz", [{"prompt": "a", "choices": ["1", "2", "3"], "label": label}]))


def test_the_examples_in_the_docs(project):
    write_blocks("docs/evaluation.md", project.folder)
    quiz = project.write("quiz", [{"prompt": "Question: Wet?\nAnswer:", "choices": ["rain", "sand"], "label": "A"}])
    keys = {"eval__generate__samples": 4, "eval__generate__temperature": 1, "eval__generate__max_new_tokens": 3}
    sets = {
        "quiz": {"path": quiz, "map": "exam.with_examples"},
        "eval": project.write("one", [{"prompt": "a", "completion": ""}]),
    }
    run = project.evaluate(data__eval=sets, eval__metrics=["exam.contains_at_4"], **keys)
    assert run.scores()["contains_at_4"] == 1 and "Answer: ice" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "budget"), [(1, None), (3, 150)])
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.in_ci("None-3-150")
def test_a_long_shared_start_changes_no_result(project, model_folder, processes, budget, window):
    starts = [" ".join(tiny.WORDS * 5), " ".join(tiny.WORDS[::-1] * 5)]
    for name, rows in (("train", project.train_rows), ("eval", project.eval_rows)):
        for number, row in enumerate(rows):
            row["prompt"] = f"{starts[number == 3]} {row['prompt']}"
        project.write(name, rows)
    project.keys |= plain.CONSTANT | {"model__name": model_folder("mixtral", sliding_window=window)}
    keys = {"train__max_batch_tokens": budget, "eval__max_batch_tokens": budget and 250, "eval__generate__always": True}
    run = project.run(
        processes=processes, eval__generate__max_new_tokens=5, train__gradient_checkpointing=bool(window), **keys
    )
    model, tokenizer = plain.load(project.keys["model__name"])
    plain.assert_same_training(run, plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 5))
    model, tokenizer = plain.load(run.path / "final")
    assert run.scores()["loss"] == pytest.approx(plain.loss(model, tokenizer, project.eval_rows).item(), abs=1e-4)
    assert run.texts() == [plain.generate(model, tokenizer, row, 5) for row in project.eval_rows]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=9), st.integers(1, 30))
def test_a_budget_counts_each_distinct_token_once(rows, budget):
    examples = [Example({"input_ids": row}, len(row), 1, index=number) for number, row in enumerate(rows)]
    batches = cut_sharing(examples, budget)
    assert sorted(example.index for batch in batches for example in batch) == list(range(len(rows)))
    for batch in batches:
        starts = {tuple(rows[example.index][: n + 1]) for example in batch for n in range(example.length)}
        assert computed(batch) == len(starts) and (len(starts) <= budget or len(batch) == 1)


@given(st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=1, max_size=3)), min_size=1, max_size=4))
def test_several_references_give_the_libraries_own_scores(rows):
    records = [Record(prediction=text, reference=own[0], references=own) for text, own in rows]
    scores = scores_of(records, ["bleu", "chrf", "rougeL", "token_f1", "exact_match"], normalizer="squad")
    texts, streams = [text for text, _ in rows], [[[*own, None, None][n] for _, own in rows] for n in range(3)]
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, streams).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score)
    rouge = [RougeScorer(["rougeL"]).score_multi(own, text)["rougeL"].fmeasure for text, own in rows]
    assert scores["rougeL"] == pytest.approx(np.mean(rouge))

    def words(text):
        return [word for word in text.lower().replace(",", "").split() if word not in ("a", "the")]

    def f1(wanted, given):
        wanted, given = words(wanted), words(given)
        if not (common := sum(min(wanted.count(word), given.count(word)) for word in set(given))):
            return wanted == given
        return 2 / (len(given) / common + len(wanted) / common)

    for key, score in (("token_f1", f1), ("exact_match", lambda wanted, given: words(wanted) == words(given))):
        assert scores[key] == pytest.approx(np.mean([max(score(one, text) for one in own) for text, own in rows]))


def test_references_alone_give_a_loss_and_a_best_match(project):
    texts = project.evaluate("texts", eval__generate__always=True, eval__generate__max_new_tokens=3)
    rows = [
        {"prompt": r["prompt"], "references": [r["completion"], t]}
        for r, t in zip(project.eval_rows, texts.texts(), strict=True)
    ]
    run = project.evaluate(
        data__eval=project.write("both", rows), eval__metrics=["exact_match"], eval__generate__max_new_tokens=3
    )
    assert run.scores()["exact_match"] == 1 and run.scores()["loss"] == pytest.approx(texts.scores()["loss"])


def test_questions_that_could_be_misread_are_refused_or_noted(project):
    numbers = project.write("numbers", [{"prompt": "one and one", "choices": [1, 2, 3], "label": 2}])
    assert "could be an index or a choice" in project.refusal(data__eval=numbers)
    row = {"prompt": "the", "choices": ["cat", "cat"], "label": 1}
    _, _, sets = project.load(data__eval=project.write("odd", [row, row | {"completion": "cat"}]))
    assert [note[:14] for note in sets["eval"].summary.notes][:2] == ["two choices ar", "the row has an"]


def test_references_are_the_answer_only_of_a_row_that_lacks_one(project):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    rows = [{"text": "a paper", "references": ["no"]}, {"prompt": "hi", "messages": chat, "references": ["no"]}]
    task, _, sets = project.load(data__eval=project.write("cited", rows))
    assert not any("no" in task.show(example) for example in sets["eval"]) and sets["eval"].summary.rows == 2


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_a_count_over_all_subsets(right, data):
    k, samples = data.draw(st.integers(1, len(right))), ["yes" if flag else "no" for flag in right]
    record, wanted = (
        Record(prediction=samples[0], reference="yes", samples=samples),
        np.mean([any(s) for s in combinations(right, k)]),
    )
    options = {"generate": Generate(samples=len(right), temperature=1)}
    assert scores_of([record], [f"pass_at_{k}"], **options)[f"pass_at_{k}"] == pytest.approx(wanted)
    assert pass_at(k, lambda one: one.prediction == "yes").count(record)["sum"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("samples", "right"), [(["a=1", "b=2", "c=2"], 1), (["=1", "=2"], 0.5), (["?", "?", "=2"], 1), (["?"], 0)]
)
def test_the_vote_is_on_extracted_answers(samples, right):
    record = Record(prediction=samples[0], reference="2", samples=samples)
    assert scores_of([record], ["majority_vote"], answer_pattern=r"=(\d)")["majority_vote"] == right


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba"])
@pytest.mark.slow
@pytest.mark.in_ci("gemma2")
def test_a_sample_is_fixed_by_the_seed_the_row_and_its_number(project, model_folder, kind):
    project.keys |= {
        "model__name": model_folder(kind),
        "eval__generate__temperature": 1,
        "eval__generate__max_new_tokens": 6,
    }
    project.keys |= {"eval__metrics": ["pass_at_1"], "eval__generate__stop": ["a"]}
    three = [line["samples"] for line in project.evaluate(eval__generate__samples=3).predictions()]
    split = project.evaluate("split", 3, eval__generate__samples=2, eval__max_batch_tokens=1)
    assert [line["samples"] for line in split.predictions()] == [samples[:2] for samples in three]
    assert project.evaluate("one").texts() == [samples[0] for samples in three] != [samples[1] for samples in three]


def test_samples_that_cannot_be_had_are_refused(project):
    assert "without a temperature" in project.refusal(eval__generate__samples=2)
    assert "pass_at_4 needs 4 samples" in project.refusal(eval__metrics=["pass_at_4"])
    assert "needs rows with `choices`" in project.refusal(eval__metrics=["accuracy"])


@pytest.mark.parametrize("metric", ["accuracy", "pass_at_1"])
@pytest.mark.soak
def test_equal_models_rarely_get_a_verdict(tmp_path, monkeypatch, metric):
    """The bounds are three standard errors of 300 comparisons around 5%."""
    skip_the_slow_parts(monkeypatch)
    generator, verdicts = np.random.default_rng(0), 0

    def answer(skill):
        if metric == "pass_at_1":
            return {
                "prediction": "a",
                "reference": "a",
                "samples": generator.choice([*"ab"], 4, p=[skill, 1 - skill]).tolist(),
            }
        values = {"choices": [*"abcd"], "right": 0, "log_likelihoods": generator.normal([3 * skill, 1, 1, 1]).tolist()}
        return {"prediction": "a", "reference": "a", "values": values}

    for trial in range(300):
        skills = generator.uniform(size=60)
        evaluations = {step: list(map(answer, skills)) for step in (0, 1)}
        run = open_run(write_run(tmp_path / str(trial), [{"kind": "a"}] * 60, evaluations, [metric]))
        verdicts += study_run(run).overall[0].verdict in ("better", "worse")
    print(f"{metric}: {verdicts} of 300")
    assert 4 <= verdicts <= 26
