"""Device rules for the gradient kernels of the training session."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.training import loud, silent
from opulate.converter.gradients import layers
from opulate.converter.passes.editor import Editor, Replacement
from opulate.graph import Node
from opulate.graph.edit.expansion import lower_in
from opulate.kernels.operators.image_gradients import PoolGradParameter
from opulate.kernels.operators.pool import AvgPoolParameter

loud("DeConv2DGradFilter", "cannot work out this primitive's shape")


def _broadcasts(node: Node) -> bool:
    return len({x.shape for x in node.inputs}) > 1


def _is_for(kind: str, node: Node[Any]) -> bool:
    return bool(node.params.activation_type == kind)


@loud("AddGrad SubGrad MulGrad DivGrad NegGrad RsqrtGrad", "cannot run this primitive")
@loud("ActivationGrad", "has no gradient of SOFTPLUS", partial(_is_for, "SOFTPLUS"))
@silent("ActivationGrad", "has the gradient of ELU wrong", partial(_is_for, "ELU"))
@silent(
    "MaximumGrad MinimumGrad",
    "can be wrong for operands that broadcast",
    _broadcasts,
    severity="risk",
)
def spelled_out(editor: Editor, node: Node) -> Replacement:
    return lower_in(editor, node)


@loud("BatchNormGrad", "needs a sixth input, which it does not read", lambda n: not n.inputs[5:])
def with_reserve(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [*node.inputs, node.inputs[2]])


def _forward_epsilon(context: Context | Editor, node: Node) -> float:
    forward: Node[Any] | None = context.producer(node.inputs[2], "LayerNormFusion")
    return float(forward.params.epsilon) if forward else 0


@silent(
    "LayerNormGrad",
    "takes an epsilon of 1e-12, whatever the layer norm's",
    given=lambda context, n: _forward_epsilon(context, n) > 2e-12,
    severity="risk",
)
def with_forward_epsilon(editor: Editor, node: Node) -> Replacement:
    operands = [*node.inputs, emit.const(_forward_epsilon(editor, node))]
    return lower_in(editor, editor.producer(editor.redo(node, operands)[0]) or node)


def _forward_pool(node: Node[PoolGradParameter]) -> AvgPoolParameter:
    sliding = node.params.sliding(node.inputs[0].shape, node.inputs[2].shape)
    fields = {"kernel_size": sliding.kernel, "strides": sliding.stride, "pad_mode": "SAME"}
    return AvgPoolParameter.model_validate(fields)


@silent(
    "AvgPoolGrad",
    "gives the padding a share",
    lambda n: n.params.pad_mode == "SAME" and any(_forward_pool(n).sliding(n.inputs[0].shape).pads),
)
def as_convolution(editor: Editor, node: Node[PoolGradParameter]) -> Replacement:
    x, y, dy = node.inputs
    return layers.of_averages(_forward_pool(node), editor, dy, y, x)


@silent(
    "StridedSliceGrad",
    "takes the extents that its masks stand for from the gradient",
    lambda n: n.params.end_mask or n.params.ellipsis_mask or n.params.new_axis_mask,
    severity="risk",
)
def as_sums(editor: Editor, node: Node) -> Replacement:
    dy, shape, *bounds = node.inputs
    forward = Node("StridedSlice", [], [], node.primitive.attrs)
    return layers.of_move(forward, dy, emit.full(shape, 0.0), *bounds)


@loud(
    "Conv2DBackpropInputFusion Conv2DBackpropFilterFusion",
    "needs the shape as a constant whose format is NCHW",
    lambda n: not (n.inputs[2].is_constant and n.inputs[2].format in ("NCHW", "KCHW")),
)
def label_shape(editor: Editor, node: Node) -> Replacement:
    shape = copy.copy(node.inputs[2])
    shape.format = "NCHW"
    return editor.redo(node, [*node.inputs[:2], shape]) if shape.is_constant else None
