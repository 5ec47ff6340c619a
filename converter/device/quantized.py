"""Device rules for int8 nodes. The way round each is to compute in float32 between two casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.convolution import is_depthwise, is_grouped
from opulate.converter.device.helpers import rank, real_operand, reduced_axes
from opulate.converter.device.images import POOLS, has_empty_window
from opulate.converter.device.rules import ANY, PHONE, Severity, loud, note, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_quantized, is_unfused, scale_of
from opulate.graph import Node, Tensor
from opulate.graph.tensor import has_scale
from opulate.graph.weights.storage import QuantParam
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.pool import PoolParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.resize import ResizeParameter
from opulate.schema.dtypes import FLOAT32, UINT8

_HAVE_INT8_KERNELS = """
    Abs Activation AddFusion ArgMaxFusion ArgMinFusion AvgPoolFusion BatchNorm BatchToSpace
    BatchToSpaceND BiasAdd Ceil Concat Conv2DFusion Conv2dTransposeFusion Cos DepthToSpace
    DetectionPostProcess DivFusion ExpandDims Floor FullConnection FusedBatchNorm Gather
    L2NormalizeFusion LayerNormFusion Log MatMulFusion MaxPoolFusion MulFusion PadFusion Reciprocal
    ReduceFusion Reshape Resize Round Rsqrt ScaleFusion Sin SliceFusion Softmax SpaceToBatch
    SpaceToBatchND Split Sqrt Square Squeeze StridedSlice SubFusion Transpose Unsqueeze
"""
_TAKE_ANY_TYPE = ("QuantDTypeCast", "DynamicQuant", "PartialFusion", "Shape")
WHOLE = QuantParam(scale=1.0, zero_point=0)
_KERNELS = frozenset(_HAVE_INT8_KERNELS.split())
_MOST_SUMMED = 128


def through_float(editor: Editor, node: Node) -> Replacement:
    """The results are real, and are quantised again as any rewrite's are."""
    inputs = [real_operand(editor, node, position) for position in range(len(node.inputs))]
    like = [Tensor("", t.shape, FLOAT32) if has_scale(t) else t for t in node.outputs]
    return editor.redo(Node(node.primitive, name=node.name), inputs, like=like)


def _int8(
    ops: str,
    text: str,
    when: Callable[[Node[Any]], object] = lambda node: True,
    severity: Severity = "error",
    **fields: Any,
) -> None:
    rule = silent(ops, text, lambda n: is_quantized(n) and when(n), severity=severity, **fields)
    rule(through_float)


def _rescales(node: Node) -> bool:
    return any(scale_of(y) != scale_of(node.inputs[0]) for y in node.outputs)


def _lacks_kernel(node: Node) -> bool:
    if node.op in _TAKE_ANY_TYPE or node.primitive.is_custom:
        return False
    if node.op == "Cast" and node.inputs[0].quant == (WHOLE,) and node.outputs[0].dtype == UINT8:
        return False  # it copies the bytes, which are their own values
    has_uint8 = any(t.dtype == UINT8 and has_scale(t) for t in node.inputs)
    return node.op not in _KERNELS or (has_uint8 and node.op != "DetectionPostProcess")


def _mixes_types(node: Node) -> bool:
    if node.op in (*_TAKE_ANY_TYPE, "DetectionPostProcess") or node.quant_type == "QUANT_DYNAMIC":
        return False
    return node.op in _KERNELS and any(t.dtype.kind == "f" for t in (*node.inputs, *node.outputs))


def _has_softmax_scale(node: Node) -> bool:
    return scale_of(node.outputs[0]) == ((1 / 256, -128),)


def _miscomputes_reduction(node: Node[ReduceParameter]) -> bool:
    mode, count = node.params.mode, rank(node)
    if mode == "ReduceMean":
        return count is None or reduced_axes(node) != [count - 1]
    return mode not in ("ReduceMax", "ReduceMin", "ReduceSum")


def _miscomputes_resize(node: Node[ResizeParameter]) -> bool:
    form = node.params.method, node.params.coordinate_transform_mode
    right = ("LINEAR", "ASYMMETRIC"), ("NEAREST", "ASYMMETRIC"), ("NEAREST", "ALIGN_CORNERS")
    return form not in right or _rescales(node)


