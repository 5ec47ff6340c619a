"""Device rules for reductions, Softmax, ArgMax, ArgMin and Unique."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.buffers import owns_its_buffer
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import (
    around_axis,
    counted_forwards,
    has_type,
    is_computed,
    is_late,
    made_by,
    rank,
    rank_above,
    reduced_axes,
    spelled,
)
from opulate.converter.device.rules import FLOAT16_MAX, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers, is_float, operand
from opulate.graph import Node
from opulate.kernels.operators.ranking import ArgExtremeParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.softmax import LogSoftmaxParameter, SoftmaxParameter
from opulate.schema.dtypes import UNRANKED

loud("ReduceFusion CumSum", "needs the axes as a constant", lambda n: is_computed(n, 1))


@silent(
    "ReduceFusion",
    "ignores `keep_dims` beside `reduce_to_end`",
    lambda n: n.params.reduce_to_end and n.params.keep_dims,
)
@loud(
    "ReduceFusion",
    "hangs on an empty list of axes",
    lambda n: (axes := operand(n, 1)) and axes.is_constant and not axes.size,
)
def list_axes(editor: Editor, node: Node[ReduceParameter]) -> Replacement:
    if not (axes := reduced_axes(node)):
        return None
    (y,) = editor.redo(node, [node.inputs[0], axes], reduce_to_end=False, coeff=0)
    factor = node.params.coeff if node.params.reduce_to_end else 0
    return y if factor in (0, 1) else y * np.array(factor, y.dtype)


@loud("ReduceFusion", "refuses a scalar", lambda n: rank(n) == 0)
def reduce_scalar(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [emit.reshape(node.inputs[0], (1,)), [0]], keep_dims=False)


def _is_inner_maximum(node: Node[ReduceParameter]) -> bool:
    if node.params.mode != "ReduceMax" or not is_float(node.inputs[0]):
        return False
    count = rank(node)
    return integers(node, 1) != [-1] and (count is None or reduced_axes(node) != [count - 1])


@silent(
    "ReduceFusion",
    "gives 1e-38 as the maximum of negative values along an inner axis",
    _is_inner_maximum,
    severity="risk",
)
def maximum_by_minimum(editor: Editor, node: Node) -> Replacement:
    negated = -node.inputs[0]
    (least,) = editor.redo(node, [negated, *node.inputs[1:]], mode="ReduceMin")
    return -least


@silent(
    "ReduceFusion",
    "miscomputes sums of int32 squares and magnitudes",
    lambda n: has_type(n, "int32") and n.params.mode in ("ReduceSumSquare", "ReduceASum"),
)
@silent(
    "ReduceFusion",
    "overwrites the input of a sum of squares or magnitudes",
    lambda n: n.params.mode in ("ReduceSumSquare", "ReduceASum"),
    given=lambda context, n: not owns_its_buffer(context, n.inputs[0]),
    severity="risk",
)
def sum_of_terms(editor: Editor, node: Node[ReduceParameter]) -> Replacement:
    terms = emit.add("Abs" if node.params.mode == "ReduceASum" else "Square", node.inputs[0])
    return editor.redo(node, [terms, *node.inputs[1:]], mode="ReduceSum")


def _ends_after_split(context: Context, node: Node) -> bool:
    """MindSpore Lite's fusion of Split, sums and Concat assumes that each sum has a reader."""
    return bool(context.producer(node.inputs[0], "Split")) and not context.readers(node.outputs[0])


def _is_kept_sum(node: Node[Any]) -> bool:
    return node.op == "ReduceFusion" and node.params.mode == "ReduceSum" and node.params.keep_dims


def _is_fused_wrongly(context: Context, node: Node[ReduceParameter]) -> bool:
    """Whether this is the first sum of a fusion that, once resized, sums along the Split's axis."""
    split = context.producer(node.inputs[0], "Split")
    if not split or node.inputs[0] is not split.outputs[0]:
        return False
    sums = [reader for part in split.outputs for reader in context.readers(part)]
    if len(sums) != len(split.outputs) or not all(map(_is_kept_sum, sums)):
        return False
    joins = {reader for each in sums for reader in context.readers(each.outputs[0])}
    if len(joins) != 1 or (join := joins.pop()).op != "Concat":
        return False
    axis = split.params.axis
    if not 0 <= axis == join.params.axis or join.inputs != [each.outputs[0] for each in sums]:
        return False
    is_lost = any(map(context.is_output, [*split.outputs, *join.inputs]))
    is_usual = not is_lost and all(reduced_axes(each) == [axis] for each in sums)
    return not (is_usual and has_type(node, "float32") and is_late(context, node))


@loud(
    "ReduceFusion",
    "crashes on an output that is a sum over a part of a Split",
    _is_kept_sum,
    given=_ends_after_split,
)
@silent(
    "ReduceFusion",
    "fuses a Split, a sum of each part and their Concat into a kernel that is wrong",
    _is_kept_sum,
    given=_is_fused_wrongly,
)
def give_a_reader(editor: Editor, node: Node) -> Replacement:
    return emit.copy(editor.redo(node)[0])


