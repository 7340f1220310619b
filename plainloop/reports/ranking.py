"""Several runs on the same rows: which is best at its latest evaluation, and which cannot be told from it."""

import copy
import json
import math
from functools import cache, partial
from statistics import fmean
from typing import Any

from scipy import stats

from plainloop.errors import UserError, choices
from plainloop.hashes import digest
from plainloop.privacy import without_folders
from plainloop.reports.baselines import Answers
from plainloop.reports.bootstrap import MAX_BLOCKS, Column, Estimate, read_columns
from plainloop.reports.classes import ClassTable, Tally, pooled_table
from plainloop.reports.cuts import CutRows
from plainloop.reports.runs import Run
from plainloop.reports.seeds import UNTESTED, entries_of, entry_names, mean_of, standard_error
from plainloop.reports.verdict import DRAWS, MIN_ROWS, Comparison, Findings, Key, SetRows, Standing, find_cuts, name_of
from plainloop.source_code import changed_code


def rank_runs(runs: list[Run], by: str | None = None) -> Findings:
    """Every entry is compared with the winner. Of two, the first is always `before`."""
    findings, settings, run_names = Findings(), _differences(runs), _names(runs)
    entries = entries_of(runs, settings)
    names = entry_names(entries, run_names)
    sets = [_SharedSet(runs, run_names, name, findings.notes) for name in _shared_sets(runs, findings.notes)]
    findings.lead = findings.key = key = _ranked_by(runs, sets, by, findings.notes)
    [deciding] = [shared for shared in sets if shared.name == key[0]]
    values, sign = deciding.values(key), -1 if deciding.metrics[key[2]].higher_is_better else 1

    standings = []
    for entry, name in zip(entries, names, strict=True):
        shown = dict(settings[entry[0]])
        if "seed" in shown:
            shown["seed"] = ", ".join(settings[index]["seed"] for index in entry)
        own = [values[index] for index in entry]
        standings.append(Standing(name, runs[entry[0]], fmean(own), shown, None, [runs[n] for n in entry], own))
        standings[-1].names = [run_names[index] for index in entry]
    order = sorted(range(len(entries)), key=lambda n: (math.isnan(standings[n].value), sign * standings[n].value))
    winner, *others = order
    findings.ranking, findings.run = [standings[n] for n in order], standings[winner].run
    tail = _tail(len(entries), min(len(deciding.rows.members[key[1]]), MAX_BLOCKS))

    def behind(other: int, left_out: set[int]) -> Comparison | None:
        found = deciding.without(left_out).compare(entries, names, (winner, other), [key[2]], only=key[1])
        for change in found:
            change.judge(_tail(len(entries), round(change.with_seeds[1]) + 1) if change.with_seeds else tail)
        return next(iter(found), None)

    for other in others:
        for shared in sets:
            pair = (0, 1) if len(entries) == 2 else (other, winner)
            findings.comparisons += shared.compare(entries, names, pair, shared.metrics)
        standings[other].behind = behind(other, set())
    if others:
        sides = [[deciding.cuts[index] for index in entries[side]] for side in (winner, others[0])]
        compared = deciding.rows.resamplers(*(columns[key[2]] for columns in deciding.columns))[key[1]].rows
        findings.cuts = find_cuts(key[2], deciding.metrics[key[2]], sides, compared, partial(behind, others[0]))
    if not key[1]:
        findings.baseline = deciding.answers.baseline(key[2], deciding.metrics[key[2]])
    for shared in sets:
        first, second = (
            [shared.tallies[index] for n in side for index in entries[n]] for side in ([winner], others[:1])
        )
        if table := pooled_table(first, second):
            findings.classes[shared.name] = table
            shared.test_classes(table, entries[winner], {names[other]: entries[other] for other in others})
        for name, metric in shared.metrics.items():
            ends = [columns[name].bounds(metric) for columns in shared.columns]
            findings.bounds[shared.name, name] = max(ends, key=lambda pair: pair[1] - pair[0])
        findings.caveats[shared.name] = _caveats(runs, run_names, shared.name)
    findings.notes += _earlier_bests(findings.ranking, key, sign) + [n for run in runs for n in run.code_notes()]
    if len(entries) == len(runs):
        findings.notes.append(UNTESTED)
    return findings.judge(tail)


@cache
def _tail(runs: int, rows: int) -> float:
    """Tukey's correction. The winner is picked from the results, so in effect every pair of runs is compared."""
    if runs <= 2 or rows < 2:
        return 0.025
    return float(stats.t.sf(stats.studentized_range.isf(0.05, runs, rows - 1) / math.sqrt(2), rows - 1))


