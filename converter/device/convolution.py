"""Device rules for convolution, and those that transposed convolution shares with it."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import is_computed, is_late, real_operand, unfused
from opulate.converter.device.rules import PHONE, PHONE_TRAINING, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_quantized
from opulate.graph import Node, Tensor
from opulate.kernels.operators.conv import Conv2DParameter, FilterParameter
from opulate.schema.dtypes import UNRANKED

CONVOLUTIONS = "Conv2DFusion Conv2dTransposeFusion"

_VECTOR = 16
_MOST_SCRATCH = 2**29
"""Elements: 2 GB. From four times that, the count overflows however much memory there is."""
_MOST_THREADS = 4
_MANY_CHANNELS = 32
"""From here on, a phone takes another depthwise kernel."""


def reach(node: Node[FilterParameter]) -> list[int]:
    """The height and width that the dilated kernel spans."""
    kernel = node.inputs[1].shape[1:3]
    kernel = kernel if kernel and is_static(kernel) else node.params.kernel_size or kernel
    return [(k - 1) * d + 1 for k, d in zip(kernel, node.params.dilation, strict=False)]


def is_depthwise(node: Node[FilterParameter]) -> bool:
    weight = node.inputs[1].shape
    return node.params.group > 1 and (weight[0], weight[-1]) == (node.params.group, 1)


def is_grouped(node: Node[FilterParameter]) -> bool:
    return node.params.group > 1 and (not is_depthwise(node))


@loud(
    f"{CONVOLUTIONS} MatMulFusion FullConnection",
    "needs the bias as a constant",
    lambda n: is_computed(n, 2),
)
@loud(
    "MatMulFusion",
    "refuses a bias of one element for several columns",
    lambda n: (
        len(n.inputs) > 2 and emit.is_single(n.inputs[2]) and (n.outputs[0].shape[-1:] != (1,))
    ),
)
def add_bias_afterwards(editor: Editor, node: Node) -> Replacement:
    changes = {"has_bias": False} if node.op == "FullConnection" else {}
    y = unfused(editor, node, node.inputs[:2], **changes)
    return emit.activation(activation_of(node), y + node.inputs[2])


@loud(
    CONVOLUTIONS,
    "refuses a weight that is labelled NCHW",
    lambda n: n.inputs[1].is_constant and n.inputs[1].format not in ("NHWC", "KHWC"),
)
def relabel_weight(editor: Editor, node: Node) -> Replacement:
    weight = copy.copy(node.inputs[1])
    weight.format = "NHWC"
    return editor.redo(node, [node.inputs[0], weight, *node.inputs[2:]])


def _has_window_in_padding(node: Node[FilterParameter]) -> bool:
    spans = reach(node)
    if spans == [1, 1] and not is_depthwise(node) and not is_quantized(node):
        return False  # the pointwise kernel pads a copy
    return any(
        amount >= span > 0
        for amount, span in zip(node.params.pad_list, np.repeat(spans, 2), strict=False)
    )


def _sides(node: Node[Conv2DParameter], axis: int, extent: int) -> tuple[int, ...]:
    """The padding before and after the height (0) or the width (1), at that extent."""
    if node.params.pad_mode != "SAME":
        return node.params.pad_list[2 * axis : 2 * axis + 2]
    step = node.params.stride[axis]
    total = max(reach(node)[axis] - (extent % step or step), 0)
    return total // 2, total - total // 2


def _pads(node: Node[Conv2DParameter]) -> list[int] | None:
    """Top, bottom, left and right, if they are the same at every size."""
    extents = node.inputs[0].shape[1:3] or (-1, -1)
    varies = any(e < 0 and step > 1 for e, step in zip(extents, node.params.stride, strict=True))
    if varies and node.params.pad_mode == "SAME":
        return None
    return [*_sides(node, 0, extents[0]), *_sides(node, 1, extents[1])]


def _pads_only_after(node: Node[Conv2DParameter]) -> bool:
    top, bottom, left, right = node.params.pad_list
    is_plain = node.inputs[1].shape[1:3] == (1, 1) and node.params.stride == (1, 1)
    return is_plain and not (top or left) and bool(bottom or right)


def _is_too_small(context: Context, node: Node[Conv2DParameter]) -> bool:
    """Whether the image is, or may be, so small that the kernel's loops over its border go astray.

    They cover each column that starts in the padding, even past the last, and take for granted
    that some tap of each window falls on the image.
    """
    weight, is_dense = node.inputs[1].shape, not is_depthwise(node) and not is_quantized(node)
    if not is_static(weight) or (is_dense and weight[3] > 16 * _MOST_THREADS):
        return False  # another kernel serves these
    # The plain depthwise kernel minds only the width, but on both sides.
    is_plain = not is_dense and (is_quantized(node) or is_late(context, node))
    for axis, known in enumerate(node.inputs[0].shape[1:3] or (-1, -1)):
        if (is_dense and weight[1 + axis] >= 7) or (
            is_plain and not axis and not is_quantized(node)
        ):
            continue  # likewise
        span, step, gap = reach(node)[axis], node.params.stride[axis], node.params.dilation[axis]
        # The smallest image is the worst for the border, and one within a gap for the taps.
        least = 1 if node.params.pad_mode == "SAME" else max(span - sum(_sides(node, axis, 1)), 1)
        for extent in [known] if known >= 0 else range(least, least + min(max(step, gap), 64)):
            before, after = _sides(node, axis, extent)
            count = (extent + before + after - span) // step + 1
            if -(-max(before, after * (is_plain and axis)) // step) > count:
                return True
            starts = range(-before, min(count * step - before, 0), step) if extent < gap else ()
            if not is_plain and any(start % gap >= extent for start in starts[: gap + 1]):
                return True
    return False


def _misfits_3x3_kernel(context: Context, node: Node[Conv2DParameter]) -> bool:
    """With no shape at load, the test for this kernel passes on extents of 0."""
    p, weight = node.params, node.inputs[1].shape
    is_plain = weight[1:3] == (3, 3) and p.stride == p.dilation == (1, 1) and not weight[0] % 8
    is_chosen = is_plain and p.pad_mode == "PAD" and p.pad_list[::2] == (1, 1)
    fits = min(node.inputs[0].shape[1:3], default=-1) > 1 and p.pad_list[1::2] == (1, 1)
    return is_chosen and not fits and is_quantized(node) and is_late(context, node)


@silent(
    "Conv2DFusion",
    "runs an int8 3x3 depthwise kernel that is wrong for an image of one row or column",
    is_depthwise,
    given=_misfits_3x3_kernel,
    severity="risk",
    seen_on=PHONE,
)
@silent(
    "Conv2DFusion", "is wrong where the padding is as wide as the kernel", _has_window_in_padding
)
@silent("Conv2DFusion", "ignores padding that comes only after a 1x1 kernel", _pads_only_after)
@silent(
    "Conv2DFusion",
    "goes out of bounds on an image that is small beside its padding",
    lambda n: is_static(n.outputs[0].shape[1:3] or UNRANKED),
    given=_is_too_small,
)
@silent(
    "Conv2DFusion",
    "goes out of bounds if an input turns out small beside its padding",
    lambda n: not is_static(n.outputs[0].shape[1:3] or UNRANKED),
    given=_is_too_small,
    severity="risk",
)
def pad_beforehand(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    x, pads = node.inputs[0], list[int | Tensor](_pads(node) or ())
    for axis in () if pads else (0, 1):
        last = (emit.dim(x, 1 + axis) - 1) % node.params.stride[axis]
        total = emit.maximum(reach(node)[axis] - 1 - last, 0)
        pads += total / 2, total - total / 2
    padded = emit.pad(x, [[0, 0], pads[:2], pads[2:], [0, 0]])
    return editor.redo(node, [padded, *node.inputs[1:]], pad_mode="PAD", pad_list=[0] * 4)


def _overflows_scratch(node: Node[Conv2DParameter]) -> bool:
    """For channels that do not fill a vector, it asks for its result's size times its width."""
    weight, shape = node.inputs[1].shape, node.outputs[0].shape
    if is_quantized(node) or is_depthwise(node) or len(shape) != 4 or weight[1:3] == (1, 1):
        return False
    batch, height, width = shape[:3]
    channels = weight[0] // node.params.group
    if not channels % _VECTOR:
        return False
    if width < 0:
        return height == 1  # open images are left alone: most never grow so large
    return abs(batch * height) * width * width * (channels + -channels % _VECTOR) >= _MOST_SCRATCH


