import json
import os
import random
import time

import faults
import plain
import pytest
import torch
from harness import Results

KILLS = int(os.environ.get("PLAINLOOP_KILLS", 6))


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.slow
@pytest.mark.in_ci("3")
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(project, model_folder, processes):
    project.keys |= {"model__name": model_folder("gpt2", resid_pdrop=0.2), "train__max_steps": 8 * KILLS}
    project.keys |= {"eval__every": 3, "checkpoint__every": 2, "eval__group_by": ["kind"]}
    unbroken, broken = project.run("unbroken", processes), Results(project.folder / "run")
    generator, torn_saves = random.Random(processes), 0

    def saving():
        return any(broken.path.glob("checkpoints/.*.partial"))

    for kill in range(KILLS):
        newest, job = max(broken.checkpoints(), default=0), project.start(processes=processes)
        job.wait_until(lambda newest=newest: max(broken.checkpoints(), default=0) > newest)
        if kill % 2:
            job.wait_until(saving)
        else:
            time.sleep(generator.uniform(0, 0.05))
        assert job.alive(), job.output
        job.kill()
        torn_saves += saving()
    project.run(processes=processes)
    assert torn_saves
    for name in ("final", "best"):
        torch.testing.assert_close(broken.weights(name), unbroken.weights(name), atol=0, rtol=0)
    assert broken.lines() == unbroken.lines() and broken.predictions() == unbroken.predictions()
    assert broken.checkpoints() == unbroken.checkpoints() and not list(broken.path.rglob("*.partial"))


@pytest.mark.parametrize("keys", [{}, {"data__streaming": True, "data__shuffle_buffer": 7}, {"model__lora": {"r": 2}}])
@pytest.mark.slow
@pytest.mark.in_ci("keys0")
def test_a_run_moves_from_two_processes_to_three_to_one(project, keys):
    project.keys |= keys | {"train__max_steps": 12}
    first = project.run(processes=2, code=143, before=faults.at_step(3, faults.terminate, rank=1))
    assert first.checkpoints() == [3] and "Run the same command" in first.output
    second = project.run(processes=3, code=130, before=faults.at_step(7, faults.interrupt), train__max_batch_tokens=60)
    assert second.checkpoints() == [3, 7]
    resumed, unbroken = project.run(), project.run("unbroken")
    assert resumed.losses() == pytest.approx(unbroken.losses(), abs=1e-4)
    assert resumed.scores()["loss"] == pytest.approx(unbroken.scores()["loss"], abs=1e-4)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.bin", "state.json"])
@pytest.mark.slow
@pytest.mark.in_ci("model.safetensors")
def test_a_damaged_checkpoint_is_named_and_skipped(project, file):
    project.keys["checkpoint__every"] = 2
    run = project.run(processes=2, code=1, before=faults.at_step(5, faults.crash))
    os.truncate(run.path / "checkpoints/step-000004" / file, 50)
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "spl')
    resumed = project.run(processes=2)
    assert "damaged checkpoint" in resumed.output and "step-000002." in resumed.output
    assert resumed.lines() == project.run("unbroken", 2).lines()


def test_a_finished_run_changes_nothing_and_can_be_extended(project):
    project.keys |= {"train__schedule": "constant", "train__warmup": 0}
    before = project.run().snapshot()
    again = project.run(processes=2)
    assert "finished at step 5" in again.output and again.snapshot() == before
    extended = project.run(train__epochs=2)
    assert "learning rate follows" in extended.output
    assert extended.losses() == project.run("planned", train__epochs=2).losses()


def test_the_stored_config_runs_again_as_it_stands(project):
    first = project.run(model__lora={"r": 2}, eval__group_by=["kind"])
    project.keys = {"config": str(first.path / "config.yaml")}
    assert project.run("copy").lines() == first.lines()


def test_another_run_is_refused_by_name_and_overwrites_nothing(project):
    before = project.run().snapshot()
    message = project.refusal(processes=2, train__lr=0.5)
    assert "train.lr: 0.003 -> 0.5" in message and "To start afresh" in message
    assert "can only grow" in project.refusal(train__max_steps=2)
    project.write("train", project.train_rows[::-1])
    assert "data.train: other rows" in project.refusal()
    assert Results(project.folder / "run").snapshot() == before
    (project.folder / "theirs/final").mkdir(parents=True)
    assert "no run.json" in project.refusal("theirs")


def test_best_follows_a_groups_score_and_its_checkpoint_is_kept(project):
    """The rate is so high that the model overfits, and stops early."""
    keys = {"eval__every": 2, "checkpoint__every": 2, "checkpoint__keep": 1, "checkpoint__patience": 3}
    keys |= {"eval__group_by": ["kind"], "checkpoint__best": "eval_eval_kind_a_loss", "train__lr": 0.03}
    run = project.run(processes=2, train__max_steps=300, **keys)
    scores = {line["step"]: line["loss"] for line in run.lines("eval") if line["group"] == {"kind": "a"}}
    best = min(scores, key=scores.get)
    assert "Stopped early" in run.output and max(scores) == best + 6 and run.checkpoints() == [best, best + 6]
    rows = [row for row in project.eval_rows if row["kind"] == "a"]
    assert plain.loss(*plain.load(run.path / "best"), rows).item() == pytest.approx(scores[best], abs=1e-4)
    assert "finished at step" in project.run(train__max_steps=300, **keys).output


def test_best_knows_that_higher_accuracy_is_better(project):
    run = project.run(eval__every=1, train__epochs=2, checkpoint__best="eval_eval_token_accuracy")
    scores = [line["token_accuracy"] for line in run.lines("eval")]
    state = json.loads((run.path / "checkpoints/step-000010/state.json").read_text())
    assert max(scores) > min(scores) and state["best_step"] == scores.index(max(scores))


def test_a_newer_format_is_refused(project):
    file = project.run().path / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert "newer plainloop" in project.refusal()
