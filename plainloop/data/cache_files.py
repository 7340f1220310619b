"""Files in the cache folder. One serves only while it is whole and the code that made it is unchanged."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from plainloop.console import say
from plainloop.errors import UserError, brief
from plainloop.hashes import digest, hash_file, hash_object
from plainloop.source_code import PACKAGE, Code, describe_code, is_in_memory_only, may_be_stale

Facts = dict[str, Any]


def open_entry(
    key: list[Any], suffix: str, write: Callable[[Path], Facts], makers: list[Any], named: list[str]
) -> tuple[Path, Facts]:
    """A file, and what `write` said of it. `makers` are the functions and classes that its content comes from.

    The first process to arrive writes it; the others wait on a file lock, which has no timeout to run into.
    """
    import datasets  # Here, so that a report starts without it.

    source_modules = [getattr(maker, "__module__", None) or "" for maker in makers]
    code = describe_code([*source_modules, "plainloop.data.sets"], named)
    hashes = [hash_object(maker) for maker in makers]
    name = digest([key, hashes, os.getcwd(), str(PACKAGE)])
    file = Path(datasets.config.HF_DATASETS_CACHE, "plainloop", name + suffix)

    def is_reusable() -> bool:
        """False for code defined in a notebook, or edited since it was imported."""
        return all(hashes) and not any(map(is_in_memory_only, source_modules)) and not may_be_stale(code)

    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if is_reusable() and (facts := _read_facts(file, code)):
                return file, facts
            file.with_suffix(".json").unlink(missing_ok=True)
            facts = _write(file, write) | {"code": code}
            if is_reusable():
                _write(file.with_suffix(".json"), lambda path: _write_facts(path, facts))
            return file, facts
    except OSError as error:
        raise UserError(f"Cannot write the token cache ({brief(error)}). Point HF_DATASETS_CACHE elsewhere.") from None


def _read_facts(file: Path, code: Code) -> Facts | None:
    if not file.with_suffix(".json").exists():
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        facts, checksum = json.loads(file.with_suffix(".json").read_text())
        if checksum == digest(facts) and facts["code"] != code:
            return None
        if checksum == digest(facts) and facts["hash"] == hash_file(file):
            return facts
    say(f"The token cache {file} is damaged, so it is made again.")
    return None


def _write_facts(file: Path, facts: Facts) -> Facts:
    file.write_text(json.dumps([facts, digest(facts)]))
    return facts


def _write(file: Path, write: Callable[[Path], Facts]) -> Facts:
    partial = file.with_suffix(".partial")
    try:
        facts = write(partial) | {"hash": hash_file(partial)}
        partial.replace(file)
        return facts
    finally:
        partial.unlink(missing_ok=True)
