"""Before the model loads: refuse what would fail later."""

from itertools import product

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from plainloop.config import Config, RunConfig
from plainloop.data.fields import simplify
from plainloop.data.sets import ExampleSet
from plainloop.errors import UserError, choices
from plainloop.evaluation.catalog import Catalog, SetMetrics, parse_selector
from plainloop.evaluation.metric import Metric, judges_output
from plainloop.evaluation.results import Group, flat_name
from plainloop.tasks.base import Task
from plainloop.training.progress import BestScore


def check_options(task: Task, catalog: Catalog) -> None:
    """The checks that need no data."""
    config = task.config
    sources = [*config.data.train_sources, *config.data.eval_sources.values()]
    for role in [*config.data.columns, *(role for source in sources for role in source.columns)]:
        if role not in task.roles:
            raise UserError(
                f"data.columns: '{role}' is not a role of {config.task}. They are {choices(role, task.roles)}"
            )
    for names in [config.eval.metrics or [], *config.eval.metrics_for.values()]:
        for key, metric in catalog.find_metrics(names, config).items():
            if metric.needs and not set(metric.needs) & set(task.produces):
                raise UserError(
                    f"eval.metrics: '{key}' does not fit the task {config.task}: it needs {' or '.join(metric.needs)}, "
                    f"and the task produces {' and '.join(task.produces)}. Remove it; see docs/evaluation.md."
                )
    if config.eval.generate.samples > 1 and "text" in task.produces and not hasattr(task, "generate"):
        raise UserError(f"eval.generate.samples does not fit the task {config.task}, which generates no text.")
    if config.eval.plays_episodes and not hasattr(task, "replies"):
        raise UserError(f"eval.tools and eval.respond are for chat models, and do not fit the task {config.task}.")
    check_threshold(task)
    catalog.load_normalizer(config)
    check_trackers(config.trackers)


def check_threshold(task: Task) -> None:
    if task.config.eval.threshold is not None and not hasattr(task, "thresholds"):
        raise UserError(f"eval.threshold is for classifiers, and does not fit the task {task.config.task}.")


def check_sets(task: Task, config: Config, eval_sets: dict[str, ExampleSet]) -> None:
    """The config may name only the columns, sets and groups that the data has."""
    columns = {column for data in eval_sets.values() for column in data.summary.columns}
    groups: dict[str, set[str | None]] = {column: set() for column in config.eval.group_by}
    for data in eval_sets.values():
        for column, values in data.summary.groups.items():
            groups.setdefault(column, set()).update(values)
    for column, found in groups.items():
        if eval_sets and found <= {None} and simplify(column) not in map(simplify, columns):
            raise UserError(
                f"eval.group_by: no set has a column '{column}'. They have {choices(column, sorted(columns))}"
            )
    for column in config.eval.keep_columns if eval_sets else []:
        if not {simplify(column), simplify(column.partition(".")[0])} & set(map(simplify, columns)):
            raise UserError(
                f"eval.keep_columns: no set has a column '{column}'. They have {choices(column, sorted(columns))}"
            )
    streamed = any(data.source.streamed for data in eval_sets.values())  # Its later rows may bring more values.
    for selector in config.eval.metrics_for:
        set_name, group = parse_selector(selector)
        if set_name is not None and set_name not in eval_sets:
            raise UserError(
                f"eval.metrics_for: no set is named '{set_name}'. The sets are {choices(set_name, eval_sets)}"
            )
        for column, value in group.items():
            if column not in groups:
                raise UserError(f"eval.metrics_for: '{selector}' needs '{column}' in eval.group_by.")
            if value not in groups[column] and not streamed:
                known = choices(str(value), sorted(map(str, groups[column])))
                raise UserError(f"eval.metrics_for: no row has {column}={value}. The values are {known}")
    if "choices" in task.produces and eval_sets and not any(data.summary.questions for data in eval_sets.values()):
        for key in {"accuracy", "accuracy_norm"}.intersection(config.metric_names):
            raise UserError(f"eval.metrics: '{key}' needs rows with `choices`, and no set has any. Try exact_match.")


def check_prompts(task: Task, eval_sets: dict[str, ExampleSet], metrics: dict[str, SetMetrics]) -> None:
    for name, data in eval_sets.items():
        wanted = [key for key, metric in metrics[name].by_key.items() if metric.needs == ("text",)]
        may_have_prompts = data.summary.prompts or data.summary.questions or data.source.streamed
        if wanted and hasattr(task, "generate") and not may_have_prompts:
            raise UserError(
                f"eval.metrics: '{wanted[0]}' compares generated text, but the rows of '{name}' have no prompt to "
                "generate from. Use eval.metrics_for to give it to other sets only."
            )


def find_best_score(
    config: RunConfig, eval_sets: dict[str, ExampleSet], metrics: dict[str, SetMetrics]
) -> BestScore | None:
    valid: dict[str, Metric] = {}
    for name, data in eval_sets.items():
        groups: list[Group] = [{column: value} for column, values in data.summary.groups.items() for value in values]
        for group, (selected, by_key) in product([{}, *groups], metrics[name].rules):
            if any(group.get(column, value) != value for column, value in selected.items()):
                continue
            for key, metric in by_key.items():
                if key != "cut_off" and (_has_answers(data, metric) or not metric.is_built_in or metric.combine):
                    valid[flat_name(name, group, key)] = metric

    losses = [flat_name(name, {}, "loss") for name, data in eval_sets.items() if data.summary.targets]
    answered = [name for name, data in eval_sets.items() if _has_answers(data)]
    if not config.checkpoint.best and answered and not config.earlier_run.get("best_by_loss"):
        name = answered[0]
        if main := _main_metric(metrics[name], eval_sets[name]):
            metric, main = metrics[name].by_key[main], flat_name(name, {}, main)
            return BestScore(
                main, metric.higher_is_better, next(iter(losses), None), None if metric.is_built_in else main
            )
    chosen = config.checkpoint.best or next(iter(losses), None)
    if chosen is None and config.checkpoint.patience:
        raise UserError("checkpoint.patience needs a score to watch. Set data.eval or data.eval_fraction.")
    if chosen is None:
        return None
    own = [name for name, metric in valid.items() if not metric.is_built_in and f"{chosen}_".startswith(f"{name}_")]
    part_of = max(own, key=len, default=None)
    if chosen not in valid and not part_of:
        raise UserError(f"checkpoint.best: no score is named '{chosen}'. The keys are {choices(chosen, sorted(valid))}")
    return BestScore(chosen, valid[chosen if chosen in valid else str(part_of)].higher_is_better, part_of=part_of)


def _has_answers(data: ExampleSet, metric: Metric | None = None) -> bool:
    """An answer may be no target, as an episode's, and then serves only the metrics on text."""
    summary, takes_text = data.summary, metric is None or "text" in metric.needs
    return bool(summary.targets) or (takes_text and summary.rows > summary.unlabelled)


def _main_metric(metrics: SetMetrics, data: ExampleSet) -> str | None:
    """The first that judges the model's output, as for a report's headline."""
    for key, metric in metrics.of_group({}).items():
        needs_a_prompt = metric.needs == ("text",) and data.summary.questions and not data.summary.prompts
        if judges_output(key, metric) and not needs_a_prompt:
            return key
    return None


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"trackers: unknown tracker '{name}'. They are {choices(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"trackers: {name} is not installed. Install it with: pip install {name}")
