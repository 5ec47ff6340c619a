"""Sequences and optional values, none of which leaves a trace in the converted model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.onnx.graph import current
from opulate.converter.importers.onnx.open_series import Packed, Slices
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.converter.importers.onnx.values import Body, Series
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, INT64, DType

AnySeries: TypeAlias = Series | Slices | Packed

_LONGEST = 10_000


def _listed(series: AnySeries) -> Series:
    if not isinstance(series, Series):
        raise ConversionError("it needs a sequence whose length is known before the model runs")
    return series


def _series(items: Iterable[Tensor]) -> Series:
    return Series(tuple(items))


@reg_onnx_import("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode, *items: Tensor, dtype: DType | None = None) -> Series:
    return Series(items)


@reg_onnx_import("SequenceLength")
def length(node: OnnxNode, series: AnySeries) -> Tensor:
    count = emit.const(len(series.items)) if isinstance(series, Series) else series.length()
    return emit.cast(count, INT64)


@reg_onnx_import("SequenceAt")
def item_at(node: OnnxNode, series: AnySeries, position: Tensor) -> Tensor:
    if isinstance(series, Series):
        if position.data is not None:
            return series.items[series.place(position, 0)]
        if all(emit.has_same_shape(series.items[0], y) for y in series.items):
            return emit.gather(emit.stack(series.items, 0), emit.scalar(position), 0)
        series = Packed.of(series.items, series.items[0])
    return series.at(emit.from_front(emit.cast(emit.scalar(position), INT32), series.length()))


@reg_onnx_import("SequenceInsert")
def insert(
    node: OnnxNode, series: AnySeries, item: Tensor, position: Tensor | None = None
) -> AnySeries:
    if isinstance(series, Packed) and position is None:
        return series.appended(item)
    series = _listed(series)
    at = series.place(position, len(series.items), room=1)
    return Series((*series.items[:at], item, *series.items[at:]))


@reg_onnx_import("SequenceErase")
def erase(node: OnnxNode, series: Series, position: Tensor | None = None) -> Series:
    at = _listed(series).place(position, -1)
    return Series(series.items[:at] + series.items[at + 1 :])


@reg_onnx_import("SequenceMap")
def map_over(node: OnnxNode, first: Series, *others: Series | Tensor, body: Body) -> list[Series]:
    rows = [
        body(item, *(o.items[position] if isinstance(o, Series) else o for o in others))
        for position, item in enumerate(_listed(first).items)
    ]
    return [_series(row[output] for row in rows) for output in range(len(node.outputs))]


@reg_onnx_import("SplitToSequence")
def split(
    node: OnnxNode, x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> AnySeries:
    axis = emit.axis_of(x, axis)
    if lengths and lengths.ndim:
        if emit.known_size(lengths) is None:
            return Slices(x, axis, None if lengths in current().ones else emit.cast(lengths, INT32))
        return _series(emit.split(x, axis, emit.scalars(lengths)))
    step, extent = emit.one_int(lengths, "the length") if lengths else 1, emit.known_shape(x)[axis]
    if extent < 0 and step == 1:
        return Slices(x, axis, None, bool(lengths or keepdims))
    if extent < 0 < step:
        left = emit.dim(x, axis) - emit.arange(emit.ceil_div(emit.dim(x, axis), step)) * step
        return Slices(x, axis, emit.minimum(left, step))
    if step < 1 or extent > step * _LONGEST:
        raise ConversionError(f"parts of {step} from {extent} would be over {_LONGEST:,}")
    sizes = [min(step, extent - start) for start in range(0, extent, step)]
    parts = emit.split(x, axis, sizes) if sizes else []
    return _series(parts if lengths or keepdims else (emit.squeeze(p, [axis]) for p in parts))


@reg_onnx_import("ConcatFromSequence")
def join(node: OnnxNode, series: AnySeries, *, axis: int, new_axis: int = 0) -> Tensor:
    if not isinstance(series, Series):
        return series.joined(axis, is_new=bool(new_axis))
    return (emit.stack if new_axis else emit.concat)(series.items, axis)


@reg_onnx_import("Optional")
def optional(
    node: OnnxNode, x: Tensor | None = None, *, type: object = None
) -> list[Tensor | None]:
    return [x]


@reg_onnx_import("OptionalGetElement")
def element(node: OnnxNode, x: Tensor) -> list[Tensor]:
    return [x]


@reg_onnx_import("OptionalHasElement")
def has_element(node: OnnxNode, x: Tensor | None = None) -> Tensor:
    return emit.const(x is not None)
