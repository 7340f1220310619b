"""Fine-tune a Hugging Face model: accelerate launch train.py --config configs/causal_lm.yaml

`run` sets a run up, `run_steps` is the loop, `train_step` is one update, and `Objective` makes the loss.
"""

import gc
import math
import sys
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from eval_loop import Evaluator
from metrics import BUILT_IN
from plainloop.arguments import parse_arguments
from plainloop.batch import Batch
from plainloop.config import Config, Given
from plainloop.console import ignore_broken_pipe, progress_bar
from plainloop.data.python_rows import PythonRows
from plainloop.data.sets import ExampleSet
from plainloop.errors import exit_on_error
from plainloop.evaluation.results import check_finite_loss
from plainloop.evaluation.trial import try_metrics
from plainloop.hardware.heartbeat import heartbeat
from plainloop.hardware.parallel import Parallel, parallelize
from plainloop.hardware.processes import accelerator_options, configure_process
from plainloop.hardware.signals import Stopped, StopSignal
from plainloop.notebook.fit import FitResult, begin_fit, end_fit, fitting
from plainloop.reports.model_card import write_cards
from plainloop.rng import seed_everything
from plainloop.startup.data import RunData, load_data
from plainloop.startup.model import load_model, prepare
from plainloop.storage.checkpoints import Checkpoints
from plainloop.storage.run_folder import Outcome, RunFolder, run_config
from plainloop.tasks import Task, load_task
from plainloop.training.failures import check_finite, explaining_failures
from plainloop.training.joined import Joined
from plainloop.training.memory_trial import fit_train_budget
from plainloop.training.meter import Meter
from plainloop.training.optimizer import learning_rate, make_optimizer, note_peak_rates, set_rates
from plainloop.training.progress import evaluation_due, is_due
from plainloop.training.step_loss import cache_gradients, replay
from plainloop.training.steps import Step, load_steps, roll_out
from plainloop.training.sums import StepResult, StepSums

DEMO = Path(__file__).parent / "configs" / "causal_lm.yaml"


def run(accelerator: Accelerator, config: Config, given: Given, check_only: bool, overwrite: bool) -> Outcome:
    """Set a run up, then train or resume it. `given` holds any rows, model or metrics that were passed from Python."""
    task = load_task(run_config(accelerator, config, given, overwrite))
    data = load_data(task, BUILT_IN)  # Reads, checks and tokenizes. Most mistakes show here, before the model loads.
    folder = RunFolder(accelerator, task, data, BUILT_IN, loop=__name__, overwrite=overwrite)
    if folder.is_finished() or check_only:
        return Outcome(task)

    with folder, heartbeat(accelerator):
        model, stored_weights = load_model(accelerator, task)
        budgets = prepare(accelerator, task, model)  # Checks the fast paths. A recipe loads its teacher here.
        parallel = parallelize(accelerator, model, stored_weights, task.config)  # DDP or FSDP2.
        evaluator = Evaluator(accelerator, task, data.metrics, budgets, parallel, StopSignal(accelerator))
        with closing(evaluator):
            for name, eval_set in data.eval_sets.items():
                try_metrics(partial(evaluator.evaluate, model), task, eval_set, data.metrics[name])
            if data.train is None:
                progress = Checkpoints(folder, task, {"model": model}, parallel).resume()
                evaluate_sets(evaluator, model, data, folder, step=0, generate=True)
                folder.finish(progress)
                return Outcome(task, model)
            exit_code = run_steps(accelerator, task, data, data.train, parallel, evaluator, folder)
        if folder.writes and not exit_code:
            write_cards(folder.path, BUILT_IN, given)
    gc.collect()  # If DDP's wrapper outlived end_training, the exit could hang.
    return Outcome(task, model, exit_code)


def run_steps(
    accelerator: Accelerator,
    task: Task,
    data: RunData,
    train_set: ExampleSet,
    parallel: Parallel,
    evaluator: Evaluator,
    folder: RunFolder,
) -> int:
    """The loop. Returns the exit code."""
    config, model, total_steps = data.config, parallel.model, data.total_steps
    objective = Objective(model, task)
    budget = fit_train_budget(accelerator, task, objective, train_set, parallel, evaluator.budgets.train)
    if hasattr(task, "optimizers"):  # Such as Muon for some weights, and AdamW for the rest.
        optimizer: Optimizer = Joined(task.optimizers(model), model)
    else:
        optimizer = make_optimizer(model, config.train)
    note_peak_rates(optimizer, model, task.peak_lr_of)
    synced_objective, optimizer = parallel.wrap(objective, optimizer)

    # What a checkpoint holds. Add anything that has state_dict and load_state_dict.
    state = {"model": model, "optimizer": optimizer, "task": task}
    checkpoints = Checkpoints(folder, task, state, parallel)
    progress = checkpoints.resume()
    meter = Meter(accelerator, model)

    with (
        evaluator.stop as stop,
        closing(load_steps(accelerator, task, train_set, progress.step, budget)) as steps,
        checkpoints.saving_on_error(stop),
        progress_bar("Training", total_steps, "step", initial=progress.step) as bar,
    ):
        while True:
            # Evaluation comes first, so step 0 needs no code of its own.
            is_evaluated, generate = evaluation_due(config.eval, progress.step, total_steps)
            if is_evaluated and progress.evaluated_step < progress.step:
                with suppress(Stopped):  # The evaluation is done again on resuming.
                    scores = evaluate_sets(evaluator, model, data, folder, progress.step, generate)
                    if progress.note_evaluation(scores, data.best):
                        checkpoints.save_model(model, "best", progress.step)

            signal = stop.received()
            is_done = progress.step == total_steps or progress.is_out_of_patience(config.checkpoint.patience)
            if is_done or signal or is_due(progress.step, config.checkpoint.every):
                checkpoints.save(progress)
            if signal:
                return folder.stop(progress, signal)
            if is_done:
                checkpoints.save_final(model, progress.step)
                folder.finish(progress)
                return 0

            meter.start()
            stop.watchdog.start("A training step")  # If it hangs, this says where.
            step = next(steps)
            checkpoints.step_begins()
            if hasattr(task, "rollout"):  # The model writes this step's examples.
                step = roll_out(accelerator, task, parallel, step, budget)
            sample_figures = folder.log_samples(step)
            lr = learning_rate(config.train, step.number, total_steps)
            with explaining_failures(accelerator, task, objective, parallel, step, budget):
                if hasattr(task, "step_loss"):  # The loss spans the step, so all of it gets a first pass.
                    step = cache_gradients(accelerator, task, parallel, step)
                result = train_step(accelerator, synced_objective, optimizer, step, lr, config, checkpoints)
            progress.step = step.number
            checkpoints.step_is_done(progress)

            logged = {"loss": result.loss, "lr": lr, "grad_norm": result.grad_norm}
            folder.log_step(step.number, logged | meter.read(step, result) | sample_figures, result.terms)
            bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)
            bar.update()
            stop.watchdog.end()