@loud(
    "Conv2DFusion",
    "runs out of memory on AVX-512 for a wide result, unless 16 divides its channels",
    _overflows_scratch,
    severity="risk",
)
def narrow_or_align(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    """A row becomes a column, which is one element wide. An image gets spare channels."""
    x, weight, *bias = node.inputs
    if not is_static(weight.shape):
        return None
    if _is_one_row(node):
        return _turned(editor, node)
    if node.params.group > 1:
        return one_node_per_group(editor, node)
    if weight.quant:
        return None
    channels = weight.shape[0]
    more = -channels % _VECTOR
    padded = [emit.pad_axis(tensor, 0, 0, more) for tensor in (weight, *bias)]
    return emit.cut(editor.redo(node, [x, *padded], out_channel=channels + more)[0], 3, 0, channels)


def _has_more_shares_than_rows(context: Context, node: Node[Conv2DParameter]) -> bool:
    """The kernel for few channels gives four to each thread, but starts only one for each row."""
    if not is_depthwise(node) or is_quantized(node) or is_late(context, node):
        return False
    if node.inputs[1].shape[1:3] in ((3, 3), (5, 5)):
        return False  # another kernel serves these
    channels, rows = node.params.group, node.outputs[0].shape[1]
    return channels < _MANY_CHANNELS and rows < min(-(-channels // 4), _MOST_THREADS)


@silent(
    "Conv2DFusion",
    "leaves channels out of a depthwise result that has fewer rows than there are threads",
    given=_has_more_shares_than_rows,
    seen_on=PHONE,
)
def with_more_rows(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    """A row becomes a column. A small image gets spare rows."""
    _, rows, columns, _ = node.outputs[0].shape
    if _is_one_row(node) and columns >= _MOST_THREADS:
        return _turned(editor, node)
    taller = emit.pad_axis(node.inputs[0], 1, 0, (_MOST_THREADS - rows) * node.params.stride[0])
    (y,) = editor.redo(node, [taller, *node.inputs[1:]], pad_mode="PAD", pad_list=_pads(node))
    return emit.cut(y, 1, 0, rows)


def _is_one_row(node: Node) -> bool:
    return all(tensor.shape[1] == 1 for tensor in (*node.inputs[:2], *node.outputs))


def _turned(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    (x, weight, *bias), params = node.inputs, node.params
    filters, _, span, depth = weight.shape
    if (values := weight.data) is not None and weight.quant:
        weight = Tensor.constant(values.reshape(filters, span, 1, depth), quant=weight.quant)
    else:
        weight = emit.reshape(weight, (filters, span, 1, depth))
    (y,) = editor.redo(
        node,
        [emit.reshape(x, (0, -1, 1, depth * params.group)), weight, *bias],
        kernel_size=[span, 1],
        stride=params.stride[::-1],
        dilation=params.dilation[::-1],
        pad_list=[*params.pad_list[2:], *params.pad_list[:2]],
    )
    return emit.reshape(y, (0, 1, -1, filters))


@loud(
    "Conv2DFusion",
    "needs the weight of a grouped convolution as a constant",
    lambda n: is_computed(n, 1) and is_grouped(n),
)
@loud(
    "Conv2DFusion",
    "refuses a grouped convolution after a branch or in a loop",
    is_grouped,
    given=lambda context, n: context.loading.follows_a_call(n),
)
@loud(
    "Conv2DFusion",
    "refuses a depthwise weight whose shape it does not know at load",
    is_depthwise,
    given=lambda context, n: not context.loading.knows_shape(n.inputs[1]),
)
@loud("Conv2dTransposeFusion", "refuses groups unless they are depthwise", is_grouped)
def one_node_per_group(editor: Editor, node: Node[Any]) -> Replacement:
    groups = node.params.group
    if not is_static(node.inputs[1].shape):
        return None
    x, weight, *bias = (real_operand(editor, node, at) for at in range(len(node.inputs)))
    real = Node(node.primitive, [x, weight], [Tensor()], name=node.name)
    rows, columns = weight.shape[0] // groups, weight.shape[3]
    inner, outer = (columns, rows) if node.op == "Conv2DFusion" else (rows, columns)
    channels: dict[str, Any] = {"group": 1, "in_channel": inner, "out_channel": outer}
    parts: list[Tensor] = []
    for group in range(groups):
        cuts = zip((x, weight, *bias), (3, 0, 0), (inner, rows, outer), strict=False)
        inputs = [emit.cut(t, axis, group * size, (group + 1) * size) for t, axis, size in cuts]
        parts += editor.redo(real, inputs, **channels)
    return emit.add("Concat", *parts, axis=3)


@loud(
    "Conv2DFusion",
    "crashes on a grouped convolution",
    lambda n: is_grouped(n) and not is_quantized(n),
    seen_on=PHONE_TRAINING,
)
@silent(
    "Conv2DFusion",
    "computes only the first image of a batch in a grouped convolution",
    lambda n: is_grouped(n) and n.inputs[0].shape[:1] != (1,) and not is_quantized(n),
    seen_on=PHONE,
)
def without_groups(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    """Where each filter reads one channel, copies of the channels make it depthwise."""
    (x, weight, *bias), groups = node.inputs, node.params.group
    if not is_static(weight.shape) or weight.shape[3] > 1:
        return one_node_per_group(editor, node)
    filters = weight.shape[0]
    copies = emit.gather(x, np.arange(filters, dtype=np.int32) // (filters // groups), 3)
    return editor.redo(node, [copies, weight, *bias], group=filters, in_channel=filters)


@silent(
    "Conv2DFusion",
    "misplaces SAME padding in a grouped convolution whose size it does not know at load",
    lambda n: is_grouped(n) and n.params.pad_mode == "SAME",
    given=is_late,
)
def state_padding(editor: Editor, node: Node[Conv2DParameter]) -> Replacement:
    if pads := _pads(node):
        return editor.redo(node, pad_mode="PAD", pad_list=pads)
    return one_node_per_group(editor, node)


def _misstates_kernel(node: Node[FilterParameter]) -> bool:
    stated, actual = node.params.kernel_size, node.inputs[1].shape[1:3]
    return min((*stated, *actual), default=0) > 0 and stated not in ((), actual)


@loud(CONVOLUTIONS, "refuses a `kernel_size` that is not the weight's", _misstates_kernel)
def restate_kernel(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, kernel_size=node.inputs[1].shape[1:3])
