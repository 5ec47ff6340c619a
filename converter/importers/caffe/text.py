"""Protobuf's text format, read with no schema: each fork of Caffe has fields of its own."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

from opulate.base.errors import FormatError

Block: TypeAlias = dict[str, list[Any]]
"""Each field's values: numbers, bools, strings, an enum's words, or blocks."""

_TOKEN = re.compile(
    r"""(?P<blank>[\s,;]+|\#.*)|(?P<text>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    |(?P<word>[\w.+-]+)|(?P<mark>.)""",
    re.VERBOSE,
)
_INTEGER = re.compile(r"[+-]?\d{1,19}")
_OTHER_BASE = re.compile(r"[+-]?0(?:([0-7]{1,21})|x[\da-f]{1,16})", re.IGNORECASE)
_FLOAT = re.compile(r"([+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|nan))f?", re.IGNORECASE)
_TRUTHS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}
_MOST_DEPTH = 100  # as in protobuf; Python recurses to print or compare a block


def without_comments(text: str) -> str:
    return _TOKEN.sub(lambda token: "" if token[0][0] == "#" else token[0], text)


def parse(text: str) -> Block:
    blocks: list[Block] = [{}]
    lists: list[str | None] = [None]
    """For each open block, the field whose values are being listed in square brackets."""
    field = None
    for match in _TOKEN.finditer(text):
        kind, token, target = match.lastgroup, match.group(), field or lists[-1]
        if kind == "blank" or (token == ":" and field):
            continue
        if kind == "word" and not target and token.isidentifier():
            field = token
            continue
        if target and (kind != "mark" or token in "{<"):
            value: Any = {} if kind == "mark" else token[1:-1] if kind == "text" else _scalar(token)
            blocks[-1].setdefault(target, []).append(value)
            if isinstance(value, dict):
                blocks.append(value)
                lists.append(None)
                if len(blocks) > _MOST_DEPTH:
                    raise _fault(match, f"blocks are nested more than {_MOST_DEPTH} deep")
        elif (token == "[" and field) or (token == "]" and lists[-1]):
            lists[-1] = field
        elif token in "}>" and not target and len(blocks) > 1:
            del blocks[-1], lists[-1]
        else:
            raise _fault(match, f"did not expect {token[:40]!r}")
        field = None
    if field or lists != [None]:
        raise FormatError("the net's text is cut short, or a bracket is not closed")
    return blocks[0]


def _fault(token: re.Match[str], reason: str) -> FormatError:
    line = token.string.count("\n", 0, token.start()) + 1
    return FormatError(f"line {line}: {reason}")


def _scalar(word: str) -> int | float | str:
    if based := _OTHER_BASE.fullmatch(word):
        return int(word, 8 if based[1] else 16)
    if _INTEGER.fullmatch(word):
        return int(word)
    number = _FLOAT.fullmatch(word)
    return float(number[1]) if number else _TRUTHS.get(word, word)
