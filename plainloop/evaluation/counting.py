"""Records to counts. A row is left out of a metric that needs what the row lacks, and is never scored as wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

from plainloop.chunks import chunks
from plainloop.errors import FAILURES, UserError, blame
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.metric import Counts, Metric, Several
from plainloop.record import Record
from plainloop.waiting import call_each

BATCHED_AT_ONCE = 256  # The most records that a batched metric gets in one call.
Outcome = Counts | BaseException | None


class _IncompleteRecord(Record):
    """A record without some of its fields. Asking for one is an AttributeError, which the metric cannot hide."""

    def __init__(self, record: Record, lacking: set[str]) -> None:
        vars(self).update({name: value for name, value in vars(record).items() if name not in lacking})
        self.missed: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name in ("prediction", "raw", "reference", "values"):
            self.missed.add("prediction" if name == "raw" else name)
        raise AttributeError(f"This record has no {name}.")


def count_what_is_there(metric: Metric, record: Record) -> tuple[Counts | None, set[str]]:
    """A row's counts; or None, and the fields that the metric asked for and the row lacks."""
    lacking = {name for name in ("prediction", "reference") if getattr(record, name) is None}
    if "prediction" in lacking:
        lacking.add("raw")
    if "classes_left_out" in record.values:  # It was read from a predictions file.
        lacking.add("values")
    if not lacking:
        return metric.count(record), set()
    incomplete = _IncompleteRecord(record, lacking)
    try:
        counts = metric.count(incomplete)
    except FAILURES:
        if not incomplete.missed:
            raise
    return None if incomplete.missed else counts, incomplete.missed


def count_row(metric: Metric, record: Record, has_prompts: bool) -> Counts | None:
    if "log_likelihoods" in record.values and metric.needs == ("text",):  # A question's choice is no generated text.
        return None
    compares = metric.needs not in ((), ("tokens",))
    if metric.is_built_in:
        is_complete = record.prediction is not None and record.reference is not None
        return metric.count(record) if is_complete or not compares else None
    if record.prediction is None and (compares or (metric.reads_text and has_prompts)):
        return None
    counts, missed = count_what_is_there(metric, record)
    if "prediction" in missed and not metric.reads_text:
        raise UserError("it reads record.prediction, but is marked as `without_text`. Remove that mark.")
    if "values" in missed:
        raise UserError("it may need every class's probability, and only the likeliest were stored. Evaluate again.")
    return counts


def count_batched(key: str, metric: Metric, records: list[Record]) -> list[Counts | None]:
    """Call a batched metric. If it fails, it is tried on each half, to find a row that it fails on alone."""
    if not (records and metric.count_many):
        return []
    try:
        counts = metric.count_many(records)
    except FAILURES as error:
        if len(records) == 1:
            raise _failed(key, records[0], error) from error
        count_batched(key, metric, records[: len(records) // 2])
        count_batched(key, metric, records[len(records) // 2 :])
        rows = f"{records[0].where} and {len(records) - 1} more rows together"
        raise UserError(f"The metric '{key}' failed on {rows}: {blame(error)}") from error
    return _one_for_each(key, counts, records)


def count_or_fail(key: str, count: Callable[[Any], Counts | None], records: list[Record], limit: int) -> list[Outcome]:
    """Each record's counts, or its error. Calls that wait run `limit` at a time."""
    outcomes = [future.exception() or future.result() for future in call_each(count, records, limit)]
    for record, outcome in zip(records, outcomes, strict=True):
        if isinstance(outcome, SystemExit):  # That is no accident.
            raise _failed(key, record, outcome)
    return outcomes


def count_or_fail_together(key: str, metric: Metric, records: list[Record]) -> list[Outcome]:
    """The same for a batched metric. If it fails, each half is tried again, down to an eighth of the records."""

    def attempt(some: list[Record], halvings: int) -> list[Outcome]:
        try:
            counts: list[Any] = metric.count_many(some) if some and metric.count_many else []
        except SystemExit as error:
            raise _failed(key, some[0], error) from error
        except Exception as error:
            if len(some) == 1 or not halvings:
                return [error] * len(some)
            return attempt(some[: len(some) // 2], halvings - 1) + attempt(some[len(some) // 2 :], halvings - 1)
        return _one_for_each(key, counts, some)

    return attempt(records, 3)


def _one_for_each(key: str, counts: list[Any], records: list[Record]) -> list[Any]:
    if len(counts) != len(records):
        raise UserError(f"The metric '{key}' must give a value for each of {len(records)} records, not {len(counts)}.")
    return counts


def _failed(key: str, record: Record, error: BaseException) -> UserError:
    return UserError(f"The metric '{key}' failed on {record.where}: {blame(error)}")


def count_rows(metrics: SetMetrics, key: str, records: list[Record], counts: list[dict[str, Counts]]) -> dict[int, str]:
    """Add one metric's counts to each record's. Returns a reward's failures by the record's id, unless most failed."""
    metric, may_fail = metrics.by_key[key], key in metrics.rewards
    rows = [pair for pair in zip(records, counts, strict=True) if key in metrics.of_group(pair[0].group)]
    found: list[Outcome]
    if metric.count_many:
        rows = [(record, own) for record, own in rows if record.prediction is not None or not metric.reads_text]
        count_part: Any = count_or_fail_together if may_fail else count_batched
        parts = chunks((record for record, _ in rows), BATCHED_AT_ONCE)
        found = [counted for part in parts for counted in count_part(key, metric, part)]
    elif metric.combine:
        found = [metric.combine(own) for _, own in rows]
    elif metric.is_built_in:
        found = [_count_built_in(key, metric, record, metrics.has_prompts) for record, _ in rows]
    else:
        count = partial(count_row, metric, has_prompts=metrics.has_prompts)
        found = count_or_fail(key, count, [record for record, _ in rows], metrics.concurrency)

    failures = [(record, own) for (record, _), own in zip(rows, found, strict=True) if isinstance(own, BaseException)]
    if failures and (not may_fail or 2 * len(failures) > len(rows)):
        raise _failed(key, *failures[0]) from failures[0][1]
    for (_, own), counted in zip(rows, found, strict=True):
        if isinstance(counted, Several):
            own |= {metrics.key_of_part(key, name): part for name, part in counted.items()}
        elif isinstance(counted, dict):
            own[key] = counted
    return {id(record): f"{key} on {record.where}: {blame(error)}" for record, error in failures}


def _count_built_in(key: str, metric: Metric, record: Record, has_prompts: bool) -> Counts | None:
    try:
        return count_row(metric, record, has_prompts)
    except FAILURES as error:
        raise _failed(key, record, error) from error
