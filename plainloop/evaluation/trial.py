"""Before step 1, every metric is tried on a few rows, so that a mistake in one costs no training."""

import copy
from collections.abc import Callable, Iterator
from itertools import groupby

from plainloop.batch import Example
from plainloop.console import say
from plainloop.data.sets import ExampleSet, StoredSet
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.results import EvalResult
from plainloop.evaluation.scoreboard import ScoreError
from plainloop.tasks.base import Task

_TRIAL_ROWS = 3


class FewRows:
    """The first few rows of a set that each of its metrics applies to."""

    def __init__(self, data: ExampleSet, metrics: SetMetrics, on_start: bool) -> None:
        self.name, self.source, self.summary = data.name, data.source, data.summary
        # A batched metric sees each row once, so the evaluation at step 0 is its trial.
        self.skipped = [key for key, metric in metrics.by_key.items() if metric.count_many and on_start]
        self.examples: list[Example] = []
        groups = [group for group, _ in metrics.rules]
        wanted = groups * _TRIAL_ROWS
        examples = data if isinstance(data, StoredSet) else data.preview
        for _, pieces in groupby(examples, key=lambda example: example.index):
            *_, last = pieces
            matched = [group for group in groups if group in wanted and group.items() <= last.group.items()]
            if matched and (last.labelled or last.index < _TRIAL_ROWS):
                self.examples.append(last)
            for group in matched:
                if group in wanted and last.labelled:
                    wanted.remove(group)
            if not wanted:
                break

    def __iter__(self) -> Iterator[Example]:
        return map(copy.copy, self.examples)


def try_metrics(
    evaluate: Callable[[ExampleSet | FewRows], EvalResult], task: Task, data: ExampleSet, metrics: SetMetrics
) -> None:
    on_start = task.config.eval.on_start
    usual = {name.rpartition(".")[2] for name in task.usual_metrics}
    own = {key: metric for key, metric in metrics.by_key.items() if not metric.is_built_in}
    if on_start and own.keys() <= usual:
        return
    few_rows = FewRows(data, metrics, on_start)
    try:
        result = evaluate(few_rows)
    except ScoreError:  # AUROC, say, may just need more rows. The whole set decides.
        result = evaluate(data)
    unscored = [key for key in own if key not in few_rows.skipped and not any(s.startswith(key) for s in result.scores)]
    if unscored and not (data.summary.prompts or data.source.streamed):
        say(
            f"Note: {', '.join(unscored)} gave no value on the first rows of '{data.name}'. A row is left out of a "
            "metric that reads record.prediction or record.reference, if it has none."
        )
