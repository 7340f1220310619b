"""TensorBoard, W&B, MLflow and the rest, through Accelerate. A resumed run continues the same curves."""

import re
import sys
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import filter_trackers

from plainloop.config import Config
from plainloop.errors import UserError, brief
from plainloop.hashes import digest
from plainloop.imports import require
from plainloop.privacy import masked

_REMEDY = "Mend it, or take it out of trackers, and run the same command."


def start_trackers(accelerator: Accelerator, config: Config, ids: dict[str, str], first_step: int) -> None:
    """`ids` holds what each service calls this run. It is filled in here, and kept in run.json."""
    if not config.trackers:
        return
    folder = Path(config.output_dir)
    accelerator.project_configuration.set_directories(str(folder / "trackers"))
    accelerator.log_with = filter_trackers(config.trackers, accelerator.logging_dir)
    arguments: dict[str, Any] = {
        "tensorboard": {"purge_step": first_step},  # Hides what a crashed attempt logged after its checkpoint.
        "wandb": {"id": ids.setdefault("wandb", uuid.uuid4().hex[:12]), "resume": "allow", "name": folder.name},
        "mlflow": {"run_id": ids.get("mlflow"), "run_name": folder.name},
    }
    if (command := re.sub(r"(--\S+) ", r"\1=", " ".join(sys.argv))) != masked(command):
        arguments["wandb"]["settings"] = {"x_disable_meta": True}  # It would store the command line.
    settings = {_safe_name(key): str(value) for key, value in config.flat().items()}
    try:
        accelerator.init_trackers("plainloop", None if first_step or "mlflow" in ids else settings, arguments)
        if "mlflow" in config.trackers:
            ids["mlflow"] = accelerator.get_tracker("mlflow", unwrap=True).info.run_id
    except Exception as error:
        raise UserError(f"trackers: cannot start {', '.join(config.trackers)} ({brief(error)}). {_REMEDY}") from error


def track(accelerator: Accelerator, values: dict[str, float], step: int) -> None:
    for tracker in accelerator.trackers:
        try:
            tracker.log(_for_mlflow(tracker.tracker, values, step) if tracker.name == "mlflow" else values, step=step)
        except Exception as error:
            raise UserError(f"The tracker {tracker.name} failed at step {step} ({brief(error)}). {_REMEDY}") from error


def _for_mlflow(run: Any, values: dict[str, float], step: int) -> dict[str, float]:
    """It would keep two points for a step that is done again after a resume."""
    named, earlier = {_safe_name(key): value for key, value in values.items()}, run.data.metrics
    return {k: value for k, value in named.items() if k not in earlier or step > _last_step(run.info.run_id, k)}


@cache
def _last_step(run_id: str, key: str) -> int:
    history = require("mlflow", "trackers").MlflowClient().get_metric_history(run_id, key)
    return max(point.step for point in history)


def _safe_name(name: str) -> str:
    """MLflow refuses most punctuation, and long names. A digest keeps `C++` and `C#` apart."""
    safe = re.sub(r"[^\w. /-]|/(?=[./])", "_", name)[:240]
    return name if safe == name else f"{safe}-{digest(name)[:6]}"
