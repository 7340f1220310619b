import json
import os
import subprocess
import sys

import pytest
from gpus import HALF_BOUND
from harness import ROOT

from benchmarks.gpu_check import PARTS, TESTS

pytestmark = pytest.mark.slow


def check(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--out={folder}", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    return done, [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


MEASURED = [part for part in PARTS if part not in TESTS]


@pytest.mark.parametrize(
    ("parts", "stand_in"),
    [(["generate"], False), *(pytest.param(MEASURED, stand_in, marks=pytest.mark.soak) for stand_in in (False, True))],
    ids=["one", "all", "all-on-the-stand-in"],
)
@pytest.mark.soak
def test_parts_run_at_small_sizes_and_each_peer_does_our_work(tmp_path, parts, stand_in):
    done, results = check(tmp_path, "--small", *["--stand-in"] * stand_in, "--parts", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    gaps = [(result["part"], result["loss_gap"]) for result in results if "loss_gap" in result]
    assert {part for part, _ in gaps} == set(parts) - ({"shard", "layers"} if stand_in else set())
    exact = [gap for part, gap in gaps if part != "qlora"]  # Its peer's weights are not rounded.
    assert max(exact) < (HALF_BOUND if stand_in else 1e-4)
    assert "aten::" in (tmp_path / "generate.log").read_text()


def test_a_part_that_is_cut_off_does_not_stop_the_next(tmp_path):
    done, results = check(tmp_path, "--small", "--seconds=1", "--parts", "eval", "train")
    assert done.returncode == 1 and [result["ending"] for result in results] == ["cut off"] * 2
