"""Finding the file for a locale, and reading it again when it changes."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
from jinja2.loaders import split_template_path

from notifyd.mail.content import is_template_name

Version = tuple[int, int, int]

_SETTLED_NS = 10**9


class Folder(jinja2.BaseLoader):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._listed: dict[str, tuple[Version, dict[str, str]]] = {}

    def versions(self, name: str) -> dict[str, str]:
        """The files for a name such as reset/body.html, by language. The file with no language has the key ""."""
        *folders, file = split_template_path(name) or [""]
        folder = "/".join([str(self.path), *folders])
        if not (version := _version(folder)):
            return {}
        if (known := self._listed.get(name)) and known[0] == version:
            return known[1]
        found = self._list(folder, folders, file)
        # Timestamps are coarse, so a second change soon after the first may not show. Cache only an older listing.
        if time.time_ns() - version[-1] > _SETTLED_NS:
            self._listed[name] = version, found
        return found

    def _list(self, folder: str, folders: list[str], file: str) -> dict[str, str]:
        stem, _, ending = file.rpartition(".")
        files = os.listdir(folder) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
        languages = {each: each.removesuffix(f".{ending}").removeprefix(stem).lstrip(".") for each in files}
        return {
            language.lower().replace("_", "-"): "/".join([*folders, each])
            for each, language in languages.items()
            if each.startswith(f"{stem}.") and each.endswith(f".{ending}")
        }

    def choose(self, name: str, languages: Sequence[str]) -> tuple[str, str] | None:
        """The first of the languages that there is a file for, and that file."""
        versions = self.versions(name)
        return next(((each, versions[each]) for each in languages if each in versions), None)

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        file = self.path.joinpath(*split_template_path(template))
        if not (version := _version(file)):
            raise jinja2.TemplateNotFound(template, f"there is no file {template}")
        return file.read_text(encoding="utf-8-sig"), template, lambda: _version(file) == version

    def list_templates(self) -> list[str]:
        files = (each.relative_to(self.path) for each in self.path.rglob("*") if each.suffix in (".txt", ".html"))
        return sorted(each.as_posix() for each in files if is_template_name(each.as_posix()))


def _version(file: Path | str) -> Version | None:
    """Doesn't rely on the modification time, which a deployment may preserve."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