def _clips(node: Node) -> bool:
    """Whether the fused activation cuts into the range of the output."""
    if is_unfused(node):
        return False
    ((scale, zero),) = scale_of(node.outputs[0]) or ((1, 0),)
    return zero > -128 or (activation_of(node) == "RELU6" and (126.5 - zero) * scale > 6)


def _is_late(context: Context, node: Node) -> bool:
    return not context.loading.knows_shape(node.outputs[0])


def _is_prepared_too_early(context: Context, node: Node[Any]) -> bool:
    if node.op == "ReduceFusion" and node.params.mode != "ReduceMean":
        return not context.loading.knows_rank(node.inputs[0])
    return _is_late(context, node)


def _overflows_at_six(node: Node) -> bool:
    ((scale, zero),) = scale_of(node.outputs[0]) or ((1, 0),)
    return activation_of(node) == "RELU6" and 6 / scale + zero >= 127.5


def _misreads_channels(context: Context, node: Node) -> bool:
    """The fast path for one value a channel counts the channels where the label says they are."""
    is_nchw = "NCHW" in context.loading.labels(node.outputs[0])
    return is_nchw and not context.are_aligned(node.inputs)


def _broadcasts_inner_axis(context: Context, node: Node) -> bool:
    a, b = node.inputs
    if emit.is_single(a) and not emit.is_single(b):
        return True  # its kernel for one number mixes up the two scales
    return not (context.is_tail_of(a, b) or context.is_tail_of(b, a))


def _misbroadcasts(context: Context, node: Node) -> bool:
    if node.op == "AddFusion":
        return _broadcasts_inner_axis(context, node)
    return not context.are_aligned(node.inputs) and _is_late(context, node)


def _overflows_sum(node: Node[PoolParameter]) -> bool:
    size = node.inputs[0].shape[1:3] if node.params.global_ else node.params.kernel_size
    return not size or not is_static(size) or math.prod(size) > _MOST_SUMMED


def _is_slow(node: Node[Any]) -> bool:
    is_integer = is_quantized(node) or _is_dynamic(node)
    return is_integer and not (node.op == "Conv2DFusion" and is_depthwise(node))


def _is_dynamic(node: Node) -> bool:
    return node.quant_type == "QUANT_DYNAMIC"


