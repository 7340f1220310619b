"""The obvious changes that a user makes do what they say."""

import json
import shutil

import faults
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
from harness import ROOT, Launch, Results

import train

TASK = """
import dataclasses, torch
from transformers import AutoModelForCausalLM
from plainloop.tasks.causal_lm import CausalLM

class Mine(CausalLM):
    def score(self, model, batch):
        scores = super().score(model, batch)
        if model.training:
            {}
        return scores
"""


def edit(project, *lines):
    project.module("mine", TASK.format("\n            ".join(lines)))
    project.keys |= plain.CONSTANT | {"task": "mine.Mine"}


def per_target(project, function):
    """A plain loop on the sum over rows of `function(logits, targets, row)`, divided by the number of targets."""
    model, tokenizer = plain.load(project.keys["model__name"])

    def loss_of(rows):
        triples = [(*plain.logits_and_targets(model, tokenizer, row), row) for row in rows]
        return sum(function(*triple) for triple in triples) / sum(len(targets) for _, targets, _ in triples)

    return plain.train(project, model, loss_of, 5, task="causal_lm")


WEIGHTS = 'scores.loss.new_tensor([len(example.row["prompt"]) / 30 for example in batch.examples])'


@pytest.mark.parametrize(
    "line",
    [
        f"scores.loss = scores.loss * {WEIGHTS}",
        f"scores.loss *= {WEIGHTS}",
        f"scores = dataclasses.replace(scores, loss=scores.loss * {WEIGHTS})",
    ],
)
def test_a_loss_scaled_by_a_column_of_the_row(project, line):
    edit(project, line)
    expected = per_target(project, lambda *t: F.cross_entropy(*t[:2], reduction="sum") * len(t[2]["prompt"]) / 30)
    plain.assert_same_training(project.run(), expected)


def test_an_objective_of_the_loss_and_another_term_trains_both_and_logs_all(project):
    edit(
        project,
        "square = scores.map_logits(lambda logits: logits.logsumexp(-1) ** 2) / 10",
        "scores.objective = scores.loss.sum() + square.sum()",
        'scores.values |= {"square": scores.sum_by_example(square), "lr": [1] * len(batch.examples)}',
    )
    losses, norms = per_target(
        project, lambda *t: F.cross_entropy(*t[:2], reduction="sum") + (t[0].logsumexp(-1) ** 2).sum() / 10
    )
    lines = project.run(processes=3, train__max_batch_tokens=50).lines("train")
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    assert [line["objective"] for line in lines] == pytest.approx(losses, abs=1e-4)
    assert [line["loss"] + line["square"] for line in lines] == pytest.approx(losses, abs=1e-4)
    assert lines[0]["lr"] == 0.003 and lines[0]["own_lr"] > 0


def test_a_teacher_called_on_the_batch_gets_ordinary_rows(project, model_folder):
    edit(
        project,
        f"teacher = AutoModelForCausalLM.from_pretrained({model_folder('qwen3')!r}).requires_grad_(False)",
        'logits = teacher(batch["input_ids"]).logits.flatten(0, 1)[batch["places"]]',
        'scores.values["called"] = torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="sum")',
        'scores.values["scored"] = super().score(teacher, batch).loss',
    )
    [line] = project.run(train__batch_size=22).lines("train")
    expected = plain.loss(*plain.load(model_folder("qwen3")), project.train_rows).item()
    assert (line["called"], line["scored"]) == pytest.approx((expected, expected), abs=1e-5)


@pytest.mark.parametrize("change", ['batch["input_ids"][0, 1] = 9', 'batch["attention_mask"][0, 1] = 0'])
def test_a_change_to_a_token_that_rows_share_reaches_the_model(project, change):
    edit(
        project,
        change,
        "scores = super().score(model, batch)",
        'logits = model(batch["input_ids"], batch["attention_mask"]).logits.flatten(0, 1)[batch["places"]]',
        'scores.values["whole"] = torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="sum")',
    )
    lines = project.run().lines("train")
    assert [line["loss"] for line in lines] == pytest.approx([line["whole"] for line in lines], abs=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [("scores.loss = scores.loss.mean()", "one loss for each"), ("scores.loss = scores.loss.detach()", "no gradient")],
)
def test_a_loss_that_cannot_be_right_is_refused(project, line, message):
    edit(project, line)
    assert message in project.refusal()


def test_a_parameter_outside_the_model_gets_a_note(project):
    edit(project, "scores.loss = scores.loss * torch.nn.Parameter(torch.ones(()))")
    assert project.run().output.count("1 parameters outside the model") == 1


def make_sgd(model, options, head_rate=0.5):
    head, body = list(model.lm_head.parameters()), list(model.model.parameters())
    return torch.optim.SGD([{"params": body}, {"params": head, "lr": head_rate}], lr=options.lr, momentum=0.9)


