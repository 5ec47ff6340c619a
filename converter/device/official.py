"""`OfficialRuntime`: another Python's `mindspore_lite`, in a process that may crash or hang."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from opulate.base.errors import InputError, UnsupportedError, printable
from opulate.graph import Builder, Model
from opulate.schema.dtypes import Array

PATIENCE_SECONDS = 120

_REPLY = "reply:"
_LOGGED_ERROR = re.compile(r"ERROR\](?:.*?\[(?:\S*/)?(\S+:\d+)\] \S*\])? (.*)")


class DeviceError(Exception):
    """The official runtime refused the model, crashed or hung."""


class OfficialRuntime(ExitStack):
    """A context manager. Each run gets a process of its own, and `seconds` to finish."""

    def __init__(self, python: str | os.PathLike[str], seconds: int = PATIENCE_SECONDS) -> None:
        super().__init__()
        if os.name != "posix":
            raise UnsupportedError("running on mindspore_lite needs a system that has fork")
        name = printable(os.fspath(python))
        if not (program := shutil.which(python)):
            raise InputError(f"{name} is no program; expected a Python that has mindspore_lite")
        self._seconds = seconds
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        # As text, since the script's neighbours would hide modules such as `types`.
        script = Path(__file__).with_name("server.py").read_text(encoding="utf-8")
        log = self._folder / "log"
        try:
            self._server = subprocess.Popen(
                [Path(program).absolute(), "-c", script, str(seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(log.open("wb")),
                cwd=self._folder,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self.close()
            raise InputError(f"{name} does not start: {error.strerror}") from error
        self.enter_context(self._server)
        self.callback(self._stop)
        self.version = printable(self._reply(PATIENCE_SECONDS))
        if not self.version:
            lines = log.read_text(errors="replace").strip().splitlines() or ["it gave no answer"]
            self.close()
            raise InputError(f"{name} cannot run mindspore_lite: {printable(lines[-1])}")

    def run(
        self, model: Model | bytes, inputs: Sequence[Array], threads: int = 1, float16: bool = False
    ) -> list[Array]:
        """The model's outputs. With `float16` enabled, a runtime that has none is refused."""
        if float16 and not self.has_float16:
            raise UnsupportedError(
                f"this MindSpore Lite {self.version} has no float16 kernels, and would compute in "
                "float32; only a build for ARM64 has them, on a CPU of Armv8.2 or later"
            )
        return self._run(model, inputs, threads, "float16" if float16 else "float32")

    @cached_property
    def has_float16(self) -> bool:
        """Whether enabling float16 does anything. Other builds take the setting and ignore it."""
        builder = Builder()
        x = builder.input("x", (8,))
        odd = np.full(8, 2049, np.float32)  # the first whole number that float16 lacks
        (y,) = self._run(builder.finish(y=builder.add("Abs", x)), [odd], 1, "float16")
        return not np.array_equal(y, odd)

    def _run(
        self, model: Model | bytes, inputs: Sequence[Array], threads: int, precision: str
    ) -> list[Array]:
        if any(value.dtype.kind in "OSU" for value in inputs):
            raise UnsupportedError("the Python package of MindSpore Lite takes no strings")
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            folder = Path(scratch)
            (folder / "model.ms").write_bytes(
                model.to_bytes() if isinstance(model, Model) else model
            )
            np.savez(folder / "inputs.npz", *(np.array(value, order="C") for value in inputs))
            print(threads, precision, folder.name, file=self._server.stdin, flush=True)
            if not (reply := self._reply(self._seconds + 10)):
                raise UnsupportedError("the process that runs mindspore_lite has ended")
            if code := int(reply):
                raise DeviceError(self._reason(code, (folder / "log").read_text(errors="replace")))
            with np.load(folder / "outputs.npz") as outputs:
                return list(outputs.values())

    def _reply(self, seconds: int) -> str:
        """Empty if the server ends, or has to be ended. A wrapper script may print other lines."""
        assert self._server.stdout
        timer = threading.Timer(seconds, self._stop)
        timer.start()
        try:
            replies = (line for line in self._server.stdout if line.startswith(_REPLY))
            return next(replies, "").removeprefix(_REPLY).strip()
        finally:
            timer.cancel()

    def _reason(self, code: int, log: str) -> str:
        if code == -signal.SIGALRM:
            return f"hangs: no result after {self._seconds} s"
        if code < 0:
            return f"crashes: {signal.strsignal(-code)}"
        # It logs this as an error on meeting any loop, and carries on.
        errors = [e for e in _LOGGED_ERROR.findall(log) if "has been infer shape" not in e[1]]
        place, text = errors[0] if errors else ("", f"exit code {code}")
        return printable(f"fails: {text.strip()[:200]}" + f" ({place})" * bool(place))

    def _stop(self) -> None:
        """The server leads a process group of its own, which holds any run under way."""
        if self._server.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
