"""Each recipe against a plain loop on whole logits."""

import json

import datasets
import faults
import plain
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT, load_prepared, watch_calls
from plain import check_every_split
from scipy import stats
from task_rows import classifier, use

from plainloop.arguments import load_config
from plainloop.batch import Batch
from plainloop.config import Given
from plainloop.data.order import step_examples
from plainloop.tasks import load_task_class


@pytest.fixture
def project(project):
    project.keys |= plain.CONSTANT
    return project


@pytest.mark.soak
def test_row_weights(project):
    use(project, [row | {"weight": n % 4 / 2} for n, row in enumerate(project.train_rows)])
    project.keys["task"] = "recipes.row_weights.RowWeights"
    model, tokenizer = plain.load(project.keys["model__name"])

    def loss_of(rows):
        pairs = [plain.logits_and_targets(model, tokenizer, row) for row in rows]
        sums = [F.cross_entropy(*pair, reduction="sum") * row["weight"] for pair, row in zip(pairs, rows, strict=True)]
        return sum(sums) / sum(len(targets) for _, targets in pairs)

    run = check_every_split(project, model, loss_of)
    assert run.scores()["loss"] == pytest.approx(plain.loss(model, tokenizer, project.train_rows[:11]).item(), abs=1e-4)
    project.write("train", [project.train_rows[0] | {"weight": "heavy"}])
    assert "line 1: 'weight' must be a number" in project.refusal()


def test_class_weights(project, model_folder):
    use(project, [{"text": row["prompt"], "label": row["kind"]} for row in project.train_rows])
    project.keys |= {"task": "recipes.class_weights.ClassWeights", "task_options": {"weights": {"a": 4, "c": 0.5}}}
    model, logits_of = classifier(project, model_folder, id2label=dict(enumerate("abc")))

    def loss_of(rows):
        labels = torch.tensor(["abc".index(row["label"]) for row in rows])
        return F.cross_entropy(logits_of(rows), labels, torch.tensor([4, 1, 0.5]), reduction="sum") / len(rows)

    check_every_split(project, model, loss_of)
    assert "'d' is not one of the classes a, b, c" in project.refusal(task_options={"weights": {"d": 2}})


@pytest.mark.soak
def test_regression(project, model_folder):
    use(project, [{"text": row["prompt"], "score": len(row["prompt"]) / 50} for row in project.train_rows])
    project.keys["task"] = "recipes.regression.Regression"
    model, logits_of = classifier(project, model_folder, num_labels=1)
    run = check_every_split(
        project, model, lambda rows: F.mse_loss(logits_of(rows)[:, 0], torch.tensor([row["score"] for row in rows]))
    )
    rows = project.train_rows[:11]
    expected = stats.spearmanr(logits_of(rows)[:, 0].tolist(), [row["score"] for row in rows]).statistic
    assert run.scores()["spearman"] == pytest.approx(expected)


