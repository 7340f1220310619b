"""Run a script or a module on the stand-in: python -m tests.stand_in [--t4] (SCRIPT | -m MODULE) ARGUMENTS...

It is imported first, with no GPU, so its work must stand under `if __name__ == "__main__":`.
"""

import runpy
import sys

from . import stand_in


def main(arguments):
    if not arguments or arguments[-1] in ("--t4", "-m") or arguments[0] in ("-h", "--help"):
        sys.exit(__doc__)
    kind = "t4" if arguments[0] == "--t4" else "bf16"
    arguments = arguments[1:] if kind == "t4" else arguments
    run = runpy.run_module if arguments[0] == "-m" else runpy.run_path
    sys.argv = arguments[1:] if arguments[0] == "-m" else arguments
    run(sys.argv[0])  # Only its imports. Libraries that saw a GPU while they were imported would load its drivers.
    with stand_in(kind):
        run(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
