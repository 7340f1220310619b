"""What `Task.score` returns. Import it from tasks.base."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from errors import UserError
from loading.examples import to_device
from modeling.head import Head, map_logits, sum_by_example
from modeling.transfers import read


@dataclass
class Targets:
    """A language model's target tokens, end to end."""

    ids: Tensor
    example_of_target: Tensor
    sequence_of_target: Tensor  # An example is one sequence, unless it was made by `CausalLM.together`.
    examples: int
    sequences: int
    head: Head
    states: Tensor  # What the head makes each target's logits from.


@dataclass(init=False)
class Scores:
    """A batch, reduced. It is ordinary autograd: any function of `loss` and `log_probs` can be trained."""

    loss: Tensor  # Per example, summed over its targets.
    values: dict[str, Any]  # Per example. In training they are logged; in evaluation they become Record.values.
    predictions: list[Any] | Tensor | None  # Per example, for tasks that predict without generating.
    context: Any  # Work that `generate` can reuse, such as an encoder's output.
    log_probs: Any  # For a language model, a tensor with each target token's; else None.
    targets: Targets | None
    _objective: Tensor | None

    def __init__(
        self,
        loss: Tensor,
        objective: Tensor | None = None,
        values: dict[str, Any] | None = None,
        predictions: list[Any] | Tensor | None = None,
        context: Any = None,
        log_probs: Tensor | None = None,
        targets: Targets | None = None,
        _objective: Tensor | None = None,  # Passed by dataclasses.replace, which must not fix the default.
    ) -> None:
        self.loss, self.values, self.predictions, self.context = loss, values or {}, predictions, context
        self.log_probs, self.targets = log_probs, targets
        self._objective = _objective if objective is None else objective

    @property
    def objective(self) -> Tensor:
        """What training minimizes, summed over the batch. Unless it is assigned, that is the loss."""
        return self.loss.sum() if self._objective is None else self._objective

    @objective.setter
    def objective(self, value: Tensor | None) -> None:
        self._objective = value

    def sum_by_example(self, per_token: Tensor) -> Tensor:
        targets = self._tokens()
        return sum_by_example(per_token, targets.example_of_target, targets.examples)

    def sum_by_sequence(self, per_token: Tensor) -> Tensor:
        """The first example's sequences come first, in their order."""
        targets = self._tokens()
        return sum_by_example(per_token, targets.sequence_of_target, targets.sequences)

    def map_logits(self, function: Callable[..., Tensor], *others: "Scores") -> Tensor:
        """A value per target token, with gradients, from whole distributions.

        `function` gets a chunk of logits [tokens, vocabulary] of these scores, and the same chunk of each of `others`.
        """
        sides = [scores._tokens() for scores in (self, *others)]
        return map_logits(function, [side.head for side in sides], [side.states for side in sides])

    def _tokens(self) -> Targets:
        if self.targets is None:
            raise UserError("These scores have no target tokens. Only a language model's own `score` gives them.")
        return self.targets

    def check(self, examples: int, training: bool) -> None:
        """A mean over the batch would make the result depend on how the rows are split, so it is refused."""
        is_total = training and self.loss.ndim == 0 and self._objective is not None
        if self.loss.shape != (examples,) and not is_total:
            raise UserError(
                f"`score` must return one loss for each of the {examples} examples, but gave the shape "
                f"{list(self.loss.shape)}. Sum each example's terms; the loop divides by the whole step's targets."
            )

    def terms(self) -> dict[str, Tensor]:
        """What a training step logs beside the loss, summed over the batch."""
        terms = {} if self._objective is None else {"objective": self._objective}
        for name, value in self.values.items():
            items = value if isinstance(value, list) else [value]
            if torch.is_tensor(value) or all(isinstance(item, Real) for item in items):
                terms[name] = torch.as_tensor(value)
        return {name: to_device(term.detach().float().sum(), self.loss.device) for name, term in terms.items()}

    def by_example(self) -> list[dict[str, Any]]:
        """Plain values for each example: the fields of its Record."""
        read(*filter(torch.is_tensor, [self.loss, self.predictions, *self.values.values()]))  # All in one wait.
        results: list[dict[str, Any]] = [{"loss": loss, "values": {}} for loss in _plain(self.loss)]
        for name, values in self.values.items():
            values = _one_each(values, len(results), f"scores.values['{name}']")
            for result, value in zip(results, values, strict=True):
                if value is not None:
                    result["values"][name] = value
        if self.predictions is not None:
            predictions = _one_each(self.predictions, len(results), "scores.predictions")
            for result, prediction in zip(results, predictions, strict=True):
                result["prediction"] = prediction
        return results


def _plain(values: Any) -> Any:
    return read(values)[0].tolist() if torch.is_tensor(values) else values


def _one_each(values: Any, examples: int, name: str) -> Any:
    values = _plain(values)
    count = len(values) if hasattr(values, "__len__") else None
    if count != examples:
        found = "a single value" if count is None else count
        raise UserError(f"In evaluation, {name} must hold one value for each example. It has {found} for {examples}.")
    return values
