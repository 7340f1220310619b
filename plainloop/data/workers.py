"""Collate in worker processes: ones that outlive a stop signal, end with their rank, and start without fork too."""

import io
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset

from plainloop.batch import Batch, Collate, Example, make_batch
from plainloop.config import Given
from plainloop.errors import UserError

# Ctrl-C, a scheduler's request and its warnings, and a closed terminal.
STOP_SIGNALS = [
    getattr(signal, f"SIG{n}") for n in ("INT", "TERM", "USR1", "USR2", "HUP") if hasattr(signal, f"SIG{n}")
]
Job = tuple[Any, list[list[Example]]]  # A note, which is handed back as it is, and the examples of some batches.


class Workers:
    """Loader processes for one task. They start at their first use and serve until `close`, as starting is slow."""

    def __init__(self, collate: Collate, device: torch.device, count: int | None) -> None:
        if count is None:
            count = 0 if device.type == "cpu" else 2
        self._collate = collate
        self._jobs = _Jobs()
        self._loader = DataLoader(
            _Collated(collate),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            persistent_workers=count > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=partial(ignore_stop_signals, leaving_flag(os.getpid())) if count else None,
            generator=torch.Generator(),  # Leave the global generator alone.
        )

    def batches(self, groups: Iterable[list[Example]]) -> Iterator[Batch]:
        """A batch of each group of examples, collated ahead of the device."""
        for _, [batch] in self.run((None, [examples]) for examples in groups):
            yield batch

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[Batch]]]:
        """The order is kept, for errors too: however far ahead one is met, all that came before it is yielded first."""
        if not self._loader.num_workers and not self._loader.pin_memory:
            for note, groups in jobs:
                yield note, [make_batch(self._collate, examples) for examples in groups]
            return
        self._jobs.start(jobs)
        for result in self._loader:
            if isinstance(result, UserError):
                raise result
            yield result
        if self._jobs.failure:
            raise self._jobs.failure

    def close(self) -> None:
        running: Any = self._loader._iterator
        self._loader._iterator = None
        if running is not None:
            running._shutdown_workers()  # torch itself would wait until no traceback refers to them.


class _Jobs:
    """What the loader draws from. An error ends it, and is kept for later."""

    pending: Iterable[Job] = ()
    failure: Exception | None = None

    def start(self, jobs: Iterable[Job]) -> None:
        self.pending, self.failure = jobs, None

    def __iter__(self) -> Iterator[Job]:
        try:
            yield from self.pending
        except Exception as error:
            self.failure = error


def _unchanged(value: Any) -> Any:
    return value


class _Collated(Dataset[Any]):
    """Indexed by the examples themselves, which lets streams use loader workers too."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __getitem__(self, job: Any) -> Any:
        try:
            return job[0], [make_batch(self.collate, examples) for examples in job[1]]
        except UserError as error:  # Raised here, it would come back wrapped in a traceback.
            return error

    def __reduce__(self) -> Any:
        return _Collated, (Portable(self.collate),)


class Portable:
    """Arrives in a spawned process as the value itself, with its closures but without the models that it holds."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        _WithoutModels(file := io.BytesIO()).dump(self.value)
        return pickle.loads, (file.getvalue(),)


class _WithoutModels(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_model = isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None
        if is_model or isinstance(value, WeakKeyDictionary | ref) or (torch.is_tensor(value) and value.is_cuda):
            return _unchanged, (None,)
        if isinstance(value, Given):  # It may hold all rows, or a generator.
            return Given, ()
        return super().reducer_override(value)


@cache
def leaving_flag(process: int) -> Any:
    """Set as this process exits, just before multiprocessing terminates its workers and waits for them."""
    flag = multiprocessing.RawValue("b", 0)
    multiprocessing.util.Finalize(None, setattr, (flag, "value", 1), exitpriority=0)
    return flag


def ignore_stop_signals(leaving: Any, worker: int = 0) -> None:
    """A stop signal reaches the workers too. They must live until their rank has finished its step and saved."""
    signal.set_wakeup_fd(-1)  # A forked worker must not speak for its rank.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0) if leaving.value else None)
