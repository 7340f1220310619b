"""Rewards, passages, spans, masks and picture folders as people have them: each row of the table beside the inputs."""

import json
import math
import shutil

import pytest
from harness import Job, Project, lines_of, run_script
from labelling import label

from plainloop.data.sets import load_sets
from plainloop.errors import UserError
from plainloop.tasks import load_task


@pytest.fixture(scope="session")
def inputs(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes") / "inputs"
    shutil.copytree(real_data.parent / "inputs/recipes", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    job = Job(folder, 1, run_script, ["make_inputs.py"]).wait()
    assert job.code == 0, job.output
    return folder


@pytest.fixture
def project(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, "")
    project.keys = {"threads": 1, "report": False}
    return project


def loaded(project, config, file, role="data__train", **keys):
    """The task, its set, and the set's examples as the model sees them."""
    task = load_task(project.config(config=f"{config}.yaml", **{role: file} | keys))
    train, sets = load_sets(task)
    data = train or sets["eval"]
    return task, data, [task.show(example) for example in data]


def notes(data):
    return " ".join(data.summary.notes)


def rewards(project, file, **keys):
    run = project.run(config="grpo.yaml", data__train=file, **keys)
    samples = lines_of(run.path / "rollouts/step-000001.jsonl")
    return run, {sample.get("raw", sample["text"]): sample["reward"] for sample in samples}


def test_bare_latex(project):
    _, found = rewards(project, "bare_latex.jsonl", task_options__reward="same_maths")
    assert found == {r"\boxed{4\sqrt{3}}": 1, r"\boxed{4}": 0}


def test_a_reward_for_the_form(project):
    project.module("form", (project.folder / "checkers.py").read_text().replace(".prediction", ".raw"))
    both = {"form.has_the_form": 1, "checkers.is_brief": 0}
    keys = {"data__eval": "thought_form.jsonl", "eval__generate__samples": 2, "eval__generate__temperature": 0.05}
    run, found = rewards(project, "thought_form.jsonl", task_options__reward=both, **keys)
    assert found == {"<think>6+6</think><answer>12</answer>": 1} and run.scores()["has_the_form"] == 1
    assert run.output.count("record.thought") == 1


def test_tags_that_are_special_tokens(project):
    keys = {"data__eval": "special_tags.jsonl", "eval__generate": {"samples": 2, "temperature": 0.05}}
    keys |= {"eval__answer_pattern": "<result>(.*)</result>", "eval__metrics": ["majority_vote", "pass_at_2"]}
    run, found = rewards(project, "special_tags.jsonl", **keys)
    assert found == {"<result>8</result>": 1}
    assert [run.scores()[key] for key in ("exact_match", "majority_vote", "pass_at_2")] == [1, 1, 1]


def test_inner_braces(project):
    _, found = rewards(project, "inner_braces.jsonl", eval__answer_pattern=r"boxed\{(.*?)\}")
    assert found == {r"\boxed{\frac{2}{5}}": 0}


def test_a_started_answer(project):
    [row] = lines_of("started_answer.jsonl")
    task, data, _ = loaded(project, "grpo", "started_answer.jsonl")
    assert task.tokenizer.decode(next(iter(data)).prompt).endswith("<|im_start|>assistant\n<think>6")

    project.module("seen", "def thought(record):\n    return record.thought == '6+6'\n")
    run, found = rewards(
        project, project.write("open", [{"prompt": row["prompt"]}]), task_options__reward="seen.thought"
    )
    assert found == {"+6</think><answer>12</answer>": 1}
    assert lines_of(run.path / "rollouts/step-000001.jsonl")[0]["text"] == "<answer>12</answer>"


def test_a_long_solution(project):
    keys = {"eval__answer_pattern": r"(\d+)$", "data__eval": "long_solution.jsonl"}
    run, found = rewards(project, "long_solution.jsonl", **keys)
    assert found == {"8": 1} and run.scores()["exact_match"] == 1 and "loss" not in run.scores()


def test_a_reward_in_another_librarys_shape(project):
    with pytest.raises(UserError, match="takes one record"):
        loaded(project, "grpo", "thought_form.jsonl", task_options__reward="checkers.lengths")


@pytest.mark.parametrize("keys", [{}, {"task": "recipes.dpo.Preference", "model__name": "parrot"}], ids=["rm", "dpo"])
def test_a_pair_whose_sides_become_equal(project, keys):
    rows = [*lines_of("late_difference.jsonl"), {"prompt": "a", "chosen": "b", "rejected": "c"}]
    keys = keys | {"model__max_length": 48 if keys else 32, "data__too_long": "truncate"}
    _, data, shown = loaded(project, "reward_model", project.write("rows", rows), "data__eval", **keys)
    assert data.summary.lost["no_target"] == 1 and len(shown) == 1


def test_other_positives_are_no_wrong_passages(project):
    keys = {"data__train": "two_positives.jsonl", "data__eval": "two_positives.jsonl"}
    run = project.run(config="embedding.yaml", train__max_steps=1, train__batch_size=4, **keys)
    first = run.lines("eval")[0]
    assert (first["mrr_at_10"], first["ndcg_at_10"]) == (1, 1) and max(first["loss"], *run.losses()) < 0.001


def test_a_pair_labelled_0_is_no_match(project):
    columns = {"query": "sentence1", "positive": "sentence2"}
    _, data, shown = loaded(project, "embedding", "labelled_pairs.jsonl", data__columns=columns)
    assert len(shown) == 1 and "[[[CLS] rain is falling" in shown[0] and "'label' is 0" in notes(data)


def test_numbered_negatives(project):
    _, _, [shown] = loaded(project, "embedding", "negative_columns.jsonl")
    assert shown.splitlines()[2:] == ["[CLS] a puppy [SEP]", "[CLS] a calf [SEP]"]


def test_a_query_lands_on_one_side(project):
    _, train, sets = project.load(config="embedding.yaml", data__train="triplets.jsonl", data__eval_fraction=0.2)
    trained, held = ([example.row["query"] for example in data] for data in (train, sets["heldout"]))
    assert len(held) == 5 and len(trained) == 25 and not set(held) & set(trained)


def test_lists_of_positives(project):
    _, data, shown = loaded(project, "embedding", "positive_lists.jsonl")
    assert [text.count("[[[CLS]") for text in shown] == [1, 2] and data.summary.targets == 3
    (project.folder / "lists.csv").write_text("query,positive\nflat tyre,\"['Patch the tube.', 'Fit a new tube.']\"\n")
    assert shown[1].startswith(loaded(project, "embedding", "lists.csv")[2][0])


def test_a_step_with_no_negative_is_refused(project):
    with pytest.raises(UserError, match="nothing to learn from"):
        loaded(project, "embedding", "two_positives.jsonl", train__batch_size=1)


def test_a_head_of_one_logit_reads_the_query(project):
    lines, output = label(project, "reranker", "rerank.jsonl")
    assert "recipes.reranker" in output and abs(lines[0]["prediction"] - lines[1]["prediction"]) > 1e-3


def test_a_partly_right_chinese_answer(project):
    run = project.run(config="spans.yaml", data__eval="chinese.jsonl", task_options__max_answer_tokens=1)
    assert run.scores()["token_f1"] == pytest.approx(0.4)


def test_a_long_answer(project):
    assert "max_answer_tokens" in notes(loaded(project, "spans", "long_answer.jsonl", "data__eval")[1])
    _, _, shown = loaded(project, "spans", "long_answer.jsonl", model__max_length=56)
    assert sum("[[either side may" in text and "notice is sent]]" in text for text in shown) == 1
    rows = project.write("rows", [*lines_of("long_answer.jsonl"), *lines_of("start_as_text.jsonl")])
    _, data, _ = loaded(project, "spans", rows, model__max_length=40)
    assert data.summary.lost["no_target"] == 1 and "no window holds" in notes(data)


@pytest.mark.parametrize("file", ["squad_layout.json", "start_as_text.jsonl", "exported.csv", "unplaced_alias.jsonl"])
def test_the_layouts_of_answers(project, file):
    _, _, [shown] = loaded(project, "spans", file)
    assert "[[the north pier]]" in shown


@pytest.mark.parametrize("start", [30.0, "30.0", -1, None])
def test_other_starts(project, start):
    [row] = lines_of("start_as_text.jsonl")
    row["answers"]["answer_start"] = [start]
    assert "[[the north pier]]" in loaded(project, "spans", project.write("rows", [row]))[2][0]


def test_an_answer_with_no_place_is_still_accepted(project):
    [row] = lines_of("unplaced_alias.jsonl")
    rows = project.write("rows", [row, row | {"answers": row["answers"][1:]}])
    both, unplaced = loaded(project, "spans", rows, "data__eval")[1]
    assert both.references == ["the north pier", "the northern pier"] and both.targets == 1
    assert unplaced.references == ["the northern pier"] and unplaced.targets == 0


def test_a_mask_past_the_limit(project):
    [row] = lines_of("late_mask.jsonl")
    rows = [row, {"text": "The capital of France is [MASK]. " + row["text"]}]
    lines, _ = label(project, "distilbert/distilbert-base-uncased", rows, "--model.max_length=16")
    assert lines[0]["prediction"] == ["rain"] and lines[1]["prediction"][1:] == ["rain"]


def test_a_linked_folder_is_a_class_and_a_link_back_is_not_followed(project):
    (project.folder / "birds/crow/again").symlink_to("..")
    task, data, _ = loaded(project, "pictures", "birds")
    assert task.labels == ["crow", "tern", "wren"] and len(data) == 3


def test_folders_of_splits_are_refused(project):
    for _ in range(2):
        with pytest.raises(UserError, match=r"splits.*fruit/Training"):
            loaded(project, "pictures", "fruit")
        shutil.copytree("birds/crow", "fruit/unsorted", dirs_exist_ok=True)
    shutil.copytree("birds/crow", "birds/train")
    assert "train" in loaded(project, "pictures", "birds")[0].labels


@pytest.mark.parametrize("config", ["embedding", "spans"])
@pytest.mark.in_ci("embedding")
def test_published_layouts_train_with_no_script(project, config):
    rows = [
        {"query": row["query"], "pos": row["positive"], "neg": row["negatives"], "prompt": "Find it."}
        for row in lines_of("positive_lists.jsonl")
    ]
    file = project.write("flag", rows) if config == "embedding" else "squad_layout.json"
    run = project.run(config=f"{config}.yaml", data__train=file, data__eval=file, train__epochs=2, train__lr=1e-4)
    first, last = (line["loss"] for line in run.lines("eval"))
    assert math.isfinite(first) and last < first
    assert json.loads((run.path / "run.json").read_text())["rows_in_train"] == {"eval": run.scores()["examples"]}
