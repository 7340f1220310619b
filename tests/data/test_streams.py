from itertools import count, islice

import datasets
import pytest
import tiny
from harness import Job, Results

import train
from plainloop.config import updated
from plainloop.data.order import step_examples


@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (3, 2)])
def test_a_streamed_evaluation_equals_the_stored_one(project, processes, workers):
    project.keys |= {"eval__metrics": ["chrf"], "eval__group_by": ["kind"], "eval__generate__max_new_tokens": 4}
    streamed = project.evaluate("streamed", processes, data__streaming=True, data__workers=workers)
    stored = project.evaluate("stored", processes)
    assert streamed.lines() == stored.lines() and streamed.predictions() == stored.predictions()


def test_a_stream_is_shuffled_by_the_seed_and_gives_each_row_once_a_pass(project):
    def order(seed):
        task, data, _ = project.load(data__streaming=True, data__shuffle_buffer=6, seed=seed)
        return [example.index for step in islice(step_examples(task.config, data, 0), 5) for example in step]

    assert sorted(order(0)) == list(range(22)) and order(0) == order(0) != order(1)


def endless_rows():
    return (tiny.chat_rows(1, seed)[0] for seed in count())


def train_from_python(config, rows):
    config = updated(config, {"data.train": None, "data.eval": {}})
    return train.train(config, endless_rows, {"eval": datasets.Dataset.from_list(rows).to_iterable_dataset()})


def test_rows_from_python_may_never_end(project):
    runs = []
    for processes in (1, 2):
        config = project.config(name=f"run{processes}", train__max_steps=4, data__shuffle_buffer=10)
        assert Job(project.folder, processes, train_from_python, config, project.eval_rows).values == [0] * processes
        runs.append(Results(config.output_dir))
    assert len(runs[0].losses()) == 4 and runs[0].losses() == pytest.approx(runs[1].losses(), abs=1e-4)
    assert runs[1].scores()["examples"] == 11


def test_a_bad_row_late_in_a_stream_is_named(project):
    rows = [{"text": "a cat"}] * 1100 + [{"text": None}]
    message = project.refusal(
        processes=2, data__train=None, data__eval=project.write("late", rows), data__streaming=True
    )
    assert "late.jsonl, line 1101" in message
    assert not list((project.folder / "run").rglob("step-*"))
