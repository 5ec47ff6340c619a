"""From a kernel's description to machine code in this process."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Protocol

from opulate.kernels.jit import cache as disk
from opulate.kernels.jit.ir import Function
from opulate.kernels.jit.llvm import using_llvm
from opulate.kernels.jit.target import Target


class Kernel(Protocol):
    """A frozen dataclass whose repr holds all that its code depends on.

    Sizes are left to run-time arguments where that costs nothing, so that layers share code.
    """

    def emit(self, f: Function) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Code:
    """Machine code, which stays loaded for as long as this is referred to."""

    address: int


_library_numbers = itertools.count()


def load(kernel: Kernel, arguments: Sequence[str], target: Target) -> Code:
    """The kernel's code: from memory, from the disk cache, or compiled now."""
    hash(kernel)  # one that would depend on an open extent is `Undecided`, and no fault of LLVM's
    with using_llvm():
        return _load(kernel, repr(kernel), tuple(arguments), target)


@lru_cache(maxsize=1024)
def _load(kernel: Kernel, text: str, arguments: tuple[str, ...], target: Target) -> Code:
    """`text` is in the key because it tells -0.0 from 0.0, as equality does not."""
    import llvmlite.binding as llvm

    identity = repr((text, arguments, target, llvm.llvm_version_info))
    name = disk.name_of(identity.encode(), "o")
    image = disk.fetch(name)
    if image is None:
        image = _machine(target).emit_object(_optimised(kernel, arguments, target))
        disk.store(name, image)
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    library = builder.export_symbol(Function.NAME).link(
        _linker(target.is_windows), f"k{next(_library_numbers)}"
    )
    code = Code(library[Function.NAME])
    weakref.finalize(code, _unload, library).atexit = False  # a worker may be running it then
    return code


def _unload(library: Any) -> None:
    with using_llvm():
        library.close()


def assembly(kernel: Kernel, arguments: Sequence[str], target: Target) -> str:
    """The kernel in assembly language, for any target that LLVM knows."""
    with using_llvm() as llvm:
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
    # Windows' linker adds no stubs, and 32 bits may not reach a constant or a system function.
    model = "large" if target.is_windows else "small"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel=model
    )


@cache
def _linker(is_windows: bool) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps a kernel's code and constants in one block. The older linker maps them apart,
    # and aborts if 2 GB lie between. Windows needs that one, and has the large code model for it.
    return llvm.create_lljit_compiler(use_jit_link=not is_windows)
