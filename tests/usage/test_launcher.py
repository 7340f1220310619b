"""Runs started by `accelerate launch` itself."""

import json
import os
import time

import psutil
import pytest
from harness import Launch, Results, free_port

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_one_process_uses_every_core(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # The launcher then sets it to 1.
    Launch(["train.py", *project.flags(threads=None)]).wait()
    cores = min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))
    assert f"{cores} threads each" in json.loads((project.folder / "run/run.json").read_text())["machine"]["hardware"]


@pytest.mark.soak
def test_a_mistake_is_shown_once(project):
    output = Launch(["train.py", *project.flags(eval__metrics=["wre"])], 2).wait(code=None)
    assert output.count("unknown metric 'wre'") == 1 and "UserError" not in output


def test_sigterm_to_the_launcher_saves_the_step(project):
    project.keys |= {"train__max_steps": 100_000, "checkpoint__every": None, "eval__every": None}
    launch, run = Launch(["train.py", *project.flags(data__workers=1)], 2), Results(project.folder / "run")
    log = run.path / "metrics.jsonl"
    while launch.process.poll() is None and not (log.exists() and '"train"' in log.read_text()):
        time.sleep(0.05)
    launch.process.terminate()
    assert "Run the same command" in launch.wait(code=None)
    assert run.checkpoints() == [len(run.losses())]


@pytest.mark.soak
def test_two_machines_with_separate_caches_give_the_run_of_one_process(project):
    options = ["--num_machines=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    caches = [project.folder / f"cache-{rank}" for rank in range(2)]
    machines = [
        Launch(["train.py", *project.flags()], 2, [*options, f"--machine_rank={rank}"], HF_DATASETS_CACHE=str(cache))
        for rank, cache in enumerate(caches)
    ]
    for machine in machines:
        machine.wait()
    run, alone = Results(project.folder / "run"), project.run("alone")
    assert all(len(list(cache.rglob("*.arrow"))) == 2 for cache in caches)
    assert json.loads((run.path / "run.json").read_text())["machine"]["hardware"].startswith("2 x")
    assert run.losses() == pytest.approx(alone.losses(), abs=1e-4)
    assert run.scores()["loss"] == pytest.approx(alone.scores()["loss"], abs=1e-4)
