import json
from dataclasses import replace

import faults
import numpy as np
import pytest
from harness import Results
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from seqeval import metrics as seqeval
from simulated import hurt_run, labelled, losses, open_run, scoreboard_of, skip_the_slow_parts, write_run
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from metrics import BUILT_IN, Record
from plainloop.config import Checkpoint, RunConfig, Train
from plainloop.errors import UserError
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.results import show_evaluation
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.reports.classes import Tally
from plainloop.reports.ranking import rank_runs
from plainloop.reports.rows import pick_rows
from plainloop.reports.study import study_run
from report import report


def test_a_group_that_got_worse_is_named(tmp_path):
    text = report([hurt_run(tmp_path / "run")], [], [])
    verdict = json.loads((tmp_path / "run/report.json").read_text())
    assert "Worse: set, kind=b: loss" in text and verdict["overall"][0]["verdict"] == "better"
    assert [(c["group"], c["whole_set"]) for c in verdict["worse_groups"]] == [({"kind": "b"}, "better")]
    assert [c["verdict"] for c in verdict["groups"]] == ["better", "worse", "too few rows"]


@pytest.mark.parametrize("count", [200, 5000])
def test_the_interval_of_a_mean_is_the_paired_t_interval(tmp_path, count):
    generator = np.random.default_rng(0)
    before = generator.uniform(1, 9, count)
    after = before + generator.normal(0, 0.3, count)
    run = open_run(write_run(tmp_path / "run", [{"kind": "a"}] * count, {0: losses(before), 1: losses(after)}))
    first, again = study_run(run).overall[0], study_run(run).overall[0]
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert (first.low, first.high) == (again.low, again.high) == pytest.approx((low, high), abs=0.05 * (high - low))


@pytest.mark.soak
def test_without_a_real_difference_intervals_cover_zero_and_alarms_are_rare(tmp_path, monkeypatch):
    """The bounds are three standard errors of 300 reports around 95% and 5%."""
    skip_the_slow_parts(monkeypatch)
    generator, covered, alarms = np.random.default_rng(0), 0, 0
    rows = [{"kind": str(kind)} for kind, size in enumerate([12, 15, 20, 20, 30, 30, 40, 60]) for _ in range(size)]
    for trial in range(300):
        level, tokens = generator.uniform(1, 4, len(rows)), generator.integers(5, 100, len(rows))
        evaluations = {step: losses(level + generator.normal(0, 0.3, len(rows)), tokens) for step in (0, 1)}
        findings = study_run(open_run(write_run(tmp_path / str(trial), rows, evaluations)))
        covered += findings.overall[0].low <= 0 <= findings.overall[0].high
        alarms += bool(findings.alarms)
    print(f"covered {covered / 300:.3f}, false alarms {alarms / 300:.3f}")
    assert 0.912 <= covered / 300 <= 0.988 and 0.012 <= alarms / 300 <= 0.088


def test_the_best_step_and_each_direction_are_known(tmp_path):
    def results(loss, right):
        return [{"loss": loss + n % 3 * loss, "tokens": 1, "values": {"token_accuracy": n < right}} for n in range(40)]

    evaluations = {0: results(2, 20), 5: results(1, 5), 9: results(3, 40)}
    run = open_run(write_run(tmp_path / "run", [{"kind": "a"}] * 40, evaluations, ["token_accuracy"]))
    assert {(c.metric, c.against): (c.steps[1], c.verdict) for c in study_run(run).overall} == {
        ("loss", "latest"): (9, "worse"),
        ("loss", "best"): (5, "better"),
        ("token_accuracy", "latest"): (9, "better"),
        ("token_accuracy", "best"): (5, "worse"),
    }


