"""A decoder-only model. Its rows are packed if it allows that; if not they are padded, or run one at a time."""

import inspect
import math
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from console import say
from loading.examples import Batch, pad_inputs, to_device
from modeling.generation import Advance, Generated, cache_argument
from modeling.half import CastingCache
from modeling.head import sum_by_example
from modeling.lora import has_adapter
from modeling.packing import Continuation, can_pack, pack_batch, run_packed, use_packed_attention
from modeling.probes import ignores_padding
from modeling.router import recording_routers, router_losses, router_weight, wants_router_loss
from modeling.scores import Scores
from modeling.transfers import send
from runners._causal_probes import Probes
from runners.base import RunnerOptions
from runners.language_model import LanguageModelRunner, model_inputs

_FEWEST_SHARED = 64  # Fewer tokens at the start of every prompt are cheaper to copy for each than to attend to apart.


class CausalRunner(LanguageModelRunner):
    def __init__(self, model: Any, options: RunnerOptions, end_of_turn_ids: list[int], may_pack: bool = True) -> None:
        super().__init__(model, options, end_of_turn_ids)
        self.may_pack = may_pack
        self.packed = False
        self.decodes_padded = False
        self.router_weight: float | None = None

    @property
    def shares_starts(self) -> bool:
        return self.packed and self.batches_up_to == math.inf

    def score(self, batch: Batch) -> Scores:
        if self.router_weight and self.model.training:
            return self._score_with_router_loss(batch, self.router_weight)
        packed = pack_batch(batch) if self._packs(batch) else None
        return self._score_packed(packed) if packed else self._score_padded(batch)

    def _packs(self, batch: Batch) -> bool:
        if not self.packed:
            return False
        if "slots" in batch.tensors:  # `collate` packed it.
            return True
        other_tensors = set(batch.tensors) - {"input_ids", "attention_mask"}
        if other_tensors & set(inspect.signature(self.model.forward).parameters):  # Such as pictures.
            return False
        return max(batch["input_ids"].shape[1], _widest(batch)) <= self.batches_up_to

    def _score_padded(self, batch: Batch) -> Scores:
        states = self.states(model_inputs(batch) | {"use_cache": False})
        return self.reduce(states, batch)

    def _score_packed(self, batch: Batch) -> Scores:
        will_generate = len(batch["starts"]) > 0 and self.is_evaluated
        if not will_generate:
            states, _ = run_packed(self.model, batch)
            return self.reduce(states, batch)

        # The prompts' keys are kept, with room for their new tokens. What lies past a prompt is overwritten.
        last_column = batch["slots"].shape[1] - 1
        columns = torch.arange(_widest(batch), device=self.model.device).clamp(max=last_column)
        prompt_slots = batch["slots"][batch["starts"]][:, columns]
        shared = len(commonprefix([example.prompt or [] for example in batch.examples]))
        if shared < _FEWEST_SHARED or len(batch.examples) == 1:
            shared = 0
        states, layout = run_packed(self.model, batch, prompt_slots, shared)
        scores = self.reduce(states, batch)
        scores.context = states, layout
        return scores

    def _score_with_router_loss(self, batch: Batch, weight: float) -> Scores:
        packed = pack_batch(batch, whole_rows=True) if self._packs(batch) else None
        with recording_routers(self.model) as calls:
            scores = self._score_packed(packed) if packed else self._score_padded(batch)
        mask = batch["attention_mask"]
        if packed:
            slots = packed["slots"]
        else:
            computed = torch.ones_like(mask) if len(calls) == 1 else mask  # A row that runs alone has no padding.
            slots = (computed.flatten().cumsum(0) - 1).view_as(mask)
        # A row's router loss counts once for each of its targets, as the step's sum is divided by their number.
        row_of_target = batch["places"] // mask.shape[1]
        per_target = weight * router_losses(self.model, calls, slots, mask)[row_of_target]
        scores.values["router_loss"] = sum_by_example(per_target, batch["owners"], len(batch.examples))
        scores.loss = scores.loss + scores.values["router_loss"]
        return scores

    def generate(self, batch: Batch, scores: Scores) -> list[Generated]:
        """`scores` are this batch's. They may hold its prompts' keys."""
        rows = list(range(len(batch.examples)))
        has_keys = self.packed and scores.context is not None
        can_batch = (has_keys or self.decodes_padded) and _widest(batch) <= self.batches_up_to
        if self.decoder.runs_alone() or not can_batch:
            return [
                self.decoder.run_alone(self.model, batch.examples[row], self.prompt_inputs(batch, scores, [row]))
                for row in rows
            ]
        if has_keys:
            logits, advance = self._start_packed(batch, scores)
        else:
            logits, advance = self.start_padded(self.prompt_inputs(batch, scores, rows))
        return self.decoder.run(batch.examples, logits, advance)

    def _start_packed(self, batch: Batch, scores: Scores) -> tuple[Tensor, Advance]:
        """Go on from the keys that scoring left."""
        states, layout = scores.context
        lengths = [len(example.prompt or []) for example in batch.examples]
        last_slots = layout.prompts.gather(1, send(lengths, states.device)[:, None] - 1)[:, 0]
        logits = self.head.logits(states[last_slots])
        continuation = Continuation(self.model, layout, lengths, reusable=self.options.generate.samples > 1)
        return logits, lambda tokens, keep: self.head.logits(continuation.advance(tokens, keep))

    def prompt_inputs(self, batch: Batch, scores: Scores, rows: list[int]) -> dict[str, Any]:
        inputs = pad_inputs([batch.examples[row].prompt or [] for row in rows], self.options.pad_id, left=True)
        return {name: to_device(tensor, self.model.device) for name, tensor in inputs.items()}

    def start_padded(self, prompts: dict[str, Any]) -> tuple[Tensor, Advance]:
        """For a model that cannot be packed: prompts padded on the left, and transformers' own cache."""
        model = self.model
        mask = prompts.pop("attention_mask").to(model.device)
        cache: Any = CastingCache(config=model.config)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        positions = prompts.pop("position_ids", (mask.cumsum(1) - 1).clamp(min=0))

        def next_logits(inputs: dict[str, Any]) -> Tensor:
            inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
            inputs |= {"attention_mask": mask, cache_argument(model): cache, "use_cache": True}
            if takes_positions:
                inputs["position_ids"] = positions
            return self.head.logits(self.states(inputs)[:, -1])

        def advance(tokens: Tensor, keep: list[int]) -> Tensor:
            nonlocal mask, positions
            positions = positions[..., -1:] + 1
            if len(keep) < len(mask):
                kept = send(keep, mask.device)
                cache.reorder_cache(kept)
                mask = mask[kept]
                positions = positions.index_select(-2, kept)
            mask = F.pad(mask, (0, 1), value=1)
            return next_logits({"input_ids": tokens[:, None]})

        return next_logits(prompts), advance

    def find_fast_paths(self) -> None:
        super().find_fast_paths()
        model, options = self.model, self.options
        self.packed = self.decodes_padded = False
        probes = Probes(model, self.head, options.tokenizer, options.position_limit)
        probes.refuse_unless_causal()
        if options.trains and wants_router_loss(model):
            self._find_router_weight(probes)
        if has_adapter(model):  # It acts through its wrapper.
            return
        longest = min(options.max_length + options.generate.max_new_tokens, options.position_limit)
        self.batches_up_to = min(probes.steady_length(longest), probes.keys_kept(longest))
        if self.may_pack and self.head.linear is not None and can_pack(model):
            self.packed = probes.packs(partial(use_packed_attention, model))
        if not self.packed:
            if ignores_padding(model, lambda seed: pad_inputs(probes.rows[seed], options.pad_id)):
                self.decodes_padded = probes.decodes_padded(self.start_padded)
            else:
                self.batches_up_to = 0
        self._note_slower_path()

    def _find_router_weight(self, probes: Probes) -> None:
        self.router_weight = router_weight(self.model, torch.tensor(probes.rows[0][:1], device=self.model.device))
        if self.router_weight is None:
            name = type(self.model).__name__
            say(f"Note: the router loss of {name} has a form that we cannot take row by row. It is left out.")

    def _note_slower_path(self) -> None:
        name = type(self.model).__name__
        if self.batches_up_to < math.inf:
            rows = f"rows over {self.batches_up_to} tokens" if self.batches_up_to else "rows"
            say(f"Note: in {name}, {rows} would affect each other in a batch, so they run one at a time.")
        elif self.may_pack and not self.packed:
            attention = self.model.config.get_text_config(decoder=True)._attn_implementation
            cause = "" if attention == "sdpa" else f" with {attention} attention"
            slower = "" if self.decodes_padded else ", and generates one row at a time"
            say(f"Note: {name} cannot be packed{cause}. It runs padded batches{slower}.")


def _widest(batch: Batch) -> int:
    """The longest that a prompt and its new tokens can get."""
    generating = [example for example in batch.examples if example.new_tokens]
    return max((len(example.prompt or []) + example.new_tokens for example in generating), default=0)
