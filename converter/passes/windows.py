"""Folding what stands around a convolution into its window."""

from __future__ import annotations

import numpy as np

from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import attr, integers, number, only_moves_data
from opulate.graph import Node


def fold_pad(editor: Editor, node: Node) -> Replacement:
    """Zeros around the rows and columns become the convolution's own padding."""
    pad = editor.producer(node.inputs[0], "PadFusion") if node.op == "Conv2DFusion" else None
    if pad is None or attr(pad, "padding_mode") != "CONSTANT" or not only_moves_data(pad):
        return None
    value = number(pad.inputs[2]) if len(pad.inputs) > 2 else attr(pad, "constant_value")
    amounts, own = integers(pad, 1), _explicit_pads(node)
    if value != 0 or own is None or amounts is None or len(amounts) != 8 or min(amounts) < 0:
        return None
    if any(amounts[:2] + amounts[6:]):
        return None
    pads = np.add(own, amounts[2:6])
    return editor.redo(node, [pad.inputs[0], *node.inputs[1:]], pad_mode="PAD", pad_list=pads)


def fold_space_to_batch(editor: Editor, node: Node) -> Replacement:
    """SpaceToBatch, convolution, BatchToSpace: TensorFlow's way to write a dilated convolution."""
    if node.op not in ("BatchToSpace", "BatchToSpaceND"):
        return None
    conv = editor.private_producer(node.inputs[0], "Conv2DFusion")
    split = editor.producer(conv.inputs[0], "SpaceToBatch", "SpaceToBatchND") if conv else None
    if not conv or not split or not (only_moves_data(split) and only_moves_data(node)):
        return None
    is_dense = all(set(attr(conv, name) or [1]) == {1} for name in ("stride", "dilation"))
    (block, pads), (joined, crops) = block_and_margins(split), block_and_margins(node)
    if not is_dense or _explicit_pads(conv) != [0] * 4 or not (pads and crops):
        return None
    rest = np.subtract(pads, crops)
    if not block or block != joined or rest.min() < 0:
        return None
    inputs = [split.inputs[0], *conv.inputs[1:]]
    return editor.redo(
        conv, inputs, like=node.outputs, dilation=block, pad_mode="PAD", pad_list=rest
    )


def block_and_margins(node: Node) -> tuple[list[int] | None, list[int] | None]:
    """Of a BatchToSpace or SpaceToBatch, if constant: the block, and the crops or paddings."""
    if len(node.inputs) == 3:
        return integers(node, 1), integers(node, 2)
    attrs = node.primitive.attrs
    rows = attrs.get("crops") or attrs.get("paddings") or ()
    block = attrs.get("block_size") or attrs.get("block_shape") or ()
    return list(block), [margin for row in rows for margin in row or ()]


def _explicit_pads(conv: Node) -> list[int] | None:
    return None if attr(conv, "pad_mode") == "SAME" else list(attr(conv, "pad_list") or [0] * 4)
