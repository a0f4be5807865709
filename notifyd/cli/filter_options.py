"""The options that choose rows, which `list`, `retry` and `cancel` share."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from notifyd.admin.filters import Filter, parse_moment, parse_pair
from notifyd.model.rows import Status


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


def trimmed(text: str) -> str:
    return _text(text).strip()


@contextlib.contextmanager
def _reading(option: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def _filter(
    status: Annotated[
        list[Status] | None,
        typer.Option(case_sensitive=False, metavar="STATUS", help=f"May be repeated: {', '.join(Status)}."),
    ] = None,
    recipient: Annotated[
        str | None,
        typer.Option(
            parser=trimmed,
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
    route: Annotated[str | None, typer.Option(parser=trimmed, metavar="NAME", help="On this route.")] = None,
    category: Annotated[str | None, typer.Option(parser=trimmed, metavar="NAME", help="In this category.")] = None,
    template: Annotated[str | None, typer.Option(parser=trimmed, metavar="NAME", help="From this template.")] = None,
    key: Annotated[
        str | None, typer.Option("--key", parser=_text, metavar="KEY", help="With this idempotency_key.")
    ] = None,
    message_id: Annotated[
        str | None, typer.Option(parser=trimmed, metavar="ID", help="With this Message-ID, with or without <>.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(parser=trimmed, metavar="TEXT", help="With this text in the subject.")
    ] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="With this in its metadata. May be repeated.")
    ] = None,
) -> Filter:
    with _reading("--since"):
        start = parse_moment(since)
    with _reading("--until"):
        end = parse_moment(until, days_later=1)
    with _reading("--metadata"):
        pairs = tuple(parse_pair(_text(each)) for each in metadata or ())
    return Filter(
        statuses=tuple(status or ()),
        recipient=recipient,
        since=start,
        until=end,
        route=route,
        category=category,
        template=template,
        key=key,
        message_id=message_id,
        subject=subject,
        metadata=pairs,
    )
