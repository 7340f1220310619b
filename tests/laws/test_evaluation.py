import math

import faults
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
from harness import load_prepared, watch_calls

import eval_loop


def small_windows():
    eval_loop.WINDOW_ROWS = 4


@pytest.mark.parametrize(("processes", "budget"), [(1, 4096), (1, 1), (2, 100), (3, 4096)])
def test_scores_are_those_of_one_row_at_a_time(project, processes, budget):
    names = ["token_accuracy", "perplexity", "top5_accuracy", "my_metrics.entropy", "my_metrics.prompt_letters"]
    run = project.evaluate(
        processes=processes, before=small_windows, eval__max_batch_tokens=budget, eval__metrics=names
    )
    model, tokenizer = plain.load(project.keys["model__name"])
    logits, targets = plain.all_logits_and_targets(model.requires_grad_(False), tokenizer, project.eval_rows)
    loss = F.cross_entropy(logits, targets).item()
    expected = {
        **{"examples": 11, "tokens": len(targets), "loss": loss, "perplexity": math.exp(loss)},
        "token_accuracy": (logits.argmax(-1) == targets).float().mean().item(),
        "top5_accuracy": ((logits > logits.gather(1, targets[:, None])).sum(-1) < 5).float().mean().item(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
        "prompt_letters": sum(len(row["prompt"]) for row in project.eval_rows) / 11,
    }
    assert {key: run.scores()[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    lines = run.predictions()
    assert [line["index"] for line in lines] == list(range(11)) and not any("prediction" in line for line in lines)
    own = [plain.loss(model, tokenizer, [row]).item() for row in project.eval_rows]
    assert [line["loss"] / line["tokens"] for line in lines] == pytest.approx(own, abs=1e-4)


def test_one_row_on_three_processes(project):
    run = project.run(processes=3, data__eval=project.write("one", project.eval_rows[:1]), eval__metrics=["rouge"])
    expected = plain.loss(*plain.load(run.path / "final"), project.eval_rows[:1]).item()
    assert (run.scores()["examples"], run.scores()["loss"]) == (1, pytest.approx(expected, abs=1e-5))


def test_sets_stay_apart_and_follow_the_cadence(project):
    sets = {"few": project.write("few", project.eval_rows[:2]), "all": project.keys["data__eval"]}
    keys = {"eval__metrics_for": {"few": ["wer"]}, "eval__generate__every": 4, "eval__generate__max_new_tokens": 2}
    lines = project.run(data__eval=sets, eval__every=2, **keys).lines("eval")
    assert [(line["step"], line["set"], line["examples"]) for line in lines] == [
        (step, name, count) for step in (0, 2, 4, 5) for name, count in (("few", 2), ("all", 11))
    ]
    assert [(line["step"], line["set"]) for line in lines if "wer" in line] == [(0, "few"), (4, "few"), (5, "few")]
    assert [line["step"] for line in project.run("late", eval__on_start=False).lines("eval")] == [5]


def test_each_group_scores_as_it_does_alone(project):
    rows = [*project.eval_rows, {"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "", "kind": 7}]
    project.keys |= {"eval__metrics": ["cer", "chrf"], "eval__generate__max_new_tokens": 5}
    together = project.evaluate(processes=3, data__eval=project.write("all", rows), eval__group_by=["kind"])
    for kind in ("a", None, 7):
        part = project.write("part", [row for row in rows if row.get("kind") == kind])
        alone = project.evaluate(f"alone-{kind}", data__eval=part).scores()
        grouped = together.scores(kind=kind and str(kind))
        assert grouped | {"group": None} == pytest.approx(alone | {"group": None}, abs=1e-5)


def test_groups_add_no_forward_pass(project, accelerator):
    def passes(**keys):
        task, _, sets = project.load(eval__metrics=["rouge"], eval__generate__max_new_tokens=3, **keys)
        model = load_prepared(accelerator, task)
        calls = watch_calls(model.base_model)
        result = eval_loop.evaluate(accelerator, model, task, sets["eval"])
        assert model.training
        return len(calls), len(result.groups)

    assert passes() == (3, 1) and passes(eval__group_by=["kind", "prompt"]) == (3, 15)


def test_long_text_is_split_and_every_token_is_a_target_once(project):
    text = " ".join(tiny.WORDS * 5)
    run = project.evaluate(processes=2, data__eval=project.write("text", [{"text": text}]), model__max_length=16)
    model, tokenizer = plain.load(project.keys["model__name"])
    ids = torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id])
    pieces = [ids[start : start + 16] for start in range(0, len(ids) - 1, 15)]
    total = sum(F.cross_entropy(model(p[None]).logits[0, :-1], p[1:], reduction="sum").item() for p in pieces)
    assert (run.scores()["examples"], run.scores()["tokens"]) == (1, len(ids) - 1)
    assert run.scores()["loss"] == pytest.approx(total / (len(ids) - 1), abs=1e-5)


def test_out_of_memory_on_one_rank_changes_no_result(project):
    project.keys |= {"eval__metrics": ["cer"], "eval__generate__max_new_tokens": 4}
    tight, roomy = project.evaluate("tight", 2, before=faults.small_memory(70, rank=1)), project.evaluate()
    assert tight.texts() == roomy.texts()
    assert tight.scores()["loss"] == pytest.approx(roomy.scores()["loss"], abs=1e-5)
