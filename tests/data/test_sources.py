"""Each source's own shape, mixes of sources, rows that are skipped, and tokenizing on every core."""

import json
import os
import time
from collections import Counter
from itertools import islice

import datasets
import plain
import psutil
import pytest
import tiny
from harness import Job

from plainloop.data import parallel
from plainloop.data.fields import as_list
from plainloop.data.mixes import short_names
from plainloop.data.order import step_examples
from plainloop.errors import UserError


@pytest.fixture
def mix(project):
    others = [{"q": {"text": row["prompt"]}, "a": row["completion"]} for row in tiny.chat_rows(10, seed=5)]
    second = {"path": project.write("other", others), "columns": {"prompt": "q.text", "completion": "a"}}
    return [{"path": project.keys["data__train"], "weight": 0.5}, second | {"weight": 2.5}]


def epochs(project, mix, **keys):
    task, data, _ = project.load(data__train=mix, train__batch_size=1000, **keys)
    return [[(e.source, e.index) for e in step] for step in islice(step_examples(task.config, data, 0), 40)]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_weight_is_how_often_a_row_is_seen(project, mix, streaming):
    seen = epochs(project, mix, data__streaming=streaming)
    assert (
        seen
        == epochs(project, mix, data__streaming=streaming)
        != epochs(project, mix, data__streaming=streaming, seed=1)
    )
    for epoch in map(Counter, seen):
        assert {count for (source, _), count in epoch.items() if source == "train"} == {1}
        assert {epoch["other", index] for index in range(10)} <= {2, 3}
        assert streaming or Counter(source for source, _ in epoch.elements()) == {"train": 11, "other": 25}
    totals = Counter(source for epoch in seen for source, _ in epoch)
    assert (totals["train"], totals["other"]) == pytest.approx((11 * 40, 25 * 40), rel=0.1)


def test_the_loss_is_logged_by_source_and_the_check_shows_the_shares(project, mix):
    mix = [source | {"weight": 1} for source in mix]
    run = project.run(processes=2, data__train=mix, train__batch_size=32, data__eval={})
    model, tokenizer = plain.load(project.keys["model__name"])
    [line] = run.lines("train")
    for name, rows in (("train", project.train_rows), ("other", tiny.chat_rows(10, seed=5))):
        assert line[f"loss_{name}"] == pytest.approx(plain.loss(model, tokenizer, rows).item(), abs=1e-4)
    assert f"{10 / 32:.1%}" in run.output and "first example of other" in run.output


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.soak
def test_a_real_mix_is_the_same_on_three_processes_and_across_a_kill(project, real_data, model_folder, streaming):
    maths = {"path": str(real_data / "gsm8k/train.jsonl"), "columns": {"prompt": "question", "completion": "answer"}}
    project.keys |= {"data__train": [{"path": str(real_data / "dolly/train.jsonl"), "weight": 0.5}, maths]}
    project.keys |= {"data__too_long": "drop", "train__max_steps": 8, "checkpoint__every": 2}
    project.keys |= {"data__streaming": streaming, "data__shuffle_buffer": 50, "model__max_length": 512}
    project.keys |= {"model__name": model_folder("llama", max_position_embeddings=512)}
    whole = project.run("whole")
    job = project.start("killed", 3)
    job.wait_until((project.folder / "killed/checkpoints/step-000002").exists)
    job.kill()
    resumed = project.run("killed", 3)
    assert "Resuming" in resumed.output and {"loss_dolly", "loss_gsm8k"} <= {k for n in whole.lines() for k in n}
    for ours, theirs in zip(whole.lines("train"), resumed.lines("train"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_rows_are_held_out_of_every_source(project, mix):
    run = project.run(data__train=mix, data__eval={}, data__eval_fraction=0.2, report=True)
    assert run.scores()["examples"] == 4 + 2 and len({line["index"] for line in run.predictions("heldout")}) == 6


def test_sources_are_named_by_what_tells_them_apart():
    assert short_names(["d/dolly/train.jsonl", "d/maths/train.jsonl", "openai/gsm8k"])[2] == "gsm8k"
    assert short_names(["d/dolly/train.jsonl", "d/maths/train.jsonl"]) == ["dolly", "maths"]
    assert short_names(["a.csv", "a.csv"]) == ["a_1", "a_2"]


def test_a_map_gives_any_number_of_rows_and_an_edit_to_it_counts(project):
    code = """
        def reshape(row):
            return {"a": None, "b": row, "c": [row, row | {"completion": ANSWER}]}[row["kind"]]
    """
    kinds, source = Counter(row["kind"] for row in project.eval_rows), {"path": "eval.jsonl", "map": "mine.reshape"}
    for answer in ("cat", "dog"):
        project.module("mine", code.replace("ANSWER", repr(answer)))
        lines = project.evaluate(answer, data__eval={"eval": source}).predictions()
        assert len(lines) == kinds["b"] + 2 * kinds["c"] and answer in [line["reference"] for line in lines]
    project.module("mine", "def reshape(row):\n    return row['kinds']")
    message = project.refusal(data__train=None, data__eval={"eval": source})
    assert "eval.jsonl, line 1, line 2" in message and "KeyError: 'kinds'" in message


@pytest.mark.parametrize("streaming", [False, True])
def test_bad_rows_can_be_skipped_and_are_listed(project, streaming):
    keys = {"data__streaming": streaming, "train__max_steps": 3}
    clean = project.run("clean", **keys)
    for name, rows in (("train", project.train_rows), ("eval", project.eval_rows)):
        project.write(name, [*rows[:2], {"prompt": "a", "completion": None}, *rows[2:]])
    assert "data.bad_rows: skip" in project.refusal(**keys)
    run = project.run(processes=2, data__bad_rows="skip", **keys)
    assert run.losses() == pytest.approx(clean.losses(), abs=1e-4)
    assert (run.scores()["examples"], run.scores()["bad"]) == (11, 1)
    listed = [json.loads(line) for line in (run.path / "bad_rows.jsonl").read_text().splitlines()]
    assert [(row["set"], row["where"][-6:], row["cause"][:20]) for row in listed] == [
        (name, "line 3", "'completion' is null") for name in ("train", "eval")
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([{"prompt": " ", "completion": "a"}] * 2, "every prompt is empty"), ([{"q": "a"}], "no column 'prompt'")],
)
def test_a_set_that_is_wrong_throughout_is_never_skipped(project, rows, message):
    with pytest.raises(UserError, match=message):
        project.load(data__train=project.write("wrong", rows), data__bad_rows="skip")


@pytest.mark.parametrize("streaming", [False, True])
def test_class_names_of_saved_data_and_of_ids_in_lists(project, model_folder, streaming):
    names = datasets.List(datasets.ClassLabel(names=["z", "y"]))
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [[0, 1], [1, 0]]})
    rows.cast_column("label", names).save_to_disk(project.folder / "saved")
    keys = {"task": "classification", "model__name": model_folder("bert"), "data__train": None}

    def read(path, **more):
        data = project.load(data__eval=path, **keys | more)[2]["eval"]
        return [example.reference for example in data], " ".join(data.summary.notes)

    assert read(str(project.folder / "saved"), data__streaming=streaming) == ([["z", "y"]] * 2, "")
    found, note = read(project.write("either", list(rows)))
    assert found == [["1"], ["0"]] and "not as class ids" in note
    ids = [{"text": "a", "label": label} for label in ([0, 1], [1], [-1])]
    assert read(project.write("ids", ids)) == ([["0", "1"], ["1"], ["-1"]], "")


