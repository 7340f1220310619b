"""Rows stay the same rows: on one side of a split, and from one evaluation to the next."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import faults
import pytest
import tiny

from plainloop.config import RunConfig
from plainloop.data.sources import mix, open_source, open_sources
from plainloop.data.split import split_sources
from plainloop.errors import UserError
from plainloop.startup.summary import rows_in_train

TWO_STEPS = {"train__max_steps": 2}


def shorten_the_evaluation_file(model):
    file = Path("eval.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_streamed_evaluation_file_that_is_edited_stops_the_run(project, processes):
    project.keys |= {"data__streaming": True, "train__max_steps": 3, "eval__every": 1}
    edit = faults.at_step(2, shorten_the_evaluation_file, rank=0)
    assert "its rows are not those" in project.refusal("run", processes, before=edit)
    assert not (project.folder / "run/predictions/eval/step-000002.jsonl").exists()
    project.write("eval", project.eval_rows)
    assert [line["examples"] for line in project.run().lines("eval")] == [11] * 4


@pytest.mark.parametrize("streaming", [False, True])
def test_an_evaluation_map_that_is_edited_stops_a_resume(project, streaming):
    project.keys |= {"data__eval": {"eval": {"path": "eval.jsonl", "map": "maps.shape"}}, "data__streaming": streaming}
    project.module("maps", "def shape(row): return row")
    project.run(**TWO_STEPS)
    project.module("maps", "def shape(row): return row | {'completion': 'a'}")
    assert ("eval: other rows" if streaming else "its rows are not those") in project.refusal(train__max_steps=3)
    project.module("maps", "def shape(row): return dict(row)")
    assert len(project.run(train__max_steps=3).losses()) == 3


MAPS = """
import random
seen, own = set(), random.Random()

def first_sight(row):
    with open("calls", "a") as calls:
        calls.write(".")
    if row["prompt"] not in seen:
        seen.add(row["prompt"])
        return row | {"draw": own.random()}

def drawing(row):
    return row | {"draw": random.random()}
