"""The laws hold for every pair of features: another split agrees, a resume equals the unbroken run, and each saved
folder gives its logged score. A pair that cannot work is refused before step 1."""

import json
import random
from itertools import combinations, product
from pathlib import Path

import faults
import gpus
import pytest
from cases import CONFIGS, use_calmer_model, use_case
from harness import Job, Results

import train
from plainloop.config import Given
from plainloop.tasks import load_task_class

FEATURES = {
    "config": list(CONFIGS),
    "adapter": [None, "lora", "qlora"],
    "output": [None, "generation", "samples", "choices"],
    "precision": ["fp32", "bf16"],
    "processes": [1, 2],
    **{name: [False, True] for name in ("frozen", "shard", "checkpointing", "tokens", "stream", "mix", "map")},
}
OWN_CODE = """
import random
from {module} import {name}

class Frozen({name}):
    def load_model(self, *arguments):
        model = super().load_model(*arguments)
        for parameter in [p for p in model.parameters() if p.requires_grad][:2]:
            parameter.requires_grad = False
        return model

def drawing(row):
    return row | {{"draw": random.random()}}
"""


def refusal(case):
    """The words that a case must be refused with, if any."""
    task = load_task_class(CONFIGS[case["config"]].task, Given())
    if case["adapter"] == "qlora" and case["shard"]:
        return "cannot share out quantized weights"
    if case["tokens"] and "teacher" in CONFIGS[case["config"]].task_options:
        return "has another vocabulary"
    if case["tokens"] and not task.has_tokenizer:
        return "has no tokenizer"
    if case["output"] == "samples" and not hasattr(task, "generate"):
        return "does not fit the task"
    if case["output"] and ("choices" if case["output"] == "choices" else "text") not in task.produces:
        return "does not fit the task"
    return None


def pairs_in(case):
    return set(combinations(case.items(), 2))


def make_cases():
    """A refused pair gets a case of its own, so that it hides no other pair."""
    generator, plainest = random.Random(0), {name: values[0] for name, values in FEATURES.items()}
    cases, missing = [], []
    for one, other in combinations(FEATURES, 2):
        for values in product(FEATURES[one], FEATURES[other]):
            pair = tuple(zip((one, other), values, strict=True))
            if refusal(plainest | dict(pair)):
                cases.append(plainest | dict(pair))
            else:
                missing.append(pair)
    while missing:
        drawn = [{name: generator.choice(values) for name, values in FEATURES.items()} for _ in range(60)]
        drawn.append(plainest)
        possible = [case for case in (other | dict(missing[0]) for other in drawn) if not refusal(case)]
        uncovered = set(missing)
        cases.append(max(possible, key=lambda case: len(pairs_in(case) & uncovered)))
        covered = pairs_in(cases[-1])
        missing = [pair for pair in missing if pair not in covered]
    return cases


def name_of(case):
    return "-".join(name if value is True else str(value) for name, value in case.items() if value)


def every(part, cases):
    """CI runs each `part`-th case."""
    marks = [[pytest.mark.slow] + [pytest.mark.soak] * bool(number % part) for number in range(len(cases))]
    return [pytest.param(case, id=name_of(case), marks=mark) for case, mark in zip(cases, marks, strict=True)]


ALL = make_cases()


def test_the_cases_hold_every_pair():
    covered = set().union(*map(pairs_in, ALL))
    assert len(covered) == sum(len(one) * len(other) for one, other in combinations(FEATURES.values(), 2))


