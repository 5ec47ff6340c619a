"""Sequences and optional values whose make-up is known before the model runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.slices import scalars, split_into
from opulate.converter.onnx_import.table import Body, OnnxNode, reg_onnx_import
from opulate.converter.onnx_import.values import Value, const
from opulate.schema.dtypes import DType
from opulate.schema.errors import ConversionError

_LONGEST = 10_000


@dataclass(frozen=True)
class Series:
    """An ONNX sequence. It leaves no trace in the converted model."""

    items: tuple[Value, ...] = ()

    def place(self, position: Value | None, default: int, room: int = 0) -> int:
        at = default if position is None else position.ints("the position")[0]
        if not -len(self.items) <= at < len(self.items) + room:
            raise ConversionError(f"position {at} is outside a sequence of {len(self.items)}")
        return at + len(self.items) * (at < 0)


def _series(items: Iterable[Value]) -> Series:
    return Series(tuple(items))


@reg_onnx_import("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode, *items: Value, dtype: DType | None = None) -> Series:
    return Series(items)


@reg_onnx_import("SequenceLength")
def length(node: OnnxNode, series: Series) -> Value:
    return const(len(series.items))


@reg_onnx_import("SequenceAt")
def item_at(node: OnnxNode, series: Series, position: Value) -> Value:
    if position.data is None and len({item.shape for item in series.items}) == 1:
        return move.gather(move.stack(series.items, 0), move.scalar(position), 0)
    return series.items[series.place(position, 0)]


@reg_onnx_import("SequenceInsert")
def insert(node: OnnxNode, series: Series, item: Value, position: Value | None = None) -> Series:
    at = series.place(position, len(series.items), room=1)
    return Series((*series.items[:at], item, *series.items[at:]))


@reg_onnx_import("SequenceErase")
def erase(node: OnnxNode, series: Series, position: Value | None = None) -> Series:
    at = series.place(position, -1)
    return Series(series.items[:at] + series.items[at + 1 :])


@reg_onnx_import("SequenceMap")
def map_over(node: OnnxNode, first: Series, *others: Series | Value, body: Body) -> list[Series]:
    rows = [
        body(item, *(o.items[position] if isinstance(o, Series) else o for o in others))
        for position, item in enumerate(first.items)
    ]
    return [_series(row[output] for row in rows) for output in range(len(node.outputs))]


@reg_onnx_import("SplitToSequence")
def split(
    node: OnnxNode, x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Series:
    if lengths and lengths.rank:
        return _series(split_into(x, axis, scalars(lengths)))
    step, extent = lengths.ints("the length")[0] if lengths else 1, x.extent(axis)
    if step < 1 or extent > step * _LONGEST:
        raise ConversionError(f"parts of {step} from {extent} would be over {_LONGEST:,}")
    sizes = [calc.minimum(step, extent - start) for start in range(0, extent, step)]
    parts = split_into(x, axis, sizes) if sizes else []
    return _series(parts if lengths or keepdims else (move.squeeze(p, [axis]) for p in parts))


@reg_onnx_import("ConcatFromSequence")
def join(node: OnnxNode, series: Series, *, axis: int, new_axis: int = 0) -> Value:
    return (move.stack if new_axis else move.concat)(series.items, axis)


@reg_onnx_import("Optional")
def optional(node: OnnxNode, x: Value | None = None, *, type: object = None) -> list[Value | None]:
    return [x]


@reg_onnx_import("OptionalGetElement")
def element(node: OnnxNode, x: Value) -> list[Value]:
    return [x]


@reg_onnx_import("OptionalHasElement")
def has_element(node: OnnxNode, x: Value | None = None) -> Value:
    return const(x is not None)
