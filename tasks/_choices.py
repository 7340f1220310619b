"""A question with choices is one example with a sequence for each. The likeliest choice is the model's answer."""

from typing import Any

import torch
from torch import Tensor, is_tensor

from errors import UserError
from loading.conversations import Message
from loading.examples import Batch, Example, sequences_of
from modeling.chat import Chat, Tokens
from modeling.scores import Scores
from modeling.transfers import read


def plain_choices(tokenizer: Any, prompt: str, choices: list[str]) -> list[Tokens]:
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


def choose(scores: Scores, batch: Batch) -> None:
    """Add each question's log-likelihoods and its answer. Other examples of the batch get None."""
    others = filter(is_tensor, [scores.loss, *scores.values.values()])  # Read in the same go.
    sums = iter(read(scores.sum_by_sequence(scores.log_probs), *others)[0].tolist())
    found: list[dict[str, Any]] = []
    for example in batch.examples:
        own = [next(sums) for _ in sequences_of(example)]
        asked = example.inputs.get("question")
        found.append(asked | {"log_likelihoods": own} if asked else {})
    scores.values |= {key: [values.get(key) for values in found] for key in ("choices", "right", "log_likelihoods")}
    best = [
        max(zip(v["choices"], v["log_likelihoods"], strict=True), key=lambda p: p[1])[0] if v else None for v in found
    ]
    scores.predictions = best
