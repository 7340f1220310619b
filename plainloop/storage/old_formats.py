"""Run folders of earlier formats. Reading one changes nothing; it takes today's format when its run goes on."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from plainloop.arguments import load_config
from plainloop.config import Config, updated, with_defaults
from plainloop.errors import UserError
from plainloop.storage.ownership import MODEL_FOLDERS, model_files


def upgrade_run(folder: Path, run: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no record of its code, its base weights, its own files, or of having saved a checkpoint."""
    if "earlier_defaults" not in run:
        run = run | {"earlier_defaults": _earlier_defaults(folder), "best_by_loss": True}
    if run["format_version"] > 1:
        return run | {
            key: run[key] for key in ("code", "code_changes", "weights", "files", "checkpointed", "with_towers")
        }
    candidates = {name: [folder / name, folder / f".{name}.old"] for name in MODEL_FOLDERS}
    files = {name: own for name, pair in candidates.items() if (own := model_files(pair[0]) or model_files(pair[1]))}
    facts = {"code": {}, "code_changes": [], "weights": [], "files": files, "with_towers": False}
    return run | facts | {"checkpointed": bool(run["finished_step"]) or _passed_a_checkpoint(folder)}


def read_config(folder: Path) -> Config:
    """A run's config.yaml. One that has no data.split_seed split its rows by `seed`."""
    config = load_config(folder / "config.yaml")
    return with_defaults(config, {"data.split_seed": config.seed if config.data.eval_fraction else 0})


def _earlier_defaults(folder: Path) -> dict[str, Any]:
    """Values that a run got by default, where an unset key now means something else. It goes on with them."""
    try:
        stored = read_config(folder).flat()
    except UserError:
        return {}
    defaults = {"data.split_seed": stored["seed"], "model.language": "en"}
    defaults |= {"eval.generate.max_new_tokens": 64, "task_options.max_new_tokens": 64}
    return {key: value for key, value in defaults.items() if stored.get(key) == value}


def with_earlier_defaults(config: Config, run: dict[str, Any]) -> Config:
    defaults = dict(run.get("earlier_defaults", {}))
    if sampled := defaults.pop("task_options.max_new_tokens", None):
        config = updated(config, {"task_options": {"max_new_tokens": sampled} | config.task_options})
    return with_defaults(config, defaults)


def _passed_a_checkpoint(folder: Path) -> bool:
    if any(re.search(r"step-0*[1-9]\d*$", path.name) for path in folder.glob("checkpoints/[!.]*")):
        return True
    with suppress(OSError, UserError):
        steps = re.findall(rb'"step": (\d+), "split": "train"', (folder / "metrics.jsonl").read_bytes())
        every = load_config(folder / "config.yaml").checkpoint.every
        return bool(every and steps and int(steps[-1]) > every)
    return False


def tidy_format_1(folder: Path) -> None:
    """Its temporary names carry no mark of ours, so only the exact ones that it used are taken up."""
    ours = r"\.(best|final|merged|step-\d{6,}(\.jsonl)?|run\.json|config\.yaml|metrics\.jsonl)"
    for parent in [folder, folder / "checkpoints", *folder.glob("predictions/*/")]:
        for path in parent.glob(".*"):
            if match := re.fullmatch(rf"({ours}\.\d+)\.(partial)|({ours})\.(old)", path.name):
                path.rename(path.with_name(f"{match[0].rpartition('.')[0]}.plainloop{path.suffix}"))
