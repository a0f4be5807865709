"""Takes the client's files from the full package, so that there is one copy of the source."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        is_from_an_sdist = (here / "PKG-INFO").exists()
        package = (here if is_from_an_sdist else here.parent) / "notifyd"
        build_data["force_include"] |= {str(package / name): f"notifyd/{name}" for name in self.config["files"]}
