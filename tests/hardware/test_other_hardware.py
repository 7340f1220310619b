"""What differs on a cluster, on Apple's GPU, under fp16, and where workers are spawned."""

import json
import math
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import gpus
import pytest
import torch
from harness import ROOT
from simulated import open_run

import eval_loop
from plainloop.batch import Batch
from plainloop.config import Train
from plainloop.storage import shared_disk as _shared_disk
from plainloop.training.optimizer import make_optimizer


def own_disk():
    """Each rank has a working directory of its own, and with it an output_dir."""
    Path(home := f"machine-{os.environ['RANK']}").mkdir(exist_ok=True)
    os.chdir(home)
    _shared_disk.PATIENCE = 0.5


def test_sharding_is_refused_before_step_1_on_machines_with_no_shared_disk(project):
    keys = {"processes": 2, "before": own_disk, "output_dir": "run", "train__max_steps": 1}
    assert "Rank 1 does not see what rank 0 wrote" in project.refusal(train__shard=True, **keys)
    assert {file.name for file in project.folder.glob("machine-*/run/*")} <= {".lock"}
    project.run(**keys)  # Unsharded, one rank writes it all.


def test_no_copy_to_apples_gpu_is_left_to_finish_later():
    for device, non_blocking in (("mps", False), ("cuda", True)):
        Batch([], {"ids": (tensor := Mock())}).to(torch.device(device))
        tensor.to.assert_called_once_with(torch.device(device), non_blocking=non_blocking)
    source = [file for file in [*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")] if file.parent.name != "tests"]
    assert [file.name for file in source if "non_blocking" in file.read_text()] == ["tensors.py"]


def test_on_apples_gpu_the_optimizer_is_not_fused(monkeypatch):
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups, **options: options["fused"])
    for device, fused in (("mps", False), ("cuda", True)):
        weight = SimpleNamespace(requires_grad=True, ndim=2, device=torch.device(device))
        assert make_optimizer(Mock(named_parameters=lambda weight=weight: [("weight", weight)]), Train()) == fused


def small_windows():
    eval_loop.WINDOW_ROWS = 3


def test_loader_workers_start_once_for_all_evaluations(project):
    project.module(
        "signing",
        """
        import os
        from plainloop.tasks.causal_lm import CausalLM

        class Signing(CausalLM):
            def collate(self, examples):
                open(f"collated-by-{os.getpid()}", "w").close()
                return super().collate(examples)
        """,
    )
    run = project.run(task="signing.Signing", data__workers=1, eval__every=2, before=small_windows)
    assert len(list(project.folder.glob("collated-by-*"))) == 3  # The rank's memory trial, training and evaluation.
    assert run.scores()["loss"] == pytest.approx(project.run("plain").scores()["loss"], abs=1e-5)


def strict_lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


@pytest.mark.soak
def test_an_fp16_overflow_and_a_score_that_is_no_number_are_written_as_json(project):
    project.module("odd", "def nothing(record):\n    return float('nan') if record.index == 3 else 1")
    project.keys |= {"precision": "fp16", "eval__metrics": ["odd.nothing"], "report": True}
    project.module(
        "steep",
        """
        from plainloop.tasks.causal_lm import CausalLM

        class Steep(CausalLM):
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = 100 * scores.loss
                return scores
        """,
    )
    run = project.run(task="steep.Steep", before=gpus.stand_in_and(kind="t4"))
    lines = {file.name: strict_lines(file) for file in run.path.rglob("*.jsonl")}
    assert lines["metrics.jsonl"][0]["nothing"] is None and lines["metrics.jsonl"][1]["grad_norm"] is None
    assert json.loads((run.path / "report.json").read_text(), parse_constant=pytest.fail)
    read = open_run(run.path)
    assert math.isnan(read.log[0]["nothing"])
    assert math.isnan(list(read.predictions("eval", 0))[3]["counts"]["nothing"]["sum"])


@pytest.mark.parametrize("key", ["revision", "subfolder"])
def test_a_number_where_the_hub_takes_text_is_refused(project, key):
    assert f"model.kwargs.{key} takes text, but was read as 1.1" in project.refusal(model__kwargs=f"{{{key}: 1.10}}")