def train_step(
    accelerator: Accelerator,
    objective: nn.Module,
    optimizer: Optimizer,
    step: Step,
    lr: float,
    config: Config,
    checkpoints: Checkpoints,
) -> StepResult:
    """One update."""
    if not step.batches:  # The task skipped every example.
        return StepResult()
    seed_everything(config.seed, step.number, accelerator.process_index)
    # Dividing by the whole step's targets makes the gradient the same however the rows are split.
    # DDP averages over ranks, so we multiply by their number. `weight` is 0 on a rank with no row.
    scale = step.weight * accelerator.num_processes / step.targets
    sums = StepSums()
    for batch in step.batches:
        is_last = batch is step.batches[-1]
        with nullcontext() if is_last else accelerator.no_sync(objective):  # The ranks sync once a step.
            total = objective(batch.to(accelerator.device), sums)
            accelerator.backward(total * scale)

    grad_norm = accelerator.clip_grad_norm_(objective.parameters(), config.train.max_grad_norm or math.inf)
    result = sums.result(accelerator, step, grad_norm)
    check_finite(accelerator, result.loss, result.grad_norm)
    checkpoints.weights_are_changing()  # An error from here on must not save them.
    set_rates(optimizer, lr, config.train)
    optimizer.step()
    optimizer.zero_grad()
    return result


class Objective(nn.Module):
    """The model and its loss as one module, so that DDP and autocast cover both."""

    def __init__(self, model: PreTrainedModel, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Batch, sums: StepSums | None = None) -> Tensor:
        """The sum to minimize."""
        with self.task.runner_for(self.model).compiler.layers(self.model):  # Under train.compile.
            if hasattr(self.task, "step_loss"):
                scores = replay(self.task, self.model, batch)
            else:
                scores = self.task.score(self.model, batch)  # The loss is made here. Change it here, or in the task.
        scores.check(len(batch.examples), training=True)
        if sums:
            sums.add(scores, batch)
        return scores.objective + scores.auxiliary_sum  # A mixture of experts may add its router loss.


def evaluate_sets(
    evaluator: Evaluator, model: PreTrainedModel, data: RunData, folder: RunFolder, step: int, generate: bool
) -> dict[str, float]:
    """Evaluate and log every set. Returns all scores under their flat names, such as eval_dolly_loss."""
    scores: dict[str, float] = {}
    for name, eval_set in data.eval_sets.items():
        result = evaluator.evaluate(model, eval_set, folder.predictions_file(name, step), generate)
        folder.log_evaluation(step, result)
        check_finite_loss(result, step)
        scores |= result.flat()
    return scores


def start_processes(config: Config) -> Accelerator:
    accelerator = Accelerator(**accelerator_options(config.precision))
    configure_process(accelerator, config)
    return accelerator


def train(
    config: Config,
    train_rows: PythonRows | None = None,
    eval_rows: dict[str, PythonRows] | None = None,
    check_only: bool = False,
    overwrite: bool = False,
) -> int:
    """Carry out a run, or resume it. Returns the exit code. Rows given here are streamed in place of the config's."""
    accelerator = start_processes(config)
    outcome = run(accelerator, config, Given(train_rows, eval_rows or {}), check_only, overwrite)
    accelerator.end_training()
    return outcome.exit_code


def fit(
    config: Config | dict[str, Any] | str | Path,
    train_rows: Any = None,
    eval_rows: Any = None,
    model: PreTrainedModel | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> FitResult:
    """The same run, for Python and Jupyter: it takes objects, and returns the trained model. See docs/python.md."""
    config, given = begin_fit(config, train_rows, eval_rows, model, tokenizer)
    accelerator = start_processes(config)
    with fitting(accelerator, config, given) as (config, given):
        outcome = run(accelerator, config, given, check_only=False, overwrite=overwrite)
    return end_fit(accelerator, outcome, BUILT_IN)


def main(arguments: list[str]) -> int:
    with ignore_broken_pipe(), exit_on_error() as hidden:
        command = parse_arguments(arguments, demo=DEMO)
        hidden |= command.config.credentials()
        return train(command.config, check_only=command.check_only, overwrite=command.overwrite)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
