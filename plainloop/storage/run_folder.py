"""One run's folder: which run it holds, and its log. The main process writes it."""

import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from transformers import PreTrainedModel

from plainloop.batch import Sample
from plainloop.config import Config, Given, RunConfig
from plainloop.console import lost_rows, printable, say
from plainloop.errors import UserError
from plainloop.evaluation.catalog import Catalog
from plainloop.evaluation.results import EvalResult, show_evaluation
from plainloop.gather import failing_together
from plainloop.privacy import masked
from plainloop.runners.kernels import describe_kernels, uses_kernels
from plainloop.source_code import changed_code
from plainloop.startup.data import RunData
from plainloop.storage.checkpoint_files import find_checkpoint, list_checkpoints, step_of
from plainloop.storage.files import (
    cannot_write,
    carry_over,
    files_in,
    link_above,
    remove_leftovers,
    saving,
    to_line,
    write_text,
)
from plainloop.storage.identity import (
    another_run,
    check_folder,
    describe_machine,
    describe_run,
    find_earlier_run,
    is_complete,
    no_checkpoint,
    read_run,
)
from plainloop.storage.log import append_lines, cut_back
from plainloop.storage.old_formats import tidy_format_1, with_earlier_defaults
from plainloop.storage.ownership import (
    CARD,
    check_not_needed,
    predictions_files,
    remove_own_files,
    rollout_files,
    with_card,
)
from plainloop.storage.provenance import describe_weights
from plainloop.storage.report_refresher import ReportRefresher
from plainloop.storage.rollouts import note_idle_steps, sample_figures, write_samples
from plainloop.storage.same_rows import other_rows, rows_evaluated, rows_of
from plainloop.storage.shared_disk import check_shared_disk
from plainloop.storage.streams import changed_streams, read_so_far
from plainloop.storage.trackers import start_trackers, track
from plainloop.tasks.base import Task
from plainloop.training.meter import gpu_name, peak_memory_gb
from plainloop.training.progress import Progress, evaluation_due, is_due
from plainloop.training.steps import Step


@dataclass(frozen=True)
class Outcome:
    task: Task
    model: PreTrainedModel | None = None  # None if there was nothing to do.
    exit_code: int = 0


def run_config(accelerator: Accelerator, config: Config, given: Given, overwrite: bool) -> RunConfig:
    """The config, with what the caller gave and what the run that is to be resumed began with."""
    earlier = None
    if accelerator.is_main_process and not overwrite:
        with suppress(UserError, OSError):  # RunFolder says what is wrong with it.
            earlier = read_run(Path(config.output_dir))
    [earlier] = broadcast_object_list([earlier])
    return RunConfig.of(with_earlier_defaults(config, earlier or {}), given=given, earlier_run=earlier or {})


def final_models(config: Config) -> list[str]:
    return ["final", "merged"] if config.model.lora and config.model.lora.merge else ["final"]


def mark_as_checkpointed(folder: Path, data: RunData) -> None:
    """For any rank, as it goes by the file."""
    run = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    run |= {"checkpointed": True, "streams": read_so_far(data, run.get("streams", {}))}
    write_text(folder / "run.json", json.dumps(run, indent=1))