def test_two_runs_are_compared_only_where_that_is_fair(tmp_path):
    rows = [{"kind": "a", "n": n} for n in range(30)]

    def run(name, loss, text, rows=rows, metrics=("wer",), **options):
        results = [{"loss": loss + n / 99, "tokens": 1, "prediction": text, "reference": "a"} for n in range(len(rows))]
        return write_run(tmp_path / name, rows, {3: results}, list(metrics), **options)

    first = run("first", 2, "b")
    assert "second wins" in report([first, run("second", 1, "a")], [], [])
    assert (tmp_path / "second/compared-with-first.html").exists()
    findings = rank_runs([open_run(first), open_run(run("other", 1, "a", vocabulary="other"))])
    assert [c.metric for c in findings.overall] == ["wer"] and "tokenizers differ" in findings.notes[0]
    more = run("more", 1, "a", metrics=["wer", "cer"])
    for pair in ([first, more], [more, first]):
        assert "only one run has cer" in report(pair, [], [])
    with pytest.raises(UserError, match="did not evaluate the same rows"):
        report([first, run("shuffled", 1, "a", rows[::-1])], [], [])


def test_rescoring_equals_a_fresh_evaluation_and_leaves_the_run_alone(project):
    project.keys |= {"eval__generate__always": True, "eval__generate__max_new_tokens": 4}
    run, added = project.run(), ["chrf", "perplexity", "my_metrics.prompt_letters"]
    before = run.snapshot()
    report([run.path], added, ["kind"])
    fresh = project.run("fresh", eval__metrics=["token_accuracy", *added], eval__group_by=["kind"])
    assert Results(run.path / "rescored").lines() == fresh.lines()
    assert before.items() <= run.snapshot().items()
    for metrics, columns, message in [
        (["top5_accuracy"], [], "logits"),
        (["f1"], [], "needs labels"),
        ([], ["kin"], "'kind'"),
    ]:
        with pytest.raises(UserError, match=message):
            report([run.path], metrics, columns)
    project.write("eval", project.eval_rows[::-1])
    with pytest.raises(UserError, match="has changed since the run"):
        report([run.path], ["wer"], [])
    report([run.path], [], [])
    assert "The data has changed" in (run.path / "report.html").read_text()


def test_a_killed_run_with_only_step_zero(project):
    run = project.run(code=1, before=faults.at_step(2, faults.crash))
    loss = run.scores()["loss"]
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "spl')
    assert "the only one evaluated so far" in report([run.path], [], [])
    page = (run.path / "report.html").read_text()
    assert "unfinished, at step 1 of 5" in page and f"{loss:.4f}" in page


def test_a_run_ends_with_its_verdict_and_a_confusion_matrix(project, model_folder):
    keys = {"task": "classification", "data__columns": {"text": "prompt", "label": "kind"}, "report": True}
    run = project.run(processes=2, model__name=model_folder("bert"), **keys)
    page = (run.path / "report.html").read_text()
    assert run.output.count("[95% interval]") == 1
    assert all(part in page for part in ("Confusion matrix", "git commit", "fingerprint", "learning rate"))


def test_the_page_is_refreshed_while_the_run_goes_on(project):
    job = project.start(report=True, train__max_steps=10**6, before=faults.at_step(3, faults.pause))
    try:
        job.wait_until((project.folder / "run/report.json").exists)
        assert job.alive() and "unfinished" in (project.folder / "run/report.html").read_text()
    finally:
        job.kill()


def verdict_of(path):
    report([path], [], [])
    return json.loads((path / "report.json").read_text())


