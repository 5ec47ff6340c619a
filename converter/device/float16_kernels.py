"""Device rules for a phone's float16 kernels that are wrong, or that refuse what float32 takes."""

from __future__ import annotations

import functools
from typing import Any

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.convolution import is_grouped, without_groups
from opulate.converter.device.deconvolution import (
    crop_afterwards,
    crops_a_whole_kernel,
    spreads_each_channel,
)
from opulate.converter.device.helpers import (
    has_type,
    is_late,
    made_by,
    rank,
    rank_above,
    real_operand,
    runs_in_float16,
    unflattened,
    unfused,
)
from opulate.converter.device.quantized import WHOLE
from opulate.converter.device.rules import in_float16
from opulate.converter.device.types import COMPARISONS, cast_result
from opulate.converter.emit import functions
from opulate.converter.emit.recurrent import Cell, parts
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_quantized
from opulate.graph import Node
from opulate.kernels.operators.matmul import FullConnectionParameter
from opulate.schema.dtypes import BOOL, INT32

_LANES = 8
_MOST_UNROLLED = 64


@in_float16("NotEqual", "computes Equal in place of NotEqual", given=runs_in_float16)
def not_equal(editor: Editor, node: Node) -> Replacement:
    return emit.not_equal(*node.inputs)


def _only_tests(context: Context, reader: Node, position: int) -> bool:
    """Whether `reader` takes any byte but 0 in that input for true, and hands none on."""
    if reader.op == "Cast" and cast_result(reader) == INT32:
        number = reader.outputs[0]
        return not context.is_output(number) and all(
            test.op in ("Equal", "NotEqual") and emit.is_all(test.inputs[1], 0)
            for test in context.readers(number)
        )
    return reader.op in ("Where", "Switch") and position == 0


def _hands_on_255(context: Context, node: Node) -> bool:
    """The vector loop stores 255 for true. It starts at eight elements."""
    y = node.outputs[0]
    if not runs_in_float16(context, node) or 0 <= (emit.known_size(y) or -1) < _LANES:
        return False
    uses = ((r, at) for r in context.readers(y) for at, x in enumerate(r.inputs) if x is y)
    return context.is_output(y) or not all(_only_tests(context, *use) for use in uses)


@in_float16(COMPARISONS, "stores 255 for true, which other nodes misread", given=_hands_on_255)
def zero_or_one(editor: Editor, node: Node) -> Replacement:
    return emit.cast(emit.cast(editor.redo(node)[0], INT32), BOOL)


