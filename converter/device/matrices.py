"""Device rules for matrix products, LSTM and GRU."""

from __future__ import annotations

import copy
import math
from typing import Any

from opulate.base.dims import is_nonnegative, is_same, is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import (
    counted_forwards,
    has_type,
    is_computed,
    rank,
    real_operand,
    unflattened,
)
from opulate.converter.device.rules import PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Node, Tensor
from opulate.graph.edit.expansion import lower_in
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.splice import SpliceParameter
from opulate.schema.dtypes import UNRANKED

_PRODUCTS = "MatMulFusion FullConnection Conv2DFusion"
_BLOCK_DEPTH = 1500
_HIDDEN_STEP = {"LSTM": 8, "GRU": 16}


@silent("MatMulFusion", "refuses or miscomputes a vector", lambda n: 1 in (rank(n, 0), rank(n, 1)))
def vectors_as_matrices(editor: Editor, node: Node) -> Replacement:
    a, b, *bias = node.inputs
    flags: dict[str, Any] = {}
    count, added = max(a.ndim, b.ndim, 2), []
    if len(a.shape) == 1:
        a, flags["transpose_a"] = emit.unsqueeze(a, [0]), False
        added.append(count - 2)
    if len(b.shape) == 1:
        b, flags["transpose_b"] = emit.unsqueeze(b, [1]), False
        added.append(count - 1)
    return emit.squeeze(editor.redo(node, [a, b, *bias], **flags)[0], added)


@loud(
    "FullConnection", "refuses an axis below 1", lambda n: n.params.use_axis and n.params.axis < 1
)
def connect_rows(editor: Editor, node: Node[FullConnectionParameter]) -> Replacement:
    if node.params.axis == 0:
        return emit.squeeze(editor.redo(node, node.inputs, use_axis=False)[0], [0])
    axes = counted_forwards(node, [node.params.axis])
    return editor.redo(node, axis=axes[0]) if axes else None


@loud("FullConnection", "refuses a vector", lambda n: rank(n) == 1 and not n.params.use_axis)
def connect_one_row(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [emit.unsqueeze(node.inputs[0], [0]), *node.inputs[1:]])


def _is_turned(node: Node[Any]) -> bool:
    return node.op == "FullConnection" or bool(node.params.transpose_b)


def _shares_a_matrix_turned(context: Context, node: Node) -> bool:
    weight = node.inputs[1]
    others = (
        n for n in context.readers(weight) if n.op == "MatMulFusion" and n.inputs[1] is weight
    )
    is_packed_once = weight.is_constant and not context.is_training
    return is_packed_once and _is_turned(node) and not all(map(_is_turned, others))


@silent(
    "MatMulFusion FullConnection",
    "packs a constant matrix once, though another product reads it the other way round",
    given=_shares_a_matrix_turned,
)
def with_own_matrix(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [node.inputs[0], copy.copy(node.inputs[1]), *node.inputs[2:]])


def _has_batch_of_rows(node: Node[MatMulParameter]) -> bool:
    (a, b, *_), is_plain = node.inputs, not node.params.transpose_a
    return is_plain and len(a.shape) > 2 and set(a.shape[:-2]) != {1} and set(b.shape[:-2]) <= {1}


@silent(
    "MatMulFusion",
    "is wrong after the first batch of an int8 product with one matrix",
    lambda n: is_quantized(n) and _has_batch_of_rows(n),
    seen_on=PHONE,
)
def one_batch(editor: Editor, node: Node[MatMulParameter]) -> Replacement:
    a, b, *bias = node.inputs
    (y,) = editor.redo(node, [emit.reshape(a, [-1, emit.dim(a, -1)]), b, *bias])
    rows = emit.reshape(y, [-1, emit.dim(y, -1)])
    return emit.raised_to(unflattened(rows, a, a.ndim - 1), b.ndim)


def _is_short_dot(node: Node[Any]) -> bool:
    """The kernel for one column multiplies by lanes that it has not loaded, if it needs under 4."""
    a, b = node.inputs[:2]
    if min(len(a.shape), len(b.shape)) < 2 or not has_type(node, "float32") or is_quantized(node):
        return False
    depth, columns = b.shape[-2:][:: -1 if _is_turned(node) else 1]
    return columns == 1 and depth in (2, 3)


@silent(
    "MatMulFusion FullConnection",
    "can give NaN for a product of depth 2 or 3 with one column",
    _is_short_dot,
    seen_on=PHONE,
    severity="risk",
)
def with_spare_column(editor: Editor, node: Node[Any]) -> Replacement:
    a, b, *bias = (real_operand(editor, node, at) for at in range(len(node.inputs)))
    wider = [emit.pad_axis(b, -2 if _is_turned(node) else -1, 0, 1)]
    wider += [emit.pad_axis(emit.reshape(each, [1]), 0, 0, 1) for each in bias]
    return emit.cut(editor.redo(node, [a, *wider])[0], -1, 0, 1)


