"""A task's own optimizers, through the Muon recipe, and the schedule wsd."""

from types import SimpleNamespace

import faults
import plain
import pytest
import torch

from plainloop.config import Train
from plainloop.training.optimizer import learning_rate

MUON = {"task": "recipes.muon.MuonTask", "train__lr": 1e-4, "train__weight_decay": 0.1, "task_options": {"lr": 2e-4}}
WSD = {"train__schedule": "wsd", "train__warmup": 2, "train__max_steps": 12}
SHARES = [0.5, 1, *[1] * 9, 0.5]


def test_wsd_warms_up_holds_and_decays():
    options = Train(lr=1, warmup=2, schedule="wsd")
    assert [learning_rate(options, step, 12) for step in range(1, 13)] == pytest.approx(SHARES)
    assert [learning_rate(options, step, 102) for step in (83, 84, 93, 102)] == pytest.approx([1, 0.95, 0.5, 0.05])


@pytest.mark.slow
def test_muon_equals_a_plain_loop_across_resumes_on_other_process_counts(project):
    project.keys |= MUON | WSD
    model, tokenizer = plain.load(project.keys["model__name"])
    weights = dict(model.named_parameters())
    hidden = [weights.pop(name) for name in list(weights) if name.endswith("proj.weight")]
    tables = [weights.pop(name) for name in ("model.embed_tokens.weight", "lm_head.weight")]
    optimizers = [
        torch.optim.Muon(hidden, 2e-4, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": tables}, {"params": weights.values(), "weight_decay": 0}], 1e-4, weight_decay=0.1
        ),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(own, [*SHARES, 0].__getitem__) for own in optimizers]
    both = SimpleNamespace(step=lambda: [own.step() for own in optimizers + schedules], zero_grad=model.zero_grad)
    plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 12, both)

    project.run(code=143, before=faults.at_step(3, faults.terminate))
    project.run(processes=2, code=143, before=faults.at_step(6, faults.terminate), train__shard=True)
    run = project.run(processes=3)
    assert "step-000006" in run.output and "afresh" not in run.output
    torch.testing.assert_close(run.weights(), model.state_dict(), atol=1e-5, rtol=0)


def test_a_weight_that_no_optimizer_has_is_refused(project):
    project.module(
        "forgetful",
        """
        import torch
        from plainloop.tasks.causal_lm import CausalLM
        class Forgetful(CausalLM):
            def optimizers(self, model):
                return [torch.optim.SGD(model.model.parameters(), 0.1)]
        """,
    )
    assert "gives lm_head.weight to 0" in project.refusal(task="forgetful.Forgetful")
