"""The headline cannot mislead, a page describes one model, seeds are pooled, and rows follow their finest value."""

import json

import numpy as np
import pytest
import simulated
from simulated import answered, labelled, losses, open_run, ranked, skip_the_slow_parts, with_facts, write_run
from sklearn.metrics import precision_recall_fscore_support

from plainloop.config import Checkpoint, Train
from plainloop.reports.headline import headline
from plainloop.reports.ranking import rank_runs
from plainloop.reports.rows import pick_rows, shown
from plainloop.reports.study import study_run
from plainloop.reports.words import missed_classes
from report import report


def said_of(path):
    return headline(study_run(open_run(path)))


def test_a_gain_among_cut_off_answers_is_none(tmp_path):
    said = said_of(simulated.briefer_run(tmp_path / "run"))
    assert said.title == "No gain is proven: 92 of 100 answers got cut off" and "+48.0 points" in said.sentence
    assert "On the 8 other rows, exact_match went from 1.0000 to 0.3750" in said.caveats[0]


def test_a_gain_on_the_answers_that_finished_stands_and_so_it_is_between_runs(tmp_path):
    places, rows = np.arange(100), [{"kind": "a"}] * 100
    before, after = answered(places % 2, places < 10), answered([True] * 100, [False] * 100)
    said = said_of(write_run(tmp_path / "run", rows, {0: before, 1: after}, ["exact_match"]))
    assert said.title == "Training helped" and "On the 90 other rows, exact_match went from 0.5000 to 1.0000" in str(
        said
    )

    each = {"long": answered([True] * 100, places < 50), "brief": after}
    paths = [
        write_run(tmp_path / name, rows, {1: own}, ["exact_match"], train=Train(lr=len(name)))
        for name, own in each.items()
    ]
    assert report(paths, [], [], "exact_match").startswith("No winner is proven: 50 of 100 answers got cut off")


def test_truncated_rows_a_new_head_and_few_rows_are_in_the_headline(tmp_path):
    true = [*"ab" * 15]
    evaluations = {0: labelled("b" * 30, true), 1: labelled(true, true)}
    path = with_facts(write_run(tmp_path / "new", [{"kind": "a"}] * 30, evaluations, ["accuracy"]), new_head=True)
    said = said_of(path)
    assert said.title == "Training helped, from an untrained head" and "That is on only 30 rows." in said.caveats
    assert "The chance level, from always guessing the commonest class, is 0.5000." in said.caveats

    for results in evaluations.values():
        results[:6] = [own | {"truncated": "too long"} for own in results[:6]]
    said = said_of(write_run(tmp_path / "cut", [{"kind": "a"}] * 30, evaluations, ["accuracy"]))
    assert said.title == "Training helped, with 20% of the rows truncated" and "On the 24 other rows" in said.caveats[0]


def test_the_tables_and_the_rows_are_of_the_model_to_use(tmp_path):
    true, best = [*"abc" * 20], Checkpoint(best="eval_set_accuracy")
    steps = {0: labelled("a" * 60, true), 4: labelled(true, true), 8: labelled([*"abb" * 20], true)}
    path = write_run(tmp_path / "run", [{"kind": kind} for kind in true], steps, ["accuracy"], checkpoint=best)
    report([path], [], [])
    found, page = json.loads((path / "report.json").read_text()), (path / "report.html").read_text()
    assert found["steps"] == {"set": 4} and {tuple(change["steps"]) for change in found["groups"]} == {(0, 4)}
    assert {row["f1"] for row in found["classes"]["set"]} == {1} and "Every row is right." in page
    assert "At the last evaluation, step 8, accuracy was 0.6667." in found["answer"] and "step 8: 0.6667" in page


def test_a_type_that_is_seldom_found_is_named(tmp_path):
    tags = [("B-ORG" if n == 0 else "O", "B-ORG") for n in range(34)] + [("B-PER", "B-PER")] * 20
    results = [{"loss": 1, "tokens": 1, "prediction": [a], "reference": [b], "values": {"words": 1}} for a, b in tags]
    run = open_run(write_run(tmp_path / "run", [{"kind": "a"}] * 54, {0: results}, ["entity_f1"]))
    assert missed_classes(study_run(run)) == ["set: ORG is found in only 1 of its 34 entities"]


def test_one_sentence_gives_the_answer_and_the_chance_level_is_drawn(tmp_path):
    path = simulated.retrieval_run(tmp_path / "run", [1] * 20 + [2] * 40, [1] * 35 + [40] * 25)
    said = said_of(path)
    assert said.sentence == "recall_at_1 on set went from 0.3333 to 0.5833 (+25.0 points) at step 4."
    assert "The chance level, from a random order, is 0.0200." in said.caveats and "But " not in str(said)
    report([path], [], [])
    assert (path / "report.html").read_text().count('id="chance"') == 1


