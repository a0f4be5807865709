"""Trying a folder of templates before any mail depends on it."""

from collections.abc import Iterator
from pathlib import Path

from notifyd.mail.content import Content, InvalidMail, RenderingFailed
from notifyd.mail.naming import fallbacks
from notifyd.templates.rendering import FILES, Templates

EXAMPLE = "example.json"


def preview(templates: Templates, name: str, data: Path | None, locale: str | None) -> dict[str, str]:
    """Raises RenderingFailed."""
    try:
        text = data.read_text(encoding="utf-8-sig") if data else None
        content = Content(None, template=name, data=text, locale=locale)
        return templates.render(content, {"unsubscribe_url": "https://example.com/unsubscribe"})
    except (InvalidMail, OSError, UnicodeError) as error:
        raise RenderingFailed(f"template {name}: {error}") from None


def trials(templates: Templates) -> Iterator[tuple[str, str | None]]:
    """Compiles each file, and renders each example in each language. Yields what was tried, and what went wrong."""
    folder = templates.folder
    for file in folder.list_templates():
        try:
            templates.compile(file)
            yield file, None
        except RenderingFailed as error:
            yield file, str(error)
    for example in sorted(folder.path.glob(f"*/**/{EXAMPLE}")):
        name = example.parent.relative_to(folder.path).as_posix()
        languages = {each for file in FILES.values() for each in folder.versions(f"{name}/{file}") if fallbacks(each)}
        for language in [] if name.startswith(".") else [None, *sorted(languages)]:
            trial = f"{name}/{EXAMPLE}" + (f", in {language}" if language else "")
            try:
                preview(templates, name, example, language)
                yield trial, None
            except RenderingFailed as error:
                yield trial, str(error)
