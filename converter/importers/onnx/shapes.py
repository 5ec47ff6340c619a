"""Constants, shapes, and the operators that rearrange whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opulate.base.dims import is_static
from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.onnx.table import OnnxNode, check_types, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32, INT64, UNRANKED, DType


@reg_onnx_import("Constant")
def constant(node: OnnxNode, **forms: Any) -> Tensor:
    if len(forms) != 1:
        raise ConversionError(f"expected one attribute, found {len(forms)}")
    ((form, value),) = forms.items()
    if isinstance(value, Tensor):
        return replace(value, name="")
    return emit.const(value, INT64 if "int" in form else FLOAT32 if "float" in form else object)


@reg_onnx_import("Identity")
def identity(node: OnnxNode, x: Tensor) -> list[Tensor]:
    return [x]


@reg_onnx_import("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return emit.full(shape, emit.scalar(value or emit.const(0.0)))


@reg_onnx_import("EyeLike")
def eye_like(node: OnnxNode, x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    rows, columns = map(emit.arange, emit.dims(emit.with_rank(x, 2)))
    return emit.cast(emit.equal(emit.unsqueeze(rows, [1]) + k, columns), dtype or x.dtype)


@reg_onnx_import("Range")
def arange(
    node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    start, limit, delta = map(emit.scalar, (start, limit, delta))
    if start.dtype.kind == "f":
        count = emit.cast(emit.ceil((limit - start) / delta), INT64)
    else:
        count = emit.cast((limit - start + (delta - emit.clip(delta, -1, 1))) / delta, INT64)
    return emit.cast(emit.arange(emit.maximum(count, 0)), start.dtype) * delta + start


@reg_onnx_import("Shape")
def shape(node: OnnxNode, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return emit.cast(emit.cut(emit.shape_of(x), 0, start, end), INT64)


@reg_onnx_import("Size")
def size(node: OnnxNode, x: Tensor) -> Tensor:
    return emit.cast(emit.add("Size", x), INT64)


@reg_onnx_import("Reshape")
def reshape(node: OnnxNode, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    is_empty = 0 in x.shape or (shape.data is not None and 0 in shape.data)
    return emit.full(shape, 0, x.dtype) if allowzero and is_empty else emit.reshape(x, shape)


@reg_onnx_import("Flatten")
def flatten(node: OnnxNode, x: Tensor, *, axis: int = 1) -> Tensor:
    if axis == 1 and x.shape == UNRANKED:
        return emit.reshape(x, [0, -1])
    if not -x.ndim <= axis <= x.ndim:
        raise ConversionError(f"axis {axis} is out of range for rank {x.ndim}")
    extents = emit.dims(x)
    halves = [emit.product(extents[:axis]), emit.product(extents[axis:])]
    return emit.full(halves, 0, x.dtype) if emit.known_size(x) == 0 else emit.reshape(x, halves)


@reg_onnx_import("Squeeze")
def squeeze(
    node: OnnxNode, x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()
) -> Tensor:
    if axes_input and axes_input.data is None and (emit.known_size(axes_input) != 0):
        return emit.add("Squeeze", x, emit.from_front(axes_input, x.ndim))
    if axes_input and emit.known_size(axes_input):
        axes = emit.ints(axes_input, "axes")
    if axes:
        return emit.squeeze(x, axes)
    if not is_static(x.shape):
        return emit.add("Squeeze", x)
    return emit.squeeze(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])


@reg_onnx_import("Unsqueeze")
def unsqueeze(
    node: OnnxNode, x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()
) -> Tensor:
    if axes_input is None or axes_input.data is not None:
        return emit.unsqueeze(x, emit.ints(axes_input, "axes") if axes_input else axes)
    added = emit.reshape(axes_input, [-1, 1])
    rank = x.ndim + emit.fixed_extent(added, 0)
    is_new = emit.equal(emit.from_front(added, rank), emit.arange(rank))
    is_old = 1 - emit.reduce("Sum", emit.cast(is_new, INT32), [0])
    sources = emit.cumsum(is_old, 0) * is_old
    return emit.reshape(x, emit.gather(emit.vector([1, emit.shape_of(x)]), sources, 0))


@reg_onnx_import("Transpose")
def transpose(node: OnnxNode, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return emit.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@reg_onnx_import("Concat")
def concat(node: OnnxNode, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    check_types(first, *others)
    return emit.concat([first, *others], axis)


@reg_onnx_import("Expand")
def expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    return emit.expand(x, shape)


@reg_onnx_import("Tile")
def tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    x = emit.with_rank(x, emit.fixed_extent(repeats, 0))
    return x if emit.is_all(repeats, 1) else emit.add("TileFusion", x, repeats, dims=range(x.ndim))


@reg_onnx_import("DepthToSpace")
def depth_to_space(node: OnnxNode, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, "DCR", "CRD")
    image = emit.transpose(x, [0, 2, 3, 1])
    y = emit.add("DepthToSpace", image, block_size=blocksize, mode=mode, format="NHWC")
    return emit.transpose(y, [0, 3, 1, 2])


@reg_onnx_import("SpaceToDepth")
def space_to_depth(node: OnnxNode, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, "DCR", "CRD")
    image = emit.transpose(x, [0, 2, 3, 1])
    depth = emit.dim(image, 3) * blocksize**2
    y = emit.add("SpaceToDepth", image, block_size=blocksize, format="NHWC")
    if mode == "CRD":
        order = emit.transpose(emit.reshape(emit.arange(depth), [blocksize**2, -1]), [1, 0])
        y = emit.gather(y, emit.reshape(order, [-1]), 3)
    return emit.transpose(y, [0, 3, 1, 2])
