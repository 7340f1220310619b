"""A masked language model, as BERT was trained. A row's masks are new at each step, and fixed in evaluation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, PreTrainedModel

from plainloop.batch import Batch, Example, pad_inputs
from plainloop.config import Config, limited
from plainloop.data.fields import Fields
from plainloop.data.masks import around_the_masks
from plainloop.errors import UserError
from plainloop.runners.masked import MaskedRunner
from plainloop.scores import Result, Scores
from plainloop.tasks.base import Task
from plainloop.tasks.language_model import runner_options
from plainloop.tensors import read


class MaskedLM(Task):
    auto_class = AutoModelForMaskedLM
    roles = ("text",)
    produces = ("tokens",)
    usual_metrics = ("token_accuracy",)

    @dataclass
    class Options:
        share: float = limited(0.15, above=0, at_most=1)  # Of a row's tokens that are targets.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.mask_id, self.vocabulary_size = self.tokenizer.mask_token_id, len(self.tokenizer)
        if self.mask_id is None:
            raise UserError(
                f"The tokenizer of '{self.config.model.name}' has no mask token. Choose a masked language model."
            )

    def encode(self, fields: Fields) -> list[Example]:
        if fields.predicts:
            return around_the_masks(fields, self.tokenizer, self.max_length)
        pieces = self.tokenizer(  # A long text is split.
            fields.text("text"),
            truncation=True,
            max_length=self.max_length,
            return_overflowing_tokens=True,
            return_special_tokens_mask=True,
        )
        examples = []
        for ids, is_special in zip(pieces["input_ids"], pieces["special_tokens_mask"], strict=True):
            ordinary = [position for position, flag in enumerate(is_special) if not flag]
            # The number is fixed, and only the positions are drawn, so that a step's targets are known ahead.
            targets = max(1, round(self.options.share * len(ordinary))) if ordinary else 0
            examples.append(Example({"input_ids": ids, "ordinary": ordinary}, len(ids), targets))
        return [example for example in examples if example.targets]

    def mask(self, example: Example) -> tuple[Tensor, Tensor]:
        """The model's ids, and the targets' positions. Of those, 80% are masked and 10% replaced at random."""
        ids, generator = torch.tensor(example.inputs["input_ids"]), example.generator()
        if "masks" in example.inputs:
            return ids, torch.tensor(example.inputs["masks"])
        ordinary = torch.tensor(example.inputs["ordinary"])
        positions = ordinary[torch.randperm(len(ordinary), generator=generator)[: example.targets]]
        chance = torch.rand(len(positions), generator=generator)
        at_random = torch.randint(self.vocabulary_size, chance.shape, generator=generator)
        ids[positions] = torch.where(chance < 0.8, self.mask_id, torch.where(chance < 0.9, at_random, ids[positions]))
        return ids, positions

    def show(self, example: Example) -> str:
        return self.tokenizer.decode(self.mask(example)[0])

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        originals = pad_inputs([example.inputs["input_ids"] for example in examples], self.pad_id)["input_ids"]
        masked = [self.mask(example) for example in examples]
        positions = torch.cat([row * originals.shape[1] + own for row, (_, own) in enumerate(masked)])
        targets = {
            "targets": originals.flatten()[positions],
            "places": positions,
            "owners": positions // originals.shape[1],
        }
        return pad_inputs([ids.tolist() for ids, _ in masked], self.pad_id) | targets

    def make_runner(self, model: PreTrainedModel) -> MaskedRunner:
        return MaskedRunner(model, runner_options(self, model))

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = self.runner_for(model).score(batch)
        if self.config.predicts:
            [chosen] = read(scores.map_logits(lambda logits: logits.argmax(-1)))
            each = chosen.split([len(example.inputs["masks"]) for example in batch.examples])
            scores.predictions = [[self.tokenizer.decode(token).strip() for token in own.tolist()] for own in each]
        return scores

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        joined = super().join_results(examples, results)
        if self.config.predicts:
            joined["prediction"] = [token for result in results for token in result["prediction"]]
        return joined
