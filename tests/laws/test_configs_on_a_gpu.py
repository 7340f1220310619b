"""Every config trains, evaluates, saves and resumes on a GPU, in bf16 and in fp16, near its run on the CPU."""

import json

import gpus
import pytest
import torch
from cases import CASES, use_case
from harness import ROOT

from plainloop.arguments import load_config
from plainloop.tasks import built_in_tasks


def test_every_config_task_and_recipe_has_a_case():
    configs = {file.stem: load_config(file) for file in (ROOT / "configs").iterdir()}
    assert {config for config, *_ in CASES.values()} == set(configs)
    modules = {c.task.rpartition(".")[0] if "." in c.task else c.task for c in configs.values()}
    assert modules == {*built_in_tasks(), *(f"recipes.{file.stem}" for file in ROOT.glob("recipes/[!_]*.py"))}


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "precision"), [("bf16", "bf16"), ("t4", "fp16")], ids=["bf16", "fp16"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.in_ci("causal_lm-bf16", "experts-bf16", "qlora-fp16", "pictures-bf16", "grpo-bf16")
def test_a_config_runs_on_a_gpu_as_on_the_cpu(project, model_folder, case, gpu, precision):
    use_case(project, model_folder, case)
    cpu = project.run("cpu", train__max_steps=4)

    first = gpus.run(project, gpu, kind=gpu, train__max_steps=2).weights()
    run = gpus.run(project, gpu, kind=gpu, train__max_steps=4, train__compile="auto" if gpus.GPUS else True)
    machine = json.loads((run.path / "run.json").read_text())["machine"]
    assert "Resuming from" in run.output and machine["precision"] == precision and "cpu" not in machine["hardware"]
    assert notes(run) == notes(cpu), "A GPU must take the paths that the CPU takes."
    if "grpo" not in case:  # Half precision draws other samples, which get other rewards.
        assert run.losses() == pytest.approx(cpu.losses(), rel=gpus.HALF_BOUND)
    if "tools" not in case:  # A row that is played as an episode has no loss.
        assert run.scores()["loss"] == pytest.approx(cpu.scores()["loss"], rel=gpus.HALF_BOUND)
    assert run.scores().keys() == cpu.scores().keys()
    assert any(not torch.equal(weight, first[name]) for name, weight in run.weights().items())


def notes(run):
    by_chance = ("overflowed in fp16", "should read record.raw")  # The second is for a sample with a special token.
    lines = [line for line in run.output.splitlines() if "Note: " in line and not any(s in line for s in by_chance)]
    return [line.partition("Note: ")[2] for line in lines]
