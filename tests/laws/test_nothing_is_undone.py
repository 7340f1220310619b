"""A setting or an edit does what it says, or is refused."""

import os
from operator import attrgetter

import plain
import psutil
import pytest
import tiny
import torch
from cases import CONFIGS, use_case
from harness import ROOT, Job, Launch, Results
from stand_in import stand_in
from task_rows import use

import train
from plainloop.config import Config, updated
from plainloop.data.sets import load_sets
from plainloop.errors import UserError
from plainloop.hardware.processes import accelerator_options
from plainloop.models.held import adopt
from plainloop.tasks import load_task
from plainloop.training.optimizer import make_optimizer

# What an unset key comes to, for one task or another.
RESOLVED = {"eval.generate.max_new_tokens": 64, "eval.normalizer": "none", "data.split_seed": 0, "model.language": "en"}
FROM_THE_CASE = ("task", "model.name", "data.train", "data.eval", "data.columns", "model.max_length", "eval.group_by")


@pytest.mark.parametrize("case", CONFIGS)
def test_a_key_that_is_set_to_its_default_is_kept(project, model_folder, monkeypatch, case):
    use_case(project, model_folder, case)
    monkeypatch.chdir(project.folder)
    project.module("my_metrics", "def output_letters(record):\n    return 0")
    defaults = {key: value for key, value in Config().flat().items() if value is not None} | RESOLVED
    defaults = {key: value for key, value in defaults.items() if key not in (*FROM_THE_CASE, "task_options")}
    task = load_task(updated(project.config(), defaults))
    load_sets(task)
    assert {key: attrgetter(key)(task.config) for key in defaults} == defaults


TASKS = """
    import torch
    from plainloop.tasks.causal_lm import CausalLM

    class Resting(CausalLM):
        def load_model(self, frozen_dtype=torch.float32):
            model = super().load_model(frozen_dtype)
            self.layers = [layer for layer in model.modules() if type(layer).__name__ == "LlamaDecoderLayer"]
            self.layers[0].mlp.eval()
            return model

        def prepare(self, model):
            self.layers[1].mlp.eval()
            super().prepare(model)

        def score(self, model, batch):
            assert not any(layer.mlp.training for layer in self.layers)
            assert all(layer.self_attn.training == model.training for layer in self.layers)
            return super().score(model, batch)

    class Hooked(CausalLM):
        def score(self, model, batch):
            shapes = []
            parts = model.model.layers[0].mlp, model.lm_head
            with parts[len(batch.examples) % 2].register_forward_hook(lambda _, x, y: shapes.append(y.shape[:2])):
                scores = super().score(model, batch)
            assert shapes == [batch["input_ids"].shape]
            return scores

    class Mean(CausalLM):
        def score(self, model, batch):
            scores = super().score(model, batch)
            scores.objective = -scores.log_probs.mean()
            return scores

    class PartlyMean(CausalLM):
        def score(self, model, batch):
            scores = super().score(model, batch)
            scores.objective = scores.loss.sum() + 0.5 * (scores.log_probs**2).mean()
            return scores

    class FromTrainer(CausalLM):
        def compute_loss(self, model, inputs):
            return model(**inputs).loss

    class WithHelper(FromTrainer):
        def score(self, model, batch):
            return self.compute_loss(model, batch)
"""


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_part_in_evaluation_mode_stays_so(project, lora):
    project.module("mine", TASKS)
    run = project.run(task="mine.Resting", model__lora=lora, train__max_steps=2, eval__every=1)
    assert len(run.losses()) == 2 and "layers.1.mlp" in run.output


def test_a_hook_sees_ordinary_rows(project):
    project.module("mine", TASKS)
    project.keys |= {"train__max_steps": 2, "train__max_batch_tokens": 100}
    assert project.run(task="mine.Hooked").losses() == pytest.approx(project.run("packed").losses(), abs=1e-4)


@pytest.mark.parametrize(("task", "dropout"), [("Mean", 0.0), ("Mean", 0.01), ("PartlyMean", 0.0)])
def test_a_mean_in_the_objective_is_refused(project, task, dropout):
    project.module("mine", TASKS)
    assert "divided twice" in project.refusal(task=f"mine.{task}", model__kwargs={"attention_dropout": dropout})
    assert not (project.folder / "run/metrics.jsonl").exists()


