"""User code that exits, forks or hangs loses no step, and is never silent."""

import json
import os
import re
import shutil
import signal

import faults
import pytest
from harness import ROOT, Results

from plainloop.hardware import heartbeat, signals, watchdog
from plainloop.tasks.causal_lm import CausalLM

REWARDS = """
    import ctypes, multiprocessing, os, re, sys, time

    def in_step_3():
        return os.path.exists("run/metrics.jsonl") and open("run/metrics.jsonl").read().count('"train"') == 2

    def is_last_rank():
        return int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))

    def exits(record):
        return sys.exit(0) if in_step_3() else len(record.prediction)

    def forks(record):
        (child := multiprocessing.Process(target=time.sleep, args=(600,))).start()
        child.terminate()
        child.join()
        with multiprocessing.Pool(1) as pool:
            pool.apply_async(time.sleep, (600,))
        return len(record.prediction)

    def sleeps(record):
        while in_step_3() and is_last_rank():
            try:
                time.sleep(600)
            except Exception:
                pass
        return len(record.prediction)

    def is_stuck(record):
        if in_step_3() and is_last_rank():
            lock, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            library.pthread_mutex_lock(lock), library.pthread_mutex_lock(lock)  # No signal ends this.
        return len(record.prediction)
"""


def rewarded_by(project, name):
    project.module("rewards", REWARDS)
    options = {"reward": f"rewards.{name}", "samples": 2, "max_new_tokens": 3}
    project.keys |= {"task": "recipes.grpo.GRPO", "task_options": options, "data__eval": {}}
    project.keys |= {"train__batch_size": 2, "train__max_steps": 4}


def be_impatient():
    watchdog.SECONDS_TO_A_MESSAGE, watchdog.SECONDS_TO_FINISH, signals.SECONDS_TO_ANSWER = 2, 1, 4
    heartbeat.BEAT, heartbeat.SILENCE = 0.2, 4


def exit_quietly(model):
    raise SystemExit(0)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_a_reward_that_exits_is_an_error(project, processes):
    rewarded_by(project, "exits")
    assert "The metric 'exits' failed" in project.refusal(processes=processes)
    assert Results(project.folder / "run").checkpoints() == [2]


def test_an_exit_in_a_metric_or_in_a_step_is_an_error(project):
    project.module("mine", "import sys\ndef exits(record):\n    sys.exit(0)")
    assert "SystemExit" in project.refusal(eval__metrics=["mine.exits"], eval__generate__max_new_tokens=2)
    run = project.run(code=1, before=faults.at_step(2, exit_quietly))
    assert "SystemExit" in run.output and run.checkpoints() == [1]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_a_forked_child_can_be_ended_and_stops_no_run(project, processes):
    rewarded_by(project, "forks")
    assert len(project.run(processes=processes, train__max_steps=2).losses()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "processes", "shard"),
    [("sleeps", 1, False), ("sleeps", 2, False), ("sleeps", 2, True), ("is_stuck", 1, False), ("is_stuck", 2, False)],
)
@pytest.mark.in_ci("is_stuck-2-False")
def test_a_hang_says_where_and_a_signal_saves_the_last_whole_step(project, reward, processes, shard):
    rewarded_by(project, reward)
    job = project.start(processes=processes, before=be_impatient, train__shard=shard)
    job.wait_until(lambda: all(f"On rank {rank}, it is here" in job.output for rank in range(processes)), pause=0.1)
    assert f"in {reward}" in job.output
    os.kill(job.ranks[0].pid, signal.SIGINT)
    assert job.wait().code == 130, job.output
    assert Results(project.folder / "run").checkpoints() == [2] and "Saved step 2" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("dead", [0, 1])
@pytest.mark.in_ci("0")
def test_the_others_do_not_wait_for_a_machine_that_has_died(project, dead):
    freeze = faults.at_step(3, faults.freeze, rank=dead)
    job = project.start(processes=2, before=faults.together(be_impatient, freeze))
    job.wait_until(lambda: not job.ranks[1 - dead].is_alive(), pause=0.1)
    job.kill()
    assert "has been silent" in job.output and job.ranks[1 - dead].exitcode == 143
    assert Results(project.folder / "run").checkpoints() == [2]


def be_launched_and_patient():
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "NO"
    watchdog.SECONDS_TO_FINISH = 600


def test_under_the_launcher_a_slow_step_is_given_up_in_time(project):
    slow = faults.at_step(3, faults.together(faults.terminate, faults.pause))
    assert project.run(code=143, before=faults.together(be_launched_and_patient, slow)).checkpoints() == [2]


def test_the_slurm_script_ends_every_machine_when_one_fails():
    assert re.findall(r"(?m)^srun (\S+)", (ROOT / "docs/several-gpus.md").read_text()) == ["--kill-on-bad-exit"]


def test_a_model_with_a_temperature_alone_is_saved_as_it_was(project):
    folder = shutil.copytree(project.keys["model__name"], project.folder / "published")
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6, "top_p": 0.9}')
    run = project.run(model__name=str(folder), train__max_steps=1)
    for name in ("final", "checkpoints/step-000001"):
        assert json.loads((run.path / name / "generation_config.json").read_text())["temperature"] == 0.6


def fail_to_save():
    CausalLM.save_parts = lambda *_: 1 / 0


@pytest.mark.parametrize("keys", [{}, {"data__eval": {}}])
def test_saving_is_tried_before_step_1(project, keys):
    run = project.run(code=1, before=fail_to_save, **keys)
    assert "ZeroDivisionError" in run.output
    assert not (run.path / "metrics.jsonl").exists() or not run.losses()
