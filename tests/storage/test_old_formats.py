"""The folders that earlier releases wrote still open."""

import json
import shutil

import faults
import pytest
from harness import ROOT, Results

from report import report


@pytest.mark.slow
def test_a_run_folder_of_format_1_resumes_and_reports(project):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    project.keys = {"config": "run/config.yaml", "report": True}
    run = project.run("old/run", before=faults.in_folder(home))
    assert "Resuming from" in run.output and (run.path / "report.html").exists()
    assert run.losses() == pytest.approx(json.loads((home / "unbroken-losses.json").read_text()), abs=1e-4)


@pytest.mark.parametrize("name", ["finished", "lora", "classes", "lora-classes"])
@pytest.mark.slow
@pytest.mark.in_ci("finished", "lora-classes")
def test_format_1_resumes_extends_reports_and_compares(project, name):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    shutil.copytree(home / name, home / "untouched")
    (home / name / "best/notes.txt").write_text("mine")
    project.keys, at_home = {"config": f"{name}/config.yaml"}, faults.in_folder(home)
    run = project.run(f"old/{name}", before=at_home)
    assert ("Resuming from" if "lora" in name else "Nothing was changed") in run.output
    run = project.run(f"old/{name}", 2, before=at_home, train__max_steps=6, report=name == "lora")
    assert run.losses() == pytest.approx(json.loads((home / "extended-losses.json").read_text())[name], abs=1e-4)
    assert json.loads((run.path / "run.json").read_text())["format_version"] == 2
    assert ("Report: " in run.output) == (name == "lora")
    assert "loss" in report([home / "untouched", run.path], [], [])
    project.run(f"old/{name}", before=at_home, extra=["--overwrite"], train__max_steps=1)
    assert (home / name / "best/notes.txt").read_text() == "mine" and run.checkpoints() == [1]


def test_format_1_after_accidents(project):
    shutil.copytree(ROOT / "tests/format-1", home := project.folder / "old")
    project.keys, at_home = {"config": "run/config.yaml"}, faults.in_folder(home)
    logged = Results(home / "finished").scores()["loss"]
    again = project.evaluate("again", before=at_home, model__name="finished/checkpoints/step-000004")
    assert again.scores()["loss"] == pytest.approx(logged, abs=1e-5)
    (home / "run/best").rename(home / "run/.best.old")  # Killed between two renames.
    assert not list(project.run("old/run", before=at_home).path.glob(".*.old"))
    shutil.rmtree(home / "finished/checkpoints")
    project.keys["config"] = "finished/config.yaml"
    assert "--overwrite" in project.refusal("old/finished", before=at_home, train__max_steps=6)


SECOND = ROOT / "tests/format-2"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "run-88060dd"])
def test_a_run_folder_of_format_2_goes_on_and_reports(project, name):
    home = shutil.copytree(ROOT / "tests/format-1", project.folder / "old", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(SECOND / name, home / name)
    project.keys = {"config": f"{name}/config.yaml", "report": True, "train__max_steps": 4}
    run = project.run(f"old/{name}", before=faults.in_folder(home))
    assert "Resuming from" in run.output and "afresh." not in run.output.replace("would start afresh.", "")
    assert run.losses() == pytest.approx(json.loads((SECOND / "unbroken-losses.json").read_text()), abs=1e-4)
    assert (run.path / "report.html").exists()
    [change] = json.loads((run.path / "run.json").read_text())["code_changes"]
    assert 0 < len(change["files"]) <= 8, "The note on changed code is short."