class _SharedSet:
    """One set, as each run last evaluated it. `metrics` are those that can fairly be compared."""

    def __init__(self, runs: list[Run], names: list[str], name: str, notes: list[str]) -> None:
        self.name, self.names, self.steps = name, names, [run.steps[name][-1] for run in runs]
        self.rows = SetRows(runs[0], name, self.steps[0])
        for run, label, step in zip(runs[1:], names[1:], self.steps[1:], strict=True):
            if (other := SetRows(run, name, step)).identity != self.rows.identity:
                if name == "heldout" and run.config.data.split_seed != runs[0].config.data.split_seed:
                    raise UserError(
                        f"{names[0]} and {label} held out other rows. Give all runs the same data.split_seed."
                    )
                raise UserError(
                    f"{names[0]} and {label} did not evaluate the same rows of '{name}' ({len(self.rows.members[()])} "
                    f"and {len(other.members[()])} rows). Use the same file, `map`, model.max_length and data.too_long."
                )
            self.rows.members |= other.members
            self.rows.labels.labels |= other.labels.labels
        self._known: dict[Key, list[Estimate]] = {}
        self.tallies = [Tally() for _ in runs]
        self.cuts, self.answers = [CutRows() for _ in runs], Answers()
        lines = [run.predictions(name, step) for run, step in zip(runs, self.steps, strict=True)]
        lines[0] = self.answers.watch(lines[0])
        watched = zip(lines, self.tallies, self.cuts, strict=True)
        self.columns: list[dict[str, Column]] = [
            read_columns(cuts.watch(tally.watch(own))) for own, tally, cuts in watched
        ]
        everywhere = set.intersection(*map(set, self.columns))
        for key in sorted(set.union(*map(set, self.columns)) - everywhere):
            count = sum(key in columns for columns in self.columns)
            notes.append(
                f"{name}: only {'one run has' if count == 1 else f'{count} runs have'} {key} at the last step."
            )
        self.metrics = {key: m for key, m in runs[0].metrics(name).items() if key in everywhere}
        if len({run.facts["vocabulary"] for run in runs}) > 1:
            per_row = {run.config.task for run in runs} <= {"classification", "token_classification"}
            for key, metric in list(self.metrics.items()):
                if (metric.needs == ("tokens",) and key != "bits_per_byte") or (key == "loss" and not per_row):
                    notes.append(f"{name}: {key} is per token and the tokenizers differ, so it is not compared.")
                    del self.metrics[key]
        notes += [
            f"{name}: the runs differ in eval.{option}, which changes how text is scored."
            for option in ("normalizer", "answer_pattern", "answer_match")
            if "cut_off" in everywhere and len({getattr(run.config.eval, option) for run in runs}) > 1
        ]

    def without(self, rows: set[int]) -> "_SharedSet":
        if not rows:
            return self
        other = copy.copy(self)
        other.columns = [{key: column.without(rows) for key, column in columns.items()} for columns in self.columns]
        other._known = {}
        return other

    def keys(self) -> list[Key]:
        found = [(key, self.rows.resamplers(*(columns[key] for columns in self.columns))) for key in self.metrics]
        return [(self.name, index, key) for key, members in found for index in members]

    def values(self, key: Key) -> list[float]:
        """Each run's score, on the rows that all have scored."""
        columns = [columns[key[2]] for columns in self.columns]
        resampler = self.rows.resamplers(*columns)[key[1]]
        return [resampler.estimate(self.metrics[key[2]], column, 0).value for column in columns]

    def compare(
        self, entries: list[list[int]], names: list[str], pair: tuple[int, int], keys: Any, only: Any = None
    ) -> list[Comparison]:
        a, b = (entries[side][0] for side in pair)
        found: list[Comparison] = []
        for key in keys:
            sides = (self.columns[a][key], self.columns[b][key]), (self.steps[a], self.steps[b])
            found += self.rows.compare(key, self.metrics[key], *sides, "other run", only)
        for comparison in found:
            comparison.runs = names[pair[0]], names[pair[1]]
            if len(entries) < len(self.columns):
                self._allow_for_seeds(comparison, entries, pair)
        return found

    def _allow_for_seeds(self, comparison: Comparison, entries: list[list[int]], pair: tuple[int, int]) -> None:
        estimates = self._estimates(comparison.key)
        each = [[estimates[index] for index in entry] for entry in entries]
        before, after = (mean_of(each[side]) for side in pair)
        comparison.before, comparison.after, comparison.rows = before.value, after.value, after.rows
        comparison.difference, comparison.draws = after.value - before.value, after.draws - before.draws
        comparison.with_seeds = standard_error([each[side] for side in pair], each)

    def _estimates(self, key: Key) -> list[Estimate]:
        if key not in self._known:
            columns = [columns[key[2]] for columns in self.columns]
            resampler = self.rows.resamplers(*columns)[key[1]]
            self._known[key] = [resampler.estimate(self.metrics[key[2]], column, DRAWS) for column in columns]
        return self._known[key]

    def test_classes(self, table: ClassTable, winner: list[int], others: dict[str, list[int]]) -> None:
        """A class falls behind another entry only if it does so for every pair of their seeds."""
        for row in table.rows:
            row.chance = 1.0
            for name, entry in others.items() if row.true >= MIN_ROWS else ():
                pairs = [(self.tallies[own], self.tallies[other]) for own in winner for other in entry]
                chance = max(own.chance_of_fall(row.name, other) for own, other in pairs)
                if chance < row.chance:
                    row.chance, row.against = chance, name
                    row.hits_there = fmean(self.tallies[other].score(row.name).hits for other in entry)


