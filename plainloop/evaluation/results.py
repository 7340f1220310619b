"""The scores of one evaluation: as values, as lines of the log, and as a table for the terminal."""

from dataclasses import dataclass, field
from typing import Any

from plainloop.console import MOST_GROUPS_SHOWN, group_name, lost_rows, say, table
from plainloop.errors import NOT_FINITE, UserError
from plainloop.labels import OVER_CLASSES

Group = dict[str, str | None]


def flat_name(set_name: str, group: Group, metric: str) -> str:
    """The name for trackers and checkpoint.best: eval_dolly_loss, or eval_dolly_category_open_qa_loss."""
    parts = [f"{column}_{'none' if value is None else value}" for column, value in group.items()]
    return "_".join(["eval", set_name, *parts, metric])


@dataclass
class GroupResult:
    group: Group  # Empty for the whole set.
    examples: int
    tokens: int
    scores: dict[str, float]
    is_one_class: bool = False  # Whether it is a group whose rows all have the same label.


@dataclass
class EvalResult:
    name: str
    groups: list[GroupResult]  # The whole set comes first.
    non_finite: list[int]  # Indices of the first rows whose loss is NaN or infinite.
    seconds: float = 0.0
    lost: dict[str, int] = field(default_factory=dict)  # Rows dropped, truncated or left with no target.
    rows: str = ""  # A digest of the rows that were scored.
    notes: list[str] = field(default_factory=list)
    episodes: dict[str, float] = field(default_factory=dict)  # An episode's mean turns, calls and failures.
    unjudged: int = 0  # Rows that a reward failed on.

    @property
    def examples(self) -> int:
        return self.groups[0].examples

    @property
    def tokens(self) -> int:
        return self.groups[0].tokens

    @property
    def scores(self) -> dict[str, float]:
        return self.groups[0].scores

    def flat(self) -> dict[str, float]:
        return {
            flat_name(self.name, part.group, key): value for part in self.groups for key, value in part.scores.items()
        }

    def lines(self, step: int) -> list[dict[str, Any]]:
        """Its lines in metrics.jsonl."""
        start = {"step": step, "split": "eval", "set": self.name}
        lines = [start | {"group": g.group, "examples": g.examples, "tokens": g.tokens} | g.scores for g in self.groups]
        lines[0] |= {kind: rows for kind, rows in self.lost.items() if rows} | {"seconds": round(self.seconds, 3)}
        lines[0] |= {key: value for key, value in (("episodes", self.episodes), ("unjudged", self.unjudged)) if value}
        return lines


def show_evaluation(step: int, result: EvalResult) -> None:
    rows: list[list[Any]] = [[f"step {step}, {result.seconds:.1f} s", "rows", "tokens", *result.scores]]
    for part in result.groups[: MOST_GROUPS_SHOWN + 1]:
        name = f"  {group_name(part.group)}" if part.group else result.name
        shown = {key: score for key, score in part.scores.items() if not (part.is_one_class and key in OVER_CLASSES)}
        rows.append([name, part.examples, part.tokens, *(shown.get(key, "-") for key in result.scores)])
    notes = [lost] if (lost := lost_rows(result.lost)) else []
    if (hidden := len(result.groups) - 1 - MOST_GROUPS_SHOWN) > 0:
        notes.append(f"{hidden} more groups in metrics.jsonl")
    if result.episodes:
        notes.append(describe_episodes(result.episodes))
    say("\n" + table(rows))
    if notes:
        say(f"  ({', '.join(notes)})")
    for note in result.notes:
        say(f"Note: {note}.")


def describe_episodes(means: dict[str, float]) -> str:
    return "on average, an episode has " + ", ".join(
        f"{mean:.2f} {name.replace('_', ' ')}" for name, mean in means.items()
    )


def check_finite_loss(result: EvalResult, step: int) -> None:
    if rows := result.non_finite:
        raise UserError(
            f"The loss on '{result.name}' is not finite at step {step}, at the row indices {rows}.\n{NOT_FINITE}"
        )
