"""A reward model: one number for a conversation, trained so that the chosen answer's is the higher (Bradley-Terry)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from metrics import Record, without_text
from plainloop.batch import Batch, Example, pad_encodings
from plainloop.data.conversations import PLAIN, Message, read_conversation, read_tools, with_whole_answers
from plainloop.data.fields import Fields
from plainloop.data.pairs import PAIR_ROLES, read_pair
from plainloop.errors import UserError
from plainloop.runners.classifier import ClassifierRunner
from plainloop.scores import Scores
from plainloop.tasks.base import Task


class RewardModel(Task):
    auto_class = AutoModelForSequenceClassification
    roles = (*PAIR_ROLES, "completion")  # To predict, a row may have one answer.
    usual_metrics = ("recipes.reward_model.preference_accuracy",)
    lora_task = "SEQ_CLS"

    def model_arguments(self) -> dict[str, Any]:
        # A decoder finds the end of a row by the pad token, so the model must know the one we use.
        return {"num_labels": 1, "pad_token_id": self.pad_id, "ignore_mismatched_sizes": True}

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts and not fields.has("chosen"):
            with_answer = Fields(fields.source_row, fields.columns, training=False)  # The answer is what is judged.
            conversations = [read_conversation(with_answer) or []]
        else:
            conversations = read_pair(fields)
        texts = [self.tokenize(messages, read_tools(fields)) for messages in conversations]
        too_long = self.excess(max(len(text["input_ids"]) for text in texts))
        texts = [{name: ids[: self.max_length] for name, ids in text.items()} for text in texts]
        length = len(texts) * max(len(text["input_ids"]) for text in texts)
        is_pair = len(texts) == 2
        became_equal = too_long and texts[0] == texts[-1] and not fields.predicts
        return [
            Example({"texts": texts}, length, int(is_pair and not became_equal), labelled=is_pair, too_long=too_long)
        ]

    def tokenize(self, messages: list[Message], tools: Any) -> dict[str, list[int]]:
        """In the chat template; or without one, as a pair of texts."""
        if not messages or messages[-1]["role"] != "assistant":
            raise UserError("there is no answer to judge. Give the row `completion`, or `chosen` and `rejected`.")
        messages = with_whole_answers(messages)
        if self.tokenizer.chat_template and PLAIN not in messages[0]:
            options = self.config.model.chat_template_kwargs
            encoded = self.tokenizer.apply_chat_template(messages, tools, return_dict=True, **options)
        else:
            *asked, answer = (message["content"] for message in messages)
            encoded = self.tokenizer("\n".join(asked), answer, verbose=False)
        return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}

    def show(self, example: Example) -> str:
        chosen, *rejected = (self.tokenizer.decode(text["input_ids"]) for text in example.inputs["texts"])
        return "\n\n".join([f"[[{chosen}]]", *rejected])

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        return pad_encodings([text for example in examples for text in example.inputs["texts"]], self.pad_id)

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        return ClassifierRunner.for_text(model, self.tokenizer, self.pad_id, self.max_length)

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        rewards = self.runner_for(model).logits(batch.tensors, batch)[:, 0]
        sizes = [len(example.inputs["texts"]) for example in batch.examples]
        margin = torch.stack([own[0] - own[-1] for own in rewards.split(sizes)])
        wins = (1 + margin.float().round(decimals=5).sign()) / 2  # A tie counts a half.
        scores = Scores(-F.logsigmoid(margin), values={"margin": margin, "preference_accuracy": wins})
        if not model.training:  # A pair's two rewards, or an answer's one.
            scores.predictions = [own.squeeze().tolist() for own in rewards.detach().cpu().split(sizes)]
        return scores


@without_text
def preference_accuracy(record: Record) -> float:
    return record.values["preference_accuracy"]