def test_a_method_of_trainer_is_refused_unless_the_task_calls_it(project):
    project.module("mine", TASKS)
    assert "compute_loss" in project.refusal(task="mine.FromTrainer")
    project.run(task="mine.WithHelper", extra=["--check"])


class Two(torch.optim.Optimizer):
    def __init__(self, model, options):
        weights = list(model.parameters())
        self.parts = [torch.optim.AdamW(half, options.lr, weight_decay=0) for half in (weights[::2], weights[1::2])]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure=None):
        for part in self.parts:
            part.step()


class Nested(Two):
    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


def run_with(optimizer, flags):
    train.make_optimizer = optimizer
    assert train.main(flags) == 0


@pytest.mark.parametrize("optimizer", [Two, Nested])
def test_an_optimizer_that_wraps_two_follows_the_schedule_and_resumes(project, optimizer):
    options = {"rates": {"*.norm.*": 0.01}}
    project.keys |= {"task": "recipes.freeze.Freeze", "task_options": options, "data__eval": {}}
    project.keys |= {"train__warmup": 8, "train__schedule": "constant"}
    for name, kind, steps in (("usual", make_optimizer, 4), ("run", optimizer, 2), ("run", optimizer, 4)):
        assert Job(project.folder, 1, run_with, kind, project.flags(name, train__max_steps=steps)).wait().code == 0
    torch.testing.assert_close(
        Results(project.folder / "run").weights(), Results(project.folder / "usual").weights(), atol=1e-5, rtol=0
    )


def test_a_sharded_run_refuses_such_an_optimizer_before_its_first_step(project):
    job = Job(project.folder, 1, run_with, Two, project.flags("run", train__shard=True)).wait()
    assert job.code and "wraps others" in job.output and not list(project.folder.glob("run/*.jsonl"))


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_a_recipe_that_replaces_the_loss_keeps_the_router_loss(project, model_folder, pairs, task):
    """Their own losses are given no gradient, so the router's is all there is."""
    folder = model_folder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    use(project, [row | {"rejected": row["chosen"]} for row in pairs], model__name=folder, data__eval={})
    if task == "grpo":
        project.module("mine", "def same(record):\n    return 1")
        use(project, tiny.chat_rows(5), task="recipes.grpo.GRPO", data__eval={})
        project.keys["task_options"] = {"reward": "mine.same", "samples": 2, "max_new_tokens": 3}
    [line] = project.run(train__max_steps=1).lines("train")
    own = 0.693147 if task == "dpo" else 0
    assert 0.9 < line["router_loss"] < 2 and line["loss"] == pytest.approx(own + line["router_loss"], abs=1e-4)
    assert line["grad_norm"] > 0.01


def count_threads(asked):
    os.environ["OMP_NUM_THREADS"] = asked
    train.start_processes(Config())
    return torch.get_num_threads()


@pytest.mark.parametrize("asked", [1, 3])
def test_the_users_thread_count_is_kept(tmp_path, asked):
    assert Job(tmp_path, 1, count_threads, str(asked)).values == [asked]


@pytest.mark.soak
@pytest.mark.parametrize("asked", ["1", None])
def test_the_launchers_own_thread_count_is_not_the_users(tmp_path, monkeypatch, asked):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    script = "import torch, train\ntrain.start_processes(train.Config())\nprint('threads', torch.get_num_threads())"
    (tmp_path / "count.py").write_text(script)
    output = Launch([str(tmp_path / "count.py")], PYTHONPATH=str(ROOT)).wait()
    cores = min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))
    assert f"threads {asked or cores}" in output


def test_emulated_bf16_does_not_count():
    with stand_in("t4"), pytest.raises(UserError, match="no bf16"):
        assert torch.cuda.is_bf16_supported()
        accelerator_options("bf16")


def test_a_held_model_loses_the_hubs_kernels(project):
    model, _ = plain.load(project.keys["model__name"])
    model._use_kernels = True
    assert not adopt(model, None, {"dtype": torch.float32}).use_kernels
