"""One run's folder. The main process writes it; every rank reads the checkpoint."""

import json
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from console import say, show_evaluation
from errors import UserError
from metrics.scoreboard import EvalResult
from reporting.background import ReportRefresher
from saving.checkpoints import State, check_weights, find_checkpoint, load_checkpoint, save_checkpoint, step_of
from saving.files import cannot_write, read_json_lines, saving, tidy, to_line, write_text
from saving.identity import describe_machine, find_earlier_run
from saving.trackers import start_trackers
from tasks.base import Task


class RunFolder:
    def __init__(self, accelerator: Accelerator, task: Task, run: dict[str, Any]) -> None:
        """`run` comes from `describe_run`. Nothing is written until `lock_folder`."""
        self.accelerator, self.task, self.config, self.run = accelerator, task, task.config, run
        self.path, self.writes = Path(task.config.output_dir), accelerator.is_main_process
        self.earlier = find_earlier_run(self.config, run) if self.writes else None
        self.lock = FileLock(self.path / ".lock", blocking=False)
        self.report = ReportRefresher(self.path, enabled=self.writes and self.config.report)
        self.saved: State | None = None

    def is_finished(self) -> bool:
        """Whether an earlier start did all that this one asks for."""
        earlier, finished = self.earlier, False
        if earlier and earlier["finished_step"] is not None:
            if patience := earlier.get("stopped_by_patience"):
                finished = self.config.checkpoint.patience is not None and self.config.checkpoint.patience <= patience
            else:
                finished = self.run["total_steps"] == earlier["total_steps"]
            if finished:
                remedy = "checkpoint.patience" if patience else "train.epochs or train.max_steps"
                advice = f"To train on, raise {remedy}." if earlier["total_steps"] else "To redo it, delete the folder."
                say(
                    f"The run in {self.path} finished at step {earlier['finished_step']}. Nothing was changed. {advice}"
                )
        return broadcast_object_list([finished])[0]

    def lock_folder(self) -> None:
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
            self.earlier = find_earlier_run(self.config, self.run)  # Again, now that nobody else can change it.

    def start(self, model: Any) -> State:
        """Resume from the newest whole checkpoint, if there is one."""
        checkpoint, state = broadcast_object_list(list(self._roll_back() if self.writes else (None, None)))
        if checkpoint:
            if not checkpoint.exists():
                raise UserError(
                    f"This machine cannot see {checkpoint}. Put output_dir on a disk that all machines share."
                )
            load_checkpoint(self.accelerator, model, checkpoint)
            self.saved = State(**vars(state))
            say(f"Resuming from {checkpoint}.")
        return state

    def _roll_back(self) -> tuple[Path | None, State]:
        """Forget what was logged after the checkpoint: those steps will be done again."""
        tidy(self.path)
        checkpoint, state = find_checkpoint(self.path)
        if not checkpoint and self.earlier and self.earlier["finished_step"]:
            raise UserError(f"{self.path} holds a finished run, and no whole checkpoint to extend it from.")
        if (log := self.path / "metrics.jsonl").exists():
            done = {"train": state.step, "eval": state.evaluated_step}
            write_text(
                log, "".join(to_line(line) for line in read_json_lines(log) if line["step"] <= done[line["split"]])
            )
        for file in self.path.glob("predictions/*/step-*.jsonl"):
            if step_of(file) > state.evaluated_step:
                file.unlink()
        if self.earlier and (old := self.earlier["total_steps"]) < (new := self.run["total_steps"]):
            say(
                f"Extending the run from {old} to {new} steps. From step {state.step + 1} the learning rate follows "
                f"the schedule of a {new}-step run, so it may rise again. A run planned that long would differ."
            )
        accelerator = self.accelerator
        self.run["machine"] = describe_machine(
            accelerator.device, accelerator.num_processes, accelerator.mixed_precision
        )
        self.run["trackers"] = (self.earlier or {}).get("trackers", {})
        self._write_run()  # First, so that a folder with any of our files in it has this one.
        write_text(self.path / "config.yaml", self.config.to_yaml())
        start_trackers(accelerator, self.config, self.run["trackers"], state.step + 1 if checkpoint else 0)
        self._write_run()
        return checkpoint, state

    def _write_run(self) -> None:
        write_text(self.path / "run.json", json.dumps(self.run, indent=1))

    def predictions_file(self, set_name: str, step: int) -> Path:
        return self.path / "predictions" / set_name / f"step-{step:06d}.jsonl"

    def log_training(self, step: int, values: dict[str, float]) -> None:
        self._log([{"step": step, "split": "train"} | values], {f"train_{key}": v for key, v in values.items()}, step)

    def log_evaluation(self, step: int, result: EvalResult) -> None:
        self._log(result.lines(step), result.flat(), step)
        show_evaluation(step, result)

    def _log(self, lines: list[dict[str, Any]], flat: dict[str, float], step: int) -> None:
        if self.writes:
            try:
                with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                    file.write("".join(map(to_line, lines)))
            except OSError as error:
                raise cannot_write(self.path / "metrics.jsonl", error) from None
            self.accelerator.log(flat, step=step)

    def save_checkpoint(self, model: Any, state: State) -> None:
        if self.writes and state != self.saved:
            with (self.path / "metrics.jsonl").open("a") as log:
                os.fsync(log.fileno())  # The log must never fall behind a checkpoint.
            save_checkpoint(self.accelerator, model, state, self.path, self.config.checkpoint.keep)
            self.saved = State(**vars(state))
        self.accelerator.wait_for_everyone()  # A rank that left now would have the launcher end the one that saves.

    def save_model(self, model: Any, name: str, step: int) -> None:
        if self.writes:
            check_weights(model, step)
            with saving(self.path / name) as folder:
                self.task.save(model, folder)

    def finish(self, state: State) -> None:
        if self.writes:
            stopped_early = state.step < self.run["total_steps"]
            self.run |= {
                "finished_step": state.step,
                "stopped_by_patience": state.evaluations_since_best * stopped_early,
            }
            self._write_run()
            self.report.finish()

    def close(self) -> None:
        self.report.stop()
        self.lock.release()
