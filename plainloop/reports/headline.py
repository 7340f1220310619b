"""The answer in a few words, and the sentences that it rests on. It claims only what was tested."""

import time

from plainloop.console import counted
from plainloop.reports.verdict import MIN_ROWS, Comparison, Findings
from plainloop.reports.words import interval, label, listed, number, size


def headline(findings: Findings) -> tuple[str, str]:
    if findings.ranking:
        return _of_a_ranking(findings)
    title, sentences = _of_training(findings, findings.main) if findings.main else _of_scores(findings)
    if fault := _without_a_model(findings):
        title = fault[0] if findings.main else f"{title}. {fault[0]}"
        sentences += " " + fault[1]
    elif findings.baseline and findings.lead:
        what, score = findings.baseline.what, findings.baseline.score
        step = findings.main.steps[1] if findings.main else findings.curves[findings.lead][-1][0]
        [lowest] = [value - margin for at, value, margin in findings.curves[findings.lead] if at == step]
        if lowest <= score:
            is_good_news = not findings.main or (findings.main.verdict == "better" and not findings.main.is_slight)
            title += f", {'but' if is_good_news else 'and'} it is not clearly better than {what}"
            sentences += f" {what.capitalize()} gets {number(score)}."
    if findings.main and findings.key:
        sentences += _on_best(findings, findings.main)
    if findings.run and findings.run.is_unfinished and findings.run.facts["total_steps"]:
        title += f", so far ({findings.run.progress})"
        sentences += f" The run had not finished when this was written, at {_now()}."
    return title, sentences


def _now() -> str:
    return time.strftime("%H:%M %Z on %Y-%m-%d")


def _of_training(findings: Findings, change: Comparison) -> tuple[str, str]:
    (first, last), (latest, value, _) = change.steps, findings.curves[change.key][-1]
    moved = f"{label(change.key)} went from {number(change.before)} to {number(change.after)} ({size(change)})"
    moved += f" between steps {first} and {last}" if first else f" at step {last}"
    moved += ", its best." if change.key == findings.key and findings.best_step == last else "."
    if latest != last:
        moved += f" At step {latest} it was {number(value)}."
    others = [c for c in findings.beside if c.verdict in ("better", "worse") and not c.is_slight]
    against = [c for c in others if c.verdict != change.verdict or change.is_slight]
    if change.verdict == "unchanged":
        moved = f"{label(change.key)} is {number(change.after)}, as it was at step {first}."
    moved += "".join(
        f" But {c.metric} went from {number(c.before)} to {number(c.after)} ({size(c)})." for c in against[:2]
    )
    though = f", though {against[0].metric} got {against[0].verdict}" if against else ""

    if change.verdict == "unchanged":
        another_moved = any(c.verdict != "unchanged" for c in findings.beside)  # Even if too little to test.
        return f"{change.metric} did not move{though}" if another_moved else "Training changed nothing", moved
    if change.verdict == "too few rows":
        return "Too few rows to tell", f"{moved} That is on only {counted(change.rows, 'row')}."
    if change.verdict == "not tested":
        direction = "rose" if change.difference > 0 else "fell"
        return f"{change.metric} {direction}", f"{moved} This metric has no interval, so that may be chance."
    if change.is_slight:
        return f"{change.metric} barely moved{though}" if against else "Training changed almost nothing", moved
    if change.verdict == "unclear":
        title = f"No clear effect on {change.metric}{though}" if against else "No clear effect"
        return title, f"{moved} With {change.rows} rows, the change in {change.metric} may be chance."
    if against:
        return (
            f"The scores disagree: {change.metric} got {change.verdict}, {against[0].metric} {against[0].verdict}",
            moved,
        )
    return "Training helped" if change.verdict == "better" else "Training hurt", moved


def _on_best(findings: Findings, change: Comparison) -> str:
    by = "this score" if findings.key == change.key else label(findings.key or change.key)
    if findings.best_step == change.steps[0]:
        return f" No step beat step {findings.best_step} by {by}, so best/ holds that step."
    return f" best/ holds step {findings.best_step}, picked by {by}."


