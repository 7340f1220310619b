"""One measurement of a whole command, after its imports: python -m benchmarks.command train|report ARGUMENTS..."""

import importlib
import os
import sys
import threading
import time
from typing import Any

import eval_loop
from benchmarks.measure import hand_back, measured, status_mb


def main(command: str, arguments: list[str]) -> None:
    module = importlib.import_module(command)
    importlib.import_module("plainloop.tasks.causal_lm")
    seen = {"private_mb": 0.0, "gather_seconds": 0.0, "gather_bytes": 0}
    original = eval_loop.distributed_concat_with_sizes

    def timed(accelerator: Any, values: Any, sizes: Any) -> Any:
        accelerator.wait_for_everyone()  # Waiting for the slower rank is not gathering.
        started, gathered = time.perf_counter(), original(accelerator, values, sizes)
        seen["gather_seconds"] += time.perf_counter() - started
        seen["gather_bytes"] += sum(tensor.nbytes for tensor in gathered)
        return gathered

    def watch_private_memory() -> None:  # Pages of mapped files are left out: the system can take them back.
        while True:
            seen["private_mb"] = max(seen["private_mb"], status_mb("RssAnon"))
            time.sleep(0.02)

    eval_loop.distributed_concat_with_sizes = timed
    threading.Thread(target=watch_private_memory, daemon=True).start()
    with measured() as result:
        module.main(arguments)
    if os.environ.get("RANK", "0") == "0":
        hand_back(result | seen)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