def test_lists_as_pandas_writes_them():
    assert as_list("""['a b' "it's"\n 'c']""", "") == as_list("""['a b', "it's", 'c']""", "") == ["a b", "it's", "c"]
    assert as_list("[ 0 -1 12]", "") == [0, -1, 12]
    with pytest.raises(UserError, match="must be a list"):
        as_list("[0 1 ... 8 9]", "")


def tokenized(project, alone, bad_rows):
    parallel.SECONDS_ALONE, datasets.config.HF_DATASETS_CACHE = alone, project.folder / f"cache{alone}"
    try:
        _, data, _ = project.load(data__bad_rows=bad_rows)
    except UserError as error:
        return str(error)
    return data.table.to_dict(), data.summary


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_every_core_gives_the_same_cache_and_messages_as_one(project, bad_rows):
    rows = tiny.chat_rows(600)
    rows[300]["completion"], rows[599]["prompt"], rows[400]["images"] = None, "cat " * 300, ["a.png"]
    project.write("train", rows)
    one, many = (Job(project.folder, 1, tokenized, project, alone, bad_rows).values[0] for alone in (1000, 0))
    assert one == many and ("line 301" in one if bad_rows == "error" else one[1].examples == 598)


def slow_items(file):
    parallel.SECONDS_ALONE = 0
    for _, pid in parallel.in_parallel(lambda _: time.sleep(0.001) or os.getpid(), range(10**9)):
        if pid != os.getpid():
            file.write_text(str(pid))
            time.sleep(60)


def test_workers_end_with_a_killed_run(tmp_path):
    job = Job(tmp_path, 1, slow_items, file := tmp_path / "pid")
    job.wait_until(lambda: file.exists() and file.read_text())
    workers = psutil.Process(job.ranks[0].pid).children()
    job.kill()
    _, alive = psutil.wait_procs(workers, 5)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
