"""A saved folder remembers what its model was given."""

import json
import shutil
from pathlib import Path

import faults
import pytest
import tiny
from task_rows import rows_for, use_for_both

from plainloop.config import Config

TWO_STEPS = {"train__max_steps": 2}


def score_of(project, folder, name="again", **keys):
    return project.evaluate(name, model__name=str(folder), **keys).scores()


STYLED = {"model__chat_template": "{{ style }}" + tiny.CHATML, "model__chat_template_kwargs": {"style": "the dog"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [STYLED, STYLED | {"model__lora": {"r": 2}}, {"model__max_length": 30, "data__too_long": "truncate"}]
)
def test_a_saved_folder_remembers_what_the_model_was_given(project, keys):
    run = project.run(**keys, train__max_steps=1)
    again = project.evaluate("again", model__name=str(run.path / "final"))
    assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5) and "As in the run" in again.output
    task, *_ = project.load(model__name=str(run.path / "final"), model__chat_template_kwargs={"style": "a"})
    assert task.max_length == 256 and task.config.model.chat_template_kwargs == {"style": "a"}


@pytest.mark.slow
def test_a_saved_whisper_remembers_its_language(project, model_folder):
    folder = Path(shutil.copytree(model_folder("whisper"), project.folder / "whisper"))
    settings = json.loads((folder / "generation_config.json").read_text())
    settings |= {"is_multilingual": True, "lang_to_id": {"<|en|>": 10, "<|fr|>": 11}, "task_to_id": {"transcribe": 12}}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"_from_model_config": False}))
    use_for_both(project, rows_for("speech", project), task="speech", model__name=str(folder), eval__metrics=[])
    run = project.run(model__language="fr", train__max_steps=1)
    logged = pytest.approx(run.scores()["loss"], abs=1e-5)
    assert score_of(project, run.path / "final")["loss"] == logged
    english = project.evaluate("english", model__name=str(run.path / "final"), model__language="en")
    assert english.scores()["loss"] != logged and "saved for the language fr" in english.output


def test_every_key_of_the_model_is_known_to_be_saved():
    """A new key must be added here, once a saved folder is known to keep it."""
    kept_by = {
        "plainloop_config.json": "max_length chat_template_kwargs language",
        "the tokenizer": "chat_template add_tokens source_language target_language",
        "the model's files": "name kwargs labels lora quantize",
        "the processor": "processor_kwargs",
    }
    assert set(" ".join(kept_by.values()).split()) == set(vars(Config().model))


@pytest.mark.usefixtures("pairs")
@pytest.mark.slow
def test_an_adapter_finds_its_base_and_its_reference_after_the_project_has_moved(project):
    shutil.copytree(project.keys["model__name"], project.folder / "old/models/base")
    project.keys |= {"model__name": "models/base", "model__lora": {"r": 2}, "checkpoint__every": 1} | TWO_STEPS
    run = project.run("old/runs/a", before=faults.in_folder(project.folder / "old"))
    logged = run.scores()["margin"]
    project.keys["model__name"] = "runs/a/final"
    project.run("old/runs/b", before=faults.in_folder(project.folder / "old"))
    (project.folder / "old").rename(project.folder / "new")
    assert score_of(project, project.folder / "new/runs/a/final")["margin"] == pytest.approx(logged, abs=1e-5)
    extended = project.run("new/runs/b", before=faults.in_folder(project.folder / "new"), train__max_steps=3)
    assert "Resuming from" in extended.output
    (project.folder / "new/models/base/model.safetensors").write_bytes(b"another model")
    assert "which is gone" in project.refusal("gone", model__name="new/runs/a/final")


def test_an_evaluation_without_the_options_of_the_run_says_so(project):
    reward = {"reward": "my_metrics.output_letters", "samples": 2, "max_new_tokens": 2}
    keys = {"task": "recipes.grpo.GRPO", "task_options": reward}
    project.run(train__max_steps=1, **keys)
    assert "trained as recipes.grpo.GRPO" in project.evaluate("bare", model__name="run/final").output
    assert "trained as" not in project.evaluate("same", model__name="run/final", **keys).output
