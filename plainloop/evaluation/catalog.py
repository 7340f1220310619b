"""Metrics by name, and which of them apply to which rows."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from plainloop.config import RunConfig
from plainloop.errors import UserError
from plainloop.evaluation.metric import Metric, averaged, count_per_token
from plainloop.evaluation.results import Group
from plainloop.imports import import_named
from plainloop.text import tidy

_RESERVED_KEYS = (
    "loss",
    "cut_off",
    "step",
    "split",
    "set",
    "group",
    "examples",
    "tokens",
    "seconds",
    "episodes",
    "unjudged",
)


@dataclass(frozen=True)
class Catalog:
    """The built-in metrics. They are in metrics/, which this package never imports, so the scripts pass them down."""

    find_metrics: Callable[[list[str], RunConfig], dict[str, Metric]]  # By the keys that they are logged with.
    load_normalizer: Callable[[RunConfig], Callable[[str], str]]


def load_metric(name: str, others: list[str], config: RunConfig) -> tuple[str, Metric]:
    """A user's my_module.my_metric, and its key, which none of the `others` may have."""
    metric, key = import_named(name, "eval.metrics", config.given), name.rpartition(".")[2]
    if not (isinstance(metric, Metric) or callable(metric)):
        raise UserError(f"eval.metrics: '{name}' must be a function of one record, or a Metric.")
    if key in _RESERVED_KEYS or any(other != name and other.rpartition(".")[2] == key for other in others):
        raise UserError(f"eval.metrics: '{name}' would be logged as '{key}', which is taken. Rename it.")
    if not isinstance(metric, Metric):
        _check_takes_a_record(name, metric)
        metric = averaged(metric)
    if metric.reduction:
        metric = replace(metric, count=partial(count_per_token, key))
    return key, replace(metric, is_built_in=False)


def _check_takes_a_record(name: str, function: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(function)
        [first] = signature.bind(None).arguments
    except ValueError:  # It has no signature.
        return
    except TypeError:
        first = None
    if first in (None, "prompts", "completions"):
        raise UserError(
            f"eval.metrics: '{name}' takes {signature}. Here, a metric or a reward takes one record, and returns a "
            "number. The text is record.prediction, and the columns are in record.row. See docs/rewards.md."
        )


def parse_selector(selector: str) -> tuple[str | None, Group]:
    """A key of eval.metrics_for, as the set and the group that it selects."""
    path, is_group, value = selector.partition("=")
    if not is_group:
        return selector, {}
    set_name, _, column = path.rpartition("/")
    return set_name or None, {column: tidy(value)}


class SetMetrics:
    """The metrics of one evaluation set."""

    def __init__(self, config: RunConfig, set_name: str, catalog: Catalog, has_prompts: bool = False) -> None:
        """`has_prompts` says that text can be generated for the set's rows."""
        self.set_name, self.has_prompts = set_name, has_prompts
        self.concurrency = config.eval.concurrency
        reward = config.task_options.get("reward", [])  # A judge may fail on a row now and then.
        rewards = reward if isinstance(reward, list | dict) else [reward]
        self.rewards = {str(name).rpartition(".")[2] for name in rewards}
        rules: list[tuple[Group, list[str]]] = [({}, ["loss", *(config.eval.metrics or []), "cut_off"])]
        for selector, names in config.eval.metrics_for.items():
            selected_set, group = parse_selector(selector)
            if selected_set in (None, set_name):
                rules.append((group, names))
        self.rules = [(group, catalog.find_metrics(names, config)) for group, names in rules]
        self.by_key = catalog.find_metrics([name for _, names in rules for name in names], config)
        self.reductions = {key: metric.reduction for key, metric in self.by_key.items() if metric.reduction}
        # Only the first match of the answer's pattern counts, so a text with several different ones gets a note.
        self.first_match_of = config.eval.answer_pattern if config.eval.answer_match == "first" else None
        self.normalize = catalog.load_normalizer(config) if self.first_match_of else str

    def key_of_part(self, key: str, name: str) -> str:
        """For a metric that gives a dict."""
        if (own := f"{key}_{name}") in self.by_key or own in _RESERVED_KEYS:
            raise UserError(f"The metric '{key}' gives '{name}', which would be logged as '{own}'. That is taken.")
        return own

    def with_parts(self, logged: Iterable[str]) -> dict[str, Metric]:
        """All metrics, and after one of the user's own, those of the `logged` keys that are its parts."""
        others = [key for key in logged if key not in self.by_key and key not in _RESERVED_KEYS]
        found: dict[str, Metric] = {}
        for key, metric in self.by_key.items():
            parts = [] if metric.is_built_in else [other for other in others if other.startswith(f"{key}_")]
            found |= dict.fromkeys([key, *parts], metric)
        return found

    def of_group(self, group: Group) -> dict[str, Metric]:
        found: dict[str, Metric] = {}
        for selected, metrics in self.rules:
            if selected.items() <= group.items():
                found |= metrics
        return found

    def need_text(self, group: Group) -> bool:
        for metric in self.of_group(group).values():
            if "text" in metric.needs or metric.combine or (metric.reads_text and not metric.is_built_in):
                return True
        return False
