"""Findings in sentences, for the page and the terminal alike. The wording follows the size of a change."""

import math

from console import counted, group_name
from metrics.base import SHARE
from reporting.verdict import Comparison, Findings, Key

_MOST_NAMED = 6


def number(value: float, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value:{sign}.4f}" if abs(value) < 1000 else f"{value:{sign}.4g}"


def label(key: Key) -> str:
    set_name, place, metric = key
    return f"{metric} on {set_name}" + (f" ({group_name(dict([place]))})" if place else "")


def size(change: Comparison) -> str:
    if change.bounds == SHARE:
        return f"{100 * change.difference:+.1f} points"
    relative = change.difference / change.before if change.before > 0 else math.inf
    decimals = 1 if abs(relative) >= 0.001 else 2
    return f"{relative:+.{decimals}%}" if abs(relative) < 10 else number(change.difference, "+")


def verdict(change: Comparison) -> str:
    has_moved = change.verdict in ("better", "worse")
    return f"slightly {change.verdict}" if has_moved and change.is_slight else change.verdict


def interval(findings: Findings, key: Key) -> str:
    """Of a score's latest value."""
    (_, value, margin), (low, high) = findings.curves[key][-1], findings.bounds[key[0], key[2]]
    return f"{number(max(low, value - margin))} to {number(min(high, value + margin))}" if margin > 0 else ""


def _listed(names: list[str]) -> str:
    names = names if len(names) <= _MOST_NAMED else [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def headline(findings: Findings) -> tuple[str, str]:
    """The answer in a few words, and the sentence that it rests on."""
    if findings.ranking:
        return _winner(findings)
    if not (change := findings.main):
        return _scores_alone(findings)
    moved = f"{label(change.key)} went from {number(change.before)} to {number(change.after)} ({size(change)})"
    (first, last), (latest, value, _) = change.steps, findings.curves[change.key][-1]
    since = f" between steps {first} and {last}." if first else f" at step {last}."
    if findings.best_step == first:
        since += f" No step beat step {first}."
    else:
        since = since.removesuffix(".") + ", its best."
        since += f" At step {latest} it was {number(value)}." if latest != last else ""
    others_moved = any(c.verdict in ("better", "worse") and not c.is_slight for c in findings.overall)
    if change.verdict == "unchanged":
        return (
            f"{change.metric} did not move" if others_moved else "Training changed nothing",
            f"{label(change.key)} is {number(change.after)}, as it was at step {first}.",
        )
    if change.verdict == "too few rows":
        return "Too few rows to tell", f"{moved}{since} That is on only {counted(change.rows, 'row')}."
    if change.is_slight:
        return f"{change.metric} barely moved" if others_moved else "Training changed almost nothing", moved + since
    if change.verdict == "unclear":
        return "No clear effect", f"{moved}{since} With {change.rows} rows, that may be chance."
    return "Training helped" if change.verdict == "better" else "Training hurt", moved + since


def _scores_alone(findings: Findings) -> tuple[str, str]:
    run, keys = findings.run, [key for key in findings.curves if not key[1] and key[2] != "cut_off"]
    keys.sort(key=lambda key: key[2] in ("loss", "perplexity", "token_accuracy", "top5_accuracy"))
    if not keys:
        losses = [line["loss"] for line in run.log if line["split"] == "train"] if run else []
        trained = f"The training loss went from {number(losses[0])} to {number(losses[-1])}. " if losses else ""
        return "No scores", trained + "No rows with answers have been evaluated. data.eval names such rows."
    key = findings.key if findings.key in findings.curves and run and run.config.checkpoint.best else keys[0]
    step, value, _ = findings.curves[key][-1]
    span = interval(findings, key)
    sentence = f"Over {counted(findings.sizes[key], 'row')}" + (f", with a 95% interval of {span}." if span else ".")
    if run and run.facts["total_steps"]:
        sentence += f" That is at step {step}, the only one evaluated so far."
    return f"{label(key)}: {number(value)}", sentence


def _winner(findings: Findings) -> tuple[str, str]:
    winner, *others = findings.ranking
    behind = [(other.name, other.behind) for other in others if other.behind]
    close, second = [name for name, change in behind if change.verdict != "worse"], behind[0][1]
    sentence = f"{label(second.key)} is {number(winner.value)} for {winner.name}"
    if all(change.verdict == "unchanged" for _, change in behind):
        return "The runs score the same", f"{sentence}, as for {_listed(close)}."
    against = f", against {number(second.after)} for {others[0].name} ({size(second.turned())})."
    sentence += f", as for {others[0].name}." if second.verdict == "unchanged" else against
    if not close:
        return f"{winner.name} wins" + ", by very little" * second.is_slight, sentence
    title = "No clear winner" if len(close) == len(others) else f"{winner.name} leads, but not alone"
    return title, f"{sentence} On these {second.rows} rows, {_listed(close)} cannot be told from it."


def setbacks(findings: Findings) -> list[Comparison]:
    """The sets and groups that training made worse, or where another run beats the winner. Each is listed once."""
    worse = [c for c in findings.latest if c.verdict == "worse" and c.metric != "cut_off"]
    worse = [c for c in worse if c.metric != "perplexity" and not (findings.main and c is findings.main)]
    worse.sort(key=lambda c: (bool(c.group), -abs(c.difference) / (1 if c.bounds == SHARE else abs(c.before) or 1)))
    largest: dict[Key, Comparison] = {}
    for change in worse:
        largest.setdefault(change.key, change)
    return list(largest.values())


def setback(change: Comparison) -> str:
    where = ", ".join(filter(None, [change.set, group_name(change.group)]))
    before, after = number(change.before), number(change.after)
    moved = f"is {after}, against {before} for {change.runs[0]}" if change.runs else f"went from {before} to {after}"
    return f"{where}: {change.metric} {moved} ({size(change)}, {counted(change.rows, 'row')})"


def missed_classes(findings: Findings) -> list[str]:
    sentences = []
    for name, table in findings.classes.items():
        never_said = [row.name for row in table.missed if not row.predicted]
        never_right = [row.name for row in table.missed if row.predicted]
        for names, what in ((never_said, "predicted"), (never_right, "right")):
            sentences += [f"{name}: {_listed(names)} {'are' if names[1:] else 'is'} never {what}"] if names else []
    return sentences