def test_the_seeds_of_an_entry_are_pooled(tmp_path):
    runs = list(map(open_run, simulated.class_sweep(tmp_path)))
    table = rank_runs(runs, "accuracy").classes["set"]

    def mean_scores(runs):
        each = [[(line["reference"], line["prediction"]) for line in run.predictions("set", 5)] for run in runs]
        return np.mean(
            [precision_recall_fscore_support(*zip(*own, strict=True), zero_division=0)[:3] for own in each], 0
        )

    rows = sorted(table.rows, key=lambda row: row.name)
    assert pytest.approx(mean_scores(runs[:3])) == np.array([list(row.scores.values()) for row in rows]).T
    assert pytest.approx(mean_scores(runs[3:])) == np.array([list(row.before.scores.values()) for row in rows]).T
    assert table.pairs.total() == 3 * 90 and not table.missed

    earlier, later = ([(run.path.name, run, 5) for run in entry] for entry in (runs[3:], runs[:3]))
    [change] = [own for own in pick_rows("set", earlier, later, ["accuracy"]).listed["improved"] if own.index == 6]
    assert change.scores == pytest.approx((2 / 3, 1)) and change.titles == ["lr1-s1", "lr0-s0"]


def test_better_and_worse_follow_the_rank_or_a_finer_metric(tmp_path):
    run = open_run(simulated.retrieval_run(tmp_path / "run", [8, 30, 1, 15], [12, 20, 1, 15]))
    changes = pick_rows("set", [("", run, 0)], [("", run, 4)], ["recall_at_1", "mrr_at_10", "loss"])
    found = {kind: [(own.metric, own.scores) for own in listed] for kind, listed in changes.listed.items()}
    assert found["worsened"] == [("rank", (8, 12))] and found["improved"] == [("rank", (30, 20))]
    assert [own.index for own in changes.listed["wrong"]] == [1, 3, 0]

    steps = {
        step: [{"loss": 1, "tokens": 1, "prediction": said, "reference": "red cat"}]
        for step, said in enumerate(["red", "no"])
    }
    run = open_run(write_run(tmp_path / "spans", [{"kind": "a"}], steps, ["exact_match", "token_f1"]))
    [change] = pick_rows("set", [("", run, 0)], [("", run, 1)], ["exact_match", "token_f1"]).listed["worsened"]
    assert (change.metric, change.scores) == ("token_f1", pytest.approx((2 / 3, 0)))


def test_a_very_long_text_is_shortened_between_words_and_says_so():
    start, note, end = shown("ferry " * 1000).split("\n")
    assert set(start.split() + end.split()) == {"ferry"} and "characters are left out" in note


def without_a_gain(task, generator, step):
    """An evaluation of a model that is as good as ever, and its metrics. Each row has a difficulty of its own."""
    ease = np.linspace(0.1, 0.9, 100)
    is_right, true = generator.random(100) < ease, [*"abcd" * 25]
    if task in ("texts", "briefer", "a little briefer"):
        share = {"texts": 0, "briefer": 0.8, "a little briefer": 0.2}[task] * (step == 0)
        return answered(is_right, generator.random(100) < share), ["exact_match", "token_f1"]
    if task == "classes":
        return labelled(np.where(is_right, true, np.roll(true, 1)).tolist(), true), ["accuracy", "f1"]
    if task == "tags":
        tags = [["B-A" if right else "O"] for right in is_right]
        return [
            {"loss": 1, "tokens": 1, "prediction": own, "reference": ["B-A"], "values": {"words": 1}} for own in tags
        ], ["entity_f1"]
    if task == "retrieval":
        return ranked(generator.geometric(ease)), ["metrics.ranks.ndcg_at_10", "metrics.ranks.mrr_at_10"]
    return losses(3 - ease + generator.normal(0, 0.5, 100)), []


@pytest.mark.soak
@pytest.mark.parametrize("evaluations", [2, 8])
@pytest.mark.parametrize("task", ["loss", "texts", "briefer", "a little briefer", "classes", "tags", "retrieval"])
def test_without_a_gain_few_headlines_claim_one(tmp_path, monkeypatch, task, evaluations):
    """The bound is two standard errors of 200 runs above 5%."""
    skip_the_slow_parts(monkeypatch)
    monkeypatch.setattr("plainloop.reports.study.CURVE_DRAWS", 2)
    generator, claims = np.random.default_rng(0), 0
    for trial in range(200):
        steps = {step: without_a_gain(task, generator, step) for step in range(evaluations)}
        metrics = steps[0][1]
        best = Checkpoint(best=f"eval_set_{metrics[0].rpartition('.')[2] if metrics else 'loss'}")
        results = {step: own for step, (own, _) in steps.items()}
        title = said_of(
            write_run(tmp_path / str(trial), [{"kind": "a"}] * 100, results, metrics, checkpoint=best)
        ).title
        claims += "helped" in title or "disagree" in title
    print(f"{task}, {evaluations} evaluations: a gain is claimed in {claims / 200:.1%}")
    assert claims / 200 <= 0.08
