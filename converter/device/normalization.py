"""Device rules for layer, batch, instance, group and L2 normalisation, LRN and Scale."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.helpers import (
    Producers,
    counted_forwards,
    is_computed,
    is_late,
    made_by,
    rank,
    rank_above,
    rank_is_not,
)
from opulate.converter.device.primitives import NO_KERNEL, UNREAD
from opulate.converter.device.rules import PHONE, loud, note, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_quantized
from opulate.graph import Node, Tensor
from opulate.kernels.operators.norm import (
    BatchNormParameter,
    FusedBatchNormParameter,
    GroupNormParameter,
    InstanceNormParameter,
    L2NormalizeParameter,
    LayerNormParameter,
    LpNormalizationParameter,
    ScaleParameter,
)
from opulate.schema.dtypes import UNRANKED


def _has_wide_parameters(node: Node[LayerNormParameter]) -> bool:
    axes = counted_forwards(node, [node.params.begin_params_axis, node.params.begin_norm_axis])
    return (
        axes is not None
        and axes[0] < axes[1]
        and any(n != 1 for n in node.inputs[0].shape[: axes[0]])
    )


def _may_get_one_thread(node: Node[LayerNormParameter]) -> bool:
    """MindSpore Lite gives little work to one thread, which then does only its share of rows."""
    shape, axis = node.inputs[0].shape, node.params.begin_norm_axis
    if not is_static(shape[axis:]) or set(shape[:axis]) <= {1} or is_quantized(node):
        return False
    width, least_rows = math.prod(shape[axis:]), max(abs(math.prod(shape[:axis])), 2)
    return least_rows * width * (508 + width / 3) < 210_000


@note(
    "LayerNormFusion",
    "leaves rows out of a layer norm as small as this may be, if its Python package has more "
    "than one thread",
    _may_get_one_thread,
    is_silent=True,
    is_said_once=False,
    goes_first=True,
)
@loud("LayerNormFusion", "needs both gamma and beta", lambda n: len(n.inputs) < 3)
@loud("LayerNormFusion", "refuses a rank above 4", lambda n: rank_above(n, 4))
@silent(
    "LayerNormFusion",
    "is wrong when `begin_params_axis` is before `begin_norm_axis`",
    _has_wide_parameters,
)
def layer_norm(editor: Editor, node: Node[LayerNormParameter]) -> Replacement:
    x, *weights = node.inputs
    if len(node.outputs) > 1 or x.shape == UNRANKED:
        return None
    axes = range(node.params.begin_norm_axis % len(x.shape), len(x.shape))
    y = emit.standardized(x, axes, node.params.epsilon)
    y = y * weights[0] if weights else y
    return y + weights[1] if weights[1:] else y


@loud(
    "BatchNorm FusedBatchNorm",
    "needs its statistics as constants",
    lambda n: is_computed(n, 1, 2, 3, 4),
)
def batch_norm(
    editor: Editor, node: Node[BatchNormParameter | FusedBatchNormParameter]
) -> Replacement:
    x, *affine, mean, variance = node.inputs
    if len(node.outputs) > 1:
        return None
    centred = x - mean
    y = centred / emit.sqrt(variance + node.params.epsilon)
    return y * affine[0] + affine[1] if affine else y


@loud("ScaleFusion", "refuses a shape that it does not know at load", given=is_late)
@loud(
    "ScaleFusion",
    "refuses a computed scale beside a constant offset",
    lambda n: is_computed(n, 1) and len(n.inputs) > 2 and not is_computed(n, 2),
    seen_on=PHONE,
)
def scale(editor: Editor, node: Node[ScaleParameter]) -> Replacement:
    (y, *operands), axis = node.inputs, node.params.axis
    if (count := rank(node)) is None and axis >= 0:
        return None
    spanned = -axis if count is None or axis < 0 else count - axis
    for op, tensor in zip(("MulFusion", "AddFusion"), operands, strict=False):
        y = emit.add(op, y, emit.unsqueeze(tensor, range(len(tensor.shape), spanned)))
    return emit.activation(activation_of(node), y)


@loud("InstanceNorm", "refuses a rank other than 4", lambda n: rank_is_not(n, 4))
@silent(
    "InstanceNorm",
    "takes the channels along another axis than the file's label says",
    given=lambda context, n: context.loading.labels(n.inputs[0]) != {n.inputs[0].format},
)
def instance_norm(editor: Editor, node: Node[InstanceNormParameter]) -> Replacement:
    x, *parameters = node.inputs
    if (count := rank(node)) is None or count < 3:
        return None
    channel_axis = 1 if x.format == "NCHW" else count - 1
    axes = [axis for axis in range(1, count) if axis != channel_axis]
    shape = (-1, *[1] * (count - 1 - channel_axis))
    gamma, beta = (emit.reshape(tensor, shape) for tensor in parameters)
    return emit.standardized(x, axes, node.params.epsilon) * gamma + beta


def normalized_axes(node: Node[Any]) -> list[int]:
    """The axes over which a LayerNormFusion, or an InstanceNorm of an image, takes its mean."""
    x = node.inputs[0]
    if node.op == "InstanceNorm":
        return [2, 3] if x.format == "NCHW" else [1, 2]
    return list(range(node.params.begin_norm_axis % x.ndim, x.ndim))


def is_plain_norm(node: Node) -> bool:
    has_axes = rank(node) == 4 if node.op == "InstanceNorm" else rank(node) is not None
    return has_axes and len(node.outputs) == 1 and not is_quantized(node)


def _is_centred(graph: Producers, x: Tensor) -> bool:
    quotient = made_by(graph, x, "DivFusion")  # which keeps it so
    difference = made_by(graph, quotient.inputs[0] if quotient else x, "SubFusion")
    mean = difference and made_by(graph, difference.inputs[1], "ReduceFusion")
    return bool(difference and mean and mean.inputs[0] is difference.inputs[0])


def centred(editor: Editor, node: Node) -> Tensor:
    """The input of a norm, less its mean."""
    x = node.inputs[0]
    if _is_centred(editor, x):
        return x
    y = x - emit.reduce("Mean", x, normalized_axes(node), keep=True)
    y.format = x.format
    return y


@silent(
    "LayerNormFusion InstanceNorm",
    "takes the variance in one pass, which is wrong where the mean is far from zero",
    is_plain_norm,
    given=lambda context, n: not _is_centred(context, n.inputs[0]),
    severity="risk",
)
def centre_beforehand(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [centred(editor, node), *node.inputs[1:]])


@loud("GroupNormFusion", NO_KERNEL)
def group_norm(editor: Editor, node: Node[GroupNormParameter]) -> Replacement:
    x, groups = node.inputs[0], node.params.num_groups
    if len(node.outputs) > 1 or len(x.shape) < 2 or not is_static(x.shape[1:]):
        return None
    is_first = x.format == "NCHW"
    size = x.shape[1 if is_first else -1] // groups
    places = math.prod(x.shape[1:]) // (size * groups)
    split = (groups, size, places) if is_first else (places, groups, size)
    grouped = emit.reshape(x, (x.shape[0], *split))
    axes = [2, 3] if is_first else [1, 3]
    y = emit.reshape(emit.standardized(grouped, axes, node.params.epsilon), x.shape)
    if len(node.inputs) < 3 or not node.params.affine:
        return y
    shape = (-1, *[1] * (len(x.shape) - 2) * is_first)
    gamma, beta = (emit.reshape(tensor, shape) for tensor in node.inputs[1:])
    return y * gamma + beta


@loud("LRN", "refuses a rank other than 4", lambda n: rank_is_not(n, 4))
def lrn(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    if not x.shape or x.shape[-1] < 1:
        return None
    shape = (1, 1, -1, x.shape[-1])
    return emit.reshape_like(editor.redo(node, [emit.reshape(x, shape)])[0], x)


@silent(
    "LRN",
    "gives 0 in the middle channel when the window is exactly as wide as the channels",
    lambda n: n.inputs[0].shape[3:] == (2 * n.params.depth_radius + 1,),
)
@silent(
    "LRN",
    "gives 0 in the middle channel if the open channels turn out as many as the window is wide",
    lambda n: n.inputs[0].shape[3:] == (-1,),
    given=lambda context, n: not context.producer(n.inputs[0], "PadFusion"),
    severity="risk",
)
def lrn_with_spare_channels(editor: Editor, node: Node[Any]) -> Replacement:
    x = node.inputs[0]
    spare = 1 if x.shape[3] >= 0 else 2 * node.params.depth_radius + 1
    return emit.cut(editor.redo(node, [emit.pad_axis(x, 3, 0, spare)])[0], 3, 0, -spare)


def _normalizes_inner_axes(node: Node[L2NormalizeParameter]) -> bool:
    axes, count = list(node.params.axis), rank(node)
    return count is not None and axes not in ([], [-1], [count - 1])


@silent("L2NormalizeFusion", "normalises only the last axis, or all", _normalizes_inner_axes)
def l2_normalize(editor: Editor, node: Node[L2NormalizeParameter]) -> Replacement:
    x = node.inputs[0]
    total = emit.reduce("SumSquare", x, [a % len(x.shape) for a in node.params.axis], keep=True)
    floored = emit.maximum(total, max(node.params.epsilon, 1e-06))
    y = x / emit.sqrt(floored)
    return emit.activation(activation_of(node), y)


@loud("LpNormalization", UNREAD)
def lp_normalize(editor: Editor, node: Node[LpNormalizationParameter]) -> Replacement:
    x, mode = node.inputs[0], {1: "ASum", 2: "L2"}[node.params.p]
    if x.shape == UNRANKED:
        return None
    norm = emit.reduce(mode, x, [node.params.axis % len(x.shape)], keep=True)
    floored = emit.maximum(norm, np.finfo(np.float32).tiny)
    return x / floored
