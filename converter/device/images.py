"""Device rules for pooling, Resize and the block operators, and for their input's layout."""

from __future__ import annotations

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.convolution import CONVOLUTIONS
from opulate.converter.device.helpers import spelled
from opulate.converter.device.primitives import UNREAD
from opulate.converter.device.rules import PHONE, PHONE_TRAINING, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import permutation
from opulate.converter.passes.windows import block_and_edges
from opulate.graph import Node, Tensor
from opulate.kernels.operators.batch_space import SpaceToBatchParameter
from opulate.kernels.operators.pool import PoolParameter
from opulate.kernels.operators.regions import PriorBoxParameter, prior_box
from opulate.kernels.operators.resize import ResizeParameter
from opulate.schema.dtypes import Shape

POOLS = "MaxPoolFusion AvgPoolFusion"
_BLOCKS = "BatchToSpace SpaceToBatch SpaceToBatchND DepthToSpace SpaceToDepth"


@loud("BatchToSpaceND", UNREAD)
def batch_to_space(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, op="BatchToSpace", **node.params.to_attrs("BatchToSpace"))


@loud("SpaceToBatch", "refuses a block that comes as an input", lambda n: len(n.inputs) > 1)
def space_to_batch(editor: Editor, node: Node[SpaceToBatchParameter]) -> Replacement:
    if geometry := block_and_edges(node):
        block, edges = geometry
        return editor.redo(node, node.inputs[:1], block_size=block, paddings=[edges[:2], edges[2:]])
    return editor.redo(node, op="SpaceToBatchND")


@loud(
    "SpaceToDepth", "refuses a `format` other than NHWC", lambda n: spelled(n, "format") != "NHWC"
)
def state_format(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, format="NHWC")


MISLABELLED = silent(
    f"{CONVOLUTIONS} {POOLS} {_BLOCKS} Resize CropAndResize LRN",
    "refuses or misreads an input that it takes to be NCHW",
    given=lambda context, n: "NCHW" in context.loading.labels(n.inputs[0]),
)


def keep_label(editor: Editor, node: Node) -> Replacement:
    """A Transpose in rank 3 switches the label. The same in rank 4 does not."""
    if permutation(node) != [0, 2, 1]:
        return None
    return emit.squeeze(emit.transpose(emit.unsqueeze(node.inputs[0], [0]), [0, 1, 3, 2]), [0])


@MISLABELLED
def relabel_input(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [_as_nhwc(node.inputs[0]), *node.inputs[1:]])


def _mislabelled_images(context: Context, node: Node) -> bool:
    return any(
        x.ndim == 4 and context.is_computed(x) and "NCHW" in context.loading.labels(x)
        for x in node.inputs
    )


@loud(
    "Conv2DBackpropInputFusion Conv2DBackpropFilterFusion MaxPoolGrad AvgPoolGrad BatchNormGrad",
    "refuses an operand that it takes to be NCHW",
    given=_mislabelled_images,
    seen_on=PHONE_TRAINING,
)
def relabel_operands(editor: Editor, node: Node) -> Replacement:
    images = {x for x in node.inputs if x.ndim == 4 and editor.producer(x)}
    return editor.redo(node, [_as_nhwc(x) if x in images else x for x in node.inputs])


@loud(
    CONVOLUTIONS,
    "refuses a computed weight that it takes to be NCHW",
    lambda n: not n.inputs[1].is_constant,
    given=lambda context, n: "NCHW" in context.loading.labels(n.inputs[1]),
)
def relabel_computed_weight(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [node.inputs[0], _as_nhwc(node.inputs[1]), *node.inputs[2:]])


def _as_nhwc(x: Tensor) -> Tensor:
    """Only a Transpose to NHWC changes the label. This one leaves the elements in order."""
    return emit.reshape_like(emit.transpose(emit.reshape(x, (1, 1, 1, -1)), [0, 2, 3, 1]), x)


@silent(
    "AvgPoolFusion",
    "applies the padding to a global pool",
    lambda n: n.params.global_ and (n.params.pad_mode == "SAME" or any(spelled(n, "pad") or ())),
)
@loud(
    "MaxPoolFusion",
    "refuses a global pool with SAME padding",
    lambda n: n.params.global_ and n.params.pad_mode == "SAME",
    seen_on=PHONE,
)
def unpadded_global_pool(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, pad_mode="VALID", pad=[0] * 4)


def has_empty_window(node: Node[PoolParameter]) -> bool:
    """Whether some window of a pool lies, or at a dynamic size may lie, wholly in the padding."""
    if node.params.global_ or node.params.pad_mode == "SAME":
        return False
    x, y, pads = node.inputs[0].shape, node.outputs[0].shape, node.params.pad
    kernel, strides = node.params.kernel_size, node.params.strides
    if any(amount >= kernel[side // 2] for side, amount in enumerate(pads)):
        return True
    if not (len(x) == len(y) == 4 and is_static(x[1:3] + y[1:3])):
        overhangs = any(strides[i] + pads[2 * i + 1] > kernel[i] for i in (0, 1))
        return overhangs and node.params.round_mode == "CEIL"
    return any((y[i + 1] - 1) * strides[i] - pads[2 * i] >= x[i + 1] for i in (0, 1))


loud("AvgPoolFusion", "fails on a window that lies wholly in the padding", has_empty_window)


loud("Resize", "refuses `preserve_aspect_ratio`", lambda n: n.params.preserve_aspect_ratio)
silent("CropAndResize", "miscomputes NEAREST", lambda n: n.params.method == "NEAREST")


def _new_size(node: Node[ResizeParameter]) -> Shape:
    if len(node.inputs) == 1:
        return node.params.new_height, node.params.new_width
    return node.outputs[0].shape[1:3] or (-1, -1)


def _aligns_one_corner(node: Node[ResizeParameter]) -> bool:
    is_aligned = node.params.coordinate_transform_mode == "ALIGN_CORNERS"
    return is_aligned and 1 in _new_size(node)


@silent("Resize", "divides by zero when it aligns the corners of a size of 1", _aligns_one_corner)
def resize_then_cut(editor: Editor, node: Node[ResizeParameter]) -> Replacement:
    """A single sample lies on the first corner, as does the first of two."""
    size, shape = _new_size(node), node.inputs[0].shape
    if not is_static(size) or len(shape) != 4:
        return None
    height, width = np.maximum(size, 2).tolist()
    (y,) = editor.redo(node, node.inputs[:1], new_height=height, new_width=width)
    return emit.cut(emit.cut(y, 1, 0, size[0]), 2, 0, size[1])


@silent("PriorBox", "misreads a second min size", lambda n: len(n.params.min_sizes) > 1)
@silent("PriorBox", "ignores `clip`", lambda n: n.params.clip)
@silent("PriorBox", "writes far past the end of its boxes", seen_on=PHONE)
def boxes_as_constant(editor: Editor, node: Node[PriorBoxParameter]) -> Replacement:
    """Prior boxes follow from the inputs' sizes alone."""
    sizes = [(emit.fixed_extent(x, 1), emit.fixed_extent(x, 2)) for x in node.inputs]
    return emit.const(prior_box(node.params, *(np.empty((0, *size, 0)) for size in sizes)))
