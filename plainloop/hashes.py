"""Quick hashes of plain values, of files and of code in memory."""

import json
from pathlib import Path
from typing import Any

import xxhash

_in_order = json.JSONEncoder(sort_keys=True).encode


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_in_order(value).encode())


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def hash_object(value: Any) -> str | None:
    """By its name if a module defines it; else by its code and all that it refers to. None if it cannot be pickled."""
    from datasets.fingerprint import Hasher  # Here, so that a report starts without it.

    try:
        return Hasher.hash(value)
    except Exception:
        return None
