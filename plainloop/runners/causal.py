"""A decoder-only model. Its rows are packed if it allows that; if not they are padded, or run one at a time."""

import inspect
import math
from dataclasses import replace
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch, Example, pad_inputs
from plainloop.console import say
from plainloop.models.hooks import users_hooks
from plainloop.models.lora import has_adapter
from plainloop.runners.attention import can_pack, repeat_keys_if_needed, use_packed_attention
from plainloop.runners.base import RunnerOptions
from plainloop.runners.blocks import Blocks
from plainloop.runners.branches import Branches
from plainloop.runners.causal_probes import Probes
from plainloop.runners.compiler import repays_compiling
from plainloop.runners.decoding import Advance, CastingCache, Decoder, cache_argument
from plainloop.runners.fixed_decoding import fits_a_fixed_cache, generate_fixed
from plainloop.runners.gpu_probes import fixed_decoding_works, varlen_works
from plainloop.runners.language_model import LanguageModelRunner, model_inputs
from plainloop.runners.packing import Continuation, Packed, pack_batch, run_packed, slots_of_prompts
from plainloop.runners.prefix_cache import PrefixCache
from plainloop.runners.probes import has_experts, ignores_padding
from plainloop.runners.router import recording_routers, router_losses, router_weight, wants_router_loss
from plainloop.runners.stops import make_decoder
from plainloop.runners.varlen import Varlen, has_varlen_kernel, suits_varlen
from plainloop.scores import Generated, Scores, sum_by_example
from plainloop.tensors import send, to_device

_FEWEST_SHARED = 64  # A shorter prefix of every prompt is cheaper to copy for each than to attend to apart.
_MOST_SAMPLES = 1024  # Decoded at once. Each has a row of logits.


