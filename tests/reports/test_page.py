"""The page in a real browser, on a desktop and on a phone."""

import json
import random
import re
import shutil
import statistics
from pathlib import Path

import faults
import pytest
import simulated
import tiny
from harness import ROOT
from PIL import Image
from playwright.sync_api import sync_playwright
from simulated import HOSTILE, hurt_run, labelled, write_run
from task_rows import MODELS, rows_for

from plainloop.reports.views import word_errors
from report import report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="Needs chromium on the PATH.")]
LAYOUT = Path(__file__).with_name("layout.js").read_text()
WIDTHS = (1280, 390, 320)


@pytest.fixture(scope="module")
def look():
    """Opens the report on these runs. It must load nothing, and keep every cell on the screen."""

    def open_report(*paths):
        address, events = "file://" + report(list(paths), [], []).rpartition("Report: ")[2], []
        page = browser.new_page()
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(address)
            assert page.evaluate(LAYOUT) == []
            assert all(chart.bounding_box()["width"] > 200 for chart in page.locator("figure svg").all())
            assert page.locator("#reason").bounding_box()["y"] < 250
        assert set(events) == {address} and not page.locator("script").count()
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield open_report


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def test_users_text_stays_text(tmp_path, look):
    page = look(hurt_run(tmp_path / "run", HOSTILE))
    assert page.locator("figure svg").count() == 4 and not page.locator("img").count()
    assert HOSTILE in page.inner_text("#alarms") and HOSTILE in texts(page, "dd")
    assert all(HOSTILE[:40] in head for head in texts(page, ".warned .head")) and texts(page, ".warned .head")


def test_charts_mark_the_best_step_and_groups_share_a_scale(tmp_path, look):
    true = [*"ab" * 20]
    evaluations = {step: labelled(said, true) for step, said in ((0, "a" * 40), (7, true), (19, true))}
    page = look(write_run(tmp_path / "run", [{"kind": kind} for kind in true], evaluations, ["accuracy"]))
    charts = page.locator("details", has_text="accuracy by group").locator("svg").all()
    labels = [chart.locator("text").all_text_contents() for chart in charts]
    assert len(labels) == 2 and labels[0] == labels[1] and labels[0][:4] == ["0", "7", "19", "step"]
    assert all(0 <= float(label) <= 1 for label in labels[0][4:]) and all(c.locator("#best").count() for c in charts)


@pytest.mark.soak
def test_eight_long_class_names_fit_a_phone(tmp_path, look):
    true = [f"general_question_answering_{n % 8}" for n in range(12000)]
    evaluations = {0: labelled(true[::-1], true), 1: labelled(true, true)}
    page = look(write_run(tmp_path / "run", [{"kind": "a"}] * len(true), evaluations, ["f1"]))
    assert page.locator(".confusion td").count() == 64 and page.locator(".classes tr").count() == 9


@pytest.mark.parametrize("task", MODELS)
@pytest.mark.in_ci("causal_lm", "classification")
def test_a_run_of_each_task(project, model_folder, look, task):
    name = model_folder(MODELS[task]) if MODELS[task] else str(ROOT / "samples/tiny-audio-chat")
    file = project.write("rows", [row | {"remark": "UNUSED"} for row in rows_for(task, project) * 2])
    keys = {"task": task, "model__name": name, "data__train": file, "data__eval": file, "eval__every": 2}
    keys |= {"eval__metrics": ["exact_match"]} if task in ("causal_lm", "seq2seq", "multimodal") else {}
    page = look(project.run(**keys, eval__generate__max_new_tokens=4, train__lr=0.01).path)
    assert re.search(r"on eval (went from|is) .* step \d", page.inner_text("#reason"))
    assert re.search("by (this score|loss on eval)", page.inner_text("#qualified"))
    assert "12 of 12 rows is also in the training data" in page.inner_text("#caveats")
    assert "UNUSED" not in page.inner_text("body") and page.locator("dl .no").count()
    special = {"classification": ".confusion", "token_classification": "mark.entity sub", "speech": "dl mark.missed"}
    assert page.locator(special.get(task, "dd.input")).count()


