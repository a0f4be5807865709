"""Finding the file for a locale, and reading it again when it changes."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
from jinja2.loaders import split_template_path

_NAME = re.compile(r"\w[\w .-]{0,99}(/\w[\w .-]{0,99}){0,9}")
# A POSIX locale may end in an encoding or a modifier, as de_DE.UTF-8 does.
_LOCALE = re.compile(r"([a-z]{2,3}(?:[-_][a-z0-9]{1,8}){0,6})(?:[.@][\w.@-]{1,30})?", re.ASCII)


def is_a_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def fallbacks(locale: str) -> list[str]:
    """`pt_BR` gives pt-br and pt. What is no locale gives nothing."""
    found = _LOCALE.fullmatch(locale.strip().lower())
    parts = re.split("[-_]", found[1]) if found else []
    return ["-".join(parts[:length]) for length in range(len(parts), 0, -1)]


class Folder(jinja2.BaseLoader):
    def __init__(self, path: Path) -> None:
        self.path = path

    def versions(self, name: str) -> dict[str, str]:
        """The files for a name such as reset/body.html, by language. That name itself has the language ""."""
        *folders, file = split_template_path(name) or [""]
        stem, _, ending = file.rpartition(".")
        try:
            files = os.listdir(self.path.joinpath(*folders))  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            each[len(stem) + 1 : -len(ending) - 1].lower().replace("_", "-"): "/".join([*folders, each])
            for each in files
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
        return sorted(each.as_posix() for each in files if is_a_name(each.as_posix()))


def _version(file: Path) -> tuple[int, ...] | None:
    """More than the time of change, which a deployment may keep as it was."""
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
