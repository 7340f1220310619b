"""Ordinary accidents lose no trained step, and leave nothing hanging."""

import json
import os
import random
import shutil
import signal
import time
from functools import partial

import faults
import psutil
import pytest
import torch
from faults import THEIRS, intact, plant
from harness import Job, Results

import train
from plainloop.data.sets import load_sets
from plainloop.errors import UserError
from plainloop.hardware.processes import accelerator_options
from report import report

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("processes", [1, 2])
METRICS = """
import math, os, time

def moody(record):
    if os.environ.get("MOOD") == "bad" and record.index == 4:
        raise ValueError("not today")
    time.sleep(600 * (os.environ.get("MOOD") == "slow"))
    return 1

def undefined(record):
    return math.nan

def missing(record):
    return None
"""


def set_mood(mood, model):
    os.environ["MOOD"] = mood


def assert_ends_as_unbroken(project, processes=1, **keys):
    resumed, unbroken = project.run(processes=processes, **keys), project.run("unbroken", processes, **keys)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)
    assert resumed.lines() == unbroken.lines()
    return resumed


def delete_checkpoints(folder):
    shutil.rmtree(folder / "checkpoints")


def damage_checkpoints(folder):
    for file in folder.glob("checkpoints/step-*/model.safetensors"):
        os.truncate(file, 50)


@both
@pytest.mark.parametrize("accident", [delete_checkpoints, damage_checkpoints])
@pytest.mark.in_ci("delete_checkpoints-1", "damage_checkpoints-2")
def test_a_run_that_lost_its_checkpoints_is_refused(project, processes, accident):
    run = project.run(code=143, checkpoint__every=2, before=faults.at_step(3, faults.terminate))
    accident(run.path)
    before = run.snapshot()
    assert "--overwrite" in project.refusal(processes=processes) and run.snapshot() == before
    assert len(project.run(processes=processes, extra=["--overwrite"]).losses()) == 5


def test_a_run_killed_before_its_first_checkpoint_starts_again(project):
    project.run(code=-9, before=faults.at_step(3, faults.kill))
    assert_ends_as_unbroken(project)


@both
@pytest.mark.soak
def test_a_metric_that_fails_later_is_named_with_its_row_after_saving(project, processes):
    project.module("moods", METRICS)
    project.keys |= {"eval__metrics": ["moods.moody"], "eval__every": 3}
    message = project.refusal(processes=processes, before=faults.at_step(3, partial(set_mood, "bad")))
    assert "'moody' failed on" in message and "eval.jsonl, line 5: ValueError: not today" in message
    assert "step-000003" in assert_ends_as_unbroken(project, processes).output


@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (2, 2)])
def test_a_bad_row_deep_in_a_stream_saves_every_step_before_it(project, processes, workers):
    rows = [{"text": "a cat"}] * 1100 + [{"text": None}]
    project.keys |= {"data__train": project.write("late", rows), "data__streaming": True, "data__shuffle_buffer": 10}
    project.keys |= {"train__batch_size": 100, "train__max_steps": 50, "data__workers": workers}
    assert "late.jsonl, line 1101" in project.refusal(processes=processes)
    run = Results(project.folder / "run")
    assert run.checkpoints() == [len(run.losses())] == [10]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.in_ci("1")
def test_a_bug_on_one_rank_saves_the_step_before(project, rank):
    assert project.run(processes=2, code=1, before=faults.at_step(4, faults.crash, rank)).checkpoints() == [3]
    assert_ends_as_unbroken(project, 2)


def fail_within_the_update(model):
    def step(optimizer):
        model.lm_head.weight.data += 1
        raise MemoryError

    torch.optim.AdamW.step = torch.optim.Optimizer.profile_hook_step(step)


def test_half_an_update_is_never_saved(project):
    assert project.run(code=1, checkpoint__every=2, before=faults.at_step(4, fail_within_the_update)).checkpoints() == [
        2
    ]


@pytest.mark.soak
@both
def test_a_closed_pipe_in_an_evaluation(project, processes):
    project.keys["eval__every"] = 3
    run = project.run(processes=processes, code=130, before=faults.while_evaluating(3, faults.close_pipe_and_interrupt))
    assert run.checkpoints() == [3]
    assert_ends_as_unbroken(project, processes)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_other_stop_signals_save(project, number):
    heed = partial(signal.signal, number, signal.SIG_DFL)  # The tests themselves may run under nohup.
    before = faults.together(heed, faults.at_step(2, partial(faults.send, number), rank=1))
    assert project.run(processes=2, code=128 + number, before=before).checkpoints() == [2]


