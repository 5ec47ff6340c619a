"""Recognising layer normalisation. `affine.fold` then takes in its scale and offset."""

from __future__ import annotations

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import floats, integers
from opulate.converter.passes.patterns import argument, plain, plus_number, terms
from opulate.graph import Node, Tensor
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.schema.dtypes import UNRANKED


def recognize(editor: Editor, node: Node) -> Replacement:
    if len(node.outputs) != 1:
        return None
    y = node.outputs[0]
    if plain(editor, y, "DivFusion"):
        spread = argument(editor, node.inputs[1], "Sqrt")
        return _centred_then_scaled(editor, y, node.inputs[0], spread)
    if plain(editor, y, "MulFusion"):
        for centred, factor in (node.inputs, node.inputs[::-1]):
            if found := _centred_then_scaled(editor, y, centred, _under_rsqrt(editor, factor)):
                return found
    for scaled, shift in terms(editor, y):
        if found := _scaled_then_shifted(editor, y, scaled, shift):
            return found
    return None


def _centred_then_scaled(
    editor: Editor, y: Tensor, centred: Tensor, spread: Tensor | None
) -> Tensor | None:
    """(x - mean) / sqrt(spread), as PyTorch writes it."""
    difference = plain(editor, centred, "SubFusion")
    if difference is None or spread is None:
        return None
    x, mean = difference.inputs
    return _normalized(editor, y, x, mean, spread)


def _scaled_then_shifted(editor: Editor, y: Tensor, scaled: Tensor, shift: Tensor) -> Tensor | None:
    """x * k + (beta - mean * k), where k is gamma * rsqrt(spread), as Keras writes it."""
    first, difference = plain(editor, scaled, "MulFusion"), plain(editor, shift, "SubFusion")
    second = plain(editor, difference.inputs[1], "MulFusion") if difference else None
    if not (first and difference and second) or floats(difference.inputs[0]) is None:
        return None
    shared = set(first.inputs) & set(second.inputs)
    if len(shared) != 1 or len({*first.inputs, *second.inputs}) != 3:
        return None
    (k,), (x,), (mean,) = shared, set(first.inputs) - shared, set(second.inputs) - shared
    gain = plain(editor, k, "MulFusion")
    factor, *gamma = sorted(gain.inputs, key=lambda t: t.is_constant) if gain else [k]
    spread = _under_rsqrt(editor, factor)
    result = _normalized(editor, y, x, mean, spread) if spread else None
    if result is None:
        return None
    if gamma:
        result = emit.add("MulFusion", result, *gamma)
    return result + difference.inputs[0]


def _normalized(
    editor: Editor, y: Tensor, x: Tensor, mean: Tensor, spread: Tensor
) -> Tensor | None:
    """The normalised x, if `mean` is its mean and `spread` its variance plus a number."""
    variance, epsilon = plus_number(editor, spread)
    averaged, axis = _trailing_mean(editor, mean)
    squares, variance_axis = _trailing_mean(editor, variance)
    if averaged is not x or squares is None or axis != variance_axis or not epsilon or epsilon < 0:
        return None
    centred = argument(editor, squares, "Square")
    difference = (
        plain(editor, centred, "SubFusion")
        if centred
        else plain(editor, squares, "SquaredDifference")
    )
    shape = x.shape[axis:]
    if not difference or set(difference.inputs) != {x, mean}:
        return None
    if not is_static(shape) or 0 in shape or (not emit.has_same_rank(x, y)):
        return None
    return emit.add(
        "LayerNormFusion",
        *(x, np.ones(shape), np.zeros(shape)),
        begin_norm_axis=axis,
        begin_params_axis=axis,
        epsilon=epsilon,
        elementwise_affine=True,
    )


def _under_rsqrt(editor: Editor, y: Tensor) -> Tensor | None:
    root = argument(editor, y, "Reciprocal")
    return argument(editor, y, "Rsqrt") or argument(editor, root, "Sqrt")


def _trailing_mean(editor: Editor, y: Tensor | None) -> tuple[Tensor | None, int]:
    """x and the first axis, if y is the mean over x's last axes and keeps them."""
    node = editor.producer(y, ReduceParameter) if plain(editor, y, "ReduceFusion") else None
    if node is None or node.params.mode != "ReduceMean" or node.params.reduce_to_end:
        return None, 0
    x, axes = node.inputs[0], integers(node, 1)
    if not axes or not node.params.keep_dims or x.shape in (UNRANKED, ()):
        return None, 0
    rank = len(x.shape)
    first = rank - len(axes)
    is_trailing = sorted(axis % rank for axis in axes) == list(range(first, rank))
    return (x, first) if is_trailing else (None, 0)
