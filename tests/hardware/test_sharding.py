"""train.shard, on real processes, against the same run on one that is not sharded."""

import os
from functools import partial

import faults
import plain
import pytest
import seeing
import torch
from harness import Results
from safetensors.torch import load_file

from plainloop.hardware import parallel
from plainloop.startup import capacity

SHARD = {"train__shard": True}
TEXTS = {"eval__metrics": ["token_accuracy", "rouge"], "eval__generate__max_new_tokens": 5}


def assert_same_run(run, one, models=("final", "best")):
    assert len(run.lines()) == len(one.lines()) and run.texts() == one.texts()
    for ours, theirs in zip(run.lines(), one.lines(), strict=True):
        for key in ("split", "set", "group"):
            assert ours.pop(key, None) == theirs.pop(key, None)
        assert ours.pop("grad_norm", 0) == pytest.approx(theirs.pop("grad_norm", 0), rel=1e-4)
        assert ours == pytest.approx(theirs, abs=1e-4)
    for name in models:
        # A bias on keys changes no output. Its gradient is rounding alone, which AdamW scales up to a whole step.
        ours, theirs = ({k: v for k, v in r.weights(name).items() if not k.endswith("key.bias")} for r in (run, one))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        assert sorted(os.listdir(run.path / name)) == sorted(os.listdir(one.path / name))
        for file in (one.path / name).glob("*config.json"):
            assert file.name == "adapter_config.json" or (run.path / name / file.name).read_text() == file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "processes", "keys"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"train__max_batch_tokens": 60, "train__weight_decay": 0.1}),
        ("qwen3", 3, {"train__max_batch_tokens": 1, "train__gradient_checkpointing": True}),
        ("gemma2", 3, {"train__batch_size": 2, "train__max_steps": 4, "eval__generate__num_beams": 2}),
        ("mixtral", 2, {"model__kwargs": {"output_router_logits": True}, "model__add_tokens": ["the cat"]}),
        ("qwen3", 2, {"model__lora": {"r": 2, "merge": True}, "train__gradient_checkpointing": True}),
    ],
    ids=["one", "two", "tied", "few rows", "experts", "lora"],
)
@pytest.mark.in_ci("lora")
def test_a_sharded_run_is_the_run_of_one_process(project, model_folder, kind, processes, keys):
    project.keys |= TEXTS | keys | {"model__name": model_folder(kind, dtype="bfloat16"), "train__lr": 1e-3}
    one, run = project.run("one"), project.run(processes=processes, **SHARD)
    assert_same_run(run, one, ["final", "best", *["merged"] * ("model__lora" in keys)])
    assert "UserWarning" not in run.output and run.output.count("Note: ") == one.output.count("Note: ")
    again = project.evaluate("again", model__name=str(run.path / f"checkpoints/step-{run.checkpoints()[-1]:06d}"))
    assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


@pytest.mark.soak
def test_compiled_layers(project):
    project.seconds = 600  # Each rank traces its layers, which takes a minute on a core of its own.
    project.keys |= TEXTS | {"train__max_steps": 2, "train__lr": 1e-3}
    run = project.run(processes=2, train__compile=True, before=faults.use_quick_compiler, **SHARD)
    assert_same_run(run, project.run("one"))
    assert "uncompiled" not in run.output