def use_sgd():
    train.make_optimizer = make_sgd


def use_sgd_and_stop():
    use_sgd()
    faults.at_step(2, faults.terminate)()


def use_sgd_with_a_still_head():
    train.make_optimizer = lambda model, options: make_sgd(model, options, 0.0)


def test_another_optimizer_with_a_rate_for_each_group_follows_the_schedule_across_a_resume(project):
    project.keys |= {"train__warmup": 0, "train__lr": 0.05}
    project.run(code=143, before=use_sgd_and_stop)
    for name in ("edited", "other"):
        shutil.copytree(project.folder / "run", project.folder / name)
    model, tokenizer = plain.load(project.keys["model__name"])
    optimizer = make_sgd(model, project.config().train)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 5)

    def loss_of(rows):
        if optimizer.state:
            schedule.step()
        return plain.loss(model, tokenizer, rows)

    plain.assert_same_training(project.run(before=use_sgd), plain.train(project, model, loss_of, 5, optimizer))
    edited = project.run("edited", before=use_sgd_with_a_still_head)
    assert edited.weights()["lm_head.weight"].equal(edited.weights("checkpoints/step-000002")["lm_head.weight"])
    assert "its state starts afresh" in project.run("other").output


OPTIONS = """
from dataclasses import dataclass
import helper
from plainloop.tasks.causal_lm import CausalLM

class Mine(CausalLM):
    @dataclass
    class Options:
        copies: int = 1
        rate: float = 0.5

    def encode(self, fields):
        import late
        return super().encode(fields) * self.options.copies * helper.COPIES * late.COPIES
"""


@pytest.fixture
def own_task(project):
    project.module("mine", OPTIONS)
    project.module("helper", "COPIES = 1")
    project.module("late", "COPIES = 1")
    project.module("judge", "def letters(record):\n    return len(record.row['prompt'])")
    project.keys |= {"task": "mine.Mine", "eval__metrics": ["judge.letters"]}


def test_task_options_are_typed(project, own_task):
    assert "Unknown key 'task_options.copis'" in project.refusal(task_options={"copis": 2})
    assert "task_options.copies takes int, but got many" in project.refusal(task_options={"copies": "many"})
    assert "the task causal_lm has none" in project.refusal(task="causal_lm", task_options={"copies": 2})
    run = project.run(task_options={"copies": 2}, extra=["--task_options.rate", "1e-3"])
    assert "copies: 2\n  rate: 0.001" in (run.path / "config.yaml").read_text()


def test_the_token_cache_does_not_outlive_an_edit_or_an_option(project, own_task):
    def examples(**keys):
        return project.run(extra=["--check"], train__batch_size=1, **keys).output.split()[-5]

    assert (examples(), examples(task_options={"copies": 2})) == ("22", "44")
    project.module("helper", "COPIES = 3")
    assert examples() == "66"
    project.module("late", "COPIES = 2")
    assert examples() == "132"


def test_a_finished_run_is_not_passed_off_as_the_result_of_changed_code(project, own_task):
    run = project.run()
    before = run.snapshot()
    project.module("helper", '"""Words alone."""\nCOPIES = (1)  # No change.')
    assert "Nothing was changed" in project.run().output
    for name in ("helper", "late", "judge"):
        original = (project.folder / f"{name}.py").read_text()
        project.module(name, original + "\nMORE = 1")
        message = project.refusal()
        assert f"{name}.py" in message and "--overwrite" in message and run.snapshot() == before
        project.module(name, original)
    project.module("judge", "def letters(record):\n    return 7")
    assert project.run(extra=["--overwrite"]).scores()["letters"] == 7
    assert "Nothing was changed" in project.run().output


@pytest.mark.soak
def test_going_on_under_changed_code_is_said_and_recorded(project, own_task):
    project.run(code=143, before=faults.at_step(2, faults.terminate))
    project.module("helper", "COPIES = 1 + 0")
    assert "the code has changed since step 2" in project.run().output
    project.module("helper", "COPIES = 0 + 1")
    run = project.run(train__epochs=2, report=True)
    changes = json.loads((run.path / "run.json").read_text())["code_changes"]
    assert changes == [{"from_step": step, "files": [str(project.folder / "helper.py")]} for step in (3, 6)]
    assert "From step 3, run ran under changed code" in (run.path / "report.html").read_text()


@pytest.mark.soak
def test_an_edit_to_the_loop_itself_counts(project):
    shutil.copy(ROOT / "train.py", script := project.folder / "train.py")
    Launch(["train.py", *project.flags()], folder=project.folder, PYTHONPATH=str(ROOT)).wait()
    script.write_text(script.read_text().replace("total * scale", "2 * total * scale"))
    assert str(script) in project.refusal()


