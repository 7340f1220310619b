"""Programs written against the release keep working, and the folders that it wrote still open."""

import importlib
import inspect
import json
import re
import shutil
import sys
from functools import reduce

import faults
import plain
import pytest
import torch
from accelerate import Accelerator
from harness import ROOT, Job, Launch, Results, run_script, write_blocks
from scipy import stats
from test_configs_on_a_card import use_case
from test_saved_models import MODELS, rows_for
from transformers import AutoModelForSequenceClassification

from arguments import load_config
from eval_loop import evaluate
from loading.sets import load_sets
from modeling.pretrained import frozen_copy
from report import report
from running.modes import load_model
from tasks.causal_lm import CausalLM

EXAMPLES = "tests/release/examples.md"


@pytest.mark.parametrize("release", ["release", "release-2"])
def test_every_name_is_in_its_place_with_its_parameters(release):
    for line in (ROOT / "tests" / release / "names.txt").read_text().splitlines():
        module, name, listed = re.fullmatch(r"(.+):([\w.]+)(?:\((.*)\))?", line).groups()
        found = reduce(getattr, name.split("."), importlib.import_module(module))
        if listed is not None:
            old = listed.split(", ") if listed else []
            named = [p for p in inspect.signature(found).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
            now = [p.name + "=" * (p.default is not p.empty) for p in named if p.name != "self"]
            assert len(now) >= len(old) and all(b in (a, f"{a}=") for a, b in zip(old, now, strict=False)), line
            assert all(added.endswith("=") for added in now[len(old) :]), line


def test_the_metrics_on_the_extending_page(project):
    write_blocks(EXAMPLES, project.folder)
    names = [f"extra_metrics.{name}" for name in ("says_anything", "length_ratio", "entropy")]
    run = project.evaluate(processes=2, eval__metrics=names, eval__generate__max_new_tokens=6)
    model, tokenizer = plain.load(project.keys["model__name"])
    texts = [plain.generate(model, tokenizer, row, 6) for row in project.eval_rows]
    logits, _ = plain.all_logits_and_targets(model, tokenizer, project.eval_rows)
    expected = {
        "says_anything": sum(bool(text.strip()) for text in texts) / len(texts),
        "length_ratio": len("".join(texts)) / len("".join(row["completion"] for row in project.eval_rows)),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
    }
    assert {key: run.scores()[key] for key in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_task_and_the_whole_set_metric_on_the_extending_page(project, model_folder):
    write_blocks(EXAMPLES, project.folder)
    for name, rows in (("train", project.train_rows), ("eval", project.eval_rows)):
        project.write(name, scored := [{"text": row["prompt"], "score": len(row["prompt"]) / 50} for row in rows])
    project.keys |= {"config": "regression.yaml", "model__name": model_folder("bert"), "report": True}
    run = project.run(processes=2)
    model, tokenizer = plain.load(run.path / "final", AutoModelForSequenceClassification)
    predicted = torch.tensor([model(**tokenizer(row["text"], return_tensors="pt")).logits.item() for row in scored])
    wanted = torch.tensor([row["score"] for row in scored])
    assert run.scores()["loss"] == pytest.approx(((predicted - wanted) ** 2).mean().item(), abs=1e-5)
    assert run.scores()["spearman"] == pytest.approx(stats.spearmanr(predicted, wanted).statistic)
    assert "spearman" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_evaluate_inside_someone_elses_loop(project):
    write_blocks(EXAMPLES, project.folder)
    arguments = [project.keys[key] for key in ("model__name", "data__train", "data__eval")]
    output = Launch(["own_loop.py", *arguments], 2, folder=project.folder, PYTHONPATH=str(ROOT)).wait()
    printed = re.findall(r"(\d+) rows, loss ([\d.]+)", output)
    assert len(printed) == 2 and {rows for rows, _ in printed} == {"11"}
    for (_, loss), folder in ((printed[0], arguments[0]), (printed[-1], project.folder / "runs/own-loop")):
        assert float(loss) == pytest.approx(plain.loss(*plain.load(folder), project.eval_rows).item(), abs=1e-4)


def test_the_stream_on_the_data_page(project):
    write_blocks(EXAMPLES, project.folder)
    (project.folder / "configs").mkdir()
    (project.folder / "configs/causal_lm.yaml").write_text(project.config().to_yaml())
    assert Job(project.folder, 1, run_script, ["stream.py"]).wait().code == 0
    assert len(Results(project.folder / "runs/stream").losses()) == 2


def test_tasks_that_use_the_packed_layout_themselves(project):
    project.module(
        "theirs",
        """
        import torch
        from modeling.packing import pack, run_packed
        from tasks._language_model import target_tensors
        from tasks.base import Scores, sum_by_example
        from tasks.causal_lm import CausalLM

        class OwnCollate(CausalLM):
            def collate(self, examples):
                rows, spans = ([example.inputs[name] for example in examples] for name in ("input_ids", "spans"))
                tensors = pack([row[:-1] for row in rows]) | {"starts": torch.tensor([], dtype=torch.long)}
                return tensors | target_tensors(rows, spans, tensors["slots"])

        class OwnScore(CausalLM):
            def score(self, model, batch):
                states, _ = run_packed(model, batch)
                if not model.training:
                    return self.reduce(model, states, batch)
                objective, losses = self.head.train(states[batch["places"]], batch["targets"], 0.0)
                return Scores(sum_by_example(losses, batch["owners"], len(batch.examples)), objective)
        """,
    )
    expected = project.run()
    for name in ("OwnCollate", "OwnScore"):
        run = project.run(name, task=f"theirs.{name}")
        assert run.losses() == pytest.approx(expected.losses(), abs=1e-5)
        assert run.scores()["loss"] == pytest.approx(expected.scores()["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_run_folder_of_format_1_resumes_and_reports(project):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    project.keys = {"config": "run/config.yaml", "report": True}
    run = project.run("old/run", before=faults.in_folder(home))
    assert "Resuming from" in run.output and (run.path / "report.html").exists()
    assert run.losses() == pytest.approx(json.loads((home / "unbroken-losses.json").read_text()), abs=1e-4)


@pytest.mark.parametrize("name", ["finished", "lora", "classes", "lora-classes"])
@pytest.mark.slow
def test_format_1_resumes_extends_reports_and_compares(project, name):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    shutil.copytree(home / name, home / "untouched")
    (home / name / "best/notes.txt").write_text("mine")
    project.keys, at_home = {"config": f"{name}/config.yaml"}, faults.in_folder(home)
    run = project.run(f"old/{name}", before=at_home)
    assert ("Resuming from" if "lora" in name else "Nothing was changed") in run.output
    run = project.run(f"old/{name}", 2, before=at_home, train__max_steps=6, report=True)
    assert run.losses() == pytest.approx(json.loads((home / "extended-losses.json").read_text())[name], abs=1e-4)
    assert json.loads((run.path / "run.json").read_text())["format_version"] == 2 and "Report: " in run.output
    assert "loss" in report([home / "untouched", run.path], [], [])
    project.run(f"old/{name}", before=at_home, extra=["--overwrite"], train__max_steps=1)
    assert (home / name / "best/notes.txt").read_text() == "mine" and run.checkpoints() == [1]


def test_format_1_after_accidents(project):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    project.keys, at_home = {"config": "run/config.yaml"}, faults.in_folder(home)
    logged = Results(home / "finished").scores()["loss"]
    again = project.evaluate("again", before=at_home, model__name="finished/checkpoints/step-000004")
    assert again.scores()["loss"] == pytest.approx(logged, abs=1e-5)
    (home / "run/best").rename(home / "run/.best.old")  # Killed between two renames.
    assert not list(project.run("old/run", before=at_home).path.glob(".*.old"))
    shutil.rmtree(home / "finished/checkpoints")
    project.keys["config"] = "finished/config.yaml"
    assert "--overwrite" in project.refusal("old/finished", before=at_home, train__max_steps=6)


SECOND = ROOT / "tests/release-2"


def run_their_loop(flags, stop_at):
    """Their copy stands in for train.py, also where our code imports from that."""
    their_train = sys.modules["train"] = type(sys)("train")
    exec((SECOND / "their_train.py").read_text(), vars(their_train))
    if stop_at:
        faults.train = their_train
        faults.at_step(stop_at, faults.terminate)()
    sys.exit(their_train.main(flags))


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "keys"), [(1, {}), (2, {"model__lora": {"r": 2}}), (2, {"train__shard": True})])
def test_a_copy_of_the_second_releases_loop_trains_and_resumes(project, processes, keys):
    project.keys |= keys | {"eval__metrics": ["token_accuracy", "my_metrics.output_letters"], "eval__every": 2}
    project.keys |= {"eval__generate__max_new_tokens": 3}
    for stop_at, code in ((2, 143), (None, 0)):
        job = Job(project.folder, processes, run_their_loop, project.flags("theirs"), stop_at).wait()
        assert job.code == code, job.output
    assert Results(project.folder / "theirs").lines() == project.run("ours", processes).lines()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["class_weights", "distill", "dpo", "freeze", "regression", "row_weights"])
def test_a_copy_of_each_of_the_second_releases_recipes_gives_todays_run(project, model_folder, recipe):
    shutil.copytree(SECOND / "recipes", project.folder / "theirs")
    use_case(project, model_folder, recipe)
    ours = project.run("ours", train__max_steps=3)
    config = project.config()
    metrics = [name.replace("recipes.", "theirs.") for name in load_config(ours.path / "config.yaml").eval.metrics]
    theirs = project.run(task=config.task.replace("recipes.", "theirs."), eval__metrics=metrics, train__max_steps=3)
    for line, wanted in zip(theirs.lines(), ours.lines(), strict=True):
        assert line.pop("group", None) == wanted.pop("group", None)
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, abs=1e-5, nan_ok=True)


