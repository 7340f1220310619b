"""Any metric as a reward: its score on one row, or a weighted sum of several. Where lower is better, it is negated."""

import math
from itertools import islice
from typing import Any

from plainloop.config import RunConfig
from plainloop.console import say
from plainloop.errors import UserError, blame
from plainloop.evaluation.counting import Outcome, count_or_fail, count_or_fail_together, count_what_is_there
from plainloop.evaluation.metric import Metric, Several
from plainloop.record import Record
from plainloop.training.rollouts import Rewarded

from .lookup import find_metrics
from .sums import weighted_sum, weights_of


class Reward:
    """Made from task_options.reward: a metric's name, a list of names, or names with weights."""

    def __init__(self, names: str | list[str] | dict[str, float], config: RunConfig) -> None:
        self.names = weights_of(names)
        self.concurrency = config.eval.concurrency
        self.is_one_metric = list(self.names.values()) == [1]
        self.metrics: dict[str, Metric] = {}
        for name in self.names:
            try:
                found = find_metrics([name], config)
            except UserError as error:
                raise UserError(str(error).replace("eval.metrics", "task_options.reward")) from None
            key, metric = next(iter(found.items()))
            taken = ["loss", *self.metrics, *([] if self.is_one_metric and "." in name else ["reward"])]
            if len(found) > 1 or metric.needs not in ((), ("text",)) or key in taken:
                raise UserError(f"task_options.reward: '{name}' is not one score of a text, with a name of its own.")
            self.metrics[key] = metric
        if not any(self.names.values()):
            raise UserError("task_options.reward needs a metric with a weight other than 0.")
        self.may_miss_text = not all(metric.is_built_in for metric in self.metrics.values())
        self.total = weighted_sum(self.metrics, list(self.names.values()))

    @property
    def key(self) -> str:
        """What an evaluation logs it as."""
        return next(iter(self.metrics)) if self.is_one_metric else "reward"

    @property
    def needs_answers(self) -> bool:
        return any(metric.needs and metric.is_built_in for metric in self.metrics.values())

    @property
    def metric_names(self) -> list[str]:
        """For eval.metrics: the parts, and their sum."""
        return list(self.names) if self.is_one_metric else [*self.names, "reward"]

    def __call__(self, groups: list[list[Record]]) -> list[Rewarded]:
        """For each sample, in order. A part with no value for a whole group does not apply to its row."""
        records = [record for group in groups for record in group]
        self._note_hidden_text(records)
        outcomes = {key: iter(self._outcomes(key, records)) for key in self.metrics}
        rewards = []
        for group in groups:
            own = {key: list(islice(outcomes[key], len(group))) for key in self.metrics}
            applying = {key: found for key, found in own.items() if any(part is not None for part in found)} or own
            for number, record in enumerate(group):
                rewards.append(self._reward(record, {key: found[number] for key, found in applying.items()}))
        return rewards

    def _note_hidden_text(self, records: list[Record]) -> None:
        """Once, and only for a reward of the user's own."""
        if self.may_miss_text and any(r.raw.strip() != r.prediction.strip() and not r.messages for r in records):
            self.may_miss_text = False
            say(
                "Note: record.prediction is a sample's answer alone. A reward that judges its form should read "
                "record.raw, which has the special tokens and record.thought too."
            )

    def _outcomes(self, key: str, records: list[Record]) -> list[Outcome]:
        metric = self.metrics[key]
        if metric.count_many:
            return count_or_fail_together(key, metric, records)
        return count_or_fail(key, lambda record: count_what_is_there(metric, record)[0], records, self.concurrency)

    def _reward(self, record: Record, outcomes: dict[str, Outcome]) -> Rewarded:
        counts, scores = {}, {}
        for key, outcome in outcomes.items():
            if isinstance(outcome, BaseException):
                return None, {}, f"The reward '{key}' failed on {_sample(record)}: {blame(outcome)}"
            if outcome is None:
                cause = "The row has no answer." if record.reference is None else "Return 0 for a wrong text."
                return None, {}, f"The reward '{key}' gave no value on {_sample(record)}. {cause}"
            if isinstance(outcome, Several):
                raise UserError(
                    f"The reward '{key}' gave a dict, and must give one number. List several rewards instead."
                )
            counts[key], scores[key] = outcome, float(self.metrics[key].score(outcome))
            if not math.isfinite(scores[key]):
                return None, {}, f"The reward '{key}' is {scores[key]} on {_sample(record)}. Give a number."
        total: Any = self.total.combine and self.total.combine(counts)
        return total["sum"], {} if self.is_one_metric else scores, None


def _sample(record: Record) -> str:
    return f"{record.where}, for the sample {record.prediction[:200]!r}"
