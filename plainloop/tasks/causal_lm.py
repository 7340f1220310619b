"""Chat and plain text with a decoder-only model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel

from plainloop.batch import Batch, Example, pad_inputs, sequences_of
from plainloop.config import Config, Model
from plainloop.data.choices import read_choices
from plainloop.data.conversations import STARTED, Message, read_conversation, read_tools, split_thought
from plainloop.data.fields import EMPTY_PROMPT, Fields, find_value
from plainloop.episodes.play import play
from plainloop.episodes.rows import offered_tools, tools_of_episodes, up_to_the_question
from plainloop.errors import UserError
from plainloop.models.chat import Chat, Tokens
from plainloop.models.load import listed_stops
from plainloop.models.replies import Replies
from plainloop.models.towers import copy_processor, needs_multimodal_class
from plainloop.runners.causal import CausalRunner
from plainloop.runners.packing import pack
from plainloop.runners.stops import note_frozen_end_of_turn
from plainloop.scores import Generated, Result, Scores
from plainloop.tasks.base import generate_in_rounds
from plainloop.tasks.calls import add_earlier_calls, reference_with_calls, with_earlier_calls
from plainloop.tasks.language_model import (
    LanguageModelTask,
    UnknownTokens,
    mark_targets,
    runner_options,
    target_tensors,
)
from plainloop.tasks.questions import chat_choices, counted_sequences, log_likelihoods, plain_choices, with_answer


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
        options = self.config.model
        if self.model_class(options) is AutoModelForMultimodalLM:
            if self.model_config.is_encoder_decoder:
                raise UserError(f"'{options.name}' is an encoder-decoder model. Try task: seq2seq.")
            self.lora_task = None  # peft then notes the model's class, and loads that one again.
        self.chat = self._make_chat(listed_stops(self.config, self.model_config))
        self.replies = Replies(self.chat)
        self._unknown = UnknownTokens(self.tokenizer)
        self._tools: list[dict[str, Any]] | None = None
        if self.config.eval.plays_episodes:
            self._tools = tools_of_episodes(self.config, self.replies)
            self.outputs = (*self.outputs, "messages")

    def _make_chat(self, stop_ids: list[int]) -> Chat:
        return Chat(self.tokenizer, self.config.model.chat_template_kwargs, stop_ids=stop_ids)

    def model_class(self, options: Model) -> Any:
        with_towers = self.config.earlier_run.get("with_towers", True)  # A run of format 1 holds the text part alone.
        if self.auto_class is AutoModelForCausalLM and needs_multimodal_class(options, with_towers):
            return AutoModelForMultimodalLM
        return self.auto_class

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        if model.config.sub_configs:
            copy_processor(self.config.model, folder)

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), sorted(map(str, self.chat.template.known_stops)), self._tools]

    def encode(self, fields: Fields) -> list[Example]:
        has_choices = fields.has("choices") and find_value(fields.row, fields.column("choices") or "")
        messages = read_conversation(fields, needs_answer=not has_choices)
        if has_choices and messages and messages[-1]["role"] != "assistant":
            return self._encode_question(messages, fields)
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
        self._unknown.note(fields, ids)
        pieces = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, max(self.max_length - 1, 1))]
        return [self.example(Tokens(piece, [(1, len(piece))])) for piece in pieces]

    def encode_chat(self, messages: list[Message], fields: Fields) -> list[Example]:
        tools = read_tools(fields)
        if self._tools is not None:
            tools = offered_tools(tools, self._tools, fields)
        answers = [n for n, m in enumerate(messages) if n and m["role"] == "assistant" and m.get("weight", 1)]
        is_open = messages[-1]["role"] != "assistant"  # Then it is the last question that gets an answer.
        sequences = [] if fields.predicts else self.chat.encode(messages, tools)
        fields.note(*self.chat.notes_on_marks(messages))
        fields.note(*(note for tokens in sequences for note in tokens.notes))
        self._unknown.note(fields, (n for t in sequences for start, end in t.spans for n in t.ids[start:end]))
        examples = [self.example(tokens) for tokens in sequences]
        for example in examples:
            example.answer_tokens = max((end - start for start, end in example.inputs["spans"]), default=0)
        if fields.is_only_trained:
            return examples
        asking = messages if is_open else messages[: max(answers, default=None)]
        if self._tools is not None and not is_open:
            asking = up_to_the_question(asking)
        chat = None if self._tools is None else {"messages": asking, "tools": tools}
        started = asking[-1].get(STARTED, "")
        if started and chat:
            raise UserError(
                "the prompt ends in a started answer, which an episode cannot go on from. Remove that turn."
            )
        prompt = self.chat.prompt(asking, tools)
        too_long = self.excess(len(prompt))
        prompt = prompt[-min(self.max_length, self.position_limit - 1) :]
        if (is_open or fields.predicts) and prompt:
            inputs = {"input_ids": prompt, "spans": []}
            asked = Example(inputs, len(prompt), targets=0, prompt=prompt, labelled=False, too_long=too_long)
            asked.chat, asked.started = chat, started
            asked.may_call = bool(tools or (answers and messages[answers[-1]].get("tool_calls")))
            return [*examples, asked]
        if examples and prompt:
            last, answer = examples[-1], messages[answers[-1]]
            last.prompt, last.reference = prompt, split_thought(answer)[1]
            last.chat, last.may_call = chat, bool(tools or answer.get("tool_calls"))
            last.started = started
            if last.may_call:
                last.reference = (
                    reference_with_calls(self.replies, messages[: answers[-1] + 1], tools) or last.reference
                )
            is_idle = chat is not None and len(asking) == answers[-1]  # No tool's result stands before it.
            is_for_a_reward = hasattr(self, "rollout") and last.too_long and not too_long
            if is_for_a_reward:
                fields.note("the answer does not fit in model.max_length, so it has no loss, and is only compared")
                last.too_long, last.answer_tokens, last.has_no_loss = None, 0, True
            if is_idle or is_for_a_reward:
                last.inputs, last.length, last.targets = {"input_ids": prompt, "spans": []}, len(prompt), 0
            if chat is None and not hasattr(self.chat, "processor"):
                add_earlier_calls(last, self.replies, messages, answers[:-1], tools, self.max_length)
        return examples

    def _encode_question(self, messages: list[Message], fields: Fields) -> list[Example]:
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

    def example(self, tokens: Tokens) -> Example:
        ids = tokens.ids[: self.max_length]
        spans = [(start, min(end, len(ids))) for start, end in tokens.spans if start < min(end, len(ids))]
        targets = sum(end - start for start, end in spans)
        return Example({"input_ids": ids, "spans": spans}, len(ids), targets, too_long=self.excess(len(tokens.ids)))

    def together(self, examples: list[Example]) -> Example:
        """Several sequences as one example, such as two answers to a prompt. Their shared prefix is computed once."""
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
        sequences = [sequence for example in examples for sequence in sequences_of(example)]
        rows = [sequence["input_ids"] for sequence in sequences]
        spans = [sequence["spans"] for sequence in sequences]
        tensors = pad_inputs(rows, self.pad_id) | target_tensors(rows, spans, max(map(len, rows)))
        if len(sequences) > len(examples):
            example_of_sequence = [number for number, example in enumerate(examples) for _ in sequences_of(example)]
            tensors["sequence_of_target"] = tensors["owners"]
            tensors["owners"] = torch.tensor(example_of_sequence)[tensors["sequence_of_target"]]
        if any("question" in example.inputs for example in examples):
            tensors["counted"] = counted_sequences(examples)[tensors["sequence_of_target"]]
        return tensors

    def make_runner(self, model: PreTrainedModel) -> CausalRunner:
        return CausalRunner(model, runner_options(self, model), self.chat.stop_ids(), self.may_pack)

    def prepare(self, model: PreTrainedModel) -> None:
        if self.config.trains:  # Before the runner adds the end of turn to the model's own stops.
            note_frozen_end_of_turn(model, self.tokenizer, self.chat.stop_ids())
        super().prepare(model)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = self.runner_for(model).score(batch)
        if "counted" in batch.tensors:
            scores.values["log_likelihoods"] = log_likelihoods(scores, batch.examples)
        return scores

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        for index, result in enumerate(results):
            if "log_likelihoods" in result["values"]:
                results[index] = with_answer(result, examples[index])
        return super().join_results(examples, results)

    def generate(self, model: PreTrainedModel, batch: Batch, scores: Scores) -> list[Generated]:
        runner, stops = self.runner_for(model), self.config.eval.generate.stop
        if self._tools is not None:
            episodes, _ = play(self, model, batch.examples, runner.decoder)
            return [replace(own.last, messages=own.messages, episode=own.figures()) for own in episodes]
        written = zip(batch.examples, runner.generate(batch, scores), strict=True)
        texts = [self.replies.split(example, text, stops) for example, text in written]
        if any(example.call_prompts for example in batch.examples):
            return with_earlier_calls(runner, self.replies, batch.examples, texts)
        return texts

    def generate_samples(
        self, model: PreTrainedModel, batch: Batch, scores: Scores, count: int
    ) -> list[list[Generated]]:
        """As `count` calls of `generate`, but decoded together."""
        has_turns = self._tools is not None or any(example.call_prompts for example in batch.examples)
        if has_turns or type(self).generate is not CausalLM.generate:
            return generate_in_rounds(self, model, batch, scores, count)
        groups = self.runner_for(model).generate_samples(batch, scores, range(count))
        stops = self.config.eval.generate.stop
        return [
            [self.replies.split(example, text, stops) for text in texts]
            for example, texts in zip(batch.examples, groups, strict=True)
        ]
