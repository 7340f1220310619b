"""Mistakes are found before the model loads, and each gets its message."""

import shutil
import sys
from functools import partial

import faults
import pytest

from plainloop.errors import UserError
from plainloop.imports import require
from plainloop.startup import checks

LONG = {"prompt": "cat " * 100, "completion": "a"}
MISTAKES = [
    ({"task": "causal"}, ["unknown task", "Did you mean 'causal_lm'"]),
    ({"task": "seq2seq"}, ["needs an encoder-decoder model"]),
    ({"model__name": "./no-such-folder"}, ["Cannot load the model './no-such-folder'", "gated", "network"]),
    ({"model__max_length": 5000}, ["model.max_length is 5000", "takes 256"]),
    ({"model__max_length": 200, "model__kwargs": {"max_position_embeddings": 99}}, ["is 200", "takes 99"]),
    ({"model__chat_template": "missing.jinja"}, ["model.chat_template: cannot read"]),
    ({"data__train": "missing.jsonl"}, ["missing.jsonl: no data file found"]),
    ({"data__train": None, "data__eval": {}}, ["There is no data"]),
    ({"data__columns": {"promt": "kind"}}, ["'promt' is not a role", "Did you mean 'prompt'"]),
    (
        {"data__columns": {"completion": "kinds"}},
        ["no column 'kinds'", "prompt, completion, kind", "completion: kind}"],
    ),
    ({"data__streaming": True}, ["needs train.max_steps"]),
    ({"eval__metrics": ["rogue"]}, ["unknown metric 'rogue'", "Did you mean 'rouge'"]),
    ({"eval__metrics": ["my_metrics.nothing"]}, ["cannot import 'my_metrics.nothing'"]),
    ({"eval__metrics": ["entity_f1"]}, ["'entity_f1' does not fit the task causal_lm"]),
    ({"eval__normalizer": "basics"}, ["Did you mean 'basic'"]),
    ({"eval__group_by": ["kinds"]}, ["no set has a column 'kinds'", "Did you mean 'kind'"]),
    ({"eval__metrics_for": {"kind=z": ["wer"]}, "eval__group_by": ["kind"]}, ["no row has kind=z", "a, b, c"]),
    ({"eval__metrics_for": {"evil": ["wer"]}}, ["no set is named 'evil'"]),
    ({"checkpoint__best": "eval_loss"}, ["no score is named 'eval_loss'", "eval_eval_loss, eval_eval_token_accuracy"]),
    ({"checkpoint__patience": 2, "data__eval": {}}, ["needs a score to watch"]),
    ({"output_dir": __file__ + "/run"}, ["output_dir: cannot write"]),
    ({"trackers": ["tensorbored"]}, ["Did you mean 'tensorboard'"]),
    ({"precision": "fp16"}, ["fp16 needs a GPU"]),
    ({"train__drop_last": True, "train__batch_size": 50}, ["leaves no step"]),
]


@pytest.fixture
def project(project):
    """The model has no weights here, so a check that came after loading it would fail the test."""
    folder = shutil.copytree(project.keys["model__name"], project.folder / "model")
    (folder / "model.safetensors").unlink()
    project.keys["model__name"] = str(folder)
    return project


@pytest.mark.parametrize(("keys", "parts"), MISTAKES, ids=[parts[0] for _, parts in MISTAKES])
def test_a_mistake_in_the_config(project, keys, parts):
    message = project.refusal(**keys)
    assert all(part in message for part in parts), message
    assert len(message.splitlines()) <= 3 and not (project.folder / "run").exists()


def test_bad_rows_of_all_sets_are_listed_together_once_on_three_processes(project):
    rows = project.train_rows
    rows[1]["completion"], rows[4]["completion"], rows[9] = (
        None,
        {"a": 1},
        {"messages": [{"role": "bot", "content": "a"}]},
    )
    project.write("train", rows)
    project.write("eval", [{"question": "a", "answer": "b"}])
    lines = project.refusal(processes=3).splitlines()
    assert "train.jsonl, line 2: 'completion' is null" in lines[0] and "line 5: 'completion' must be text" in lines[1]
    assert "line 10: messages[0] has the role 'bot'" in lines[2]
    assert "eval.jsonl, line 1" in lines[3] and "found are: question, answer" in lines[3] and "data.columns" in lines[3]


def test_a_model_that_needs_the_network(project):
    message = project.refusal(model__name="nobody/nothing", before=faults.go_offline)
    assert "Cannot load the model 'nobody/nothing'" in message and "needs the network" in message
    assert "did not load as a data set" in project.refusal(data__train="nobody/nothing", before=faults.go_offline)


def test_a_column_with_thousands_of_values_is_refused(project):
    project.write("eval", [{"text": "a cat", "id": number} for number in range(2000)])
    assert "'id' has over 500 values, the limit" in project.refusal(eval__group_by=["id"])


def test_a_text_metric_on_rows_with_no_prompt(project):
    project.write("eval", [{"text": "a cat"}])
    assert "no prompt to generate from" in project.refusal(eval__metrics=["bleu"])


def test_an_empty_file(project):
    project.write("eval", [])
    assert "eval.jsonl: it has no rows" in project.refusal()


def test_losing_over_a_tenth_needs_consent(project):
    project.write("train", [*project.train_rows[:8], LONG])
    message = project.refusal(model__max_length=64)
    assert "1 of 9 rows are too long" in message and "line 9" in message and "data.too_long" in message
    assert "line 9: 1" in project.refusal(model__max_length=64, data__too_long="error")


@pytest.mark.parametrize(("too_long", "lost"), [("drop", ["2", "0", "0"]), ("truncate", ["0", "2", "1"])])
def test_check_describes_the_data_and_writes_nothing(project, too_long, lost):
    project.write("train", [*project.train_rows, LONG, {"prompt": "a", "completion": LONG["prompt"]}])
    project.write("eval", project.eval_rows + project.train_rows[:3])
    output = project.run(extra=["--check"], model__max_length=64, data__too_long=too_long).output
    header, *rows = (line.split() for line in output[output.index("set  ") :].splitlines()[:3])
    train, evaluation = (dict(zip(header, row, strict=True)) for row in rows)
    assert (train["rows"], [train[kind] for kind in ("dropped", "truncated", "no_target")]) == ("24", lost)
    assert (evaluation["rows"], evaluation["in_train"]) == ("14", "3")
    assert f"[[{project.train_rows[0]['completion']}<|im_end|>]]" in output and "5 steps of 5" in output
    assert not (project.folder / "run").exists()


def test_processes_that_did_not_join_are_refused(project):
    before = partial(faults.stay_apart, 2)
    assert "did not join into one run" in project.refusal(before=before)


def test_a_missing_optional_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match="pip install peft"):
        require("peft", "model.lora")
    monkeypatch.setattr(checks, "get_available_trackers", list)
    with pytest.raises(UserError, match="pip install wandb"):
        checks.check_trackers(["wandb"])
