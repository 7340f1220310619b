"""A user's mistake is a UserError: a few lines with the cause and the remedy, printed once, with no traceback."""

import difflib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import psutil
from filelock import FileLock

from plainloop.privacy import masked

FAILURES = (Exception, SystemExit)  # A program that the user's code runs may call sys.exit.

NOT_FINITE = "Look at these rows, or start again with a lower train.lr (and bf16 or fp32 in place of fp16)."


class UserError(Exception):
    """Something the user can put right. The message says where it is, why, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(masked(message))


class HelpShown(SystemExit):
    """The one exit that is no failure."""


class Abandoned(BaseException):
    """A stop signal has ended a step that would not. It is no Exception, as the code that hangs may catch those."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def choices(wrong: str, valid: Iterable[str], most: int = 30) -> str:
    """List the valid names, and suggest the nearest."""
    names = list(valid)
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f"{first_few(names, most)}. Did you mean '{nearest[0]}'?"
    return f"{first_few(names, most)}."


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def brief(error: BaseException, most: int = 400) -> str:
    """A library's error message on one line."""
    return " ".join(masked(str(error)).split())[:most] or type(error).__name__


def blame(error: BaseException) -> str:
    """An error in code that we called, with the lines that led to it."""
    frames = traceback.format_tb(error.__traceback__)[1:]
    return f"{type(error).__name__}: {brief(error)}\n{''.join(frames[-8:])}".rstrip()


@contextmanager
def exit_on_error() -> Iterator[dict[str, list[str]]]:
    """Show a failure once and end this process at once. The launcher then ends the other ranks.

    Credentials that are put into the yielded dict are kept out of the message.
    """
    hidden: dict[str, list[str]] = {}
    try:
        yield hidden
    except HelpShown:
        raise
    except Abandoned as stop:
        try:
            _print_once("\nStopped in the middle of a step. Run the same command to carry on.")
        finally:
            os._exit(128 + stop.signal)
    except FAILURES as error:
        message = f"\nError: {error}" if isinstance(error, UserError) else traceback.format_exc()
        try:
            _print_once(masked(message, chain(*hidden.values())))
        finally:
            os._exit(1)  # A clean shutdown would wait for ranks that are themselves waiting for this one.


def _print_once(message: str) -> None:
    sys.stdout.flush()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        print(message, file=sys.stderr, flush=True)
        return
    # Any rank may fail first, even before the ranks can talk. A file named after their launcher picks the speaker.
    launcher = psutil.Process(os.getppid())
    name = f"plainloop-{launcher.pid}-{launcher.create_time():.0f}-{os.environ.get('MASTER_PORT')}"
    marker = Path(tempfile.gettempdir(), name)
    with FileLock(f"{marker}.lock"):
        if not marker.exists():
            print(message, file=sys.stderr, flush=True)
            marker.touch()
