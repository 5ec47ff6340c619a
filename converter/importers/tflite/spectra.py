"""The operators on complex numbers, whose two parts go through the graph apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opulate.converter.emit.spectra import Complex, real_fourier
from opulate.converter.importers.tflite.operation import TfliteOperator, require
from opulate.converter.importers.tflite.rules import apply_rule, find_rule

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "RFFT2D": real_fourier,
    "REAL": lambda z: z.real,
    "IMAG": lambda z: z.imaginary,
    "COMPLEX_ABS": lambda z: z.magnitude(),
}
_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER")


def on_complex(op: TfliteOperator, inputs: Sequence[Any]) -> Any:
    """The result of `op`, whose output is declared as one of its parts would be."""
    if function := _FUNCTIONS.get(op.code):
        return function(*inputs)
    require(op.code in _MOVES, "it does not convert for complex numbers")
    z, *others = inputs
    parts = (replace(op, _inputs=[part, *others]) for part in (z.real, z.imaginary))
    return Complex(*(apply_rule(find_rule(op.code, False), part)[0] for part in parts))
