"""The examples in a page of the manual, as a program."""

import re
import shlex
from pathlib import Path

from support.command import python

BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)


def script_of(text):
    """The page's Python blocks and `opulate` commands, in order, as one program."""
    parts = []
    for language, block in BLOCK.findall(text):
        if language == "python":
            parts.append(block)
            continue
        for line in re.findall(r"(?:^|\.venv/bin/)opulate (.*)", block.replace("\\\n", " "), re.M):
            arguments = shlex.split(line, comments=True)
            parts.append(f"assert _command({arguments!r}) == 0, {line!r}")
    return "\n".join(parts)


def run_page(text):
    """Run the page's examples in a new interpreter, in the current folder."""
    script = Path("page.py")
    script.write_text(f"from opulate.cli import main as _command\n{script_of(text)}", "utf-8")
    result = python(script)
    assert result.code == 0, result.err