def test_frozen_layers_and_a_rate_for_each_group(project):
    options = {"frozen": ["*.embed_tokens.*", "*.layers.0.*"], "rates": {"lm_head.*": 0.02}}
    project.keys |= {"task": "recipes.freeze.Freeze", "task_options": options}
    model, tokenizer = plain.load(project.keys["model__name"])
    for part in (model.model.embed_tokens, model.model.layers[0]):
        part.requires_grad_(False)
    rest = [*model.model.layers[1].parameters(), *model.model.norm.parameters()]
    groups = [{"params": rest}, {"params": model.lm_head.parameters(), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, lr=0.003, weight_decay=0)
    run = check_every_split(project, model, lambda rows: plain.loss(model, tokenizer, rows), optimizer)
    assert run.weights()["model.embed_tokens.weight"].equal(model.model.embed_tokens.weight)
    assert "'layer.0' matches no parameter" in project.refusal(task_options={"frozen": ["layer.0"]})


@pytest.mark.parametrize(("kind", "share"), [("qwen3", 0), ("mamba", 0.25)])
@pytest.mark.slow
@pytest.mark.in_ci("qwen3-0")
def test_distillation(project, model_folder, kind, share):
    """The second teacher has another width than the student, and cannot be packed."""
    options = {"teacher": model_folder(kind)} | ({"cross_entropy": share} if share else {})
    project.keys |= {"task": "recipes.distill.Distill", "task_options": options}
    (model, tokenizer), (teacher, _) = plain.load(project.keys["model__name"]), plain.load(options["teacher"])

    def kl_of(rows):
        student, taught = (plain.all_logits_and_targets(m, tokenizer, rows)[0] for m in (model, teacher))
        return F.kl_div(student.log_softmax(-1), taught.detach().softmax(-1), reduction="batchmean")

    first = plain.train(project, model, kl_of, 1, torch.optim.SGD(model.parameters(), lr=0))[0][0]
    run = check_every_split(
        project, model, lambda rows: (1 - share) * kl_of(rows) + share * plain.loss(model, tokenizer, rows)
    )
    assert run.lines("train")[0]["kl"] == pytest.approx(first, abs=1e-4)
    assert run.scores()["kl"] == pytest.approx(kl_of(project.eval_rows).item(), abs=1e-4)


def test_a_teacher_with_another_vocabulary_is_refused(project):
    project.keys["task"] = "recipes.distill.Distill"
    options = {"teacher": str(ROOT / "samples/tiny-audio-chat")}
    assert "has another vocabulary" in project.refusal(task_options=options, extra=["--check"])
    assert "needs task_options.teacher" in project.refusal()


def margins(model, reference, tokenizer, rows):
    def log_prob(scorer, row, role):
        pair = plain.logits_and_targets(scorer, tokenizer, {"prompt": row["prompt"], "completion": row[role]})
        return -F.cross_entropy(*pair, reduction="sum")

    def gain(row, role):
        return log_prob(model, row, role) - log_prob(reference, row, role).detach()

    return torch.stack([0.2 * (gain(row, "chosen") - gain(row, "rejected")) for row in rows])


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.slow
@pytest.mark.in_ci("llama")
def test_dpo(project, pairs, model_folder, kind):
    project.keys |= {"model__name": model_folder(kind), "eval__group_by": ["kind"]}
    (model, tokenizer), (reference, _) = plain.load(model_folder(kind)), plain.load(model_folder(kind))
    run = check_every_split(
        project, model, lambda rows: -F.logsigmoid(margins(model, reference, tokenizer, rows)).mean()
    )
    found = margins(model, reference, tokenizer, [row for row in pairs[:11] if row["kind"] == "a"])
    scores = run.scores(kind="a")
    assert scores["margin"] == pytest.approx(found.mean().item(), abs=1e-4) and scores["examples"] == len(found)
    assert scores["preference_accuracy"] == pytest.approx((found > 0).float().mean().item())


def test_dpo_equals_trl_on_the_same_tokens(project, pairs):
    import trl

    from benchmarks.peers import preference_rows, preference_trainer

    project.keys |= {"train__max_steps": 4}
    run, (task, data, _) = project.run(), project.load()
    examples = [
        example for _, step in zip(range(4), step_examples(task.config, data, 0), strict=False) for example in step
    ]
    settings = {
        "max_steps": 4,
        "learning_rate": 0.001,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "beta": 0.2,
    }
    settings |= {"per_device_train_batch_size": 5, "train_sampling_strategy": "sequential", "save_strategy": "no"}
    settings = trl.DPOConfig(str(project.folder / "trl"), bf16=False, use_cpu=True, report_to=[], **settings)
    (model, tokenizer), (reference, _) = (
        plain.load(project.keys["model__name"]),
        plain.load(project.keys["model__name"]),
    )
    tokenizer.pad_token = tokenizer.eos_token
    rows = datasets.Dataset.from_list(preference_rows(examples))
    trainer = preference_trainer(model, reference, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    plain.assert_same_training(run, ([line["loss"] for line in lines], [line["grad_norm"] for line in lines]))
    assert [line["margin"] for line in run.lines("train")] == pytest.approx(
        [n["rewards/margins"] for n in lines], abs=1e-4
    )


@pytest.mark.soak
@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}, "model__add_tokens": ["<mark>"]}])
def test_the_dpo_reference_is_the_first_model_after_a_resume_too(project, pairs, keys):
    project.keys |= keys | {"report": True}
    project.run(code=143, before=faults.at_step(3, faults.terminate))
    resumed = project.run()
    assert resumed.lines() == project.run("unbroken", report=False).lines() and resumed.scores()["margin"] > 0
    verdicts = json.loads((resumed.path / "report.json").read_text())["overall"]
    assert {line["metric"] for line in verdicts if line["low"] < line["high"]} >= {"margin", "loss"}


def test_dpo_under_lora_holds_no_second_model_and_computes_a_prompt_once(project, pairs, accelerator):
    task, data, _ = project.load(model__lora={"r": 2})
    model, example = load_prepared(accelerator, task), next(iter(data))
    shared = set(task.reference.parameters()) & set(model.parameters())
    assert shared == {parameter for name, parameter in model.named_parameters() if "lora" not in name}
    calls = watch_calls(model.get_input_embeddings())
    task.score(model, Batch([example], task.collate([example])))
    answers = [len(task.tokenizer(pairs[0][role])["input_ids"]) for role in ("chosen", "rejected")]
    assert calls[0][0].numel() <= len(plain.prompt_ids(task.tokenizer, pairs[0])) + sum(answers)


def test_pairs_written_as_messages_give_the_same_tokens(project, pairs):
    user, chosen, rejected = (
        {"role": r, "content": c} for r, c in (("user", "a"), ("assistant", "cat"), ("assistant", "dog"))
    )
    shapes = [
        {"prompt": "a", "chosen": "cat", "rejected": "dog"},
        {"prompt": [user], "chosen": [chosen], "rejected": [rejected]},
        {"prompt": "a", "chosen": [user, chosen], "rejected": [user, rejected]},
        {"chosen": [user, chosen], "rejected": [user, rejected]},
    ]
    task, data, _ = project.load(data__train=project.write("shapes", shapes))
    [shown] = {task.show(example) for example in data}
    assert len(data) == 4 and "[[cat<|im_end|>]]" in shown and "[[dog<|im_end|>]]" in shown


def test_each_recipe_is_short_and_has_a_config():
    for file in (ROOT / "recipes").glob("[!_]*.py"):
        config = load_config(ROOT / f"configs/{file.stem}.yaml")
        assert load_task_class(config.task, Given()).__module__ == f"recipes.{file.stem}"
        assert len(file.read_text().splitlines()) < (150 if file.stem in ("embedding", "question_answering") else 105)
