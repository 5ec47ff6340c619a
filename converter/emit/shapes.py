"""Extents as tensors; and reshaping, transposing, joining, slicing, gathering and padding."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy.typing as npt

from opulate.base.dims import is_static
from opulate.base.errors import ConversionError
from opulate.converter.emit.known import (
    add,
    add_multi,
    as_tensor,
    axis_of,
    const,
    fixed_extent,
    graph,
    has_same_shape,
    is_all,
    known_size,
)
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Operand, alike, real_type
from opulate.graph.tensor import has_scale
from opulate.schema.dtypes import INT32, UNRANKED, computed_as

END = 2**31 - 1
"""As the end of a slice: all that there is."""

Extents: TypeAlias = Tensor | Sequence[int | Tensor]
"""A vector of integers, whole or as its scalars and shorter vectors."""


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x`, which has to have that rank."""
    if x.shape == UNRANKED:
        return reshape(x, [0] * rank)
    if x.ndim != rank:
        raise ConversionError(f"expected {x} to have rank {rank}, found the shape {list(x.shape)}")
    return x


def shape_of(x: Tensor) -> Tensor:
    return const(x.shape, INT32) if is_static(x.shape) else add("Shape", x)


def dim(x: Tensor, axis: int) -> Tensor:
    """One extent, as a scalar."""
    if x.shape != UNRANKED and x.shape[axis] >= 0:
        return const(x.shape[axis])
    return gather(shape_of(x), axis, 0)


def dims(x: Tensor) -> list[Tensor]:
    return [dim(x, axis) for axis in range(x.ndim)]


def product(extents: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, extents) if extents else const(1)


def vector(extents: Extents) -> Tensor:
    if isinstance(extents, Tensor):
        return extents
    items = [x.data.item() if isinstance(x, Tensor) and _is_number(x) else x for x in extents]  # type: ignore[union-attr]
    if not any(isinstance(item, Tensor) for item in items):
        return const(items, None if items else INT32)
    return concat([x if x.shape else unsqueeze(x, [0]) for x in map(as_tensor, extents)], 0)


def _is_number(x: Tensor) -> bool:
    return x.is_constant and not x.shape and x.dtype.kind == "i"


def scalar(x: Tensor) -> Tensor:
    """A tensor with one element, without its axes."""
    if known_size(x) not in (1, None):
        raise ConversionError(f"expected {x} to have one element, found {known_size(x)}")
    if x.shape == UNRANKED:
        x = reshape(x, [1])
    return squeeze(x, range(x.ndim))  # an empty shape for Reshape hangs the official runtime


def scalars(x: Tensor) -> list[Tensor]:
    """The elements of a short vector, each a constant if it can be."""
    if (data := x.data) is not None:
        return [const(element) for element in data.flat]
    x = reshape(x, [-1])
    return [gather(x, position, 0) for position in range(fixed_extent(x, 0))]


def reshape(x: Tensor, extents: Extents) -> Tensor:
    """0 copies an extent, and -1 stands for the rest."""
    target = vector(extents)
    if target.shape == (0,):
        return scalar(x)
    y = add("Reshape", x, target)
    return x if has_same_shape(x, y) else y


def flatten(x: Tensor, first: int, last: int) -> Tensor:
    """The axes from `first` to `last`, both included, as one."""
    return reshape(x, [*[0] * axis_of(x, first), -1, *dims(x)[axis_of(x, last) + 1 :]])


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    is_stated = like.shape != UNRANKED and like.shape.count(-1) < 2 and 0 not in like.shape
    return reshape(x, like.shape if is_stated else shape_of(like))


