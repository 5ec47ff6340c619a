"""MaxPool, AveragePool, LpPool, their global forms, and MaxUnpool."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import pooling
from opulate.converter.emit.indexing import scatter
from opulate.converter.emit.pooling import (
    average_pool,
    max_indices,
    max_pool,
    padded_average_pool,
    window_sums,
)
from opulate.converter.emit.windows import check_fit
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.converter.importers.onnx.windows import slides_of
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, INT64


@reg_onnx_import("MaxPool", "AveragePool", "LpPool")
def pool(
    node: OnnxNode,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> list[Tensor]:
    x = emit.with_rank(x, len(kernel_shape) + 2)
    stated = slides_of(
        emit.dims(x)[2:],
        kernel_shape,
        auto_pad=auto_pad,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    slides = [s.rounded_up() for s in stated] if ceil_mode and "SAME" not in auto_pad else stated
    check_fit(slides)
    if node.op == "LpPool":
        return [emit.power(window_sums(emit.power(emit.absolute(x), p), slides), 1 / p)]
    if node.op == "MaxPool":
        y = max_pool(x, slides)
        return (
            [y, emit.cast(max_indices(x, slides, storage_order), INT64)] if node.wants(1) else [y]
        )
    if count_include_pad:  # the stated padding counts, but not what ceil_mode adds
        overhangs = any(
            (not emit.is_all(a.after - b.after, 0) for a, b in zip(slides, stated, strict=True))
        )
        if overhangs and any(slide.dilation > 1 for slide in slides):
            raise ConversionError(
                "ONNX's reference and onnxruntime disagree on whether count_include_pad counts "
                "what ceil_mode adds to a dilated window"
            )
        return [padded_average_pool(x, stated, slides)]
    return [average_pool(x, slides)]


@reg_onnx_import("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: OnnxNode, x: Tensor, *, p: int = 2) -> Tensor:
    axes = range(2, x.ndim)
    if node.op == "GlobalLpPool":
        powers = emit.power(emit.absolute(x), p)
        return emit.power(emit.reduce("Sum", powers, axes, keep=True), 1 / p)
    return pooling.global_pool(x, node.op == "GlobalMaxPool")


@reg_onnx_import("MaxUnpool")
def max_unpool(
    node: OnnxNode,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    extents = emit.dims(x)
    slides = slides_of(extents[2:], kernel_shape, pads=pads, strides=strides)
    grown = [(s.extent - 1) * s.stride + s.kernel - s.before - s.after for s in slides]
    shape = output_shape or emit.vector([*extents[:2], *grown])
    zeros = emit.full([emit.reduce("Prod", shape, [0])], 0, x.dtype)
    flat = scatter(zeros, emit.reshape(emit.cast(indices, INT32), [-1, 1]), emit.reshape(x, [-1]))
    return emit.reshape(flat, shape)