def test_a_run_that_only_evaluates_leads_with_scores_cuts_and_worst_rows(project, look):
    chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user", "assistant")]
    quiz = [{"prompt": f"the cat {n}", "choices": ["sat", "ran"], "label": n % 2} for n in range(12)]
    sets = {"eval": project.keys["data__eval"], "quiz": project.write("quiz", quiz)}
    sets["chat"] = project.write("chat", [{"messages": chat}])
    run = project.evaluate(data__eval=sets, model__max_length=38, data__too_long="truncate")
    page, cut = look(run.path), next(line["truncated"] for line in run.lines() if line["set"] == "eval")
    assert page.inner_text("h1").startswith("accuracy on quiz: ") and not page.locator("figure").count()
    assert re.search(rf"In eval, {cut} of \d+ rows got truncated", page.inner_text("#caveats"))
    assert page.locator(".cut").count() and "what the model got" in texts(page, "dt")
    assert texts(page, "dl:has(dt:text-is('system')) dt")[1:5] == ["system", "user", "assistant", "user"]
    assert page.locator(".rows-wrong .choices mark.wrong").count() == page.locator(".rows-wrong .choices").count() > 0


def test_a_row_shows_every_column_that_the_model_got(project, model_folder, look):
    rows = [{"text": f"the cat {n}", "text_pair": "a dog", "label": "ab"[n % 2]} for n in range(12)]
    page = look(classify(project, model_folder, rows, rows, train__lr=0.0).path)
    assert "a dog" in texts(page, "dd.input")


def test_an_unfinished_run(project, look):
    page = look(project.run(code=1, eval__every=2, before=faults.at_step(4, faults.crash)).path)
    assert "unfinished, at step 3 of 5" in page.inner_text("body") and "at step 2" in page.inner_text("#reason")


def test_a_page_while_its_run_is_going(project, look):
    job = project.start(eval__every=2, before=faults.at_step(4, faults.pause))
    log = project.folder / "run/metrics.jsonl"
    try:
        job.wait_until(lambda: log.exists() and '"step": 3' in log.read_text(), pause=0.05)
        page = look(project.folder / "run")
        assert job.alive() and page.inner_text("h1").endswith("so far (unfinished, at step 3 of 5)")
        assert re.search(r"not finished when this was written, at \d\d:\d\d", page.inner_text("#qualified"))
    finally:
        job.kill()


def classify(project, model_folder, train, held_out, name="run", **keys):
    files = {"data__train": project.write("labelled", train), "data__eval": project.write("held", held_out)}
    own = {"task": "classification", "model__name": model_folder("bert"), "train__batch_size": 20, "train__lr": 0.01}
    return project.run(name, **files | own | keys)


def test_a_classifier_that_gives_one_class_has_not_been_helped(project, model_folder, look):
    rng = random.Random(0)
    held_out = [{"text": tiny.sentence(rng), "label": rng.choice("aaaabc")} for _ in range(200)]
    train = [{"text": tiny.sentence(rng), "label": "bc"[n] if n < 2 else "a"} for n in range(200)]
    run = classify(project, model_folder, train, held_out)
    page = look(run.path)
    assert set(run.texts()) == {"a"} and page.inner_text("h1") == "The model gives one answer to everything"
    assert re.search("(?s)'a' for all 200 rows.*always guessing the commonest class", page.inner_text("#qualified"))


def test_a_tagger_that_finds_nothing_leads_with_its_entities(project, model_folder, look):
    rng = random.Random(0)
    sentences = [rng.choices(tiny.WORDS, k=12) for _ in range(160)]
    rows = [{"tokens": words, "tags": rng.choices(["O", "B-A"], [30, 1], k=12)} for words in sentences]
    run = classify(project, model_folder, rows[:100], rows[100:], task="token_classification", train__lr=0.003)
    page, (first, *_, last) = look(run.path), run.lines("eval")
    assert last["loss"] < first["loss"] and page.inner_text("h1") == "The model finds no entity"
    assert page.inner_text("#reason").startswith("entity_f1 on eval")


