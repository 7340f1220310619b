"""Whether two texts end in the same mathematical answer, by math-verify."""

import importlib
import re
import threading
from typing import Any

from plainloop.text import inside_braces

_BOXED = re.compile(r"\\(?:boxed|fbox)\s*\{")
_DELIMITED = re.compile(r"(?s)(?<!\\)\$.*\$|\\[(\[]")
# A word is no command, and stands in no braces, as the name of an environment and the unit in \text{ cm} do.
_WORD = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp)(?:[A-Za-z]{3,}|is|so)\b(?![^{}]*\})[:,]?|####")
_NUMBER = re.compile(r"-?[\d,]+(\.\d+)?")
_OPERATION = re.compile(r"[\d)]\s*([-+*/^×÷]|\\times|\\cdot|\\div)\s*[\d({]")
_POWER_OF_TEN = re.compile(r"([*×]|\\times|\\cdot)\s*10\s*\^.*")


def are_equal(reference: str, prediction: str) -> bool:
    math_verify = importlib.import_module("math_verify")  # It is optional, and slow to import.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None  # Its limit needs a signal.
    wanted, given = (_parsed(math_verify, text, seconds) for text in (reference, prediction))
    if not wanted:
        raise ValueError(f"no mathematical answer is found in the reference '{reference[-80:]}'")
    if given and _is_unfinished(str(given[-1]), str(wanted[-1])):
        return False
    return math_verify.verify(wanted, given, timeout_seconds=seconds)


def _is_unfinished(given: str, wanted: str) -> bool:
    """Where a number is wanted, 37 * 43 only repeats the question. math-verify would work it out."""
    if not _NUMBER.fullmatch(wanted.strip()):
        return False
    result = _POWER_OF_TEN.sub("", given.rpartition("=")[2])
    may_be_a_fraction = "." in wanted
    return any(sign != "/" or not may_be_a_fraction for sign in _OPERATION.findall(result))


def _parsed(math_verify: Any, text: str, seconds: int | None) -> list[Any]:
    latex = _last_boxed(text) or _bare_latex(text)
    return math_verify.parse(f"\\boxed{{{latex}}}" if latex else text, parsing_timeout=seconds)


def _last_boxed(text: str) -> str | None:
    """math-verify itself would join several into a set."""
    contents = (inside_braces(text, opening.end()) for opening in _BOXED.finditer(text))
    return next((content for content in reversed(list(contents)) if content), None)


def _bare_latex(text: str) -> str | None:
    """What follows the last word, if no $ marks the maths. math-verify would take 4\\sqrt{3} for 4."""
    if _DELIMITED.search(text) or _BOXED.search(text):
        return None
    if re.fullmatch(r"[A-Za-z]+", text.strip()):
        return text.strip()
    ending = _WORD.split(text)[-1].strip().removesuffix(".")
    return ending if re.search(r"[\w\\]", ending) else None
