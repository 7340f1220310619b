"""Learning from a model's own samples: against a plain loop, against TRL, and the same on any split."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import groupby
from statistics import fmean, stdev

import datasets
import faults
import plain
import pytest
import torch
from harness import ROOT, evaluating, load_prepared, watch_calls, write_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend_gpu import counting
from safetensors.torch import load_file
from scipy import stats

from plainloop.runners.draws import Draws
from plainloop.training.rollouts import draw_tokens, sample
from report import report

REWARDS = """
import math
from metrics import batched

def letters(record):
    return 1 if record.row["kind"] == "a" else len(set(record.prediction))  # Some groups teach nothing.

def nothing(record):
    return 0.1

def only_b(record):
    return len(record.prediction) if record.row["kind"] == "b" else None

@batched
def judge(records):
    with open("calls", "a") as file:
        print(len(records), file=file)
    return [len(set(record.prediction)) for record in records]

calls = []

def fails_later(record):
    calls.append(record)
    return {fault} if len(calls) > 45 else len(record.prediction)
"""
GRPO = {"reward": "rewards.letters", "samples": 4, "max_new_tokens": 6}


@pytest.fixture
def project(project, model_folder):
    """The model stops now and then, and its generation config has rules that must not apply."""
    model, tokenizer = plain.load(model_folder("llama"))
    model.lm_head.weight.data[2] = 4 * model.lm_head.weight.data[40]
    model.generation_config.update(repetition_penalty=2.0, suppress_tokens=list(range(50, 300)))
    for part in (model, tokenizer):
        part.save_pretrained(project.folder / "policy")
    project.module("rewards", REWARDS.format(fault="math.nan"))
    unanswered = [{"prompt": row["prompt"], "kind": row["kind"]} for row in project.train_rows]
    project.keys |= plain.CONSTANT | {"task": "recipes.grpo.GRPO", "task_options": GRPO, "eval__every": 1}
    project.keys |= {"model__name": str(project.folder / "policy"), "train__max_steps": 3, "train__lr": 1e-3}
    project.keys["data__train"] = project.write("train", unanswered)
    return project


def samples_of(run):
    """For each step, its groups."""
    files = [[json.loads(line) for line in f.read_text().splitlines()] for f in sorted(run.path.glob("rollouts/*"))]
    return [[list(group) for _, group in groupby(lines, key=lambda line: line["index"])] for lines in files]


def log_probabilities(model, line, temperature):
    logits = model(torch.tensor([line["prompt_ids"] + line["ids"]])).logits[0, len(line["prompt_ids"]) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def plain_loop(model, steps, loss_of_group, count=lambda line: len(line["ids"])):
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0), [], []
    for groups in steps:
        loss = sum(map(loss_of_group, groups)) / sum(count(line) for group in groups for line in group)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "temperature", "beta"), [(None, 1, 0), ("gemma2", 0.7, 0.3), ("mamba", 1.5, 0), ("gpt2", 1, 0)]
)
@pytest.mark.in_ci("None-1-0", "gemma2-0.7-0.3")
def test_grpo_equals_a_plain_loop(project, model_folder, kind, temperature, beta):
    dropout = {"attn_pdrop": 0.3, "resid_pdrop": 0.3} if kind == "gpt2" else {}
    project.keys |= {"model__name": model_folder(kind, **dropout)} if kind else {}
    run = project.run(task_options=GRPO | {"temperature": temperature, "beta": beta})
    (model, _), (first, _) = plain.load(project.keys["model__name"]), plain.load(project.keys["model__name"])

    def loss_of_group(group):
        rewards, total = torch.tensor([line["reward"] for line in group]), 0
        for line, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            now, then = (
                log_probabilities(m, line, temperature)[range(len(line["ids"])), line["ids"]] for m in (model, first)
            )
            gap = then.detach() - now
            total += (-advantage * now + beta * (gap.exp() - gap - 1) * (now - now.detach()).exp()).sum()
        return total

    plain.assert_same_training(run, plain_loop(model, steps := samples_of(run), loss_of_group))
    for line, groups in zip(run.lines("train"), steps, strict=True):
        rewards, drawn = [[s["reward"] for s in group] for group in groups], [s for group in groups for s in group]
        assert line["reward"] == pytest.approx(fmean(map(fmean, rewards)))
        assert line["reward_std"] == pytest.approx(fmean(map(stdev, rewards)))
        assert line["equal_groups"] == pytest.approx(fmean(len(set(group)) == 1 for group in rewards))
        assert line["length"] == pytest.approx(fmean(len(s["ids"]) for s in drawn))
        assert line["cut_off"] == pytest.approx(fmean(s["ids"][-1] not in (0, 2) for s in drawn))
    if not kind:
        assert 0 < run.lines("train")[0]["cut_off"] < 1 and 0 < fmean(n["equal_groups"] for n in run.lines("train")) < 1


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1, 0.8])
@pytest.mark.in_ci("0.8")
def test_on_policy_distillation_equals_a_plain_loop(project, model_folder, temperature):
    options = {"teacher": model_folder("qwen3"), "samples": 2, "max_new_tokens": 6, "temperature": temperature}
    project.keys |= {"task": "recipes.on_policy_distill.OnPolicyDistill", "task_options": options}
    run = project.run()
    (model, _), (teacher, _) = plain.load(project.keys["model__name"]), plain.load(options["teacher"])

    def loss_of_group(group):
        pairs = [[log_probabilities(m, line, temperature) for m in (teacher, model)] for line in group]
        return sum(torch.kl_div(taught.detach(), own, log_target=True).sum() for taught, own in pairs)

    plain.assert_same_training(run, plain_loop(model, samples_of(run), loss_of_group))
    other = project.run("other", 3, train__max_batch_tokens=1, eval__max_batch_tokens=1)
    assert [line["kl"] for line in other.lines()] == pytest.approx([line["kl"] for line in run.lines()], abs=1e-4)
    assert project.config(config=str(run.path / "config.yaml")).checkpoint.best == "eval_eval_kl"


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "beta"), [(1, 0), (0.7, 0), (1.3, 0.5)])
@pytest.mark.in_ci("1.3-0.5")
def test_the_gradient_is_trls_on_the_same_samples(project, temperature, beta, monkeypatch):
    import trl

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    project.keys |= {"train__lr": 0.01, "checkpoint__every": 1, "checkpoint__keep": 3}
    run = project.run(task_options=GRPO | {"temperature": temperature, "beta": beta})
    steps = [[line for group in groups for line in group] for groups in samples_of(run)]

    def replay(prompts, trainer):
        # AdamW magnifies the rounding of a gradient near 0. So each update is compared, and both go on from ours.
        if done := trainer.state.global_step:
            ours = load_file(run.path / f"checkpoints/step-{done:06}/model.safetensors")
            differences = torch.cat([(ours[name] - own).flatten() for name, own in model.state_dict().items()])
            assert differences.square().mean().sqrt() < 0.01 * options["learning_rate"]
            model.load_state_dict(ours)
        lines = steps[trainer.state.global_step]
        given = {"prompt_ids": "prompt_ids", "completion_ids": "ids", "given": "reward"}
        return {key: [line[ours] for line in lines] for key, ours in given.items()} | {"logprobs": None}

    def reward(given, **_):
        return given

    options = {"max_steps": 3, "learning_rate": 0.01, "lr_scheduler_type": "constant", "logging_steps": 1}
    options |= {"per_device_train_batch_size": 10, "gradient_accumulation_steps": 2, "num_generations": 4}
    options |= {"temperature": temperature, "beta": beta, "max_completion_length": 6, "save_strategy": "no"}
    model, tokenizer = plain.load(project.keys["model__name"])
    tokenizer.pad_token = tokenizer.eos_token
    arguments = trl.GRPOConfig(str(project.folder / "trl"), bf16=False, use_cpu=True, report_to=[], **options)
    rows = datasets.Dataset.from_list([{"prompt": "a"}] * 15)
    trainer = trl.GRPOTrainer(model, reward, arguments, rows, processing_class=tokenizer, rollout_func=replay)
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "grad_norm" in line]
    assert [n["grad_norm"] for n in run.lines("train")] == pytest.approx([n["grad_norm"] for n in theirs], rel=1e-4)
    torch.testing.assert_close(run.weights(), dict(model.state_dict()), atol=2e-3, rtol=0)
    assert not beta or run.lines("train")[-1]["kl"] > 0.01


@pytest.mark.soak
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_run_is_the_same_on_any_split_and_across_a_kill(project, lora):
    project.keys |= {"model__lora": lora, "task_options": GRPO | {"beta": 0.1 * bool(lora)}, "train__max_steps": 5}
    project.keys["checkpoint__every"] = 2  # The last step has two prompts, for three ranks.
    run = project.run()
    small = {"train__max_batch_tokens": 40, "eval__max_batch_tokens": 40}
    project.run("killed", code=-9, before=faults.at_step(4, faults.kill))
    for name, processes, keys in (
        ("small", 1, small),
        ("three", 3, {}),
        ("sharded", 3, small | {"train__shard": True}),
        ("killed", 1, {}),
    ):
        other = project.run(name, processes, **keys)
        assert samples_of(other) == samples_of(run), name
        torch.testing.assert_close(other.weights(), run.weights(), atol=1e-4, rtol=0)
    assert other.lines() == run.lines()


def sampling(project, accelerator, **keys):
    task, data, _ = project.load(task="causal_lm", task_options={}, data__train=project.keys["data__eval"], **keys)
    task.trains = True
    [data] = project.load(task="causal_lm", task_options={}, data__train=None, **keys)[2].values()
    examples = [replace(example, seed=(0, 1, place)) for place, example in enumerate(data)]
    return task, load_prepared(accelerator, task), examples


@pytest.mark.parametrize("temperature", [1, 2])
def test_the_sampler_draws_by_the_models_probabilities(project, accelerator, temperature):
    """Of the first token, and of the second after the commonest first."""
    task, model, examples = sampling(project, accelerator, eval__generate={"top_p": 0.1, "repetition_penalty": 3})
    with evaluating(accelerator, model, task):
        [group] = draw_tokens(task, model, [replace(examples[0], new_tokens=2)], range(8000), temperature)
    commonest, _ = Counter(ids[0] for ids in group if len(ids) == 2).most_common(1)[0]
    for start in ([], [commonest]):
        logits = plain.load(project.keys["model__name"])[0](torch.tensor([examples[0].prompt + start])).logits[0, -1]
        drawn = torch.tensor([ids[len(start)] for ids in group if ids[: len(start)] == start])
        assert fits(drawn, (logits.detach().double() / temperature).softmax(-1))


def fits(drawn, probabilities):
    counts, expected = drawn.bincount(minlength=len(probabilities)).double(), probabilities * len(drawn)
    is_rare = expected < 5
    found, wanted = ([*part[~is_rare].tolist(), part[is_rare].sum().item() + 1e-9] for part in (counts, expected))
    return stats.chisquare(found, wanted).pvalue > 1e-3


@settings(max_examples=10)
@given(st.integers(2, 40), st.sampled_from([1, 0.8]))
def test_draws_follow_any_distribution_at_every_position(size, top_p):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(size))
    ordered, ids = logits.double().softmax(-1).sort(descending=True)
    wanted = torch.zeros(size).double().scatter(0, ids, ordered * (ordered.cumsum(0) - ordered < top_p))
    draws = Draws([(size, row) for row in range(500)], 1, top_p, torch.device("cpu"))
    drawn = torch.cat([draws.choose(logits.expand(500, -1)) for _ in range(10)])
    assert (wanted[drawn] > 0).all() and (wanted.max() == wanted.sum() or fits(drawn, wanted / wanted.sum()))


def test_draws_survive_rounding():
    logits = torch.randn(1, 50_000, generator=torch.Generator().manual_seed(0)).expand(200, -1)
    first, second = (Draws([(row,) for row in range(200)], 1, 1, torch.device("cpu")) for _ in range(2))
    assert first.choose(logits).equal(second.choose(logits + 1e-4 * torch.rand(50_000).cumsum(0) / 25_000))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_samples_decoded_together_are_those_of_transformers_own_loop(project, accelerator, model_folder, kind):
    """Behind a system prompt, whose keys all prompts share, and past a sliding window."""
    project.write("eval", [row | {"system": "the cat " * 40} for row in project.eval_rows[:3]])
    keys = {"model__name": model_folder(kind)} if kind == "gemma2" else {}
    task, model, examples = sampling(project, accelerator, **keys)
    with evaluating(accelerator, model, task):
        together = sample(task, model, examples, 5, 12)
        task.runner_for(model).packed = task.runner_for(model).decodes_padded = False
        assert sample(task, model, examples, 5, 12) == together
        assert sample(task, model, [replace(e, seed=(0, 2, n)) for n, e in enumerate(examples)], 5, 12) != together


def test_work_for_each_token_does_not_depend_on_the_samples(project, accelerator, model_folder):
    task, model, examples = sampling(project, accelerator, model__name=model_folder("llama"))
    task.runner_for(model).decoder.stop_ids = [-1]

    def counts_for(prompts, samples, tokens):
        asked = [replace(e, new_tokens=tokens - 2 * (n % 2)) for n, e in enumerate(examples[:prompts])]  # Some leave.
        with evaluating(accelerator, model, task), counting(model) as counts:
            draw_tokens(task, model, asked, range(samples), 0.8)
        return counts

    per_four_tokens = []
    for prompts, samples in ((2, 2), (10, 16)):
        short, long = counts_for(prompts, samples, 5), counts_for(prompts, samples, 9)
        per_four_tokens.append(Counter(long.operators) - Counter(short.operators))
        assert len(long.waits) - len(short.waits) == 4 and long.from_lists == short.from_lists, long.waits
    assert per_four_tokens[0] == per_four_tokens[1] and "sort" not in long.operators


def test_a_prompt_is_computed_once_for_all_its_samples(project, accelerator):
    task, model, examples = sampling(project, accelerator)
    calls = watch_calls(model.get_input_embeddings())
    with evaluating(accelerator, model, task):
        sample(task, model, examples[:1], 8, 3)
    assert calls[0][0].numel() == len(examples[0].prompt) and len(calls) == 3


def test_steps_that_teach_nothing_make_no_update_and_get_a_note(project):
    keys = {"task_options": GRPO | {"reward": "rewards.nothing"}, "train__max_steps": 10, "eval__every": 99}
    run = project.run("run", 2, **keys, train__schedule="linear", train__weight_decay=0.5)
    assert {(line["loss"], line["grad_norm"], line["equal_groups"]) for line in run.lines("train")} == {(0, 0, 1)}
    assert run.lines("train")[-1]["lr"] == pytest.approx(1e-4) and run.output.count("made no update") == 1
    torch.testing.assert_close(run.weights(), dict(plain.load(project.keys["model__name"])[0].state_dict()))
    assert [file.stem for file in sorted(run.path.glob("rollouts/*"))] == ["step-000001", "step-000010"]
    project.run(extra=["--overwrite"], train__max_steps=1)
    assert len(samples_of(run)) == 1


@pytest.mark.parametrize(("fault", "words"), [("math.nan", "is nan on"), ("1 / 0", "ZeroDivisionError")])
def test_a_reward_that_fails_saves_the_run_and_names_the_row(project, fault, words):
    project.module("rewards", REWARDS.format(fault=fault))
    keys = {"task_options": GRPO | {"reward": "rewards.fails_later"}, "data__eval": {}}
    message = project.refusal(**keys)
    assert words in message and "train.jsonl, line" in message
    assert "step-000002" in project.run(**keys).output


def test_several_rewards_with_weights_pick_the_best_model_and_are_reported(project):
    project.keys["data__train"] = project.write("train", project.train_rows)
    weights = {"cer": 0.5, "rewards.only_b": 2, "rewards.judge": 1}
    run = project.run(task_options=GRPO | {"reward": weights}, eval__group_by=["kind"])
    for line in run.predictions():
        parts = {key: counts["sum"] / counts["n"] for key, counts in line["counts"].items()}
        assert parts["reward"] == pytest.approx(-0.5 * parts["cer"] + 2 * parts.get("only_b", 0) + parts["judge"])
    for line in (line for group in samples_of(run)[0] for line in group):
        parts = line["rewards"]
        assert line["reward"] == pytest.approx(-0.5 * parts["cer"] + 2 * parts.get("only_b", 0) + parts["judge"])
    assert "reward" in run.scores(kind="a") and "reward_judge" in run.lines("train")[0]
    assert "reward on eval" in report([run.path], [], [])
    page = (run.path / "report.html").read_text()
    assert page.count('class="row sampled"') == 4 and "groups with equal rewards" in page
    assert (project.folder / "calls").read_text().split() == ["11", "20"] * 3 + ["11"]


def test_a_batched_metric_sees_a_row_once_when_rescoring_too(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    run = project.evaluate(task="causal_lm", task_options={}, eval__metrics=["my_metrics.output_letters"])
    report([run.path], ["rewards.judge"], [])
    report([run.path / "rescored"], [], ["kind"])
    assert (project.folder / "calls").read_text().split() == ["11"]
    line = json.loads((run.path / "rescored/rescored/metrics.jsonl").read_text().splitlines()[0])
    assert line["judge"] == pytest.approx(fmean(len(set(text)) for text in run.texts()))


def test_rows_that_a_reward_cannot_use_are_refused_before_step_1(project):
    assert (
        "line 1" in (said := project.refusal(task_options={"reward": "exact_match"}))
        and "no column 'completion'" in said
    )
    assert "not one score of a text" in project.refusal(task_options={"reward": "token_accuracy"})
    assert "no prompt to sample from" in project.refusal(data__train=project.write("texts", [{"text": "a cat"}]))


def test_rows_with_no_answer_are_evaluated_and_pick_the_best_model(project):
    run = project.run(data__eval={}, data__eval_fraction=0.3)
    assert "loss" not in run.scores() and "letters" in run.scores() and (run.path / "best").exists()


def test_the_memory_trial_sees_whole_samples(project):
    keys = {"task_options": GRPO | {"max_new_tokens": 100}, "train__max_steps": 1, "data__eval": {}}
    assert "Lowered train.max_batch_tokens" in project.run(**keys, before=faults.small_memory(500)).output


def test_ranks_that_disagree_on_a_rollout_are_refused(project):
    code = """
        import os
        from plainloop.tasks.causal_lm import CausalLM

        class Uneven(CausalLM):
            def rollout(self, model, examples, step):
                return examples[int(os.environ["RANK"]) :]
    """
    project.module("uneven", code)
    keys = {"task": "uneven.Uneven", "task_options": {}, "data__train": project.keys["data__eval"]}
    assert "same examples on every rank" in project.refusal("run", 2, **keys)


def test_the_examples_on_the_page(project):
    assert write_blocks("docs/rewards.md", project.folder) == ["checker.py", "checked.yaml", "judge.py", "best_of.py"]
    shutil.copytree(ROOT / "samples/tickets", project.folder / "samples/tickets")
    keys = {key: project.keys[key] for key in ("model__name", "threads", "report")} | {"train__max_steps": 1}
    project.keys, usual = keys | {"config": "checked.yaml"}, project.keys
    [groups] = samples_of(project.run())
    for line in (line for group in groups for line in group):
        assert line["reward"] == pytest.approx(0.2 * (len(line["text"].split()) <= 8))
    project.keys = usual
    [groups, *_] = samples_of(project.run("judged", task_options=GRPO | {"reward": "judge.brevity"}))
    assert groups[0][0]["reward"] == 1 / (1 + len(groups[0][0]["text"]))

    run = project.run("best", task="best_of.BestOf", task_options={})
    model, _ = plain.load(project.keys["model__name"])

    def loss_of_group(group):
        [line] = group
        return torch.nn.functional.nll_loss(
            log_probabilities(model, line, 1), torch.tensor(line["ids"]), reduction="sum"
        )

    plain.assert_same_training(run, plain_loop(model, samples_of(run), loss_of_group))
