"""Any metric as a reward: its score on one row, or a weighted sum of several. Where lower is better, it is negated."""

import math

from plainloop.config import RunConfig
from plainloop.errors import FAILURES, UserError, blame
from plainloop.evaluation.counting import count_batched, count_what_is_there
from plainloop.evaluation.metric import Counts, Metric
from plainloop.record import Record
from plainloop.training.rollouts import Rewarded

from .lookup import find_metrics
from .sums import weighted_sum, weights_of


class Reward:
    """Made from task_options.reward: a metric's name, a list of names, or names with weights."""

    def __init__(self, names: str | list[str] | dict[str, float], config: RunConfig) -> None:
        self.names = weights_of(names)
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

    def __call__(self, records: list[Record]) -> list[Rewarded]:
        together = {
            key: count_batched(key, metric, records) for key, metric in self.metrics.items() if metric.count_many
        }
        rewards = []
        for index, record in enumerate(records):
            counts, scores = {}, {}
            for key, metric in self.metrics.items():
                try:
                    counted = together[key][index] if key in together else count_what_is_there(metric, record)[0]
                    if counted is not None:
                        counts[key], scores[key] = counted, float(metric.score(counted))
                except FAILURES as error:
                    raise UserError(f"The reward '{key}' failed on {_sample(record)}: {blame(error)}") from error
                if not math.isfinite(scores.get(key, 0)):
                    raise UserError(f"The reward '{key}' is {scores[key]} on {_sample(record)}. Give a number.")
            rewards.append((self._sum(counts, record), {} if self.is_one_metric else scores))
        return rewards

    def _sum(self, counts: dict[str, Counts], record: Record) -> float:
        if not (total := self.total.combine and self.total.combine(counts)):
            cause = "The row has no answer." if record.reference is None else "Return 0 for a wrong text."
            raise UserError(f"The reward gave no value on {_sample(record)}. {cause}")
        return total["sum"]


def _sample(record: Record) -> str:
    return f"{record.where}, for the sample {record.prediction[:200]!r}"
