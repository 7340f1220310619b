"""New metrics or groups for a run, from its predictions files. The result is a run folder of its own."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from plainloop.chunks import chunks
from plainloop.config import updated
from plainloop.data.fields import find_column, group_of
from plainloop.errors import UserError, choices
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.counting import BATCHED_AT_ONCE
from plainloop.evaluation.metric import Counts
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.record import Record
from plainloop.reports.runs import Run
from plainloop.storage.files import carry_over, json_lines, replacing
from plainloop.storage.ownership import is_rescored, rescored_files
from plainloop.training.progress import itself_or_first_part


def rescore(run: Run, metrics: list[str], group_by: list[str]) -> Path:
    """Writes RUN/rescored, with the run's own metrics and groups and the new ones. The original is left alone."""
    options, target = run.config.eval, run.path / "rescored"
    new_columns = [column for column in group_by if column not in options.group_by]
    all_metrics = list(dict.fromkeys([*(options.metrics or []), *metrics]))
    config = updated(run.config, {"eval.metrics": all_metrics, "eval.group_by": options.group_by + new_columns})
    new_keys = set(run.catalog.find_metrics(metrics, config))
    if target.exists() and not is_rescored(target):
        raise UserError(f"{target} was not made by rescoring, and rescoring needs its name. Move it away.")
    earlier = [str(file.relative_to(target)) for file in rescored_files(target)]
    unscored, seen_columns = set(new_keys), set[str]()

    with run.at_home(), replacing(target) as folder, json_lines(folder / "metrics.jsonl") as log:
        for line in run.log:
            name, step = line.get("set", ""), line["step"]
            if line["split"] == "train":
                log(line)
            elif not line["group"] and step in run.steps.get(name, []):
                has_prompts = any("cut_off" in evaluation for evaluation in run.evaluations(name))
                set_metrics = SetMetrics(config, name, run.catalog, has_prompts)
                scoreboard = Scoreboard(set_metrics, skipped=set_metrics.by_key.keys() - new_keys)
                with json_lines(folder / "predictions" / name / f"step-{step:06d}.jsonl") as write:
                    for part in chunks(_records(run, name, step, new_columns, new_keys), BATCHED_AT_ONCE):
                        for record, _ in part:
                            seen_columns.update(record.row)
                            _check_fit(set_metrics, record, unscored)
                        for scored in scoreboard.add([record for record, _ in part], [counts for _, counts in part]):
                            write(scored)
                lost = {kind: line.get(kind, 0) for kind in ("dropped", "truncated", "no_target", "bad")}
                result = replace(scoreboard.result(), seconds=line["seconds"], lost=lost)
                for scored in result.lines(step):
                    log(scored)
                unscored = {key for key in unscored if itself_or_first_part(key, result.scores) not in result.scores}
        if unscored:
            raise UserError(f"{', '.join(sorted(unscored))}: this run stored no predictions to score. Evaluate again.")
        for column in new_columns:
            if find_column(dict.fromkeys(seen_columns), column) is None:
                raise UserError(f"No set has a column '{column}'. They have {choices(column, sorted(seen_columns))}")
        shutil.copy(run.path / "run.json", folder)
        (folder / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
        carry_over(target, folder, earlier)
    return target


def _records(
    run: Run, set_name: str, step: int, new_columns: list[str], new_keys: set[str]
) -> Iterator[tuple[Record, dict[str, Counts]]]:
    """Each with the stored counts that it keeps."""
    rows = run.rows(set_name)
    for line in run.predictions(set_name, step):
        row = next((row for row in rows if row.index == line["index"]), None)
        if row is None or row.hash != line["hash"]:
            raise UserError(
                f"Row {line['index']} of '{set_name}' has changed since the run. Restore the data to rescore."
            )
        counts = {key: counted for key, counted in line.pop("counts").items() if key not in new_keys}
        line["group"] = line.get("group", {}) | group_of(row.data, new_columns)
        yield Record(**line, row=row.data, where=row.where), counts


def _check_fit(metrics: SetMetrics, record: Record, keys: set[str]) -> None:
    kind: Any = "text" if record.cut_off is not None else "tags" if "words" in record.values else "labels"
    kind = "text" if isinstance(record.prediction, str) and "probabilities" not in record.values else kind
    kind = "choices" if "log_likelihoods" in record.values else kind
    for key in keys:
        metric = metrics.by_key[key]
        if record.tokens and metric.reduction and key not in record.values:
            raise UserError(f"{key} needs the model's logits, which are never stored. Evaluate again with it.")
        if key == "bits_per_byte" and record.tokens and kind != "choices" and "bytes" not in record.values:
            raise UserError(f"{key} needs each row's bytes, which this run did not count. Evaluate again with it.")
        is_language = kind in ("text", "choices") and {"text", "choices"} & set(metric.needs)  # A run may have both.
        needs_another_kind = metric.needs not in ((), ("tokens",)) and kind not in metric.needs
        if record.prediction is not None and needs_another_kind and not is_language:
            raise UserError(f"{key} needs {' or '.join(metric.needs)}, but this run predicted {kind}.")