def copy(x: Tensor) -> Tensor:
    """`x` from a node of its own, as an output has to be. No primitive does just that."""
    y = Tensor("", x.shape, computed_as(x.dtype), quant=x.quant if has_scale(x) else ())
    target = shape_of(x) if x.shape == UNRANKED else const([max(n, 0) for n in x.shape], INT32)
    op, inputs = ("Reshape", [x, target]) if x.shape else ("Squeeze", [x])
    quant_type = "QUANT_ALL" if y.quant else "QUANT_NONE"
    node = Node(op, inputs, [y], name=graph().fresh_name(op), quant_type=quant_type)
    return graph().insert(node, folds=False)[0]


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    if sorted(perm) != list(range(len(perm))):
        raise ConversionError(f"expected a permutation, found {list(perm)}")
    x = with_rank(x, len(perm))
    return x if list(perm) == sorted(perm) else add("Transpose", x, perm)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    perm = list(range(x.ndim))
    perm.insert(axis_of(x, destination), perm.pop(axis_of(x, source)))
    return transpose(x, perm)


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` count in the result."""
    listed = sorted(axis_of(x, axis, len(axes)) for axis in axes)
    return add("Unsqueeze", x, axis=listed) if listed else x


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    listed = sorted({axis_of(x, axis) for axis in axes})
    return add("Squeeze", x, axis=listed) if listed else x


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x` with unit axes behind, so that it broadcasts from `axis` on against that rank."""
    return unsqueeze(x, range(x.ndim, rank - axis)) if x.ndim else x


def raised_to(x: Tensor, rank: int) -> Tensor:
    """`x` with unit axes in front, as broadcasting would add them."""
    return unsqueeze(x, range(rank - x.ndim))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    kept = [x for x in parts if x.shape == UNRANKED or x.shape[axis_of(x, axis)] != 0] or parts[:1]
    if ranks := [x.ndim for x in kept if x.shape != UNRANKED]:
        kept, axis = [with_rank(x, ranks[0]) for x in kept], axis % ranks[0]
    return add("Concat", *kept, axis=axis) if len(kept) > 1 else kept[0]


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def split(x: Tensor, axis: int, sizes: Sequence[int | Tensor]) -> list[Tensor]:
    axis, known = axis_of(x, axis), vector(sizes).data
    if known is not None and x.shape != UNRANKED and 0 <= x.shape[axis] != known.sum():
        raise ConversionError(f"the parts {known.tolist()} do not add up to {x.shape[axis]}")
    if known is None or known.min() <= 0 or len(sizes) == 1:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [cut(x, axis, start, stop) for start, stop in ends]
    count = len(sizes)
    return add_multi("Split", x, outputs=count, axis=axis, output_num=count, size_splits=known)


def split_evenly(x: Tensor, axis: int, count: int) -> list[Tensor]:
    graph().spend(count)
    axis = axis_of(x, axis)
    return add_multi("Split", x, outputs=count, axis=axis, output_num=count) if count != 1 else [x]


def split_with_rest(x: Tensor, axis: int, sizes: Sequence[Tensor]) -> list[Tensor]:
    """A size of -1 stands for what the others leave."""
    rest = functools.reduce(operator.sub, sizes, dim(x, axis)) - 1
    open_sizes = (n if n.is_constant else add("Where", n < 0, rest, n) for n in sizes)
    return split(x, axis, [rest if is_all(size, -1) else size for size in open_sizes])


def gather(x: Tensor, indices: Operand, axis: int) -> Tensor:
    axis, indices = axis_of(x, axis), as_tensor(indices)
    if (known := indices.data) is not None and x.shape != UNRANKED and x.shape[axis] >= 0:
        extent = x.shape[axis]
        if ((known < -extent) | (known >= extent)).any():
            raise ConversionError(f"an index is out of range for an extent of {extent}")
    return add("Gather", x, indices, [axis])


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return add("GatherD", x, [axis], indices)


def cut(
    x: Tensor, axis: int, start: int | Tensor, stop: int | Tensor | None, step: int = 1
) -> Tensor:
    """`x[start:stop:step]` along one axis, with a positive step."""
    axis = axis_of(x, axis)
    bounds = [_bound(start), _bound(END if stop is None else stop)]
    if isinstance(bounds[0], int) and isinstance(bounds[1], int):
        extent = -1 if x.shape == UNRANKED else x.shape[axis]
        taken = range(extent)[bounds[0] : bounds[1] : step]
        if len(taken) == extent or (*bounds, step) == (0, END, 1):
            return x
        # Bounds stay as given, to hold at any size, unless a device would misread them.
        if extent >= 0 and (not taken or bounds[0] < -extent):
            bounds = [taken.start, taken.stop]
    return add("StridedSlice", x, *(vector([n]) for n in (*bounds, axis, min(step, END))))


def _bound(bound: int | Tensor) -> int | Tensor:
    """Anything past int32 means "no limit"."""
    number = as_tensor(bound).data
    return bound if number is None else max(-END, min(number.item(), END))


def flip(x: Tensor, axis: int) -> Tensor:
    return add("ReverseV2", x, axis=[axis_of(x, axis)])


def expand(x: Tensor, extents: Extents) -> Tensor:
    """`x` broadcast against a shape."""
    target = vector(extents)
    y = add("BroadcastTo", x, target)
    if y.is_constant or y.shape == UNRANKED or has_same_shape(x, y):
        return x if has_same_shape(x, y) else y
    # The official runtime needs both in the rank of the result.
    units = [1] * (y.ndim - fixed_extent(target, 0))
    full_target = vector(y.shape if is_static(y.shape) else [*units, target])
    return add("BroadcastTo", raised_to(x, y.ndim), full_target)


def full(extents: Extents, fill: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    return expand(as_tensor(fill, dtype), extents)


def arange(count: int | Tensor) -> Tensor:
    return add("Range", 0, count, 1)


def pad(
    x: Tensor,
    widths: Sequence[Sequence[int | Tensor]],
    fill: Operand = 0,
    mode: str = "CONSTANT",
) -> Tensor:
    """Add elements before and after each axis. No width is negative."""
    x, flat = with_rank(x, len(widths)), vector([width for pair in widths for width in pair])
    if is_all(flat, 0):
        return x
    value = scalar(alike(x, fill)[1])
    operands, attrs = [x, reshape(flat, [-1, 2])], dict[str, Any]()
    if value.data is not None and real_type(x).name == "float32":
        attrs["constant_value"] = float(value.data)
    elif mode == "CONSTANT":
        operands.append(value)
    return add("PadFusion", *operands, padding_mode=mode, **attrs)


def pad_axis(
    x: Tensor, axis: int, before: int | Tensor, after: int | Tensor, fill: Operand = 0
) -> Tensor:
    axis = axis_of(x, axis)
    return pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)], fill)
