"""Computing ahead of time: constants, shapes, and what is computed twice."""

from __future__ import annotations

from collections.abc import Hashable

from opulate.base.dims import is_same
from opulate.base.errors import OpulateError
from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement, Rule
from opulate.converter.passes.operands import is_a, is_quantized, permutation, scale_of
from opulate.graph import Node, Tensor
from opulate.kernels.operators.binary import ArithmeticParameter
from opulate.kernels.operators.reshape import ReshapeParameter
from opulate.schema.dtypes import OBJECT, UNRANKED

_FEWEST_REPEATED = 1024


def fold(editor: Editor, node: Node) -> Replacement:
    """Results that are the same on every run become constants."""
    try:
        return editor.fold(node)
    except OpulateError:
        return None  # perhaps in a branch that is never taken; if not, running reports it


def drop_repeats(editor: Editor, node: Node) -> Replacement:
    """A constant that is the same all along its first axes is left to broadcast."""
    if not is_a(node, ArithmeticParameter) or is_quantized(node):
        return None
    at = int(node.inputs[1].is_constant)
    x, constant, y = node.inputs[1 - at], node.inputs[at], node.outputs[0]
    if constant.size < _FEWEST_REPEATED or constant.quant or (values := constant.data) is None:
        return None
    while values.ndim > 1 and (values[-1] == values[0]).all() and (values == values[0]).all():
        values = values[0]
    if values.size == constant.size or not emit.has_same_shape(x, y):
        return None
    smaller = Tensor.constant(values, constant.name)
    return editor.redo(node, [smaller if each is constant else each for each in node.inputs])


def measure_before_transpose(editor: Editor, node: Node) -> Replacement:
    """So that a Transpose that only a Shape reads can go."""
    source = editor.producer(node.inputs[0]) if node.op == "Shape" else None
    if source is None or not (perm := permutation(source)):
        return None
    return emit.gather(emit.shape_of(source.inputs[0]), perm, 0)


def reshape_by_constant(editor: Editor, node: Node) -> Replacement:
    """A constant shape needs no arithmetic at run time, and lets a runtime plan ahead."""
    if not is_a(node, ReshapeParameter) or node.inputs[1].is_constant:
        return None
    x, y = node.inputs[0], node.outputs[0]
    old = () if x.shape == UNRANKED else editor.spec(x).shape
    target = [
        0 if hint < 0 and is_same([extent], old[axis : axis + 1]) else hint
        for axis, (hint, extent) in enumerate(zip(y.shape, editor.spec(y).shape, strict=True))
    ]
    is_stated = y.shape not in (UNRANKED, ()) and 0 not in y.shape and target.count(-1) < 2
    return editor.redo(node, [x, target]) if is_stated else None


def merge_duplicates() -> Rule:
    """Common subexpressions: the second of two equal nodes takes the first one's results."""
    seen: dict[Hashable, Node] = {}

    def rule(editor: Editor, node: Node) -> Replacement:
        if node.primitive.is_custom or not node.params.is_foldable:
            return None
        if any(tensor.dtype == OBJECT for tensor in (*node.inputs, *node.outputs)):
            return None
        key = (
            node.op,
            tuple(node.params),
            tuple(map(_identity, node.inputs)),
            tuple((t.dtype, scale_of(t)) for t in node.outputs),
            tuple(tensor.format for tensor in node.inputs[:1]),
        )
        first = seen.setdefault(key, node)
        return None if first is node else first.outputs

    return rule


def _identity(tensor: Tensor) -> Hashable:
    """Small constants are equal by value."""
    if tensor.is_constant and tensor.size <= 64 and (data := tensor.data) is not None:
        return data.shape, data.dtype, data.tobytes(), tensor.quant
    return tensor
