"""A checkpoint's files: the weights as safetensors, the optimizer's state, and the progress as JSON with checksums."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.hashes import digest, hash_file
from plainloop.storage.files import (
    FORMAT_VERSION,
    check_format,
    files_in,
    remove_files,
)
from plainloop.storage.ownership import checkpoint_files
from plainloop.training.progress import Progress


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first. A folder that holds only the user's files is none."""
    found = [path for path in run.glob("checkpoints/step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted((path for path in found if checkpoint_files(path) or not files_in(path)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def check_weights(model: nn.Module, step: int) -> None:
    extremes = [torch.stack(weight.detach().aminmax()) for weight in model.parameters() if weight.requires_grad]
    if extremes and not torch.stack(extremes).isfinite().all():
        raise UserError(f"The weights are not finite after step {step}, and were not saved. Lower train.lr.")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def write_progress(folder: Path, progress: Progress) -> None:
    """Last of all, with a checksum of every other file."""
    files = {name: hash_file(folder / name) for name in files_in(folder)}
    stored = {"format_version": FORMAT_VERSION, **asdict(progress), "files": files}
    (folder / "state.json").write_text(json.dumps(stored | {"checksum": digest(stored)}, indent=1))


def remove_old_checkpoints(run: Path, keep: int, best_step: int | None) -> None:
    for path in list_checkpoints(run)[:-keep]:
        if step_of(path) != best_step:
            _remove_unless_linked(path)


def _remove_unless_linked(checkpoint: Path) -> None:
    if not (checkpoint.is_symlink() or checkpoint.parent.is_symlink()):
        remove_files(checkpoint, checkpoint_files(checkpoint))


def find_checkpoint(run: Path) -> tuple[Path | None, Progress]:
    """The newest checkpoint that is whole. Damaged ones are named, and set aside if there is one to go on from."""
    damaged = []
    for path in reversed(list_checkpoints(run)):
        try:
            state = _read_state(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            say(f"Skipping the damaged checkpoint {path} ({brief(error)}).")
            damaged.append(path)
            continue
        for skipped in damaged:
            _remove_unless_linked(aside := skipped.with_name(f"damaged-{skipped.name}"))
            with suppress(OSError):  # The user's files hold the name. It is replaced when its step is reached.
                say(f"It is now {skipped.rename(aside)}.")
        return path, state
    return None, Progress()


def _read_state(path: Path) -> Progress:
    stored = json.loads((path / "state.json").read_text())
    checksum = stored.pop("checksum", None)  # Format 1 has none.
    if (checksum or stored["format_version"] == 2) and checksum != digest(stored):
        raise ValueError("state.json does not match its checksum")
    check_format(stored, path)
    for name, expected in stored.pop("files").items():
        if hash_file(path / name) != expected:
            raise ValueError(f"{name} does not match its checksum")
    state = Progress(**{key: value for key, value in stored.items() if key != "format_version"})
    if not max(state.evaluated_step, state.best_step or 0) <= state.step == step_of(path):
        raise ValueError("the steps in state.json do not fit its folder's name")
    return state


def save_scaler(accelerator: Accelerator, folder: Path) -> None:
    if accelerator.scaler:
        torch.save(accelerator.scaler.state_dict() | {"ranks": accelerator.num_processes}, folder / "scaler.pt")


def load_scaler(accelerator: Accelerator, folder: Path) -> None:
    """If the checkpoint was saved without fp16, the loss scale starts afresh."""
    if accelerator.scaler and (folder / "scaler.pt").exists():
        scaler = torch.load(folder / "scaler.pt", weights_only=True)
        if "ranks" in scaler:  # See `accelerator_options`.
            scaler["scale"] *= scaler.pop("ranks") / accelerator.num_processes
        accelerator.scaler.load_state_dict(scaler)