def _without_a_model(findings: Findings) -> tuple[str, str] | None:
    """If the model gives one answer to every row, or does no better than one that would."""
    answers, baseline, key = findings.answers, findings.baseline, findings.lead
    if not (answers and key and answers.rows >= MIN_ROWS):
        return None
    value = findings.main.after if findings.main else findings.curves[key][-1][1]
    is_no_better = baseline is not None and value <= baseline.score + 1e-9
    compared = f" no better than {baseline.what}, which gets {number(baseline.score)}." if baseline else ""
    if answers.one_answer is not None and answers.kind == "tags":
        return "The model finds no entity", f"It tags every word of all {answers.rows} rows O."
    if answers.one_answer is not None:
        said = f"It answers {answers.one_answer[:60]!r} for all {answers.rows} rows"
        return "The model gives one answer to everything", said + (f", and does{compared}" if is_no_better else ".")
    if baseline and is_no_better:
        return f"No better than {baseline.what}", f"Such a guess gets {number(baseline.score)}."
    return None


def _of_scores(findings: Findings) -> tuple[str, str]:
    run, key = findings.run, findings.lead
    if key is None or key not in findings.curves:
        losses = [line["loss"] for line in run.log if line["split"] == "train"] if run else []
        trained = f"The training loss went from {number(losses[0])} to {number(losses[-1])}. " if losses else ""
        return "No scores", trained + "No rows with answers have been evaluated. data.eval names such rows."
    step, value, _ = findings.curves[key][-1]
    span = interval(findings, key)
    sentence = f"Over {counted(findings.sizes[key], 'row')}" + (f", with a 95% interval of {span}." if span else ".")
    if run and run.facts["total_steps"]:
        sentence += f" That is at step {step}, the only one evaluated so far."
    return f"{label(key)}: {number(value)}", sentence


def _of_a_ranking(findings: Findings) -> tuple[str, str]:
    title, sentences = _of_seeds(findings) if len(findings.ranking) == 1 else _winner(findings)
    unfinished = [s.name for s in findings.ranking if any(run.is_unfinished for run in s.runs or [s.run])]
    if unfinished:
        title += f", but {listed(unfinished)} {'have' if unfinished[1:] else 'has'} not finished"
        sentences += f" An unfinished run stands at its latest evaluation, as of {_now()}."
    return title, sentences


def _of_seeds(findings: Findings) -> tuple[str, str]:
    [entry] = findings.ranking
    name = label(findings.key) if findings.key else "The score"
    return (
        f"{len(entry.runs)} seeds: a mean of {number(entry.value)}, with a spread of {number(entry.spread)}",
        f"The runs differ only in their seed, so this is the noise, and none wins. {name} lies between "
        f"{number(min(entry.values))} and {number(max(entry.values))}. The spread is their standard deviation.",
    )


def _winner(findings: Findings) -> tuple[str, str]:
    winner, *others = findings.ranking
    behind = [(other.name, other.behind) for other in others if other.behind]
    close, second = [name for name, change in behind if change.verdict != "worse"], behind[0][1]
    sentence = f"{label(second.key)} is {number(winner.value)} for {winner.name}"
    if all(change.verdict == "unchanged" for _, change in behind):
        return "The runs score the same", f"{sentence}, as for {listed(close)}."
    against = f", against {number(second.after)} for {others[0].name} ({size(second.turned())})."
    sentence += f", as for {others[0].name}." if second.verdict == "unchanged" else against
    if findings.has_seeds:
        sentence += " These are means over seeds, and the verdict allows for both the rows and the seeds."
    if not close:
        return f"{winner.name} wins" + (", by very little" if second.is_slight else ""), sentence
    title = "No clear winner" if len(close) == len(others) else f"{winner.name} leads, but not alone"
    tested = f"these {second.rows} rows" + (" and these seeds" if findings.has_seeds else "")
    return title, f"{sentence} On {tested}, {listed(close)} cannot be told from it."
