"""Checkpoints: Accelerate's optimizer state, the trained weights as safetensors, and our own state as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from console import say
from errors import UserError, brief
from loading.sources import hash_file
from saving.files import FORMAT_VERSION, check_format, remove, saving


@dataclass
class State:
    """All that a resumed run needs beside weights and optimizer. Data order and dropout follow from the step."""

    step: int = 0
    evaluated_step: int = -1
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0

    def note_score(self, score: float, higher_is_better: bool) -> bool:
        """Returns whether it is the best so far."""
        best = self.best_score
        if math.isnan(score) or (best is not None and (score <= best if higher_is_better else score >= best)):
            self.evaluations_since_best += 1
            return False
        self.best_score, self.best_step, self.evaluations_since_best = score, self.step, 0
        return True


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoints/step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _trained_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Frozen weights are left out, and tied ones appear once."""
    stored = model.state_dict().keys()
    tensors = {name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def check_weights(model: Any, step: int) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if (
        trained
        and not torch.stack([torch.stack(parameter.detach().aminmax()) for parameter in trained]).isfinite().all()
    ):
        raise UserError(f"The weights are not finite after step {step}, and were not saved. Lower train.lr.")


def save_checkpoint(accelerator: Accelerator, model: Any, state: State, run: Path, keep: int) -> None:
    """For the main process alone: under DDP every rank holds the same state."""
    check_weights(model, state.step)
    with saving(run / "checkpoints" / f"step-{state.step:06d}") as folder:
        with accelerator.register_save_state_pre_hook(lambda models, weights, path: weights.clear()):
            accelerator.save_state(str(folder))
        (folder / "random_states_0.pkl").unlink()  # Each step seeds itself.
        save_file(
            {name: value.contiguous() for name, value in _trained_tensors(model).items()}, folder / "model.safetensors"
        )
        files = {file.name: hash_file(file) for file in folder.iterdir()}
        stored = {"format_version": FORMAT_VERSION, **asdict(state), "files": files}
        (folder / "state.json").write_text(json.dumps(stored, indent=1))
    for path in list_checkpoints(run)[:-keep]:
        if step_of(path) != state.best_step:
            remove(path.rename(path.with_name(f".{path.name}.partial")))  # Renamed first, so never seen half gone.


def find_checkpoint(run: Path) -> tuple[Path | None, State]:
    """The newest checkpoint that is whole. Damaged ones are named and set aside."""
    for path in reversed(list_checkpoints(run)):
        try:
            stored = json.loads((path / "state.json").read_text())
            check_format(stored, path)
            for name, expected in stored["files"].items():
                if hash_file(path / name) != expected:
                    raise ValueError(f"{name} does not match its checksum")
            return path, State(
                **{key: value for key, value in stored.items() if key not in ("format_version", "files")}
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            aside = path.with_name(f"damaged-{path.name}")
            say(f"Skipping the damaged checkpoint {path} ({brief(error)}). It is now {aside.name}.")
            remove(aside)
            path.rename(aside)
    return None, State()


def load_checkpoint(accelerator: Accelerator, model: Any, path: Path) -> None:
    stored, tensors = load_file(path / "model.safetensors"), _trained_tensors(model)
    if {name: value.shape for name, value in stored.items()} != {name: value.shape for name, value in tensors.items()}:
        raise UserError(f"The weights in {path} do not fit the model. Has the model behind model.name changed?")
    for name, tensor in tensors.items():
        tensor.copy_(stored[name])
    scaler = accelerator.scaler
    try:
        if not (path / "scaler.pt").exists():  # Saved without fp16: the loss scale starts afresh.
            accelerator.scaler = None
        with accelerator.register_load_state_pre_hook(lambda models, path: models.clear()):
            accelerator.load_state(str(path), load_kwargs={"weights_only": True})
    finally:
        accelerator.scaler = scaler
