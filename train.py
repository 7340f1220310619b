"""Fine-tune a Hugging Face model: accelerate launch train.py --config configs/causal_lm.yaml

`run` sets a run up, `run_steps` is the loop, `train_step` is one update, and `Objective` makes the loss.
"""

import gc
import math
import sys
from contextlib import closing, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import Tensor

from arguments import parse_arguments
from config import Config
from console import outlive_the_terminal, progress_bar
from errors import exit_on_error
from eval_loop import evaluate, try_metrics
from loading.batches import Step, count_steps, load_steps
from loading.checks import check_options, check_sets, describe, find_best_key
from loading.examples import Batch
from loading.sets import ExampleSet, load_sets
from loading.sources import PythonRows
from loading.workers import Workers
from modeling.quantized import check_quantization
from reporting.card import write_cards
from running import non_finite
from running.compiling import compile_layers
from running.memory import explain_out_of_memory
from running.memory_trial import fit_train_budget
from running.meter import Meter
from running.model_loading import load_model
from running.modes import preparing, seed_everything
from running.optimizer import learning_rate, make_optimizer, set_rates
from running.parallel import Parallel, parallel_of, parallelize
from running.processes import accelerator_options, settle_in
from running.progress import StepSums, evaluation_due, is_due, out_of_patience
from running.rollouts import roll_out
from running.step_loss import cache_gradients, replay
from running.stopping import Stopped, StopSignal
from saving.checkpoints import State
from saving.identity import describe_run
from saving.run_folder import RunFolder
from saving.trackers import check_trackers
from tasks import Task, load_task

if TYPE_CHECKING:
    from fitting.fit import Result


def train(
    config: Config,
    train_rows: PythonRows | None = None,
    eval_rows: dict[str, PythonRows] | None = None,
    check_only: bool = False,
    overwrite: bool = False,
) -> int:
    """Carry out a run, or resume it. Returns the exit code. Rows given here are streamed in place of the config's."""
    accelerator = start_processes(config)
    exit_code, *_ = run(accelerator, config, train_rows, eval_rows, check_only, overwrite)
    accelerator.end_training()
    return exit_code


