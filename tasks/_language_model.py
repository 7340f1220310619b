"""What the tasks with a language-model head share: the chunked head and its check, and when to stop generating."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from console import say
from loading.examples import Batch
from modeling.generation import Decoder
from modeling.head import Head, compute_dtype
from modeling.pretrained import without_lora_wrapper
from tasks.base import Scores, Task, sum_by_example


def reproduces(shortcut: Callable[[], Tensor], own: Tensor, dtype: torch.dtype) -> bool:
    """Whether a faster way to compute logits works for this model, and gives the model's own."""
    try:
        ours = shortcut()
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):  # The model is built in another way.
        return False
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    return ours.shape == own.shape and bool((ours - own).norm() <= tolerance * own.float().norm())


class LanguageModelTask(Task):
    produces = ("tokens", "text")
    usual_metrics = ("token_accuracy",)
    head: Head
    decoder: Decoder

    @abstractmethod
    def probe(self, model: Any) -> dict[str, Tensor]:
        """Model inputs of a few tokens."""

    @abstractmethod
    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """What the model would hand to its output layer."""

    def states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """What `self.head` takes: hidden states, or the model's own logits if the chunked head cannot match them."""
        return model(**inputs).logits if self.head.linear is None else self.hidden_states(model, inputs)

    def end_of_turn_ids(self) -> list[int]:
        return []

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        model = without_lora_wrapper(model)
        self.head = Head(model)
        if not self._head_matches(model):
            self.head = Head(None)
            say(f"Note: the chunked head does not reproduce the logits of {type(model).__name__}. Its own are used, "
                "so memory grows with batch tokens x vocabulary.")  # fmt: skip
        if self.config.data.train and any("router_aux_loss" in key for key in vars(model.config.get_text_config())):
            say("Note: the mixture-of-experts router loss is left out of training: it depends on the batch split.")
        # Written into the generation config, so that the saved model stops in plain transformers too.
        settings = model.generation_config
        own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        found = [*own, self.tokenizer.eos_token_id, *self.end_of_turn_ids()]
        stop_ids = list(dict.fromkeys(token for token in found if token is not None))
        settings.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        self.decoder = Decoder(self.tokenizer, settings, self.config.eval.generate, stop_ids, self.config.seed)

    def _head_matches(self, model: Any) -> bool:
        if type(self.head.linear) is not torch.nn.Linear:
            return False
        inputs = {name: tensor.to(model.device) for name, tensor in self.probe(model).items()}
        own, dtype = model(**inputs).logits, compute_dtype(self.head.linear.weight)
        return reproduces(lambda: self.head.logits(self.hidden_states(model, inputs)), own, dtype)

    def reduce(self, model: Any, states: Tensor, batch: Batch) -> Scores:
        """Score `batch["targets"]`. `places` says where their states are, and `owners` which example each is from."""
        states, count = states.flatten(0, -2).index_select(0, batch["places"]), len(batch.examples)
        if model.training:
            objective, losses = self.head.train(states, batch["targets"], self.config.train.label_smoothing)
            return Scores(sum_by_example(losses, batch["owners"], count), objective)
        per_token = self.head.evaluate(states, batch["targets"], self.reductions)
        sums = {name: sum_by_example(values, batch["owners"], count) for name, values in per_token.items()}
        return Scores(sums.pop("loss"), values=sums)


def target_tensors(rows: list[list[int]], spans: list[Any], slots: Tensor | int) -> dict[str, Tensor]:
    """Each target, its example, and the place of the state that predicts it: the one before it.

    `slots` is a packed layout, or the width of padded rows.
    """
    pairs = [
        (row, position) for row, marked in enumerate(spans) for start, end in marked for position in range(start, end)
    ]
    owners, positions = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T.contiguous()
    places = owners * slots + positions - 1 if isinstance(slots, int) else slots[owners, positions - 1]
    targets = torch.tensor([rows[row][position] for row, position in pairs], dtype=torch.long)
    return {"targets": targets, "owners": owners, "places": places}


def mark_targets(tokenizer: Any, ids: list[int], spans: list[Any]) -> str:
    text, done = "", 0
    for start, end in spans:
        text += f"{tokenizer.decode(ids[done:start])}[[{tokenizer.decode(ids[start:end])}]]"
        done = end
    return text + tokenizer.decode(ids[done:])
