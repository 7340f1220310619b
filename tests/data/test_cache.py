import sys

import pytest
import tiny

from plainloop.models.chat import Chat

TASK = """
from plainloop.tasks.causal_lm import CausalLM

class Mine(CausalLM):
    def encode(self, fields):
        return super().encode(fields) * {copies}
"""


def test_a_second_start_does_not_tokenize(project, monkeypatch):
    first = list(project.load()[1])
    monkeypatch.setattr(Chat, "encode", lambda *_: pytest.fail("tokenized again"))
    assert list(project.load()[1]) == first


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model__chat_template": tiny.CHATML.replace("\n", ": ")},
        {"model__chat_template": "{{ style }}" + tiny.CHATML, "model__chat_template_kwargs": {"style": "the"}},
        {"model__add_tokens": ["the cat", " sat on", " dog"]},
        {"model__max_length": 30, "data__too_long": "truncate"},
        {"data__columns": {"prompt": "kind"}},
    ],
)
def test_changed_options_are_never_served_stale_tokens(project, keys):
    before = [example.inputs for example in project.load()[1]]
    cached, fresh = ([e.inputs for e in project.load(data__streaming=s, **keys)[1]] for s in (False, True))
    assert before != cached and str(cached) == str(fresh).replace("(", "[").replace(")", "]")


def test_a_changed_file_of_the_same_size_is_read_again(project):
    project.load()
    project.write("train", project.train_rows[::-1])
    task, data, _ = project.load()
    assert project.train_rows[-1]["prompt"] in task.show(next(iter(data)))


def test_changed_task_code_is_run_again(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    for copies in (1, 10):
        (project.folder / "my_own_task.py").write_text(TASK.format(copies=copies))
        sys.modules.pop("my_own_task", None)
        assert len(project.load(task="my_own_task.Mine")[1]) == 22 * copies
