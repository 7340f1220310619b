"""Read the files of torch.distributed.checkpoint without running code. Their index is a pickle."""

import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from plainloop.errors import UserError, brief

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # The index notes where it was written.
            return PurePath
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class SharesReader(dcp.FileSystemReader):
    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        file = Path(self.path, ".metadata")
        try:
            with file.open("rb") as opened:
                index = _IndexUnpickler(opened).load()
            # torch would unpickle any entry that is no tensor.
            if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
                raise pickle.UnpicklingError("it lists more than tensors")
        except (OSError, EOFError, pickle.UnpicklingError, AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"{file} is no index of an optimizer's shares ({brief(error)}), and nothing in it was run. "
                "If it is not the checkpoint's own, remove its folder."
            ) from None
        return index
