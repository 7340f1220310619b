"""One measurement of plainloop at its defaults: accelerate launch -m benchmarks.ours WORK FLAGS..."""

import math
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from arguments import parse_command
from benchmarks.measure import hand_back, matmul_rate, measured
from eval_loop import evaluate
from loading.batches import load_steps
from loading.sets import load_sets
from running.memory_trial import fit_train_budget
from running.model_loading import load_prepared_model
from running.optimizer import make_optimizer
from running.parallel import parallel_of
from running.rollouts import roll_out
from saving.files import read_json_lines
from tasks import load_task
from train import Objective, start_processes, train_step


def count_operations(model: Any, head: Any) -> list[int]:
    """A list that collects the forward operations of every linear layer. Attention is not counted."""
    counts: list[int] = []

    def count(layer: Any, states: torch.Tensor) -> None:
        counts.append(2 * states.numel() * layer.out_features)

    def forward(layer: Any, states: torch.Tensor) -> torch.Tensor:
        count(layer, states)
        return type(layer).forward(layer, states)

    def logits(states: torch.Tensor, *weight: Any) -> torch.Tensor:
        count(head.linear, states)
        return type(head).logits(head, states, *weight)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):  # Not with a hook, which would turn an encoder's shortcuts off.
            vars(layer)["forward"] = partial(forward, layer)
    if head and head.linear:
        head.logits = logits
    return counts


def run(work: str, flags: list[str], with_rate: bool = True) -> dict[str, Any]:
    config, _ = parse_command(flags)
    accelerator = start_processes(config)
    task: Any = load_task(config)
    train_set, eval_sets = load_sets(task)
    model = load_prepared_model(accelerator, task)
    on_cpu = accelerator.device.type == "cpu"  # On a GPU, counting would slow it down.
    if train_set:
        objective = Objective(model, task)
        budget = fit_train_budget(accelerator, objective, train_set)
        objective, optimizer = parallel_of(model).wrap(accelerator, objective, make_optimizer(model, config.train))
        counts = count_operations(model, getattr(task.runner, "head", None)) if on_cpu else []
        with measured() as result:
            steps = load_steps(accelerator, task, train_set, 0, budget, task.rolls_out)
            losses, sampled = [], 0
            for step in islice(steps, config.train.max_steps):
                if task.rolls_out:
                    step = roll_out(accelerator, model, task, step, budget)
                    sampled += step.targets
                losses.append(train_step(accelerator, objective, optimizer, step, config.train.lr, config)[0])
        result |= {"losses": [], "sampled": sampled} if task.rolls_out else {"losses": losses}
        del objective  # If DDP's wrapper outlived end_training, the exit could hang.
    else:
        counts = count_operations(model, getattr(task.runner, "head", None)) if on_cpu else []
        with tempfile.TemporaryDirectory() as folder:
            with measured() as result:
                scores = evaluate(accelerator, model, task, eval_sets["eval"], file := Path(folder, "rows.jsonl"))
            lines = [line for line in read_json_lines(file) if "prediction" in line]
        result |= {"losses": [scores.scores["loss"]], "targets": scores.tokens}
        result |= {"texts": [line["prediction"] for line in lines]}
        if work.startswith("choices"):
            result |= {"losses": [v for line in lines for v in line["values"]["log_likelihoods"]], "targets": None}
    dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
    needs_rate = with_rate and (result["seconds"] > 1 or not on_cpu)
    rate = matmul_rate(accelerator.device, dtype) if needs_rate else math.inf
    passes = 3 if train_set else 1  # A backward pass costs two forward ones.
    if train_set and task.has_step_loss and len(step.batches) > 1:
        passes = 2  # Both forward passes were counted, and only the second has a backward one.
    operations = sum(counts) * passes
    accelerator.end_training()
    return result | {"matmul_rate": rate, "operations": operations}


def main(work: str, flags: list[str]) -> None:
    hand_back(run(work, flags))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
