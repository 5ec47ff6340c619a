"""Reshape, Flatten, ExpandDims, Squeeze, Unsqueeze, Depend, Dropout; Shape, Size and Rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from opulate.base.cases import is_known
from opulate.base.dims import Dim, is_same, is_static
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    checked_axis,
    distinct_axes,
    integer,
    integers,
    require,
    unknown_shape,
)
from opulate.kernels.common.formulas import Value
from opulate.kernels.common.movement import MovementParameter, shares_one_scale
from opulate.registry import (
    Buffers,
    Decline,
    OpParameter,
    Site,
    Step,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_prepare,
    reg_shape,
)
from opulate.registry.lowering import Graph
from opulate.registry.parameter import Int8Form
from opulate.registry.site import Call
from opulate.registry.specs import unknown_extent
from opulate.schema.dtypes import FLOAT32, INT32, OBJECT, Array, type_id_of


class ReshapingParameter(MovementParameter):
    """The result is input 0 in the shape that the rule gives, so the two can share their memory."""

    only_reshapes = True

    def keeps_samples_apart(self, site: Site) -> bool:
        return all(spec.value is not None for spec in site.inputs[1:])


@reg_prepare(ReshapingParameter)
def share_memory(params: ReshapingParameter, site: Site) -> Step:
    is_rescaled = site.is_quantized and not shares_one_scale(site)
    if is_rescaled or len(site.outputs) != 1 or site.inputs[0].dtype == OBJECT:
        raise Decline("it does more than reshape an array of numbers")

    def bind(buffers: Buffers) -> Call:
        (x,), (y,) = buffers.inputs, buffers.outputs
        if x.flags.c_contiguous:
            return partial(np.copyto, y, x.reshape(y.shape))
        return lambda: np.copyto(y, x.reshape(y.shape))

    return Step(bind, inputs=site.inputs[:1], only_reshapes=True)


@reg_populate("Reshape")
class ReshapeParameter(ReshapingParameter):
    def int8_form(self) -> Int8Form | None:
        return "selects"


@reg_shape(ReshapeParameter)
def reshape_shape(params: ReshapeParameter, x: TensorSpec, shape: TensorSpec) -> TensorSpec:
    current_limits().check("max_rank", shape.size, "the length of shape")
    wanted = integers(shape, "shape")
    fault = f"cannot reshape {list(x.shape)} to {wanted}"
    negatives = [n for n in wanted if is_known(n < 0)]
    require(negatives in ([], [-1]), f"{fault}: the only negative extent allowed is one -1")
    if any(isinstance(n, Dim) for n in (*x.shape, *wanted)):
        return x.like(_open_reshape(x, wanted, f"{fault}: the numbers of elements differ"))
    extents = [x.shape[i] if n == 0 and i < x.ndim else n for i, n in enumerate(wanted)]
    if x.size == 0 and -1 not in extents and 0 not in extents:
        extents = wanted  # copying leaves no room for an empty tensor, so a 0 means just that
    if -1 in extents:
        known, total = -math.prod(extents), x.size
        if known == 0:
            # Any extent would do: take the one that a batch that is not empty would get.
            known, total = -math.prod(filter(None, extents)), math.prod(filter(None, x.shape))
        extents[extents.index(-1)] = total // known
    require(math.prod(extents) == x.size, f"{fault}: the numbers of elements differ")
    return x.like(extents)


def _open_reshape(x: TensorSpec, wanted: list[int], fault: str) -> Sequence[int]:
    """The guards leave out most empty tensors, for which 0 and -1 have further meanings."""
    if is_known(x.size == 0):
        return unknown_shape(len(wanted))
    extents = []
    for n, own in zip(wanted, (*x.shape, *[0] * len(wanted)), strict=False):
        if isinstance(n, Dim) and not is_same([n], [own]):
            n = n if is_known(n >= 0) else unknown_extent()
            require(n > 0, fault)
        extents.append(own if is_known(n == 0) else n)
    if any(is_known(n == -1) for n in extents):
        known = -math.prod(extents)
        require(known > 0, fault)
        extents = [x.size // known if is_known(n == -1) else n for n in extents]
    require(math.prod(extents) == x.size, fault)
    return extents


@reg_kernel(ReshapeParameter)
def reshape(params: ReshapeParameter, x: Array, shape: Array, *, site: Site) -> Array:
    return x.reshape(site.outputs[0].shape)


@reg_populate("Flatten")
class FlattenParameter(ReshapingParameter):
    axis: int = 1


@reg_shape(FlattenParameter)
def flatten_shape(params: FlattenParameter, x: TensorSpec) -> TensorSpec:
    axis = params.axis
    require(-x.ndim <= axis <= max(x.ndim, 1), f"axis {axis} is out of range for rank {x.ndim}")
    return x.like((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@reg_kernel(FlattenParameter)
def flatten(params: FlattenParameter, x: Array, *, site: Site) -> Array:
    return x.reshape(site.outputs[0].shape)


@reg_populate("ExpandDims")
class ExpandDimsParameter(ReshapingParameter):
    def int8_form(self) -> Int8Form | None:
        return "selects"


@reg_shape(ExpandDimsParameter)
def expand_dims_shape(params: ExpandDimsParameter, x: TensorSpec, axis: TensorSpec) -> TensorSpec:
    if axis.value is None:
        return x.like(unknown_shape(x.ndim + 1))
    position = checked_axis(integer(axis, "axis"), x.ndim + 1)
    return x.like((*x.shape[:position], 1, *x.shape[position:]))


@reg_kernel(ExpandDimsParameter)
def expand_dims(params: ExpandDimsParameter, x: Array, axis: Array, *, site: Site) -> Array:
    return x.reshape(site.outputs[0].shape)


@reg_populate("Unsqueeze")
class UnsqueezeParameter(ReshapingParameter):
    axis: tuple[int, ...] = ()
    """Positions in the result."""

    def int8_form(self) -> Int8Form | None:
        return "selects"


@reg_shape(UnsqueezeParameter)
def unsqueeze_shape(
    params: UnsqueezeParameter, x: TensorSpec, axes: TensorSpec | None = None
) -> TensorSpec:
    given = params.axis if axes is None else integers(axes, "axes")
    rank = x.ndim + len(given)
    current_limits().check("max_rank", rank, "the rank")
    if given and axes is not None and axes.value is None:
        return x.like(unknown_shape(rank))
    added, extents = distinct_axes(given, rank), iter(x.shape)
    return x.like([1 if axis in added else next(extents) for axis in range(rank)])


@reg_populate("Squeeze")
class SqueezeParameter(ReshapingParameter):
    axis: tuple[int, ...] = ()
    """With none here and none as an input, every axis of extent 1."""

    def int8_form(self) -> Int8Form | None:
        return "selects"


@reg_shape(SqueezeParameter)
def squeeze_shape(
    params: SqueezeParameter, x: TensorSpec, axes: TensorSpec | None = None
) -> TensorSpec:
    given = params.axis if axes is None else integers(axes, "axes") or params.axis
    if any(isinstance(axis, Dim) for axis in given):
        return x.like(unknown_shape(x.ndim - len(given)))
    dropped = {checked_axis(axis, x.ndim) for axis in given}
    for axis in dropped:
        require(x.shape[axis] == 1, f"axis {axis} of shape {list(x.shape)} must have extent 1")
    return x.like([n for i, n in enumerate(x.shape) if (i not in dropped if given else n != 1)])


@reg_kernel(SqueezeParameter, UnsqueezeParameter)
def change_unit_axes(
    params: ReshapingParameter, x: Array, axes: Array | None = None, *, site: Site
) -> Array:
    return x.reshape(site.outputs[0].shape)


@reg_populate("Depend")
class DependParameter(ReshapingParameter):
    """Passes x on. The other inputs are there to be computed first."""

    only_moves = only_reshapes = False


@reg_shape(DependParameter)
def depend_shape(params: DependParameter, x: TensorSpec, *awaited: TensorSpec) -> TensorSpec:
    return x.like()


@reg_kernel(DependParameter)
def depend(params: DependParameter, x: Array, *awaited: Array) -> Array:
    return x


@reg_populate("Dropout")
class DropoutParameter(ReshapingParameter):
    """At inference nothing is dropped: the result is x, and the optional mask is all ones."""

    only_moves = only_reshapes = False

    keep_prob: Annotated[float, Field(ge=0, le=1)] = 0.5

    def in_training(self, graph: Graph, inputs: Sequence[Value], key: Value) -> Sequence[Value]:
        noise = graph.add("UniformReal", graph.add("Shape", inputs[0]), key)
        mask = graph.add("Cast", noise < self.keep_prob, type_id_of(FLOAT32))
        return [inputs[0] * mask / (self.keep_prob or 1), mask]


@reg_shape(DropoutParameter)
def dropout_shape(params: DropoutParameter, x: TensorSpec) -> list[TensorSpec]:
    return [x.like(), x.like()]


@reg_kernel(DropoutParameter)
def dropout(params: DropoutParameter, x: Array) -> list[Array]:
    return [x, np.broadcast_to(np.ones((), x.dtype), x.shape)]


@reg_populate("Shape", "Size", "Rank")
class ShapeParameter(OpParameter):
    """The answer follows from the input's shape alone, so it is a constant of each plan."""

    reads_quantized = True

    op: str

    def flops(self, site: Site) -> int:
        return 0

    def measure(self, x: TensorSpec | Array) -> Array:
        if self.op == "Rank":
            # The official runtime gives the rank of a float tensor as a float.
            return np.array([x.ndim], x.dtype if x.dtype.kind == "f" else INT32)
        answer = np.array(x.shape if self.op == "Shape" else x.size, np.int64)
        require((answer < 2**31).all(), f"the answer for shape {list(x.shape)} overflows int32")
        return answer.astype(INT32)


@reg_shape(ShapeParameter)
def measured_shape(params: ShapeParameter, x: TensorSpec) -> TensorSpec:
    if params.op == "Rank" or is_static(x.shape):
        return TensorSpec.of(params.measure(x))
    if params.op == "Size":
        return TensorSpec((), INT32).holding(x.size)
    return TensorSpec([x.ndim], INT32).holding(x.shape)


@reg_kernel(ShapeParameter)
def measure(params: ShapeParameter, x: Array) -> Array:
    return params.measure(x)
