"""GRPO: draw several answers to each prompt, and make those likelier that earn more reward than their group."""

from dataclasses import dataclass
from statistics import fmean, stdev

import torch
from torch import Tensor
from transformers import PreTrainedModel

from metrics.rewards import Reward
from plainloop.batch import Batch, Example
from plainloop.config import RunConfig, limited, updated, with_defaults
from plainloop.data.fields import Fields
from plainloop.errors import UserError
from plainloop.scores import Scores
from plainloop.tasks.causal_lm import CausalLM
from plainloop.tensors import to_device
from plainloop.training.rollouts import give_rewards, sample


class GRPO(CausalLM):
    usual_metrics = ()

    @dataclass
    class Options:
        reward: str | list[str] | dict[str, float] = "exact_match"  # A metric; or several, maybe with weights.
        samples: int = limited(8, at_least=2, at_most=16_384)  # For each prompt.
        max_new_tokens: int | None = limited(None, at_least=1)  # null: eval.generate.max_new_tokens.
        temperature: float = limited(1.0, above=0)
        beta: float = limited(0.0, at_least=0)  # The weight of the KL from the model that the run began with.

    def resolve(self, config: RunConfig) -> RunConfig:
        """The reward is also measured in evaluation, on texts as long as the samples, and picks best/."""
        self.reward = Reward(self.options.reward, config)
        self.best_metric = self.reward.key
        metrics = list(dict.fromkeys([*(config.eval.metrics or []), *self.reward.metric_names]))
        config = with_defaults(config, {"eval.generate.max_new_tokens": self.options.max_new_tokens})
        return super().resolve(updated(config, {"eval.metrics": metrics}))

    def encode(self, fields: Fields) -> list[Example]:
        examples = super().encode(fields)
        if fields.training and not any(example.prompt for example in examples):
            raise UserError("there is no prompt to sample from. Give the row `prompt` or `messages`.")
        if fields.training and self.reward.needs_answers and examples[-1].reference is None:
            raise fields.missing("completion", expected="The reward compares with an answer. ")
        return examples

    def prepare(self, model: PreTrainedModel) -> None:
        super().prepare(model)
        if self.options.beta and self.config.trains:
            self.reference = self.load_reference(None, beside=model)

    def rollout(self, model: PreTrainedModel, examples: list[Example], step: int) -> list[Example]:
        options = self.options
        groups = sample(self, model, examples, options.samples, options.max_new_tokens, options.temperature)
        give_rewards(groups, self.reward)
        has_other_terms = options.beta or self.runner_for(model).router_weight
        for group in groups:
            rewards = [drawn.reward or 0.0 for drawn in group]
            mean, spread = fmean(rewards), stdev(rewards)
            for drawn, reward in zip(group, rewards, strict=True):
                drawn.inputs["advantage"] = (reward - mean) / (spread + 1e-4) if spread else 0.0
                drawn.is_skipped = not spread and not has_other_terms  # Its gradient would be 0.
        return [drawn for group in groups for drawn in group]

    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        scores = super().score(model, batch)
        if "advantage" not in batch.examples[0].inputs:  # An evaluation, on the rows' own answers.
            return scores
        advantages = torch.tensor([example.inputs["advantage"] for example in batch.examples])
        scores.loss = -to_device(advantages, scores.loss.device) * scores.sum_by_example(scores.log_probs)
        if self.options.beta:
            reference = super().score(self.reference, batch)
            scores.values["kl"] = scores.sum_by_example(sampled_kl(scores.log_probs, reference.log_probs))
            scores.loss = scores.loss + self.options.beta * scores.values["kl"]
        return scores


def sampled_kl(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of the KL from one sampled token, which is never negative."""
    difference = reference_log_probs - log_probs
    # This is 1, and its gradient allows for the tokens being drawn from the model that is trained.
    drawn_from_it = (log_probs - log_probs.detach()).exp()
    return (difference.exp() - difference - 1) * drawn_from_it
