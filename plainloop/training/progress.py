"""How far a run has come, and what is due at a step."""

import math
from dataclasses import dataclass

from plainloop.config import Eval


@dataclass(frozen=True)
class BestScore:
    """The score that picks best/."""

    name: str
    higher_is_better: bool

    def is_better(self, score: float, than: float | None) -> bool:
        if than is None:
            return not math.isnan(score)
        return score > than if self.higher_is_better else score < than


@dataclass
class Progress:
    """The order of the data and the dropout follow from the step."""

    step: int = 0
    evaluated_step: int = -1
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0

    def note_evaluation(self, scores: dict[str, float], best: BestScore | None) -> bool:
        """Returns whether these scores are the best so far."""
        self.evaluated_step = self.step
        if best is None or best.name not in scores:
            return False
        if not best.is_better(scores[best.name], self.best_score):
            self.evaluations_since_best += 1
            return False
        self.best_score, self.best_step, self.evaluations_since_best = scores[best.name], self.step, 0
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
