"""Output for people and for programs. Text from a model is never markup or an escape code."""

from __future__ import annotations

import json
import math
import sys
import textwrap
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import click
import numpy as np

from opulate.base.errors import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

T = TypeVar("T")

_UNWRAPPED = 100_000  # a pipe has no width, and grep wants each row on one line
_GAP = 2
_SECONDS_BETWEEN_LINES = 5
_LEAST_WRAPPED = 20

owes_json = ContextVar("owes_json", default=False)
"""Whether --json was given, and no document has been printed yet."""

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
    """Print rows under headers. A header that starts with ">" aligns its column to the right.

    Where the terminal is too narrow, a column of long names gets lines of its own, so that they
    can still be copied, and the last column wraps.
    """
    from rich.segment import Segment, Segments

    out = console()
    lines = [[plain(header.removeprefix(">"), "dim") for header in headers]]
    lines += [[plain(cell) for cell in row] for row in rows]
    widths = [max(line[column].cell_len for line in lines) for column in range(len(headers))]
    right = [header.startswith(">") for header in headers]
    lifted = _columns_to_lift(widths, out.width)
    below = [0] * bool(lifted) + widths[lifted:]  # an empty column indents the rest
    indent = sum(below[:-1]) + _GAP * (len(below) - 1)

    # rich's own tables take a millisecond a row.
    segments = []
    for *cells, last in lines:
        first, *more = _wrapped(last, out.width - indent)
        rest = [plain("")] * bool(lifted) + [*cells[lifted:], first]
        laid_out = [_spaced(cells[:lifted], widths, right)] * bool(lifted)
        laid_out.append(_spaced(rest, below, right[-len(below) :]))
        laid_out += [[(indent, part)] for part in more]
        for line in laid_out:
            for gap, cell in line:
                style = out.get_style(cell.style or "none")
                segments += [Segment(" " * gap), Segment(cell.plain, style)]
            segments.append(Segment.line())
    if title:
        say(title, style="bold")
    out.print(Segments(segments), crop=False)


def _columns_to_lift(widths: Sequence[int], available: int) -> int:
    """How many columns go on a line of their own: up to the names, which come first or second."""
    *leading, last = widths
    needed = sum(leading) + _GAP * len(leading) + min(last, _LEAST_WRAPPED)
    names = max(leading[:2], default=0)
    return leading.index(names) + 1 if needed > available and names > _LEAST_WRAPPED else 0


def _wrapped(text: Text, width: int) -> list[Text]:
    if text.cell_len <= width or width < _LEAST_WRAPPED // 2:
        return [text]
    parts = textwrap.wrap(text.plain, width, break_long_words=False, break_on_hyphens=False)
    return [plain(part, str(text.style)) for part in parts] or [text]


def _spaced(
    cells: Sequence[Text], widths: Sequence[int], right: Sequence[bool]
) -> list[tuple[int, Text]]:
    """Each cell that is not empty, with the number of spaces before it."""
    spaced, gap = [], 0
    for cell, width, is_right in zip(cells, widths, right, strict=False):
        spare = width - cell.cell_len
        if cell:
            spaced.append((gap + spare * is_right, cell))
            gap = spare * (not is_right) + _GAP
        else:
            gap += width + _GAP
    return spaced


def print_json(document: object) -> None:
    """Print strict JSON: numbers that are not finite become null."""
    owes_json.set(False)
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


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal, or now and then a line in a log."""
    from rich import progress

    errors, said = console(stderr=True), time.monotonic()
    if errors.is_terminal:
        yield from progress.track(items, description, len(items), console=errors, transient=True)
        return
    for done, item in enumerate(items):
        if time.monotonic() > said + _SECONDS_BETWEEN_LINES:
            say(f"{description}: {done:,} of {len(items):,}", style="dim", stderr=True)
            said = time.monotonic()
        yield item