def test_other_base_weights_are_another_run(project):
    project.keys["model__name"] = str(shutil.copytree(project.keys["model__name"], project.folder / "model"))
    project.run("finished")
    project.run(code=143, before=faults.at_step(2, faults.terminate))
    tiny.save_model(project.folder / "model", "llama", initializer_range=0.2)
    for name in ("finished", "run"):
        assert "model' (model.safetensors)" in project.refusal(name)
    assert Results(project.folder / "run").checkpoints() == [2]


READERS = """
from dataclasses import asdict
from functools import partial
from metrics import Metric, per_token, without_text

def _length(record, name="prediction"):
    return len(getattr(record, name))

def in_a_helper(record):
    return _length(record)

def in_a_generator(record):
    return sum(len(record.prediction) for _ in range(1))

def as_a_dict(record):
    return len(asdict(record)["prediction"])

def by_vars(record):
    return len(vars(record)["prediction"])

def forgiving(record):
    try:
        return len(record.prediction)
    except:
        return 0

def on_the_last_row(record):
    return len(record.prediction) if record.index == 10 else 0

def compared(record):
    return len(record.reference) + len(record.prediction)

@without_text
def never(record):
    return len(record.row.get("prediction", "")) if record.index < 100 else record.prediction

bound = partial(_length, name="prediction")
undeclared = Metric(lambda record: {"sum": len(record.prediction), "n": 1}, lambda sums: sums["sum"] / sums["n"])
top = per_token(lambda logits, targets: logits.max(-1).values)
bottom = per_token(lambda logits, targets: logits.min(-1).values)

@per_token
def token_accuracy(logits, targets):
    return targets

mean_target = token_accuracy
typo = Metric(lambda record: {"sum": 1}, lambda sums: sums["summ"])
needs_every_row = Metric(lambda record: {"last": int(record.index == 10)}, lambda sums: 1 / sums["last"])

def broken(record):
    return record.row["missing"]
"""


@pytest.mark.parametrize(
    "name",
    ["in_a_helper", "in_a_generator", "as_a_dict", "by_vars", "forgiving", "bound", "undeclared", "on_the_last_row"],
)
def test_a_metric_gets_the_prediction_however_it_reads_it(project, name):
    project.module("readers", READERS)
    last_only = name == "on_the_last_row"
    run = project.evaluate(processes=1 + last_only, eval__metrics=[f"readers.{name}"], eval__generate__max_new_tokens=4)
    model, tokenizer = plain.load(project.keys["model__name"])
    lengths = [len(plain.generate(model, tokenizer, row, 4)) for row in project.eval_rows]
    assert run.scores()[name] == pytest.approx(sum(lengths[10 * last_only :]) / 11)


def test_a_metric_costs_no_text_if_it_says_so_and_skips_rows_that_lack_what_it_does(project):
    project.module("readers", READERS)
    assert project.evaluate(eval__metrics=["readers.never"]).texts() == [None] * 11
    project.write("eval", [{"prompt": "a cat"}, {"prompt": "a dog", "completion": "ran"}])
    run = project.evaluate("mixed", eval__metrics=["readers.in_a_helper", "readers.compared"])
    assert run.scores()["in_a_helper"] == len("".join(run.texts())) / 2
    assert run.scores()["compared"] == len(run.texts()[1]) + 3


def test_per_token_metrics_whose_functions_share_a_name_stay_apart(project):
    project.module("readers", READERS)
    names = ["token_accuracy", *(f"readers.{name}" for name in ("top", "bottom", "mean_target"))]
    scores = project.evaluate(eval__metrics=names).scores()
    logits, targets = plain.all_logits_and_targets(*plain.load(project.keys["model__name"]), project.eval_rows)
    expected = {"top": logits.max(-1).values, "bottom": logits.min(-1).values, "mean_target": targets}
    for name, values in (expected | {"token_accuracy": logits.argmax(-1) == targets}).items():
        assert scores[name] == pytest.approx(values.float().mean().item(), rel=1e-5)


def test_every_metric_is_tried_before_step_1(project):
    project.module("readers", READERS)
    project.write("eval", [*project.eval_rows, {"prompt": "a", "completion": "b", "kind": "rare"}])
    project.keys |= {"eval__on_start": False, "eval__group_by": ["kind"]}
    message = project.refusal(processes=2, eval__metrics_for={"kind=rare": ["readers.broken"]})
    assert "'broken' failed on" in message and "line 12: KeyError: 'missing'" in message and "readers.py" in message
    assert "'typo' failed on the summed counts" in project.refusal(eval__metrics=["readers.typo"])
    assert not (project.folder / "run/metrics.jsonl").exists()
    assert project.run(eval__metrics=["readers.needs_every_row"], eval__group_by=[]).scores()["needs_every_row"] == 1
