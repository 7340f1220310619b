"""Puts the whole repository into the wheel as plainloop/copy, so that no other name lands in site-packages."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder


class CopyHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for file in SdistBuilder(self.root).recurse_included_files():  # Every file that .gitignore lets through.
            if file.relative_path != "PKG-INFO":
                build_data["force_include"][file.path] = f"plainloop/copy/{file.distribution_path}"
