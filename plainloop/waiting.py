"""Call users' functions that wait, such as tools and judges, several at a time. `async def` works too."""

import asyncio
import inspect
import os
import resource
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from typing import Any, TypeVar

from plainloop.errors import FAILURES

Item = TypeVar("Item")


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its result, awaited if need be."""
    result = function(*args, **kwargs)
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())).result()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, as a client of a service is bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def async_calls_are_blocked() -> bool:
    """Whether one of them waits without `await`, which holds up all the others."""
    nothing = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop(os.getpid()))
    return not wait([nothing], 1).done


def start(function: Callable[[], Any]) -> Future[Any]:
    """In a thread that does not hold up the exit, as a pool's would if the function never returned."""
    future: Future[Any] = Future()
    threading.Thread(target=_settle, args=(future, function), daemon=True).start()
    return future


def _settle(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except FAILURES as error:
        future.set_exception(error)


def call_each(function: Callable[[Item], Any], items: Sequence[Item], limit: int) -> list[Future[Any]]:
    """The outcome for each item, in order.

    Calls run one by one in this thread, until one is seen to spend its time waiting. The rest then run `limit` at a
    time. So a function that computes, and would gain nothing, need not be safe in threads.
    """
    futures: list[Future[Any]] = []
    places = threading.Semaphore(limit)
    waits = False
    for item in items:
        if waits:
            places.acquire()
            futures.append(start(partial(function, item)))
            futures[-1].add_done_callback(lambda _: places.release())
        else:
            futures.append(Future())
            waits = _mostly_waits(partial(_settle, futures[-1], partial(function, item))) and limit > 1
    for future in futures:
        future.exception()  # Waits for it.
    return futures


def _mostly_waits(function: Callable[[], None]) -> bool:
    """Calls it. On a busy machine, a thread that computes can be held up too, but it then gives way unwillingly."""
    started, computed, switches = time.perf_counter(), time.thread_time(), _voluntary_switches()
    function()
    seconds = time.perf_counter() - started
    return seconds > 0.02 and time.thread_time() - computed < 0.1 * seconds and _voluntary_switches() > switches


def _voluntary_switches() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