def test_nohup_is_respected(project):
    ignore = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    run = project.run(before=faults.together(ignore, faults.at_step(2, partial(faults.send, signal.SIGHUP))))
    assert len(run.losses()) == 5


@pytest.mark.soak
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("slow", ["model", "metric"])
def test_a_stop_does_not_wait_for_a_long_evaluation(project, processes, slow):
    """The signal goes to the last rank alone, and it is the first that would take ten minutes."""
    project.module("moods", METRICS)
    project.keys |= {"eval__metrics": ["moods.moody"], "eval__every": 3}
    delay = faults.while_evaluating(3, faults.pause if slow == "model" else partial(set_mood, "slow"), rank=0)
    before = faults.together(delay, faults.insist_that_the_group_ends) if processes > 1 else delay
    job, log = project.start(processes=processes, before=before), project.folder / "run/metrics.jsonl"
    job.wait_until(lambda: log.exists() and '"step": 3' in log.read_text())
    time.sleep(0.5)
    job.ranks[-1].terminate()
    assert job.wait(60).code == 143 and "Traceback" not in job.output, job.output
    assert "step-000003" in assert_ends_as_unbroken(project, processes).output


@pytest.mark.parametrize(("old", "new"), [('"step": 4', '"step": 3'), ('since_best": 0', 'since_best": 9')])
@pytest.mark.in_ci('"step": 4-"step": 3')
def test_a_changed_digit_in_the_state_is_noticed(project, old, new):
    run = project.run(code=143, checkpoint__every=2, before=faults.at_step(4, faults.terminate))
    file = run.path / "checkpoints/step-000004/state.json"
    file.write_text(file.read_text().replace(old, new))
    assert "does not match its checksum" in assert_ends_as_unbroken(project).output


def garble(file, number, text=b"\xff{oops"):
    lines = file.read_bytes().split(b"\n")
    lines[number % (len(lines) - 1)] = text
    file.write_bytes(b"\n".join(lines))


@pytest.mark.parametrize("text", [b"\xff{oops", b"[1]"])
@pytest.mark.in_ci("[1]")
def test_a_damaged_log_is_mended_from_the_predictions(project, text):
    run = project.run(code=143, before=faults.at_step(2, faults.terminate))
    garble(run.path / "metrics.jsonl", 0, text)
    with pytest.raises(UserError, match=r"metrics.jsonl, line 1 is damaged"):
        report([run.path], [], [])
    assert "made again from the predictions" in assert_ends_as_unbroken(project).output
    assert text in (run.path / "damaged-metrics.jsonl").read_bytes()


@pytest.mark.parametrize(
    "accident", [partial(garble, number=3), partial(garble, number=3, text=b"{}"), partial(os.truncate, length=500)]
)
@pytest.mark.in_ci("accident0")
def test_a_damaged_predictions_file_is_named_with_a_remedy_that_works(project, accident):
    run = project.run(eval__every=2)
    accident(file := run.path / "predictions/eval/step-000002.jsonl")
    with pytest.raises(UserError, match=r"step-000002.jsonl.* is damaged.*Delete the file"):
        report([run.path], [], [])
    file.unlink()
    assert "0 -> 5" in report([run.path], [], [])


@pytest.mark.parametrize("name", ["run.json", "config.yaml"])
@pytest.mark.soak
def test_a_damaged_description_of_the_run_is_named(project, name):
    (project.run().path / name).write_bytes(b'{"format_version": 2, \xff')
    message = project.refusal()
    assert f"{name} is damaged" in message and "--overwrite" in message
    assert len(project.run(extra=["--overwrite"]).losses()) == 5


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
def test_a_damaged_token_cache_is_made_again(project, suffix, capsys):
    task, data, _ = project.load()
    first, file = list(data), type(project.folder)(data.table.cache_files[0]["filename"]).with_suffix(suffix)
    file.write_bytes(file.read_bytes().replace(b"2", b"3", 5))
    assert list(load_sets(task)[0]) == first and "is damaged, so it is made again" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["undefined", "missing"])
def test_a_run_without_a_best_score_says_so(project, name):
    project.module("moods", METRICS)
    run = project.run(eval__metrics=[f"moods.{name}"], checkpoint__best=f"eval_eval_{name}")
    assert f"no best/, as eval_eval_{name} was missing or NaN" in run.output and not (run.path / "best").exists()


