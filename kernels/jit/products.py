"""The multiply-accumulate at the heart of a matrix product, for each kind of operand and CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opulate.kernels.jit.codes import Codes
from opulate.kernels.jit.ir import FLOAT, I8, I16, I32, Value
from opulate.kernels.jit.target import Target, current_target


@dataclass(frozen=True)
class Product:
    """Each 32-bit lane holds one float, two int16 or four int8. Integer sums are exact."""

    weight_dtype: Literal["float32", "int16", "int8"]
    source_dtype: str = "float32"
    """The type in which the left operand is stored."""
    left_offset: int = 0
    """Added to the left operand, because VNNI takes its bytes unsigned, and sdot signed."""
    narrow: Codes | Literal["float16"] | None = None
    """The form that float weights are kept in, and widened from."""

    @classmethod
    def for_integers(cls, source_dtype: str, *, fit_int8: bool) -> Product:
        dot = current_target().dot
        if not fit_int8 or dot not in ("vnni", "sdot"):
            return cls("int16", source_dtype)
        return cls("int8", source_dtype, 128 * ((dot == "vnni") - (source_dtype == "uint8")))

    @property
    def is_integer(self) -> bool:
        return self.weight_dtype != "float32"

    @property
    def operand_bytes(self) -> int:
        return {"float32": 4, "int16": 2, "int8": 1}[self.weight_dtype]

    @property
    def sum_type(self) -> str:
        return I32 if self.is_integer else FLOAT

    def working_registers(self, target: Target) -> int:
        """One for the left operand, and one more if product and sum are two instructions."""
        if self.weight_dtype == "int16":
            return 1 if target.dot == "vnni" else 2
        return 1 if self.is_integer or target.has_fma else 2

    def left_operand(self, stored: Value) -> Value:
        if self.weight_dtype == "int16":
            return stored.convert(I16, unsigned=self.source_dtype == "uint8")
        return stored ^ -128 if self.left_offset else stored

    def accumulate(self, total: Value, left: Value, right: Value) -> Value:
        if not self.is_integer:
            return left.fma(right, total)
        f, bits = total.f, 32 * total.type.lanes
        element = I16 if self.weight_dtype == "int16" else I8
        a, b = left.view(element), right.view(element)
        match f.target.dot, self.weight_dtype:
            case "vnni", dtype:
                # LLVM upgrades these older signatures, on words, to its current ones.
                name = "vpdpbusd" if dtype == "int8" else "vpdpwssd"
                return f.call(f"llvm.x86.avx512.{name}.{bits}", total.type, total, left, right)
            case "sdot", "int8":
                return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
            case "pmaddwd", "int16":
                name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[
                    bits
                ]
                return total + f.call(f"llvm.x86.{name}", total.type, a, b)
        products = a.convert(I32) * b.convert(I32)
        even, odd = (products.shuffle(range(first, products.type.lanes, 2)) for first in (0, 1))
        return total + even + odd


FLOAT_PRODUCT = Product("float32")
