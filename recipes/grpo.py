"""GRPO: draw several answers to each prompt, and make those likelier that earn more reward than their group."""

from dataclasses import dataclass
from itertools import chain
from statistics import fmean, stdev

import torch
from transformers import PreTrainedModel

from metrics.rewards import Reward
from plainloop.batch import Batch, Example, Sample
from plainloop.config import RunConfig, limited, updated, with_defaults
from plainloop.data.fields import Fields
from plainloop.errors import UserError
from plainloop.scores import Scores
from plainloop.tasks.calls import refuse_if_a_tool_must_run
from plainloop.tasks.causal_lm import CausalLM
from plainloop.tensors import to_device
from plainloop.training.rollouts import give_rewards, leave_out, sample


class GRPO(CausalLM):
    usual_metrics = ()

    @dataclass
    class Options:
        reward: str | list[str] | dict[str, float] = "exact_match"  # A metric; or several, maybe with weights.
        samples: int = limited(8, at_least=2, at_most=16_384)  # For each prompt.
        max_new_tokens: int | None = limited(None, at_least=1)  # null: eval.generate.max_new_tokens.
        temperature: float = limited(1.0, above=0)
        beta: float = limited(0.0, at_least=0)  # The weight of the KL from the model that the run began with.
        refill: bool = False  # Draw further prompts in place of groups whose rewards are all equal.

    def resolve(self, config: RunConfig) -> RunConfig:
        """The reward is also measured in evaluation, on texts as long as the samples, and picks best/."""
        self.reward = Reward(self.options.reward, config)
        self.best_metric = self.reward.key
        self.spare_rows = 3 * config.train.batch_size if self.options.refill else 0
        metrics = list(dict.fromkeys([*(config.eval.metrics or []), *self.reward.metric_names]))
        config = with_defaults(config, {"eval.generate.max_new_tokens": self.options.max_new_tokens})
        return super().resolve(updated(config, {"eval.metrics": metrics}))

    def encode(self, fields: Fields) -> list[Example]:
        examples = super().encode(fields)
        if fields.training and not any(example.prompt for example in examples):
            raise UserError("there is no prompt to sample from. Give the row `prompt` or `messages`.")
        if fields.training and self.reward.needs_answers and examples[-1].reference is None:
            raise fields.missing("completion", expected="The reward compares with an answer. ")
        if fields.training and not self.config.eval.tools:
            refuse_if_a_tool_must_run(examples[-1])
        return examples

    def prepare(self, model: PreTrainedModel) -> None:
        super().prepare(model)
        if self.options.beta and self.config.trains:
            self.reference = self.load_reference(None, beside=model)

    def rollout(self, model: PreTrainedModel, examples: list[Example], step: int) -> list[Example]:
        options = self.options
        prompts = [example for example in examples if not example.is_spare]
        spares = [example for example in examples if example.is_spare]
        has_other_terms = options.beta or self.runner_for(model).router_weight
        samples: list[Example] = []
        while prompts:
            groups = sample(self, model, prompts, options.samples, options.max_new_tokens, options.temperature)
            give_rewards(groups, self.reward)
            equal = [group for group in groups if not set_advantages(group)]
            prompts, spares = spares[: len(equal)], spares[len(equal) :]
            for drawn in chain(*equal):
                drawn.is_skipped |= not has_other_terms  # Its gradient would be 0.
            leave_out(chain(*equal[: len(prompts)]))  # Other prompts take their places.
            samples += chain(*groups)
        return samples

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


def set_advantages(group: list[Sample]) -> bool:
    """Returns whether any is other than 0. A sample that could not be judged has no part in this."""
    rewards = [drawn.reward for drawn in group if drawn.reward is not None]
    differ = len(set(rewards)) > 1
    mean, spread = (fmean(rewards), stdev(rewards)) if differ else (0, 0)
    for drawn in group:
        is_judged = differ and drawn.reward is not None
        drawn.inputs["advantage"] = ((drawn.reward or 0) - mean) / (spread + 1e-4) if is_judged else 0.0
    return differ


def sampled_kl(log_probs: torch.Tensor, reference_log_probs: torch.Tensor) -> torch.Tensor:
    """An estimate of the KL from one sampled token, which is never negative."""
    difference = reference_log_probs - log_probs
    # This is 1, and its gradient allows for the tokens being drawn from the model that is trained.
    drawn_from_it = (log_probs - log_probs.detach()).exp()
    return (difference.exp() - difference - 1) * drawn_from_it
