"""Device rules for norms, pools and functions whose inner values would pass float16's range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.helpers import Producers, made_by, rank, reduced_axes
from opulate.converter.device.normalization import centred, is_plain_norm, normalized_axes
from opulate.converter.device.rules import in_float16
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_float, is_quantized, number
from opulate.graph import Node, Tensor
from opulate.kernels.operators.pool import PoolParameter

_USUAL_SIZE = 32
"""Values up to this size stay as they are. Beside its square, a norm's epsilon has no effect."""
_MOST_SHRINKING = 1024
_MOST_SUMMED = 64
"""Terms that a sum in float16 can take without losing a percent."""
_MOST_POOLED = 8


def _divisor(size: Tensor, unit: float) -> Tensor:
    """What brings a `size` above `unit` down to it, and is exactly 1 for any other."""
    return emit.clamp(size * (1 / unit), 1, _MOST_SHRINKING)


def is_shrunk(graph: Producers, x: Tensor) -> bool:
    quotient = made_by(graph, x, "DivFusion")
    clamp = graph.producer(quotient.inputs[1]) if quotient else None
    bound = clamp and getattr(clamp.params, "max" if clamp.op == "Clip" else "max_val", None)
    return bound == _MOST_SHRINKING


@in_float16(
    "LayerNormFusion InstanceNorm",
    "overflows in the variance of values in the hundreds",
    is_plain_norm,
    given=lambda context, n: not is_shrunk(context, n.inputs[0]),
)
def shrink_beforehand(editor: Editor, node: Node[Any]) -> Replacement:
    """A norm ignores its input's scale. The two reductions used here sum in float32."""
    x, axes = centred(editor, node), normalized_axes(node)
    if node.op == "LayerNormFusion" and len(axes) == 1 and x.shape[-1] > 0:
        size, unit = emit.reduce("L2", x, axes, keep=True), _USUAL_SIZE * math.sqrt(x.shape[-1])
    else:
        size, unit = emit.reduce("Mean", emit.absolute(x), axes, keep=True), _USUAL_SIZE / 2
    shrunk = x / _divisor(size, unit)
    shrunk.format = x.format
    return editor.redo(node, [shrunk, *node.inputs[1:]])


class _Squares(NamedTuple):
    """The sum or the mean of the squares of `x`, plus a number."""

    x: Tensor
    axes: Sequence[int]
    is_mean: bool
    is_kept: bool
    epsilon: float


def squares_under(graph: Producers, root: Node) -> _Squares | None:
    total, epsilon = root.inputs[0], 0.0
    if added := made_by(graph, total, "AddFusion"):
        total, constant = sorted(added.inputs, key=lambda tensor: tensor.is_constant)
        if (value := number(constant)) is None or value < 0 or len(constant.shape) > 1:
            return None
        epsilon = value
    reduction = made_by(graph, total, "ReduceFusion")
    if not reduction or not is_float(total) or reduction.params.factor != 1:
        return None
    mode, x, axes = reduction.params.mode, reduction.inputs[0], reduced_axes(reduction)
    if mode != "ReduceSumSquare":
        square = made_by(graph, x, "Square") if mode in ("ReduceMean", "ReduceSum") else None
        if not square:
            return None
        x = square.inputs[0]
    if not axes or is_shrunk(graph, x):
        return None
    return _Squares(x, axes, mode == "ReduceMean", reduction.params.keep_dims, epsilon)


def _as_result(node: Node, squares: _Squares, root: Tensor) -> Tensor:
    y = root if squares.is_kept else emit.squeeze(root, squares.axes)
    return 1 / y if node.op == "Rsqrt" else y


def root_of_shrunk_squares(editor: Editor, node: Node) -> Replacement:
    if not (squares := squares_under(editor, node)):
        return None
    x, axes, is_mean, _, epsilon = squares
    scale = _divisor(emit.reduce("Max", emit.absolute(x), axes, keep=True), _USUAL_SIZE)
    total = emit.reduce("Mean" if is_mean else "Sum", emit.square(x / scale), axes, keep=True)
    total = total + epsilon / scale / scale if epsilon else total
    return _as_result(node, squares, emit.sqrt(total) * scale)


@in_float16(
    "Sqrt Rsqrt",
    "overflows in the squares under this root, from values of 256 on",
    given=squares_under,
    goes_first=True,
)
def root_by_norms(editor: Editor, node: Node) -> Replacement:
    """Along the last axis, ReduceL2 squares and sums in float32. A second one adds epsilon."""
    squares = squares_under(editor, node)
    if not squares or squares.axes != [squares.x.ndim - 1] or squares.x.shape[-1] < 0:
        return root_of_shrunk_squares(editor, node)
    x, axes, is_mean, _, epsilon = squares
    root = emit.reduce("L2", x, axes, keep=True)
    root = root * x.shape[-1] ** -0.5 if is_mean else root
    if epsilon:
        root = emit.reduce("L2", emit.pad_axis(root, -1, 0, 1, math.sqrt(epsilon)), axes, keep=True)
    return _as_result(node, squares, root)


def _sums_a_whole_image(node: Node[PoolParameter]) -> bool:
    size, params = node.inputs[0].shape[1:3], node.params
    is_whole = params.global_ or (
        params.kernel_size == size and node.outputs[0].shape[1:3] == (1, 1)
    )
    is_padded = not params.global_ and any(params.pad)
    is_large = not is_static(size) or math.prod(size) > _MOST_SUMMED
    return rank(node) == 4 and is_whole and is_large and not is_padded and not is_quantized(node)


@in_float16(
    "AvgPoolFusion",
    "sums a whole image in float16, where the total soon stops growing",
    _sums_a_whole_image,
)
def pool_by_mean(editor: Editor, node: Node) -> Replacement:
    """A mean sums in float32, but slowly. So short runs of each row are pooled first."""
    x = node.inputs[0]
    run = max(n for n in range(1, _MOST_POOLED + 1) if n == 1 or x.shape[2] % n == 0 < x.shape[2])
    if run > 2:
        x = emit.add("AvgPoolFusion", x, kernel_size=(1, run), strides=(1, run))
    return emit.activation(activation_of(node), emit.reduce("Mean", x, [1, 2], keep=True))
