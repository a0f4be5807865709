"""The options that choose rows, which `list`, `retry` and `cancel` share."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from notifyd.admin.filters import BadField, Filter, parse_filter
from notifyd.model.rows import Status
from notifyd.store.suppressions import KINDS


def _text(text: str) -> str:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise typer.BadParameter("must be text, and not empty")
    return text


def trimmed(text: str) -> str:
    return _text(text).strip()


def _option(metavar: str, help: str, *names: str, parser: Callable[[str], str] | None = trimmed) -> Any:
    return Annotated[str | None, typer.Option(*names, parser=parser, metavar=metavar, help=help)]


_STATUS = typer.Option(case_sensitive=False, metavar="STATUS", help=f"May be repeated: {', '.join(Status)}.")
_METADATA = typer.Option(metavar="KEY=VALUE", help="With this in its metadata. May be repeated.")
_OPTIONS = {
    "status": Annotated[list[Status] | None, _STATUS],
    "recipient": _option("ADDRESS", "In To, Cc or Bcc: a whole address, or a part such as @example.com."),
    "since": _option(
        "WHEN", "Finished (else created) since: 2h (ago), today, 2026-12-24, '2026-12-24 14:30'.", parser=None
    ),
    "until": _option("WHEN", "The same, but before. A date includes that day.", parser=None),
    "route": _option("NAME", "On this route."),
    "category": _option("NAME", "In this category."),
    "template": _option("NAME", "From this template."),
    "key": _option("KEY", "With this idempotency_key.", "--key", parser=_text),
    "message_id": _option("ID", "With this Message-ID, with or without <>."),
    "subject": _option("TEXT", "With this text in the subject."),
    "feedback": _option("KIND", f"With such a report: {', '.join(KINDS)}."),
    "metadata": Annotated[list[str] | None, _METADATA],
}


def takes_filter(command: Callable[..., None]) -> Callable[..., None]:
    """Adds these options to a command. It receives them as one Filter, in its parameter `wanted`."""

    @functools.wraps(command)
    def with_options(**options: Any) -> None:
        command(wanted=_filter(**{name: options.pop(name) for name in _OPTIONS}), **options)

    # Typer reads a command's options from its signature.
    kind, own = inspect.Parameter.KEYWORD_ONLY, inspect.signature(command).parameters
    parameters = [inspect.Parameter(name, kind, default=None, annotation=each) for name, each in _OPTIONS.items()]
    parameters += [each.replace(kind=kind) for name, each in own.items() if name != "wanted"]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _filter(status: list[Status] | None, metadata: list[str] | None, **texts: str | None) -> Filter:
    try:
        return parse_filter(statuses=tuple(status or ()), metadata=map(_text, metadata or ()), **texts)
    except BadField as error:
        raise typer.BadParameter(error.problem, param_hint=f"--{error.name}") from None