@pytest.mark.parametrize(
    ("changes", "answer", "step"),
    [
        ((-0.5, -0.9, -0.7), "Training helped", "holds step 20, picked by this score. At the last evaluation, step 30"),
        ((-0.5, -0.5, -0.5), "Training helped", "holds step 10"),
        ((-0.001, -0.002, -0.002), "Training changed almost nothing", "at step 20"),
        ((0.001, 0.002, 0.002), "Training changed almost nothing", "No step beat step 0"),
        ((0, 0, 0), "Training changed nothing", "as it was at step 0"),
        ((0.2, 0.3, 0.4), "Training hurt", "No step beat step 0"),
    ],
)
def test_the_answer_follows_the_size_of_the_change(tmp_path, changes, answer, step):
    before = np.random.default_rng(0).uniform(2, 4, 40)
    evaluations = {10 * n: losses(before + change) for n, change in enumerate((0, *changes))}
    verdict = verdict_of(write_run(tmp_path / "run", [{"kind": "a"}] * 40, evaluations))
    assert verdict["answer"].startswith(f"{answer}. loss on set") and step in verdict["answer"]
    assert ('id="alarms"' in (tmp_path / "run/report.html").read_text()) == (answer == "Training hurt")
    assert (verdict["overall"][0]["verdict"] == "unchanged") == (not any(changes))
    released = "set group metric higher_is_better against steps rows before after difference low high verdict"
    assert set(released.split()) <= verdict["overall"][0].keys() and verdict["format_version"] == 1


def test_the_score_that_picks_the_best_model_leads_even_if_it_is_a_groups(tmp_path):
    true, best = [*"ab" * 20], Checkpoint(best="eval_set_kind_b_accuracy")
    evaluations = {0: labelled("a" * 40, true), 1: labelled("b" * 40, true), 2: labelled(true, true)}
    run = write_run(tmp_path / "run", [{"kind": kind} for kind in true], evaluations, ["accuracy"], checkpoint=best)
    assert "accuracy on set (kind=b) went from 0.0000 to 1.0000 (+100.0 points) at step 1" in verdict_of(run)["answer"]


def test_a_share_stays_within_what_is_possible(tmp_path):
    evaluations = {0: labelled("abb", "aab"), 1: labelled("bab", "aab")}
    verdict = verdict_of(write_run(tmp_path / "run", [{"kind": "a"}] * 3, evaluations, ["accuracy"]))
    assert [(c["low"], c["high"]) for c in verdict["groups"] if c["metric"] == "accuracy"] == [(-1, 1)]


def test_no_average_over_classes_is_shown_for_a_group_of_one_class(tmp_path, capsys):
    true = [*"ab" * 20]
    evaluations = {0: labelled("b" * 40, true), 1: labelled("a" * 40, true)}
    run = write_run(tmp_path / "run", [{"kind": kind} for kind in true], evaluations, ["accuracy", "f1", "recall"])
    verdict, page = verdict_of(run), (run / "report.html").read_text()
    assert {c["metric"] for c in verdict["groups"]} == {"loss", "accuracy"} and "f1 by group" not in page
    assert {row["name"]: row["f1"] for row in verdict["classes"]["set"]} == {"a": 2 / 3, "b": 0}
    assert "b is never predicted" in page
    scoreboard = Scoreboard(SetMetrics(RunConfig.of(open_run(run).config), "set", BUILT_IN))
    for fields in evaluations[1]:
        scoreboard.add([Record(group={"kind": fields["reference"]}, **fields)])
    show_evaluation(1, scoreboard.result())
    assert capsys.readouterr().out.splitlines()[-2].split()[-3:] == ["1.0000", "-", "-"]


def scored(predictions, references, values):
    scoreboard, tally = scoreboard_of(["precision", "recall"]), Tally()
    records = (Record(prediction=p, reference=r, values=values) for p, r in zip(predictions, references, strict=True))
    assert len(list(tally.watch(scoreboard.add(list(records))))) == len(references)
    rows = sorted(tally.table().rows, key=lambda row: row.name) if tally.table() else []
    return scoreboard.result().scores, np.array([[*row.scores.values(), row.true] for row in rows]).T


LABEL = st.sampled_from("abcd")
LABELS = st.lists(LABEL, unique=True)