def test_a_deleted_model_is_written_again_from_the_checkpoint(project):
    weights = (run := project.run()).weights()
    weights = {name: value.clone() for name, value in weights.items()}
    shutil.rmtree(run.path / "final")
    torch.testing.assert_close(project.run().weights(), weights, atol=0, rtol=0)


def group_timeout():
    accelerator = train.Accelerator(**accelerator_options("fp32"))
    timeout = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    accelerator.end_training()
    return timeout.total_seconds()


def test_ranks_wait_a_day_for_a_slow_save_or_metric(tmp_path):
    assert Job(tmp_path, 2, group_timeout).values == [24 * 3600] * 2


def train_from_a_script(config, before):
    before()
    train.train(config)


@pytest.mark.parametrize(("method", "processes"), [("fork", 1), ("fork", 2), ("spawn", 1), ("spawn", 2)])
@pytest.mark.in_ci("fork-2", "spawn-1")
def test_an_error_in_a_users_script_ends_the_process_and_its_workers(project, method, processes):
    """The task holds the model, and a metric's closure."""
    project.module("closure", "from metrics import per_token\ntop = per_token(lambda logits, _: logits.amax(-1))")
    config = project.config(data__workers=1, eval__metrics=["closure.top"], data__eval={})
    before = faults.together(faults.start_workers_by(method), faults.at_step(3, faults.crash))
    job, workers = Job(project.folder, processes, train_from_a_script, config, before), []
    job.wait_until((project.folder / "run/metrics.jsonl").exists)
    for rank in job.ranks:
        workers += psutil.Process(rank.pid).children() if rank.is_alive() else []
    job.wait_until(lambda: False)
    assert [rank.exitcode for rank in job.ranks] == [1] * processes and "a bug on one rank" in job.output
    workers = [worker for worker in psutil.wait_procs(workers, 10)[1] if worker.status() != psutil.STATUS_ZOMBIE]
    assert Results(project.folder / "run").checkpoints() == [2] and not workers


@pytest.mark.soak
def test_spawned_workers_outlive_a_stop_signal_and_give_the_same_run(project):
    before = faults.together(faults.start_workers_by("spawn"), faults.at_step(2, faults.terminate_family))
    assert project.run(code=143, data__workers=1, eval__on_start=False, before=before).checkpoints() == [2]
    assert_ends_as_unbroken(project, eval__on_start=False)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.soak
def test_a_seeded_soak_of_random_accidents(project, model_folder, half):
    """PLAINLOOP_SOAK=50 is the long version."""
    project.module("moods", METRICS)
    project.keys |= {"model__name": model_folder("gpt2", resid_pdrop=0.2), "train__max_steps": 8, "eval__every": 1}
    project.keys |= {"checkpoint__every": 2, "eval__metrics": ["moods.moody"], "trackers": ["tensorboard"]}
    signals = [partial(faults.send, number) for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM)]
    actions = [faults.kill, faults.crash, faults.close_pipe_and_interrupt, faults.terminate_family, *signals]
    actions += [faults.break_tracker, faults.fill_disk, faults.exhaust_memory, partial(set_mood, "bad")]
    unbroken, outcomes = {}, []
    for number in range(half, int(os.environ.get("PLAINLOOP_SOAK", 6)), 2):
        pick, folder = random.Random(number), project.folder / f"run{number}"
        processes, workers = pick.choice([1, 2, 3]), pick.choice([0, 1])
        if processes not in unbroken:
            unbroken[processes] = project.run(f"unbroken{processes}", processes)
        plant(folder, THEIRS)
        moment = pick.choice([faults.at_step, faults.while_evaluating])
        accident = moment(pick.randint(3, 7), pick.choice(actions), pick.choice([None, 0, processes - 1]))
        project.start(folder.name, processes, accident, data__workers=workers).wait()
        damage = pick.choice(
            [None, None, "checkpoints", "metrics.jsonl", "checkpoints/*/state.json", "predictions/eval/*"]
        )
        if damage == "checkpoints":
            pick.choice([delete_checkpoints, damage_checkpoints])(folder)
        elif damage:
            garble(pick.choice(sorted(folder.glob(damage))), pick.randrange(100))
        job = project.start(folder.name, processes, data__workers=workers).wait()
        if job.code:
            assert "--overwrite" in job.output and "Traceback" not in job.output and "checkpoints" in damage, job.output
        else:
            torch.testing.assert_close(Results(folder).weights(), unbroken[processes].weights(), atol=0, rtol=0)
        assert intact(folder, THEIRS)
        outcomes.append("refused" if job.code else "same weights")
    print(json.dumps({outcome: outcomes.count(outcome) for outcome in outcomes}))
