"""The sums that a step logs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.tensor import DTensor

from plainloop.batch import Batch
from plainloop.scores import Scores
from plainloop.training.steps import Step


@dataclass(frozen=True)
class StepResult:
    loss: float = 0.0  # The mean over the step's targets on all ranks.
    grad_norm: float = 0.0
    terms: dict[str, float] = field(default_factory=dict)  # Likewise, the means of what else `score` returned.
    tokens_computed: int = 0  # On this rank.


class StepSums:
    """The loss, and whatever else `score` returned, summed over a step. They stay on the device until it ends."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.terms: dict[str, list[Tensor]] = defaultdict(list)
        self.source_targets: Counter[str] = Counter()  # In a mix, each source's loss is a mean over its own targets.
        self.tokens_computed = 0

    def add(self, scores: Scores, batch: Batch) -> None:
        loss = scores.loss.detach()
        for term in scores.auxiliary.values():
            loss = loss + (term if loss.ndim else term.sum()).detach()
        self.losses.append(loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32)))
        for name, value in scores.terms().items():
            self.terms[name].append(value)
        if batch.examples[0].source and loss.ndim:
            for example, own_loss in zip(batch.examples, loss, strict=True):
                self.terms[f"loss_{example.source}"].append(own_loss)
                self.source_targets[f"loss_{example.source}"] += example.targets
        if scores.targets:
            self.tokens_computed += scores.targets.tokens_computed

    def result(self, accelerator: Accelerator, step: Step, grad_norm: Tensor) -> StepResult:
        """Every rank must call this. It is the step's one wait for the device."""
        if isinstance(grad_norm, DTensor):
            grad_norm = grad_norm.full_tensor()
        sums = [torch.stack(values).sum() for values in (self.losses, *self.terms.values())]
        norm, own_loss, *own_sums = torch.stack([value.to(sums[0]) for value in (grad_norm, *sums)]).tolist()
        own_terms = dict(zip(self.terms, own_sums, strict=True))

        loss_sum = 0.0
        term_sums: dict[str, float] = defaultdict(float)
        term_targets = Counter[str]()
        own_share = [(own_loss, own_terms, self.source_targets)] if step.weight else []
        for rank_loss, rank_terms, rank_targets in gather_object(own_share):
            loss_sum += rank_loss
            term_targets += rank_targets
            for name, value in rank_terms.items():
                term_sums[name] += value
        means = {name: value / term_targets.get(name, step.targets) for name, value in term_sums.items()}
        return StepResult(loss_sum / step.targets, norm, means, self.tokens_computed)