def _is_integer_mean_in_steps(node: Node[ReduceParameter]) -> bool:
    is_mean = has_type(node, "int32") and node.params.mode == "ReduceMean"
    return is_mean and len(reduced_axes(node) or ()) > 1


@silent(
    "ReduceFusion",
    "truncates an int32 mean after each axis",
    _is_integer_mean_in_steps,
    severity="risk",
)
def mean_by_sum(editor: Editor, node: Node[ReduceParameter]) -> Replacement:
    extents = tuple(node.inputs[0].shape[axis] for axis in reduced_axes(node) or ())
    if not is_static(extents) or node.params.coeff not in (0, 1):
        return None
    (total,) = editor.redo(node, mode="ReduceSum")
    return total / math.prod(extents)


def _sums_inner_integers(node: Node) -> bool:
    """MindSpore Lite leaves the first layer of sums unwritten past the last whole vector."""
    is_last = integers(node, 1) in ([-1], [len(node.inputs[0].shape) - 1])
    return has_type(node, "int32") and not is_last


@silent(
    "CumSum",
    "miscomputes exclusive int32 sums along an inner axis",
    lambda n: n.params.exclusive and _sums_inner_integers(n),
    severity="risk",
)
def subtract_own_term(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, exclusive=False)[0] - node.inputs[0]


@silent(
    "CumSum",
    "miscomputes int32 in reverse along an inner axis",
    lambda n: n.params.reverse and _sums_inner_integers(n),
    severity="risk",
)
def sum_forwards(editor: Editor, node: Node) -> Replacement:
    axis = emit.one_int(node.inputs[1], "the axis")
    (sums,) = editor.redo(node, [emit.flip(node.inputs[0], axis), node.inputs[1]], reverse=False)
    return emit.flip(sums, axis)


@loud("Softmax", "needs `axis` in the file", lambda n: spelled(n, "axis") is None)
def state_axis(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, axis=[-1])


@loud("Softmax LogSoftmax", "refuses a rank above 5", lambda n: rank_above(n, 5))
def softmax_in_rank_3(
    editor: Editor, node: Node[SoftmaxParameter | LogSoftmaxParameter]
) -> Replacement:
    x = node.inputs[0]
    (y,) = editor.redo(node, [around_axis(x, node.params.along)], axis=1)
    return emit.reshape_like(y, x)


@loud("Softmax LogSoftmax", "refuses an axis below -1", lambda n: n.params.along < -1)
def softmax_axis(editor: Editor, node: Node[SoftmaxParameter | LogSoftmaxParameter]) -> Replacement:
    axes = counted_forwards(node, [node.params.along])
    return editor.redo(node, axis=axes[0]) if axes else None


def _expects_nan(context: Context, node: Node) -> bool:
    """Whether a reader looks for NaN. Scores that come straight from a product have no mask."""
    y = node.outputs[0]
    return not made_by(context, node.inputs[0], "MatMulFusion") and any(
        reader.op in ("IsFinite", "Where")
        or (reader.op in ("Equal", "NotEqual") and reader.inputs == [y, y])
        for reader in context.readers(y)
    )


@loud(
    "Softmax",
    "fails on a row that is all -inf, instead of giving NaN",
    given=_expects_nan,
    severity="risk",
)
def softmax_of_masked_rows(
    editor: Editor, node: Node[SoftmaxParameter | LogSoftmaxParameter]
) -> Replacement:
    x, axes = node.inputs[0], counted_forwards(node, [node.params.along])
    if not axes or x.shape == UNRANKED:
        return None
    (y,) = editor.redo(node, [emit.maximum(x, -FLOAT16_MAX)])
    count = emit.reduce("Sum", emit.cast(x > -np.inf, np.float32), axes, keep=True)
    return y * (count / count)


@loud("ArgMaxFusion ArgMinFusion", "refuses a `top_k` of 0", lambda n: n.params.top_k == 0)
def top_one(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, top_k=1)


@silent(
    "ArgMaxFusion ArgMinFusion",
    "spoils the indices when `out_max_value` meets two outputs",
    lambda n: n.params.out_max_value and len(n.outputs) > 1,
)
def indices_and_values(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, out_max_value=False)


silent(
    "Unique",
    "hands later nodes the values padded to the length of the input",
    given=lambda context, n: context.readers(n.outputs[0]),
)
silent("Unique", "pads the values of a tensor that is no vector", lambda n: rank_above(n, 1))


@loud(
    "ArgMaxFusion ArgMinFusion",
    "refuses a result that is a scalar or has a rank above 4",
    lambda n: len(n.outputs[0].shape) not in (1, 2, 3, 4),
)
def rank_in_rank_3(editor: Editor, node: Node[ArgExtremeParameter]) -> Replacement:
    x, y = node.inputs[0], node.outputs[0]
    axis, extents = emit.axis_of(x, node.params.axis), emit.dims(x)
    kept = [y.shape[axis]] if y.ndim == x.ndim else []
    results = editor.redo(node, [around_axis(x, axis)], axis=1, keep_dims=True)
    return [emit.reshape(r, [*extents[:axis], *kept, *extents[axis + 1 :]]) for r in results]
