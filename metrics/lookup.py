"""From the names in a config to metrics. A new built-in metric gets its name here."""

import re
from collections.abc import Callable
from functools import cache

from plainloop.config import RunConfig
from plainloop.errors import UserError, choices
from plainloop.evaluation.catalog import load_metric
from plainloop.evaluation.metric import Metric, ratio
from plainloop.imports import require
from plainloop.record import Record

from . import labels, text, thresholds, tokens
from .normalizers import load_normalizer, squad
from .samples import majority_vote, pass_at
from .sums import weighted_sum, weights_of

_ROUGES = ("rouge1", "rouge2", "rougeL")
_FIXED = {  # Those that no key of the config changes.
    "loss": tokens.loss,
    "perplexity": tokens.perplexity,
    "bits_per_byte": tokens.bits_per_byte,
    "token_accuracy": tokens.token_accuracy,
    "top5_accuracy": tokens.top5_accuracy,
    "accuracy": labels.accuracy,
    "f1": labels.f1,
    "precision": labels.precision,
    "recall": labels.recall,
    "entity_f1": labels.entity_f1,
    "accuracy_norm": labels.accuracy_norm,
    "auroc": thresholds.auroc,
    "average_precision": thresholds.average_precision,
    "bleu": text.bleu,
    "chrf": text.chrf,
    "cut_off": text.cut_off,
    **{name: text.rouge(name) for name in _ROUGES},
}


def find_metrics(names: list[str], config: RunConfig) -> dict[str, Metric]:
    """The metrics that these names stand for, under the keys they are logged with."""
    known = _FIXED | _configured(config)
    found: dict[str, Metric] = {}
    for name in names:
        if name == "same_maths":
            require("math_verify", "The metric same_maths")
        if name in known:
            found[name] = known[name]
        elif name == "rouge":
            found |= {key: known[key] for key in _ROUGES}
        elif name == "reward" and "reward" in config.task_options:
            weights = weights_of(config.task_options["reward"])
            parts = find_metrics([part for part in weights if part != name], config)
            found[name] = weighted_sum(parts, list(weights.values()))
        elif match := re.fullmatch(r"pass_at_([1-9]\d*)", name):
            if int(match[1]) > (samples := config.eval.generate.samples):
                raise UserError(
                    f"eval.metrics: {name} needs {match[1]} samples, and eval.generate.samples is {samples}."
                )
            found[name] = pass_at(int(match[1]), _judge_by(known["exact_match"]))
        elif "." in name:
            key, metric = load_metric(name, names, config)
            found[key] = metric
        else:
            valid = choices(name, [*known, "rouge"])
            raise UserError(f"eval.metrics: unknown metric '{name}'. Use my_module.my_metric or one of: {valid}")
    return found


def _configured(config: RunConfig) -> dict[str, Metric]:
    """Those that follow the normalizer and the answer's pattern."""
    normalizer = cache(lambda: load_normalizer(config))  # Whisper's must be downloaded, so only if it is used.

    def normalize(value: str) -> str:
        return normalizer()(value)

    pattern, which = config.eval.answer_pattern, config.eval.answer_match
    exact_match = text.exact_match(normalize, pattern, which)
    return {
        "exact_match": exact_match,
        "same_maths": text.same_maths(pattern, which),
        "token_f1": text.token_f1(squad if config.eval.normalizer in (None, "none") else normalize),
        "pass_at_1": pass_at(1, _judge_by(exact_match)),
        "majority_vote": majority_vote(text.extractor(normalize, pattern, which), _judge_by(exact_match)),
        "wer": text.error_rate(normalize, characters=False),
        "cer": text.error_rate(normalize, characters=True),
    }


def _judge_by(metric: Metric) -> Callable[[Record], float]:
    return lambda record: ratio(metric.count(record) or {})
