"""A model's names in source code: as string literals, or made into identifiers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from importlib import resources
from string import Template

_PLAIN = frozenset(range(32, 127)) - set(b'"\\?')  # two question marks may start a trigraph
_RESERVED = re.compile(
    "alignas|and|asm|auto|await|bool|break|case|catch|char|class|const|constructor|continue|"
    "debugger|default|delete|do|double|else|enum|explicit|export|extends|extern|false|finally|"
    "float|for|friend|function|goto|if|import|in|inline|instanceof|int|long|mutable|namespace|new|"
    "not|null|operator|or|private|protected|public|register|return|short|signed|sizeof|static|"
    "struct|super|switch|template|this|throw|true|try|typedef|typename|typeof|union|unsigned|"
    "using|var|virtual|void|volatile|while|with|xor|yield"
)


def template(name: str, /, **values: object) -> str:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    return Template(text).substitute(values) if values else text


def indented(lines: Iterable[str], indent: int = 4) -> str:
    return "".join(f"\n{' ' * indent}{line}" for line in lines)


def c_string(text: str) -> str:
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in data) + '"'


def ets_string(text: str) -> str:
    return json.dumps(text)


def snake_case(names: Iterable[str], fallback: str) -> list[str]:
    """Identifiers that stay distinct in upper case and in camel case too."""
    found: dict[str, str] = {}
    for name in names:
        words = re.findall("[a-z0-9]+", re.sub("([a-z])([A-Z])", r"\1_\2", name).lower())
        if not words or words[0][0].isdigit() or _RESERVED.fullmatch("_".join(words)):
            words.insert(0, fallback)
        while "".join(words) in found:
            words.append(str(len(found)))
        found["".join(words)] = "_".join(words)
    return list(found.values())


def pascal_case(identifier: str) -> str:
    return "".join(word.capitalize() for word in identifier.split("_"))


def camel_case(identifier: str) -> str:
    return identifier[0] + pascal_case(identifier)[1:]
