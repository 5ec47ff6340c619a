"""Text files as people's editors save them."""

from __future__ import annotations

import codecs
import re

from opulate.schema.errors import FormatError, printable
from opulate.schema.files import PathLike, read_source

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKED = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_LINE_END = re.compile(r"\r*\n|\r")


def read_text(path: PathLike) -> str:
    """The file's text, in UTF-8, UTF-16 or Windows-1252, with every line end as a newline."""
    data = read_source(path)[0]
    marked = [encoding for marks, encoding in _MARKED if data.startswith(marks)]
    for encoding in marked or _unmarked_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return _LINE_END.sub("\n", text.lstrip("\ufeff").rstrip("\x1a"))
    raise FormatError(f"{printable(str(path))}: this is not a text file; save it as UTF-8")


def _unmarked_encodings(data: bytes) -> list[str]:
    if b"\0" in data:  # Latin text in UTF-16 has a zero in every other byte
        return ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    return ["utf-8-sig", "cp1252"]


def read_lines(path: PathLike) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number counted from 1."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]
