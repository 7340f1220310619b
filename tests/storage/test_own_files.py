"""A run touches only what it wrote."""

import shutil

import faults
import pytest
from faults import THEIRS, intact, plant

from plainloop.errors import UserError
from plainloop.storage.files import saving
from report import report

pytestmark = pytest.mark.slow


def test_a_run_in_a_folder_full_of_other_files(project):
    project.keys |= {"output_dir": ".", "report": True, "eval__every": 1, "checkpoint__every": 1, "checkpoint__keep": 1}
    plant(project.folder, THEIRS)
    project.run("", code=143, before=faults.at_step(2, faults.terminate), trackers=["tensorboard"])
    later = ["best/notes.md", "best/onnx/model.onnx", "checkpoints/step-000002/notes.md", "checkpoints/mine/a"]
    plant(project.folder, later)
    run = project.run("", 2)
    report([run.path], ["perplexity"], [])
    plant(project.folder, more := ["final/card.md", "rescored/a.txt", "predictions/eval/step-mine.jsonl", "trackers/a"])
    report([run.path], ["perplexity"], [])
    assert intact(project.folder, THEIRS + later + more) and (run.path / "best/model.safetensors").exists()

    project.run("", extra=["--overwrite"], data__train=None, report=False)
    assert intact(project.folder, THEIRS + later + more)
    ours = {str(file.relative_to(run.path)) for file in run.snapshot()} - {*THEIRS, *later, *more, ".lock"}
    expected = {"run.json", "config.yaml", "metrics.jsonl", "predictions/eval/step-000000.jsonl"}
    assert {name for name in ours if not name.startswith("job")} == expected | {"train.jsonl", "eval.jsonl"}
    assert project.run("", extra=["--overwrite"]).losses() == pytest.approx(project.run("b", output_dir="b").losses())
    assert intact(project.folder, THEIRS + later + more)


@pytest.mark.parametrize(
    "name",
    ["report.html", "report.json", "predictions/eval/step-000007.jsonl", "config.yaml", "run.json", "best/a", ".lock"],
)
def test_a_name_that_is_taken_is_refused_before_any_work(project, name):
    plant(folder := project.folder / "run", [name])
    assert name.split("/")[0] in project.refusal(report=True, extra=["--overwrite"] * ("json" in name))
    assert intact(folder, [name]) and sum(path.is_file() for path in folder.rglob("*")) == 1


def test_a_name_that_is_taken_later(project):
    run = project.run(code=143, before=faults.at_step(2, faults.terminate))
    plant(run.path, names := ["final/model.safetensors", "report.html", "rescored/a"])
    assert "holds final, which this run did not write" in project.refusal(processes=2)
    for metrics, name in (([], "report.html"), (["perplexity"], "rescored")):
        with pytest.raises(UserError, match=name):
            report([run.path], metrics, [])
    assert intact(run.path, names)


def test_overwrite_removes_nothing_for_a_run_that_cannot_start(project):
    before = (run := project.run()).snapshot()
    assert "would remove" in project.refusal(extra=["--overwrite"], model__name=str(run.path / "final"))
    assert "cannot import" in project.refusal(extra=["--overwrite"], eval__metrics=["no.such"])
    project.run(extra=["--overwrite", "--check"])
    assert run.snapshot() == before


TWO_STEPS = {"train__max_steps": 2}


def test_only_a_full_disk_is_blamed_on_a_full_disk(tmp_path):
    def fail_with(error):
        with saving(tmp_path / "file"):
            raise error

    with pytest.raises(RuntimeError, match="invalid storage"):
        fail_with(RuntimeError("invalid storage"))
    for error, advice in ((OSError(28, "No space left on device"), "Free some"), (OSError(36, "Too long"), "Mend")):
        with pytest.raises(UserError, match=advice):
            fail_with(error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["final", "best", "checkpoints", "checkpoints/step-000002", "predictions"])
@pytest.mark.in_ci("final", "checkpoints")
def test_nothing_is_deleted_through_a_link(project, name):
    project.keys |= {"checkpoint__every": 1, "checkpoint__keep": 1, "eval__every": 1}
    run = project.run(**TWO_STEPS)
    away = (run.path / name).rename(project.folder / "away")
    (run.path / name).symlink_to(away)
    before = {file: file.read_bytes() for file in away.rglob("*") if file.is_file()}
    assert len(project.run(train__max_steps=5).losses()) == 5
    if not (run.path / name).is_symlink():
        shutil.rmtree(run.path / name)
        (run.path / name).symlink_to(away)
    assert len(project.run(train__max_steps=1, extra=["--overwrite"]).losses()) == 1
    assert before and all(file.read_bytes() == content for file, content in before.items())
    assert not (run.path / name).is_symlink() and not list(run.path.glob(".*.old"))
