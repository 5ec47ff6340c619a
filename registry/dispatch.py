"""The second lookup: parameters to their shape rule and kernel, each held to its contract."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opulate.base.cases import assume
from opulate.base.dims import Undecided, minimum
from opulate.base.errors import (
    KernelError,
    LimitError,
    ModelError,
    OpulateError,
    UnsupportedError,
)
from opulate.base.limits import current_limits
from opulate.registry.control import Closure, Invoke
from opulate.registry.deferred import import_kernels_of
from opulate.registry.parameter import OpParameter
from opulate.registry.register import (
    KERNELS,
    NUMPY,
    PREPARES,
    SHAPE_RULES,
    Kernel,
    ParameterClass,
    Prepare,
)
from opulate.registry.site import Site, Step
from opulate.registry.specs import TensorSpec, ValueNeeded
from opulate.registry.table import BUILT_IN, Entry
from opulate.schema.dtypes import FLOAT32, OBJECT, Array

V = TypeVar("V")

_WANTED = "return a numpy array, or a list with one for each output"

Runner: TypeAlias = Callable[[Sequence[Any], Array | None], Any]
"""A kernel at its site: takes the inputs, and an array that it may write the result to."""


def inherited(
    params: OpParameter | ParameterClass, find: Callable[[Any], Entry[V] | None]
) -> Entry[V] | None:
    """The entry of the parameter class, or of its nearest base that has one."""
    for cls in (params if isinstance(params, type) else type(params)).__mro__:
        if entry := find(cls):
            return entry
    return None


def find_kernel(
    params: OpParameter | ParameterClass, provider: str = NUMPY, quantized: bool = False
) -> Entry[Kernel] | None:
    if quantized or provider != NUMPY:
        # Only the plain kernel is sure to sit beside its class.
        import_kernels_of(params if isinstance(params, type) else type(params))
    plain = inherited(params, lambda cls: KERNELS.get((cls, provider, False)))
    integer = quantized and inherited(params, lambda cls: KERNELS.get((cls, provider, True)))
    return integer if integer and not supersedes(plain, integer) else plain


def find_prepare(params: OpParameter, provider: str) -> Entry[Prepare] | None:
    import_kernels_of(type(params))
    return inherited(params, lambda cls: PREPARES.get((cls, provider)))


def supersedes(kernel: Entry[Kernel] | None, shortcut: Entry[Any]) -> bool:
    """Whether `kernel` replaced the one that `shortcut` was written to agree with."""
    if kernel is None or kernel.serial < shortcut.serial:
        return False
    return kernel.overrides or (shortcut.owner == BUILT_IN and kernel.owner != BUILT_IN)


def check_input_count(params: OpParameter, count: int) -> None:
    if kernel := find_kernel(params):
        kernel.value.function.check_input_count(count)


def blame(site: Site, owner: str, role: str, error: Exception) -> OpulateError:
    """`error` as an `OpulateError` that names the node, and the plugin if one is at fault."""
    whose = f"its {role}" if owner == BUILT_IN else f"the {role} from plugin {owner!r}"
    if isinstance(error, OpulateError):
        error.locate("" if owner == BUILT_IN else whose)
        error.locate(site)
        return error
    kind = LimitError if isinstance(error, MemoryError) else KernelError
    given = ", ".join(map(str, site.inputs[:8]))
    blamed = kind(f"{whose} failed on ({given}): {type(error).__name__}: {error}", at=site)
    blamed.__cause__ = error
    return blamed


def infer(site: Site) -> tuple[TensorSpec, ...] | None:
    """Fresh specs for the outputs of `site`, or None if only running it can tell."""
    rule = inherited(site.params, SHAPE_RULES.get)
    if rule is None:
        return None
    as_floats = site.is_quantized and not site.params.reads_quantized
    inputs = [_as_float(spec) for spec in site.inputs] if as_floats else site.inputs
    try:
        rule.value.check_input_count(len(inputs))
        specs = _as_list(rule.value(site, inputs))
        if not all(isinstance(spec, TensorSpec) for spec in specs):
            raise KernelError(
                f"expected it to return TensorSpec, found {specs!r}; `x.like(shape)` makes one"
            )
        for spec in specs:  # the kernel makes them all, even those that the node leaves out
            if not assume(minimum(0, *spec.shape) >= 0):
                raise ModelError(f"the result would have the negative shape {list(spec.shape)}")
            current_limits().check_tensor(spec.shape, spec.dtype.itemsize)
        finish = _quantized if as_floats else labelled
        return tuple(map(finish, _each_output(site, specs), site.outputs))
    except (ValueNeeded, Undecided):
        return None
    except Exception as error:
        raise blame(site, rule.owner, rule.value.role or "shape rule", error)  # noqa: B904


def labelled(spec: TensorSpec, declared: TensorSpec) -> TensorSpec:
    """A new spec for a computed tensor, with the labels that only the file knows."""
    quant = declared.quant if spec.dtype == declared.dtype else None
    if quant is None and spec.quant is not None:
        quant = spec.quant
    return TensorSpec(spec.shape, spec.dtype, spec.value, quant, declared.format, spec.elements)


def runner_of(site: Site, kernel: Entry[Kernel], provider: str = NUMPY) -> Runner:
    """`kernel` at `site`, between dequantising and quantising if it needs that."""
    function = kernel.value.function
    takes_integers = site.params.reads_quantized or kernel is not find_kernel(site.params, provider)
    if not site.is_quantized or takes_integers:
        return lambda inputs, out: function(site, inputs, out)

    def through_floats(inputs: Sequence[Any], out: Array | None) -> list[Any]:
        reals = [
            spec.quant.dequantize(q) if spec.quant else q
            for spec, q in zip(site.inputs, inputs, strict=True)
        ]
        return [
            spec.quant.quantize(real, spec.dtype) if spec.quant and real.dtype.kind == "f" else real
            for spec, real in zip(
                site.outputs, _each_output(site, function(site, reals)), strict=True
            )
        ]

    return through_floats


def checked_results(site: Site, result: Any, *, has_shapes: bool) -> list[Any]:
    """What a kernel returned, one value for each output, held to `site.outputs` if `has_shapes`."""
    values = _each_output(site, result)
    for position, (value, spec) in enumerate(zip(values, site.outputs, strict=True)):
        if value is None:
            raise KernelError(f"it returned None for output {position}; return the array")
        if isinstance(value, numbers.Number) and spec.dtype != OBJECT:
            raise KernelError(f"output {position} is {type(value).__name__}; {_WANTED}")
        if not has_shapes or spec.dtype == OBJECT:
            continue
        if not isinstance(value, np.ndarray) or (value.shape, value.dtype) != (
            spec.shape,
            spec.dtype,
        ):
            found = TensorSpec.of(value) if isinstance(value, np.ndarray) else type(value).__name__
            is_cast = isinstance(value, np.ndarray) and value.shape == spec.shape
            hint = f"; end it with .astype(np.{spec.dtype})" * is_cast
            raise KernelError(f"output {position} is {found}, but the shape rule says {spec}{hint}")
    return values


def checked_step(prepared: V) -> V:
    if not isinstance(prepared, Step) and not callable(prepared):
        raise KernelError(
            f"it returned {type(prepared).__name__}; return the function to run, or a Step, "
            "or raise Decline"
        )
    return prepared


class Evaluator:
    """Runs one node with no plan, checking it by its shape rule once all values are known."""

    def __init__(self, site: Site, providers: Sequence[str] = ()) -> None:
        self.site = site
        self.has_rule = inherited(site.params, SHAPE_RULES.get) is not None
        self.provider, self.kernel = _choose_kernel(site, providers)
        self.runner = runner_of(site, self.kernel, self.provider)

    def __call__(self, inputs: Sequence[Any]) -> list[Any] | Invoke:
        site, runner, specs = self.site, self.runner, None
        if self.has_rule:
            known = map(TensorSpec.with_value, site.inputs, inputs)
            site = replace(site, inputs=tuple(known))
            specs = infer(site)
            site.outputs = specs or site.outputs
            runner = runner_of(site, self.kernel, self.provider)
        try:
            result = runner(inputs, None)
            if isinstance(result, Invoke):
                return result
            if isinstance(result, Closure) and len(site.outputs) == 1:
                return [result]
            return checked_results(site, result, has_shapes=specs is not None)
        except Exception as error:
            role = self.kernel.value.function.role or "kernel"
            raise blame(site, self.kernel.owner, role, error)  # noqa: B904


def evaluate(site: Site) -> list[Any] | Invoke:
    """The outputs of a site whose inputs all have values."""
    with np.errstate(all="ignore"):
        return Evaluator(site)([spec.value for spec in site.inputs])


def why_declined(site: Site, kernel: Entry[Kernel]) -> str | None:
    try:
        return kernel.value.declines(site.params, site) if kernel.value.declines else None
    except Exception as error:
        raise blame(site, kernel.owner, "declines function", error)  # noqa: B904


def _choose_kernel(site: Site, providers: Sequence[str]) -> tuple[str, Entry[Kernel]]:
    for provider in (*providers, NUMPY):
        kernel = find_kernel(site.params, provider, site.is_quantized)
        if kernel and not why_declined(site, kernel):
            return provider, kernel
    raise UnsupportedError(f"{site.params.why_no_kernel or 'it has no numpy kernel'}", at=site)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _each_output(site: Site, result: Any) -> list[Any]:
    """One item for each output of the node, which may leave out an operator's last ones."""
    items = _as_list(result)
    if len(items) < len(site.outputs):
        raise ModelError(f"it has {len(site.outputs)} outputs, but the operator gives {len(items)}")
    return [np.asarray(i) if isinstance(i, np.generic) else i for i in items[: len(site.outputs)]]


def _as_float(spec: TensorSpec) -> TensorSpec:
    if spec.quant is None:
        return spec
    # Rules read only small operands; dequantising a weight for them would be wasted.
    is_readable = spec.value is not None and spec.value.size <= 4096
    value = spec.quant.dequantize(spec.value) if is_readable else None
    return TensorSpec(spec.shape, FLOAT32, value, format=spec.format)


def _quantized(spec: TensorSpec, declared: TensorSpec) -> TensorSpec:
    if spec.dtype.kind == "f" and declared.is_quantized:
        return labelled(spec.like(dtype=declared.dtype), declared)
    if spec.dtype.kind == "f" and declared.dtype.kind in "iu" and declared.dtype.itemsize == 1:
        raise ModelError(f"its inputs are quantised, but its {declared.dtype} output has no scale")
    return TensorSpec(spec.shape, spec.dtype, spec.value, format=declared.format)
