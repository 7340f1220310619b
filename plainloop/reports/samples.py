"""A few groups of a run's latest samples, each with its best and its worst. A reward that is cheated shows there."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from plainloop.errors import UserError
from plainloop.reports.rows import episode_text, shown
from plainloop.reports.runs import Run
from plainloop.storage.files import read_json_lines
from plainloop.storage.ownership import rollout_files

SHOWN_GROUPS = 4
_REMEDY = "Delete the file, and the report leaves those samples out."


@dataclass
class Group:
    where: str
    prompt: str
    reference: str
    size: int
    samples: dict[str, dict[str, Any]]  # By title: the best and the worst, or the first if none differ.
    gap: float


def latest_groups(run: Run) -> tuple[int, int, list[Group]] | None:
    """The step, its number of groups, and those whose rewards lie furthest apart."""
    if not (files := rollout_files(run.path, run.facts)):
        return None
    lines = read_json_lines(files[-1], _REMEDY)
    try:
        groups = [_group(list(own)) for _, own in groupby(lines, key=lambda line: line["index"])]
    except (LookupError, TypeError):
        raise UserError(f"{files[-1]} is damaged. {_REMEDY}") from None
    step = int(files[-1].stem.removeprefix("step-"))
    return step, len(groups), sorted(groups, key=lambda group: -group.gap)[:SHOWN_GROUPS]


def _group(lines: list[dict[str, Any]]) -> Group:
    first = lines[0]
    for line in lines:
        line |= {"text": shown(episode_text(line) or line["text"]), "thought": shown(line.get("thought"))}
    judged = [line for line in lines if "failure" not in line] or lines
    worst, best = (pick(judged, key=lambda line: line["reward"] or 0) for pick in (min, max))
    gap = (best["reward"] or 0) - (worst["reward"] or 0)
    samples = {"best": best, "worst": worst} if gap else {"first": judged[0]}
    return Group(first["where"], shown(first.get("prompt")), shown(first.get("reference")), len(lines), samples, gap)