def test_a_class_that_fell_is_named(project, model_folder, look):
    rng = random.Random(0)
    rows = [{"text": f"{word} {tiny.sentence(rng, 3)}", "label": word} for word in ["yes", "no", "maybe"] * 62]
    taught = classify(project, model_folder, rows[66:], rows[:66], "taught", train__epochs=8)
    hits = sum(line["prediction"] == line["reference"] == "maybe" for line in taught.predictions())
    changed = [row | {"label": row["label"].replace("maybe", "no")} for row in rows[66:]]
    run = classify(project, model_folder, changed, rows[:66], model__name="taught/final", train__epochs=4)
    page = look(run.path)
    assert f"maybe fell from {hits} of 22 right to none" in page.inner_text("#alarms")
    assert not page.locator("#nothing-worse").count() and "random head" not in page.inner_text("#alarms")


@pytest.mark.soak
def test_runs_that_differ_in_their_seed_are_the_noise(project, look):
    runs = [project.run(f"seed{seed}", seed=seed, eval__every=2) for seed in range(3)]
    page, losses = look(*(run.path for run in runs)), [run.scores()["loss"] for run in runs]
    mean, spread = statistics.mean(losses), statistics.stdev(losses)
    assert page.inner_text("h1") == f"3 seeds: a mean of {mean:.4f}, with a spread of {spread:.4f}"
    assert "this is the noise" in page.inner_text("#reason") and page.locator("#ranking tr").count() == 2
    slow = [project.run(f"slow{seed}", seed=seed, eval__every=2, train__lr=1e-5).path for seed in range(2)]
    page = look(*(run.path for run in runs), *slow)
    assert page.inner_text("h1") == "seed* wins" and "both the rows and the seeds" in page.inner_text("#qualified")


def test_every_wrong_question_is_on_the_page(project, look):
    rng = random.Random(0)
    quiz = [{"prompt": tiny.sentence(rng), "choices": ["sat", "ran"], "label": rng.randrange(2)} for _ in range(80)]
    run = project.evaluate(data__eval=project.write("quiz", quiz))
    wrong = [line["index"] for line in run.predictions() if line["prediction"] != line["reference"]]
    page = look(run.path)
    assert page.locator(".rows-wrong dl:visible").count() == 5
    page.click(f".rows-wrong summary:text-is('See all {len(wrong)}')")
    assert sorted(texts(page, "dl:visible .head b")) == sorted(f"quiz.jsonl, line {index + 1}" for index in wrong)
    assert texts(page, "dl:visible .choices .no") == ["✗ picked"] * len(wrong)
    assert json.loads((run.path / "report.json").read_text())["score"] == "eval_eval_accuracy"


@pytest.mark.soak
def test_two_and_five_runs(project, look):
    rates = {"none": 0.0, "low": 0.0001, "mid": 0.001, "high": 0.01, "wild": 3.0}
    runs = {name: project.run(name, train__lr=lr, eval__every=2, eval__group_by=["kind"]) for name, lr in rates.items()}
    for names in (["none", "high"], list(rates)):
        page = look(*(runs[name].path for name in names))
        ranked = sorted(names, key=lambda name: runs[name].scores()["loss"])
        assert texts(page, "#ranking td:first-child") == [f"{name}\ntrain.lr: {rates[name]}" for name in ranked]
        assert page.inner_text("h1").startswith(ranked[0]) and page.locator(".key").first.inner_text().split() == ranked


def test_a_ranked_row_shows_its_rank_and_each_passage_whole_and_once(tmp_path, look):
    page = look(simulated.retrieval_run(tmp_path / "run", [8, 1], [12, 1]))
    [card] = page.locator(".rows-worsened dl").all()
    assert "rank 8 → 12" in card.inner_text() and card.locator("dt").all_inner_texts()[1:3] == ["query", "wanted"]
    assert card.inner_text().count(simulated.PASSAGE.strip()) == 2  # The wanted one, and the one that came first.


