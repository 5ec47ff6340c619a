"""Device rules for transposed convolution alone."""

from __future__ import annotations

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.convolution import reach
from opulate.converter.device.rules import PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import floats, is_quantized
from opulate.graph import Node
from opulate.graph.edit.emit import Operand
from opulate.kernels.operators.conv import FilterParameter
from opulate.kernels.operators.deconv import Conv2dTransposeParameter
from opulate.kernels.windows.dilate import dilate
from opulate.schema.dtypes import UNRANKED


def spreads_each_channel(node: Node[FilterParameter]) -> bool:
    """The depthwise transposed kernel also serves for one channel to one."""
    return node.inputs[1].shape[::3] == (node.params.group, 1)


@loud(
    "Conv2dTransposeFusion",
    "refuses dilation in a depthwise transposed convolution",
    lambda n: spreads_each_channel(n) and n.params.dilation != (1, 1),
)
def dilate_weight(editor: Editor, node: Node[FilterParameter]) -> Replacement:
    if (weight := floats(node.inputs[1])) is None:
        return None
    spread = dilate(weight, (1, *node.params.dilation, 1))
    inputs: list[Operand] = [node.inputs[0], spread, *node.inputs[2:]]
    return editor.redo(node, inputs, dilation=[1, 1], kernel_size=reach(node))


def _crops(node: Node[Conv2dTransposeParameter], axis: int) -> tuple[int, int]:
    """What the padding takes off the start and the end of the height (0) or the width (1)."""
    params = node.params
    if params.pad_mode == "SAME":
        excess = reach(node)[axis] - params.stride[axis]
        return max(excess, 0) // 2, excess - max(excess, 0) // 2
    before, after = params.pad_list[2 * axis : 2 * axis + 2]
    return (0, 0) if params.pad_mode == "VALID" else (before, after)


def crops_a_whole_kernel(node: Node[Conv2dTransposeParameter]) -> bool:
    spans = reach(node) if is_static(node.inputs[1].shape) else []
    return any(max(_crops(node, axis)) >= span for axis, span in enumerate(spans))


def _crops_past_its_input(node: Node[Conv2dTransposeParameter]) -> bool:
    """The loops over the border cover each pixel that starts in the padding, even past the last."""
    if not (spreads_each_channel(node) and is_static(node.inputs[1].shape)):
        return False
    for axis, extent in enumerate(node.inputs[0].shape[1:3] or (-1, -1)):
        (before, after), step = _crops(node, axis), node.params.stride[axis]
        lacking = before + after - reach(node)[axis] - node.params.output_paddings[axis]
        least = max(lacking // step + 2, 1)  # that leaves a result
        if before > step * (extent if extent >= 0 else least):
            return True
    return False


@silent(
    "Conv2dTransposeFusion",
    "reads past a depthwise image that is small beside its padding",
    lambda n: is_static(n.inputs[0].shape[1:3] or UNRANKED) and _crops_past_its_input(n),
)
@silent(
    "Conv2dTransposeFusion",
    "reads past a depthwise image that turns out small beside its padding",
    lambda n: not is_static(n.inputs[0].shape[1:3] or UNRANKED) and _crops_past_its_input(n),
    severity="risk",
)
@loud(
    "Conv2dTransposeFusion",
    "crashes where a depthwise image's padding is as wide as the kernel",
    lambda n: spreads_each_channel(n) and crops_a_whole_kernel(n),
    seen_on=PHONE,
)
def crop_afterwards(editor: Editor, node: Node[Conv2dTransposeParameter]) -> Replacement:
    befores, afters = zip(_crops(node, 0), _crops(node, 1), strict=True)
    ends = np.subtract(node.params.output_paddings, afters)
    (y,) = editor.redo(node, pad_mode="PAD", pad_list=[0] * 4, output_paddings=ends.clip(min=0))
    for axis, (start, end) in enumerate(zip(befores, ends.tolist(), strict=True)):
        y = emit.cut(y, 1 + axis, start, end if end < 0 else None)
    return y


def _overruns_its_channels(node: Node[Conv2dTransposeParameter]) -> bool:
    """On x86 a large image takes a Winograd kernel, whose buffers are in blocks of 8 channels."""
    (x, weight, *_), params = node.inputs, node.params
    if is_quantized(node) or params.group != 1 or params.dilation != (1, 1) or weight.ndim != 4:
        return False
    overlaps = any(k // s > 1 for k, s in zip(weight.shape[1:3], params.stride, strict=True))
    is_small = x.ndim == 4 and is_static(x.shape[1:3]) and x.shape[1] * x.shape[2] < 2000
    is_ragged = weight.shape[3] > 8 and weight.shape[3] % 8 > 0
    return params.stride != (1, 1) and overlaps and is_ragged and not is_small


@loud(
    "Conv2dTransposeFusion",
    "crashes on a large image if 8 does not divide its output channels",
    _overruns_its_channels,
)
def with_spare_channels(editor: Editor, node: Node[Conv2dTransposeParameter]) -> Replacement:
    constants = [values for x in node.inputs[1:] if (values := floats(x)) is not None]
    if len(constants) != len(node.inputs) - 1:
        return None
    count = node.inputs[1].shape[3]
    padded = [np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -count % 8)]) for x in constants]
    (y,) = editor.redo(node, [node.inputs[0], *padded], out_channel=count + -count % 8)
    return emit.cut(y, 3, 0, count)


def _grows_past_kernel(node: Node[Conv2dTransposeParameter]) -> bool:
    spans = zip(reach(node), node.params.stride, strict=False)
    return any(node.params.output_paddings) or any((0 < span < step for span, step in spans))


@silent(
    "Conv2dTransposeFusion",
    "can go out of bounds when SAME meets `output_paddings`, or a stride wider than the kernel",
    lambda n: n.params.pad_mode == "SAME" and _grows_past_kernel(n),
    severity="risk",
)
def explicit_same(editor: Editor, node: Node[Conv2dTransposeParameter]) -> Replacement:
    if not is_static(node.inputs[1].shape):
        return None
    crops = np.array([_crops(node, 0), _crops(node, 1)])
    extra = np.subtract(node.params.output_paddings, crops[:, 1].clip(max=0))
    pads = crops.clip(min=0).ravel()
    return editor.redo(node, pad_mode="PAD", pad_list=pads, output_paddings=extra)
