"""Text files: Unicode, unless the user names another encoding. None is ever guessed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opulate.base.errors import FormatError, InputError, printable
from opulate.base.files import PathLike, read_source

_LINE_END = re.compile(r"\r*\n|\r")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")  # "surrogateescape" puts stray bytes in this range

_chosen: ContextVar[str] = ContextVar("encoding", default="utf-8")


@contextmanager
def reading_as(encoding: str) -> Iterator[None]:
    """Within the block, take `encoding` in place of UTF-8 for files with no byte order mark."""
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"expected an encoding such as gbk, found {encoding!r}") from None
    token = _chosen.set(encoding)
    try:
        yield
    finally:
        _chosen.reset(token)


def read_text(path: PathLike, uncommented: Callable[[str], str] = str) -> str:
    """The text of a file, without its byte order mark, and with newlines as its line ends.

    `uncommented` takes the comments out of the text, and with them any stray bytes in them.
    """
    return decode_text(read_source(path)[0], printable(str(path)), uncommented)


def decode_text(data: bytes, name: str, uncommented: Callable[[str], str] = str) -> str:
    """As `read_text`, for the bytes of the file that messages call `name`."""
    form = json.detect_encoding(data)  # which of UTF-8, UTF-16 and UTF-32
    encoding = _chosen.get() if form == "utf-8" else form
    advice = "save it as UTF-8, or name its encoding, as in --encoding gbk or --encoding cp1252"
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise FormatError(f"{name}: {error}; {advice}") from None
    text = uncommented(_LINE_END.sub("\n", text.lstrip("\ufeff")))
    if stray := _NO_TEXT.search(text):
        line, byte = text.count("\n", 0, stray.start()) + 1, ord(stray[0]) & 0xFF
        raise FormatError(f"{name}, line {line}: byte {byte:#04x} is not {encoding} text; {advice}")
    return text


def read_lines(path: PathLike) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number counted from 1."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]
