"""Write a working copy of plainloop, to change as you like."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

COPY = Path(__file__).parent / "copy"  # build_hook.py puts it in the wheel.
# With --minimal: these files, under these names.
MINIMAL = {"minimal.py": "minimal.py", "plainloop/gather.py": "gather.py"}
MINIMAL |= {"samples/tickets/train.jsonl": "train.jsonl", "samples/tickets/eval.jsonl": "eval.jsonl"}
MINIMAL_NEEDS = ("torch", "transformers", "accelerate", "numpy", "jinja2")
MINIMAL_STEPS = [
    "pip install -r requirements.txt",
    "accelerate launch minimal.py HuggingFaceTB/SmolLM2-135M-Instruct train.jsonl eval.jsonl tuned",
]


def write_minimal(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source, name in MINIMAL.items():
        (folder / name).write_bytes((COPY / source).read_bytes().replace(b"from plainloop.gather ", b"from gather "))
    lines = (COPY / "requirements.txt").read_text().splitlines(keepends=True)
    (folder / "requirements.txt").write_text("".join(line for line in lines if line.startswith(MINIMAL_NEEDS)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="plainloop", description=__doc__)
    parser.add_argument("command", choices=["new"])
    parser.add_argument("folder", type=Path, help="A new or empty folder.")
    parser.add_argument("--minimal", action="store_true", help="Only minimal.py, gather.py and what they need to run.")
    options = parser.parse_args()
    folder = options.folder
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            sys.exit(f"Error: {folder} exists and is not an empty folder. Choose another.")
        if options.minimal:
            write_minimal(folder)
        else:
            shutil.copytree(COPY, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    except OSError as error:
        sys.exit(f"Error: cannot write {folder} ({error}).")
    steps = [f"cd {shlex.quote(str(folder))}", *(MINIMAL_STEPS if options.minimal else ["make demo"])]
    print(f"Wrote {folder}. To install its requirements and run the demo:", *steps, sep="\n  ")
