"""The CPU that code is generated for."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, TypeAlias

from opulate.base.errors import InputError
from opulate.kernels.jit.llvm import using_llvm

DotProduct: TypeAlias = Literal["vnni", "sdot", "pmaddwd", "portable"]

TARGET_VARIABLE = "OPULATE_JIT_TARGET"

_ARM = "aarch64", "arm64"
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 elements in a vector."""
    registers: int
    dot: DotProduct
    """The best instruction for integer products."""
    has_fma: bool = True

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)

    @property
    def widens_halves(self) -> bool:
        """Whether it has an instruction that turns float16 into float32."""
        return self.is_arm or "+f16c" in self.features

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple


def current_target() -> Target:
    """The host, or the narrower form of it that OPULATE_JIT_TARGET names."""
    return _target(os.environ.get(TARGET_VARIABLE, "").lower() or "host")


@cache
def _target(name: str) -> Target:
    with using_llvm() as llvm:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            features = dict(llvm.get_host_cpu_features())
        except RuntimeError:  # LLVM cannot tell on every system
            features = {}
    if triple.startswith(_ARM) and "linux" in triple:
        features["dotprod"] = bool(_linux_capabilities() & _HWCAP_ASIMDDP)  # LLVM omits it there
    present = {feature for feature, is_on in features.items() if is_on}
    flags = ",".join(f"{'+' if is_on else '-'}{f}" for f, is_on in sorted(features.items()))
    forms = {"host": describe(triple, cpu, flags, present)}
    if triple.startswith("x86_64"):
        forms["baseline"] = describe(triple, "x86-64", "", set())
        if {"avx2", "fma"} <= present:
            forms["avx2"] = describe(triple, "x86-64", "+avx2,+fma", {"avx2", "fma"})
    else:
        forms["baseline"] = replace(forms["host"], cpu="generic", features="", dot="portable")
    if name not in forms:
        raise InputError(f"{TARGET_VARIABLE} is {name!r}; this CPU can run {', '.join(forms)}")
    return forms[name]


def _linux_capabilities() -> int:
    """What the kernel says that every core can do."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(_AT_HWCAP))


def describe(triple: str, cpu: str, flags: str, present: set[str]) -> Target:
    """The target of a CPU that has the features `present`."""
    if not triple.startswith("x86_64"):
        is_arm = triple.startswith(_ARM)
        has_sdot = is_arm and ("dotprod" in present or "apple" in triple)
        return Target(
            triple, cpu, flags, 4, 32 if is_arm else 16, "sdot" if has_sdot else "portable"
        )
    if {"avx512f", "avx512bw", "avx512vl"} <= present:
        return Target(triple, cpu, flags, 16, 32, "vnni" if "avx512vnni" in present else "pmaddwd")
    if "avx2" in present:
        dot: DotProduct = "vnni" if "avxvnni" in present else "pmaddwd"
        return Target(triple, cpu, flags, 8, 16, dot, "fma" in present)
    return Target(triple, cpu, flags, 4, 16, "pmaddwd", "fma" in present)
