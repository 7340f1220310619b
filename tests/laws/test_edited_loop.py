"""Ordinary edits to the loop do what they say, across a resume and on any number of processes."""

import importlib
import json
import re
import shutil
import sys

import faults
import plain
import pytest
import torch
from harness import ROOT, Job, Results, load_prepared, run_script, write_blocks

import train
from eval_loop import evaluate
from plainloop.models.load import frozen_copy

STATE = '    state = {"model": model, "optimizer": optimizer, "task": task}\n'
STEP_DONE = "            progress.step = step.number\n"
STOP_AT_2 = "            if step.number == 2 and os.path.exists('stop'):\n                os.kill(os.getpid(), 15)\n"


def edit_loop(project, *edits):
    """A user's copy of train.py. While the file `stop` exists, it gets a stop signal in step 2."""
    code = (ROOT / "train.py").read_text()
    for old, new in [*edits, (STEP_DONE, STEP_DONE + STOP_AT_2), ("import sys\n", "import os\nimport sys\n")]:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    (project.folder / "train.py").write_text(code)


def edits_in_the_docs(number):
    diff = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[number]
    for hunk in re.split(r"(?m)^@@.*\n", diff)[1:]:
        lines = hunk.splitlines(keepends=True)
        yield tuple("".join(line[1:] for line in lines if line[0] != other) for other in "+-")


def run(project, name="run", processes=1, code=0, **keys):
    job = Job(project.folder, processes, run_script, ["train.py", *project.flags(name, **keys)]).wait()
    assert job.code == code, job.output
    return Results(project.folder / name, job.output)


def resumed(project, processes=1, **keys):
    (project.folder / "stop").touch()
    assert run(project, "resumed", processes, code=143, **keys).checkpoints() == [2]
    (project.folder / "stop").unlink()
    return run(project, "resumed", processes, **keys)


def plain_average(project):
    model, tokenizer = plain.load(project.keys["model__name"])
    optimizer, average = torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0), {}

    def update(*_):
        for name, weight in model.state_dict().items():
            average[name] = 0.9 * average.get(name, weight) + 0.1 * weight

    optimizer.register_step_post_hook(update)
    plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 5, optimizer)
    model.load_state_dict(average)
    return plain.loss(model, tokenizer, project.eval_rows).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "registered", "keys"),
    [
        (1, False, {}),
        (2, False, {}),
        (2, True, {}),
        (2, False, {"train__shard": True}),
        (3, False, {"eval__shard": True}),
    ],
    ids=["one", "two", "registered", "sharded", "by layer"],
)
@pytest.mark.in_ci("registered", "by layer")
def test_the_average_in_the_docs(project, processes, registered, keys):
    project.keys |= plain.CONSTANT | keys
    through_accelerate = (', "average": average}\n', "}\n    accelerator.register_for_checkpointing(average)\n")
    edit_loop(project, *edits_in_the_docs(0), *[through_accelerate] * registered)
    result, expected = resumed(project, processes), plain_average(project)
    assert result.scores()["loss"] == pytest.approx(expected, abs=1e-4)
    assert plain.loss(*plain.load(result.path / "final"), project.eval_rows).item() == pytest.approx(expected, abs=1e-4)


STEEP = """
from plainloop.tasks.causal_lm import CausalLM

class Steep(CausalLM):
    def score(self, model, batch):
        scores = super().score(model, batch)
        scores.loss = scores.loss * (100 if batch.examples[0].seed[1:2] == (3,) else 1)
        return scores
"""


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "shard"), [(1, False), (2, False), (2, True)])
@pytest.mark.in_ci("2-True")
def test_skipping_a_spike_in_the_docs(project, processes, shard):
    """The spike is in the first step after the resume, so only a state that was restored can see it."""
    write_blocks("docs/extending.md", project.folder)
    project.module("steep", STEEP)
    project.keys |= plain.CONSTANT
    edit_loop(project, *edits_in_the_docs(1))
    result = resumed(project, processes, task="steep.Steep", train__shard=shard)

    model, tokenizer = plain.load(project.keys["model__name"])
    optimizer, skips = torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0), iter([0, 0, 1, 0, 0])
    optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad() if next(skips) else None)
    losses, _ = plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 5, optimizer)
    assert result.losses() == pytest.approx([*losses[:2], 100 * losses[2], *losses[3:]], rel=1e-4)
    assert result.output.count("Skipped a step") == 1


