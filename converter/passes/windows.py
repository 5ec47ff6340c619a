"""Folding what moves pixels about into the window of a plain convolution."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers, is_a, keeps_scale, number
from opulate.graph import Node, Tensor
from opulate.kernels.operators.batch_space import (
    BatchToSpaceParameter,
    Block,
    Edges,
    SpaceToBatchParameter,
)
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.deconv import Conv2dTransposeParameter, as_filters
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.windows.sliding import span_of
from opulate.registry import TensorSpec
from opulate.schema.dtypes import Array


def fold_pad(editor: Editor, node: Node) -> Replacement:
    """Zeros around the rows and columns become the convolution's own padding."""
    if not is_a(node, Conv2DParameter) or node.params.pad_mode == "SAME":
        return None
    pad = editor.producer(node.inputs[0], PadParameter)
    if pad is None or pad.params.padding_mode != "CONSTANT" or not keeps_scale(pad):
        return None
    value = number(pad.inputs[2]) if len(pad.inputs) > 2 else pad.params.constant_value
    amounts = integers(pad, 1)
    if value != 0 or amounts is None or len(amounts) != 8 or any(amounts[:2] + amounts[6:]):
        return None
    pads = np.add(node.params.pad_list, amounts[2:6])
    return editor.redo(node, [pad.inputs[0], *node.inputs[1:]], pad_mode="PAD", pad_list=pads)


def transposed_as_plain(editor: Editor, node: Node) -> Replacement:
    """At a stride of 1 it is a convolution with flipped filters, which is a few times faster."""
    if not is_a(node, Conv2dTransposeParameter) or node.params.stride != (1, 1):
        return None
    (x, weight, *bias), params = node.inputs, node.params
    if weight.quant or (values := weight.data) is None or not editor.is_private(weight):
        return None
    if params.pad_mode == "SAME" or (params.group > 1 and weight.shape[::3] != (params.group, 1)):
        return None
    reach: Array = np.repeat(span_of(weight.shape[1:3], params.dilation), 2) - 1  # type: ignore[arg-type]
    pads = reach - np.multiply(params.pad_list, params.pad_mode == "PAD")
    if pads.min() < 0 or any(params.output_paddings):
        return None
    filters = Tensor.of(as_filters(params.group, values)[:, ::-1, ::-1])
    filters.name = weight.name
    kept = {name: getattr(params, name) for name in ("dilation", "group", "activation_type")}
    y = emit.add("Conv2DFusion", x, filters, *bias, pad_mode="PAD", pad_list=pads, **kept)
    editor.producer(y).name = node.name  # type: ignore[union-attr]
    return y


def fold_space_to_batch(editor: Editor, node: Node) -> Replacement:
    """SpaceToBatch, convolution, BatchToSpace: TensorFlow's way to write a dilated convolution."""
    if not is_a(node, BatchToSpaceParameter) or not editor.is_private(node.inputs[0]):
        return None
    conv = editor.producer(node.inputs[0], Conv2DParameter)
    split = editor.producer(conv.inputs[0] if conv else None, SpaceToBatchParameter)
    if not conv or not split or not (keeps_scale(split) and keeps_scale(node)):
        return None
    window = conv.params
    if (
        {*window.stride, *window.dilation} != {1}
        or window.pad_mode == "SAME"
        or any(window.pad_list)
    ):
        return None
    spread, joined = block_and_edges(split), block_and_edges(node)
    if not spread or not joined or spread[0] != joined[0]:
        return None
    if (rest := np.subtract(spread[1], joined[1])).min() < 0:
        return None
    inputs = [split.inputs[0], *conv.inputs[1:]]
    return editor.redo(
        conv, inputs, like=node.outputs, dilation=spread[0], pad_mode="PAD", pad_list=rest
    )


def block_and_edges(
    node: Node[BatchToSpaceParameter | SpaceToBatchParameter],
) -> tuple[Block, Edges] | None:
    """The block, and the crops or paddings, if they are constant."""
    if not all(tensor.is_constant for tensor in node.inputs[1:]):
        return None
    given = [TensorSpec.of(tensor.data) for tensor in node.inputs[1:]]
    return node.params.geometry(*given) if given else node.params.geometry(None, None)
