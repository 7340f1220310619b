"""Puts the whole repository into the wheel as plainloop/copy, so that no other name lands in site-packages."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder


class CopyHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()  # Hatch packs a file once only, and new.py is needed twice.
        for file in SdistBuilder(self.root).recurse_included_files():  # Every file that .gitignore lets through.
            target = Path(self.staging.name, file.distribution_path)
            target.parent.mkdir(parents=True, exist_ok=True)
            build_data["force_include"][str(shutil.copy(file.path, target))] = (
                f"plainloop/copy/{file.distribution_path}"
            )
