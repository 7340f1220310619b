"""A masked language model. Its whole head, with any layers before the last, runs on the masked positions alone."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plainloop.batch import Batch, pad_inputs
from plainloop.console import say
from plainloop.runners.head import Head
from plainloop.runners.language_model import LanguageModelRunner, model_inputs
from plainloop.runners.probes import ignores_padding, own_logits, probe_rows, reproduces, row_by_row
from plainloop.runners.unpadded import is_as_checked, row_lengths, try_unpadded, without_padding
from plainloop.scores import Scores


class MaskedRunner(LanguageModelRunner):
    skips_padding = False

    def score(self, batch: Batch) -> Scores:
        inputs, positions = model_inputs(batch), batch["places"]
        if not self.batches_up_to:
            return self.reduce(row_by_row(lambda row: self.model(**row).logits, inputs), batch)
        if self.skips_padding and is_as_checked(self.model, inputs):
            inputs = without_padding(self.model, inputs, row_lengths(inputs["attention_mask"], batch))
        in_order = torch.arange(len(positions), device=positions.device)
        return self.reduce(
            self._states_at(inputs, positions), replace(batch, tensors=batch.tensors | {"places": in_order})
        )

    def _states_at(self, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        """What `self.head` takes, for these positions in the batch's rows end to end."""
        taken = []

        def select(module: nn.Module, arguments: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, positions)[None]

        def take(module: nn.Module, arguments: Any) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]  # So that the model makes no logits.

        with ExitStack() as hooks:
            hooks.enter_context(self.model.base_model.register_forward_hook(select))
            if self.head.linear is not None:
                hooks.enter_context(self.head.linear.register_forward_pre_hook(take))
            logits = self.model(**inputs).logits
        return (taken or [logits])[0][0]

    def find_fast_paths(self, tolerance: float) -> None:
        model, options, name = self.model, self.options, type(self.model).__name__
        inputs = {key: tensor.to(model.device) for key, tensor in options.probe.items()}
        own = own_logits(model, **inputs).flatten(0, 1)
        positions = torch.arange(1, len(own), 2, device=model.device)

        def matches() -> bool:
            return reproduces(lambda: self.head.logits(self._states_at(inputs, positions)), own[positions], tolerance)

        self._head = Head(model)
        if type(self._head.linear) is not torch.nn.Linear or not matches():
            self._head = Head(None)
            say(f"Note: the chunked head does not reproduce the logits of {name}, so its own are used.")

        def batch_of(seed: int) -> dict[str, Tensor]:
            return pad_inputs(probe_rows(options.tokenizer, seed, options.max_length), options.pad_id)

        if not (matches() and ignores_padding(model, batch_of, tolerance)):
            self._head, self.batches_up_to = Head(None), 0
            say(f"Note: in {name}, rows run one at a time, and the head on all their positions.")
        else:
            self.skips_padding = try_unpadded(model, lambda rows: model(**rows).logits, batch_of, tolerance)
