import json
import shutil

import faults
import numpy as np
import pytest
from harness import Results
from playwright.sync_api import sync_playwright
from scipy import stats
from simulated import write_run

from errors import UserError
from report import report
from reporting.runs import Run
from reporting.verdict import compare_runs, study_run

HOSTILE = "<script>alert(1)</script><img src=//example.invalid/a.png> $x^2$ =1+1 {{ 7 * 7 }}"


def losses(values, tokens=None):
    tokens = np.ones(len(values), dtype=int) if tokens is None else tokens
    return [{"loss": float(value * count), "tokens": int(count)} for value, count in zip(values, tokens, strict=True)]


def hurt_run(path, name="b"):
    """Everything improves but the group `name`, and a group of three rows."""
    generator = np.random.default_rng(0)
    kinds = ["a"] * 150 + [name] * 30 + ["tiny"] * 3
    before = generator.uniform(2, 4, len(kinds))
    after = before + np.where(np.array(kinds) == "a", -0.5, 0.4) + generator.normal(0, 0.2, len(kinds))
    texts = {"prediction": HOSTILE, "reference": "plain"}
    evaluations = {step: [row | texts for row in losses(values)] for step, values in ((0, before), (10, after))}
    return write_run(path, [{"prompt": f"{n} {HOSTILE}", "kind": kind} for n, kind in enumerate(kinds)], evaluations)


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
    run = Run(write_run(tmp_path / "run", [{"kind": "a"}] * count, {0: losses(before), 1: losses(after)}))
    first, again = study_run(run).overall[0], study_run(run).overall[0]
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert (first.low, first.high) == (again.low, again.high) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_without_a_real_difference_intervals_cover_zero_and_alarms_are_rare(tmp_path):
    """The bounds are three standard errors of 300 reports around 95% and 5%."""
    generator, covered, alarms = np.random.default_rng(0), 0, 0
    rows = [{"kind": str(kind)} for kind, size in enumerate([12, 15, 20, 20, 30, 30, 40, 60]) for _ in range(size)]
    for trial in range(300):
        level, tokens = generator.uniform(1, 4, len(rows)), generator.integers(5, 100, len(rows))
        evaluations = {step: losses(level + generator.normal(0, 0.3, len(rows)), tokens) for step in (0, 1)}
        findings = study_run(Run(write_run(tmp_path / str(trial), rows, evaluations)))
        covered += findings.overall[0].low <= 0 <= findings.overall[0].high
        alarms += bool(findings.alarms)
    print(f"covered {covered / 300:.3f}, false alarms {alarms / 300:.3f}")
    assert 0.912 <= covered / 300 <= 0.988 and 0.012 <= alarms / 300 <= 0.088


def test_the_best_step_and_each_direction_are_known(tmp_path):
    def results(loss, right):
        return [{"loss": loss + n % 3 * loss, "tokens": 1, "values": {"token_accuracy": n < right}} for n in range(40)]

    evaluations = {0: results(2, 20), 5: results(1, 5), 9: results(3, 40)}
    run = Run(write_run(tmp_path / "run", [{"kind": "a"}] * 40, evaluations, ["token_accuracy"]))
    assert {(c.metric, c.against): (c.steps[1], c.verdict) for c in study_run(run).overall} == {
        ("loss", "latest"): (9, "worse"),
        ("loss", "best"): (5, "better"),
        ("token_accuracy", "latest"): (9, "better"),
        ("token_accuracy", "best"): (9, "better"),
    }


def test_two_runs_are_compared_only_where_that_is_fair(tmp_path):
    rows = [{"kind": "a", "n": n} for n in range(30)]

    def run(name, loss, text, rows=rows, metrics=("wer",), **options):
        results = [{"loss": loss + n / 99, "tokens": 1, "prediction": text, "reference": "a"} for n in range(len(rows))]
        return write_run(tmp_path / name, rows, {3: results}, list(metrics), **options)

    first = run("first", 2, "b")
    assert "better" in report([first, run("second", 1, "a")], [], [])
    assert (tmp_path / "second/compared-with-first.html").exists()
    findings = compare_runs(Run(first), Run(run("other", 1, "a", vocabulary="other")))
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
    assert "nothing to compare yet" in report([run.path], [], [])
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="Needs chromium on the PATH.")
def test_the_page_draws_offline_and_text_stays_text(tmp_path):
    report([hurt_run(tmp_path / "run", HOSTILE)], [], [])
    address, events = (tmp_path / "run/report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(address)
            boxes = [chart.bounding_box() for chart in page.locator("figure svg").all()]
            assert len(boxes) == 4 and all(box["width"] > 200 and box["height"] > 100 for box in boxes)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg path").count() > 20 and page.locator("script, img").count() == 0
        assert HOSTILE in page.inner_text("#alarms") and HOSTILE in page.locator("dd").all_inner_texts()
    assert set(events) == {address}
