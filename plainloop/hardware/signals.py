"""Stop on request: at the next step boundary in training, and at once in an evaluation."""

import select
import signal
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from plainloop.data.workers import STOP_SIGNALS

T = TypeVar("T")


class Stopped(Exception):
    """An evaluation was given up because a stop was asked for."""


class _Interrupt(BaseException):
    """Raised by the signal handler, in code that may catch any Exception."""


class StopSignal:
    """While this is entered, a stop signal to any rank asks all of them to stop."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.number = accelerator, 0
        self.may_interrupt = False

    def __enter__(self) -> "StopSignal":
        under_nohup = [n for n in STOP_SIGNALS if n.name == "SIGHUP" and signal.getsignal(n) == signal.SIG_IGN]
        self.previous = {n: signal.signal(n, self._note) for n in STOP_SIGNALS if n not in under_nohup}
        # Python runs no handler while a rank waits for the others, but it does write the signal to this socket.
        self.heard, self.told = socket.socketpair()
        self.told.setblocking(False)
        self.earlier_socket = signal.set_wakeup_fd(self.told.fileno(), warn_on_full_buffer=False)
        self.relay = threading.Thread(target=self._relay, args=broadcast_object_list([uuid.uuid4().hex]), daemon=True)
        self.relay.start()
        return self

    def __exit__(self, *error: object) -> None:
        signal.set_wakeup_fd(self.earlier_socket)
        self.told.shutdown(socket.SHUT_WR)
        self.relay.join(1)
        for end in (self.told, self.heard):
            end.close()
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.number = self.number or number
        if self.may_interrupt:
            self.may_interrupt = False
            raise _Interrupt

    def _relay(self, key: str) -> None:
        """Ranks do not talk while they evaluate, so a signal is passed on through the store that they met at."""
        with suppress(RuntimeError, OSError, ValueError):  # The store goes when another rank does.
            while self.accelerator.num_processes > 1:
                store = torch.distributed.distributed_c10d._get_default_store()
                if select.select([self.heard], [], [], 0.2)[0]:
                    if not (heard := self.heard.recv(1)):
                        return None
                    if heard[0] in self.previous:
                        return store.set(key, str(heard[0]))
                if store.check([key]):
                    self.number = int(store.get(key))
                    return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def received(self) -> int:
        """The signal's number, or 0. Every rank must call this, and all get the same answer."""
        if self.accelerator.num_processes == 1:
            return self.number
        return int(self.accelerator.gather(torch.tensor([self.number], device=self.accelerator.device)).max())

    def interruptible(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that changes no weights and talks to no other rank. A stop signal ends it with Stopped."""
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
