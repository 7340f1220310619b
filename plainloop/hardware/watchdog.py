"""No hang is silent: work that takes many times the usual says where each rank stands."""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
SECONDS_TO_A_MESSAGE = 30  # At least; or ten times the usual.
SECONDS_TO_FINISH = 5  # At least, under a stop signal; or three times the usual.


class Watchdog:
    """Times one piece of work after another. The usual time of a kind of work is the longest that it has taken."""

    def __init__(self) -> None:
        self.usual: dict[Hashable, float] = {}
        self.kind: Hashable = None
        self.started = math.inf
        self.timer: threading.Timer | None = None
        self.is_hurried = False

    def start(self, name: str, variant: Hashable = None) -> None:
        self.kind, self.started = (name, variant), time.monotonic()
        limit = max(SECONDS_TO_A_MESSAGE, 10 * self.usual.get(self.kind, 30))
        self.timer = threading.Timer(limit, _say_where, [name, limit])
        self.timer.daemon = True
        self.timer.start()
        faulthandler.dump_traceback_later(2 * limit, file=2)  # For code that lets no thread run, such as a regex.

    def end(self) -> None:
        if self.timer:
            self.usual[self.kind] = max(self.usual.get(self.kind, 0), time.monotonic() - self.started)
            self.timer.cancel()
            faulthandler.cancel_dump_traceback_later()
        self.timer, self.started, self.is_hurried = None, math.inf, False

    def each(self, items: Iterable[T], name: str, variant: Hashable) -> Iterator[T]:
        """Times the making of each item together with the work on it."""
        try:
            self.start(name, variant)
            for item in items:
                yield item
                self.end()
                self.start(name, variant)
        finally:
            self.end()

    @property
    def is_overdue(self) -> bool:
        """Whether a stop signal has waited for this work long enough."""
        allowed = 0 if self.is_hurried else max(SECONDS_TO_FINISH, 3 * self.usual.get(self.kind, 10))
        return time.monotonic() - self.started > allowed

    def hurry(self) -> None:
        """The work at hand is overdue from now on."""
        self.is_hurried = self.timer is not None

    def allow_more_time(self) -> None:
        """For work that was slow, but is now about to end."""
        if self.is_overdue:
            self.started, self.is_hurried = time.monotonic(), False


def _say_where(name: str, seconds: float) -> None:
    faulthandler.cancel_dump_traceback_later()
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    stack = "".join(traceback.format_stack(frame, limit=12))
    rank = os.environ.get("RANK", 0)
    advice = "It goes on. Ctrl-C or SIGTERM would stop it, and save the last whole step."
    sys.stderr.write(f"\n{name} has taken {seconds:.0f} s so far. {advice} On rank {rank}, it is here:\n{stack}")
    sys.stderr.flush()
