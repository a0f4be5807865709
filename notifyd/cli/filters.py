"""The options that choose rows, which `list`, `retry` and `cancel` share."""

import functools
import inspect
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any

import typer

from notifyd.config.values import parse_duration
from notifyd.filters import Filter, Moment
from notifyd.rows import Status


def takes_filter(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command these options, in place of its parameter `wanted`, which gets the Filter."""
    shared = inspect.signature(_filter).parameters

    @functools.wraps(command)
    def with_options(**options: Any) -> None:
        command(wanted=_filter(**{name: options.pop(name) for name in shared}), **options)

    own = [each for name, each in inspect.signature(command).parameters.items() if name != "wanted"]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*shared.values(), *own)]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _text(text: str) -> str:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise typer.BadParameter("must be text, and not empty")
    return text


def _trimmed(text: str) -> str:
    return _text(text).strip()


def _moment(text: str | None, option: str, *, days_later: int = 0) -> Moment | None:
    """`days_later` moves a date that has no time."""
    if text is None:
        return None
    text = text.strip()
    try:
        if not re.match(r"\d{4}-", text):
            return timedelta(seconds=parse_duration(text))
        if len(text) == len("2026-12-24"):
            return datetime.combine(date.fromisoformat(text) + timedelta(days=days_later), time())
        return datetime.fromisoformat(re.sub(r"(?i) ?(UTC|Z)$", "Z", text))
    except (ValueError, OverflowError):
        expected = "must be a duration such as 2h, a date such as 2026-12-24, or a time such as '2026-12-24 14:30'"
        raise typer.BadParameter(expected, param_hint=option) from None


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = _text(text).partition("=")
    if not (key and equals):
        raise typer.BadParameter("must be KEY=VALUE, such as order=48213", param_hint="--metadata")
    return key, value


def _filter(
    status: Annotated[
        list[Status] | None, typer.Option(case_sensitive=False, help="With this status. May be repeated.")
    ] = None,
    recipient: Annotated[
        str | None,
        typer.Option(
            parser=_trimmed,
            metavar="ADDRESS",
            help="In To, Cc or Bcc: a whole address, or a part such as @example.com.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="Finished, or else created, since: 2h (ago), 2026-12-24, '2026-12-24 14:30'."
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The same, but before. A date includes that day.")
    ] = None,
    route: Annotated[str | None, typer.Option(parser=_trimmed, metavar="NAME", help="On this route.")] = None,
    category: Annotated[str | None, typer.Option(parser=_trimmed, metavar="NAME", help="In this category.")] = None,
    template: Annotated[str | None, typer.Option(parser=_trimmed, metavar="NAME", help="From this template.")] = None,
    key: Annotated[
        str | None, typer.Option("--key", parser=_text, metavar="KEY", help="With this idempotency_key.")
    ] = None,
    message_id: Annotated[
        str | None, typer.Option(parser=_trimmed, metavar="ID", help="With this Message-ID, with or without <>.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(parser=_trimmed, metavar="TEXT", help="With this text in the subject.")
    ] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="With this in its metadata. May be repeated.")
    ] = None,
) -> Filter:
    return Filter(
        statuses=tuple(status or ()),
        recipient=recipient,
        since=_moment(since, "--since"),
        until=_moment(until, "--until", days_later=1),
        route=route and route.lower(),
        category=category,
        template=template,
        key=key,
        message_id=message_id,
        subject=subject,
        metadata=tuple(map(_pair, metadata or ())),
    )
