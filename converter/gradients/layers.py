"""The gradients of products, convolutions and pools, and of operators that move elements."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.gradients.arithmetic import Gradients, unbroadcast
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.kernels.operators import (
    conv,
    deconv,
    gather,
    join,
    matmul,
    pad,
    pool,
    resize,
    transpose,
)
from opulate.registry.gradient import reg_gradient
from opulate.schema.dtypes import FLOAT32

_LOWEST = float(np.finfo(FLOAT32).min)


def _rows(x: Tensor) -> Tensor:
    return emit.reshape(x, [-1, emit.dim(x, -1)])


def _of_bias(dy: Tensor, bias: tuple[Tensor, ...]) -> list[Tensor]:
    return [emit.reshape_like(unbroadcast(_rows(dy), emit.reshape(b, [-1])), b) for b in bias]


@reg_gradient(matmul.MatMulParameter)
def of_product(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, a: Tensor, b: Tensor, *bias: Tensor
) -> Gradients:
    if min(a.ndim, b.ndim) < 2:
        return None
    is_a_turned, is_b_turned = params.transpose_a, params.transpose_b
    if is_a_turned:
        da = emit.matmul(b, dy, transpose_a=is_b_turned, transpose_b=True)
    else:
        da = emit.matmul(dy, b, transpose_b=not is_b_turned)
    # A weight's gradient is one long product, not a sum of many.
    left, right = (_rows(a), _rows(dy)) if b.ndim == 2 and not is_a_turned else (a, dy)
    if is_b_turned:
        db = emit.matmul(right, left, transpose_a=True, transpose_b=is_a_turned)
    else:
        db = emit.matmul(left, right, transpose_a=not is_a_turned)
    return [unbroadcast(da, a), unbroadcast(db, b), *_of_bias(dy, bias)]


@reg_gradient(matmul.FullConnectionParameter)
def of_dense(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, w: Tensor, *bias: Tensor
) -> Gradients:
    dw = emit.matmul(_rows(dy), emit.reshape(x, [-1, w.shape[1]]), transpose_a=True)
    return [emit.reshape_like(emit.matmul(_rows(dy), w), x), dw, *_of_bias(dy, bias)]


def _image_shape(x: Tensor) -> tuple[int, ...]:
    """With a batch of 1, for working out a window's places."""
    emit.require(is_static(x.shape[1:]), "its gradient needs a fixed height and width")
    return 1, *x.shape[1:]


def stated(x: Tensor) -> Tensor:
    """The shape as gradient primitives take it."""
    return emit.vector([emit.dim(x, axis) for axis in (0, 3, 1, 2)])


def _pads(sliding: Any) -> list[int]:
    return [sliding.pads.top, sliding.pads.bottom, sliding.pads.left, sliding.pads.right]


def _window(sliding: Any, x: Tensor, w: Tensor) -> dict[str, Any]:
    return {
        "format": "NHWC",
        "kernel_size": w.shape[1:3],
        "stride": sliding.stride,
        "dilation": sliding.dilation,
        "pad_mode": "PAD",
        "pad_list": _pads(sliding),
        "group": x.shape[3] // w.shape[3],
        "in_channel": x.shape[3],
        "out_channel": w.shape[0],
    }


@reg_gradient(conv.Conv2DParameter)
def of_convolution(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, w: Tensor, *bias: Tensor
) -> Gradients:
    window = _window(params.sliding(_image_shape(x), w.shape), x, w)
    dx = emit.add("Conv2DBackpropInputFusion", dy, w, stated(x), **window)
    dw = emit.add("Conv2DBackpropFilterFusion", dy, x, stated(w), **window)
    return [dx, dw, *_of_bias(dy, bias)]


def window_behind(params: Any, y: Tensor, w: Tensor) -> dict[str, Any]:
    """That of the convolution whose transpose, with these `params`, gives `y`."""
    fields = {key: getattr(params, key) for key in ("stride", "dilation", "pad_mode", "pad_list")}
    return _window(conv.Conv2DParameter(**fields).sliding(_image_shape(y), w.shape), y, w)


@reg_gradient(deconv.Conv2dTransposeParameter)
def of_transposed(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, w: Tensor, *bias: Tensor
) -> Gradients:
    """It is itself the gradient of a convolution, which is then its own."""
    window = window_behind(params, y, w)
    if (dx := emit.add("Conv2DFusion", dy, w, **window)).shape[1:] != x.shape[1:]:
        return None
    dw = emit.add("Conv2DBackpropFilterFusion", x, dy, stated(w), **window)
    return [dx, dw, *_of_bias(dy, bias)]


