"""Each tracker for real, on this machine, across a resume."""

import json
import struct
import time
from functools import partial

import faults
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.slow

KINDS = ["C++", "C#", "a (b), c?", "../d//e", "é=" + "f" * 300]


def test_tensorboard_curves_continue_across_a_resume(project):
    project.keys |= {"trackers": ["tensorboard"], "eval__every": 2, "checkpoint__every": 2, "eval__group_by": ["kind"]}
    project.run(processes=2, code=-9, before=faults.at_step(4, faults.kill))
    time.sleep(1)  # Event files are ordered by the second in their names.
    run = project.run(processes=2)
    events = EventAccumulator(str(run.path / "trackers/plainloop")).Reload()
    curves = {"train_loss": run.lines("train")}
    curves["eval_eval_kind_b_loss"] = [line for line in run.lines("eval") if line["group"] == {"kind": "b"}]
    for tag, lines in curves.items():
        assert [event.step for event in events.Scalars(tag)] == [line["step"] for line in lines]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([line["loss"] for line in lines])


def killed_and_resumed(project, tracker, **variables):
    project.write("eval", [row | {"kind": KINDS[n % 5]} for n, row in enumerate(project.eval_rows)])
    project.keys |= {"trackers": [tracker], "eval__every": 2, "checkpoint__every": 2, "eval__group_by": ["kind"]}
    project.keys |= {"eval__metrics_for": {"kind=C++": ["perplexity"]}}
    setup = faults.together(*(partial(faults.set_variable, *pair) for pair in variables.items()))
    ending, code = (faults.kill, -9) if tracker == "mlflow" else (faults.terminate, 143)
    project.run(code=code, before=faults.together(setup, faults.at_step(4, ending)))
    run = project.run(processes=2, before=setup)
    lines = [run.lines("train")] + [[n for n in run.lines("eval") if n["group"] == {"kind": k}] for k in KINDS]
    return run, [[(line["step"], line["loss"]) for line in own] for own in lines]


def is_among(curve, curves):
    return any(len(other) == len(curve) and np.allclose(other, curve, rtol=0, atol=1e-5) for other in curves)


def records_in(file):
    """W&B's log: a header, then blocks of 32 kB that hold records, each in one or more parts."""
    data, position, record = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        size, kind = struct.unpack_from("<4xHB", data, position)
        record, position = record + data[position + 7 : position + 7 + size], position + 7 + size
        position += left if (left := -position % 32768) < 7 else 0
        if kind in (1, 4):  # Whole, or the last part.
            yield record
            record = b""


@pytest.mark.soak
def test_mlflow(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    store = f"sqlite:///{project.folder}/mlflow.db"
    _, curves = killed_and_resumed(project, "mlflow", MLFLOW_TRACKING_URI=store, MLFLOW_DISABLE_TELEMETRY="true")
    client = mlflow.MlflowClient(store)
    [run] = client.search_runs([client.get_experiment_by_name("plainloop").experiment_id])
    stored = [
        sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, k)) for k in run.data.metrics
    ]
    assert all(is_among(curve, stored) for curve in curves) and run.data.params["train.lr"] == "0.003"


@pytest.mark.soak
def test_wandb_offline(project):
    from wandb.proto.wandb_internal_pb2 import Record

    variables = {f"WANDB_{name}": str(project.folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    run, curves = killed_and_resumed(project, "wandb", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **variables)
    files, stored = sorted(project.folder.glob("wandb/offline-run-*/*.wandb")), {}
    run_id = json.loads((run.path / "run.json").read_text())["trackers"]["wandb"]
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    for file in files:
        for record in map(Record.FromString, records_in(file)):
            for item in record.history.item:
                point = (record.history.step.num, json.loads(item.value_json))
                stored.setdefault(item.key or ".".join(item.nested_key), []).append(point)
    assert all(is_among(curve, stored.values()) for curve in curves)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_a_failing_tracker_loses_no_step(project, processes):
    project.keys["trackers"] = ["tensorboard"]
    message = project.refusal(processes=processes, before=faults.at_step(3, faults.break_tracker))
    assert "tracker tensorboard failed at step 3 (the service is down)" in message
    resumed = project.run(processes=processes, trackers=[])
    assert "step-000003" in resumed.output and resumed.lines() == project.run("unbroken", processes).lines()
