"""A question with choices is one example with a sequence for each. The likeliest choice is the model's answer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.batch import Example, sequences_of
from plainloop.data.conversations import Message
from plainloop.errors import UserError
from plainloop.models.chat import Chat, Tokens
from plainloop.models.load import Tokenizer
from plainloop.scores import Result, Scores


def plain_choices(tokenizer: Tokenizer, prompt: str, choices: list[str]) -> list[Tokens]:
    """As lm-evaluation-harness has it: the choice's tokens are those of the whole text past the prompt's count."""
    if not prompt.strip():
        raise UserError("the prompt is empty. Fill it in or remove the row.")
    has_start = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
    texts = [prompt.rstrip(), *(f"{prompt} {choice}" for choice in choices)]
    start, *wholes = tokenizer(texts, add_special_tokens=not has_start, verbose=False)["input_ids"]
    return [Tokens(start + whole[len(start) :], [(len(start), len(whole))]) for whole in wholes]


def chat_choices(chat: Chat, messages: list[Message], tools: Any, choices: list[str]) -> list[Tokens]:
    """Each choice as the assistant's whole answer, through its end of turn."""
    context = [message | {"weight": 0} for message in messages]
    return [chat.encode([*context, {"role": "assistant", "content": choice}], tools)[-1] for choice in choices]


def counted_sequences(examples: list[Example]) -> Tensor:
    """For each sequence, whether it makes its example's loss. Of a question's choices, only the right one does."""
    counted = []
    for example in examples:
        question = example.inputs.get("question")
        counted += [not question or number == question["right"] for number in range(len(sequences_of(example)))]
    return torch.tensor(counted)


def log_likelihoods(scores: Scores, examples: list[Example]) -> Tensor:
    """[examples, most choices]. A row with fewer is padded."""
    counts = [len(sequences_of(example)) for example in examples]
    by_example = scores.sum_by_sequence(scores.log_probs).split(counts)
    return torch.stack([F.pad(own, (0, max(counts) - len(own))) for own in by_example])


def with_answer(result: Result, example: Example) -> Result:
    """A question's result gets its choices and the likeliest of them. Other rows of its batch drop the padding."""
    values = dict(result["values"])
    padded = values.pop("log_likelihoods")
    if not (question := example.inputs.get("question")):
        return result | {"values": values}
    own = padded[: len(question["choices"])]
    values |= question | {"log_likelihoods": own}
    return result | {"values": values, "prediction": question["choices"][own.index(max(own))]}
