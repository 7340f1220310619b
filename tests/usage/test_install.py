"""Both installs, outside the checkout, through to a training run."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, Launch, Results

pytestmark = pytest.mark.slow

IGNORED = shutil.ignore_patterns(".git", *(name.strip("/") for name in (ROOT / ".gitignore").read_text().split()))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_plainloop_new_writes_a_whole_copy_that_trains(project, way):
    source, site, copy = (project.folder / name for name in ("source", "site", "my copy"))
    shutil.copytree(ROOT, source, ignore=IGNORED)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", project.folder / "dist", source)
        [address] = (project.folder / "dist").iterdir()
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
            run(*git, *arguments)
        address = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--target", site, address)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "plainloop"}

    command, environment = [site / "bin/plainloop", "new", copy], os.environ | {"PYTHONPATH": str(site)}
    run(*command, env=environment, cwd=project.folder)
    assert contents(copy) == contents(source)
    with pytest.raises(AssertionError, match="not an empty folder"):
        run(*command, env=environment, cwd=project.folder)

    run(site / "bin/plainloop", "new", small := project.folder / "small", "--minimal", env=environment)
    expected = {"minimal.py", "gather.py", "requirements.txt", "train.jsonl", "eval.jsonl"}
    assert {file.name for file in small.iterdir()} == expected
    assert "transformers>=" in (needs := (small / "requirements.txt").read_text()) and "datasets" not in needs

    [deleting] = re.findall(r"```bash\n(rm .*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    run("bash", "-ec", deleting, cwd=copy)
    project.keys["report"] = True
    Launch(["train.py", *project.flags()], folder=copy).wait()
    assert (project.folder / "run/report.html").exists()
    assert Results(project.folder / "run").losses() == pytest.approx(project.run("here").losses(), abs=1e-5)