def test_see_all_opens_just_those_rows_with_their_pictures(tmp_path, look):
    true = [*"ab" * 15]
    before, after = labelled([*true[:20], *"c" * 10], true), labelled([*"c" * 8, *true[8:]], true)
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "one.png")
    rows = [{"kind": "a", "image": str(picture)}] * 30
    path = write_run(tmp_path / "run", rows, {0: before, 1: after}, ["accuracy"])
    page = look(simulated.with_facts(path, known_columns=["image", "label"]))
    page.click(".rows-worsened summary")
    names = texts(page, ".rows-worsened dl:visible .head b")
    assert names == [f"rows.jsonl, line {n}" for n in range(1, 9)]
    assert page.locator(".rows-worsened dl:visible img").count() == 8


def many_classes(folder):
    true = [f"international_transfer_{n % 50}" if n % 1000 else "rare" for n in range(1000)]
    evaluations = {0: labelled(true[::-1], true), 1: labelled(true[:700] + true[:300][::-1], true)}
    return [write_run(folder / "run", [{"kind": "a"}] * 1000, evaluations, ["accuracy", "f1"])]


def several_sets(folder):
    path = hurt_run(folder / "run")
    shutil.copytree(path / "predictions/set", path / "predictions/another_set_with_a_long_name")
    log = (path / "metrics.jsonl").read_text()
    (path / "metrics.jsonl").write_text(log + log.replace('"set": "set"', '"set": "another_set_with_a_long_name"'))
    return [path]


PAGES = {
    "unfinished": lambda folder: [simulated.with_facts(simulated.briefer_run(folder / "run"), finished_step=None)],
    "several sets": several_sets,
    "1,000 rows of 50 classes": many_classes,
    "three settings": lambda folder: simulated.class_sweep(folder, settings=3),
    "retrieval": lambda folder: [simulated.retrieval_run(folder / "run", range(1, 31), range(30, 0, -1))],
}


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.in_ci("three settings", "several sets")
def test_each_kind_of_page_fits_every_screen(tmp_path, look, name):
    paths = PAGES[name](tmp_path)
    report(paths[:1], [], [])
    page = look(*paths)
    assert page.locator("h1").count() == 1 and page.locator(".scores").count()
    if name == "three settings":
        assert len(texts(page, "#each-run b")) == 9 and "mean over the seeds" in page.inner_text("body")
        page.click("#each-run a")
        assert page.url == (paths[0] / "report.html").as_uri()


@pytest.mark.soak
@pytest.mark.skipif(not (ROOT / ".venv/firefox").exists(), reason="Needs make .venv/firefox.")
def test_the_same_pages_in_firefox(tmp_path):
    webdriver, programs = pytest.importorskip("selenium.webdriver"), ROOT / ".venv/firefox/bin"
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.binary_location = str(programs / "FirefoxApp/firefox")
    with webdriver.Firefox(options, webdriver.FirefoxService(str(programs / "geckodriver"))) as browser:
        for number, write in enumerate(PAGES.values()):
            page = Path(report(write(tmp_path / str(number)), [], []).rpartition("Report: ")[2])
            for width in WIDTHS:  # Its window cannot be as narrow as a phone.
                frame = page.with_name(f"{width}.html")
                frame.write_text(f'<iframe src="{page.name}" width="{width}" height="800"></iframe>')
                browser.get(frame.as_uri())
                browser.switch_to.frame(0)
                assert browser.execute_script(f"return (\n{LAYOUT})") == [], (page, width)
                assert browser.find_element("id", "reason").location["y"] < 250


def test_a_transcripts_errors_word_by_word():
    pieces = [(piece.text, piece.kind) for piece in word_errors("a b c d", "a x c d e")]
    assert pieces == [("a", ""), ("b", "missed"), ("x", "wrong"), ("c d", ""), ("e", "wrong")]