@given(st.lists(st.tuples(LABEL, LABEL), min_size=1) | st.lists(st.tuples(LABELS, LABELS), min_size=1))
def test_scores_by_class_are_scikit_learns(pairs):
    predicted, true = map(list, zip(*pairs, strict=True))
    if isinstance(true[0], list):
        predicted, true = [*predicted, ["a"]], [*true, ["b"]]
    scores, table = scored(predicted, true, {"probabilities": {}})
    if isinstance(true[0], list):
        predicted, true = map(MultiLabelBinarizer().fit(predicted + true).transform, (predicted, true))
    expected = np.array(sklearn.precision_recall_fscore_support(true, predicted, zero_division=0))
    assert table == pytest.approx(expected)
    assert (scores["precision"], scores["recall"]) == pytest.approx(expected[:2].mean(1))


TAG = st.sampled_from(["O", "B-PER", "I-PER", "B-ORG", "I-ORG"])


@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=8), max_size=6))
def test_scores_by_entity_type_are_seqevals(sentences):
    sentences = [*sentences, [("O", "B-PER")]]
    predicted, true = ([[pair[side] for pair in pairs] for pairs in sentences] for side in (0, 1))
    scores, table = scored(predicted, true, {"words": 1})
    expected = seqeval.sequence_labeling.precision_recall_fscore_support(true, predicted, zero_division=0)
    assert table == pytest.approx(np.array(expected))
    assert scores["precision"] == pytest.approx(seqeval.precision_score(true, predicted, zero_division=0))
    assert scores["recall"] == pytest.approx(seqeval.recall_score(true, predicted, zero_division=0))


def test_rows_are_picked_by_the_tasks_own_score(tmp_path):
    def tagged(tags, loss):
        return [
            {"loss": loss * (n < 20), "tokens": 1, "prediction": [said], "reference": [true], "values": {"words": 1}}
            for n, (said, true) in enumerate(zip(tags, ["O"] * 20 + ["B-A"] * 8, strict=True))
        ]

    evaluations = {0: tagged(["B-A"] * 20 + ["O"] * 6 + ["B-A"] * 2, 9), 1: tagged(["O"] * 20 + ["B-A"] * 7 + ["O"], 0)}
    run = open_run(write_run(tmp_path / "run", [{"kind": "a"}] * 28, evaluations, ["entity_f1"]))
    changes = pick_rows("set", [("", run, 0)], [("", run, 1)], [c.metric for c in study_run(run).overall]).listed
    assert [c.index for c in changes["improved"][:5]] == [20, 21, 22, 23, 24] and [
        c.index for c in changes["worsened"]
    ] == [27]


def sweep(folder, generator, gains, rows=60):
    level, data = generator.uniform(1, 4, rows), [{"kind": "ab"[n % 2]} for n in range(rows)]
    each = [{9: losses(level - gain + generator.normal(0, 0.3, rows))} for gain in gains]
    return [write_run(folder / f"lr{n}", data, own, train=Train(lr=n + 1.0)) for n, own in enumerate(each)]


@pytest.mark.soak
def test_equal_runs_are_rarely_told_apart_and_a_better_one_is_found(tmp_path, monkeypatch):
    """The bounds are three standard errors of 300 sweeps around 5%."""
    skip_the_slow_parts(monkeypatch)
    generator, false, found = np.random.default_rng(0), 0, 0
    for trial in range(300):
        ranking = rank_runs([open_run(path) for path in sweep(tmp_path / f"a{trial}", generator, [0] * 5)]).ranking
        false += any(standing.behind.verdict == "worse" for standing in ranking[1:])
    for trial in range(30):
        first, *rest = rank_runs(
            [open_run(p) for p in sweep(tmp_path / f"b{trial}", generator, [0, 0, 0.3, 0, 0])]
        ).ranking
        found += first.name == "lr2" and all(standing.behind.verdict == "worse" for standing in rest)
    print(f"false verdicts in {false} of 300 sweeps; the better run found in {found} of 30")
    assert 4 <= false <= 26 and found >= 27


