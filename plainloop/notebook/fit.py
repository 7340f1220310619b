"""One run from Python, from the caller's objects to a `Result`."""

import atexit
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list
from transformers import PreTrainedModel

from plainloop.config import Config, Given, updated
from plainloop.data.python_rows import as_stored
from plainloop.data.sets import load_sets
from plainloop.errors import Abandoned, UserError
from plainloop.evaluation.catalog import Catalog
from plainloop.evaluation.results import flat_name
from plainloop.gather import failing_together
from plainloop.hashes import hash_object
from plainloop.models.hooks import remove_our_hooks
from plainloop.models.lora import has_adapter, without_lora_wrapper
from plainloop.models.weights import is_sharded, restore
from plainloop.notebook.held_model import name_held_model
from plainloop.notebook.objects import name_objects
from plainloop.privacy import masked
from plainloop.reports.runs import Run
from plainloop.reports.study import study_run
from plainloop.runners.attention import has_packed_attention, use_packed_attention
from plainloop.startup.model import load_model
from plainloop.storage.checkpoint_files import list_checkpoints
from plainloop.storage.files import remove
from plainloop.storage.run_folder import Outcome, final_models
from plainloop.tasks import load_task
from plainloop.tasks.base import Task


@dataclass(repr=False)
class FitResult:
    model: PreTrainedModel  # As it is after the last step, in evaluation mode. With LoRA, it is peft's model.
    scores: dict[str, float]  # Of the last evaluation, under names such as eval_held_loss.
    folder: Path
    tokenizer: Any
    verdict: str

    def __repr__(self) -> str:
        return self.verdict


def begin_fit(
    config: Any, train_rows: Any, eval_rows: Any, model: PreTrainedModel | None, tokenizer: Any
) -> tuple[Config, Given]:
    """The arguments of `fit`, as a run takes them."""
    if threading.current_thread() is not threading.main_thread():
        raise UserError("fit() listens for stop signals, which Python allows only in the main thread. Call it there.")
    config, objects = name_objects(config)
    AcceleratorState._reset_state()  # It would hold the last run's precision. The processes stay joined.
    if not isinstance(eval_rows, dict | None):
        eval_rows = {"eval": eval_rows}
    eval_rows = {name: as_stored(rows) for name, rows in (eval_rows or {}).items()}
    # What cannot be looked into never counts as unchanged.
    digests = {name: hash_object(value) or uuid.uuid4().hex for name, value in objects.items()}
    return config, Given(as_stored(train_rows), eval_rows, model, tokenizer, objects, digests)


@contextmanager
def fitting(accelerator: Accelerator, config: Config, given: Given) -> Iterator[tuple[Config, Given]]:
    """Around the run. Yields both with what is known of a held model, and words errors for a caller in Python."""
    if accelerator.device.type == "cpu":  # Gloo's threads could abort the exit. NCCL might wait here for other ranks.
        atexit.register(PartialState().destroy_process_group)
    config, given, copied = name_held_model(accelerator, config, given)
    try:
        yield config, given
    except Abandoned:
        raise KeyboardInterrupt("The run was stopped in the middle of a step. The same call goes on.") from None
    except UserError as error:
        if copied and accelerator.is_main_process and not _began_from(Path(config.output_dir), copied):
            remove(copied)
        message = masked(str(error), chain(*config.credentials().values()))
        raise UserError(_for_python(message, is_held=given.model is not None)) from error.__cause__
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def end_fit(accelerator: Accelerator, outcome: Outcome, catalog: Catalog) -> FitResult:
    task, model = outcome.task, outcome.model
    config, folder = task.config, Path(task.config.output_dir)
    if outcome.exit_code:
        raise KeyboardInterrupt(
            f"The run in {folder} was stopped and saved. The same call, on the same start, goes on."
        )
    judged = None
    with failing_together(accelerator):
        if accelerator.is_main_process:
            judged = _judge(Run(folder, catalog, config.given), writes_report=config.report and model is not None)
    [(scores, verdict)] = broadcast_object_list([judged])

    if model is None or is_sharded(model):
        model = _load_again(accelerator, task)
    elif has_adapter(model) and "merged" in final_models(config) and config.trains:
        model = without_lora_wrapper(model)
    _make_plain(model, config.train.gradient_checkpointing)
    return FitResult(model.eval(), scores, folder, task.tokenizer, verdict)


def _began_from(folder: Path, start: Path) -> bool:
    return (folder / "config.yaml").is_file() and start.name.encode() in (folder / "config.yaml").read_bytes()


def _for_python(message: str, is_held: bool) -> str:
    if is_held and "model.name:" in message and "holds another run" in message:
        message += "\nA model is trained in place. To repeat or resume its run, load it again as it began."
    return message.replace("add --overwrite", "pass overwrite=True").replace("--overwrite", "overwrite=True")


def _judge(run: Run, writes_report: bool) -> tuple[dict[str, float], str]:
    """Here the report has the caller's rows and metrics, which another process would lack."""
    from plainloop.reports.page import summarize, write_report  # Here, so that a command never loads matplotlib.

    findings, page = study_run(run), run.path / "report.html"
    verdict = summarize(findings)
    if writes_report:
        write_report([run], findings, page)
    if page.exists():
        verdict += f"\nReport: {page}"
    scores: dict[str, float] = {}
    for line in run.log:
        if line["split"] == "eval" and line["step"] == run.log[-1]["step"]:
            metrics = run.metrics(line["set"])
            scores |= {flat_name(line["set"], line["group"], key): line[key] for key in line if key in metrics}
    return scores, verdict


def _load_again(accelerator: Accelerator, task: Task) -> PreTrainedModel:
    """For a run that had finished before, or whose model is sharded."""
    config, folder = task.config, Path(task.config.output_dir)
    checkpoints = list_checkpoints(folder)
    changes: dict[str, Any] = (
        {"train.shard": False, "eval.shard": False} if config.asks_to_shard or config.gathers else {}
    )
    if config.trains and not checkpoints:
        if config.given.model is not None:
            raise UserError(f"The run has finished, but has no checkpoint left. Load the model from {folder}/final.")
        changes |= {"model.name": str(folder / "final"), "model.lora": None}
    if changes:
        task = load_task(updated(config, changes))
        load_sets(task)  # A classifier takes its labels from the data.
    model, _ = load_model(accelerator, task)
    if checkpoints:
        restore(model, checkpoints[-1] / "model.safetensors")
    return model


def _make_plain(model: PreTrainedModel, was_checkpointed: bool) -> None:
    """Take off what the run put on for speed, so that the model pickles and loads like any other."""
    remove_our_hooks(model)
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        return
    if has_packed_attention(inner):
        use_packed_attention(inner, False)
    if was_checkpointed:
        disable = getattr(inner, "activation_checkpointing_disable", None) or inner.gradient_checkpointing_disable
        disable()
        inner.disable_input_require_grads()
