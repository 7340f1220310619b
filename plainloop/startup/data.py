"""A run's data: read, checked and tokenized. All that can be found wrong without the model is found here."""

from dataclasses import dataclass

from plainloop.config import RunConfig, updated, with_defaults
from plainloop.data.order import count_steps
from plainloop.data.sets import ExampleSet, load_sets
from plainloop.evaluation.catalog import Catalog, SetMetrics
from plainloop.evaluation.results import flat_name
from plainloop.models.quantize import check_quantization
from plainloop.startup.checks import check_options, check_prompts, check_sets, find_best_score
from plainloop.startup.summary import describe
from plainloop.tasks.base import Task
from plainloop.training.progress import BestScore
from plainloop.validation import as_written


@dataclass(frozen=True)
class RunData:
    config: RunConfig  # The task's, with the few keys that the data decides. This is the one that is stored.
    train: ExampleSet | None
    eval_sets: dict[str, ExampleSet]
    metrics: dict[str, SetMetrics]
    best: BestScore | None
    total_steps: int

    @property
    def all_sets(self) -> list[ExampleSet]:
        return [*filter(None, [self.train]), *self.eval_sets.values()]


def load_data(task: Task, catalog: Catalog) -> RunData:
    check_options(task, catalog)
    train_set, eval_sets = load_sets(task)
    config = _config_with_data(task, eval_sets)
    check_sets(task, config, eval_sets)
    metrics = metrics_of_sets(task, eval_sets, catalog)
    check_prompts(task, eval_sets, metrics)
    check_quantization(config)
    best = find_best_score(config, eval_sets, metrics)
    total_steps = count_steps(config, train_set)
    describe(task, train_set, eval_sets, total_steps)
    return RunData(config, train_set, eval_sets, metrics, best, total_steps)


def metrics_of_sets(task: Task, eval_sets: dict[str, ExampleSet], catalog: Catalog) -> dict[str, SetMetrics]:
    config = _config_with_data(task, eval_sets)
    metrics = {}
    for name, data in eval_sets.items():
        has_prompts = hasattr(task, "generate") and data.summary.prompts > 0
        metrics[name] = SetMetrics(config, name, catalog, has_prompts)
    return metrics


def _config_with_data(task: Task, eval_sets: dict[str, ExampleSet]) -> RunConfig:
    config = task.config
    metrics_for = dict(config.eval.metrics_for)
    for name, data in eval_sets.items():
        if data.summary.questions:  # They are scored as such, whatever else is asked for.
            metrics_for[name] = list(dict.fromkeys([*metrics_for.get(name, []), "accuracy", "accuracy_norm"]))
    config = updated(config, {"eval.metrics_for": metrics_for, "task_options": as_written(task.options)})
    if task.best_metric and config.trains and eval_sets:
        first_set = next(iter(eval_sets))
        config = with_defaults(config, {"checkpoint.best": flat_name(first_set, {}, task.best_metric)})
    return config
