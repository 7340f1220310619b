"""A key that is left unset gives the right number and the right model."""

import json
import math
import shutil
from itertools import permutations
from statistics import fmean

import faults
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from labelling import label
from task_rows import use

from metrics.labels import count_choice
from metrics.ranks import mrr_at
from metrics.samples import majority_vote
from plainloop.errors import UserError
from plainloop.record import Record
from plainloop.training.progress import BestScore, Progress
from report import report


@pytest.mark.parametrize("task", ["recipes.dpo.Preference", "recipes.reward_model.RewardModel"])
def test_a_tie_of_preferences_counts_a_half(project, pairs, task):
    if "reward" in task:
        use(project, [row | {"rejected": row["chosen"]} for row in pairs], eval__max_batch_tokens=1)
    assert project.evaluate(task=task, task_options={}).scores()["preference_accuracy"] == 0.5


@given(st.lists(st.integers(0, 2), min_size=2, max_size=5))
def test_a_tie_is_worth_the_mean_over_every_way_to_break_it(merits):
    """The first is the right one."""
    orders = [sorted(order, key=lambda n: -merits[n]) for order in permutations(range(len(merits)))]
    ranks = [order.index(0) + 1 for order in orders]
    values = {"log_likelihoods": merits, "choices": "a" * len(merits), "right": 0}
    values |= {"rank": max(ranks), "tied": merits.count(merits[0]) - 1}
    votes = [str(n) for n, merit in enumerate(merits) for _ in range(merit + 1)]
    record = Record(0, loss=0, tokens=1, values=values, samples=votes)
    first = pytest.approx(fmean(rank == 1 for rank in ranks))
    assert count_choice(record)["sum"] == first
    assert majority_vote(str, lambda sample: sample.prediction == "0").count(record)["sum"] == first
    assert mrr_at(2).count(record)["sum"] == pytest.approx(fmean(1 / rank if rank <= 2 else 0 for rank in ranks))


def test_best_follows_the_headlines_score(project, model_folder):
    """A few held-out labels are wrong, so the loss rises as the model gets surer of the others."""
    rows = [{"text": word, "label": word} for word in ["cat", "dog", "mat"] * 8]
    noisy = [row | {"label": "cat"} if row["label"] != "cat" and n < 12 else row for n, row in enumerate(rows)]
    use(project, rows, task="classification", model__name=model_folder("bert"), train__batch_size=24)
    keys = {"data__eval": project.write("noisy", noisy), "train__max_steps": 40, "eval__every": 40, "train__lr": 0.02}
    run = project.run(**keys)
    before, after = run.lines("eval")
    assert after["loss"] > before["loss"] and after["accuracy"] > before["accuracy"]
    report([run.path], [], [])
    page = json.loads((run.path / "report.json").read_text())
    assert page["best_step"] == json.loads((run.path / "run.json").read_text())["best_step"] == 40
    assert page["best_by"] == page["score"] == "eval_eval_accuracy"


@pytest.mark.parametrize("first", [0.0, math.nan])
def test_while_the_main_score_is_flat_the_loss_decides(first):
    progress, best, picked = Progress(), BestScore("match", True, "loss"), []
    for progress.step, (match, loss) in enumerate([(first, 3), (first, 2), (first, 2.5), (0.1, 9), (0.0, 1), (0.1, 8)]):
        picked.append(progress.note_evaluation({"match": match, "loss": loss}, best))
    assert picked == [True, True, False, True, False, True]


def test_the_limit_on_new_tokens_fits_the_data_and_is_saved(project):
    def limit(**keys):
        return project.load(**keys)[0].config.eval.generate.max_new_tokens

    assert limit() == 64
    assert limit(data__train=None, data__eval=project.write("asked", [{"prompt": "a"}])) == 1024
    project.keys["data__train"] = project.write("long", [{"prompt": "a", "completion": "7" * 100}] * 2)
    assert 120 < limit() < 200
    run = project.run(train__max_steps=1)
    assert limit(data__train=None, model__name=str(run.path / "final")) == limit()
    _, output = label(project, run.path / "final", [{"prompt": "a"}] * 2, before=faults.never_stop)
    assert f"max_new_tokens {limit()}." in output


def test_the_seed_does_not_move_the_split(project):
    def held_out(**keys):
        return [example.hash for example in project.load(data__eval_fraction=0.3, **keys)[2]["heldout"]]

    assert held_out(seed=1) == held_out(seed=2) != held_out(data__split_seed=1)


@pytest.mark.slow
def test_a_stored_run_goes_on_with_the_defaults_that_it_began_with(project):
    """Its command set none of them."""
    home = shutil.copytree(ROOT / "tests/format-1", project.folder / "old", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(ROOT / "tests/format-2/defaults-88060dd", home / "defaults-88060dd")
    project.keys = {"config": str(ROOT / "tests/format-2/defaults.yaml")}
    for steps in (3, 4):
        run = project.run("old/defaults-88060dd", before=faults.in_folder(home), train__max_steps=steps)
        assert "Resuming from" in run.output
    assert run.losses() == pytest.approx(
        json.loads((ROOT / "tests/format-2/defaults-losses.json").read_text()), abs=1e-4
    )
    report([run.path], [], [])
    assert json.loads((run.path / "report.json").read_text())["best_by"] == "eval_heldout_loss"


@pytest.mark.soak
@pytest.mark.usefixtures("real_data")
def test_whisper_takes_its_language_from_the_audio(project):
    german = [{"audio": str(ROOT / "tests/clips/german.flac"), "text": "Guten Tag"}]
    english = [{"audio": str(ROOT / "samples/speech/audio/en-us-my-printer-is-broken.flac"), "text": "a"}]
    project.keys |= {"task": "speech", "model__name": "openai/whisper-tiny", "data__eval": {}}
    task, data, _ = project.load(data__train=project.write("german", german))
    assert task.language_code == "de" and "<|de|>" in task.show(next(iter(data)))
    with pytest.raises(UserError, match="several languages: de, en"):
        project.load(data__train=project.write("both", german + english))
    lines, _ = label(project, "openai/whisper-tiny", german + english, "--eval.generate.max_new_tokens=12")
    assert " ist " in lines[0]["prediction"] and " is " in lines[1]["prediction"]