class RunFolder:
    """Nothing is written until it is entered, nor removed until `find_start`."""

    def __init__(
        self, accelerator: Accelerator, task: Task, data: RunData, catalog: Catalog, loop: str, overwrite: bool
    ) -> None:
        """`loop` names the module that trains, whose code is part of the run's identity."""
        self.accelerator, self.task, self.data, self.config = accelerator, task, data, data.config
        self.path = Path(self.config.output_dir)
        self.log = self.path / "metrics.jsonl"
        self.writes = accelerator.is_main_process
        self.overwrite = overwrite
        # Whether each rank holds something that no other does, so that none can save alone.
        self.needs_every_rank = self.config.asks_to_shard or hasattr(task, "state_dict")

        self.run = describe_run(task, data, loop)
        self.earlier = self._find_earlier() if self.writes else None
        if self.earlier and (changed := changed_streams(data, self.earlier.get("streams", {}))):
            raise another_run(self.path, changed)
        self.lock = FileLock(self.path / ".lock", blocking=False)
        # Another process can report on metrics that were passed as objects only if they are means.
        is_portable = len(self.config.given.objects) == len(self.run["python_metrics"])
        self.report = ReportRefresher(self.path, catalog, enabled=self.writes and self.config.report and is_portable)
        self._bad_rows = 0
        self._logged_at: dict[str, int] = {}  # For each set, the step of its latest evaluation.
        self._rows: dict[str, str] = {}  # For each set, a digest of the rows that were evaluated.
        self._idle_steps = 0

    def _find_earlier(self) -> dict[str, Any] | None:
        if self.overwrite:
            check_folder(self.config, self.run, overwrite=True)
            return None
        return find_earlier_run(self.config, self.run)

    def is_finished(self) -> bool:
        """Whether an earlier start did all that this one asks for."""
        earlier, finished = self.earlier, False
        if earlier and is_complete(self.config, earlier, self.run):
            has_its_models = all((self.path / name).exists() for name in final_models(self.config))
            finished = has_its_models or not list_checkpoints(self.path)
        if earlier and finished:
            advice = "To train on, raise train.epochs or train.max_steps."
            if earlier.get("stopped_by_patience"):
                advice = "To train on, raise checkpoint.patience."
            if not earlier["total_steps"]:
                advice = "To redo it, add --overwrite."
            say(f"The run in {self.path} finished at step {earlier['finished_step']}. Nothing was changed. {advice}")
        return broadcast_object_list([finished])[0]

    def __enter__(self) -> Self:
        if self.writes:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock.acquire()
            except Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. Stop it, or choose another output_dir."
                ) from None
            except OSError as error:
                raise cannot_write(self.path, error) from None
        try:
            if self.writes:
                self.earlier = self._find_earlier()  # Again, now that nobody else can change it.
            if self.config.asks_to_shard and self.data.total_steps:
                check_shared_disk(self.accelerator, self.path)
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.report.stop()
        self.lock.release()

    # Starting

    def find_start(self) -> tuple[Path | None, Progress]:
        """The checkpoint to go on from, if any. Under --overwrite, this removes the earlier run."""
        checkpoint, progress = broadcast_object_list(list(self._find_start() if self.writes else (None, None)))
        if checkpoint and not checkpoint.exists():
            raise UserError(f"This machine cannot see {checkpoint}. Put output_dir on a disk that all machines share.")
        return checkpoint, progress

    def _find_start(self) -> tuple[Path | None, Progress]:
        models = [self.config.model, *self.task.other_models]
        self.run["weights"] = describe_weights(models)
        held = check_folder(self.config, self.run, self.overwrite)
        if held and held["format_version"] == 1:
            tidy_format_1(self.path)
        remove_leftovers(self.path)
        if held and not self.earlier:
            check_not_needed(self.path, held, models)
            write_text(self.path / "run.json", json.dumps(held | {"being_removed": True}))
            remove_own_files(self.path, held)
            self.run["files"] = {name: [] for name in held["files"] if (self.path / name).exists()}
        checkpoint, progress = find_checkpoint(self.path)
        if not checkpoint and self.earlier and self.earlier["checkpointed"]:
            raise no_checkpoint(self.path)
        return checkpoint, progress

    def begin(self, model: PreTrainedModel, progress: Progress, resumed: bool) -> None:
        if not self.writes:
            return
        self._roll_back(progress)
        accelerator, earlier, run = self.accelerator, self.earlier or {}, self.run
        if earlier and earlier["total_steps"] < run["total_steps"]:
            old, new = earlier["total_steps"], run["total_steps"]
            say(
                f"Extending the run from {old} to {new} steps. From step {progress.step + 1} the learning rate follows "
                f"the schedule of a {new}-step run, so it may rise again. A run planned that long would differ."
            )
        if earlier and resumed:
            run["code_changes"] = earlier["code_changes"]
            if files := changed_code(earlier["code"], run["code"]):
                run["code_changes"].append({"from_step": progress.step + 1, "files": files})
                say(
                    f"Note: the code has changed since step {progress.step} was saved: {', '.join(files)}. The run "
                    "goes on under the new code, and run.json records that. Scores from before still compete for "
                    "best/. --overwrite would start afresh."
                )
        if (self.path / "checkpoints").is_symlink():
            say(f"Note: {self.path / 'checkpoints'} is a link. Nothing behind a link is removed, so all are kept.")
        run["machine"] = describe_machine(accelerator.device, accelerator.num_processes, accelerator.mixed_precision)
        if uses_kernels(model):
            run["machine"]["kernels"] = describe_kernels(model)
        run["trackers"] = earlier.get("trackers", {})
        run["files"] = earlier.get("files", run["files"])
        run["checkpointed"] = progress.step > 0
        run["lists_bad_rows"] = run["lists_bad_rows"] or earlier.get("lists_bad_rows", False)
        self._write_run()  # First, so that a folder with any of our files in it has this one.
        heading = ""
        if keys := ", ".join(self.config.credentials()):
            note = printable(masked(f"Credentials are neither stored nor compared. Found in {keys}."))
            say(note)
            heading = f"# {note} To run this file, give them again.\n"
        write_text(self.path / "config.yaml", heading + self.config.to_yaml())
        start_trackers(accelerator, self.config, run["trackers"], progress.step + 1 if resumed else 0)
        self._write_run()

    def _roll_back(self, progress: Progress) -> None:
        """Forget what was logged after the checkpoint, as those steps will be done again."""
        predictions = predictions_files(self.path, self.run)
        kept = [file for file in predictions if step_of(file) <= progress.evaluated_step]
        if self.earlier and self.earlier["format_version"] > 1:
            self._rows = rows_evaluated(kept)
        for name, data in self.data.eval_sets.items():
            if name in self._rows and rows_of(data) not in (None, self._rows[name]):
                raise other_rows(name)
        cut_back(self.log, progress, kept, self.data.metrics)
        later_samples = [file for file in rollout_files(self.path, self.run) if step_of(file) > progress.step]
        for file in [*set(predictions) - set(kept), *later_samples]:
            if not link_above(self.path, file.relative_to(self.path)):
                file.unlink()

    def _write_run(self) -> None:
        self.run["streams"] = read_so_far(self.data, (self.earlier or {}).get("streams", {}))
        write_text(self.path / "run.json", json.dumps(self.run, indent=1))
        bad = [
            {"set": data.name, "where": where, "cause": cause}
            for data in self.data.all_sets
            for where, cause in data.summary.bad_rows
        ]
        if len(bad) != self._bad_rows:  # A stream meets more as it goes.
            self._bad_rows = len(bad)
            write_text(self.path / "bad_rows.jsonl", "".join(map(to_line, bad)))

    # The log

    def log_samples(self, step: Step) -> dict[str, float]:
        """Returns figures on a rollout's samples. Those of step 1, and of each evaluated step, are kept whole."""
        samples = [example for example in step.examples if isinstance(example, Sample)]
        if not samples:
            return {}
        figures = sample_figures(samples)
        self._idle_steps = 0 if step.batches else self._idle_steps + 1
        note_idle_steps(self._idle_steps, figures)
        is_evaluated, _ = evaluation_due(self.config.eval, step.number, self.data.total_steps)
        with self._writing():
            if self.writes and (step.number == 1 or is_evaluated):
                write_samples(self.path / "rollouts" / f"step-{step.number:06d}.jsonl", samples, self.task.tokenizer)
        return figures

    def log_step(self, step: int, values: dict[str, float], terms: dict[str, float]) -> None:
        """`terms` are the task's own. One that has the name of a value gets `own_` in front."""
        if not math.isfinite(values.get("grad_norm", 0)):
            say(f"Note: step {step} overflowed in fp16, so it made no update. The loss scale is now lower.")
        if is_due(step, self.config.train.log_every) or step == self.data.total_steps:
            taken = {"step", "split", *values}
            values = values | {f"own_{name}" if name in taken else name: value for name, value in terms.items()}
            flat = {f"train_{name}": value for name, value in values.items()}
            self._log([{"step": step, "split": "train"} | values], flat, step)
        self.report.poll()

    def predictions_file(self, set_name: str, step: int) -> Path:
        if self._logged_at.get(set_name) == step:
            raise UserError(
                f"'{set_name}' was already evaluated at step {step}, and a run holds one model's scores. For a second "
                "model, call `evaluator.evaluate(model, data)`, which returns them."
            )
        return self.path / "predictions" / set_name / f"step-{step:06d}.jsonl"

    def log_evaluation(self, step: int, result: EvalResult) -> None:
        with self._writing():
            if self.writes and result.rows and self._rows.setdefault(result.name, result.rows) != result.rows:
                self.predictions_file(result.name, step).unlink(missing_ok=True)
                raise other_rows(result.name)
        self._logged_at[result.name] = step
        self._log(result.lines(step), result.flat(), step)
        show_evaluation(step, result)
        self.report.request()

    def _log(self, lines: list[dict[str, Any]], flat: dict[str, float], step: int) -> None:
        with self._writing():
            if self.writes:
                append_lines(self.log, lines)
                track(self.accelerator, flat, step)

    def sync_log(self) -> None:
        append_lines(self.log, [], sync=True)

    def _writing(self) -> AbstractContextManager[None]:
        """If the main process fails here, any others that it needs to save the run fail with it."""
        return failing_together(self.accelerator) if self.needs_every_rank else nullcontext()

    # What has been saved

    def note_checkpoint(self, step: int) -> None:
        self.run["checkpointed"] = step > 0
        if self.writes:
            self._write_run()

    @contextmanager
    def writing_model(self, name: str) -> Iterator[Path]:
        """Yields a temporary folder that then replaces best/, final/ or merged/. The user's files there are kept."""
        earlier = self.run["files"].get(name, [])
        with saving(self.path / name) as partial:
            yield partial
            written = files_in(partial)
            carry_over(self.path / name, partial, with_card(self.path / name, earlier))
            self.run["files"][name] = sorted({*earlier} - {CARD} | {*written})
            self._write_run()

    # Ending

    def stop(self, progress: Progress, signal: int) -> int:
        """After a stop signal and its checkpoint. Returns the exit code."""
        self._note_stream()
        say(f"Stopped at step {progress.step}, and saved. Run the same command to carry on.")
        return 128 + signal

    def finish(self, progress: Progress) -> None:
        if not self.writes:
            return
        self._note_stream()
        best, stopped_early = self.data.best, progress.step < self.data.total_steps
        if self.data.train and best and progress.best_step is None:
            say(f"Note: there is no best/, as {best.name} was missing or NaN at every evaluation. See checkpoint.best.")
        elif stopped_early:
            say(f"Stopped early at step {progress.step}: the best score was at step {progress.best_step}.")
        self.run["finished_step"] = progress.step
        self.run["best_step"] = progress.best_step
        self.run["stopped_by_patience"] = progress.evaluations_since_best if stopped_early else 0
        if gpu_name(self.accelerator.device):
            self.run["machine"]["peak memory"] = f"{peak_memory_gb()} GB"
        self._write_run()
        self.report.finish()
        if self.data.train:
            message = f"The model is in {self.path / 'final'}."
            if others := [f"{name}/" for name in ("best", "merged") if (self.path / name).exists()]:
                message += f" Beside it: {' and '.join(others)}."
            say(message)

    def _note_stream(self) -> None:
        data = self.data.train
        if data and data.source.streamed:
            say(f"Of {data.summary.rows} training rows read: {lost_rows(data.summary.lost) or 'none lost'}.")
