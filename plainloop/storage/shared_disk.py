"""Each rank of a sharded run writes its own part of a checkpoint, so all must see one folder."""

import time
import uuid
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from plainloop.errors import UserError
from plainloop.gather import failing_together
from plainloop.storage.files import remove, temporary_name, write_text

PATIENCE = 30  # Seconds. A network disk may be slow to show a new file to another machine.


def check_shared_disk(accelerator: Accelerator, folder: Path) -> None:
    """The first rank leaves a file that the others must find. Every rank must call this."""
    [name] = broadcast_object_list([uuid.uuid4().hex])
    marker = temporary_name(folder / name)
    with failing_together(accelerator):
        if accelerator.is_main_process:
            write_text(marker, "")
    found = gather_object([_appears(marker)])
    if accelerator.is_main_process:
        remove(marker)
    if not all(found):
        raise UserError(
            f"train.shard needs output_dir on a disk that all machines share, as each rank writes a part of every "
            f"checkpoint. Rank {found.index(False)} does not see what rank 0 wrote in {folder}."
        )


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return file.exists()
