"""A run touches only what it wrote."""

import faults
import pytest

from plainloop.errors import UserError
from report import report

pytestmark = pytest.mark.slow

THEIRS = [
    ".notes.partial",
    ".final.old",
    ".best.1.partial",
    "a/.b.old",
    "predictions/old/step-000009.jsonl",
    "notes.txt",
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def intact(folder, names):
    return all((folder / name).read_text() == f"my {name}" for name in names)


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
