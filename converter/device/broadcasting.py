"""Device rules for Where, Select and Pow, which the official runtime does not broadcast."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import look_alike, widened
from opulate.converter.device.rules import BOTH, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import activation_of, is_float
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import FLOAT32


def _are_aligned(context: Context, tensors: Sequence[Tensor]) -> bool:
    """Whether `tensors` have one shape: an inferred one, or that of a term which they share."""
    if context.are_aligned(tensors):
        return True
    sums = [context.producer(_uncast(context, tensor), "AddFusion") for tensor in tensors]
    terms = {_uncast(context, node.inputs[1]) if node else None for node in sums}
    zeros = terms.pop() if len(terms) == 1 else None
    return bool(zeros and context.producer(zeros, "ZerosLike"))


def _uncast(context: Context, tensor: Tensor) -> Tensor:
    while node := context.producer(tensor, "Cast", "NotEqual", "Equal"):
        if node.op != "Cast" and node.inputs[1].shape:
            break
        tensor = node.inputs[0]
    return tensor


def _aligned(tensors: Sequence[Tensor], y: Tensor) -> list[Tensor]:
    """`tensors`, all broadcast to the shape of `y`."""
    if is_static(y.shape) and y.shape:
        return [emit.expand(tensor, y.shape) for tensor in tensors]
    numbers = list(map(widened, tensors))
    shapers = [emit.cast(t, FLOAT32) for t in numbers if t.shape] or numbers
    zeros = emit.add("ZerosLike", functools.reduce(emit.maximum, shapers))
    sums = [number + emit.cast(zeros, number.dtype) for number in numbers]
    return [emit.cast(total, t.dtype) for total, t in zip(sums, tensors, strict=True)]


@silent(
    "Where Select",
    "does not broadcast its operands",
    lambda n: _picks_elements(n) and not look_alike(_shaped_operands(n)),
    given=lambda context, n: not _are_aligned(context, _shaped_operands(n)),
)
@silent(
    "Where Select",
    "does not broadcast its operands, if their open extents turn out to need it",
    lambda n: _picks_elements(n) and look_alike(_shaped_operands(n)),
    given=lambda context, n: not _are_aligned(context, _shaped_operands(n)),
    severity="risk",
)
def where(editor: Editor, node: Node) -> Replacement:
    if node.op == "Select" and max(node.inputs[0].shape, default=1) <= 1:
        return None  # a condition of one element would pick a whole branch, in its own shape
    shaped = _shaped_operands(node)
    aligned = dict(zip(shaped, _aligned(shaped, node.outputs[0]), strict=True))
    return editor.redo(node, [aligned.get(tensor, tensor) for tensor in node.inputs])


def _shaped_operands(node: Node) -> list[Tensor]:
    """Where also takes its branches as scalars."""
    condition, *branches = node.inputs
    shaped = [tensor for tensor in branches if tensor.shape]
    return [condition, *shaped] if node.op == "Where" else node.inputs


silent(
    "Select",
    "gives the first branch's shape, whichever branch it picks",
    lambda n: _picks_whole_tensor(n) and len({t.shape for t in n.inputs[1:]}) > 1,
)


def _picks_elements(node: Node) -> bool:
    return len(node.inputs) == 3 and not _picks_whole_tensor(node)


def _picks_whole_tensor(node: Node) -> bool:
    return node.op == "Select" and emit.is_single(node.inputs[0])


@silent(
    "PowFusion",
    "needs the exponent as one number, or in the shape of the base",
    lambda n: len(n.inputs) > 1 and not _has_plain_exponent(n),
    given=lambda context, n: not _are_aligned(context, n.inputs),
)
def power(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, _aligned(node.inputs, node.outputs[0]))


def _has_plain_exponent(node: Node) -> bool:
    base, exponent = node.inputs
    return emit.is_single(exponent) and len(exponent.shape) <= min(len(base.shape), 1)


def _may_mix_signs(context: Context, node: Node) -> bool:
    exponent = node.inputs[1]
    if (known := exponent.data) is not None:
        return bool(known.min(initial=0) < 0 <= known.max())
    positive = context.producer(exponent, "Activation")
    return not (emit.is_single(exponent) or (positive and activation_of(positive) == "RELU"))


@silent(
    "PowFusion",
    "gives each whole exponent the sign of the first",
    lambda n: len(n.inputs) > 1 and is_float(n.inputs[1]),
    given=_may_mix_signs,
    seen_on=BOTH,
    severity="risk",
)
def quotient_of_powers(editor: Editor, node: Node) -> Replacement:
    x, exponent = node.inputs
    above, below = (
        editor.redo(node, [x, emit.activation("RELU", e)]) for e in (exponent, -exponent)
    )
    return above[0] / below[0]
