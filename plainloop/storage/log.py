"""metrics.jsonl: append to it, and cut it back to a checkpoint, mending what is damaged."""

import json
import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from plainloop.console import say
from plainloop.errors import UserError
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.storage.files import cannot_write, read_json_lines, saving, to_line, write_text
from plainloop.training.progress import Progress


def append_lines(log: Path, lines: list[dict[str, Any]], sync: bool = False) -> None:
    try:
        with log.open("a", encoding="utf-8") as file:
            file.write("".join(map(to_line, lines)))
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        raise cannot_write(log, error) from None


def is_log_line(line: Any) -> bool:
    needed = {"train": {"loss", "lr", "tokens_per_second"}, "eval": {"set", "group", "examples"}}
    return (
        isinstance(line, dict)
        and isinstance(line.get("step"), int)
        and needed.get(str(line.get("split")), {""}) <= set(line)
    )


def restore_scores(line: dict[str, Any]) -> dict[str, Any]:
    """A line of the log, with NaN again where it was written as null."""
    return {key: math.nan if value is None else value for key, value in line.items()}


def restore_counts(line: dict[str, Any]) -> dict[str, Any]:
    """The same for a line of predictions. Elsewhere in it, null may be the user's own."""
    if line["loss"] is None or any(None in counted.values() for counted in line["counts"].values()):
        return line | {key: _nan_for_null(line[key]) for key in ("loss", "values", "counts") if key in line}
    return line


def _nan_for_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _nan_for_null(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_nan_for_null(part) for part in value]
    return math.nan if value is None else value


def cut_back(log: Path, progress: Progress, predictions: list[Path], metrics: dict[str, SetMetrics]) -> None:
    """Forget what was logged after a checkpoint, as those steps will be done again."""
    texts = log.read_bytes().split(b"\n")[:-1] if log.exists() else []  # A kill may have cut the last one short.
    lines: list[dict[str, Any]] = []
    for text in texts:
        with suppress(ValueError):
            lines += filter(is_log_line, [json.loads(text)])
    damaged, done = len(texts) - len(lines), {"train": progress.step, "eval": progress.evaluated_step}
    lines = [line for line in lines if line["step"] <= done[line["split"]]]
    logged = {(line["step"], line["set"], str(line["group"])) for line in lines if line["split"] == "eval"}
    rebuilt = []
    for file in predictions:
        if damaged or (int(file.stem.removeprefix("step-")), file.parent.name, "{}") not in logged:
            with suppress(UserError, LookupError, TypeError):  # The report names a damaged predictions file.
                rebuilt += [
                    n for n in _score_again(file, metrics) if (n["step"], n["set"], str(n["group"])) not in logged
                ]
    if damaged:
        with saving(aside := log.with_name(f"damaged-{log.name}")) as copy:
            shutil.copy(log, copy)
        say(f"{log} had {damaged} damaged lines, which are left out. The file as it was is now {aside.name}.")
    if rebuilt:
        say(f"{len(rebuilt)} evaluation lines that {log} lacked were made again from the predictions.")
    if log.exists() or rebuilt:
        ordered = sorted(lines + rebuilt, key=lambda line: (line["step"], line["split"] == "eval"))
        write_text(log, "".join(map(to_line, ordered)))


def _score_again(file: Path, metrics: dict[str, SetMetrics]) -> list[dict[str, Any]]:
    scoreboard = Scoreboard(metrics[file.parent.name])
    for line in map(restore_counts, read_json_lines(file)):
        scoreboard.add_counts(line.get("group", {}), line["counts"])
    return scoreboard.result().lines(int(file.stem.removeprefix("step-")))
