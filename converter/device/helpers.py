"""Questions about a node's ranks, types and axes, which many device rules ask."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.passes.editor import Editor
from opulate.converter.passes.operands import integers, is_quantized, is_unfused
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Operand
from opulate.graph.quantization import channel_axis, float_values
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, UNRANKED, DType, computed_as


class Producers(Protocol):
    """A `Context` or an `Editor`, for a question that both a rule and its rewrite ask."""

    def producer(self, tensor: Tensor, /) -> Node[Any] | None: ...


def made_by(graph: Producers, tensor: Tensor, *ops: str) -> Node[Any] | None:
    """The node that computes `tensor`, if it is one of `ops`, on reals and with nothing fused."""
    node = graph.producer(tensor)
    return node if node and node.op in ops and is_unfused(node) and not is_quantized(node) else None


def spelled(node: Node, name: str) -> Any:
    """An attribute as the file states it, for the rules that are about just that."""
    return node.primitive.attrs[name]


def rank(node: Node, position: int = 0) -> int | None:
    shape = node.inputs[position].shape
    return None if shape == UNRANKED else len(shape)


def rank_above(node: Node, most: int) -> bool:
    return len(node.inputs[0].shape) > most


def rank_is_not(node: Node, *ranks: int) -> bool:
    return rank(node) not in (None, *ranks)


def has_type(node: Node, *names: str, position: int = 0) -> bool:
    return _computed_name(node.inputs[position].dtype) in names


@cache
def _computed_name(dtype: DType) -> str:
    return computed_as(dtype).name  # which numpy works out anew each time


def is_computed(node: Node, *positions: int) -> bool:
    """Whether any of these inputs is there, and is no constant."""
    return any(not node.inputs[p].is_constant for p in positions if p < len(node.inputs))


def is_late(context: Context, node: Node) -> bool:
    """Whether the official runtime has to prepare the node without the shape of its input."""
    return not context.loading.knows_shape(node.inputs[0])


def runs_in_float16(context: Context, node: Node) -> bool:
    return context.scheduling.has_float16_kernel(node)


def real_operand(editor: Editor, node: Node, position: int) -> Tensor:
    """An input as the numbers that it stands for, if it is stored as integers with a scale."""
    x = node.inputs[position]
    if not has_scale(x):
        return x
    if x.is_constant:
        axis = channel_axis(node, position, editor.model.version)
        return emit.const(float_values(x, axis, dequantize=True))
    return emit.dequantize(x)


def reduced_axes(node: Node[ReduceParameter]) -> list[int] | None:
    """The axes of a ReduceFusion, counted forwards, if they are known."""
    axes, count = integers(node, 1), rank(node)
    if count is None or is_computed(node, 1):
        return None
    if not axes:
        return list(range(count))
    axes = [axis % count for axis in axes]
    return list(range(axes[0], count)) if node.params.reduce_to_end else sorted(set(axes))


def widened(x: Tensor) -> Tensor:
    """Bools and bytes in a type that has kernels. For bools that is one that float16 spares."""
    return x if x.dtype.itemsize > 1 else emit.cast(x, INT32 if x.dtype == BOOL else FLOAT32)


def look_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether the shapes may well be equal, though nothing proves it of their open extents."""
    shapes = [tensor.shape for tensor in tensors if tensor.shape != UNRANKED]
    if len(set(map(len, shapes))) > 1:
        return False
    return all(1 not in axis or set(axis) == {1} for axis in zip(*shapes, strict=True))


def counted_forwards(node: Node, axes: Sequence[int], more: int = 0) -> list[int] | None:
    """`axes` with none negative, in the node's first input with `more` axes added."""
    if min(axes, default=0) >= 0:
        return list(axes)
    return None if (count := rank(node)) is None else [axis % (count + more) for axis in axes]


def around_axis(x: Tensor, axis: int) -> Tensor:
    """`x` with three extents: before, along and after `axis`."""
    axis, extents = emit.axis_of(x, axis), emit.dims(x)
    before, after = emit.product(extents[:axis]), emit.product(extents[axis + 1 :])
    return emit.reshape(x, [before, extents[axis], after])


def unflattened(rows: Tensor, like: Tensor, count: int) -> Tensor:
    """The matrix `rows`, with the first `count` extents of `like` in place of its first."""
    leading = like.shape[:count]
    if leading.count(-1) < 2:
        return emit.reshape(rows, [*leading, emit.dim(rows, 1)])
    return emit.reshape(rows, [emit.cut(emit.shape_of(like), 0, 0, count), emit.dim(rows, 1)])


def unfused(editor: Editor, node: Node, inputs: Sequence[Operand], **changes: Any) -> Tensor:
    """A variant of `node` with no fused activation."""
    return editor.redo(node, inputs, activation_type="NO_ACTIVATION", **changes)[0]