@pytest.mark.slow
def test_a_run_folder_of_format_2_goes_on_and_reports(project):
    home = shutil.copytree(ROOT / "tests/format-1", project.folder / "old", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(SECOND / "run", home / "run")
    project.keys = {"config": "run/config.yaml", "report": True, "train__max_steps": 4}
    run = project.run("old/run", before=faults.in_folder(home))
    assert "Resuming from" in run.output and "afresh." not in run.output.replace("would start afresh.", "")
    assert run.losses() == pytest.approx(json.loads((SECOND / "unbroken-losses.json").read_text()), abs=1e-4)
    assert (run.path / "report.html").exists()


OVERRIDES = {
    "CausalLM": ["hidden_states", "states", "reduce", "prompt_inputs", "start_padded", "probe", "find_fast_paths"],
    "Seq2Seq": ["hidden_states", "states", "reduce", "encode_batch", "probe", "find_fast_paths"],
    "Multimodal": ["hidden_states", "states", "reduce", "prompt_inputs", "start_padded"],
    "Classification": ["logits"],
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_a_method_that_has_moved_to_the_runner_is_still_called_where_it_is_overridden(project, model_folder, name):
    module = {"CausalLM": "causal_lm"}.get(name, name.lower())
    folder = ROOT / "samples/tiny-audio-chat" if name == "Multimodal" else model_folder(MODELS[module])
    rows = project.write("rows", rows_for(module, project))
    keys = {"model__name": str(folder), "data__train": None, "data__eval": rows, "task": module}
    config = project.config(**keys, eval__generate={"always": name != "Classification", "max_new_tokens": 3})
    ours, called = getattr(importlib.import_module(f"tasks.{module}"), name), set()

    def overriding(method):
        def override(self, model, *arguments):
            called.add(method)
            return getattr(ours, method)(self, model, *arguments)

        return override

    theirs = type("Theirs", (ours,), {method: overriding(method) for method in OVERRIDES[name]} | {"may_pack": False})
    results = []
    for task in (theirs(config), ours(config)):
        _, sets = load_sets(task)
        results.append(
            evaluate(accelerator := Accelerator(cpu=True), load_model(accelerator, task), task, sets["eval"])
        )
    assert called == set(OVERRIDES[name]) and results[0].scores == pytest.approx(results[1].scores, abs=1e-5)


def test_what_a_task_writes_into_its_old_attributes_reaches_the_runner(project, accelerator):
    class Cautious(CausalLM):
        def find_fast_paths(self, model):
            super().find_fast_paths(model)
            self.packed, self.batches_up_to = False, 0

    task = Cautious(project.config())
    second = frozen_copy(model := load_model(accelerator, task))
    for runner in (task.runner_for(model), task.runner_for(second), task.fitted_to(second)):
        assert (runner.packed, runner.batches_up_to) == (False, 0)
    assert not task.shares_starts and task.head.linear is model.lm_head