def test_logging_two_models_at_one_step_is_refused(project):
    line = 20 * " " + "scores = evaluate_sets(evaluator, model, data, folder, progress.step, generate)\n"
    edit_loop(project, (line, line * 2))
    assert "was already evaluated at step 0" in run(project, code=1).output


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("3", "needs the methods state_dict and load_state_dict"),
        (
            "type('A', (), {'state_dict': lambda _: {'a': config}, 'load_state_dict': id})()",
            "(plainloop.config.RunConfig)",
        ),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_before_step_1(project, part, message):
    edit_loop(project, (STATE, STATE + f"    state['mine'] = {part}\n"))
    assert message in run(project, code=1).output and not (project.folder / "run/metrics.jsonl").exists()


COUNTING = """
import torch
from plainloop.tasks.causal_lm import CausalLM

class Counting(CausalLM):
    rows = torch.zeros(())

    def score(self, model, batch):
        scores = super().score(model, batch)
        if model.training:
            scores.values["before"] = self.rows * sum(example.targets for example in batch.examples)
            self.rows = self.rows + len(batch.examples)
            scores.loss = scores.loss * (1 + self.rows / 10)
        return scores

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]
"""


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.soak
def test_a_tasks_state_is_kept_for_each_rank_and_the_memory_trial_leaves_it(project, processes):
    project.module("counting", COUNTING)
    project.keys |= {"task": "counting.Counting", "train__max_batch_tokens": 9999}
    unbroken = project.run("unbroken", processes)
    assert unbroken.lines("train")[0]["before"] == 0
    stored = torch.load(unbroken.path / "checkpoints/step-000005/state/task.pt")
    assert len(stored) == processes and sum(state["rows"] for state in stored) == 22
    project.run("run", processes, code=143, before=faults.at_step(2, faults.terminate))
    shutil.copytree(project.folder / "run", project.folder / "moved")
    assert project.run("run", processes).lines() == unbroken.lines()
    assert f"saved on {processes} processes, not 3" in project.run("moved", 3).output


def test_with_a_tasks_state_only_an_error_between_steps_saves(project):
    project.module("counting", COUNTING)
    project.keys |= {"task": "counting.Counting", "eval__every": 2}
    processes = 2
    inside = project.run("inside", processes, code=1, before=faults.at_step(3, faults.crash))
    assert inside.checkpoints() == [] and "The last checkpoint stands" in inside.output
    assert project.run("run", processes, code=1, before=faults.while_evaluating(2, faults.crash, 1)).checkpoints() == [
        2
    ]
    assert project.run("run", processes).lines() == project.run("unbroken", processes).lines()


def test_evaluating_a_second_model_leaves_dpos_reference_alone(project, accelerator):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "a"} for row in project.eval_rows]
    task, _, sets = project.load(task="recipes.dpo.Preference", data__train=None, data__eval=project.write("p", rows))
    model = load_prepared(accelerator, task)
    reference = task.reference
    model.lm_head.weight.data *= 1.5
    first, copy, again = (
        evaluate(accelerator, m, task, sets["eval"]).scores for m in (model, frozen_copy(model), model)
    )
    assert task.reference is reference and first["margin"] != 0 and first == again == pytest.approx(copy)