def test_a_ranking_names_the_runs_their_keys_and_where_the_winner_is_worse(tmp_path):
    generator = np.random.default_rng(0)
    paths = sweep(tmp_path, generator, [0, np.array([2, -0.6] * 30), 0.69, 0.2])
    text = report(paths, [], [])
    verdict = json.loads((paths[-1] / "compared-with-lr0-and-2-more.json").read_text())
    assert [row["run"] for row in verdict["ranking"]][2:] == ["lr3", "lr0"] and "train.lr" in text.splitlines()[2]
    assert {row["run"]: row["settings"]["train.lr"] for row in verdict["ranking"]}["lr3"] == "4.0"
    assert "leads, but not alone" in text and " is worse: set, kind=" in text
    assert "lr1 wins" in report([paths[0], paths[1], paths[2]], [], [], by="eval_set_kind_a_loss")
    for pair in (paths[::2], paths[2::-2]):  # Of two, the first is `before`, whichever wins.
        assert "lr2 wins" in report(pair, [], [])
        [change] = json.loads((pair[1] / f"compared-with-{pair[0].name}.json").read_text())["overall"]
        assert change["verdict"] == ("better" if pair[1] == paths[2] else "worse")
    with pytest.raises(UserError, match="eval_set_loss"):
        report(paths, [], [], by="los")


@pytest.mark.soak
def test_kept_columns_are_in_every_line_also_after_rescoring(project):
    rows = [row | {"id": n, "tokens": "mine", "meta": {"by": "x"}} for n, row in enumerate(project.eval_rows)]
    project.keys |= {"data__eval": project.write("ids", rows), "eval__keep_columns": ["id", "tokens", "meta.by"]}
    run = project.evaluate(processes=2)
    report([run.path], ["perplexity"], [])
    for results in (run, Results(run.path / "rescored")):
        kept = [line["columns"] for line in results.predictions()]
        assert kept == [{"id": n, "tokens": "mine", "meta.by": "x"} for n in range(11)]
    assert "no set has a column 'ids'" in project.refusal("other", eval__keep_columns=["ids"])


def seeded_sweep(folder, generator, gains, seeds=3, count=200):
    """A run's loss on a row is the row's, plus its setting's luck on it, its own, and its seed's on all rows.

    The two kinds of noise move a difference of two runs about equally.
    """
    level, runs = generator.uniform(2, 4, count), []
    for setting, gain in enumerate(gains):
        own = level - gain + generator.normal(0, 0.2, count)
        for seed in range(seeds):
            values = own + generator.normal(0, 0.2, count) + generator.normal(0, 0.283 / count**0.5)
            keys = {"seed": seed, "train": Train(lr=setting + 1.0)}
            runs.append(
                open_run(write_run(folder / f"{setting}-{seed}", [{"kind": "a"}] * count, {1: losses(values)}, **keys))
            )
    for run in runs:
        run.config = replace(run.config, data=runs[0].config.data)  # Else each names a file of its own.
    _, *others = rank_runs(runs).ranking
    assert len(others) == len(gains) - 1
    return [standing.behind.verdict for standing in others]


@pytest.mark.soak
@pytest.mark.parametrize(("settings", "seeds"), [(2, 3), (3, 3)])
def test_seeds_and_rows_are_both_allowed_for(tmp_path, monkeypatch, settings, seeds):
    skip_the_slow_parts(monkeypatch)
    rng = np.random.default_rng(0)
    false = sum("worse" in seeded_sweep(tmp_path / str(n), rng, [0] * settings, seeds) for n in range(300)) / 300
    gains = [0.17] + [0] * (settings - 1)
    found = sum(set(seeded_sweep(tmp_path / f"real{n}", rng, gains, seeds)) == {"worse"} for n in range(50)) / 50
    print(f"{settings} settings of {seeds} seeds: false verdicts {false:.3f}, found {found:.2f}")
    assert 0.012 <= false <= 0.088 and found >= 0.8