def _may_be_one_long_row(context: Context, node: Node) -> bool:
    """One row meets a computed operand in blocks, and the step from block to block is wrong."""
    params, (a, b, y) = node.params, map(context.shape, (*node.inputs[:2], node.outputs[0]))
    is_packed_once = not (is_computed(node, 1) or context.is_training)
    if is_packed_once or not has_type(node, "float32") or UNRANKED in (a, b):
        return False
    if isinstance(params, MatMulParameter):
        (*_, rows, depth), (*_, same_depth, columns) = params.oriented(a, b)
    else:
        if isinstance(params, Conv2DParameter) and not is_same([*b[1:3], *params.stride], [1] * 4):
            return False
        rows, depth, same_depth, columns = math.prod(y[:-1]), b[-1], b[-1], b[0]
    # In self-attention the depth grows with the rows, so one row is never long.
    blocks = _BLOCK_DEPTH, _BLOCK_DEPTH * rows
    is_short = any(is_nonnegative(most - n) for most in blocks for n in (depth, same_depth))
    return not (is_short or is_nonnegative(rows - 2) or is_same([columns], [1]))


@silent(
    _PRODUCTS,
    "is wrong for one row of over 1,500 elements, unless the other operand is a constant",
    lambda n: is_static(n.inputs[0].shape),
    given=_may_be_one_long_row,
)
@silent(
    _PRODUCTS,
    "is wrong if this turns out to multiply one row of over 1,500 elements, as a decoder's does",
    lambda n: not is_static(n.inputs[0].shape),
    given=_may_be_one_long_row,
    severity="risk",
)
def with_spare_rows(editor: Editor, node: Node[Any]) -> Replacement:
    x, *others = node.inputs
    if node.op == "FullConnection":
        rows = emit.reshape(x, (-1, emit.dim(others[0], 1)))
        (y,) = editor.redo(node, [emit.pad_axis(rows, 0, 0, 2), *others], use_axis=False)
        kept = emit.dims(x)[: node.params.axis] if node.params.use_axis else [-1]
        return emit.reshape(emit.cut(y, 0, 0, -2), [*kept, emit.dim(others[0], 0)])
    if min(x.ndim, others[0].ndim) < 2:
        return None
    axis = -1 if node.op == "MatMulFusion" and node.params.transpose_a else -2
    spare = 1 if x.shape[axis] == 1 else 2  # an open extent may be 0
    (y,) = editor.redo(node, [emit.pad_axis(x, axis, 0, spare), *others])
    return emit.cut(y, -2, 0, -spare)


def _may_have_batch(node: Node) -> bool:
    return node.inputs[0].shape[:1] != (1,)


@silent("Splice", "is wrong for a batch above 1", _may_have_batch)
def splice(editor: Editor, node: Node[SpliceParameter]) -> Replacement:
    frames = emit.gather(node.inputs[0], node.params.forward_indexes, 1)
    return emit.reshape(frames, (0, -1, node.params.output_dim))


@silent("Affine", "is wrong for a batch above 1", _may_have_batch)
@silent(
    "Affine",
    "computes only the last row after its first run, which is wrong unless the input slid by one",
    severity="risk",
)
def affine(editor: Editor, node: Node) -> Replacement:
    return lower_in(editor, node)


loud("GRU", "needs its weights as constants", lambda n: is_computed(n, 1, 2, 3))
silent("GRU", "ignores `linear_before_reset`", lambda n: n.params.linear_before_reset)


def _has_odd_hidden_size(node: Node) -> bool:
    """Whether the layer may meet the batch size at which its kernel overruns the state."""
    if len(node.inputs) < 5 or len(node.inputs[2].shape) != 3:
        return False
    batch = node.inputs[0].shape[1] if rank(node) == 3 else -1
    is_exposed = batch in (-1, 1) if node.op == "LSTM" else batch != 1
    return is_exposed and node.inputs[2].shape[2] % _HIDDEN_STEP[node.op] != 0


@silent("LSTM", "is wrong for a batch of 1 unless 8 divides the hidden size", _has_odd_hidden_size)
@silent(
    "GRU", "is wrong for a batch above 1 unless 16 divides the hidden size", _has_odd_hidden_size
)
def widen_hidden_state(editor: Editor, node: Node) -> Replacement:
    """Units with zero weights and a zero state stay zero, and are cut off again."""
    x, w, r, bias, *states = node.inputs
    if any(t.quant or not is_static(t.shape) for t in (w, r, bias)):
        return None
    hidden = r.shape[2]
    more = -hidden % _HIDDEN_STEP[node.op]

    def widened(weight: Tensor, more_columns: int = 0) -> Tensor:
        ways, rows, *columns = weight.shape
        gates = emit.reshape(weight, (ways, rows // hidden, hidden, *columns))
        amounts = [[0, 0], [0, 0], [0, more], [0, more_columns]][: len(gates.shape)]
        padded = emit.pad(gates, amounts)
        return emit.reshape(padded, (ways, rows // hidden * (hidden + more), *padded.shape[3:]))

    states = [emit.pad(state, [[0, 0], [0, 0], [0, more]]) for state in states[:2]]
    changes: dict[str, Any] = {"hidden_size": hidden + more} if node.op == "LSTM" else {}
    results = editor.redo(
        node, [x, widened(w), widened(r, more), widened(bias), *states], **changes
    )
    return [emit.cut(y, -1, 0, hidden) for y in results]
