"""templates check and templates preview. Neither needs a database."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import FAILED, ConfigOption, Failure, JsonOption
from notifyd.config.loading import SettingsError, load_template_settings, settings_path
from notifyd.config.settings import TemplateSettings
from notifyd.mail.content import is_template_name

if TYPE_CHECKING:
    from notifyd.templates.rendering import Templates

FolderOption = Annotated[
    Path | None,
    typer.Option("--templates", exists=True, file_okay=False, metavar="FOLDER", help="In place of templates.path."),
]


def check(folder: FolderOption = None, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Compile every file, and render each example.json."""
    from notifyd.templates.rendering import trials

    results = dict(trials(_templates(folder, config)))
    if not results:
        raise Failure("the folder has no .txt or .html file")
    if json:
        checks = [{"check": name, "ok": not error, "detail": error} for name, error in results.items()]
        output.as_json({"ok": not any(results.values()), "checks": checks})
    else:
        output.lines(f"FAILED  {name}: {error}" if error else f"ok      {name}" for name, error in results.items())
    if any(results.values()):
        raise typer.Exit(FAILED)


def preview(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The template.")],
    data: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="JSON. Else its example.json.")
    ] = None,
    locale: Annotated[str | None, typer.Option(metavar="L", help="Else templates.locale.")] = None,
    html: Annotated[bool, typer.Option("--html", help="Print only the HTML, to open in a browser.")] = False,
    folder: FolderOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Print the mail that a template gives."""
    from notifyd.templates import rendering

    templates = _templates(folder, config)
    example = templates.folder.path / name / rendering.EXAMPLE
    if not data and is_template_name(name) and example.is_file():
        data = example
    mail = rendering.preview(templates, name, data, locale)
    if json:
        output.as_json(mail)
    elif not html:
        output.block(f"Subject: {mail['subject']}\n\n{mail['body_text']}")
        output.block(f"--- body_html\n{mail['body_html']}" if "body_html" in mail else "--- no HTML")
    elif "body_html" in mail:
        output.file(mail["body_html"].encode())
    else:
        raise Failure(f"template {name} has no body.html")


def _templates(folder: Path | None, config: Path | None) -> "Templates":
    from notifyd.templates.rendering import Templates  # slow to import

    settings = TemplateSettings() if folder and not config else load_template_settings(config)
    if not (path := folder or settings.path):
        raise SettingsError(settings_path(config), "templates.path: is required, or --templates")
    return Templates(path, settings.locale)