def fit(
    config: Any,
    train_rows: Any = None,
    eval_rows: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> "Result":
    """The same run, for Python and Jupyter: it takes objects, and returns the trained model. See docs/python.md."""
    from fitting.fit import fit_with  # Slow to import, and a command has no use for it.

    return fit_with(start_processes, run, config, train_rows, eval_rows, model, tokenizer, overwrite)


def run(
    accelerator: Accelerator,
    config: Config,
    train_rows: PythonRows | None,
    eval_rows: dict[str, PythonRows] | None,
    check_only: bool,
    overwrite: bool,
) -> tuple[int, Any, Task]:
    """Returns the exit code, the model if one was loaded, and the task."""
    # All that can be found wrong without the model is found before it loads.
    task = load_task(config)
    check_options(task)
    check_trackers(config.trackers)
    train_set, eval_sets = load_sets(task, train_rows, eval_rows, afresh=overwrite)
    check_sets(task, eval_sets)
    check_quantization(config, trains=train_set is not None)
    best = find_best_key(config, eval_sets)
    total_steps = count_steps(config, train_set)
    describe(task, train_set, eval_sets, total_steps)
    folder = RunFolder(accelerator, task, describe_run(task, train_set, eval_sets, total_steps), overwrite)

    exit_code, model = 0, None
    if not (folder.is_finished() or check_only):
        with closing(folder), closing(Workers(task, accelerator.device)) as workers:  # They serve every evaluation.
            folder.lock_folder([*filter(None, [train_set]), *eval_sets.values()])
            model, stored_weights = load_model(accelerator, task)
            with preparing(accelerator, model, task):
                task.prepare(model)  # The start-up checks. A recipe makes its teacher or its reference here.
            parallel = parallelize(accelerator, model, task, stored_weights)
            for data in eval_sets.values():
                try_metrics(accelerator, model, task, data, workers)

            if train_set is None:
                progress = folder.resume({"model": model})
                evaluate_sets(accelerator, model, folder, eval_sets, progress, generate=True, workers=workers)
                folder.finish(progress)
            else:
                exit_code = run_steps(
                    accelerator, model, folder, train_set, eval_sets, best, total_steps, workers, parallel
                )
                if folder.writes and not exit_code:
                    write_cards(folder.path)
    gc.collect()  # If DDP's wrapper outlived end_training, the exit could hang.
    return exit_code, model, task


def start_processes(config: Config) -> Accelerator:
    accelerator = Accelerator(**accelerator_options(config.precision))
    settle_in(accelerator, config.threads, config.fast_cpu_matmul)
    return accelerator


def run_steps(
    accelerator: Accelerator,
    model: Any,
    folder: RunFolder,
    train_set: ExampleSet,
    eval_sets: dict[str, ExampleSet],
    best: tuple[str, bool] | None,
    total_steps: int,
    workers: Workers | None = None,
    parallel: Parallel | None = None,
) -> int:
    """`best` names the score that picks best/, and says whether higher is better."""
    config, task = folder.config, folder.task
    parallel = parallel or parallel_of(model)
    best_name, higher_is_better = best or ("", False)
    objective = Objective(model, task)
    budget = fit_train_budget(accelerator, objective, train_set)
    optimizer = make_optimizer(model, config.train)
    objective, optimizer = parallel.wrap(accelerator, objective, optimizer)

    # What a checkpoint holds. Add your own here: whatever has a state_dict and a load_state_dict.
    state = {"model": model, "optimizer": optimizer, "task": task}
    progress = folder.resume(state)
    meter = Meter(accelerator, model)

    with (
        StopSignal(accelerator) as stop,
        closing(load_steps(accelerator, task, train_set, progress.step, budget, task.rolls_out)) as steps,
        folder.rescuing(state),
        progress_bar("Training", total_steps, "step", initial=progress.step) as bar,
    ):
        while True:
            # Evaluation comes first, so step 0 needs no code of its own.
            due, generate = evaluation_due(config.eval, progress.step, total_steps)
            if due and progress.evaluated_step < progress.step:
                with suppress(Stopped):  # The evaluation is done again on resuming.
                    scores = evaluate_sets(accelerator, model, folder, eval_sets, progress, generate, workers)
                    if best_name in scores and progress.note_score(scores[best_name], higher_is_better):
                        folder.save_model(model, "best", progress.step)

            signal = stop.received()
            done = progress.step == total_steps or out_of_patience(config.checkpoint, progress.evaluations_since_best)
            if done or signal or is_due(progress.step, config.checkpoint.every):
                folder.save(state, progress)
            if done or signal:
                return folder.wrap_up(model, progress, train_set, best, signal)

            meter.start()
            step = next(steps)
            folder.begin_step()
            if task.rolls_out:  # The task makes the step's examples now, as by having the model write them.
                step = roll_out(accelerator, model, task, step, budget)
                folder.note_samples(step)
            lr = learning_rate(config.train, step.number, total_steps)
            seed_everything(config.seed, step.number, accelerator.process_index)
            with explain_out_of_memory(step.number, budget):
                loss, grad_norm = train_step(accelerator, objective, optimizer, step, lr, config)
            progress.step = step.number
            logged = {"loss": loss, "lr": lr, "grad_norm": grad_norm} | meter.read(step)
            folder.note_step(progress, logged, step.terms)
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update()


def train_step(
    accelerator: Accelerator, objective: Any, optimizer: Any, step: Step, lr: float, config: Config
) -> tuple[float, float]:
    """One update. Returns the mean loss over the step's targets on all ranks, and the gradient norm."""
    if not step.batches:  # The task skipped every example.
        return 0.0, 0.0
    if step.examples and (inner := accelerator.unwrap_model(objective)).task.has_step_loss:
        cache_gradients(accelerator, inner.model, inner.task, step)
    # Dividing by the whole step's target count makes the gradient the same however the rows are split.
    # DDP averages over ranks, and their count undoes that. `weight` is 1, or 0 on a rank that got no row.
    scale = step.weight * accelerator.num_processes / step.targets
    sums = StepSums()
    for batch in step.batches:
        is_last = batch is step.batches[-1]
        with nullcontext() if is_last else accelerator.no_sync(objective):  # The ranks sync once a step.
            total, _ = objective(batch.to(accelerator.device), sums)
            accelerator.backward(total * scale)

    norm = accelerator.clip_grad_norm_(objective.parameters(), config.train.max_grad_norm or math.inf)
    loss, step.terms, grad_norm = sums.means(accelerator, step.weight, step.targets, norm)
    may_overflow = accelerator.scaler is not None  # Under fp16, the scaler skips that update and lowers its scale.
    if not math.isfinite(loss) or not (math.isfinite(grad_norm) or may_overflow):
        raise non_finite.training_error(accelerator, objective, step, loss)
    set_rates(optimizer, lr, config.train)
    optimizer.step()
    optimizer.zero_grad()
    return loss, grad_norm


class Objective(torch.nn.Module):
    """The model and its loss as one module, so that DDP and autocast cover both."""

    def __init__(self, model: Any, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task
        if task.config.train.compile:
            compile_layers(model)

    def forward(self, batch: Batch, sums: StepSums | None = None) -> tuple[Tensor, Tensor]:
        """The sum to minimize, and each example's loss."""
        if self.task.has_step_loss:
            scores = replay(self.task, self.model, batch)
        else:
            scores = self.task.score(self.model, batch)  # The loss is made here. Change it here, or in the task.
        scores.check(len(batch.examples), training=True)
        if sums:
            sums.add(scores.loss, scores.terms(), batch.examples)
        return scores.objective, scores.loss.detach()


def evaluate_sets(
    accelerator: Accelerator,
    model: Any,
    folder: RunFolder,
    eval_sets: dict[str, ExampleSet],
    state: State,
    generate: bool,
    workers: Workers | None = None,
) -> dict[str, float]:
    """Evaluate and log every set. Returns all scores under their flat names, such as eval_dolly_loss."""
    scores: dict[str, float] = {}
    for name, data in eval_sets.items():
        folder.check_not_logged(name, state.step)
        predictions = folder.predictions_file(name, state.step)
        result = evaluate(accelerator, model, folder.task, data, predictions, generate, workers)
        folder.log_evaluation(state.step, result)
        non_finite.check_evaluation(result, state.step)
        scores |= result.flat()
    state.evaluated_step = state.step
    return scores


def main(arguments: list[str]) -> int:
    with outlive_the_terminal(), exit_on_error():
        config, check_only, overwrite = parse_arguments(arguments)
        return train(config, check_only=check_only, overwrite=overwrite)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
