"""What the tasks with a language-model head share: the chunked head and its check, and when to stop generating."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from config import Config
from console import say
from loading.columns import Fields
from loading.examples import Batch
from modeling.generation import Decoder
from modeling.head import Head, sum_by_example
from modeling.lora import has_adapter, without_lora_wrapper
from modeling.probes import own_logits, probing, row_by_row
from modeling.probes import reproduces as reproduces
from modeling.scores import Scores, Targets
from tasks.base import Task

TARGET_TENSORS = ("targets", "owners", "places", "sequence_of_target", "counted")  # No inputs of the model.


class LanguageModelTask(Task):
    produces: tuple[str, ...] = ("tokens", "text")
    usual_metrics: tuple[str, ...] = ("token_accuracy",)
    head: Head
    decoder: Decoder
    batches_up_to: float = math.inf  # In a wider batch, rows would affect each other. They then run one at a time.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._for_others: WeakKeyDictionary[Any, Self] = WeakKeyDictionary()

    @abstractmethod
    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """What the model would hand to its output layer."""

    def states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """What `self.head` takes: hidden states, or the model's own logits if the chunked head cannot match them."""
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids", []))
        if len(ids) > 1 and ids.shape[1] > self.fitted_to(model).batches_up_to:
            return row_by_row(lambda row: self.states(model, row), inputs)
        if self.fitted_to(model).head.linear is not None:
            return self.hidden_states(model, inputs)
        return model(**inputs).logits[:, -ids.shape[1] :]  # A learnt prompt adds positions in front.

    def _note_frozen_end_of_turn(self, model: Any, own_stops: list[int]) -> None:
        """A base model's rows for its template's end of turn are often as they were initialized."""
        head = model.get_output_embeddings()
        if not self.config.data.train or head is None or any(p.requires_grad for p in head.parameters()):
            return
        for token in self.end_of_turn_ids():
            norms = head.weight[[token, *range(100)]].float().norm(dim=1)
            if token not in own_stops or norms[0] < 0.01 * norms.median():
                name = self.tokenizer.convert_ids_to_tokens(token)
                say(f"Note: the model may never learn to stop. It seems not to know {name} as an end, and that "
                    f"token's weights are frozen. To train them, set model.add_tokens: ['{name}'].")  # fmt: skip

    @cached_property
    def _unknown_id(self) -> int | None:
        unknown, tokenizer = self.tokenizer.unk_token_id, self.tokenizer
        return None if unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id) else unknown

    def note_unknown_tokens(self, fields: Fields, targets: Iterable[int]) -> None:
        if self._unknown_id is not None and self._unknown_id in targets:
            fields.note(
                f"the target has characters that the tokenizer turns into {self.tokenizer.unk_token}, so the model "
                "cannot write them. List them in model.add_tokens"
            )

    def end_of_turn_ids(self) -> list[int]:
        return []

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        model = without_lora_wrapper(model)
        with probing(model, self.probe(model)):
            self.find_fast_paths(model)
        # Written into the generation config, so that the saved model stops in plain transformers too.
        settings = model.generation_config
        own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        self._note_frozen_end_of_turn(model, own)
        found = [*own, self.tokenizer.eos_token_id, *self.end_of_turn_ids()]
        stop_ids = list(dict.fromkeys(token for token in found if token is not None))
        settings.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        self.decoder = Decoder(self.tokenizer, settings, self.config.eval.generate, stop_ids, self.config.seed)

    def find_fast_paths(self, model: Any) -> None:
        """Each is used only if it gives the model's own result on a few tokens."""
        self.head, self.batches_up_to = Head(model), math.inf
        if not self._head_matches(model):
            self.head = Head(None)
            say(f"Note: the chunked head does not reproduce the logits of {type(model).__name__}. Its own are used, "
                "so memory grows with batch tokens x vocabulary.")  # fmt: skip

    def fitted_to(self, model: Any) -> Self:
        """This task; or, for a second model, a copy of it that has that model's head and fast paths."""
        if model is without_lora_wrapper(self.prepared_model) or self.prepared_model is None:
            return self
        if model not in self._for_others:
            twin, modes = copy.copy(self), {module: module.training for module in model.modules()}
            twin.prepared_model = None
            with torch.no_grad(), probing(model.eval(), self.probe(model)):
                twin.find_fast_paths(model)
            for module, training in modes.items():
                module.training = training
            self._for_others[model] = twin
        return self._for_others[model]

    def _head_matches(self, model: Any) -> bool:
        if type(self.head.linear) is not torch.nn.Linear or has_adapter(model):  # This one acts through its wrapper.
            return False
        inputs = {name: tensor.to(model.device) for name, tensor in self.probe(model).items()}
        own = own_logits(model, **inputs)
        return reproduces(lambda: self.head.logits(self.hidden_states(model, inputs)), own)

    def reduce(self, model: Any, states: Tensor, batch: Batch) -> Scores:
        """Score `batch["targets"]`. `places` says where their states are, and `owners` which example each is from."""
        head, ids, owners = self.fitted_to(model).head, batch["targets"], batch["owners"]
        count, sequences = len(batch.examples), sum(1 + len(e.inputs.get("others", ())) for e in batch.examples)
        states = states.flatten(0, -2).index_select(0, batch["places"])
        targets = Targets(ids, owners, batch.tensors.get("sequence_of_target", owners), count, sequences, head, states)
        counted = batch.tensors.get("counted")  # Of a question's choices, only the right one makes its loss.
        if model.training or (torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())):
            smoothing = self.config.train.label_smoothing * model.training
            loss, log_probs = head.score(states, ids, owners, count, smoothing)
            loss = loss if counted is None else sum_by_example(-log_probs * counted, owners, count)
            return Scores(loss, log_probs=log_probs, targets=targets)
        is_measured = self.fitted_to(model) is self and not torch.is_grad_enabled()
        per_token = head.evaluate(states, ids, self.reductions if is_measured else {})
        sums = {
            name: sum_by_example(v if counted is None else v * counted, owners, count) for name, v in per_token.items()
        }
        return Scores(sums.pop("loss"), values=sums, log_probs=-per_token["loss"], targets=targets)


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
