"""How far a run has come, and what is due at a step."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from plainloop.config import Eval
from plainloop.errors import UserError, choices


@dataclass(frozen=True)
class BestScore:
    """The score that picks best/."""

    name: str
    higher_is_better: bool
    tie_breaker: str | None = None  # A loss. It also stands in until the score has had a value.
    part_of: str | None = None  # The name of a user's metric that may give a dict, if this score is it or in it.

    def is_better(self, score: float, than: float | None) -> bool:
        if than is None:
            return not math.isnan(score)
        return score > than if self.higher_is_better else score < than


def itself_or_first_part(name: str, logged: Collection[str]) -> str:
    """A metric that gives a dict is logged only in parts. The first of them stands for it."""
    return name if name in logged else next((own for own in logged if own.startswith(f"{name}_")), name)


@dataclass
class Progress:
    """The order of the data and the dropout follow from the step."""

    step: int = 0
    evaluated_step: int = -1
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    best_tie_breaker: float | None = None

    def note_evaluation(self, scores: dict[str, float], best: BestScore | None) -> bool:
        """Returns whether these scores are the best so far."""
        self.evaluated_step = self.step
        if best is None:
            return False
        name = itself_or_first_part(best.name, scores) if best.name == best.part_of else best.name
        if name not in scores and (logged := [own for own in scores if best.part_of and own.startswith(best.part_of)]):
            raise UserError(f"checkpoint.best: no score is named '{name}'. The keys are {choices(name, logged)}")
        score, loss = scores.get(name, math.nan), scores.get(best.tie_breaker or "")
        is_tied = score == self.best_score or (math.isnan(score) and self.best_score is None)
        if name not in scores and (loss is None or not is_tied):
            return False
        wins_the_tie = is_tied and loss is not None and (self.best_tie_breaker is None or loss < self.best_tie_breaker)
        if not (best.is_better(score, self.best_score) or wins_the_tie):
            self.evaluations_since_best += 1
            return False
        self.best_score = None if math.isnan(score) else score
        self.best_step, self.best_tie_breaker, self.evaluations_since_best = self.step, loss, 0
        return True

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since_best >= patience


def is_due(step: int, every: int | None) -> bool:
    return bool(step and every and step % every == 0)


def evaluation_due(options: Eval, step: int, total_steps: int) -> tuple[bool, bool]:
    """Whether this step is evaluated, and whether with generated text."""
    at_an_end = step == total_steps or (step == 0 and options.on_start)
    due = at_an_end or is_due(step, options.every) or is_due(step, options.generate.every)
    return due, at_an_end or is_due(step, options.generate.every or 1)
