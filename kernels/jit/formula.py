"""`Formula`: the element-wise arithmetic that ends a step, before it is bound to memory.

formula = Formula(site)
formula.define(site.outputs[0], (formula.own * 2.0).at_least(0.0))
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from opulate.base.dims import is_same
from opulate.base.origins import made_by
from opulate.kernels.jit.access import ELEMENTS
from opulate.kernels.jit.finish import Apply
from opulate.registry import Decline, Site, TensorSpec
from opulate.schema.dtypes import FLOAT32, INT32, Array, Shape

Factor: TypeAlias = "Expression | Array | float"
"""A number becomes part of the code. An array is read at run time, so layers can share code."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A constant or a tensor, and the shape in which it broadcasts against the result."""

    source: Array | TensorSpec | Callable[[], Array]
    """A function gives what follows from open extents, once the step is being bound."""
    shape: Shape
    part: Callable[[Array], Array] | None = None
    """Views the source in `shape`, if that is more than reshaping it."""


@dataclass(frozen=True, eq=False)
class Expression:
    formula: Formula
    position: int

    def apply(self, operation: str, *others: Factor) -> Expression:
        """One of `OPERATIONS`, with this as its first argument."""
        arguments = (self.formula.expression(x).position for x in (self, *others))
        return self.formula.add(Apply(operation, tuple(arguments)))

    def __add__(self, other: Factor) -> Expression:
        return self.apply("add", other)

    def __sub__(self, other: Factor) -> Expression:
        return self.apply("subtract", other)

    def __mul__(self, other: Factor) -> Expression:
        return self.apply("multiply", other)

    def __truediv__(self, other: Factor) -> Expression:
        return self.apply("divide", other)

    def reciprocal(self) -> Expression:
        return self.formula.expression(1.0) / self

    def square(self) -> Expression:
        return self * self

    def dequantized(self, spec: TensorSpec, count: int = 1) -> Expression:
        """The numbers that this stands for, if it is the sum of `count` that `spec` stores."""
        if spec.quant is None:
            return self
        zero = (
            self.formula.extent(count) * spec.quant.zero_point
            if count != 1
            else spec.quant.zero_point
        )
        return (self - zero) * spec.quant.scale

    def clip(self, low: Array | float, high: Array | float) -> Expression:
        """NaN stays NaN."""
        raised = self if np.all(low == -np.inf) else self.apply("at_least", low)
        return raised if np.all(high == np.inf) else raised.apply("at_most", high)


class Formula:
    """Terms over a kernel's own result, each a vector of floats or of int32."""

    def __init__(self, site: Site) -> None:
        self.sites = [site]
        self.shape = site.outputs[0].shape
        self.terms: list[Apply | Operand | float] = []
        self.stored: dict[TensorSpec, int] = {}
        """For each tensor, the term with what its memory would hold: integers, if quantised."""

    @property
    def own(self) -> Expression:
        return Expression(self, 0)

    @property
    def output(self) -> TensorSpec:
        return self.sites[-1].outputs[0]

    @property
    def operands(self) -> list[Operand]:
        return [term for term in self.terms if isinstance(term, Operand)]

    def sole_reader(self) -> Site | None:
        """The one site that reads the result, if it does so once, as its first input."""
        readers = self.sites[-1].readers(self.output) or ()
        is_sole = len(readers) == 1 and self.output not in readers[0].inputs[1:]
        return readers[0] if is_sole else None

    def copy(self) -> Formula:
        twin = copy.copy(self)
        twin.sites, twin.terms, twin.stored = [*self.sites], [*self.terms], {**self.stored}
        return twin

    def add(self, term: Apply | Operand | float) -> Expression:
        self.terms.append(term)
        return Expression(self, len(self.terms))

    def expression(self, factor: Factor) -> Expression:
        if isinstance(factor, Expression):
            return factor
        if isinstance(factor, np.ndarray):
            shape = factor.shape if factor.size > 1 else ()
            dtype = FLOAT32 if factor.dtype.kind == "f" else INT32
            if factor.dtype != dtype or not factor.flags.c_contiguous:
                factor = made_by(partial(np.array, factor, dtype, order="C"))
            return self.add(Operand(np.asarray(factor), shape))
        return self.add(float(factor))

    def extent(self, extent: int) -> Expression:
        """A size, which may be open. It is read at run time, so that layers can share code."""
        return self.read(TensorSpec((), INT32).holding(extent))

    def read(self, spec: TensorSpec, shape: Shape | None = None) -> Expression:
        """What `spec` stores. `shape` lines it up with the result, where numpy's rules do not."""
        if spec.dtype.name not in ELEMENTS:
            raise Decline(f"it computes in {spec.dtype}")
        shape = spec.shape if shape is None else shape
        if spec.value is not None:
            return self.expression(spec.value.reshape(shape))
        if not is_same(shape, spec.shape):
            if any(spec in site.outputs for site in self.sites):
                raise Decline("an operand that is fused away would have to be rearranged")
            return self.add(Operand(spec, shape))
        if spec not in self.stored:
            self.stored[spec] = self.add(Operand(spec, shape)).position
        return Expression(self, self.stored[spec])

    def real(self, spec: TensorSpec, shape: Shape | None = None) -> Expression:
        """The numbers that `spec` stands for."""
        if spec.quant is None or not spec.is_quantized:
            if spec.dtype != FLOAT32:
                raise Decline(f"it computes in {spec.dtype}")
            return self.read(spec, shape)
        if spec.value is not None:
            return self.real(
                TensorSpec.of(made_by(partial(spec.quant.dequantize, spec.value))), shape
            )
        return self.read(spec, shape).dequantized(spec)

    def define(self, spec: TensorSpec, real: Expression) -> None:
        """Say that `spec` stands for `real`, quantising if it must."""
        if spec.quant is not None and spec.is_quantized:
            self.define_steps(spec, (real / spec.quant.scale).apply("zero_if_nan"))
        elif spec.dtype == FLOAT32:
            self.stored[spec] = real.position
        else:
            raise Decline(f"its result is {spec.dtype}")

    def define_steps(
        self, spec: TensorSpec, steps: Expression, bounds: tuple[float, float] | None = None
    ) -> None:
        """Say that the quantised `spec` is `steps` from its zero point, rounded into `bounds`."""
        assert spec.quant is not None
        zero_point = spec.quant.zero_point
        low, high = (np.asarray(end - zero_point, FLOAT32) for end in bounds or _limits(spec))
        rounded = steps.clip(low, high).apply("round_positive" if low.min() >= 0 else "round")
        self.stored[spec] = (rounded + zero_point).position

    def define_integers(self, spec: TensorSpec, q: Expression, bounds: tuple[float, float]) -> None:
        """Say that `spec` stores the integers `q`, held within `bounds`."""
        if tuple(bounds) == _limits(spec):
            self.stored[spec] = q.apply(f"saturate_{spec.dtype}").position
        else:
            self.stored[spec] = q.clip(*(np.array(end, INT32) for end in bounds)).position


def _limits(spec: TensorSpec) -> tuple[int, int]:
    limits = np.iinfo(spec.dtype.name)
    return limits.min, limits.max


def require_numbers(*specs: TensorSpec) -> None:
    """Decline all but float32 and quantised bytes."""
    for spec in specs:
        if spec.dtype != FLOAT32 and not spec.is_quantized:
            raise Decline(f"it computes in {spec.dtype}")
