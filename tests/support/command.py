"""Running the `opulate` command."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import opulate
from opulate.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
EDGES = EXAMPLES / "edges.ms"


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=_refuse)

    @property
    def error(self):
        """The message of a failure, which must be one line."""
        assert self.code != 0, self.out
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def invoke(*arguments):
    """In this process, which keeps none of the plugins that it loads."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), opulate.scoped_registrations():
        code = main(list(map(str, arguments)))
    return Result(code, out.getvalue(), err.getvalue())


def python(*arguments, path=None):
    """A new interpreter, which finds modules and installed packages in `path` first."""
    folders = filter(None, [str(path or ""), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return Result(done.returncode, done.stdout, done.stderr)
