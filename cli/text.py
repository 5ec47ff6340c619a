"""Text files as people's editors save them."""

from __future__ import annotations

import json
import re

from opulate.schema.errors import FormatError, printable
from opulate.schema.files import PathLike, read_source

_LINE_END = re.compile(r"\r*\n|\r")


def read_text(path: PathLike) -> str:
    """The text of a Unicode file, without its byte order mark, each line ending in a newline."""
    data = read_source(path)[0]
    try:
        return _LINE_END.sub("\n", data.decode(json.detect_encoding(data)).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        fault = f"expected text in UTF-8 or UTF-16, but byte {error.start} is neither"
        raise FormatError(f"{printable(str(path))}: {fault}") from None


def read_lines(path: PathLike) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number counted from 1."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]
