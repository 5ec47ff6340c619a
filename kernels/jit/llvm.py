"""`using_llvm`: importing llvmlite, and the lock around it."""

from __future__ import annotations

import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from opulate.base.errors import install_hint
from opulate.base.forking import Lock, delaying_forks
from opulate.registry.breakdown import Breakdown, Broken

JIT = "jit"

_OLDEST = 0, 45

_lock = Lock()


class CompileError(Breakdown):
    provider = JIT


@cache
def why_unavailable() -> str | None:
    """Found without loading LLVM, which is slow."""
    if sysconfig.get_platform() == "win-arm64":
        # It has neither JITLink nor a large code model, so a kernel may read the wrong constants.
        return "LLVM cannot link kernels safely for Windows on Arm"
    if not importlib.util.find_spec("llvmlite"):
        return f"it needs llvmlite; {install_hint(JIT)}"
    try:
        with delaying_forks():
            from llvmlite import __version__ as version
    except Exception as error:
        return Broken(f"llvmlite cannot be imported: {error}")
    release = re.match(r"(\d+)\.(\d+)", version)  # a build from source may have no number
    if release and tuple(map(int, release.groups())) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        return Broken(f"it needs llvmlite {oldest} or later, not {version}; {install_hint(JIT)}")
    return None


@contextmanager
def using_llvm() -> Iterator[Any]:
    """`llvmlite.binding`, for one thread at a time. A child must not inherit it in mid-call."""
    with delaying_forks(), _lock:
        try:
            import llvmlite.binding

            yield llvmlite.binding
        except (CompileError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise CompileError(f"cannot compile: {type(error).__name__}: {cause}") from error
