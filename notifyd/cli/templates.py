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

    if not (results := list(trials(_templates(folder, config)))):
        raise Failure("the folder has no .txt or .html file")
    ok = all(each.ok for each in results)
    if json:
        output.as_json({"ok": ok, "checks": [each._asdict() for each in results]})
    else:
        output.lines(
            f"{'ok' if each.ok else 'FAILED':8}{': '.join(filter(None, [each.check, each.detail]))}" for each in results
        )
    if not ok:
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