@pytest.mark.parametrize("recipe", ["dpo", "dpo under lora", "distill", "freeze", "classes", "seq2seq", "added"])
@pytest.mark.slow
@pytest.mark.in_ci("dpo", "classes")
def test_recipes_and_other_tasks(project, model_folder, recipe):
    rows = [row | {"chosen": row["completion"], "rejected": row["prompt"]} for row in project.eval_rows]
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows))
    project.keys |= {"model__name": model_folder("llama", dtype="bfloat16"), "train__lr": 3e-4}
    project.module(
        "scaled",
        """
        import torch
        from plainloop.tasks.causal_lm import CausalLM
        class Scaled(CausalLM):
            def load_model(self, frozen_dtype=torch.float32):
                model = super().load_model(frozen_dtype)
                model.scale = torch.nn.Parameter(torch.ones(1))
                return model
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = scores.loss * model.scale
                return scores
        """,
    )
    project.keys |= {
        "dpo": {"task": "recipes.dpo.Preference"},
        "dpo under lora": {"task": "recipes.dpo.Preference", "model__lora": {"r": 2}},
        "distill": {"task": "recipes.distill.Distill", "task_options": {"teacher": model_folder("qwen3")}},
        "freeze": {
            "task": "recipes.freeze.Freeze",
            "task_options": {"frozen": ["*embed*", "*.0.*"], "rates": {"*mlp*": 1e-4}},
        },
        "classes": {"task": "classification", "data__columns": {"text": "prompt", "label": "kind"}}
        | {"model__name": model_folder("bert", dtype="bfloat16")},
        "seq2seq": {"task": "seq2seq", "data__columns": {"source": "prompt", "target": "completion"}}
        | {"model__name": model_folder("t5")}
        | TEXTS,
        "added": {"task": "scaled.Scaled", "model__lora": {"r": 2, "merge": True}},
    }[recipe]
    run = project.run(processes=2, train__max_batch_tokens=80, **SHARD)
    assert_same_run(run, one := project.run("one"))
    assert run.output.count("Note: ") == one.output.count("Note: ")
    for file in one.path.glob("*/task_*"):
        torch.testing.assert_close(load_file(run.path / file.relative_to(one.path)), load_file(file))


@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}}], ids=["whole", "lora"])
@pytest.mark.soak
def test_a_tower_that_some_ranks_and_some_steps_skip(project, model_folder, keys):
    rows = seeing.shape_rows(project.folder, 2, 0) + project.eval_rows[:8]
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows)) | TEXTS | keys
    project.keys |= {"task": "multimodal", "model__name": model_folder("gemma3"), "train__batch_size": 2}
    project.keys |= {"train__lr": 3e-4, "train__weight_decay": 0.1}
    assert_same_run(project.run(processes=2, **SHARD), project.run("one"))


@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}}], ids=["whole", "lora"])
@pytest.mark.slow
@pytest.mark.in_ci("whole")
def test_a_run_moves_between_process_counts_and_in_and_out_of_sharding(project, keys):
    project.keys |= keys | TEXTS | {"train__max_steps": 10, "train__lr": 1e-3, "checkpoint__every": 2}
    project.run(code=143, before=faults.at_step(1, faults.terminate))
    project.run(processes=2, code=-9, before=faults.at_step(5, faults.kill, rank=1), **SHARD)
    third = project.run(processes=3, code=130, before=faults.at_step(7, faults.interrupt, rank=2), **SHARD)
    assert "step-000004." in third.output and (third.path / "checkpoints/step-000007/optimizer/.metadata").exists()
    assert_same_run(project.run(), project.run("unbroken"))


@pytest.mark.soak
def test_kills_while_saving_and_a_damaged_share_lose_no_more_than_a_checkpoint(project):
    project.keys |= SHARD | {"train__max_steps": 14, "checkpoint__every": 2, "data__eval": {}}
    unbroken, broken = project.run("unbroken", 2), Results(project.folder / "run")
    for partial_name in (".optimizer*", ".step*"):
        newest, job = max(broken.checkpoints(), default=2), project.start(processes=2)
        job.wait_until(lambda newest=newest: max(broken.checkpoints(), default=0) > newest)
        job.wait_until(lambda name=partial_name: any(broken.path.glob(f"checkpoints/{name}")))
        assert job.alive(), job.output
        job.kill()
    os.truncate(broken.path / f"checkpoints/step-{broken.checkpoints()[-1]:06d}/optimizer/__1_0.distcp", 50)
    assert "damaged checkpoint" in project.run(processes=2).output
    torch.testing.assert_close(broken.weights(), unbroken.weights(), atol=0, rtol=0)
    assert broken.lines() == unbroken.lines() and not list(broken.path.rglob("*.partial"))


