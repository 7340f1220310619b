"""One run from Python, from the caller's objects to a `Result`."""

import atexit
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list

from config import Config, Model
from errors import UserError
from fitting._plain_model import make_plain
from fitting.objects import plain_config
from fitting.start import hold
from gather import failing_together
from loading.sources import StoredRows, as_stored
from metrics.results import flat_name
from modeling.lora import has_adapter
from modeling.weights import restore
from reporting.page import summarize, write_report
from reporting.runs import Run
from reporting.verdict import study_run
from running.model_loading import load_model
from saving.checkpoints import list_checkpoints
from saving.files import remove


@dataclass(repr=False)
class Result:
    model: Any  # As it is after the last step, in evaluation mode. With LoRA, it is peft's model.
    scores: dict[str, float]  # Of the last evaluation, under names such as eval_held_loss.
    folder: Path
    tokenizer: Any
    verdict: str

    def __repr__(self) -> str:
        return self.verdict


def fit_with(
    start: Callable[[Config], Accelerator],
    run: Callable[..., tuple[int, Any, Any]],
    given: Any,
    train_rows: Any,
    eval_rows: Any,
    model: Any,
    tokenizer: Any,
    overwrite: bool,
) -> Result:
    """`start` and `run` are train.py's."""
    if threading.current_thread() is not threading.main_thread():
        raise UserError("fit() listens for stop signals, which Python allows only in the main thread. Call it there.")
    config = plain_config(given)
    AcceleratorState._reset_state()  # It would hold the last run's precision. The processes stay joined.
    accelerator = start(config)
    if accelerator.device.type == "cpu":  # Gloo's threads could abort the exit. NCCL might wait here for other ranks.
        atexit.register(PartialState().destroy_process_group)
    train_rows = as_stored(train_rows)
    eval_rows = eval_rows if isinstance(eval_rows, dict | None) else {"eval": eval_rows}
    eval_rows = {name: as_stored(rows) for name, rows in (eval_rows or {}).items()}
    folder = Path(config.output_dir)

    copied = hold(accelerator, config, model, tokenizer)
    try:
        exit_code, trained, task = run(accelerator, config, train_rows, eval_rows, False, overwrite)
    except UserError as error:
        if copied and accelerator.is_main_process and not _began_from(folder, copied):
            remove(copied)
        raise UserError(_for_python(str(error), is_held=model is not None)) from error.__cause__
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
    if exit_code:
        raise KeyboardInterrupt(
            f"The run in {folder} was stopped and saved. The same call, on the same start, goes on."
        )

    outcome = None
    with failing_together(accelerator):
        if accelerator.is_main_process:
            outcome = _judge(folder, config.report and trained is not None, train_rows, eval_rows)
    [(scores, verdict)] = broadcast_object_list([outcome])
    if trained is None or (config.train.shard and task.trains):
        trained = _load_again(accelerator, task, is_held=model is not None)
    elif has_adapter(trained) and config.model.lora and config.model.lora.merge and task.trains:
        trained = trained.get_base_model()
    make_plain(trained, config.train.gradient_checkpointing)
    return Result(trained.eval(), scores, folder, task.tokenizer, verdict)


def _began_from(folder: Path, start: Path) -> bool:
    return (folder / "config.yaml").is_file() and start.name.encode() in (folder / "config.yaml").read_bytes()


def _for_python(message: str, is_held: bool) -> str:
    if is_held and "model.name:" in message and "holds another run" in message:
        message += "\nA model is trained in place. To repeat or resume its run, load it again as it began."
    return message.replace("add --overwrite", "pass overwrite=True").replace("--overwrite", "overwrite=True")


def _judge(
    folder: Path, writes_report: bool, train_rows: StoredRows | None, eval_rows: dict[str, Any]
) -> tuple[dict[str, float], str]:
    """Here the report has the caller's rows and metrics, which another process would lack."""
    run = Run(folder, train_rows, eval_rows)
    findings = study_run(run)
    verdict = summarize(findings)
    if writes_report:
        write_report([run], findings, folder / "report.html")
    if (folder / "report.html").exists():
        verdict += f"\nReport: {folder / 'report.html'}"
    scores: dict[str, float] = {}
    for line in run.log:
        if line["split"] == "eval" and line["step"] == run.log[-1]["step"]:
            metrics = run.scoreboard(line["set"]).metrics
            scores |= {flat_name(line["set"], line["group"], key): line[key] for key in line if key in metrics}
    return scores, verdict


def _load_again(accelerator: Accelerator, task: Any, is_held: bool) -> Any:
    """For a run that had finished before, or whose model is sharded."""
    config, folder = task.config, Path(task.config.output_dir)
    config.train.shard = False
    checkpoints = list_checkpoints(folder)
    if task.trains and not checkpoints:
        if is_held:
            raise UserError(f"The run has finished, but has no checkpoint left. Load the model from {folder}/final.")
        config.model = replace(Model(**vars(config.model)), name=str(folder / "final"), lora=None)
    model, _ = load_model(accelerator, task)
    if checkpoints:
        restore(model, checkpoints[-1] / "model.safetensors")
    return model
