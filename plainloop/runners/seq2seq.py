"""An encoder-decoder model. In evaluation its encoder runs once, for both the loss and the text."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from plainloop.batch import Batch, pad, pad_inputs
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.models.lora import has_adapter
from plainloop.runners.base import RunnerOptions
from plainloop.runners.decoding import Advance, CastingCache, cache_argument
from plainloop.runners.language_model import LanguageModelRunner, model_inputs
from plainloop.runners.probes import ignores_padding, own_logits, passes, probe_rows, reproduces, single_rows
from plainloop.runners.router import wants_router_loss
from plainloop.runners.stops import make_decoder
from plainloop.scores import Generated, Scores
from plainloop.tensors import send


class Seq2SeqRunner(LanguageModelRunner):
    def __init__(self, model: PreTrainedModel, options: RunnerOptions, start: list[int], language: int | None) -> None:
        """`start` is the decoder's prompt, and `language` the token of the language that it is to write."""
        if has_adapter(model):
            raise UserError("An adapter that learns a prompt is supported for task: causal_lm only.")
        super().__init__(model, options)
        self.decoder = make_decoder(model, options, end_of_turn_ids=[])
        self.start = start
        self.decodes_padded = True
        if language is not None:  # Saved with the model, so that plain transformers writes that language too.
            model.generation_config.decoder_start_token_id = start[0]
            model.generation_config.forced_bos_token_id = None if start[0] == language else language

    def score(self, batch: Batch) -> Scores:
        inputs = model_inputs(batch)
        if not self.batches_up_to:
            lengths = [max(len(example.inputs["decoder_ids"]) - 1, 1) for example in batch.examples]
            inputs["decoder_attention_mask"] = pad([[1] * length for length in lengths], 0).to(self.model.device)
        elif not self.model.training and self.decodes_padded:
            inputs["encoder_outputs"] = self.encode_batch(inputs)
        scores = self.reduce(self.states(inputs | {"use_cache": False}), batch)
        scores.context = inputs.get("encoder_outputs")
        return scores

    def encode_batch(self, inputs: dict[str, Any]) -> Any:
        encoder = self.model.get_encoder()
        return encoder(inputs[self.model.main_input_name], attention_mask=inputs.get("attention_mask"))

    def hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        if self.model.base_model is not self.model:
            return super().hidden_states(inputs)
        encoded = inputs.get("encoder_outputs") or self.encode_batch(inputs)  # T5 has no backbone module.
        return self.model.get_decoder()(
            input_ids=inputs["decoder_input_ids"],
            encoder_hidden_states=encoded.last_hidden_state,
            encoder_attention_mask=inputs.get("attention_mask"),
            use_cache=False,
        ).last_hidden_state

    def generate(self, batch: Batch, scores: Scores) -> list[Generated]:
        starts = [example.prompt or self.start for example in batch.examples]  # Each may have its own language.
        if self.decodes_padded and not self.decoder.runs_alone():
            logits, advance = self._start_decoding(scores.context, batch.tensors.get("attention_mask"), starts)
            return self.decoder.run(batch.examples, logits, advance)
        inputs = model_inputs(batch)
        inputs["decoder_input_ids"] = torch.tensor(starts, device=self.model.device)
        rows = zip(batch.examples, single_rows(inputs), strict=True)
        return [self.decoder.run_alone(self.model, example, row) for example, row in rows]

    def _start_decoding(self, encoded: Any, mask: Tensor | None, starts: list[list[int]]) -> tuple[Tensor, Advance]:
        model, states = self.model, encoded.last_hidden_state
        cache: Any = EncoderDecoderCache(CastingCache(), DynamicCache())

        def next_logits(ids: Tensor) -> Tensor:
            inputs = {"encoder_outputs": type(encoded)(states), "decoder_input_ids": ids, cache_argument(model): cache}
            return model(**inputs, attention_mask=mask, use_cache=True).logits[:, -1].float()

        def advance(tokens: Tensor, keep: list[int]) -> Tensor:
            nonlocal states, mask
            if len(keep) < len(states):
                kept = send(keep, states.device)
                cache.reorder_cache(kept)
                states = states[kept]
                mask = None if mask is None else mask[kept]
            return next_logits(tokens[:, None])

        return next_logits(send(starts, states.device)), advance

    def find_fast_paths(self, tolerance: float) -> None:
        super().find_fast_paths(tolerance)
        model, name = self.model, type(self.model).__name__
        if self.options.trains and wants_router_loss(model):
            say(f"Note: the router loss of {name} has a form that we cannot take row by row. It is left out.")
        if "input_ids" not in self.options.probe:  # Clips all have one length.
            return
        # Experts that take only so many tokens of a batch do that in training alone, where no probe looks.
        is_rationed = self.options.trains and hasattr(model.config, "expert_capacity")
        if is_rationed or not ignores_padding(model, self._probe_batch, tolerance):
            self.batches_up_to = 0
            self.decodes_padded = False
            say(f"Note: in {name}, rows would affect each other in a batch, so they run one at a time.")
            return
        self.decodes_padded = passes(lambda seed: self._decodes(self._probe_batch(seed), tolerance))
        if not self.decodes_padded:
            say(f"Note: {name} generates one row at a time.")

    def _probe_batch(self, seed: int) -> dict[str, Tensor]:
        options = self.options
        rows = probe_rows(options.tokenizer, seed, options.position_limit - 1)
        decoder = pad_inputs([self.start + row for row in reversed(rows)], options.pad_id)
        return pad_inputs(rows, options.pad_id) | {f"decoder_{name}": tensor for name, tensor in decoder.items()}

    def _decodes(self, batch: dict[str, Tensor], tolerance: float) -> bool:
        inputs = {name: tensor.to(self.model.device) for name, tensor in batch.items()}
        del inputs["decoder_attention_mask"]
        own, ids = own_logits(self.model, **inputs), inputs["decoder_input_ids"]

        def in_steps() -> Tensor:
            encoded = self.encode_batch(inputs)
            whole = self.states(inputs | {"encoder_outputs": encoded, "use_cache": False})
            first, advance = self._start_decoding(encoded, inputs["attention_mask"], [self.start] * len(ids))
            steps = [first, advance(ids[1:, 1], [1, 2]), advance(ids[1:, 2], [0, 1])]
            return torch.cat([self.head.logits(whole[0]), *steps])

        return reproduces(in_steps, torch.cat([own[0], own[:, 0], own[1:, 1], own[1:, 2]]), tolerance)
