"""What can go wrong in a run, each with real processes."""

import json
import os
import pickle
from functools import partial

import faults
import pytest
import torch
from harness import Results

from plainloop.hashes import digest, hash_file


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_on_one_rank_ends_all_of_them(project, rank):
    job = project.start(processes=2, before=faults.at_step(2, faults.crash, rank))
    job.wait_until(lambda: False, seconds=60)  # No launcher steps in here: the other rank ends by itself.
    assert [process.exitcode for process in job.ranks] == [1, 1]
    assert "ZeroDivisionError: a bug on one rank" in job.output and job.output.count("Traceback") == 1


def test_a_full_disk_loses_no_earlier_checkpoint(project):
    project.keys |= {"checkpoint__every": 2, "checkpoint__keep": 1, "eval__on_start": False}
    message = project.refusal(processes=2, before=faults.at_step(3, faults.fill_disk))
    assert "Cannot write" in message and "step-000004" in message
    assert os.listdir(project.folder / "run/checkpoints") == ["step-000002"]
    assert project.run(processes=2).lines() == project.run("unbroken", 2).lines()


def test_a_non_finite_loss_names_its_step_and_row_and_saves_nothing(project):
    project.train_rows[8]["prompt"] += " Z"
    project.keys |= {"data__train": project.write("train", project.train_rows), "train__batch_size": 22}
    project.keys |= {"train__epochs": 3, "checkpoint__every": 1}
    message = project.refusal(processes=2, before=faults.at_step(2, faults.poison_word))
    assert "loss is not finite at step 2" in message and message.count("line ") == 1 and "line 9\n" in message
    run = Results(project.folder / "run")
    assert run.checkpoints() == [1] and not (run.path / "final").exists()
    assert all(tensor.isfinite().all() for tensor in run.weights("checkpoints/step-000001").values())


def test_non_finite_weights_are_never_saved(project):
    """No row holds the poisoned word, so every loss stays finite."""
    message = project.refusal(processes=2, checkpoint__every=1, before=faults.at_step(2, faults.poison_word))
    assert "weights are not finite" in message and Results(project.folder / "run").checkpoints() == [1]


def test_a_non_finite_evaluation_loss_is_not_hidden(project):
    rows = project.write("eval", [*project.eval_rows, {"prompt": "Z", "completion": "a"}])
    message = project.refusal(processes=2, data__eval=rows, before=faults.at_step(5, faults.poison_word))
    assert "not finite at step 5" in message and "[11]" in message


def test_two_runs_cannot_share_a_folder(project):
    project.keys["train__max_steps"] = 10**6
    first = project.start()
    try:
        first.wait_until((project.folder / "run/metrics.jsonl").exists)
        assert "Another run is writing" in project.refusal(processes=2)
        assert first.alive()
    finally:
        first.kill()


def test_the_token_budget_is_lowered_on_all_ranks_until_it_fits(project):
    project.keys["train__batch_size"] = 11
    tight = project.run("tight", 2, before=faults.small_memory(100, rank=1))
    assert "Lowered train.max_batch_tokens from 640 to" in tight.output
    assert tight.losses() == pytest.approx(project.run().losses(), abs=1e-4)


def test_a_later_out_of_memory_error_names_the_key(project):
    message = project.refusal(processes=2, before=faults.at_step(3, faults.exhaust_memory, rank=1))
    assert "step 3" in message and "Lower train.max_batch_tokens" in message


@pytest.mark.parametrize("name", ["train", "eval"])
def test_a_row_that_does_not_fit_alone_is_named(project, name):
    project.write(name, [*project.eval_rows[:2], {"prompt": "cat " * 150, "completion": "a"}])
    message = project.refusal(processes=2, before=faults.small_memory(100))
    assert f"{name}.jsonl, line 3" in message and "model.max_length" in message


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_a_launcher_that_would_shard_is_pointed_to_our_key(project, name):
    before = partial(faults.set_variable, f"ACCELERATE_USE_{name.upper()}", "true")
    assert "set train.shard: true" in project.refusal(processes=2, before=before)


def test_a_stop_signal_to_loader_workers_too_still_saves(project):
    run = project.run(processes=2, code=143, data__workers=1, before=faults.at_step(2, faults.terminate_family))
    assert run.checkpoints() == [2]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.slow
def test_a_checkpoint_is_never_unpickled_unrestricted(project):
    folder = project.run(code=143, before=faults.at_step(2, faults.terminate)).path / "checkpoints/step-000002"
    torch.save(Trap(str(project.folder / "ran")), folder / "optimizer.bin")
    state = json.loads((folder / "state.json").read_text())
    state["files"]["optimizer.bin"], _ = hash_file(folder / "optimizer.bin"), state.pop("checksum")
    (folder / "state.json").write_text(json.dumps(state | {"checksum": digest(state)}))
    (folder / "random_states_0.pkl").write_bytes(pickle.dumps(Trap(str(project.folder / "ran"))))
    assert "Weights only load failed" in project.run(code=1).output and not (project.folder / "ran").exists()
