"""Output for people and for programs. Text from a model is never markup or an escape code."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click
import numpy as np

from opulate.schema.errors import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

T = TypeVar("T")

_UNWRAPPED = 100_000  # a pipe has no width, and grep wants each row on one line

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")


def console(*, stderr: bool = False) -> Console:
    """A rich console that takes strings literally."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if reconfigure := getattr(stream, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # names need not fit the terminal's encoding
    width = None if stream.isatty() else _UNWRAPPED
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def plain(value: object, style: str = "") -> Text:
    """`value` as styled text, with control characters spelled out."""
    from rich.text import Text

    return value if isinstance(value, Text) else Text(printable(str(value)), style)


def say(*parts: object, style: str = "", stderr: bool = False) -> None:
    """Print one line. Parts made by `plain` keep their own style."""
    console(stderr=stderr).print(*(plain(part, style) for part in parts), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print rows under headers. A header that starts with ">" aligns its column to the right."""
    from rich.table import Table

    names = [header.removeprefix(">") for header in headers]
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [
        max([len(name), *(row[column].cell_len for row in cells)])
        for column, name in enumerate(names)
    ]
    if title:
        say(title, style="bold")
    out = console()
    if sum(widths) + 2 * (len(widths) - 1) <= out.width:
        # rich's layout takes a millisecond a row, and is needed only to wrap.
        lines = [[plain(name, "dim") for name in names], *cells]
        _print_unwrapped(out, lines, widths, [header.startswith(">") for header in headers])
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header, name in zip(headers, names, strict=True):
        is_number = header.startswith(">")
        table.add_column(
            name, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in cells:
        table.add_row(*row)
    out.print(table)


def _print_unwrapped(
    out: Console, rows: Sequence[Sequence[Text]], widths: Sequence[int], right: Sequence[bool]
) -> None:
    from rich.segment import Segment, Segments

    segments = []
    for row in rows:
        gap = 0
        for cell, width, is_right in zip(row, widths, right, strict=True):
            spare = width - cell.cell_len
            if cell:
                segments.append(Segment(" " * (gap + spare * is_right)))
                segments.append(Segment(cell.plain, out.get_style(cell.style or "none")))
                gap = spare * (not is_right) + 2
            else:
                gap += width + 2
        segments.append(Segment.line())
    out.print(Segments(segments))


def print_json(document: object) -> None:
    """Print strict JSON: numbers that are not finite become null."""
    click.echo(json.dumps(_jsonable(document), indent=2, allow_nan=False))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar on standard error if that is a terminal."""
    from rich import progress

    errors = console(stderr=True)
    yield from progress.track(
        items, description, console=errors, transient=True, disable=not errors.is_terminal
    )
