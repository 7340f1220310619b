"""Fine-tune a Hugging Face model: accelerate launch train.py --config configs/causal_lm.yaml

Read `train` for the set-up, `run_steps` for the loop, and `train_step` for one update.
"""

import math
import sys
import time
from contextlib import closing, nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from arguments import parse_command
from config import Config
from console import progress_bar, say
from errors import exit_on_error
from eval_loop import evaluate
from loading.batches import Step, count_steps, load_steps
from loading.checks import check_options, check_sets, describe, find_best_key
from loading.sets import ExampleSet, load_sets
from loading.sources import PythonRows
from running import non_finite
from running.memory import explain_out_of_memory, fit_train_budget
from running.modes import Objective, distribute, load_model, seed_everything
from running.optimizer import learning_rate, make_optimizer
from running.processes import StopSignal, start_processes
from saving.checkpoints import State
from saving.identity import describe_run
from saving.run_folder import RunFolder
from saving.trackers import check_trackers
from tasks import load_task


def train(
    config: Config,
    train_rows: PythonRows | None = None,
    eval_rows: dict[str, PythonRows] | None = None,
    check_only: bool = False,
) -> int:
    """Carry out a run, or resume it. Returns the exit code. Rows given here are streamed in place of the config's."""
    accelerator = start_processes(config)

    # All that can be found wrong without the model is found before it loads.
    task = load_task(config)
    check_options(task)
    check_trackers(config.trackers)
    train_set, eval_sets = load_sets(task, train_rows, eval_rows)
    check_sets(task, eval_sets)
    best = find_best_key(config, eval_sets)
    total_steps = count_steps(config, train_set)
    describe(task, train_set, eval_sets, total_steps)
    folder = RunFolder(accelerator, task, describe_run(task, train_set, eval_sets, total_steps))

    code = 0
    if not (folder.is_finished() or check_only):
        with closing(folder):
            folder.lock_folder()
            model = load_model(accelerator, task)
            if train_set is None:
                state = folder.start(model)
                evaluate_sets(accelerator, model, folder, eval_sets, state, generate=True)
                folder.finish(state)
            else:
                code = run_steps(accelerator, model, folder, train_set, eval_sets, best, total_steps)
    accelerator.end_training()
    return code


def run_steps(
    accelerator: Accelerator,
    model: Any,
    folder: RunFolder,
    train_set: ExampleSet,
    eval_sets: dict[str, ExampleSet],
    best: tuple[str, bool] | None,
    total_steps: int,
) -> int:
    config, task = folder.config, folder.task
    objective = Objective(model, task)
    budget = fit_train_budget(accelerator, objective, train_set)
    objective, optimizer = distribute(accelerator, objective, make_optimizer(model, config.train))
    state = folder.start(model)
    steps = load_steps(accelerator, task, train_set, state.step, budget)

    with StopSignal(accelerator) as stop, progress_bar("Training", total_steps, "step", initial=state.step) as bar:
        while True:
            # Evaluation comes first, so step 0 needs no code of its own.
            at_an_end = state.step == total_steps or (state.step == 0 and config.eval.on_start)
            due = at_an_end or is_due(state.step, config.eval.every) or is_due(state.step, config.eval.generate.every)
            if due and state.evaluated_step < state.step and not stop.received():
                generate = at_an_end or is_due(state.step, config.eval.generate.every or 1)
                scores = evaluate_sets(accelerator, model, folder, eval_sets, state, generate)
                if best and best[0] in scores and state.note_score(scores[best[0]], higher_is_better=best[1]):
                    folder.save_model(model, "best", state.step)

            signal = stop.received()
            out_of_patience = state.evaluations_since_best >= (config.checkpoint.patience or math.inf)
            done = state.step == total_steps or out_of_patience
            if done or signal or is_due(state.step, config.checkpoint.every):
                folder.save_checkpoint(model, state)
            if done or signal:
                break
            folder.report.poll()

            state.step += 1
            started = time.perf_counter()
            step, lr = next(steps), learning_rate(config.train, state.step, total_steps)
            seed_everything(config.seed, state.step, accelerator.process_index)
            with explain_out_of_memory(state.step, budget):
                loss, grad_norm = train_step(accelerator, objective, optimizer, step, lr, config)
            if is_due(state.step, config.train.log_every) or state.step == total_steps:
                speed = round(step.tokens / (time.perf_counter() - started), 1)
                folder.log_training(
                    state.step, {"loss": loss, "lr": lr, "grad_norm": grad_norm, "tokens_per_second": speed}
                )
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update()

    if train_set.source.streamed:
        say(f"Of {train_set.summary.rows} training rows read: {train_set.summary.lost}")
    if signal:
        say(f"Stopped at step {state.step}, and saved. Run the same command to carry on.")
        return 128 + signal
    if out_of_patience:
        say(f"Stopped early at step {state.step}: the best score was at step {state.best_step}.")
    folder.save_model(model, "final", state.step)
    if config.model.lora and config.model.lora.merge:
        folder.save_model(model.merge_and_unload(), "merged", state.step)
    folder.finish(state)
    say(f"The model is in {folder.path / 'final'}.")
    return 0


def train_step(
    accelerator: Accelerator, objective: Any, optimizer: Any, step: Step, lr: float, config: Config
) -> tuple[float, float]:
    """One update. Returns the mean loss over the step's targets on all ranks, and the gradient norm."""
    # Dividing by the whole step's target count makes the gradient the same however the rows are split.
    # DDP averages over ranks, and the factor undoes that.
    scale = step.weight * accelerator.num_processes / step.targets
    losses = []
    for batch in step.batches:
        with nullcontext() if batch is step.batches[-1] else accelerator.no_sync(objective):  # One sync a step.
            total, example_losses = objective(batch.to(accelerator.device))
            accelerator.backward(total * scale)
        losses.append(example_losses)

    loss = accelerator.reduce(torch.cat(losses).sum() * step.weight, "sum").item() / step.targets
    grad_norm = accelerator.clip_grad_norm_(objective.parameters(), config.train.max_grad_norm or math.inf).item()
    # Under fp16 an overflowing gradient is normal: the scaler skips that update and lowers its scale.
    if not math.isfinite(loss) or not (math.isfinite(grad_norm) or accelerator.scaler):
        raise non_finite.training_error(accelerator, objective, step, loss)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return loss, grad_norm


def evaluate_sets(
    accelerator: Accelerator,
    model: Any,
    folder: RunFolder,
    eval_sets: dict[str, ExampleSet],
    state: State,
    generate: bool,
) -> dict[str, float]:
    """Evaluate and log every set. Returns all scores under their flat names, such as eval_dolly_loss."""
    scores: dict[str, float] = {}
    for name, data in eval_sets.items():
        result = evaluate(accelerator, model, folder.task, data, folder.predictions_file(name, state.step), generate)
        folder.log_evaluation(state.step, result)
        non_finite.check_evaluation(result, state.step)
        scores |= result.flat()
        folder.report.request()
    state.evaluated_step = state.step
    return scores


def is_due(step: int, every: int | None) -> bool:
    return bool(step and every and step % every == 0)


def main(arguments: list[str]) -> int:
    with exit_on_error():
        config, check_only = parse_command(arguments)
        return train(config, check_only=check_only)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
