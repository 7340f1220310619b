"""Check the ranges that `limited` gives the numbers in a config or in a task's Options."""

import math
import operator
from dataclasses import fields, is_dataclass
from typing import Any

from plainloop.errors import UserError

_HOLDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def check_limits(value: Any, key: str, limits: dict[str, float] | None = None) -> None:
    """Refuse a number that is outside its limits, and any NaN, wherever in `value` it stands."""
    if is_dataclass(value):
        for own in fields(value):
            check_limits(getattr(value, own.name), f"{key}.{own.name}", own.metadata.get("limits"))
    elif isinstance(value, dict):
        for name, part in value.items():
            check_limits(part, f"{key}.{name}", limits)
    elif isinstance(value, list | tuple):
        for part in value:
            check_limits(part, key, limits)
    elif isinstance(value, int | float):
        _check_number(value, key, limits or {})


def _check_number(number: float, key: str, limits: dict[str, float]) -> None:
    if isinstance(number, float) and math.isnan(number):
        raise UserError(f"{key} is NaN; it must be a number.")
    if not all(_HOLDS[words](number, limit) for words, limit in limits.items()):
        allowed = " and ".join(f"{words} {limit}" for words, limit in limits.items())
        raise UserError(f"{key} is {number}; it must be {allowed}.")
    if limits and abs(number) >= 2**63:
        raise UserError(f"{key} is {number}, which is too large.")
