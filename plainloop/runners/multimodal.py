"""A chat model with towers for pictures or audio. In evaluation they run once, for both the loss and the text."""

from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch, pad_inputs, sequences_of
from plainloop.models.media_chat import MediaChat
from plainloop.models.towers import remembering_towers
from plainloop.runners.base import RunnerOptions
from plainloop.runners.causal import CausalRunner
from plainloop.runners.decoding import Advance, Decoder
from plainloop.runners.language_model import model_inputs
from plainloop.scores import Generated, Scores


class MultimodalRunner(CausalRunner):
    def __init__(self, model: PreTrainedModel, options: RunnerOptions, chat: MediaChat, may_pack: bool) -> None:
        super().__init__(model, options, chat.stop_ids(), may_pack)
        self.media_inputs, self.token_types = chat.media_inputs, chat.token_types

    def score(self, batch: Batch) -> Scores:
        if not any(example.new_tokens for example in batch.examples):
            return super().score(batch)
        tower_outputs: dict[str, Any] = {}
        with remembering_towers(self.model, tower_outputs):
            scores = super().score(batch)
        scores.context = tower_outputs
        return scores

    def _score_padded(self, batch: Batch) -> Scores:
        rows, width = batch["input_ids"].shape
        if rows == 1 or width <= self.batches_up_to:
            return super()._score_padded(batch)
        states = []  # A row's pictures cannot be sliced out of a batch's, so each row is collated again.
        for sequence in chain.from_iterable(map(sequences_of, batch.examples)):
            ids = [sequence["input_ids"]]
            inputs = pad_inputs(ids, self.options.pad_id)
            inputs |= self.token_types([sequence], ids) | self.media_inputs([sequence])
            own = self.states(self._on_device(inputs) | {"use_cache": False})
            states.append(F.pad(own, (0, 0, 0, width - own.shape[1])))
        return self.reduce(torch.cat(states), batch)

    def generate(self, batch: Batch, scores: Scores, decoder: Decoder | None = None) -> list[Generated]:
        with remembering_towers(self.model, scores.context or {}):
            return super().generate(batch, scores, decoder)

    def prompt_inputs(self, batch: Batch, scores: Scores, rows: list[int]) -> dict[str, Any]:
        sequences = [batch.examples[row].inputs for row in rows]
        types = self.token_types(sequences, [batch.examples[row].prompt or [] for row in rows], left=True)
        is_whole_batch = len(rows) == len(batch["input_ids"])
        media = model_inputs(batch) if is_whole_batch else self.media_inputs(sequences)
        return self._on_device(media | types) | super().prompt_inputs(batch, scores, rows)

    def start_padded(self, prompts: dict[str, Any]) -> tuple[Tensor, Advance]:
        prompts = self._on_device(prompts)
        # Qwen's positions have three axes.
        positions = self.model._prepare_position_ids_for_generation(prompts["input_ids"], prompts)
        return super().start_padded(prompts | {"position_ids": positions})

    def _on_device(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return Batch([], tensors).to(self.model.device).tensors