class CausalRunner(LanguageModelRunner):
    def __init__(
        self, model: PreTrainedModel, options: RunnerOptions, end_of_turn_ids: list[int], may_pack: bool
    ) -> None:
        super().__init__(model, options)
        self.decoder = make_decoder(model, options, end_of_turn_ids)
        self.may_pack = may_pack and not users_hooks(model)
        self.packed = False
        self.uses_varlen = False
        self.may_decode_fixed = False
        self.decodes_padded = False
        self.router_weight: float | None = None

    @property
    def shares_prefixes(self) -> bool:
        return self.packed and self.batches_up_to == math.inf and not users_hooks(self.model)

    def score(self, batch: Batch) -> Scores:
        if self.router_weight and self.model.training:
            return self._score_with_router_loss(batch, self.router_weight)
        packed = pack_batch(batch) if self._packs(batch) else None
        return self._score_packed(packed) if packed else self._score_padded(batch)

    def _packs(self, batch: Batch) -> bool:
        if not self.packed or users_hooks(self.model):  # A hook expects ordinary rows.
            return False
        other_tensors = set(batch.tensors) - {"input_ids", "attention_mask"}
        if other_tensors & set(inspect.signature(self.model.forward).parameters):  # Such as pictures.
            return False
        return max(batch["input_ids"].shape[1], _widest(batch)) <= self.batches_up_to

    def _score_padded(self, batch: Batch) -> Scores:
        states = self.states(model_inputs(batch) | {"use_cache": False})
        return self.reduce(states, batch)

    def _score_packed(self, batch: Batch) -> Scores:
        layout = Packed(batch["slots"], batch["origins"], self._attention_for(batch))
        will_generate = len(batch["starts"]) > 0 and batch.measured is self.model
        if not will_generate:
            with self.compiler.layers(self.model):
                states = run_packed(self.model, batch["input_ids"], layout)
            return self.reduce(states, batch)

        if self._decodes_fixed(batch):
            layout = replace(layout, kept=[])
        else:
            layout = _keeping_prompts(layout, batch)
        if batch.prefixes is None:
            states = run_packed(self.model, batch["input_ids"], layout)
        else:
            states = batch.prefixes.run(self.model, batch, layout)
        scores = self.reduce(states, batch)
        scores.context = states, layout, batch
        return scores

    def _attention_for(self, batch: Batch) -> Varlen | Blocks | None:
        slots, origins, device = batch.on_cpu("slots"), batch.on_cpu("origins"), batch["slots"].device
        is_half = self.uses_varlen and has_varlen_kernel(next(self.model.parameters()))  # Autocast may be off by now.
        if is_half and suits_varlen(slots, origins):
            return Varlen(slots, origins, device)
        if slots.numel() > 1.6 * len(origins):  # As rows, they would repeat much.
            return Blocks(slots, origins, 96 if device.type == "cpu" else 1024, device)
        return None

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
        # An example's router loss counts once for each term of its loss, as the step's sum is divided by their number.
        row_of_target = batch["places"] // mask.shape[1]
        per_target = weight * router_losses(self.model, calls, slots, mask)[row_of_target]
        sums, tokens = (
            sum_by_example(values, batch["owners"], len(batch.examples))
            for values in (per_target, torch.ones_like(per_target))
        )
        terms = send([example.targets for example in batch.examples], sums.device)
        scores.auxiliary["router_loss"] = sums / tokens.clamp(min=1) * terms
        return scores

    def generate(self, batch: Batch, scores: Scores, decoder: Decoder | None = None) -> list[Generated]:
        """`scores` are this batch's. They may hold its prompts' keys."""
        decoder, rows = decoder or self.decoder, list(range(len(batch.examples)))
        if self._goes_on_from_keys(batch, scores, decoder):
            return self._generate_from_keys(batch, scores, batch.examples, decoder)
        if self.decodes_padded and not decoder.runs_alone() and _widest(batch) <= self.batches_up_to:
            return decoder.run(batch.examples, *self.start_padded(self.prompt_inputs(batch, scores, rows)))
        prompts = (self.prompt_inputs(batch, scores, [row]) for row in rows)
        return [decoder.run_alone(self.model, *pair) for pair in zip(batch.examples, prompts, strict=True)]

    def write(self, examples: list[Example], decoder: Decoder, cache: PrefixCache | None = None) -> list[Generated]:
        """Generate from each example's `prompt`, with no scoring before."""
        if not examples:
            return []
        rows = [example.prompt or [] for example in examples]
        examples = [
            replace(e, inputs={"input_ids": e.prompt, "spans": []}, length=len(e.prompt or [])) for e in examples
        ]
        no_targets = dict.fromkeys(["targets", "owners", "places"], torch.zeros(0, dtype=torch.long))
        tensors = pad_inputs(rows, self.options.pad_id) | no_targets
        batch = Batch(examples, tensors, measured=self.model, prefixes=cache).to(self.model.device)
        return self.generate(batch, self.score(batch), decoder)

    def generate_samples(
        self, batch: Batch, scores: Scores, numbers: range, decoder: Decoder | None = None
    ) -> list[list[Generated]]:
        """For each example, its samples of these numbers. Those of a packed model are decoded together."""
        decoder, count = decoder or self.decoder, len(batch.examples)
        together = len(numbers) > 1 and self._goes_on_from_keys(batch, scores, decoder)
        size = max(1, _MOST_SAMPLES // count) if together else 1
        groups: list[list[Generated]] = [[] for _ in range(count)]
        for some in (numbers[start : start + size] for start in range(0, len(numbers), size)):
            examples = [replace(example, sample=number) for example in batch.examples for number in some]
            if together:
                texts = self._generate_from_keys(batch, scores, examples, decoder)
            else:
                texts = self.generate(replace(batch, examples=examples), scores, decoder)
            for row, text in enumerate(texts):
                groups[row // len(some)].append(text)
        return groups

    def _goes_on_from_keys(self, batch: Batch, scores: Scores, decoder: Decoder) -> bool:
        has_keys = self.packed and scores.context is not None
        return not decoder.runs_alone() and has_keys and _widest(batch) <= self.batches_up_to

    def _generate_from_keys(
        self, batch: Batch, scores: Scores, examples: list[Example], decoder: Decoder
    ) -> list[Generated]:
        """Go on from the keys that scoring left. `examples` has each of the batch's, once for each sample."""
        states, layout, packed = scores.context
        samples = len(examples) // len(batch.examples)
        prompts = slots_of_prompts(packed)
        last_states = states[send([slots[-1] for slots in prompts], states.device)]
        logits = self.head.logits(last_states).repeat_interleave(samples, 0)
        if layout.kept is not None:
            prompts = [slots for slots in prompts for _ in range(samples)]
            return generate_fixed(self.model, self.head, decoder, examples, layout.kept, prompts, logits)

        lengths = list(map(len, prompts))
        cache: Branches | Continuation
        if samples > 1:
            cache = Branches(self.model, layout, lengths, samples, max(example.new_tokens for example in examples))
        else:
            cache = Continuation(self.model, layout, lengths, reusable=self.options.generate.samples > 1)
        head = self.head
        return decoder.run(examples, logits, lambda tokens, keep: head.logits(cache.advance(tokens, keep)))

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

    def check(self) -> None:
        super().check()
        if not self.packed and not has_adapter(self.model):
            repeat_keys_if_needed(self.model, self.options.probe)
        if self.packed and has_varlen_kernel(next(self.model.parameters())):
            self.uses_varlen = varlen_works(self.model, self.head, self.options)

    def choose_compiling(self, setting: bool | str, token_passes: int) -> None:
        """With the kernel, a dense model's layer is one graph. `false` also rules out the decoder's CUDA graph."""
        compiles_whole = self.uses_varlen and not has_experts(self.model)
        if setting is True or (setting == "auto" and compiles_whole and repays_compiling(self.model, token_passes)):
            self.compiler.start()
        self.may_decode_fixed = setting is True or (setting == "auto" and self.uses_varlen)

    @cached_property
    def _passes_fixed_check(self) -> bool:
        """At the first generation, so that a run which has none is spared it."""
        return fixed_decoding_works(self.model, self.head, self.options, self.decoder)

    def _decodes_fixed(self, batch: Batch) -> bool:
        is_wanted = self.may_decode_fixed and (self.uses_varlen or self.compiler.is_on)
        return is_wanted and fits_a_fixed_cache(self.model, batch.examples) and self._passes_fixed_check

    def find_fast_paths(self, tolerance: float) -> None:
        super().find_fast_paths(tolerance)
        model, options = self.model, self.options
        probes = Probes(model, self.head, options.tokenizer, options.position_limit, tolerance)
        probes.refuse_unless_causal()
        if options.trains and wants_router_loss(model):
            self._find_router_weight(probes)
        if has_adapter(model):  # It acts through its wrapper.
            return
        longest = min(options.max_length + (options.generate.max_new_tokens or 0), options.position_limit)
        self.batches_up_to = min(probes.steady_length(longest), probes.keys_kept(longest))
        if self.may_pack and self.head.linear is not None and can_pack(model):
            self.packed = probes.packs(partial(use_packed_attention, model))
        if not self.packed:
            if ignores_padding(model, lambda seed: pad_inputs(probes.rows[seed], options.pad_id), tolerance):
                self.decodes_padded = probes.decodes_padded(self.start_padded)
            else:
                self.batches_up_to = 0
        self._note_slower_path()

    def _find_router_weight(self, probes: Probes) -> None:
        ids = torch.tensor(probes.rows[0][:1], device=self.model.device)
        self.router_weight = router_weight(self.model, ids, probes.tolerance)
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


def _keeping_prompts(layout: Packed, batch: Batch) -> Packed:
    """Their keys are kept as rows, with room for their new tokens. What lies past a prompt is overwritten."""
    last_column = batch["slots"].shape[1] - 1
    columns = torch.arange(_widest(batch), device=batch["slots"].device).clamp(max=last_column)
    shared = len(commonprefix([example.prompt or [] for example in batch.examples]))
    if shared < _FEWEST_SHARED or len(batch.examples) == 1:
        shared = 0
    return replace(layout, prompts=batch["slots"][batch["starts"]][:, columns], common=shared)


def _widest(batch: Batch) -> int:
    """The longest that a prompt and its new tokens can get."""
    generating = [example for example in batch.examples if example.new_tokens]
    return max((len(example.prompt or []) + example.new_tokens for example in generating), default=0)
