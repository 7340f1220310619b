"""A loss over a whole step, in the memory of one micro-batch (gradient caching).

First every micro-batch gives its vectors, with no gradients. All ranks' vectors are joined, and the loss's gradient by
each is taken. The usual training pass then runs each micro-batch again, with the same dropout, and sends that back.
A rank with one micro-batch keeps its first pass, and needs no second.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.errors import UserError
from plainloop.gather import distributed_concat, distributed_concat_with_sizes
from plainloop.hardware.parallel import Parallel
from plainloop.rng import seed_everything
from plainloop.scores import Scores
from plainloop.tasks.base import Task
from plainloop.training.embedding_gradients import adding_rows_in_place
from plainloop.training.steps import Step


@dataclass
class Replay:
    seeds: tuple[int, ...]  # Of the batch's dropout.
    gradients: list[Tensor]  # By each example's vectors.
    losses: Tensor
    vectors: list[Tensor] | None = None  # Those of the first pass, if it was kept for the backward pass.


def cache_gradients(accelerator: Accelerator, task: Any, parallel: Parallel, step: Step) -> Step:
    """The step, with a `replay` in each of its batches. Every rank must call this."""
    if not step.batches:
        return step
    computed = [example for example in step.examples if not example.is_skipped]
    index_of = {example.seed: index for index, example in enumerate(computed)}
    if len(index_of) < len(computed):
        raise UserError("For a loss over the whole step, each example that `rollout` gives needs a `seed` of its own.")
    seeds = [(task.config.seed, step.number, accelerator.process_index, 1 + n) for n in range(len(step.batches))]

    own_vectors: list[Tensor] = []
    own_indices: list[int] = []
    keeps = len(step.batches) == 1 and bool(step.weight) and not parallel.in_lockstep
    with torch.set_grad_enabled(keeps), parallel.gathered(parallel.model), accelerator.autocast():
        for batch, seed in zip(step.batches, seeds, strict=True):
            if step.weight and not batch.is_filler:  # Those that only fill up a rank are no part of the step.
                seed_everything(*seed)
                own_vectors += _vectors(task, parallel.model, batch.to(accelerator.device))
                own_indices += [index_of[example.seed] for example in batch.examples]
    joined = torch.cat(own_vectors).detach() if own_vectors else torch.empty(0)
    joined, sizes = distributed_concat_with_sizes(accelerator, joined, torch.tensor([len(own) for own in own_vectors]))
    indices = distributed_concat(accelerator, torch.tensor(own_indices, dtype=torch.long))
    sizes, order = (part.tolist() for part in torch.stack([sizes, indices.argsort()]).cpu())

    arrived = joined.requires_grad_().split(sizes)
    losses = task.step_loss([arrived[number] for number in order], computed)
    Scores(losses).check(len(computed), training=False)
    gradients = torch.autograd.grad(losses.sum(), joined)[0].split(sizes)
    batches = []
    for batch, seed in zip(step.batches, seeds, strict=True):
        own = [index_of[example.seed] for example in batch.examples]
        own_losses = torch.stack([losses.detach()[index] for index in own])
        own_gradients = [gradients[order[index]] for index in own]
        batches.append(replace(batch, replay=Replay(seed, own_gradients, own_losses, own_vectors if keeps else None)))
    return replace(step, batches=batches)


def replay(task: Task, model: PreTrainedModel, batch: Batch) -> Scores:
    """Scores with the step's losses as their values, and its gradient. In the memory trial, any gradient serves."""
    if batch.replay is None:
        return Scores(torch.stack([own.sum() for own in _vectors(task, model, batch)]))
    if (vectors := batch.replay.vectors) is None:
        seed_everything(*batch.replay.seeds)
        with adding_rows_in_place(model):
            vectors = _vectors(task, model, batch)
    pairs = zip(vectors, batch.replay.gradients, strict=True)
    products = torch.stack([(own * gradient).sum() for own, gradient in pairs])
    return Scores(batch.replay.losses + (products - products.detach()))


def _vectors(task: Any, model: PreTrainedModel, batch: Batch) -> list[Tensor]:
    vectors = [own.float() for own in task.vectors(model, batch)]
    if len(vectors) != len(batch.examples) or any(own.ndim != 2 for own in vectors):
        raise UserError("`vectors` must give a tensor of [its vectors, their width] for each example.")
    return vectors