def set_up(project, model_folder, case):
    use_case(project, model_folder, case["config"])
    if (case["config"], case["precision"]) == ("dpo", "bf16"):
        use_calmer_model(project, model_folder)
    config, keys = CONFIGS[case["config"]], project.keys
    task = load_task_class(config.task, Given())
    project.module("own", OWN_CODE.format(module=task.__module__, name=task.__name__))
    keys |= {"train__max_steps": 3, "train__lr": 1e-3, "data__workers": 0, "precision": case["precision"]}
    keys |= {"train__shard": case["shard"], "train__gradient_checkpointing": case["checkpointing"]}
    keys |= {"eval__shard": True} if case["shard"] and case["checkpointing"] else {}
    keys |= {"eval__every": 2, "checkpoint__every": 2, "model__lora": None}
    if case["adapter"]:
        keys["model__lora"] = {"r": 2, "merge": True}
    if case["adapter"] == "qlora":
        keys["model__quantize"] = "nf4"
    if case["frozen"]:
        keys["task"] = "own.Frozen"
    if case["tokens"]:
        keys["model__add_tokens"] = ["My", "the "]

    own = {"map": "own.drawing"} if case["map"] else {}
    [source] = config.data.train_sources
    source = vars(source) | own
    keys["data__train"] = [source, source | {"weight": 0.5}] if case["mix"] else source
    if case["stream"]:
        keys["data__streaming"] = True
        if hasattr(task, "read_labels"):  # A stream cannot be searched for them.
            keys["model__labels"] = labels_in(project.folder / source["path"], config.data.columns.get("label"))

    metrics = {"generation": ["exact_match"], "samples": ["pass_at_2"], "choices": ["accuracy_norm"]}
    keys |= {"eval__metrics": metrics[case["output"]]} if case["output"] else {}
    if case["output"] == "samples":
        keys |= {"eval__generate__samples": 2, "eval__generate__temperature": 1.0}
    if case["output"] == "choices":
        name = next(iter(config.data.eval_sources))
        keys |= {"data__eval": {name: "samples/quiz/eval.jsonl"}, "eval__group_by": [], "eval__metrics_for": {}}


def labels_in(file, column):
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows += [json.loads(line) for line in file.with_stem("eval").read_text().splitlines()]
    return sorted({label for row in rows for label in row.get("tags") or [row[column]]})


def evaluate_each(folders, flags):
    for number, folder in enumerate(folders):
        assert train.main([*flags, f"--model.name={folder}", f"--output_dir=again-{number}"]) == 0


def assert_alike(line, wanted, is_exact):
    """In half precision, only the loss is held to a bound."""
    if is_exact:
        numbers = {key: value for key, value in wanted.items() if key not in ("group", "step", "set", "split")}
        assert {key: line[key] for key in numbers} == pytest.approx(numbers, abs=1e-4, rel=1e-4, nan_ok=True)
    else:
        assert line["loss"] == pytest.approx(wanted["loss"], rel=gpus.HALF_BOUND, abs=gpus.HALF_BOUND / 10)


@pytest.mark.parametrize("case", every(60, [case for case in ALL if not refusal(case)]))
def test_soak_the_laws_hold(project, model_folder, case):
    set_up(project, model_folder, case)
    processes, is_exact = case["processes"], case["precision"] == "fp32"
    run = project.run("unbroken", processes)

    other = project.run("other", 3 - processes, train__max_batch_tokens=1, eval__max_batch_tokens=1)
    for line, wanted in zip(other.lines(), run.lines(), strict=True):
        if is_exact or not (run.path / "rollouts").exists():  # In half precision, samples differ.
            assert_alike(line, wanted, is_exact)

    project.run("resumed", processes, code=143, before=faults.at_step(1, faults.terminate))
    assert project.run("resumed", processes).lines() == run.lines()

    best = json.loads((run.path / "checkpoints/step-000003/state.json").read_text())["best_step"]
    steps = {"checkpoints/step-000002": 2, "final": 3} | ({} if best is None else {"best": best})
    steps |= {"merged": 3} if case["adapter"] else {}
    model_keys = {f"model__{key}": value for key, value in (("add_tokens", []), ("lora", None), ("quantize", None))}
    flags = project.flags(**model_keys, data__train=None, train__shard=False)
    job = Job(project.folder, 1, evaluate_each, [run.path / folder for folder in steps], flags)
    assert job.wait().code == 0, job.output
    for number, step in enumerate(steps.values()):
        logged = [line for line in run.lines("eval") if line["step"] == step]
        for line, wanted in zip(Results(Path(project.folder, f"again-{number}")).lines(), logged, strict=True):
            assert_alike(line, wanted, is_exact)


@pytest.mark.parametrize("case", every(6, [case for case in ALL if refusal(case)]))
def test_soak_a_pair_that_cannot_work_is_refused(project, model_folder, case):
    set_up(project, model_folder, case)
    assert refusal(case) in project.refusal()
    assert not (project.folder / "run/metrics.jsonl").exists()
