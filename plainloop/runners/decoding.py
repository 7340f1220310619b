"""Generate for a batch so that each row gets the text it would get alone. Finished rows leave the batch."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from plainloop.batch import Example
from plainloop.config import Generate
from plainloop.console import say
from plainloop.models.load import Tokenizer
from plainloop.models.lora import has_adapter
from plainloop.runners.draws import Draws
from plainloop.runners.logit_rules import LogitRules
from plainloop.scores import Generated
from plainloop.tensors import compute_dtype, send

Advance = Callable[[Tensor, list[int]], Tensor]  # (next token of each kept row, which rows are kept) -> next logits

# Of a generation config: what the batched decoder applies, what eval.generate replaces, and what changes no text.
_KNOWN = re.compile(
    r"repetition_penalty|no_repeat_ngram_size|bad_words_ids|min_length|min_new_tokens|.*suppress_tokens|.*_token_id"
    r"|max_length|max_new_tokens|max_time|do_sample|temperature|top_.|(min|typical)_p|.*_cutoff|num_.*|length_penalty"
    r"|early_stopping|renormalize_logits|output_.*|return_.*|.*(cache|compile|assistant|lookbehind|batching).*"
    r"|prefill_chunk_size|low_memory|transformers_version|_.*"
)
# Ways of decoding that transformers runs only with code from the hub.
_DROPPED = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "num_beam_groups", "diversity_penalty")
_NO_RULE = re.compile(r"(bos|pad|decoder_start)_token_id|.*cache.*|transformers_version|_.*")
_OWN_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "max_time")

_NO_RULES = transformers.GenerationConfig()


def cache_argument(model: PreTrainedModel) -> str:
    """transformers is renaming this argument."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class CastingCache(DynamicCache):
    """Under autocast, rotary keys come out in fp32. Stored so, all of them would be cast again for every new token."""

    def update(self, key_states: Tensor, value_states: Tensor, *arguments: Any, **options: Any) -> Any:
        dtype = compute_dtype(value_states)
        return super().update(key_states.to(dtype), value_states.to(dtype), *arguments, **options)


class Sampler:
    """Chooses the next token of each row of a batch."""

    def __init__(self, rules: LogitRules, draws: Draws | None) -> None:
        self.rules, self.draws = rules, draws

    def choose(self, logits: Tensor) -> Tensor:
        logits = self.rules.apply(logits)
        tokens = self.draws.choose(logits) if self.draws else logits.max(dim=-1).indices
        self.rules.advance(tokens)
        return tokens

    def keep(self, rows: Tensor) -> None:
        self.rules.keep(rows)
        if self.draws:
            self.draws.keep(rows)