def _shared_sets(runs: list[Run], notes: list[str]) -> list[str]:
    shared = [name for name in runs[0].steps if all(name in run.steps for run in runs)]
    if not shared:
        listed = "; ".join(f"{run.path.name} has {list(run.steps) or 'none yet'}" for run in runs)
        raise UserError(f"The runs share no evaluated set: {listed}.")
    others = {name for run in runs for name in run.steps} - set(shared)
    notes += [f"Not every run has the set '{name}', so it is left out." for name in sorted(others)]
    return shared


def _ranked_by(runs: list[Run], sets: list[_SharedSet], by: str | None, notes: list[str]) -> Key:
    keys = [key for shared in sets for key in shared.keys() if key[2] != "cut_off"]  # noqa: SIM118
    if by:
        if found := [key for key in keys if name_of(key) == by or (key[2] == by and not key[1])]:
            return found[0]
        raise UserError(f"--by: the runs share no score named '{by}'. They have {choices(by, map(name_of, keys))}")
    if not keys:
        raise UserError("The runs share no score that can be compared. Give them a metric on text or labels.")
    named = {run.deciding_score() for run in runs if run.config.checkpoint.best}
    named = named or {runs[0].deciding_score()}
    if len(named) > 1:
        notes.append(
            "The runs differ in checkpoint.best, so none of those ranks them. --by names the score to rank by."
        )
    return next((key for key in keys if {key} == named), keys[0])


def _names(runs: list[Run]) -> list[str]:
    """The ends of their paths, as short as tells them apart."""
    paths = [run.path.resolve().parts for run in runs]
    if len(set(paths)) < len(paths):
        return [f"{path[-1]} ({number})" for number, path in enumerate(paths, 1)]
    depth = next(n for n in range(1, 1000) if len({path[-n:] for path in paths}) == len(paths))
    return ["/".join(path[-depth:]) for path in paths]


def _differences(runs: list[Run]) -> list[dict[str, str]]:
    """Each run's value of the keys that are not the same in all. Other rows or code, under one name, count too."""
    each = [{key: v for key, v in run.config.flat().items() if v != {} and key != "output_dir"} for run in runs]
    for values, run in zip(each, runs, strict=True):
        values["training rows"] = str(run.facts["data"].get("data.train"))[:6]
        values["code"] = digest(run.facts.get("code"))[:6]
    every = dict.fromkeys(key for values in each for key in values)
    keys = [key for key in every if any(values.get(key) != each[0].get(key) for values in each)]
    if any(key.startswith("data.") for key in keys):
        keys = [key for key in keys if key != "training rows"]
    codes = [run.facts.get("code", {}) for run in runs]
    if not any(changed_code(codes[0], code) for code in codes[1:] if code and codes[0]):
        keys = [key for key in keys if key != "code"]
    texts = {key: _short_texts([values.get(key) for values in each]) for key in keys}
    return [{key: texts[key][number] for key in keys} for number in range(len(runs))]


def _short_texts(values: list[Any]) -> list[str]:
    """Of each absolute path, only as much of its end as tells the values apart."""
    texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
    shortened = (without_folders(texts, keep) for keep in range(1, 100))
    return next((short for short in shortened if len(set(short)) == len(set(texts))), without_folders(texts))


def _caveats(runs: list[Run], names: list[str], set_name: str) -> list[str]:
    each = {name: run.caveats(set_name, run.steps[set_name][-1]) for run, name in zip(runs, names, strict=True)}
    having = {text: [name for name in names if text in each[name]] for texts in each.values() for text in texts}
    return [text if found == names else f"{text} (in {', '.join(found)})" for text, found in having.items()]


def _earlier_bests(ranking: list[Standing], key: Key, sign: int) -> list[str]:
    notes = []
    for standing in (standing for standing in ranking if len(standing.runs) == 1):
        step, value = min(standing.run.curve(key), key=lambda point: sign * point[1], default=(0, math.nan))
        if step != standing.run.steps[key[0]][-1] and sign * value < sign * ranking[0].value:
            notes.append(f"At step {step}, {standing.name} had {key[2]} {value:.4g}, better than any run ends with.")
    return notes
