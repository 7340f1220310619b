"""Adapters with added tokens, whole modules and frozen layers."""

import json
import runpy
import sys

import peft
import plain
import pytest
import torch

FREEZE = {"task": "recipes.freeze.Freeze", "task_options": {"frozen": ["*.layers.0.*"]}}
TWO_STEPS = {"train__max_steps": 2}


def score_of(project, folder, name="again", **keys):
    return project.evaluate(name, model__name=str(folder), **keys).scores()


@pytest.mark.slow
def test_frozen_layers_under_lora_are_saved_when_sharded_and_when_trained_on(project):
    first = project.run("first", model__lora={"r": 2}, **TWO_STEPS)
    run = project.run("run", 2, model__name=str(first.path / "final"), train__shard=True, **FREEZE, **TWO_STEPS)
    for folder in ("final", "checkpoints/step-000002"):
        found = score_of(project, run.path / folder, folder[:5])
        assert found["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.in_ci("qwen3")
def test_tokens_are_added_to_an_adapter_on_the_embeddings(project, model_folder, kind):
    lora = {"r": 2, "target_modules": ["embed_tokens", "lm_head", "q_proj"]}
    first = project.run("first", model__name=model_folder(kind), model__lora=lora, **TWO_STEPS)
    run = project.run(model__name=str(first.path / "final"), model__add_tokens=["the cat", " dog "], **TWO_STEPS)
    for folder in ("final", "checkpoints/step-000002"):
        found = score_of(project, run.path / folder, folder[:5])
        assert found["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


def with_two_more_tokens(folder):
    model, tokenizer = plain.load(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.in_ci("llama")
def test_a_plain_adapter_with_added_tokens_and_whole_modules(project, model_folder, kind):
    model, tokenizer = with_two_more_tokens(model_folder(kind))
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"])
    model = peft.get_peft_model(model, settings)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    for part in (model, tokenizer):
        part.save_pretrained(project.folder / "adapter")
    run = project.run(model__name=str(project.folder / "adapter"), model__add_tokens=["<more>"], **TWO_STEPS)
    assert score_of(project, run.path / "final")["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)
    wanted = plain.loss(model, tokenizer, project.eval_rows).item()
    assert score_of(project, project.folder / "adapter", "first")["loss"] == pytest.approx(wanted, abs=1e-5)


def test_an_adapter_that_lacks_a_weight_is_still_refused(project):
    from safetensors.torch import save_file

    run = project.run(model__lora={"r": 2}, train__max_steps=1)
    save_file(dict(list(run.weights().items())[1:]), project.folder / "less")
    (project.folder / "less").replace(run.path / "final/adapter_model.safetensors")
    assert "does not load onto its base" in project.refusal("again", model__name=str(run.path / "final"))


def test_a_target_module_that_matches_nothing_gets_a_note(project, capsys):
    task, *_ = project.load(model__lora={"target_modules": ["q_proj", "v_porj"]})
    task.load_model()
    said = capsys.readouterr().out
    assert "'v_porj' matches no layer" in said and "Did you mean 'v_proj'" in said and "'q_proj' matches" not in said


def test_the_reported_adapter_and_teacher_load(project, reported, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", project.keys["model__name"], str(project.folder / "made")])
    runpy.run_path(str(reported / "make_models.py"))
    adapter, whole = (project.evaluate(name, model__name=f"made/{name}").scores() for name in ("adapter", "teacher"))
    assert adapter["loss"] == pytest.approx(whole["loss"], abs=1e-5)
    distilled = project.evaluate(task="recipes.distill.Distill", task_options={"teacher": "made/teacher"})
    assert distilled.scores()["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head", "norm"]}])
@pytest.mark.in_ci("kwargs0")
def test_pefts_other_settings_are_passed_on_and_saved(project, kwargs):
    project.keys |= {"model__lora": {"r": 2, "merge": True, "kwargs": kwargs}, "train__max_steps": 2}
    run, sharded = project.run(), project.run("sharded", 2, train__shard=True)
    assert sharded.losses() == pytest.approx(run.losses(), abs=1e-4)
    assert kwargs.items() <= json.loads((run.path / "final/adapter_config.json").read_text()).items()
    for name in ("final", "merged", "checkpoints/step-000002"):
        again = project.evaluate(name[:5], model__name=str(run.path / name), model__lora=None)
        assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-4)
    assert "Did you mean 'use_dora'" in project.refusal("odd", model__lora={"kwargs": {"use_dorra": True}})
