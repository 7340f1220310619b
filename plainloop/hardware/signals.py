"""Stop on request: at once in an evaluation, and in training after the step at hand, unless that hangs."""

import signal
import socket
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from plainloop.data.workers import STOP_SIGNALS
from plainloop.errors import Abandoned
from plainloop.hardware.forks import restoring_in_children
from plainloop.hardware.processes import seconds_before_a_kill
from plainloop.hardware.watchdog import Watchdog
from plainloop.models import lockstep

T = TypeVar("T")
SECONDS_TO_ANSWER = 10


class Stopped(Exception):
    """An evaluation was given up because a stop was asked for."""


class _Interrupt(BaseException):
    """Raised by the signal handler, in code that may catch any Exception."""


class StopSignal:
    """While this is entered, a stop signal to any rank asks all of them to stop."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.number = accelerator, 0
        self.may_interrupt = False
        self.has_abandoned = False
        self.watchdog = Watchdog()

    def __enter__(self) -> "StopSignal":
        under_nohup = [n for n in STOP_SIGNALS if n.name == "SIGHUP" and signal.getsignal(n) == signal.SIG_IGN]
        self.previous = {n: signal.signal(n, self._note) for n in STOP_SIGNALS if n not in under_nohup}
        self.for_children = ExitStack()
        self.for_children.enter_context(restoring_in_children(self.previous))
        # Python runs no handler while a rank waits for the others, but it does write the signal to this socket.
        self.heard, self.told = socket.socketpair()
        self.told.setblocking(False)
        self.earlier_socket = signal.set_wakeup_fd(self.told.fileno(), warn_on_full_buffer=False)
        self.has_left = threading.Event()
        relay = partial(self._relay, *broadcast_object_list([uuid.uuid4().hex]))
        self.threads = [threading.Thread(target=function, daemon=True) for function in (self._listen, relay)]
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.watchdog.end()
        self.for_children.close()
        signal.set_wakeup_fd(self.earlier_socket)
        self.told.shutdown(socket.SHUT_WR)
        self.has_left.set()
        for thread in self.threads:
            thread.join(1)
        for end in (self.told, self.heard):
            end.close()
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.number = self.number or number
        if _gathers_a_layer(frame):  # The other ranks count on this one to finish that.
            threading.Timer(0.02, self._interrupt_again).start()
            return
        if self.may_interrupt:
            self.may_interrupt = False
            raise _Interrupt
        if self.watchdog.is_overdue and not self.has_abandoned and not _waits_for_other_ranks(frame):
            self.has_abandoned = True
            raise Abandoned(self.number)

    def _interrupt_again(self) -> None:
        if self.may_interrupt:
            _signal_main_thread()

    def _listen(self) -> None:
        with suppress(OSError):
            while heard := self.heard.recv(1):
                if heard[0] in self.previous:
                    self.number = self.number or heard[0]

    def _relay(self, key: str) -> None:
        """Ranks do not talk while they evaluate, so a signal is passed on through the store that they met at."""
        with suppress(RuntimeError, OSError, ValueError):  # The store goes when another rank does.
            while self.accelerator.num_processes > 1 and not self.has_left.wait(0.2):
                store = torch.distributed.distributed_c10d._get_default_store()
                if self.number:
                    return store.set(key, str(self.number))
                if store.check([key]):
                    self.number = int(store.get(key))
                    return _signal_main_thread()

    @contextmanager
    def insisting(self, can_save_now: Callable[[], bool], last_resort: Callable[[], None]) -> Iterator[None]:
        """A signal ends overdue work with Abandoned. Where that cannot be raised, a thread calls `last_resort`."""
        left = threading.Event()

        def insist() -> None:
            waited = 0.0
            while not left.wait(0.2):
                waited += 0.2 if self.number else 0
                if waited > seconds_before_a_kill() / 3 and can_save_now():  # The rest of the time is for saving.
                    self.watchdog.hurry()
                if self.number and self.watchdog.is_overdue:
                    _signal_main_thread()
                    if not left.wait(SECONDS_TO_ANSWER) and self.watchdog.is_overdue:
                        last_resort()

        threading.Thread(target=insist, daemon=True).start()
        try:
            yield
        finally:
            self.watchdog.end()
            left.set()

    def received(self) -> int:
        """The signal's number, or 0. Every rank must call this, and all get the same answer."""
        if self.accelerator.num_processes == 1:
            return self.number
        return int(self.accelerator.gather(torch.tensor([self.number], device=self.accelerator.device)).max())

    def interruptible(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that changes no weights and waits for no other rank. A stop signal ends it with Stopped."""
        try:
            try:
                self.may_interrupt = True
                if self.number:
                    raise _Interrupt
                return function(*arguments)
            finally:
                self.may_interrupt = False
        except _Interrupt:
            raise Stopped from None


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _gathers_a_layer(frame: FrameType | None) -> bool:
    return any(caller.f_code.co_filename == lockstep.__file__ for caller, _ in traceback.walk_stack(frame))


def _waits_for_other_ranks(frame: FrameType | None) -> bool:
    """Such a rank must finish its exchange, as that is how it learns that another has given up."""
    return frame is not None and Path(frame.f_code.co_filename).is_relative_to(Path(torch.distributed.__file__).parent)
