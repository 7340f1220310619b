"""TensorBoard, W&B, MLflow and the rest, through Accelerate. A resumed run continues the same curves."""

import uuid
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from config import Config
from errors import UserError, choices


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"trackers: unknown tracker '{name}'. They are {choices(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"trackers: {name} is not installed. Install it with: pip install {name}")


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
    settings = None if first_step else {key: str(value) for key, value in config.flat().items()}
    accelerator.init_trackers("plainloop", settings, arguments)
    if "mlflow" in config.trackers:
        ids["mlflow"] = accelerator.get_tracker("mlflow", unwrap=True).info.run_id
