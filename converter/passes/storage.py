"""Storing float weights in the 4, 8 or 16 bits that their source had, and the way back.

Transposing, joining and padding gates all lose a weight's scales. So those are found again from
its values, and a weight is stored as integers only if they give back every one of them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.weights import widened
from opulate.converter.hints import proven_hints
from opulate.converter.passes import constants
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.converter.passes.operands import is_a, is_quantized
from opulate.graph import Model, Node, QuantParam, Tensor
from opulate.graph.quantization import float_values
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.kernels.operators.recurrent import LSTMParameter
from opulate.schema.dtypes import FLOAT32, INT8, Array

_FEWEST_ELEMENTS = 512
"""A smaller weight saves less than its nodes take."""


class Grid(NamedTuple):
    """Values as (steps - zero_point) * scale. The last two broadcast against the first."""

    steps: Array
    scale: Array
    zero_point: Array


def store_narrowly(model: Model, *, halves: bool) -> None:
    """Store, in place and without loss, each weight as int8, or else as float16 if it `halves`."""
    if not any(map(_is_large, model.tensors)):
        return
    with proven_hints(model) as inference:
        for editor in editors(model, inference):
            editor.sweep(_Narrowing())
    for tensor in model.tensors if halves else ():
        if _is_large(tensor) and (values := tensor.data) is not None:
            with np.errstate(over="ignore"):
                half = values.astype(np.float16)
            if np.array_equal(half, values):
                tensor.data = half


def left_wide(model: Model) -> list[Node]:
    """The nodes whose weights could be int8, but only in a form that not every runtime loads."""
    weights = ((n, n.inputs[at]) for n in model.nodes if (at := n.params.weight_input) is not None)
    found = {n: x for n, x in weights if _is_large(x) and grid_of(emit.values(x, "a weight"))}
    whole = sum(tensor.stored.raw.size for tensor in model.tensors if tensor.stored)
    return list(found) if 3 * sum(x.size for x in found.values()) > max(whole // 10, 10**5) else []


def with_float_weights(model: Model) -> Model:
    """A copy in which the weights that nodes of their own compute from integers are constants."""
    model = model.copy()
    if any(map(_widens, model.nodes)):
        with proven_hints(model) as inference:
            for editor in editors(model, inference):
                editor.sweep(_as_constant)
    return model


def _widens(node: Node) -> bool:
    is_cast = is_a(node, QuantDTypeCastParameter) and node.outputs[0].dtype == FLOAT32
    x, *others = node.inputs if is_cast else [None]
    return bool(x and x.is_constant and has_scale(x) and len(x.quant) == 1 and not others)


def _as_constant(editor: Editor, node: Node) -> Replacement:
    if _widens(node):
        return Tensor.of(float_values(node.inputs[0], None, dequantize=True))
    return constants.fold(editor, node) if all(x.is_constant for x in node.inputs) else None


def weight_positions(node: Node) -> tuple[int, ...]:
    """The inputs that are weights, and that the official runtime takes from another node too."""
    if is_a(node, LSTMParameter):
        return (1, 2) if len(node.inputs) > 5 else ()
    if is_a(node, Conv2DParameter) and node.params.group > 1:
        is_depthwise = node.inputs[1].shape[::3] == (node.params.group, 1)
        return (1,) if is_depthwise else ()
    return () if (at := node.params.weight_input) is None else (at,)


def _is_large(x: Tensor) -> bool:
    return x.is_constant and x.dtype == FLOAT32 and x.size >= _FEWEST_ELEMENTS


class _Narrowing:
    """The rule for one sweep. A weight that several nodes read is stored once."""

    def __init__(self) -> None:
        self.narrow: dict[Tensor, Tensor] = {}

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        inputs = list(node.inputs)
        for at in () if is_quantized(node) else weight_positions(node):
            if at < len(inputs) and _is_large(weight := inputs[at]):
                if weight not in self.narrow:
                    self.narrow[weight] = _narrowed(editor, weight)
                inputs[at] = self.narrow[weight]
        if inputs == node.inputs:
            return None
        kind = "QUANT_WEIGHT" if any(map(has_scale, inputs)) else node.quant_type
        twin = Node(node.primitive, name=node.name, quant_type=kind)
        return editor.redo(twin, inputs, like=node.outputs)


def _narrowed(editor: Editor, weight: Tensor) -> Tensor:
    readers = editor.readers(weight)
    places = [(n, at) for n in readers for at, x in enumerate(n.inputs) if x is weight]
    if any(at not in weight_positions(node) for node, at in places):
        return weight
    if (grid := grid_of(emit.values(weight, "a weight"))) is None:
        return weight
    is_table = all(is_a(n, GatherParameter) and emit.is_all(n.inputs[2], 0) for n in readers)
    if not is_table or grid.scale.size != len(grid.scale):
        return widened(*grid, weight.name)
    pairs = zip(grid.scale.ravel().tolist(), grid.zero_point.ravel().tolist(), strict=True)
    table = Tensor.of(grid.steps, quant=[QuantParam(*pair, inited=True) for pair in pairs])
    table.name = weight.name
    return table


def grid_of(values: Array) -> Grid | None:
    """`values` as int8 with one scale, or with one for each channel, if that is what they are."""
    if values.ndim < 2 or not np.isfinite(values).all():
        return None
    for kept in dict.fromkeys([(), (0,), (values.ndim - 1,), tuple(range(values.ndim - 1))]):
        shape = [n if axis in kept else 1 for axis, n in enumerate(values.shape)]
        if math.prod(shape) * 6 > values.size:
            continue  # the scales would take most of what is saved
        rows = np.moveaxis(values, kept, range(len(kept))).reshape(math.prod(shape), -1)
        if _scales(rows[:4, :256]) is None or (scale := _scales(rows)) is None:
            continue
        scale = scale.reshape(shape)
        counts, others = np.rint(values / scale), tuple(set(range(values.ndim)) - set(kept))
        low, high = (extreme(counts, others, keepdims=True) for extreme in (np.min, np.max))
        if (high - low).max() <= 255:
            zero_point = np.clip(0, -128 - low, 127 - high).clip(-128, 127).astype(INT8)
            steps = counts + zero_point
            if steps.min() >= -128 and steps.max() <= 127:
                return Grid(steps.astype(INT8), scale, zero_point)
    return None


def _scales(rows: Array) -> Array | None:
    """For each row, a step of which all its elements are multiples. The largest is at most 255."""
    sizes = np.abs(rows)
    peak = sizes.max(1, keepdims=True)
    peak[peak == 0] = 1
    probes, scale = np.sort(sizes[:, :256], 1)[:, -8:], np.zeros_like(peak)
    waiting = np.arange(len(rows))
    for count in (127, *range(1, 256)):  # first what symmetric quantisers choose
        step, found = peak / np.float32(count), waiting
        for some in (probes, sizes):
            values, unit = some[found], step[found]
            found = found[(np.abs(np.rint(values / unit) * unit - values) <= values * 1e-6).all(1)]
        scale[found], waiting = step[found], np.setdiff1d(waiting, found, assume_unique=True)
        if not waiting.size:
            return np.asarray(scale)
    return None
