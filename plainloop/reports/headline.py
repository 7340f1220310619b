"""The answer in a few words, the one sentence that it rests on, and its caveats. It claims only what was tested."""

import time
from dataclasses import dataclass, field

from plainloop.console import counted
from plainloop.reports.verdict import MIN_ROWS, Comparison, Findings
from plainloop.reports.words import interval, label, listed, number, size

FEW_ROWS = 50


@dataclass
class Headline:
    title: str
    sentence: str
    caveats: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return " ".join([f"{self.title}.", self.sentence, *self.caveats])


def headline(findings: Findings) -> Headline:
    if findings.ranking:
        return _of_a_ranking(findings)
    said = _of_training(findings, findings.main) if findings.main else _of_scores(findings)
    _compare_with_chance(findings, said)
    if findings.main:
        said.caveats += _on_the_models(findings, findings.main)
    if findings.run and findings.run.is_unfinished and findings.run.facts["total_steps"]:
        said.title += f", so far ({findings.run.progress})"
        said.caveats.append(f"The run had not finished when this was written, at {_now()}.")
    return said


def _now() -> str:
    return time.strftime("%H:%M %Z on %Y-%m-%d")


def _moved(change: Comparison) -> str:
    return f"went from {number(change.before)} to {number(change.after)} ({size(change)})"


def _of_training(findings: Findings, change: Comparison) -> Headline:
    first, last = change.steps
    sentence = f"{label(change.key)} {_moved(change)} " + (
        f"between steps {first} and {last}." if first else f"at step {last}."
    )
    if change.verdict == "unchanged":
        sentence = f"{label(change.key)} is {number(change.after)}, as it was at step {first}."
    others = [c for c in findings.beside if c.verdict in ("better", "worse") and not c.is_slight]
    against = [c for c in others if c.verdict != change.verdict or change.is_slight][:2]
    said = Headline(_title(findings, change, against), sentence)

    _allow_for_cuts(findings, change, said)
    if first == 0 and findings.run and findings.run.facts.get("new_head"):
        said.title += ", from an untrained head" if said.title == "Training helped" else ""
        said.caveats.append("The head was new and random at step 0, so that step is easy to beat.")
    if change.verdict == "not tested":
        said.caveats.append("This metric has no interval, so that may be chance.")
    elif change.verdict == "unclear" and not change.is_slight:
        said.caveats.append(f"With {counted(change.rows, 'row')}, the change in {change.metric} may be chance.")
    elif change.rows < FEW_ROWS:
        said.caveats.append(f"That is on only {counted(change.rows, 'row')}.")
    said.caveats += [f"{c.metric} got {c.verdict}: it {_moved(c)}." for c in against]
    return said


def _title(findings: Findings, change: Comparison, against: list[Comparison]) -> str:
    if change.verdict == "unchanged":
        another_moved = any(c.verdict != "unchanged" for c in findings.beside)  # Even if too little to test.
        return f"{change.metric} did not move" if another_moved else "Training changed nothing"
    if change.verdict == "too few rows":
        return "Too few rows to tell"
    if change.verdict == "not tested":
        return f"The change in {change.metric} cannot be tested"
    if change.is_slight:
        return f"{change.metric} barely moved" if against else "Training changed almost nothing"
    if change.verdict == "unclear":
        return f"No clear effect on {change.metric}" if against else "No clear effect"
    if against:
        return f"The scores disagree: {change.metric} got {change.verdict}, {against[0].metric} {against[0].verdict}"
    return "Training helped" if change.verdict == "better" else "Training hurt"


def _allow_for_cuts(findings: Findings, change: Comparison, said: Headline) -> None:
    """A cut-off answer scores as a wrong one, so a model that only got briefer would seem to have learnt."""
    if cuts := findings.cuts.get("cut_off"):
        sides = change.runs or [f"step {step}" for step in change.steps]
        place = "for" if change.runs else "at"
        counts = [f"{count} {place} {side}" for count, side in zip(cuts.counts, sides, strict=True) if count]
        said.caveats.append(
            f"Of {counted(cuts.rows, 'answer')}, {listed(counts)} got cut off. {_on_the_rest(cuts.rest)}"
        )
        is_a_claim = change.verdict in ("better", "worse") and not change.is_slight
        if is_a_claim and not (cuts.rest and cuts.rest.verdict == change.verdict):
            what = "winner" if change.runs else "gain" if change.verdict == "better" else "loss"
            said.title = f"No {what} is proven: {cuts.touched} of {counted(cuts.rows, 'answer')} got cut off"
    if cuts := findings.cuts.get("truncated"):
        said.caveats.append(f"{cuts.touched} of {counted(cuts.rows, 'row')} got truncated. {_on_the_rest(cuts.rest)}")
        if cuts.touched >= cuts.rows / 10 and ":" not in said.title:
            said.title += f", with {cuts.touched / cuts.rows:.0%} of the rows truncated"


def _on_the_rest(rest: Comparison | None) -> str:
    if rest is None:
        return "No other row is left to compare."
    figures = f"is {number(rest.before)}, against {number(rest.after)}" if rest.runs else _moved(rest)
    return f"On the {counted(rest.rows, 'other row')}, {rest.metric} {figures}: {rest.verdict}."


