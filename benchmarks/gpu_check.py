"""The GPU tests, then plainloop beside its peers, with no network and no data: make gpu-check

Each part has a process and a time limit of its own, and each result is written as soon as it is known. This file needs
only the standard library. The packages in wheels/, if that exists, are laid over the interpreter's own.
"""

import argparse
import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
# Each part with the most seconds that it may take. A call takes at most 470, so the parts come in rounds.
ROUNDS = [
    {"tests": 90, "train": 140, "eval": 120, "generate": 120},
    {"lora": 280, "grpo": 120, "choices": 70},
    {"shard": 50, "layers": 50, "qlora": 50, "pictures": 50, "configs": 270},
]
PARTS = {part: seconds for parts in ROUNDS for part, seconds in parts.items()}
GOALS = {"generate": 5, "eval": 2, "train": 2, "lora": 2, "grpo": 2, "choices": 2}  # Times the best peer's speed.
TESTS = {"tests": "tests/laws/test_gpu.py", "configs": "tests/laws/test_configs_on_a_gpu.py"}


def interpreter(wheels: Path, folder: Path) -> str:
    """This one; or a throwaway environment that sees its packages and the wheels, so that nothing is installed."""
    if not wheels.is_dir():
        return sys.executable
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    for wheel in wheels.glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(packages)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "found.pth").write_text("".join(lines))
    return str(folder / "bin/python")


def arguments_for(part: str, options: argparse.Namespace, scratch: str, results: Path) -> list[str]:
    if part in TESTS:  # Without a GPU, these take the stand-in by themselves.
        return ["-m", "pytest", TESTS[part], f"--numprocesses={2 if options.small else 8}"]
    arguments = ["-m", "benchmarks.gpu_parts", part, scratch, str(results)]
    if options.small:
        arguments.append("--small")
    return ["-m", "tests.stand_in", *arguments] if options.stand_in else arguments


def run_part(command: list[str], log: Path, seconds: float) -> str:
    """How it ended."""
    if seconds <= 0:
        return "skipped for lack of time"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        part = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            return "failed" if part.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "cut off"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)


def describe(part: str, results: list[dict[str, Any]], small: bool) -> list[str]:
    lines = [f"  {r['side']}: failed ({r['error']})" for r in results if "error" in r]
    timed = sorted((result for result in results if "seconds" in result), key=lambda result: result["seconds"])
    ours = next((result for result in timed if result["side"] == "plainloop"), None)
    for result in timed:
        ratio = f", {result['seconds'] / ours['seconds']:.2f}x ours" if ours and result is not ours else ""
        gap = f", losses within {result['loss_gap']:.1e}" if "loss_gap" in result else ""
        mfu = f", MFU {result['mfu']:.0%}" if "mfu" in result else ""
        lines.append(f"  {result['side']}: {result['seconds']:.2f} s, {result['peak_mb']:.0f} MB{mfu}{ratio}{gap}")
    best_of_ours = next((result for result in timed if result["side"].startswith("plainloop")), None)
    best_peer = next((result for result in timed if not result["side"].startswith("plainloop")), None)
    if best_of_ours and best_peer and part in GOALS and not small:
        lead = best_peer["seconds"] / best_of_ours["seconds"]
        lines.append(f"  At its best, plainloop has {lead:.2f} times the best peer's speed. Goal: {GOALS[part]}.")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="Default: those of the round.")
    parser.add_argument("--round", type=int, choices=[1, 2, 3], default=1, help="Each takes up to eight minutes.")
    parser.add_argument("--small", action="store_true", help="Tiny sizes, to try the command on a CPU.")
    parser.add_argument("--stand-in", action="store_true", help="With --small: on the tests' stand-in for a GPU.")
    parser.add_argument("--seconds", type=float, help="For all parts together. Default: 470, or 1800 with --small.")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="From `make gpu-wheels`.")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check", help="For results.jsonl and the logs.")
    options = parser.parse_args()
    options.seconds = options.seconds or (1800 if options.small else 470)
    if options.stand_in and not options.small:
        parser.error("The stand-in says nothing of speed. Add --small.")
    deadline, out, failed = time.monotonic() + options.seconds, options.out.absolute(), False
    out.mkdir(parents=True, exist_ok=True)
    (results := out / "results.jsonl").write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        python = interpreter(options.wheels, Path(scratch, "python"))
        os.environ["HF_DATASETS_CACHE"] = str(Path(scratch, "cache"))
        for part in options.parts or ROUNDS[options.round - 1]:
            if options.stand_in and part in ("shard", "layers"):
                print(f"{part}: left out, as the stand-in has no FSDP")
                continue
            command = [python, *arguments_for(part, options, scratch, results)]
            started, share = time.monotonic(), PARTS[part] * options.seconds / 470
            ending = run_part(command, log := out / f"{part}.log", min(share, deadline - started))
            with results.open("a") as file:
                print(json.dumps({"part": part, "ending": ending}), file=file)
            own = [line for line in map(json.loads, results.read_text().splitlines()) if line["part"] == part]
            last_words = log.read_text().splitlines()[-1 if ending == "done" else -15 :] if log.exists() else []
            lines = describe(part, own, options.small) + (last_words if ending != "done" or len(own) == 1 else [])
            print(f"{part}: {ending}, in {time.monotonic() - started:.0f} s", *lines, sep="\n", flush=True)
            failed |= ending != "done"
    print(f"Results, and logs with the profiles: {out}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
