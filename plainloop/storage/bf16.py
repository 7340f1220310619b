"""checkpoint.dtype: round the weights of a folder that has just been written. The model in memory keeps its own."""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file


def round_to_bf16(folder: Path) -> None:
    size = 0
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as stored:
            metadata = stored.metadata()
        tensors = {n: t.bfloat16() if t.dtype == torch.float32 else t.clone() for n, t in load_file(file).items()}
        file.unlink()
        save_file(tensors, file, metadata)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if (file := folder / "config.json").exists():
        file.write_bytes(re.sub(rb'("(?:torch_)?dtype": )"float32"', rb'\1"bfloat16"', file.read_bytes()))
    for file in folder.glob("*.safetensors.index.json"):
        index = json.loads(file.read_text())
        index["metadata"]["total_size"] = size
        file.write_text(json.dumps(index, indent=2))
