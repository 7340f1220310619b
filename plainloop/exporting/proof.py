"""What a model does on a few made-up rows, to compare an export with its source."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from plainloop.batch import pad_inputs
from plainloop.data.conversations import Message
from plainloop.errors import UserError
from plainloop.models.load import NO_HUB_KERNELS
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.origins import location_of
from plainloop.runners.fp32 import in_fp32
from plainloop.runners.probes import errors_of, own_logits

_QUESTIONS = ("Where is my parcel? It is order 512.", "Name three rivers.", "What is 17 + 25?")
_CHATS: list[list[Message]] = [[{"role": "user", "content": question}] for question in _QUESTIONS]
_NEW_TOKENS = 12


@dataclass(frozen=True)
class Behaviour:
    prompts: list[list[int]]  # Of a language model. Others have none.
    answers: list[list[int]]  # Greedy.
    logits: list[Tensor]  # For the task's own probe, and then at each token of each answer.


@torch.no_grad()
def observe(task: Any, model: PreTrainedModel) -> Behaviour:
    prompts, answers = [], []
    if hasattr(task, "chat"):
        prompts = [task.chat.prompt(chat)[-(task.position_limit - _NEW_TOKENS) :] for chat in _CHATS]
        answers = [_greedy(task, model, prompt) for prompt in prompts]
    return Behaviour(prompts, answers, _logits(task, model, prompts, answers))


@torch.no_grad()
def prove(task: Any, model_class: Any, folder: Path, source: Behaviour) -> str:
    """Load the folder as plain transformers does, and refuse it unless it behaves as the source. Returns a summary."""
    trust = {key: value for key, value in location_of(task.config.model).items() if key == "trust_remote_code"}
    model, loading = model_class.from_pretrained(folder, output_loading_info=True, **NO_HUB_KERNELS | trust)
    if loading["missing_keys"]:
        raise UserError(f"The export lacks the weight {min(loading['missing_keys'])}, so nothing was written.")
    if source.prompts and task.chat.has_template and not hasattr(task.chat, "processor"):
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, **trust)
        for chat in _CHATS:
            if tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] != task.chat.prompt(chat):
                raise UserError("The export's tokenizer gives another prompt than ours, so nothing was written.")

    with in_fp32(model):
        logits = _logits(task, model, source.prompts, source.answers)
    error = max(errors_of(found, wanted).max().item() for found, wanted in zip(logits, source.logits, strict=True))
    allowed = 0.1 if task.config.checkpoint.dtype else 1e-3
    if not error <= allowed:
        raise UserError(f"The export's logits differ from the source's by {error:.1%}, so nothing was written.")
    summary = f"Loaded again, its logits are within {error:.1e} of the source's"
    if not source.prompts:
        return summary + "."
    # With each earlier token given, the likeliest one everywhere is the whole greedy answer.
    same = sum(own.argmax(-1).tolist() == answer for own, answer in zip(logits[1:], source.answers, strict=True))
    return f"{summary}, and {same} of {len(source.answers)} greedy answers are the same."


def _greedy(task: Any, model: PreTrainedModel, prompt: list[int]) -> list[int]:
    """With no KV cache and no rule of a generation config, which any model can do."""
    answer: list[int] = []
    stop_ids = task.runner_for(model).decoder.stop_ids
    while len(answer) < _NEW_TOKENS and not set(answer) & set(stop_ids):
        answer.append(int(own_logits(model, **pad_inputs([prompt + answer], 0))[0, -1].argmax()))
    return answer


def _logits(task: Any, model: PreTrainedModel, prompts: list[list[int]], answers: list[list[int]]) -> list[Tensor]:
    model = without_lora_wrapper(model)
    logits = [own_logits(model, **task.probe(model))]
    for prompt, answer in zip(prompts, answers, strict=True):
        logits.append(own_logits(model, **pad_inputs([prompt + answer[:-1]], 0))[0, -len(answer) :].clone())
    return logits
