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
            numbers = value if isinstance(value, list) else [value]
            if torch.is_tensor(value) or all(isinstance(number, Real) for number in numbers):
                terms[name] = torch.as_tensor(value)
        sums = {name: value.detach().float().sum() for name, value in terms.items()}
        return {name: to_device(value, self.loss.device) for name, value in sums.items()}

    def by_example(self) -> list[dict[str, Any]]:
        """Plain values for each example: the fields of its Record."""
        tensors = {name: value for name, value in self.values.items() if torch.is_tensor(value)}
        predictions: Any = [] if self.predictions is None else self.predictions
        copies = read(self.loss, *tensors.values(), *filter(torch.is_tensor, [predictions]))
        losses, *lists = (copy.tolist() for copy in copies)
        predictions = lists.pop() if torch.is_tensor(predictions) else predictions
        values = self.values | dict(zip(tensors, lists, strict=True))
        for name, value in values.items():
            if not hasattr(value, "__len__") or len(value) != len(losses):
                raise UserError(f"In evaluation, scores.values['{name}'] must hold one value for each example.")
        results: list[dict[str, Any]] = [
            {"loss": loss, "values": {name: value[row] for name, value in values.items() if value[row] is not None}}
            for row, loss in enumerate(losses)
        ]
        for result, prediction in zip(results, predictions, strict=False):
            result["prediction"] = prediction
        return results
