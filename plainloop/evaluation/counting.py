"""Records to counts. A row is left out of a metric that needs what the row lacks, and is never scored as wrong."""

from typing import Any

from plainloop.chunks import chunks
from plainloop.errors import FAILURES, UserError, blame
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.metric import Counts, Metric
from plainloop.record import Record

BATCHED_AT_ONCE = 256  # The most records that a batched metric gets in one call.


class _IncompleteRecord(Record):
    """A record without some of its fields. Asking for one is an AttributeError, which the metric cannot hide."""

    def __init__(self, record: Record, lacking: set[str]) -> None:
        vars(self).update({name: value for name, value in vars(record).items() if name not in lacking})
        self.missed: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name in ("prediction", "reference", "values"):
            self.missed.add(name)
        raise AttributeError(f"This record has no {name}.")


def count_what_is_there(metric: Metric, record: Record) -> tuple[Counts | None, set[str]]:
    """A row's counts; or None, and the fields that the metric asked for and the row lacks."""
    lacking = {name for name in ("prediction", "reference") if getattr(record, name) is None}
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
            raise UserError(f"The metric '{key}' failed on {records[0].where}: {blame(error)}") from error
        count_batched(key, metric, records[: len(records) // 2])
        count_batched(key, metric, records[len(records) // 2 :])
        rows = f"{records[0].where} and {len(records) - 1} more rows together"
        raise UserError(f"The metric '{key}' failed on {rows}: {blame(error)}") from error
    if len(counts) != len(records):
        raise UserError(f"The metric '{key}' must give a value for each of {len(records)} records, not {len(counts)}.")
    return counts


def count_rows(metrics: SetMetrics, key: str, records: list[Record], counts: list[dict[str, Counts]]) -> None:
    """Add one metric's counts to each record's."""
    metric = metrics.by_key[key]
    rows = [pair for pair in zip(records, counts, strict=True) if key in metrics.of_group(pair[0].group)]
    if metric.count_many:
        rows = [(record, own) for record, own in rows if record.prediction is not None or not metric.reads_text]
        parts = chunks((record for record, _ in rows), BATCHED_AT_ONCE)
        found = [counted for part in parts for counted in count_batched(key, metric, part)]
    else:
        found = []
        for record, own in rows:
            try:
                found.append(metric.combine(own) if metric.combine else count_row(metric, record, metrics.has_prompts))
            except FAILURES as error:
                raise UserError(f"The metric '{key}' failed on {record.where}: {blame(error)}") from error
    for (_, own), counted in zip(rows, found, strict=True):
        if counted is not None:
            own[key] = counted
