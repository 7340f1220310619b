"""minimal.py, with gather.py alone beside it, is train.py's run."""

import shutil

import faults
import gpus
import plain
import pytest
import tiny
from harness import ROOT, Job, Launch, Results, run_script


@pytest.fixture
def alone(project):
    """Four steps, of which the last has fewer rows than three ranks. The rate is high enough to tell them apart."""
    (folder := project.folder / "alone").mkdir()
    shutil.copy(ROOT / "plainloop/gather.py", folder)
    code = (ROOT / "minimal.py").read_text().replace("from plainloop.gather", "from gather")
    (folder / "minimal.py").write_text(code.replace("= 2e-5", "= 2e-3"))
    project.keys |= {
        "data__train": project.write("train", tiny.chat_rows(98)),
        "train__batch_size": 32,
        "train__lr": 2e-3,
    }
    return folder


def arguments(project):
    return ["minimal.py", *(project.keys[key] for key in ("model__name", "data__train", "data__eval")), "out"]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.in_ci("1")
def test_it_gives_the_lines_of_train_py_and_saves_the_model(project, alone, processes):
    Launch(arguments(project), processes, folder=alone).wait()
    lines, expected = Results(alone / "out").lines(), project.run().lines()
    assert len(lines) == len(expected) == 6
    for line, wanted in zip(lines, expected, strict=True):
        assert line.pop("group", None) == wanted.pop("group", None)
        assert line == pytest.approx(wanted, abs=1e-4)
    saved = plain.loss(*plain.load(alone / "out"), project.eval_rows).item()
    assert saved == pytest.approx(lines[-1]["loss"], abs=1e-4)


def test_it_runs_on_a_gpu(project, alone):
    job = Job(alone, 2, run_script, arguments(project), gpus.stand_in_and(faults.insist_that_the_group_ends)).wait()
    assert job.code == 0, job.output
    assert Results(alone / "out").losses() == pytest.approx(project.run().losses(), rel=gpus.HALF_BOUND)


def test_it_names_a_bad_row_and_overwrites_nothing(project, alone):
    project.write("eval", [*project.eval_rows, {"prompt": "a"}])
    assert "eval.jsonl, line 12: a row needs" in Job(alone, 1, run_script, arguments(project)).wait().output
    shutil.copytree(project.keys["model__name"], alone / "out")
    assert "out is not empty" in Job(alone, 1, run_script, arguments(project)).wait().output
