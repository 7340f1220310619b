"""Teachers and references."""

import json

import plain
import pytest
import tiny
import torch

TWO_STEPS = {"train__max_steps": 2}


def score_of(project, folder, name="again", **keys):
    return project.evaluate(name, model__name=str(folder), **keys).scores()


@pytest.mark.slow
@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}}])
@pytest.mark.in_ci("keys1")
def test_dpo_with_gradient_checkpointing(project, keys):
    run = project.run(**keys, **TWO_STEPS, train__gradient_checkpointing=True)
    assert run.losses() == pytest.approx(project.run("without", **keys, **TWO_STEPS).losses(), abs=1e-5)


def with_two_more_tokens(folder):
    model, tokenizer = plain.load(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def test_a_teacher_may_have_more_tokens(project, model_folder):
    teacher, tokenizer = with_two_more_tokens(model_folder("qwen3"))
    for part in (teacher, tokenizer):
        part.save_pretrained(project.folder / "teacher")
    scores = project.evaluate(task="recipes.distill.Distill", task_options={"teacher": "teacher"}).scores()
    student, _ = plain.load(project.keys["model__name"])
    ours, theirs = (plain.all_logits_and_targets(m, tokenizer, project.eval_rows)[0] for m in (student, teacher))
    wanted = torch.nn.functional.kl_div(ours.log_softmax(-1), theirs[:, :-2].softmax(-1), reduction="batchmean")
    assert scores["kl"] == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.usefixtures("pairs")
@pytest.mark.slow
def test_a_dpo_model_is_evaluated_against_its_reference(project):
    base = project.keys["model__name"]
    run = project.run(**TWO_STEPS)
    project.keys["model__name"] = str(run.path / "final")
    logged = pytest.approx(run.scores()["margin"], abs=1e-5)
    assert project.evaluate("again").scores()["margin"] == logged != 0
    assert project.run("on", **TWO_STEPS).lines("eval")[0]["margin"] == pytest.approx(0, abs=1e-5)
    named = project.run("named", **TWO_STEPS, task_options__reference=base)
    assert named.lines("eval")[0]["margin"] == logged
    assert score_of(project, named.path / "final", "last")["margin"] == pytest.approx(
        named.scores()["margin"], abs=1e-5
    )
    assert "compared with itself" in project.evaluate("base", model__name=base).output


@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize("kind", ["llama", "falcon"])
def test_dpo_turns_attention_dropout_off(project, model_folder, monkeypatch, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_dropout": 0.5}
    monkeypatch.setitem(tiny.KINDS, "falcon", (tiny.KINDS["llama"][0], sizes))
    run = project.run(model__name=model_folder(kind, attention_dropout=0.5), train__max_steps=1)
    assert run.lines("train")[0]["margin"] == pytest.approx(0, abs=1e-5)
    saved = json.loads((run.path / "final/config.json").read_text())["attention_dropout"]
    assert (saved, "from its config" in run.output) == ((0.5, False) if kind == "llama" else (0, True))
