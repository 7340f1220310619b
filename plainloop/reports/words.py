"""Findings in sentences, for the page and the terminal alike. The wording follows the size of a change."""

import math

from plainloop.console import counted, group_name
from plainloop.evaluation.metric import SHARE
from plainloop.reports.verdict import MIN_ROWS, Comparison, Findings, Key

_MOST_NAMED = 6
MEANINGS = {
    "cut_off": "the share of texts that max_new_tokens ended",
    "accuracy_norm": "by each choice's log-likelihood per character",
    "f1": "macro: the mean over classes",
    "entity_f1": "micro: over all entities, matched exactly",
    "token_f1": "of the words shared with the best reference",
    "token_accuracy": "on the tokens of the row's own answer",
}


def number(value: float, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value:{sign}.4f}" if abs(value) < 1000 else f"{value:{sign}.4g}"


def amount(count: float) -> str:
    """A count, or a mean of counts."""
    return f"{count:.1f}".removesuffix(".0")


def label(key: Key) -> str:
    set_name, group_key, metric = key
    return f"{metric} on {set_name}" + (f" ({group_name(dict([group_key]))})" if group_key else "")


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


def listed(names: list[str]) -> str:
    names = names if len(names) <= _MOST_NAMED else [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def setbacks(findings: Findings) -> list[Comparison]:
    """The sets and groups that training made worse, or where another run beats the winner. Each is listed once."""
    worse = [c for c in findings.described if c.verdict == "worse" and c.metric != "cut_off"]
    worse = [c for c in worse if c.metric != "perplexity"]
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
        never_right = [row.name for row in table.missed if row.predicted and not row.hits]
        for names, what in ((never_said, "predicted"), (never_right, "right")):
            sentences += [f"{name}: {listed(names)} {'are' if names[1:] else 'is'} never {what}"] if names else []
        seldom = sorted((row for row in table.missed if row.hits), key=lambda row: -row.true)
        sentences += [
            f"{name}: {row.name} is found in only {amount(row.hits)} of its {row.true} {table.unit}"
            for row in seldom[:3]
        ]
        sentences += (
            [f"{name}: the recall is 0.2 or less for {listed([row.name for row in seldom[3:]])}"] if seldom[3:] else []
        )
    return sentences


def fallen_classes(findings: Findings) -> list[str]:
    sentences = []
    for name, table in findings.classes.items():
        for row in (row for row in table.rows if row.fell):
            if findings.ranking:
                change = (
                    f"gets {amount(row.hits)} of {row.true} right, against {amount(row.hits_there)} for {row.against}"
                )
            else:
                change = f"fell from {row.hits_there} of {row.true} right to {row.hits or 'none'}"
            if not findings.ranking and findings.run and findings.run.facts.get("new_head"):
                is_from_step_0 = findings.run.steps[name][0] == 0
                change += ", from a random head at step 0" * is_from_step_0
            sentences.append(f"{name}: {row.name} {change}")
    return sentences


def tested(findings: Findings) -> str:
    """What a claim that nothing got worse rests on."""
    changes = [c for c in findings.described if c.metric != "cut_off"]
    judged = [c for c in changes if c.verdict not in ("too few rows", "not tested") and c.rows >= MIN_ROWS]
    if not judged:
        return ""
    metrics, sets = (list(dict.fromkeys(getattr(c, part) for c in judged)) for part in ("metric", "set"))
    groups = {c.key[:2] for c in judged if c.group}
    parts = [f"{listed(metrics)} on {listed(sets)}"]
    parts += [f"the same in {counted(len(groups), 'group')}"] if groups else []
    classes = len(findings.tested_classes)
    if classes:
        parts.append("the recall of 1 class" if classes == 1 else f"the recall of {classes} classes")
    small = len({c.key[:2] for c in changes if c.group} - groups)
    small += sum(0 < row.true < MIN_ROWS for table in findings.classes.values() for row in table.rows)
    untested = f" {small} of the groups and classes had too few rows to test." if small else ""
    return f"Tested were {'; '.join(parts)}.{untested}"
