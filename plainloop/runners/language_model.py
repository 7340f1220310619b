"""What models with a language-model head share: the chunked head, its check, and scoring with it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch, Reduction, Sample, sequences_of
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.models.hooks import users_hooks_on
from plainloop.models.lora import has_adapter
from plainloop.runners.base import Runner, RunnerOptions
from plainloop.runners.head import Head
from plainloop.runners.probes import own_logits, probing, reproduces, row_by_row
from plainloop.scores import Scores, Targets, sum_by_example

TARGET_TENSORS = ("targets", "owners", "places", "sequence_of_target", "counted")  # No inputs of the model.


def model_inputs(batch: Batch) -> dict[str, Any]:
    return {name: tensor for name, tensor in batch.tensors.items() if name not in TARGET_TENSORS}


def _temperature(batch: Batch) -> float:
    """A sample is scored under the distribution that it was drawn from."""
    first, *others = {example.temperature if isinstance(example, Sample) else 1.0 for example in batch.examples}
    if others:
        raise UserError("A step's examples must all have one temperature. A row's own answer has 1.")
    return first


class LanguageModelRunner(Runner):
    def __init__(self, model: PreTrainedModel, options: RunnerOptions) -> None:
        super().__init__(model)
        self.options = options
        self._head = Head(None)

    @property
    def head(self) -> Head:
        """The chunked head calls neither the model nor its output layer, so it gives way to a user's hook on those."""
        linear = self._head.linear
        if linear is not None and users_hooks_on([self.model, linear]):
            return Head(None)
        return self._head

    def check(self) -> None:
        with probing(self.model, self.options.probe) as tolerance:
            self.find_fast_paths(tolerance)

    def find_fast_paths(self, tolerance: float) -> None:
        """Each is used only if it gives the model's own result on a few tokens."""
        self._head = Head(self.model, self.compiler)
        if self.head is self._head and not self._head_matches(tolerance):
            self._head = Head(None)
            say(
                f"Note: the chunked head does not reproduce the logits of {type(self.model).__name__}. Its own are "
                "used, so memory grows with batch tokens x vocabulary."
            )

    def _head_matches(self, tolerance: float) -> bool:
        acts_through_a_wrapper = has_adapter(self.model)
        if type(self.head.linear) is not torch.nn.Linear or acts_through_a_wrapper:
            return False
        inputs = {name: tensor.to(self.model.device) for name, tensor in self.options.probe.items()}
        own = own_logits(self.model, **inputs)
        return reproduces(lambda: self.head.logits(self.hidden_states(inputs)), own, tolerance)

    def hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        """What the model would hand to its output layer."""
        return self.model.base_model(**inputs).last_hidden_state

    def states(self, inputs: dict[str, Any]) -> Tensor:
        """What `self.head` takes: hidden states, or the model's own logits if the chunked head cannot match them."""
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids", []))
        if len(ids) > 1 and ids.shape[1] > self.batches_up_to:
            return row_by_row(self.states, inputs)
        if self.head.linear is not None:
            return self.hidden_states(inputs)
        return self.model(**inputs).logits[:, -ids.shape[1] :]  # A learnt prompt adds positions in front.

    def reduce(self, states: Tensor, batch: Batch) -> Scores:
        """Score `batch["targets"]`. `places` says where their states are, and `owners` which example each is from."""
        head = self.head.at(_temperature(batch))
        states = states.flatten(0, -2)
        targets = Targets(
            ids=batch["targets"],
            example_of_target=batch["owners"],
            sequence_of_target=batch.tensors.get("sequence_of_target", batch["owners"]),
            examples=len(batch.examples),
            sequences=sum(len(sequences_of(example)) for example in batch.examples),
            states=states.index_select(0, batch["places"]),
            logits=head.logits,
            tokens_computed=len(states),
        )
        counted = batch.tensors.get("counted")  # Of a question's choices, only the right one makes its loss.
        model = self.model
        needs_gradients = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
        if model.training or needs_gradients or targets.states.requires_grad:
            return self._scores_to_train_on(head, targets, counted)
        reductions = batch.reductions if batch.measured is model else {}
        return _scores_to_measure(head, targets, counted, reductions)

    def _scores_to_train_on(self, head: Head, targets: Targets, counted: Tensor | None) -> Scores:
        smoothing = self.options.label_smoothing if self.model.training else 0.0
        example_of_target = targets.example_of_target
        loss, log_probs = head.score(targets.states, targets.ids, example_of_target, targets.examples, smoothing)
        if counted is not None:
            loss = sum_by_example(-log_probs * counted, example_of_target, targets.examples)
        return Scores(loss, log_probs=log_probs, targets=targets)


def _scores_to_measure(
    head: Head, targets: Targets, counted: Tensor | None, reductions: dict[str, Reduction]
) -> Scores:
    per_token = head.evaluate(targets.states, targets.ids, reductions)
    sums = {}
    for name, values in per_token.items():
        if counted is not None:
            values = values * counted
        sums[name] = sum_by_example(values, targets.example_of_target, targets.examples)
    loss = sums.pop("loss")
    return Scores(loss, values=sums, log_probs=-per_token["loss"], targets=targets)