def test_a_second_model_gets_every_metric_and_its_own_text(project, accelerator, model_folder):
    task, _, sets = project.load(eval__metrics=["token_accuracy"], eval__generate={"always": True, "max_new_tokens": 4})
    load_prepared(accelerator, task)
    other, _ = plain.load(model_folder("gemma2"))
    scores = evaluate(accelerator, other, task, sets["eval"], file := project.folder / "other.jsonl").scores
    keys = {"model__name": model_folder("gemma2"), "eval__generate": {"always": True, "max_new_tokens": 4}}
    alone = project.evaluate(**keys)
    assert scores == pytest.approx({key: alone.scores()[key] for key in ("loss", "token_accuracy", "cut_off")})
    assert [line["prediction"] for line in map(json.loads, file.read_text().splitlines())] == alone.texts()


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_a_part_that_is_kept_in_evaluation_mode_stays_so(project, model_folder, processes):
    """All dropout is in that part, so the run must be the one without dropout."""
    expected = project.run("plain", model__name=model_folder("gpt2")).losses()
    edit_loop(project, (STATE, STATE + "    model.transformer.h.eval()\n"))
    result = run(project, processes=processes, model__name=model_folder("gpt2", resid_pdrop=0.5), eval__every=2)
    assert result.losses() == pytest.approx(expected, abs=1e-4)


MASKING = """
import random, numpy, torch
from plainloop.tasks.causal_lm import CausalLM

class Masking(CausalLM):
    def collate(self, examples):
        tensors = super().collate(examples)
        ids = tensors["input_ids"]
        ids[torch.rand(ids.shape) < 0.2] = random.randrange(9) + numpy.random.randint(9)
        return tensors
"""


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (2, 1)])
@pytest.mark.in_ci("2-1")
def test_what_collate_draws_survives_a_resume_and_is_alike_in_every_evaluation(project, processes, workers):
    project.module("masking", MASKING)
    project.keys |= {"task": "masking.Masking", "train__lr": 0, "eval__every": 2, "train__batch_size": 22}
    project.keys |= {"train__epochs": 4}
    unbroken = project.run("unbroken", processes)
    assert len({line["loss"] for line in unbroken.lines("eval")}) == 1
    assert len({round(loss, 4) for loss in unbroken.losses()}) == 4  # The same rows, with other masks.
    project.run("run", processes, code=143, before=faults.at_step(2, faults.terminate), data__workers=workers)
    assert project.run("run", processes, data__workers=workers).lines() == unbroken.lines()


def test_an_examples_own_generator_draws_alike_on_any_split(project):
    write_blocks("docs/extending.md", project.folder)
    one, two = project.run("one", task="noisy.Noisy"), project.run("two", 2, task="noisy.Noisy", **SMALL_BATCHES)
    assert [line["loss"] for line in two.lines()] == pytest.approx([line["loss"] for line in one.lines()], abs=1e-4)
    clean = project.run("clean")
    assert one.losses()[0] != pytest.approx(clean.losses()[0], abs=1e-3) and one.lines()[0] == clean.lines()[0]


SMALL_BATCHES = {"train__max_batch_tokens": 50, "eval__max_batch_tokens": 50}
OWN_TASK = """
from plainloop.tasks.causal_lm import CausalLM

def copies():
    return {}

class Mine(CausalLM):
    def encode(self, fields):
        return super().encode(fields) * copies()

def train(
"""


def test_a_task_that_is_defined_in_train_py_gets_new_tokens_after_an_edit(project):
    for copies in (1, 2):
        edit_loop(project, ("def train(\n", OWN_TASK.format(copies)), ("= load_task(", "= Mine("))
        assert len(run(project, f"run-{copies}", train__batch_size=22).losses()) == copies


MAP = "COPIES = {}\ndef repeat(row):\n    return [row] * COPIES"


def rows_of(project, name):
    return len(project.load(data__train={"path": "train.jsonl", "map": name}, data__eval={})[1])