@pytest.mark.soak
def test_false_alarms_stay_rare_with_classes_tested(tmp_path, monkeypatch):
    skip_the_slow_parts(monkeypatch)
    rng, alarms = np.random.default_rng(0), 0
    true = [name for name, size in zip("abcdef", [15, 22, 30, 40, 60, 80], strict=True) for _ in range(size)]
    rows = [{"kind": "xyz"[n % 3]} for n in range(len(true))]
    for trial in range(300):
        chances = rng.uniform(0.3, 1, len(true))
        said = [np.where(rng.random(len(true)) < chances, true, rng.choice([*"abcdef"], len(true))) for _ in (0, 1)]
        evaluations = {step: labelled(own.tolist(), true) for step, own in enumerate(said)}
        findings = study_run(open_run(write_run(tmp_path / str(trial), rows, evaluations, ["accuracy"])))
        alarms += bool(findings.alarms) or any(row.fell for row in findings.tested_classes)
    print(f"false alarms with classes {alarms / 300:.3f}")
    assert len(findings.tested_classes) == 6 and alarms / 300 <= 0.088


def test_a_ranking_says_that_seeds_were_not_tested_and_where_a_class_is_behind(tmp_path):
    true = [*"a" * 200, *"b" * 22]
    said = {"most": "a" * 222, "some": [*"ab" * 100, *"b" * 22]}
    runs = [
        write_run(tmp_path / name, [{"kind": "x"}] * 222, {1: labelled(own, true)}, ["accuracy"], train=Train(lr=n + 1))
        for n, (name, own) in enumerate(said.items())
    ]
    text = report(runs, [], [], "accuracy")
    assert "Seeds were not tested" in text and "b gets 0 of 22 right, against 22 for some" in text


def test_seeds_are_compared_on_one_split(project):
    project.keys |= {"data__eval": {}, "data__eval_fraction": 0.5, "train__max_steps": 1}
    with pytest.raises(UserError, match=r"same data\.split_seed"):
        report([project.run(f"moved{seed}", data__split_seed=seed).path for seed in (1, 2)], [], [])
    assert "2 seeds" in report([project.run(f"s{seed}", seed=seed).path for seed in (1, 2)], [], [])


def test_a_metric_that_sets_rows_against_each_other_gets_no_interval(tmp_path):
    texts = {
        step: [{"loss": 1, "tokens": 1, "prediction": str(n % most)} for n in range(60)]
        for step, most in [(0, 40), (1, 60)]
    }
    verdict = verdict_of(write_run(tmp_path / "run", [{"kind": "a"}] * 60, texts, ["my_metrics.distinct"]))
    [change] = [change for change in verdict["overall"] if change["metric"] == "distinct"][:1]
    assert (change["after"], change["low"], change["verdict"]) == (1, None, "not tested")


def test_a_gain_that_guessing_could_match_says_so(tmp_path):
    true = [*"a" * 40, *"b" * 30, *"c" * 30]
    said = {0: labelled([*"b" * 40, *"c" * 40, *"ac" * 10], true), 5: labelled([*"a" * 35, *"b" * 15, *"a" * 50], true)}
    answer = verdict_of(write_run(tmp_path / "run", [{"kind": "x"}] * 100, said, ["accuracy"]))["answer"]
    assert (
        answer.startswith("Training helped, but it is not clearly better than always guessing") and "0.4000" in answer
    )


def test_training_that_moved_only_another_score_did_not_change_nothing(tmp_path):
    said = labelled("aabca", "abcab")
    evaluations = {0: said, 5: [row | {"loss": 0.5} for row in said]}
    answer = verdict_of(write_run(tmp_path / "run", [{"kind": "x"}] * 5, evaluations, ["accuracy"]))["answer"]
    assert answer.startswith("accuracy did not move, and it is not clearly better than always guessing")
