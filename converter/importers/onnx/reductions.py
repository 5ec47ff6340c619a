"""Reductions, running totals and ranking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from opulate.base.errors import ConversionError, Undetermined
from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, INT32, INT64

Axes: TypeAlias = Sequence[int] | Tensor | None

_MODES = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


@reg_onnx_import(*(f"Reduce{mode}" for mode in _MODES))
def reduce(
    node: OnnxNode,
    x: Tensor,
    axes_input: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen: Axes = axes
    if axes_input and emit.known_size(axes_input) is None:
        raise Undetermined("the number of axes is known only at run time")
    if axes_input and emit.known_size(axes_input):
        chosen = axes_input if axes_input.data is None else emit.ints(axes_input, "axes")
    if not chosen and not noop_with_empty_axes:
        chosen = None
    if x.dtype == BOOL:
        flags = _reduced(node.op.removeprefix("Reduce"), emit.cast(x, INT32), chosen, keepdims)
        return flags > 0
    return emit.cast(_reduced(node.op.removeprefix("Reduce"), x, chosen, keepdims), x.dtype)


def _reduced(mode: str, x: Tensor, axes: Axes, keepdims: int) -> Tensor:
    def over(kind: str, operand: Tensor, keep: bool = bool(keepdims)) -> Tensor:
        return emit.reduce(kind, operand, axes, keep)

    if mode == "L1":
        return over("Sum", emit.absolute(x))
    if mode == "SumSquare":
        return over("Sum", x * x)
    if mode == "L2":
        return emit.sqrt(emit.real(over("Sum", x * x)))
    if mode == "LogSum":
        return emit.log(emit.real(over("Sum", x)))
    if mode == "LogSumExp":
        x, largest = emit.real(x), float(np.finfo(np.float32).max)
        peak = emit.clip(over("Max", x, keep=True), -largest, largest)  # inf - inf would be NaN
        logarithm = emit.log(over("Sum", emit.exp(x - peak), keep=True)) + peak
        return logarithm if keepdims else over("Sum", logarithm)
    return over(mode, x)


@reg_onnx_import("ArgMax", "ArgMin")
def arg_extreme(
    node: OnnxNode, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    op = f"{node.op}Fusion"
    y = emit.arg_extreme(op, emit.flip(x, axis) if select_last_index else x, axis, bool(keepdims))
    return emit.cast(emit.dim(x, axis) - 1 - y if select_last_index else y, INT64)


@reg_onnx_import("CumSum")
def cumsum(
    node: OnnxNode, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    return emit.cumsum(x, axis, bool(exclusive), bool(reverse))


@reg_onnx_import("CumProd")
def cumprod(
    node: OnnxNode, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    at = emit.axis_of(x, 0 if x.ndim == 1 else emit.ints(axis, "the axis")[0])
    return indexing.cumprod(x, at, bool(exclusive), bool(reverse))


@reg_onnx_import("TopK")
def top_k(
    node: OnnxNode,
    x: Tensor,
    count: Tensor | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Tensor]:
    if count is None and k is None:
        raise ConversionError("k is missing")
    count = emit.scalar(count or emit.const(k))

    values, indices = indexing.top_k(x, count, axis, bool(largest))
    return [values, emit.cast(indices, INT64)]
