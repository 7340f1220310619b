"""Both installs, outside the checkout, through to a training run."""

import ast
import os
import re
import shutil
import subprocess
import sys

import plain
import pytest
from harness import ROOT, Results, write_blocks

pytestmark = pytest.mark.slow

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}

IGNORED = shutil.ignore_patterns(".git", *(name.strip("/") for name in (ROOT / ".gitignore").read_text().split()))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.soak)])
def installed(request, tmp_path_factory):
    """The folder that was packed, and the environment of a user who has installed it."""
    folder = tmp_path_factory.mktemp("install")
    source, site = shutil.copytree(ROOT, folder / "source", ignore=IGNORED), folder / "site"
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", folder / "dist", source)
        [address] = (folder / "dist").iterdir()
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
            run(*git, *arguments)
        address = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, address)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "plainloop"}
    needs = re.findall(r"Requires-Dist: ([\w-]+)", next(site.glob("*/METADATA")).read_text())
    assert {"torch", "transformers", "accelerate", "datasets"} <= set(needs)
    return source, os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{os.environ['PATH']}"}


@pytest.mark.soak
def test_plainloop_new_writes_a_whole_copy_that_trains(project, installed):
    source, environment = installed
    run("plainloop", "new", copy := project.folder / "my copy", env=environment, cwd=project.folder)
    assert contents(copy) == contents(source)
    with pytest.raises(AssertionError, match="not an empty folder"):
        run("plainloop", "new", copy, env=environment, cwd=project.folder)

    run("plainloop", "new", small := project.folder / "small", "--minimal", env=environment)
    expected = {"minimal.py", "gather.py", "requirements.txt", "train.jsonl", "eval.jsonl"}
    assert {file.name for file in small.iterdir()} == expected
    assert "transformers>=" in (needs := (small / "requirements.txt").read_text()) and "datasets" not in needs

    [deleting] = re.findall(r"```bash\n(rm .*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    run("bash", "-ec", deleting, cwd=copy)
    project.keys["report"] = True
    run(sys.executable, "train.py", *project.flags(), cwd=copy, env=os.environ | ON_THE_CPU | {"PYTHONPATH": ""})
    assert (project.folder / "run/report.html").exists()
    assert Results(project.folder / "run").losses() == pytest.approx(project.run("here").losses(), abs=1e-5)


def test_fit_and_evaluate_in_a_project_that_has_our_names_for_its_own(project, installed):
    (home := project.folder / "home").mkdir()
    write_blocks("docs/own-loop.md", home)
    (home / "metrics.py").unlink()
    for name in ("config.py", "errors.py", "tasks/__init__.py", "train.py", "eval_loop.py"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("raise SystemExit('This is not a file of plainloop.')")
    (home / "metrics").mkdir()
    (home / "metrics/__init__.py").touch()
    (home / "metrics/mine.py").write_text("def f(record):\n    return len(record.prediction)\n")

    [copying] = re.findall(r"```bash\n(plainloop new .*?)```", (ROOT / "docs/own-loop.md").read_text(), re.DOTALL)
    run("bash", "-ec", copying, cwd=home, env=installed[1])
    files = [project.keys[key] for key in ("model__name", "data__train", "data__eval")]
    output = run(sys.executable, "tune.py", *files, cwd=home, env=installed[1] | ON_THE_CPU)

    fitted, evaluated = map(ast.literal_eval, output.splitlines()[-2:])
    model, tokenizer = plain.load(home / "runs/tuned/final")
    texts = [plain.generate(model, tokenizer, row, 64) for row in project.eval_rows]
    assert evaluated["f"] == pytest.approx(sum(map(len, texts)) / len(texts)) and "rougeL" in evaluated
    assert evaluated["loss"] == pytest.approx(plain.loss(model, tokenizer, project.eval_rows).item(), abs=1e-4)
    assert fitted == pytest.approx({f"eval_eval_{name}": score for name, score in evaluated.items()})
    assert (home / "runs/tuned/report.html").exists() and (home / "runs/tuned/final/README.md").exists()