class Decoder:
    """Chooses tokens and decides when a row is finished. The task supplies the model's side, as an `Advance`."""

    def __init__(
        self, tokenizer: Tokenizer, model_settings: Any, options: Generate, stop_ids: list[int], seed: int
    ) -> None:
        self.tokenizer, self.settings, self.options = tokenizer, model_settings, options
        self.stop_ids, self.seed = stop_ids, seed
        self.penalty = options.repetition_penalty or model_settings.repetition_penalty or 1.0
        self._other_settings: list[str] | None = None

    def sampler(self, temperature: float) -> "Decoder":
        """It draws from the model's own distribution. No rule of eval.generate or of the generation config applies."""
        return Decoder(self.tokenizer, _NO_RULES, Generate(temperature=temperature), self.stop_ids, self.seed)

    def runs_alone(self) -> bool:
        """Whether rows must go through transformers' own loop. The first call says what else the model asks for."""
        if self._other_settings is None:
            blank = transformers.GenerationConfig()
            usual = blank._get_default_generation_params()
            given = [key for key in vars(blank) if getattr(self.settings, key, None) not in (None, [], usual.get(key))]
            given = [key for key in given if getattr(self.settings, key) is not False]
            self._other_settings = [key for key in given if not _KNOWN.fullmatch(key) and key not in _DROPPED]
            if self._other_settings:
                say(f"Note: for the model's {', '.join(self._other_settings)}, text is generated one row at a time.")
            if dropped := [key for key in given if key in _DROPPED]:
                say(f"Note: the model's generation config has {', '.join(dropped)}, which is not applied.")
            if "num_beams" in given and self.options.num_beams == 1:
                say(f"Note: the model's own {self.settings.num_beams} beams are unused. See eval.generate.num_beams.")
        return self.options.num_beams > 1 or bool(self._other_settings)

    def run(self, examples: list[Example], logits: Tensor, advance: Advance) -> list[Generated]:
        """`logits` are those that follow each prompt."""
        texts: list[list[int]] = [[] for _ in examples]
        sampler = self.start_sampling(examples, logits)
        active = list(range(len(examples)))
        while True:
            tokens = sampler.choose(logits)
            for row, token in zip(active, tokens.tolist(), strict=True):  # The one wait for the device.
                texts[row].append(token)
            going = [not self.is_finished(texts[row], examples[row]) for row in active]
            if not any(going):
                return [self.finish(ids) for ids in texts]
            # Rows from the end fill the gaps, so that most rows stay where they are.
            spare = [index for index in range(sum(going), len(active)) if going[index]]
            keep = [index if going[index] else spare.pop() for index in range(sum(going))]
            active, kept = [active[index] for index in keep], send(keep, tokens.device)
            sampler.keep(kept)
            logits = advance(tokens[kept], keep)

    def start_sampling(self, examples: list[Example], logits: Tensor) -> Sampler:
        rules = LogitRules(self.settings, self.penalty, self.stop_ids, examples, logits)
        return Sampler(rules, self._draws(examples, logits.device))

    def is_finished(self, ids: list[int], example: Example) -> bool:
        return len(ids) >= example.new_tokens or self._stopped(ids)

    def run_alone(self, model: PreTrainedModel, example: Example, inputs: dict[str, Any]) -> Generated:
        """One row through transformers' own loop: for beam search, and for models that cannot decode a batch."""
        options = self.options
        draws = self._draws([example], model.device)
        unused = {key: None for key in _DROPPED + _OWN_SAMPLING if getattr(self.settings, key, None)}
        if self.settings is not model.generation_config:  # None of its rules is wanted.
            unused |= {key: None for key in model.generation_config.to_diff_dict() if not _NO_RULE.fullmatch(key)}
        # Not Whisper's override, which makes a prompt of its own.
        generate: Any = model.generate if has_adapter(model) else partial(transformers.GenerationMixin.generate, model)
        own_stops = self.settings.stop_strings or []
        wanted = {
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "do_sample": False,  # A draw is made by the last processor, so that it is the one that a batch would get.
            "logits_processor": [lambda _, logits: _only(logits, draws.choose(logits))] if draws else [],
            "num_beams": options.num_beams,
            "max_new_tokens": example.new_tokens,
            "repetition_penalty": self.penalty,
            "eos_token_id": self.stop_ids,
            "pad_token_id": self.stop_ids[0],
            "stop_strings": [*options.stop, *([own_stops] if isinstance(own_stops, str) else own_stops)] or None,
            "tokenizer": self.tokenizer,
            "use_cache": True,
        }
        output = generate(**inputs | unused | wanted)
        generated = self.finish(output[0, len(example.prompt or []) :].tolist())
        return replace(generated, cut_off=generated.cut_off and len(generated.ids) >= example.new_tokens)

    def _draws(self, examples: list[Example], device: torch.device) -> Draws | None:
        if not self.options.temperature:
            return None
        seeds = [(*(example.seed or (self.seed, 0, example.index, 0)), example.sample) for example in examples]
        return Draws(seeds, self.options.temperature, self.options.top_p, device)

    def _stopped(self, ids: list[int]) -> bool:
        if ids[-1] in self.stop_ids or not self.options.stop:
            return ids[-1] in self.stop_ids
        # A token is at least one byte, so a stop string that has just appeared lies within these last tokens.
        tail = self._decode(ids[-max(len(stop.encode()) for stop in self.options.stop) - 1 :])
        return any(stop in tail for stop in self.options.stop)

    def finish(self, ids: list[int]) -> Generated:
        kept = next((ids[:position] for position, token in enumerate(ids) if token in self.stop_ids), ids)
        whole, stop = self._decode(kept), ids[len(kept) : len(kept) + 1]
        text, raw = self._before_any_stop(whole), self._before_any_stop(self.tokenizer.decode(kept))
        return Generated(text, cut_off=not stop and text == whole, ids=kept, stop=stop, raw=raw)

    def _before_any_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.options.stop if stop in text), default=None)]

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def _only(logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)
