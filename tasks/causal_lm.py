"""Chat and plain text with a decoder-only model."""

import inspect
import math
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from config import Config, Model
from console import say
from errors import UserError
from loading.choices import read_choices
from loading.columns import EMPTY_PROMPT, Fields, find_value
from loading.conversations import Message, read_conversation, read_tools, split_thought
from loading.examples import Batch, Example, pad_inputs, to_device
from metrics.text import CALL_MARK
from modeling.chat import Chat, Tokens
from modeling.generation import Advance, Generated, cache_argument
from modeling.half import CastingCache
from modeling.head import sum_by_example
from modeling.lora import has_adapter, without_lora_wrapper
from modeling.packing import Continuation, can_pack, pack, pack_batch, run_packed, use_packed_attention
from modeling.pretrained import listed_stops
from modeling.probes import ignores_padding
from modeling.probes import reproduces as reproduces
from modeling.replies import Replies
from modeling.router import recording_routers, router_losses, router_weight, wants_router_loss
from modeling.towers import copy_processor, needs_multimodal_class
from modeling.transfers import send
from tasks._causal_probes import Probes
from tasks._choices import chat_choices, choose, plain_choices
from tasks._language_model import TARGET_TENSORS, LanguageModelTask, mark_targets, target_tensors
from tasks.base import Scores