silent(
    "MatMulFusion",
    "is wrong for a zero point for each channel in a dynamic product",
    lambda n: _is_dynamic(n) and len({entry.zero_point for entry in n.inputs[1].quant}) > 1,
)
silent(
    "Gather",
    "is wrong for a dynamic table without a scale for each row",
    lambda n: _is_dynamic(n) and len(n.inputs[0].quant) == 1 and n.inputs[0].shape[:1] > (1,),
)
loud("FullConnection", "has no dynamic form of this product", _is_dynamic)
silent("DynamicQuant", "ignores `activation_channel`", lambda n: n.params.activation_channel)
_int8(ANY, "has no kernel for this operator on quantised data", _lacks_kernel, is_silent=False)
_int8(ANY, "cannot mix int8 and float32 tensors in one node", _mixes_types)
_int8(
    "Activation",
    "refuses or miscomputes this int8 activation",
    lambda n: activation_of(n) not in ("RELU", "RELU6", "SIGMOID", "TANH", "HSWISH"),
)
_int8(
    "Activation",
    "miscomputes an int8 RELU or RELU6 that rescales, at some scales",
    lambda n: activation_of(n) in ("RELU", "RELU6") and _rescales(n),
    "risk",
)
_int8(
    "Activation",
    "has no entry for 127 in the table of an int8 SIGMOID",
    lambda n: activation_of(n) == "SIGMOID",
    "risk",
)
_int8(f"MulFusion SubFusion DivFusion {POOLS}", "ignores an activation fused into int8", _clips)
_int8("DivFusion", "fails when an int8 divisor is zero", severity="risk", is_silent=False)
_int8(
    "Softmax",
    "takes an int8 result to have a scale of 1/256 and a zero point of -128",
    lambda n: not _has_softmax_scale(n),
)
_int8("Softmax", "miscomputes int8 values that lie far apart", _has_softmax_scale, "risk")
silent(
    "AddFusion SubFusion",
    "miscomputes int8 operands that need this broadcasting",
    lambda n: is_quantized(n) and is_static(n.outputs[0].shape),
    given=_misbroadcasts,
)(through_float)
silent(
    "AddFusion SubFusion",
    "miscomputes int8 operands if their open extents turn out to need broadcasting",
    lambda n: is_quantized(n) and not is_static(n.outputs[0].shape),
    given=_misbroadcasts,
    severity="risk",
)(through_float)
silent(
    "PadFusion ReduceFusion Conv2DFusion",
    "refuses or miscomputes this int8 operator unless it knows the shape at load",
    lambda n: is_quantized(n) and (n.op != "Conv2DFusion" or is_grouped(n)),
    given=_is_prepared_too_early,
)(through_float)
silent(
    "MulFusion",
    "can misplace a factor for each channel in an int8 product that it takes to be NCHW",
    lambda n: is_quantized(n) and len(n.outputs[0].shape) == 4,
    given=_misreads_channels,
    severity="risk",
)(through_float)
_int8("Activation", "wraps round in an int8 RELU6 whose range ends below 6", _overflows_at_six)
_int8("Floor Ceil Round", "rounds an int8 value that is whole to the wrong side", severity="risk")
_int8(
    "ArgMaxFusion ArgMinFusion",
    "cannot give the indices of int8 values",
    lambda n: not has_scale(n.outputs[0]),
)
_int8("AvgPoolFusion", "sums an int8 window in 16 bits, which overflow", _overflows_sum)
_int8("ReduceFusion", "miscomputes this int8 reduction", _miscomputes_reduction)
_int8("ScaleFusion", "miscomputes an int8 ScaleFusion", seen_on=PHONE)
_int8(
    "ArgMaxFusion ArgMinFusion",
    "crashes on the largest or smallest int8 values",
    lambda n: has_scale(n.outputs[0]),
    seen_on=PHONE,
    is_silent=False,
)
_int8("DepthToSpace", "miscomputes an int8 DepthToSpace", seen_on=PHONE)
_int8("Resize", "refuses or miscomputes this int8 resizing", _miscomputes_resize)
_int8(
    "Conv2dTransposeFusion",
    "miscomputes int8 transposed convolution for some inputs",
    severity="risk",
)
_int8(
    "Conv2DFusion",
    "refuses a scale for each channel in a grouped int8 convolution",
    lambda n: is_grouped(n) and len(n.inputs[1].quant) > 1,
)
_int8(
    POOLS,
    "may miscompute int8 pooling that rescales, or has a window wholly in the padding",
    lambda n: _rescales(n) or (n.op == "MaxPoolFusion" and has_empty_window(n)),
    "risk",
)
_int8(
    "SpaceToBatch SpaceToBatchND",
    "miscomputes int8 with padding or rescaling",
    lambda n: _rescales(n) or len(n.inputs) > 1 or np.any(n.params.paddings or 0),
)
_int8("Transpose Unsqueeze ExpandDims StridedSlice PadFusion", "does not rescale int8", _rescales)
_int8(
    "PadFusion",
    "pads int8 only with zeros, and only in rank 4",
    lambda n: (
        rank(n) != 4
        or n.params.padding_mode != "CONSTANT"
        or n.params.constant_value
        or (len(n.inputs) > 2)
    ),
)
note(
    "Conv2DFusion FullConnection MatMulFusion",
    "is very slow at int8 products on x86: this node and others like it take 10 to 140 times "
    "their float time",
    _is_slow,
)


def _spare_depth(node: Node) -> int:
    return -max(node.inputs[0].shape[-1:], default=0) % 4 if _is_dynamic(node) else 0


@silent(
    "MatMulFusion",
    "is wrong in the last rows of a dynamic product unless 4 divides its depth",
    lambda n: is_static(n.inputs[0].shape[-1:]) and _spare_depth(n),
    seen_on=PHONE,
)
def with_spare_depth(editor: Editor, node: Node[MatMulParameter]) -> Replacement:
    """The spare inputs repeat others, which keeps the range. The spare weights are zeros."""
    (x, weight, *bias), more = node.inputs, _spare_depth(node)
    source = editor.producer(x, "DynamicQuant")
    if not source or node.params.transpose_a or weight.data is None:
        return None
    depth, amounts = x.shape[-1], [(0, 0)] * weight.ndim
    amounts[-1 if node.params.transpose_b else -2] = 0, more
    padded = np.pad(weight.data, amounts, constant_values=weight.quant[0].zero_point)
    deeper = emit.gather(source.inputs[0], np.arange(depth + more, dtype=np.int32) % depth, -1)
    (rounded,) = editor.redo(source, [deeper])
    return editor.redo(node, [rounded, Tensor.constant(padded, quant=weight.quant), *bias])
