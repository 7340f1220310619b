"""Write a working copy of plainloop, to change as you like."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

COPY = Path(__file__).parent / "copy"  # build_hook.py puts it in the wheel.


def main() -> None:
    parser = argparse.ArgumentParser(prog="plainloop", description=__doc__)
    parser.add_argument("command", choices=["new"])
    parser.add_argument("folder", type=Path, help="A new or empty folder.")
    folder = parser.parse_args().folder
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            sys.exit(f"Error: {folder} exists and is not an empty folder. Choose another.")
        shutil.copytree(COPY, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    except OSError as error:
        sys.exit(f"Error: cannot write {folder} ({error}).")
    print(
        f"Wrote {folder}. To install its requirements and run the demo:\n  cd {shlex.quote(str(folder))}\n  make demo"
    )