class CausalLM(LanguageModelTask):
    auto_class: Any = AutoModelForCausalLM
    roles: tuple[str, ...] = (
        *("messages", "prompt", "completion", "text", "system", "tools", "choices", "label", "references"),
        *("conversations", "instruction", "input", "output", "history", "functions"),  # ShareGPT and Alpaca
    )
    lora_task: str | None = "CAUSAL_LM"
    produces: tuple[str, ...] = ("tokens", "text", "choices")
    answer_role: str | None = "completion"
    may_pack = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.chat = Chat(
            self.tokenizer, config.model.chat_template_kwargs, None, listed_stops(config.model, self.model_config)
        )
        self.packed = self.decodes_padded = False  # See `find_fast_paths`.
        self.router_weight: float | None = None
        if self.model_config.is_encoder_decoder and self.model_class(config.model) is AutoModelForMultimodalLM:
            raise UserError(f"'{config.model.name}' is an encoder-decoder model. Try task: seq2seq.")

    def model_class(self, options: Model) -> Any:
        is_usual = self.auto_class is AutoModelForCausalLM
        whole = is_usual and needs_multimodal_class(options, self.with_towers)
        return AutoModelForMultimodalLM if whole else self.auto_class

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> Any:
        if self.model_class(self.config.model) is not self.auto_class:
            self.lora_task = None  # peft then notes the model's class, and loads that one again.
        return super().load_model(frozen_dtype)

    def save_parts(self, model: Any, folder: Path) -> None:
        super().save_parts(model, folder)
        if model.config.sub_configs:
            copy_processor(self.config.model, folder)

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.chat)

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), sorted(map(str, self.chat.template.known_stops))]

    def encode(self, fields: Fields) -> list[Example]:
        has_choices = fields.has("choices") and find_value(fields.row.data, fields.column("choices") or "")
        messages = read_conversation(fields, needs_answer=not has_choices)
        if has_choices and messages and messages[-1]["role"] != "assistant":
            return self.encode_question(messages, fields)
        if has_choices and messages and not fields.training:
            fields.note(
                "the row has an answer of its own, so its choices are not scored. A `map` can remove the answer"
            )
            fields.read.add(fields.column("choices") or "")
        if messages is not None:
            if not any(message["content"].strip() for message in messages if message["role"] != "assistant"):
                fields.note(EMPTY_PROMPT)
            return self.encode_chat(messages, fields)
        # Long text is split. Pieces overlap by one token, so that every token is a target exactly once.
        ids = self.chat.plain_text(fields.text("text")).ids
        self.note_unknown_tokens(fields, ids)
        pieces = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, max(self.max_length - 1, 1))]
        return [self.example(Tokens(piece, [(1, len(piece))])) for piece in pieces]

    def encode_chat(self, messages: list[Message], fields: Fields) -> list[Example]:
        tools = read_tools(fields)
        sequences = self.tokenize(messages, tools)
        fields.note(*(note for tokens in sequences for note in tokens.notes))
        self.note_unknown_tokens(fields, (n for t in sequences for start, end in t.spans for n in t.ids[start:end]))
        examples = [self.example(tokens) for tokens in sequences]
        if fields.training:
            return examples
        answers = [n for n, m in enumerate(messages) if n and m["role"] == "assistant" and m.get("weight", 1)]
        prompt = self.tokenize_prompt(messages[: max(answers, default=None)], tools)
        prompt, too_long = prompt[-min(self.max_length, self.position_limit - 1) :], self.excess(len(prompt))
        if not answers and messages[-1]["role"] != "assistant" and prompt:
            examples = [Example({"input_ids": prompt, "spans": []}, len(prompt), 0, None, prompt, False, too_long)]
            examples[0].may_call = bool(tools)
            return examples
        if examples and prompt:
            last, answer = examples[-1], messages[answers[-1]]
            last.prompt, last.reference = prompt, split_thought(answer)[1]
            last.may_call = bool(tools or answer.get("tool_calls"))
            if last.may_call:  # Its calls are read from what the template writes, as a prediction's are.
                asked, written = self.chat.answer(messages[: answers[-1] + 1], tools, [])
                reply = self.replies.read(asked, self.replies.without_stop(written), may_call=True)
                if answer.get("tool_calls") or (reply and CALL_MARK in reply[1]):
                    last.reference = reply[1] if reply else self.tokenizer.decode(self.tokenizer.encode(written), True)
        return examples

    def encode_question(self, messages: list[Message], fields: Fields) -> list[Example]:
        """In training, the right choice is the answer."""
        choices, right = read_choices(fields)
        if isinstance(fields.get("prompt"), str) and len(messages) == 1:
            sequences = plain_choices(self.tokenizer, messages[0]["content"], choices)
        else:
            sequences = chat_choices(self.chat, messages, read_tools(fields), choices)
        fields.note(*sequences[0].notes)
        each = [self.example(tokens) for tokens in sequences]
        if fields.training:
            return [] if right is None else [each[right]]
        question = self.together(each)
        question.inputs["question"] = {"choices": choices, "right": right}
        question.labelled, question.reference = right is not None, None if right is None else choices[right]
        question.targets = 0 if right is None else each[right].targets
        would_be_cut = question.too_long and self.config.data.too_long == "truncate"  # Half a choice is none.
        return [] if would_be_cut else [question]

    def tokenize(self, messages: list[Message], tools: Any) -> list[Tokens]:
        return self.chat.encode(messages, tools)

    def tokenize_prompt(self, messages: list[Message], tools: Any) -> list[int]:
        return self.chat.prompt(messages, tools)

    def example(self, tokens: Tokens) -> Example:
        ids = tokens.ids[: self.max_length]
        spans = [(start, min(end, len(ids))) for start, end in tokens.spans if start < min(end, len(ids))]
        targets = sum(end - start for start, end in spans)
        return Example({"input_ids": ids, "spans": spans}, len(ids), targets, too_long=self.excess(len(tokens.ids)))

    def together(self, examples: list[Example]) -> Example:
        """Several sequences as one example, such as two answers to a prompt. What they start with is computed once."""
        first, *others = examples
        length = pack([example.inputs["input_ids"] for example in examples])["input_ids"].numel()
        targets = sum(example.targets for example in examples)
        too_long = next((example.too_long for example in examples if example.too_long), None)
        inputs = first.inputs | {"others": [example.inputs for example in others]}
        return replace(first, inputs=inputs, length=length, targets=targets, too_long=too_long)

    def show(self, example: Example) -> str:
        return "\n\n".join(mark_targets(self.tokenizer, s["input_ids"], s["spans"]) for s in sequences_of(example))

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Ordinary rows, padded on the right, which any model can take. `score` packs them where it can."""
        sequences = [
            (number, sequence) for number, example in enumerate(examples) for sequence in sequences_of(example)
        ]
        rows, spans = ([sequence[name] for _, sequence in sequences] for name in ("input_ids", "spans"))
        tensors = pad_inputs(rows, self.pad_id) | target_tensors(rows, spans, max(map(len, rows)))
        if len(sequences) > len(examples):
            tensors["sequence_of_target"] = tensors["owners"]
            tensors["owners"] = torch.tensor([number for number, _ in sequences])[tensors["owners"]]
        if any("question" in example.inputs for example in examples):
            rights = [(example.inputs.get("question"), len(sequences_of(example))) for example in examples]
            counted = [not asked or n == asked["right"] for asked, count in rights for n in range(count)]
            tensors["counted"] = torch.tensor(counted)[tensors["sequence_of_target"]]
        return tensors

    def score(self, model: Any, batch: Batch) -> Scores:
        model = without_lora_wrapper(model)
        routed = self.fitted_to(model).router_weight if model.training else None
        packed = pack_batch(batch, whole_rows=bool(routed)) if self._packs(model, batch) else None
        if not routed:
            scores = self._score(model, batch, packed)
            if "counted" in batch.tensors:
                choose(scores, batch)
            return scores
        with recording_routers(model) as routers:
            scores = self._score(model, batch, packed)
        # A row's router loss counts once for each of its targets, as the step's sum is divided by their number.
        mask = batch["attention_mask"]
        places = torch.ones_like(mask) if len(routers) == 1 else mask
        slots = packed["slots"] if packed else (places.flatten().cumsum(0) - 1).view_as(mask)
        losses = routed * router_losses(model, routers, slots, mask)[batch["places"] // mask.shape[1]]
        scores.values["router_loss"] = sum_by_example(losses, batch["owners"], len(batch.examples))
        scores.loss = scores.loss + scores.values["router_loss"]
        return scores

    def _packs(self, model: Any, batch: Batch) -> bool:
        fitted, more = self.fitted_to(model), set(batch.tensors) - {"input_ids", "attention_mask"}
        if not fitted.packed or "slots" in more:
            return fitted.packed
        takes_more = more & set(inspect.signature(model.forward).parameters)  # Such as pictures.
        return not takes_more and max(batch["input_ids"].shape[1], _widest(batch)) <= fitted.batches_up_to

    def _score(self, model: Any, batch: Batch, packed: Batch | None) -> Scores:
        if not packed:
            inputs = {name: value for name, value in batch.tensors.items() if name not in TARGET_TENSORS}
            return self.reduce(model, self.states(model, inputs | {"use_cache": False}), batch)
        batch = packed
        prompt_slots, common = None, 0
        if len(batch["starts"]) and self.fitted_to(model) is self:
            # Room for each prompt and its new tokens. What lies past a prompt is overwritten.
            columns = torch.arange(_widest(batch), device=model.device).clamp(max=batch["slots"].shape[1] - 1)
            prompt_slots = batch["slots"][batch["starts"]][:, columns]
            common = len(commonprefix([example.prompt or [] for example in batch.examples]))
        # Fewer shared tokens are cheaper to copy for each row than to attend to apart.
        states, layout = run_packed(
            model, batch, prompt_slots, common if common >= 64 and len(batch.examples) > 1 else 0
        )
        scores = self.reduce(model, states, batch)
        scores.context = (states, layout) if prompt_slots is not None else None
        return scores

    def generate(self, model: Any, batch: Batch, scores: Scores) -> list[Generated]:
        return [self._read(*pair) for pair in zip(batch.examples, self._write(model, batch, scores), strict=True)]

    def _read(self, example: Example, generated: Generated) -> Generated:
        """Set the thought apart from the answer, and bring tool calls to one form."""
        prompt, text = map(self.tokenizer.decode, ((example.prompt or [])[-32:], generated.ids))
        for stop in self.config.eval.generate.stop:
            text = text.partition(stop)[0]
        reply = self.replies.read(prompt, text, example.may_call)
        return replace(generated, thought=reply[0], text=reply[1]) if reply else generated

    def _write(self, model: Any, batch: Batch, scores: Scores) -> list[Generated]:
        model, rows = without_lora_wrapper(model), list(range(len(batch.examples)))
        packed = self.packed and scores.context is not None
        if self.decoder.runs_alone() or not (packed or self.decodes_padded) or _widest(batch) > self.batches_up_to:
            alone = (self.prompt_inputs(model, batch, scores, [row]) for row in rows)
            return [self.decoder.run_alone(model, *pair) for pair in zip(batch.examples, alone, strict=True)]
        if not packed:
            prompts = self.prompt_inputs(model, batch, scores, rows)
            return self.decoder.run(batch.examples, *self.start_padded(model, prompts))
        states, layout = scores.context
        lengths = [len(example.prompt or []) for example in batch.examples]
        last_slots = layout.prompts.gather(1, send(lengths, states.device)[:, None] - 1)[:, 0]
        logits = self.head.logits(states[last_slots])
        advance = Continuation(model, layout, lengths, reusable=self.config.eval.generate.samples > 1).advance
        return self.decoder.run(batch.examples, logits, lambda tokens, keep: self.head.logits(advance(tokens, keep)))

    def prompt_inputs(self, model: Any, batch: Batch, scores: Scores, rows: list[int]) -> dict[str, Any]:
        inputs = pad_inputs([batch.examples[row].prompt or [] for row in rows], self.pad_id, left=True)
        return {name: to_device(tensor, model.device) for name, tensor in inputs.items()}

    def start_padded(self, model: Any, prompts: dict[str, Any]) -> tuple[Tensor, Advance]:
        """For a model that cannot be packed: prompts padded on the left, and transformers' own cache."""
        mask = prompts.pop("attention_mask").to(model.device)
        cache: Any = CastingCache(config=model.config)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        positions = prompts.pop("position_ids", (mask.cumsum(1) - 1).clamp(min=0))

        def next_logits(inputs: dict[str, Any]) -> Tensor:
            inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
            inputs |= {"attention_mask": mask, cache_argument(model): cache, "use_cache": True}
            if takes_positions:
                inputs["position_ids"] = positions
            return self.head.logits(self.states(model, inputs)[:, -1])

        def advance(tokens: Tensor, keep: list[int]) -> Tensor:
            nonlocal mask, positions
            positions = positions[..., -1:] + 1
            if len(keep) < len(mask):
                cache.reorder_cache(kept := send(keep, mask.device))
                mask, positions = mask[kept], positions.index_select(-2, kept)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            return next_logits({"input_ids": tokens[:, None]})

        return next_logits(prompts), advance

    def end_of_turn_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self.chat.stop_tokens())

    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return model.base_model(**inputs).last_hidden_state

    def find_fast_paths(self, model: Any) -> None:
        super().find_fast_paths(model)
        self.packed = self.decodes_padded = False
        probes, name = Probes(model, self.head, self.tokenizer, self.position_limit), type(model).__name__
        probes.refuse_unless_causal()
        if self.config.data.train and wants_router_loss(model):
            self.router_weight = router_weight(model, torch.tensor(probes.rows[0][:1], device=model.device))
            if self.router_weight is None:
                say(f"Note: the router loss of {name} has a form that we cannot take row by row. It is left out.")
        if has_adapter(model):
            return
        longest = min(self.max_length + self.config.eval.generate.max_new_tokens, self.position_limit)
        self.batches_up_to = min(probes.steady_length(longest), probes.keys_kept(longest))
        if self.may_pack and self.head.linear is not None and can_pack(model):
            self.packed = probes.packs(lambda wanted: use_packed_attention(model, wanted))
        if not self.packed and not ignores_padding(model, lambda seed: pad_inputs(probes.rows[seed], self.pad_id)):
            self.batches_up_to = 0
        elif not self.packed:
            self.decodes_padded = probes.decodes_padded(lambda prompts: self.start_padded(model, prompts))
        self.shares_starts = self.packed and self.batches_up_to == math.inf
        if self.batches_up_to < math.inf:
            rows = f"rows over {self.batches_up_to} tokens" if self.batches_up_to else "rows"
            say(f"Note: in {name}, {rows} would affect each other in a batch, so they run one at a time.")
        elif self.may_pack and not self.packed:
            slower = "" if self.decodes_padded else ", and generates one row at a time"
            attention = model.config.get_text_config(decoder=True)._attn_implementation
            cause = "" if attention == "sdpa" else f" with {attention} attention"
            say(f"Note: {name} cannot be packed{cause}. It runs padded batches{slower}.")


def _widest(batch: Batch) -> int:
    """The longest that a prompt and its new tokens can get."""
    return max((len(e.prompt or []) + e.new_tokens for e in batch.examples if e.new_tokens), default=0)


def sequences_of(example: Example) -> list[dict[str, Any]]:
    return [example.inputs, *example.inputs.get("others", [])]