@in_float16(
    "Cast",
    "fails on a cast from float to bool, and crashes on one from float to float",
    lambda n: has_type(n, "float32") and cast_result(n).name in ("bool", "float32"),
    given=runs_in_float16,
    is_silent=False,
)
def cast_by_other_means(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    return emit.const(x.data, "float32") if x.is_constant else emit.cast(x, cast_result(node))


@in_float16(
    "Cast",
    "fails on a cast from float to uint8",
    lambda n: cast_result(n).name == "uint8",
    given=runs_in_float16,
    is_silent=False,
)
def quantize_to_bytes(editor: Editor, node: Node) -> Replacement:
    whole = functions.truncated(node.inputs[0]) % 256.0  # a cast wraps, where quantising saturates
    steps = emit.quantize(whole, WHOLE, "uint8")
    return editor.redo(node, [steps, *node.inputs[1:]])


in_float16(
    "Cast",
    "fails on a cast from float to int16",
    lambda n: cast_result(n).name == "int16",
    given=runs_in_float16,
    is_silent=False,
    is_said_once=True,
)


@in_float16(
    "FullConnection",
    "is wrong for an input of a rank above 2",
    lambda n: rank_above(n, 2),
    given=runs_in_float16,
)
def connect_a_matrix(editor: Editor, node: Node[FullConnectionParameter]) -> Replacement:
    x, weight, *bias = node.inputs
    rows = emit.reshape(x, [-1, emit.dim(weight, 1)])
    (y,) = editor.redo(node, [rows, weight, *bias], use_axis=False)
    return unflattened(y, x, emit.axis_of(x, node.params.axis)) if node.params.use_axis else y


in_float16(
    "Conv2DFusion",
    "fails on a grouped convolution whose shape it does not know at load",
    is_grouped,
    given=lambda context, n: runs_in_float16(context, n) and is_late(context, n),
    is_silent=False,
)(without_groups)


in_float16(
    "Conv2dTransposeFusion",
    "crashes where the padding is as wide as the kernel",
    crops_a_whole_kernel,
    given=runs_in_float16,
    is_silent=False,
)(crop_afterwards)


@in_float16(
    "Conv2dTransposeFusion",
    "does not clip at 0 for a RELU6 in a depthwise transposed convolution",
    lambda n: spreads_each_channel(n) and activation_of(n) == "RELU6",
    given=runs_in_float16,
)
def activate_afterwards(editor: Editor, node: Node) -> Replacement:
    return emit.activation(activation_of(node), unfused(editor, node, node.inputs))


@in_float16(
    "Activation",
    "gives NaN for the ELU of -100 and less",
    lambda n: activation_of(n) == "ELU" and not is_quantized(n),
    given=lambda context, n: not made_by(context, n.inputs[0], "Maximum"),
)
def raise_to_a_floor(editor: Editor, node: Node) -> Replacement:
    """Below -20, the exponential is lost beside 1 in float32 too."""
    return editor.redo(node, [emit.maximum(node.inputs[0], -20)])


@in_float16(
    "Range",
    "fails on a Range of floats",
    lambda n: len(n.inputs) == 3 and has_type(n, "float32"),
    given=runs_in_float16,
    is_silent=False,
    goes_first=True,
)
def count_in_integers(editor: Editor, node: Node) -> Replacement:
    start, limit, step = map(emit.scalar, node.inputs)
    count = emit.cast(emit.ceil((limit - start) / step), INT32)
    return start + emit.real(emit.arange(emit.maximum(count, 0))) * step


@in_float16(
    "ArgMaxFusion ArgMinFusion",
    "spoils the values that `out_max_value` asks for, given a `top_k` above 1",
    lambda n: n.params.out_max_value and n.params.top_k > 1 and len(n.outputs) == 1,
    given=runs_in_float16,
)
def values_by_indices(editor: Editor, node: Node[Any]) -> Replacement:
    x, axis = node.inputs[0], emit.axis_of(node.inputs[0], node.params.axis)
    indices = emit.add(node.op, x, axis=axis, top_k=node.params.top_k, keep_dims=True)
    return emit.take_along(x, indices, axis)


in_float16(
    "RaggedRange",
    "fails on a RaggedRange of floats",
    given=runs_in_float16,
    is_silent=False,
    is_said_once=True,
)
in_float16(
    "LSTM",
    "refuses or miscomputes an LSTM whose weights come as one tensor",
    lambda n: len(n.inputs) == 4,
    given=runs_in_float16,
    is_said_once=True,
)


def _has_ragged_channels(node: Node) -> bool:
    count = node.inputs[1].size
    return rank(node) == 4 and count > _LANES and count % _LANES > 0 and not is_quantized(node)


@in_float16(
    "InstanceNorm",
    "is wrong for over 8 channels unless 8 divides them",
    _has_ragged_channels,
    given=runs_in_float16,
    goes_first=True,
)
def with_spare_channels(editor: Editor, node: Node) -> Replacement:
    (x, *weights), count = node.inputs, node.inputs[1].size
    axis, more = 1 if x.format == "NCHW" else 3, -count % _LANES
    padded = emit.pad_axis(x, axis, 0, more)
    padded.format = x.format
    wider = [emit.pad_axis(emit.reshape(weight, [-1]), 0, 0, more) for weight in weights]
    return emit.cut(editor.redo(node, [padded, *wider])[0], axis, 0, count)


@in_float16("GRU", "miscomputes every GRU", given=runs_in_float16, goes_first=True)
def unroll(editor: Editor, node: Node[Any]) -> Replacement:
    """A rewrite cannot add a loop, so this takes a short sequence of fixed length."""
    x, *operands = (real_operand(editor, node, at) for at in range(len(node.inputs)))
    if not 0 < x.shape[0] <= _MOST_UNROLLED or [t.ndim for t in operands] != [3, 3, 2, 3]:
        return None
    functions = [functools.partial(emit.activation, kind) for kind in ("SIGMOID", "TANH")]
    resets_late, runs = bool(node.params.linear_before_reset), []
    for way in range(1 + node.params.bidirectional):
        w, r, bias, state = (emit.gather(operand, way, 0) for operand in operands)
        input_bias, state_bias = parts(bias, 2)
        cell = Cell("GRU", w, r, input_bias, state_bias, functions, resets_late=resets_late)
        runs.append(cell.run(x, [state], most_unrolled=_MOST_UNROLLED, is_backwards=way == 1))
    sequences, states = zip(*runs, strict=True)
    return [emit.stack(sequences, 1), emit.stack(states, 0)]
