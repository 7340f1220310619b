"""A run's bookkeeping: what is due at a step, and the sums that a step logs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.tensor import DTensor

from config import Checkpoint, Eval
from loading.examples import Example


def is_due(step: int, every: int | None) -> bool:
    return bool(step and every and step % every == 0)


def evaluation_due(options: Eval, step: int, total_steps: int) -> tuple[bool, bool]:
    """Whether this step is evaluated, and whether with generated text."""
    at_an_end = step == total_steps or (step == 0 and options.on_start)
    due = at_an_end or is_due(step, options.every) or is_due(step, options.generate.every)
    return due, at_an_end or is_due(step, options.generate.every or 1)


def out_of_patience(options: Checkpoint, evaluations_since_best: int) -> bool:
    return evaluations_since_best >= (options.patience or math.inf)


class StepSums:
    """The loss, and whatever else `score` returned, summed over a step. They stay on the device until it ends."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.terms: dict[str, list[Tensor]] = defaultdict(list)
        self.mixed: list[tuple[Example, Tensor]] = []

    def add(self, loss: Tensor, terms: dict[str, Tensor], examples: Sequence[Example] = ()) -> None:
        self.losses.append(loss.detach().sum(dtype=torch.promote_types(loss.dtype, torch.float32)))
        for name, value in terms.items():
            self.terms[name].append(value)
        if examples and examples[0].source and loss.ndim:
            self.mixed += zip(examples, loss.detach(), strict=True)

    def means(
        self, accelerator: Accelerator, weight: float, targets: int, grad_norm: Tensor
    ) -> tuple[float, dict[str, float], float]:
        """The loss and the terms, over all ranks and for each target; and the norm, as it is read in the same go."""
        terms = defaultdict(list, self.terms)
        own_targets = Counter[str]()
        for example, loss in self.mixed:  # A source's loss is a mean over its own targets.
            terms[f"loss_{example.source}"].append(loss)
            own_targets[f"loss_{example.source}"] += example.targets
        if isinstance(grad_norm, DTensor):
            grad_norm = grad_norm.full_tensor()

        sums = [torch.stack(values).sum() for values in (self.losses, *terms.values())]
        norm, own_loss, *own_sums = torch.stack([value.to(sums[0]) for value in (grad_norm, *sums)]).tolist()
        own_terms = dict(zip(terms, own_sums, strict=True))

        loss_sum = 0.0
        term_sums: dict[str, float] = defaultdict(float)
        term_targets = Counter[str]()
        own_share = [(own_loss, own_terms, own_targets)] if weight else []
        for rank_loss, rank_terms, rank_targets in gather_object(own_share):
            loss_sum += rank_loss
            term_targets += rank_targets
            for name, value in rank_terms.items():
                term_sums[name] += value
        term_means = {name: value / term_targets.get(name, targets) for name, value in term_sums.items()}
        return loss_sum / targets, term_means, norm
