"""Slice, Split, Pad, Trilu and ReverseSequence."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.indexing import triangle
from opulate.converter.emit.padding import padded
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, INT64


@reg_onnx_import("Slice")
def slice_(
    node: OnnxNode,
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    which: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    if node.opset < 10:
        first, last, which = (
            None if v is None else emit.const(v, INT64) for v in (starts, ends, axes)
        )
    if first is None or last is None:
        raise ConversionError("it needs both starts and ends")
    first, last = emit.saturated(first), emit.saturated(last)
    count = emit.fixed_extent(first, 0)
    which, strides = which or emit.const(range(count), INT64), strides or emit.const([1] * count)
    if which.data is None or strides.data is None:
        operands = first, last, emit.from_front(which, x.ndim), emit.saturated(strides)
        return emit.add("StridedSlice", x, *operands)
    spans = (
        emit.ints(which, "axes"),
        emit.scalars(first),
        emit.scalars(last),
        emit.ints(strides, "steps"),
    )
    for axis, start, stop, step in zip(*spans, strict=True):
        if step == 0:
            raise ConversionError("a step is 0")
        x = emit.cut(x, axis, start, stop, step) if step > 0 else _back(x, axis, start, stop, step)
    return x


def _back(x: Tensor, axis: int, start: Tensor, stop: Tensor, step: int) -> Tensor:
    """Index i of `x` is index -1 - i of its mirror image, which is then cut forwards."""
    # Exporters write the highest integer for "to the end", whichever way the slice runs.
    mirrored_stop = None if emit.is_all(stop, emit.END) else -1 - stop
    mirrored_start = -1 - start
    if start.data is None or start.data < -1:  # a start before the front still takes the front
        mirrored_start = emit.minimum(mirrored_start, emit.dim(x, axis) - 1)
    return emit.cut(emit.flip(x, axis), axis, mirrored_start, mirrored_stop, -step)


@reg_onnx_import("Split")
def split(
    node: OnnxNode,
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> list[Tensor]:
    count = len(node.outputs)
    if lengths and emit.known_size(lengths) != 0:
        sizes = emit.scalars(lengths)
    elif split:
        sizes = [emit.const(size) for size in split]
    else:
        extent = emit.dim(x, axis)
        part = emit.ceil_div(extent, count)
        sizes = [emit.clip(extent - part * position, 0, part) for position in range(count)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise ConversionError(
            f"it has {count} outputs, but makes {num_outputs or len(sizes)} parts"
        )
    return emit.split(x, axis, sizes)


@reg_onnx_import("Pad")
def pad(
    node: OnnxNode,
    x: Tensor,
    widths: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] | None = None,
    value: float = 0.0,
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    if widths is None and pads is None:
        raise ConversionError("pads is missing")
    pairs = emit.reshape(widths or emit.const(pads, INT64), [2, -1])
    if axes:
        is_listed = emit.equal(
            emit.unsqueeze(emit.from_front(axes, x.ndim), [1]), emit.arange(x.ndim)
        )
        spread = emit.unsqueeze(pairs, [2]) * emit.cast(is_listed, INT32)
        pairs = emit.reduce("Sum", spread, [1])
    flat = emit.scalars(pairs)
    x = emit.with_rank(x, len(flat) // 2)
    widths_of = list(zip(flat[: x.ndim], flat[x.ndim :], strict=True))
    return padded(x, widths_of, mode, fill if fill and 0 not in fill.shape else value)


@reg_onnx_import("Trilu")
def trilu(node: OnnxNode, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = emit.saturated(emit.scalar(k or emit.const(0)))
    return triangle(x, diagonal, bool(upper))


@reg_onnx_import("ReverseSequence")
def reverse_sequence(
    node: OnnxNode, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return emit.add("ReverseSequence", x, lengths, seq_dim=time_axis, batch_dim=batch_axis)
