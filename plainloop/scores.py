"""What `Task.score` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plainloop.errors import UserError
from plainloop.tensors import read, to_device

Result = dict[str, Any]  # One example's plain values: its loss, values, prediction, and so on.


@dataclass
class Targets:
    """A language model's target tokens, end to end."""

    ids: Tensor
    example_of_target: Tensor
    sequence_of_target: Tensor  # An example is one sequence, unless it was made by `CausalLM.together`.
    examples: int
    sequences: int
    states: Tensor  # The hidden state that predicts each target.
    logits: Callable[[Tensor], Tensor]  # The output head, for a few states.
    tokens_computed: int  # By the model's layers. A shared prefix counts once.


def chunk_rows(device: torch.device, training: bool) -> int:
    """How many targets get logits at once. In training each chunk also passes over the head's whole gradient."""
    if device.type != "cpu":
        return 1024
    return 128 if training else 64


def sum_by_example(values: Tensor, example_of_value: Tensor, examples: int) -> Tensor:
    dtype = torch.float32 if values.device.type == "mps" else torch.float64
    return values.new_zeros(examples, dtype=dtype).index_add_(0, example_of_value, values.to(dtype))


@dataclass(init=False)
class Scores:
    """A batch, reduced. It is ordinary autograd: any function of `loss` and `log_probs` can be trained."""

    loss: Tensor  # Per example, summed over its targets.
    values: dict[str, Any]  # Per example. In training they are logged; in evaluation they become Record.values.
    predictions: list[Any] | Tensor | None  # Per example, for tasks that predict without generating.
    context: Any  # Work that `generate` can reuse, such as an encoder's output.
    log_probs: Any  # For a language model, a tensor with each target token's; else None.
    targets: Targets | None
    auxiliary: dict[str, Tensor]  # The model's own terms for each example, which training adds to any loss.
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
        auxiliary: dict[str, Tensor] | None = None,
        _objective: Tensor | None = None,  # Passed by dataclasses.replace, which must not fix the default.
    ) -> None:
        self.loss, self.values, self.predictions, self.context = loss, values or {}, predictions, context
        self.log_probs, self.targets, self.auxiliary = log_probs, targets, auxiliary or {}
        self._objective = _objective if objective is None else objective

    @property
    def objective(self) -> Tensor:
        """What training minimizes, summed over the batch. Unless it is assigned, that is the loss."""
        return self.loss.sum() if self._objective is None else self._objective

    @objective.setter
    def objective(self, value: Tensor | None) -> None:
        self._objective = value

    @property
    def auxiliary_sum(self) -> Tensor | int:
        return sum(term.sum() for term in self.auxiliary.values())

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

        def one_chunk(*states: Tensor) -> Tensor:
            values = function(*(side.logits(part) for side, part in zip(sides, states, strict=True)))
            if values.shape[:1] != states[0].shape[:1]:
                raise ValueError(
                    f"A function of logits must give a value per token, but gave the shape {values.shape}."
                )
            return values

        size = chunk_rows(self.loss.device, torch.is_grad_enabled())
        chunks = zip(*(side.states.split(size) for side in sides), strict=True)
        # The backward pass makes each chunk's logits again.
        return torch.cat([checkpoint(one_chunk, *states, use_reentrant=False) for states in chunks])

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
        for name, value in (self.values | self.auxiliary).items():
            items = value if isinstance(value, list) else [value]
            if torch.is_tensor(value) or all(isinstance(item, Real) for item in items):
                terms[name] = torch.as_tensor(value)
        return {name: to_device(term.detach().float().sum(), self.loss.device) for name, term in terms.items()}

    def by_example(self) -> list[Result]:
        """Plain values for each example. This is where a batch's results leave the device, in one wait."""
        columns: dict[str, Any] = {"loss": self.loss, "predictions": self.predictions}
        columns |= {f"values['{name}']": values for name, values in self.values.items()}
        tensors = {name: column for name, column in columns.items() if torch.is_tensor(column)}
        columns |= {name: tensor.tolist() for name, tensor in zip(tensors, read(*tensors.values()), strict=True)}

        results: list[Result] = [{"loss": loss, "values": {}} for loss in columns["loss"]]
        for name in self.values:
            for result, value in _pair_up(results, columns, f"values['{name}']"):
                if value is not None:
                    result["values"][name] = value
        if self.predictions is not None:
            for result, prediction in _pair_up(results, columns, "predictions"):
                result["prediction"] = prediction
        return results


def _pair_up(results: list[Result], columns: dict[str, Any], name: str) -> Iterator[tuple[Result, Any]]:
    count = len(columns[name]) if hasattr(columns[name], "__len__") else "a single value"
    if count != len(results):
        raise UserError(
            f"In evaluation, scores.{name} must hold one value for each example. It has {count} for {len(results)}."
        )
    return zip(results, columns[name], strict=True)


@dataclass
class Generated:
    text: str
    cut_off: bool
    ids: list[int] = field(default_factory=list)  # Without the stop token.
    thought: str | None = None
    stop: list[int] = field(default_factory=list)  # The stop token, if one ended it.
    messages: list[dict[str, Any]] | None = None  # Of an episode, whose last turn this is.
    episode: dict[str, int] | None = None  # Its turns, calls and failures.
    raw: str | None = None  # The text with its thought and its special tokens.
