"""For the wheel: its dependencies are requirements.txt, and it holds the whole repository as plainloop/copy."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder
from hatchling.metadata.plugin.interface import MetadataHookInterface


class RequirementsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = Path(self.root, "requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [line for line in lines if line and not line.startswith("#")]


class CopyHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()  # Hatch packs a file once only, and the package is needed twice.
        for file in SdistBuilder(self.root).recurse_included_files():  # Every file that .gitignore lets through.
            target = Path(self.staging.name, file.distribution_path)
            target.parent.mkdir(parents=True, exist_ok=True)
            build_data["force_include"][str(shutil.copy(file.path, target))] = (
                f"plainloop/copy/{file.distribution_path}"
            )
