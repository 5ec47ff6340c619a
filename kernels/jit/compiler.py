"""From a kernel's description to machine code in this process."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol

from opulate.kernels.jit import cache as disk
from opulate.kernels.jit.ir import Function
from opulate.kernels.jit.target import Target


class Kernel(Protocol):
    """A frozen dataclass whose repr holds all that its code depends on.

    Sizes are left to run-time arguments where that costs nothing, so that layers share code.
    """

    def emit(self, f: Function) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Code:
    address: int
    library: object
    """Unloads the code when it is no longer referred to."""


_lock = threading.RLock()
_library_numbers = itertools.count()

if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of a call.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(kernel: Kernel, arguments: Sequence[str], target: Target) -> Code:
    """The kernel's code: from memory, from the disk cache, or compiled now."""
    with _lock:
        return _load(kernel, repr(kernel), tuple(arguments), target)


@lru_cache(maxsize=1024)
def _load(kernel: Kernel, text: str, arguments: tuple[str, ...], target: Target) -> Code:
    """`text` is in the key because it tells -0.0 from 0.0, as equality does not."""
    import llvmlite.binding as llvm

    identity = repr((text, arguments, target, llvm.llvm_version_info, _generator_digest()))
    key = hashlib.sha256(identity.encode()).hexdigest()[:40]
    code = disk.fetch(key)
    if code is None:
        code = _machine(target).emit_object(_optimised(kernel, arguments, target))
        disk.store(key, code)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(Function.NAME).link(_linker(), f"k{next(_library_numbers)}")
    return Code(library[Function.NAME], library)


def assembly(kernel: Kernel, arguments: Sequence[str], target: Target) -> str:
    """The kernel in assembly language, for any target that LLVM knows."""
    import llvmlite.binding as llvm

    with _lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return str(_machine(target).emit_assembly(_optimised(kernel, arguments, target)))


def _optimised(kernel: Kernel, arguments: Sequence[str], target: Target) -> Any:
    import llvmlite.binding as llvm

    function = Function(target, arguments)
    kernel.emit(function)
    machine = _machine(target)
    module = llvm.parse_assembly(function.module())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels are written as they should run. More passes would only add compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@cache
def _generator_digest() -> str:
    """Any change to the code that writes kernels makes new keys."""
    digest = hashlib.sha256()
    folder = Path(__file__).parent
    for path in [*sorted(folder.glob("*.py")), folder.parent / "winograd.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
