"""`run_source`: running a model on its own runtime, as the yardstick for a conversion."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opulate.base.errors import (
    InputError,
    OpulateError,
    UnsupportedError,
    printable,
)
from opulate.base.files import Source
from opulate.converter.sources import open_source
from opulate.converter.sources.base import Inputs, SourceFile, SourceFormat
from opulate.schema.dtypes import Array

_PATIENCE_SECONDS = 600


def run_source(
    source: Source | SourceFile,
    inputs: Inputs,
    *,
    intermediates: bool = False,
    optimized: bool = False,
) -> dict[str, Array]:
    """The outputs of `source` by name, in order, from its format's runtime.

    `inputs`, a dict or a list in order, are cast to the source's types. `intermediates` appends
    every other computed tensor of the main graph. `optimized` takes the runtime's fastest kernels,
    which round in their own way, instead of its plainest.
    """
    kind, data, path = open_source(source)
    with _running(kind):
        return kind.run(data, path, inputs, intermediates, optimized)


def source_tensors(source: SourceFile, inputs: Sequence[Array]) -> Iterator[tuple[str, Array]]:
    """As `SourceFormat.tensors`, with the errors of `run_source`."""
    with _running(source.kind):
        yield from source.kind.tensors(source.data, source.path, inputs)


@contextmanager
def _running(kind: SourceFormat) -> Iterator[None]:
    kind.require_runtime()
    try:
        yield
    except (InputError, UnsupportedError):
        raise
    except Exception as error:  # no runtime's errors share a base class
        reason = printable(" ".join(str(error).split())[:300])
        raise InputError(f"{kind.runtime} cannot run the source: {reason}") from error


def run_isolated(
    source: Source | SourceFile, inputs: Inputs, *, optimized: bool = False
) -> list[Array]:
    """As `run_source`, in another process: a runtime may abort on inputs that it dislikes."""
    kind, data, path = open_source(source)
    kind.require_runtime()
    if not kind.runtime_module or kind.stand_ins(data):  # another process may lack the plugin
        return list(run_source(source, inputs, optimized=optimized).values())
    # The child must find opulate wherever this process did, and nothing else in its folder.
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"
    try:
        child = subprocess.run(
            [sys.executable, "-c", script, *sys.path],
            input=pickle.dumps((SourceFile(kind, data, path), inputs, optimized)),
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"{kind.runtime} ran for {_PATIENCE_SECONDS} s") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"{kind.runtime} crashed, with code {error.returncode}") from None
    answer: list[Array] | OpulateError = pickle.loads(child.stdout)
    if isinstance(answer, OpulateError):
        raise answer
    return answer


def _serve() -> None:
    source, inputs, optimized = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # whatever a runtime prints stays out of the reply
        try:
            pickle.dump(list(run_source(source, inputs, optimized=optimized).values()), reply)
        except OpulateError as error:
            pickle.dump(error, reply)