def edit_a_map_that_is_loaded(project):
    counts = [rows_of(project, "mapping.repeat")]
    project.module("mapping", MAP.format(2))
    counts.append(rows_of(project, "mapping.repeat"))  # Python still runs the old one.
    importlib.reload(sys.modules["mapping"])
    counts.append(rows_of(project, "mapping.repeat"))
    project.module("mapping", MAP.format(3))
    return [*counts, rows_of(project, "mapping.repeat")]


def define_a_map_twice(project):
    notebook = sys.modules["notebook"] = type(sys)("notebook")
    counts = []
    for copies in (1, 2):
        exec(MAP.format(copies), vars(notebook))
        counts.append(rows_of(project, "notebook.repeat"))
    return counts


def test_a_map_that_a_running_interpreter_has_loaded_or_defined_leaves_no_stale_tokens(project):
    project.module("mapping", MAP.format(1))
    assert Job(project.folder, 1, edit_a_map_that_is_loaded, project).values == [[22, 22, 44, 44]]
    assert Job(project.folder, 1, rows_of, project, "mapping.repeat").values == [66]
    assert Job(project.folder, 1, define_a_map_twice, project).values == [[22, 44]]


def train_on_rows_from_python(project):
    return train.train(project.config(data__train=None, train__max_steps=1), train_rows=project.train_rows)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_rows_from_python_keep_the_router_loss(project, model_folder, processes):
    project.keys |= {"model__name": model_folder("mixtral", output_router_logits=True), "train__batch_size": 22}
    assert Job(project.folder, processes, train_on_rows_from_python, project).values == [0] * processes
    [line], [expected] = Results(project.folder / "run").lines("train"), project.run("file").lines("train")
    assert line["router_loss"] == pytest.approx(expected["router_loss"], rel=1e-4)


@pytest.mark.parametrize("processes", [1, 2])
def test_pass_at_counts_rows_with_no_reference_unless_its_checker_reads_one(project, processes):
    checkers = """
        from metrics import pass_at
        is_even = pass_at(2, lambda record: len(record.prediction) % 2 == 0)
        is_longer = pass_at(2, lambda record: len(record.prediction) > len(record.reference or ""))
    """
    project.module("checkers", checkers)
    project.write("eval", [{"prompt": row["prompt"]} for row in project.eval_rows[:8]] + project.eval_rows[8:])
    generate = {"samples": 2, "temperature": 1, "max_new_tokens": 3}
    result = project.evaluate(
        "run", processes, eval__metrics=["checkers.is_even", "checkers.is_longer"], eval__generate=generate
    )
    lines = result.predictions()
    assert result.scores()["is_even"] == sum(any(len(t) % 2 == 0 for t in line["samples"]) for line in lines) / 11
    assert ["is_longer" in line["counts"] for line in lines] == [False] * 8 + [True] * 3


def test_a_metric_that_reads_text_on_some_rows_counts_no_row_that_got_none(project):
    project.module("late", "def letters(record):\n    return len(record.prediction) if record.index in (1, 9) else 7")
    project.keys |= {"eval__metrics": ["late.letters"], "eval__every": 2, "eval__generate__every": 100}
    result = project.run(eval__generate__max_rows=4, eval__generate__max_new_tokens=3)
    assert ["letters" in line for line in result.lines("eval")] == [True, False, False, True]
    assert result.scores()["letters"] == (3 * 7 + len(result.texts()[1])) / 4


def test_a_metric_that_says_it_needs_no_text_and_reads_it_is_refused(project):
    project.module("liar", "from metrics import without_text\nletters = without_text(lambda r: len(r.prediction))")
    assert "marked as `without_text`" in project.refusal(eval__metrics=["liar.letters"])


@pytest.mark.parametrize("predictions", ["[]", "['a'] * (len(batch.examples) - 1)", "scores.loss[1:]"])
def test_too_few_predictions_are_refused(project, predictions):
    code = f"""
        from plainloop.tasks.causal_lm import CausalLM

        class Short(CausalLM):
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.predictions = {predictions}
                return scores
    """
    project.module("short", code)
    assert "scores.predictions must hold one value for each example" in project.refusal(task="short.Short")