def test_a_rank_that_has_no_row_to_evaluate_stays_in_step(project):
    project.keys |= TEXTS | {"data__eval": project.write("eval", project.eval_rows[:1]), "eval__every": 2}
    assert_same_run(project.run(processes=3, train__lr=1e-3, **SHARD), project.run("one", train__lr=1e-3))


def impatient(fault):
    parallel.PATIENCE = 1
    fault()


@pytest.mark.parametrize(
    ("fault", "saved"),
    [
        (faults.at_step(3, faults.crash), [2]),
        (faults.while_evaluating(2, faults.crash, rank=1), [2]),
        (faults.at_step(3, faults.break_tracker), [3]),
        (partial(impatient, faults.at_step(3, faults.crash, rank=1)), []),
    ],
    ids=["all ranks", "evaluation", "tracker", "one rank"],
)
@pytest.mark.slow
def test_an_error_saves_if_all_ranks_can_and_never_hangs(project, fault, saved):
    project.keys |= SHARD | {"eval__every": 2, "eval__on_start": False, "trackers": ["tensorboard"] * (saved == [3])}
    run = project.run(processes=2, code=1, before=fault)
    assert run.checkpoints() == saved and ("Saved step" if saved else "cannot save alone") in run.output


def test_a_stop_in_an_evaluation_and_a_loss_that_is_not_finite(project):
    project.keys |= SHARD | {"eval__every": 2}
    run = project.run(processes=2, code=143, before=faults.while_evaluating(2, faults.terminate, rank=1))
    assert run.checkpoints() == [2]
    project.module(
        "poisoned",
        """
        from plainloop.tasks.causal_lm import CausalLM
        class Poisoned(CausalLM):
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = scores.loss / scores.loss.new_tensor([e.index != 12 for e in batch.examples])
                return scores
        """,
    )
    assert "train.jsonl, line 13\n" in project.refusal("nan", 2, task="poisoned.Poisoned")


def test_what_cannot_be_sharded_is_refused(project, model_folder):
    project.keys |= SHARD | {"data__columns": {"source": "prompt", "target": "completion"}, "task": "seq2seq"}
    skipping = model_folder("bart", decoder_layers=4, decoder_layerdrop=0.5)
    assert "layerdrop" in project.refusal(model__name=skipping)
    assert "quantized" in project.refusal("other", model__name=skipping, model__quantize="nf4")


def test_bf16_trains_fp32_shares_and_its_saved_model_gives_its_score(project):
    project.keys |= {"precision": "bf16", "train__lr": 1e-4}
    run, one = project.run(processes=2, **SHARD), project.run("one", precision="fp32")
    assert run.losses() == pytest.approx(one.losses(), rel=0.02)
    first = load_file(f"{project.keys['model__name']}/model.safetensors")
    assert all(w.dtype == torch.float32 and (w - first[name]).abs().max() < 6e-4 for name, w in run.weights().items())
    again = project.evaluate("again", 2, model__name=str(run.path / "final"), **SHARD)
    assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-6)


def with_memory(size):
    capacity.least_memory = lambda accelerator: size


@pytest.mark.soak
def test_a_model_that_cannot_fit_is_refused_with_its_figures_before_it_loads(project):
    count = sum(p.numel() for p in plain.load(project.keys["model__name"])[0].parameters())
    message = project.refusal(before=partial(with_memory, 15 * count))
    assert f"take {16 * count / 1e9:.3g} GB" in message and "train.shard" in message and "model.lora" in message
    assert "and two layers" in project.refusal(processes=2, before=partial(with_memory, 9 * count), **SHARD)
    project.run(processes=2, before=partial(with_memory, 13 * count), **SHARD)
    project.run("lora", before=partial(with_memory, 5 * count), model__lora={})
    project.run("shrunk", before=partial(with_memory, 15 * count), model__kwargs={"num_hidden_layers": 1})
