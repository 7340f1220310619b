"""A child that the user's code forks must end when it is told to, so it does not keep our signal handlers."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def restoring_in_children(handlers: dict[Any, Any]) -> Iterator[None]:
    """`handlers` are those from before ours. Signals are held during a fork, as a new child forgets what it got."""
    active = dict(handlers)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, active)

    def restore() -> None:
        if active:
            signal.set_wakeup_fd(-1)
        for number, handler in active.items():
            signal.signal(number, handler)
        release()
        active.clear()

    def hold() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, active)

    if hasattr(os, "fork"):
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)
    try:
        yield
    finally:
        active.clear()  # The hooks cannot be removed. They now do nothing.
