"""Run train.py on a GPU: a real one if the machine has any, else the stand-in. Always offline."""

import os
from contextlib import ExitStack
from functools import partial

import faults
import torch
from harness import ROOT, Launch, Results
from stand_in import stand_in

GPUS = torch.cuda.device_count()
HALF_BOUND = 0.03  # How far a loss in half precision may lie from fp32's, as a share of it.
PRECISIONS = {"bf16": "auto", "t4": "fp16"}
FOR_GOOD = ExitStack()


def enter(kind="bf16"):
    """For the rest of this process."""
    faults.go_offline()
    FOR_GOOD.enter_context(stand_in(kind))


def stand_in_and(*actions, kind="bf16"):
    """A `before` for Project.run."""
    return faults.together(partial(enter, kind), *actions)


def run(project, name="gpu", processes=1, kind="bf16", **keys):
    keys = {"precision": project.keys.get("precision", PRECISIONS[kind])} | keys
    if not GPUS:
        is_fast = kind == "bf16" and keys["precision"] != "fp32"
        actions = [faults.insist_on_fast_paths] if is_fast else []
        return project.run(name, processes, before=stand_in_and(*actions, kind=kind), **keys)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
    arguments = [str(ROOT / "train.py"), *project.flags(name, **keys)]
    environment = {"CUDA_VISIBLE_DEVICES": visible, "HF_HUB_OFFLINE": "1"}
    direct = processes == 1 and name != "gpu"  # The launcher's imports would double the time of the configs' runs.
    launch = Launch(arguments, processes, folder=project.folder, direct=direct, **environment)
    return Results(project.folder / name, launch.wait())