@reg_gradient(pool.MaxPoolParameter)
def of_maxima(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    """MaxPoolGrad has no pads of its own."""
    sliding = params.sliding(_image_shape(x))
    top, bottom, left, right = _pads(sliding)
    padded = emit.pad_axis(emit.pad_axis(x, 1, top, bottom, _LOWEST), 2, left, right, _LOWEST)
    window = {"kernel_size": sliding.kernel, "strides": sliding.stride, "pad_mode": "VALID"}
    dx = emit.add("MaxPoolGrad", padded, y, dy, format="NHWC", **window)
    return emit.cut(emit.cut(dx, 1, top, top + x.shape[1]), 2, left, left + x.shape[2])


@reg_gradient(pool.AvgPoolParameter)
def of_averages(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """As a convolution with ones, since a device's AvgPoolGrad gives padding a share."""
    sliding = params.sliding(_image_shape(x))
    shares = dy / np.asarray(pool.divisors(sliding), FLOAT32)
    if tuple(sliding.kernel) == x.shape[1:3] and not any(sliding.pads):
        return emit.expand(shares, emit.dims(x))
    ones = emit.const(np.ones((x.shape[3], *sliding.kernel, 1), FLOAT32))
    return emit.add(
        "Conv2DBackpropInputFusion", shares, ones, stated(x), **_window(sliding, x, ones)
    )


@reg_gradient(resize.ResizeParameter)
def of_resize(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *_: Tensor
) -> Gradients:
    """Along each axis it is a matrix. A device's ResizeGrad knows only some of the modes."""
    for axis in 1, 2:
        old, new = _image_shape(x)[axis], _image_shape(y)[axis]
        taps, matrix = params.taps(old, new), np.zeros((old, new), FLOAT32)
        np.add.at(matrix, (taps.indices, np.arange(new)), taps.weights)
        lines = emit.reshape(dy, [-1, new, emit.product(emit.dims(dy)[axis + 1 :])])
        extents = [old if at == axis else extent for at, extent in enumerate(emit.dims(dy))]
        dy = emit.reshape(emit.matmul(emit.const(matrix), lines), extents)
    return dy


@reg_gradient(transpose.TransposeParameter)
def of_transpose(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, order: Tensor
) -> Gradients:
    return emit.transpose(dy, np.argsort(np.mod(emit.ints(order, "the order"), x.ndim)).tolist())


@reg_gradient(join.ConcatParameter)
def of_concat(params: Any, graph: Emitter, dy: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
    ends = itertools.accumulate((emit.dim(x, params.axis) for x in parts), initial=emit.const(0))
    return [emit.cut(dy, params.axis, *run) for run in itertools.pairwise(ends)]


@reg_gradient(join.StackParameter)
def of_stack(params: Any, graph: Emitter, dy: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
    return [emit.gather(dy, at, params.axis) for at in range(len(parts))]


@reg_gradient(join.UnstackParameter)
def of_unstack(params: Any, graph: Emitter, dy: Any, y: Any, x: Tensor) -> Gradients:
    return emit.stack(dy if isinstance(dy, list) else [dy], params.axis)


@reg_gradient(join.SplitParameter)
def of_split(params: Any, graph: Emitter, dy: Any, y: Any, *_: Tensor) -> Gradients:
    return emit.concat(dy, params.axis) if isinstance(dy, list) else dy


@reg_gradient(gather.GatherParameter)
def of_gather(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, axis: Tensor
) -> Gradients:
    at, extents = emit.one_int(axis, "the axis") % x.ndim, emit.dims(x)
    rows = emit.move_axis(emit.reshape(dy, [*extents[:at], -1, *extents[at + 1 :]]), at, 0)
    places = emit.from_front(emit.reshape(indices, [-1]), extents[at])
    zeros = emit.full([extents[at], *extents[:at], *extents[at + 1 :]], 0.0)
    return emit.move_axis(indexing.scatter(zeros, emit.unsqueeze(places, [1]), rows, "add"), 0, at)


@reg_gradient(pad.PadParameter)
def of_pad(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, widths: Tensor, *_: Tensor
) -> Gradients:
    if params.padding_mode != "CONSTANT":
        return None  # it only moves elements
    for axis, before in enumerate(emit.ints(widths, "the paddings")[::2]):
        if y.shape[axis] != x.shape[axis] or x.shape[axis] < 0:
            dy = emit.cut(dy, axis, before, emit.dim(x, axis) + before)
    return dy


def of_move(node: Node, dy: Tensor, x: Tensor, *others: Tensor) -> Tensor:
    """For any operator that copies the elements of one input: it moves their numbers too.

    They start at 1, so that 0 is for what it fills with zeros.
    """
    if node.params.only_reshapes:
        return emit.reshape_like(dy, x)
    size = emit.product(emit.dims(x))
    numbers = emit.reshape_like(emit.arange(size) + 1, x)
    moved = emit.add(node.op, numbers, *others, **node.primitive.attrs)
    sums = indexing.segment_sum(emit.reshape(dy, [-1]), emit.reshape(moved, [-1]), size + 1)
    return emit.reshape_like(emit.cut(sums, 0, 1, None), x)
