"""Printing. Whatever is passed in is shown as text, never as markup or terminal escapes."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence

from notifyd.cli.common import Failure
from notifyd.text import printable

_STYLES = dict.fromkeys(["done", "sent", "ok"], "green") | dict.fromkeys(["rejected", "expired", "FAILED"], "red")
_STYLES |= dict.fromkeys(["partial", "uncertain", "deferred"], "yellow")


def line(text: str = "") -> None:
    _write(printable(text) + "\n")


def lines(texts: Iterable[str]) -> None:
    _write("".join(printable(each) + "\n" for each in texts))


def block(text: str) -> None:
    lines(re.split(r"\r?\n", text.expandtabs()))


def file(data: bytes) -> None:
    """Byte for byte, but for a terminal."""
    block(data.decode(errors="backslashreplace")) if sys.stdout.isatty() else _write(data)


def as_json(value: object) -> None:
    _write(json.dumps(value, indent=2) + "\n")


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """A Rich table on a terminal. Anywhere else, plain columns with one row to a line, for grep."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    if sys.stdout.isatty():
        _write(_rich_table(cells, header))
        return
    cells = [list(header), *cells] if header else cells
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    _write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def moment(time: str | None) -> str:
    """An ISO time, to the second."""
    return re.sub(r"\.\d+", "", time or "").replace("T", " ", 1)


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def _rich_table(cells: list[list[str]], header: Sequence[str]) -> str:
    # Imported here so that scripts and the daemon don't pay for it.
    from rich import box, console, table, text

    drawn = table.Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for index, column in enumerate(zip(*cells, strict=True)):
        short = max(map(len, column)) <= 10
        drawn.add_column(header[index] if header else "", overflow="fold", no_wrap=short)
    for row in cells:
        drawn.add_row(*(text.Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    terminal = console.Console()
    with terminal.capture() as captured:
        terminal.print(drawn)
    return captured.get()


def _write(text: str | bytes) -> None:
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace") if isinstance(text, str) else text)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Else Python tries again on the way out, and prints a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise Failure(f"can't write the output: {error.strerror}") from None