"""


def sides(project, **keys):
    train, sets = open_sources(RunConfig.of(project.config(data__eval={}, data__eval_fraction=0.3, **keys)), [])
    return [row.data["prompt"] for row in train], [row.data["prompt"] for row in sets["heldout"]]


@pytest.mark.parametrize(("function", "streaming"), [("first_sight", False), ("drawing", False), ("drawing", True)])
def test_a_map_with_state_or_chance_puts_each_row_on_one_side(project, monkeypatch, function, streaming):
    project.module("maps", MAPS)
    monkeypatch.chdir(project.folder)
    monkeypatch.setitem(sys.modules, "maps", module := type(sys)("maps"))
    vars(module).update(runpy.run_path("maps.py"))
    source = {"path": "train.jsonl", "map": f"maps.{function}"}
    train, held = sides(project, data__train=source, data__streaming=streaming)
    assert held and sorted(train + held) == sorted(row["prompt"] for row in project.train_rows)


@pytest.mark.slow
def test_a_map_runs_once_for_all_ranks_and_a_resume(project):
    project.module("maps", MAPS)
    project.keys |= {"data__train": {"path": "train.jsonl", "map": "maps.first_sight"}, "data__eval_fraction": 0.3}
    faults.time.sleep(1.1)  # Else the module might have been written after the ranks loaded it.
    project.run("run", 2, **TWO_STEPS)
    assert len(project.run("run", 2, train__max_steps=3).losses()) == 3
    assert len((project.folder / "calls").read_text()) == len(project.train_rows)
    assert "Turn data.streaming off" in project.refusal("stream", data__streaming=True, **TWO_STEPS)


def overlapping(project):
    rows = tiny.chat_rows(60, seed=3)
    return [project.write("one", rows[:8]), project.write("other", rows[::-1])]


def test_in_a_mix_copies_of_a_row_land_on_one_side(project):
    files = overlapping(project)
    for seed in range(10):
        train, held = sides(project, data__train=files, data__split_seed=seed)
        assert len(train + held) == 68 and not set(train) & set(held)


def test_a_released_run_keeps_its_split(project):
    config = RunConfig.of(
        project.config(data__train=overlapping(project), data__eval={}, data__eval_fraction=0.3, data__split_seed=1)
    )
    each = [
        split_sources([open_source(source, config, [])], 0.3, 1, None)[0][1] for source in config.data.train_sources
    ]
    resumed = replace(config, earlier_run={"data": {"data.eval.heldout": mix(each).fingerprint}})
    assert open_sources(resumed, [])[1]["heldout"].fingerprint == mix(each).fingerprint
    assert open_sources(config, [])[1]["heldout"].fingerprint != mix(each).fingerprint


@pytest.mark.parametrize(
    ("fraction", "streaming", "words"), [(0.99, False, "leaves no row"), (1e-9, True, "holds out no row")]
)
def test_an_empty_side_is_blamed_on_the_fraction(project, fraction, streaming, words):
    with pytest.raises(UserError, match=f"data.eval_fraction: .* {words}"):
        project.load(data__eval_fraction=fraction, data__streaming=streaming)
    (project.folder / "empty.jsonl").touch()
    with pytest.raises(UserError, match="it has no rows"):
        project.load(data__train=str(project.folder / "empty.jsonl"), data__eval_fraction=0.5)


ASKED = {
    "chat": ("causal_lm", lambda n, other: {"prompt": f"cat {n}", "completion": f"dog {other}"}),
    "messages": ("causal_lm", lambda n, other: {"messages": chat(f"cat {n}", f"dog {other}")}),
    "pairs": ("recipes.dpo.Preference", lambda n, o: {"chosen": chat(f"{n}", f"a {o}"), "rejected": chat(f"{n}", "b")}),
    "classes": ("classification", lambda n, other: {"text": f"cat {n}", "label": "ab"[other % 2], "id": other}),
    "retrieval": ("recipes.embedding.Embedding", lambda n, other: {"anchor": f"cat {n}", "positive": f"dog {other}"}),
}


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("case", ASKED)
def test_rows_that_share_their_input_land_on_one_side(project, case, streaming):
    task, row_of = ASKED[case]
    rows = [row_of(n, other) for n in range(30) for other in range(1 + n % 3)]
    project.keys |= {"task": task, "data__train": project.write("rows", rows), "data__streaming": streaming}
    project.keys |= {"model__labels": ["a", "b"]} if case == "classes" else {}
    _, train, sets = project.load(data__eval={}, data__eval_fraction=0.3)
    inputs = [n for n in range(30) for _ in range(1 + n % 3)]
    trained, held = ([inputs[example.index] for example in data] for data in (train, sets["heldout"]))
    assert not set(trained) & set(held) and len(trained + held) == 60 and (streaming or 17 <= len(held) <= 19)

    _, train, sets = project.load(data__eval=project.write("eval", [row_of(3, 7), row_of(40, 0)]))
    assert rows_in_train(sets["eval"], train) == 1


def test_rows_with_inputs_of_their_own_keep_their_sides_and_so_does_a_released_run(project):
    def held_out(rows, **facts):
        config = project.config(data__train=project.write("rows", rows), data__eval={}, data__eval_fraction=0.3)
        source = open_source(config.data.train_sources[0], RunConfig.of(config), [])
        [(_, by_rows)] = split_sources([source], 0.3, 0, None)
        earlier = {"data": {"data.eval.heldout": by_rows.fingerprint}} if facts else {}
        held = open_sources(RunConfig.of(config, earlier_run=earlier), ["prompt", "completion"])[1]["heldout"]
        return [(own.fingerprint, [row.index for row in own]) for own in (held, by_rows)]

    shared = [{"prompt": f"cat {n // 2}", "completion": f"dog {n}"} for n in range(40)]
    for rows in (shared[::2], [row | {"prompt": "Write."} for row in shared]):
        now, then = held_out(rows)
        assert now == then
    assert len(set(map(str, held_out(shared)))) == 2 and len(set(map(str, held_out(shared, resumed=True)))) == 1
