"""Read a run folder as it stands: finished, still going, or killed."""

import json
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from plainloop.config import Given, RunConfig, updated
from plainloop.console import counted
from plainloop.data.python_rows import open_python_rows
from plainloop.data.rows import Row
from plainloop.data.sources import open_source, open_sources
from plainloop.errors import UserError, brief
from plainloop.evaluation.catalog import Catalog, SetMetrics
from plainloop.evaluation.metric import Metric, ratio
from plainloop.evaluation.results import describe_episodes, flat_name
from plainloop.imports import GIVEN_PREFIX
from plainloop.privacy import without_folders
from plainloop.record import Record
from plainloop.storage.files import check_format, read_json_lines
from plainloop.storage.log import is_log_line, restore_counts, restore_scores
from plainloop.storage.old_formats import read_config
from plainloop.training.progress import itself_or_first_part

_IN_EVERY_LINE = {"index", "hash", "loss", "tokens", "counts"}


class Run:
    def __init__(self, path: Path, catalog: Catalog, given: Given | None = None) -> None:
        """`given` is what the run got from Python, if that is still at hand."""
        self.catalog = catalog
        if not ((path / "run.json").exists() and (path / "config.yaml").exists()):
            raise UserError(f"{path} is not a run folder: it has no run.json and config.yaml.")
        self.path = path.absolute()
        try:
            self.facts = json.loads((path / "run.json").read_text(encoding="utf-8"))
            check_format(self.facts, path)
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path / 'run.json'} is damaged ({brief(error)}). Restore it from a copy.") from None
        given = given or Given(objects=_stand_ins(self.facts.get("python_metrics", {})))
        self.config = RunConfig.of(read_config(path), given=given, earlier_run=self.facts)
        self.log = list(read_json_lines(path / "metrics.jsonl"))
        if number := next((number for number, line in enumerate(self.log, 1) if not is_log_line(line)), None):
            raise UserError(f"{path / 'metrics.jsonl'}, line {number} is damaged. Mend or delete that line.")
        self.log = [restore_scores(line) for line in self.log]
        self._rows: dict[tuple[str, int], int] = {}
        self.steps: dict[str, list[int]] = {}  # The evaluated steps of each set.
        for line in self.log:
            if line["split"] == "eval" and not line["group"] and self._file(line["set"], line["step"]).exists():
                self.steps.setdefault(line["set"], []).append(line["step"])
                self._rows[line["set"], line["step"]] = line["examples"]

    def _file(self, set_name: str, step: int) -> Path:
        return self.path / "predictions" / set_name / f"step-{step:06d}.jsonl"

    def predictions(self, set_name: str, step: int) -> Iterator[dict[str, Any]]:
        file, remedy = self._file(set_name, step), "Delete the file, and the report leaves that evaluation out."
        number = 0
        for number, line in enumerate(read_json_lines(file, remedy), 1):
            if not (isinstance(line, dict) and line.keys() >= _IN_EVERY_LINE):
                raise UserError(f"{file}, line {number} is damaged. {remedy}")
            yield restore_counts(line)
        if number != (rows := self._rows.get((set_name, step), number)):
            raise UserError(f"{file} is damaged: it has {number} lines for {rows} rows. {remedy}")

    def evaluations(self, set_name: str, group_key: tuple[Any, ...] = ()) -> list[dict[str, Any]]:
        """The log's lines for a set, or for one group of it."""
        group, steps = dict([group_key] if group_key else []), set(self.steps.get(set_name, []))
        return [e for e in self.log if e.get("set") == set_name and e.get("group") == group and e["step"] in steps]

    def curve(self, key: tuple[str, tuple[Any, ...], str]) -> list[tuple[int, float]]:
        lines = self.evaluations(*key[:2])
        return [(line["step"], line[key[2]]) for line in lines if isinstance(line.get(key[2]), int | float)]

    def training_curve(self, key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in self.log if line["split"] == "train" and key in line]

    def deciding_score(self) -> tuple[str, tuple[Any, ...], str] | None:
        """The set, group and metric that picks best/. Without one, the first loss."""
        lines = [line for line in self.log if line["split"] == "eval" and line["set"] in self.steps]
        scores = {
            flat_name(line["set"], line["group"], key): (line["set"], next(iter(line["group"].items()), ()), key)
            for line in lines
            for key in line
        }
        wanted = self.config.checkpoint.best or self.facts.get("best_by")
        first_loss = next((score for score in scores.values() if score[2] == "loss"), None)
        return scores.get(itself_or_first_part(wanted or "", scores), first_loss)

    def caveats(self, set_name: str, step: int) -> list[str]:
        """Whatever qualifies the set's scores at this step, or its first evaluation beside them."""
        first, *_ = lines = self.evaluations(set_name)
        line, options = next(own for own in lines if own["step"] == step), self.config.eval.generate
        rows = counted(line["examples"], "row")
        found = [f"{line['truncated']} of {rows} got truncated"] if line.get("truncated") else []
        read = counted(line["examples"] + sum(line.get(kind, 0) for kind in ("dropped", "no_target", "bad")), "row")
        causes = {"dropped": "too long", "no_target": "having no target", "bad": "unreadable"}
        found += [f"{line[kind]} of {read} got left out as {cause}" for kind, cause in causes.items() if line.get(kind)]
        if shares := {own["step"]: own["cut_off"] for own in (first, line) if own.get("cut_off")}:
            each = [f"{share:.0%}" + f" at step {at}" * (len(lines) > 1) for at, share in shares.items()]
            found.append(f"texts got cut off at {counted(options.max_new_tokens or 0, 'new token')}: {', '.join(each)}")
        if line.get("unjudged"):
            found.append(f"the reward failed on {line['unjudged']} of {rows}, which its score leaves out")
        if any(line.get("episodes", {}).get(name) for name in ("failed_calls", "cut_results")):
            found.append(describe_episodes(line["episodes"]))
        if "cut_off" in line and (options.max_rows or line["examples"]) < line["examples"]:
            found.append(f"text was generated for the first {options.max_rows} of {rows}")
        if seen := self.facts.get("rows_in_train", {}).get(set_name):
            found.append(f"the input of {seen} of {rows} is also in the training data")
        return found

    @property
    def is_unfinished(self) -> bool:
        return self.facts["finished_step"] is None

    @property
    def progress(self) -> str:
        finished, total = self.facts["finished_step"], self.facts["total_steps"]
        if finished is None:
            return f"unfinished, at step {self.log[-1]['step'] if self.log else 0} of {total}"
        if finished < total:
            return f"stopped early at step {finished}"
        return counted(total, "step") if total else "not trained"

    def code_notes(self) -> list[str]:
        notes = [
            f"From step {change['from_step']}, {self.path.name} ran under changed code: {', '.join(change['files'])}."
            for change in self.facts.get("code_changes", [])
        ]
        return without_folders(notes)

    def at_home(self) -> Any:
        """Data paths and the user's metrics are relative to where the run was started, if that is still there."""
        home = Path(self.facts["working_directory"])
        return chdir(home if home.is_dir() else Path.cwd())

    def metrics(self, set_name: str) -> dict[str, Metric]:
        with self.at_home():
            metrics = SetMetrics(self.config, set_name, self.catalog)
        return metrics.with_parts(dict.fromkeys(key for line in self.evaluations(set_name) for key in line))

    def rows(self, set_name: str) -> Iterator[Row]:
        """The set's rows, read from the data again. Use inside `at_home`."""
        config, given = self.config, self.config.given
        if set_name in given.eval_rows:
            return iter(open_python_rows(set_name, given.eval_rows[set_name]))
        from_python = self.facts.get("from_python", [])
        source = config.data.eval_sources.get(set_name)
        if source and f"data.eval.{set_name}" not in from_python:
            return iter(open_source(source, config, self.facts["known_columns"]))
        has_training_rows = given.train_rows is not None or "data.train" not in from_python
        if set_name == "heldout" and config.data.eval_fraction and has_training_rows:
            only_held_out = updated(config, {"data.eval": {}, "given.eval_rows": {}})
            return iter(open_sources(only_held_out, self.facts["known_columns"])[1][set_name])
        raise UserError(f"The rows of '{set_name}' came from Python, so they cannot be read again.")


def _stand_ins(python_metrics: dict[str, Any]) -> dict[str, Metric]:
    """For the metrics that were passed as objects. Their stored counts need no code."""
    return {
        GIVEN_PREFIX + name: Metric(_is_gone, ratio, facts["higher_is_better"], tuple(facts["needs"]))
        for name, facts in python_metrics.items()
    }


def _is_gone(record: Record) -> None:
    raise UserError("it was passed to fit() as an object, so only that process can run it.")
