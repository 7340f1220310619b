"""Apply a function to a long run of items on every core, in order and in flat memory."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import torch

T = TypeVar("T")
SECONDS_ALONE = 0.5  # Work that is done by then starts no process.
_SECONDS_A_CHUNK = 0.1
_MOST_WORKERS = 32  # One process reads the items, and cannot feed more.
_function: Any = None  # Set in each worker.


def in_parallel(function: Callable[[T], Any], items: Iterable[T]) -> Iterator[tuple[T, Any]]:
    """Each item with its result. Workers are forked, so `function` need not pickle; only Linux does that safely."""
    remaining, started, done = iter(items), time.perf_counter(), 0
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    for done, item in enumerate(remaining, 1):  # noqa: B007
        yield item, function(item)
        if (
            workers > 1
            and time.perf_counter() - started > SECONDS_ALONE
            and not multiprocessing.current_process().daemon
        ):
            break
    else:
        return
    size = max(16, int(done * _SECONDS_A_CHUNK / (time.perf_counter() - started)))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a fork.
    pending: deque[tuple[list[T], Future[Any]]] = deque()
    failure = None
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,)) as pool:
        while True:
            chunk: list[T] = []
            try:
                chunk.extend(islice(remaining, 0 if failure else size))
            except Exception as error:  # It is raised in its turn, as it would be on one core.
                failure = error
            if chunk:
                pending.append((chunk, pool.submit(_work, chunk)))
            if not pending:
                break
            if not chunk or len(pending) > 2 * workers:
                chunk, future = pending.popleft()
                yield from zip(chunk, future.result(), strict=True)
    if failure:
        raise failure


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed run would keep the cache locked."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _work(chunk: list[Any]) -> list[Any]:
    return [_function(item) for item in chunk]
