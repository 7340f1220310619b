"""The folder that export.py writes: whole or absent, and never in place of something that it needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from plainloop.config import Model
from plainloop.console import say
from plainloop.errors import UserError
from plainloop.exporting.modelfile import Inexpressible, modelfile
from plainloop.exporting.word_splitting import match_word_splitting
from plainloop.models.origins import base_of, described_by
from plainloop.models.settings import FILE as SETTINGS
from plainloop.runners.decoding import Decoder
from plainloop.storage.files import remove, saving


def check_output(out: Path, options: Model, overwrite: bool) -> None:
    for source in filter(None, [options, described_by(options), base_of(options)]):
        if Path(source.name).is_dir() and Path(source.name).resolve().is_relative_to(out.resolve()):
            raise UserError(f"{out} holds '{source.name}', which the export is made from. Choose another folder.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not overwrite:
        raise UserError(f"{out} exists. Choose another folder, or add --overwrite to replace it.")
    if not (out / SETTINGS).exists():
        raise UserError(f"{out} is no model that plainloop wrote, so --overwrite does not replace it.")


@contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `out` at the end. What a killed export left is removed first."""
    for path in out.parent.iterdir() if out.parent.is_dir() else []:
        found = re.fullmatch(rf"\.{re.escape(out.name)}\.(?:(\d+)\.plainloop\.partial|plainloop\.old)", path.name)
        if found and not (found[1] and psutil.pid_exists(int(found[1]))):
            remove(path)
    with saving(out) as folder:
        folder.mkdir()
        yield folder


def write_modelfile(task: Any, decoder: Decoder, folder: Path) -> None:
    try:
        (folder / "Modelfile").write_text(modelfile(task.chat, decoder), encoding="utf-8")
        match_word_splitting(folder)
    except (Inexpressible, UserError) as cause:
        say(f"Note: there is no Modelfile, as {cause}. Ollama could not give the model the prompts it was trained on.")
