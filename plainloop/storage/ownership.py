"""Which files in a run's folder are the run's own. No other is ever changed, moved or removed."""

import json
import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from plainloop.config import Model
from plainloop.errors import UserError
from plainloop.hashes import digest
from plainloop.models.origins import find_file, weight_files
from plainloop.storage.files import files_in, link_above, remove_files

MODEL_FOLDERS = ("best", "final", "merged")
CARD = "README.md"
# What transformers and peft write. It serves where no list was kept: in format 1, and when a list is damaged.
_MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(\w+_)?config\.json|tokenizer\.(json|model)"
    r"|task_parameters\.safetensors"
    r"|chat_template\.jinja|(vocab|merges|added_tokens|special_tokens_map|normalizer)\.(json|txt)|\w*piece[\w.]*\.model"
)


def model_files(folder: Path) -> list[str]:
    names = [name for name in files_in(folder) if _MODEL_FILE.fullmatch(name)]
    return [*names, CARD] if "adapter_config.json" in names else names


def signed(card: str) -> str:
    """With a last line by which an edit of the rest shows."""
    return f"{card}\n<!-- Written by plainloop ({digest(card)}). Once you edit this card, it is kept. -->\n"


def is_our_card(file: Path) -> bool:
    with suppress(OSError, UnicodeError):
        text = file.read_text(encoding="utf-8")
        return text == signed(text.rpartition("\n<!-- ")[0])
    return False


def with_card(folder: Path, names: list[str]) -> list[str]:
    """The files that a run wrote in a model's folder, and its card unless the user has made that their own."""
    return [*names, CARD] if is_our_card(folder / CARD) else names


def checkpoint_files(folder: Path) -> list[str]:
    """Those that are there. state.json comes last, so that a removal which was cut short can be finished."""
    present = files_in(folder)
    names = [*model_files(folder), "optimizer.bin", "scaler.pt"]
    names += [name for name in present if re.fullmatch(r"optimizer/(\.metadata|__\d+_\d+\.distcp)|state/\w+\.pt", name)]
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = json.loads((folder / "state.json").read_text())["files"]
        names = list(listed) if set(listed) <= set(present) else [*listed, *names]
    return [name for name in dict.fromkeys([*names, "state.json"]) if name in present]


def predictions_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    files = [file for name in set_names(run) for file in (folder / "predictions" / name).glob("step-*.jsonl")]
    return [file for file in files if re.fullmatch(r"step-\d{6,}", file.stem)]


def rollout_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    files = sorted(folder.glob("rollouts/step-*.jsonl")) if run.get("rolls_out") else []
    return [file for file in files if re.fullmatch(r"step-\d{6,}", file.stem)]


def set_names(run: dict[str, Any]) -> list[str]:
    return [key.removeprefix("data.eval.") for key in run["data"] if key.startswith("data.eval.")]


def is_our_report(file: Path) -> bool:
    """Reports are also written by report.py, so they are known by their content."""
    marks = (b"content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\"", b'{\n "format_version": ')
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(1000)
        return marks[0] in start if file.suffix == ".html" else start.startswith(marks[1]) and b'"overall"' in start
    return False


def check_names(
    folder: Path, run: dict[str, Any], earlier: dict[str, Any] | None, report: bool, trackers: bool
) -> None:
    """Refuse a folder in which something else has a name that this run needs. `earlier` is its run.json, if any."""
    wanted = [name for name in MODEL_FOLDERS if not earlier or name not in earlier["files"]]
    wanted += [f"predictions/{name}" for name in set_names(run) if not earlier or name not in set_names(earlier)]
    if not earlier:
        wanted += ["metrics.jsonl", "checkpoints", "config.yaml"]
    if not earlier and trackers:
        wanted.append("trackers/plainloop")
    wanted += [name for name in ("report.html", "report.json") if report and not is_our_report(folder / name)]
    for fact, name in (("lists_bad_rows", "bad_rows.jsonl"), ("rolls_out", "rollouts")):
        if run.get(fact) and not (earlier and earlier.get(fact)):
            wanted.append(name)
    wanted += [name for name in ("predictions", "trackers") if (folder / name).is_file()]
    wanted += [name for name in (".lock",) if (folder / name).exists() and (folder / name).stat().st_size]
    if taken := [name for name in wanted if (folder / name).exists() or (folder / name).is_symlink()]:
        whose = "which this run did not write" if earlier else "but no run.json to resume by"
        raise UserError(f"{folder} holds {taken[0]}, {whose}. The run needs that name: choose another output_dir.")


def own_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    """All that a run wrote, but for run.json and config.yaml."""
    checkpoints = [path for path in folder.glob("checkpoints/*") if re.fullmatch(r"(damaged-)?step-\d+", path.name)]
    reports = [*folder.glob("report.*"), *folder.glob("compared-with-*")]
    files = [path / name for path in checkpoints for name in checkpoint_files(path)]
    files += [
        folder / model / name for model, names in run["files"].items() for name in with_card(folder / model, names)
    ]
    files += [*predictions_files(folder, run), folder / "metrics.jsonl", folder / "damaged-metrics.jsonl"]
    files += rollout_files(folder, run)
    files += [folder / "bad_rows.jsonl"] if run.get("lists_bad_rows") else []
    files += [
        file
        for name in ("events.out.tfevents.*", "hparams.yml")
        for file in folder.glob(f"trackers/plainloop/**/{name}")
    ]
    files += [file for file in reports if file.suffix in (".html", ".json") and is_our_report(file)]
    return files + rescored_files(folder / "rescored")


def rescored_files(folder: Path) -> list[Path]:
    if not is_rescored(folder):
        return []
    run = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    return [
        *own_files(folder, run | {"files": {}}),
        *folder.glob("predictions/*/step-*.jsonl"),
        folder / "config.yaml",
        folder / "run.json",
    ]


def is_rescored(folder: Path) -> bool:
    """Whether report.py made this folder. A run of its own by that name would have checkpoints or a model."""
    with suppress(OSError, ValueError, TypeError):
        stored = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        return {"format_version", "data"} <= set(stored) and not any(
            (folder / n).exists() for n in ("checkpoints", "final")
        )
    return False


def check_not_needed(folder: Path, run: dict[str, Any], models: list[Model]) -> None:
    """Refuse to overwrite a run that holds one of these models. Of a linked one, only the link would be lost."""
    own = own_files(folder, run)
    doomed = {file.absolute() for file in own}
    doomed |= {file.resolve() for file in own if not link_above(folder, file.relative_to(folder))}
    for model, name in chain.from_iterable(map(weight_files, models)):
        if (file := find_file(model, name)) and {file.absolute(), file.resolve()} & doomed:
            raise UserError(
                f"--overwrite would remove '{model.name}', which this run needs. Choose another output_dir."
            )


def remove_own_files(folder: Path, run: dict[str, Any]) -> None:
    remove_files(folder, [str(file.relative_to(folder)) for file in own_files(folder, run)])
