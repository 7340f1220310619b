"""A machine that dies closes no connection, so the others would wait for it. Each rank listens for the next one."""

import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

BEAT = 5  # Seconds.
SILENCE = 300


@contextmanager
def heartbeat(accelerator: Accelerator) -> Iterator[None]:
    """Every rank must enter this. After a long silence, the process sends itself SIGTERM."""
    if accelerator.num_processes == 1:
        yield
        return
    [name] = broadcast_object_list([uuid.uuid4().hex])
    rank, next_rank = accelerator.process_index, (accelerator.process_index + 1) % accelerator.num_processes
    store = torch.distributed.distributed_c10d._get_default_store()
    ended, heard = threading.Event(), threading.Event()

    def beat() -> None:
        count = 0
        with suppress(RuntimeError):  # The store goes when its machine does.
            while not ended.wait(BEAT):
                store.add(f"{name}/{rank}", 1)
                before, count = count, store.add(f"{name}/{next_rank}", 0)
                if count > before:
                    heard.set()

    def listen() -> None:  # Apart from `beat`, which a store on a dead machine would block.
        silent = 0  # Counted in beats, so that a pause of this process itself is no silence.
        while not ended.wait(BEAT):
            silent = 0 if heard.is_set() else silent + BEAT
            heard.clear()
            if silent >= SILENCE:
                print(f"\nRank {next_rank} has been silent for {SILENCE} s. Stopping.", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    for function in (beat, listen):
        threading.Thread(target=function, daemon=True).start()
    try:
        yield
        accelerator.wait_for_everyone()  # A rank that left early would seem to have died.
    finally:
        ended.set()