def _on_the_models(findings: Findings, change: Comparison) -> list[str]:
    """Which model the page describes, and how the last one differs."""
    if not findings.key:
        return []
    by = "this score" if findings.key == change.key else label(findings.key)
    shown, (last, value, _) = change.steps[1], findings.curves[change.key][-1]
    if findings.best_step == change.steps[0]:
        return [
            f"No step beat step {findings.best_step} by {by}, so best/ holds that step. This page is of step {shown}."
        ]
    if findings.best_step != shown:
        return [f"best/ holds step {findings.best_step}, picked by {by}. This page is of step {shown}."]
    lines = [f"This page is of best/, which holds step {shown}, picked by {by}."]
    if last != shown:
        lines.append(f"At the last evaluation, step {last}, {change.metric} was {number(value)}.")
    return lines


def _compare_with_chance(findings: Findings, said: Headline) -> None:
    """With a model that gives one answer to every row, and with an answer that needs no model."""
    answers, baseline, key = findings.answers, findings.baseline, findings.lead
    if not (answers and key):
        return
    step = findings.main.steps[1] if findings.main else findings.curves[key][-1][0]
    [(value, margin)] = [(value, margin) for at, value, margin in findings.curves[key] if at == step]
    fault = None
    if answers.rows >= MIN_ROWS and answers.one_answer is not None and answers.kind == "tags":
        fault = "The model finds no entity"
        said.caveats.insert(0, f"It tags every word of all {answers.rows} rows O.")
    elif answers.rows >= MIN_ROWS and answers.one_answer is not None:
        fault = "The model gives one answer to everything"
        said.caveats.insert(0, f"It answers {answers.one_answer[:60]!r} for all {answers.rows} rows.")
    elif answers.rows >= MIN_ROWS and baseline and value <= baseline.score + 1e-9:
        fault = f"No better than {baseline.what}"

    if fault:
        said.title = fault if findings.main else f"{said.title}. {fault}"
    elif baseline and value - margin <= baseline.score and "is proven" not in said.title:
        is_good_news = not findings.main or (findings.main.verdict == "better" and not findings.main.is_slight)
        said.title += f", {'but' if is_good_news else 'and'} it is not clearly better than {baseline.what}"
    if baseline:
        said.caveats.append(f"The chance level, from {baseline.what}, is {number(baseline.score)}.")


def _of_scores(findings: Findings) -> Headline:
    run, key = findings.run, findings.lead
    if key is None or key not in findings.curves:
        losses = [line["loss"] for line in run.log if line["split"] == "train"] if run else []
        trained = [f"The training loss went from {number(losses[0])} to {number(losses[-1])}."] if losses else []
        return Headline("No scores", "No rows with answers have been evaluated, as data.eval names none.", trained)
    step, value, _ = findings.curves[key][-1]
    span = interval(findings, key)
    sentence = f"Over {counted(findings.sizes[key], 'row')}" + (f", with a 95% interval of {span}." if span else ".")
    said = Headline(f"{label(key)}: {number(value)}", sentence)
    if run and run.facts["total_steps"]:
        said.caveats.append(f"That is at step {step}, the only one evaluated so far.")
    return said


def _of_a_ranking(findings: Findings) -> Headline:
    said = _of_seeds(findings) if len(findings.ranking) == 1 else _winner(findings)
    if findings.baseline:
        said.caveats.append(f"The chance level, from {findings.baseline.what}, is {number(findings.baseline.score)}.")
    unfinished = [s.name for s in findings.ranking if any(run.is_unfinished for run in s.runs or [s.run])]
    if unfinished:
        said.title += f", but {listed(unfinished)} {'have' if unfinished[1:] else 'has'} not finished"
        said.caveats.append(f"An unfinished run stands at its latest evaluation, as of {_now()}.")
    return said


def _of_seeds(findings: Findings) -> Headline:
    [entry] = findings.ranking
    name = label(findings.key) if findings.key else "The score"
    return Headline(
        f"{len(entry.runs)} seeds: a mean of {number(entry.value)}, with a spread of {number(entry.spread)}",
        "The runs differ only in their seed, so this is the noise, and none wins.",
        [
            f"{name} lies between {number(min(entry.values))} and {number(max(entry.values))}.",
            "The spread is their standard deviation.",
        ],
    )


def _winner(findings: Findings) -> Headline:
    winner, *others = findings.ranking
    behind = [(other.name, other.behind) for other in others if other.behind]
    close, second = [name for name, change in behind if change.verdict != "worse"], behind[0][1]
    sentence = f"{label(second.key)} is {number(winner.value)} for {winner.name}"
    if all(change.verdict == "unchanged" for _, change in behind):
        return Headline("The runs score the same", f"{sentence}, as for {listed(close)}.")
    against = f", against {number(second.after)} for {others[0].name} ({size(second.turned())})."
    sentence += f", as for {others[0].name}." if second.verdict == "unchanged" else against
    said = Headline(f"{winner.name} wins" + (", by very little" if second.is_slight else ""), sentence)
    if close:
        said.title = "No clear winner" if len(close) == len(others) else f"{winner.name} leads, but not alone"
        tested = f"these {counted(second.rows, 'row')}" + (" and these seeds" if findings.has_seeds else "")
        said.caveats.append(f"On {tested}, {listed(close)} cannot be told from it.")
    _allow_for_cuts(findings, second, said)
    if findings.has_seeds:
        said.caveats.append("These are means over seeds, and the verdict allows for both the rows and the seeds.")
    return said
