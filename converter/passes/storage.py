"""Storing float weights in the 4, 8 or 16 bits that their source had, and the way back.

Transposing, joining and padding gates all lose a weight's scales. So those are found again from
its values, and a weight is stored as integers only if they give back every one of them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.weights import widened
from opulate.converter.hints import proven_hints
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.converter.passes.operands import is_a, is_quantized
from opulate.graph import Model, Node, QuantParam, Tensor
from opulate.graph.quantization import float_values
from opulate.graph.tensor import has_scale
from opulate.graph.weights.storage import Stored
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.kernels.operators.recurrent import LSTMParameter
from opulate.registry import Primitive
from opulate.schema.dtypes import FLOAT32, INT8, Array

_FEWEST_ELEMENTS = 512
"""A smaller weight saves less than its nodes take."""
_BYTES_PER_NODE = 250
_BLOCK_SIZES = 256, 128, 64, 32, 16


class Grid(NamedTuple):
    """Values as (steps - zero_point) * scale. The last two broadcast against the first."""

    steps: Array
    scale: Array
    zero_point: Array


def store_narrowly(model: Model, *, halves: bool, only: Collection[Tensor] | None = None) -> None:
    """Store, in place and without loss, each weight as int8, or else as float16 if it `halves`."""
    if not any(map(_is_large, model.tensors)):
        return
    with proven_hints(model) as inference:
        for editor in editors(model, inference):
            editor.sweep(_Narrowing(only))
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
    return Floated(model, halves=False).model


class Floated:
    """A copy of a model with its narrow weights as float32 constants, and the way back."""

    def __init__(self, model: Model, *, halves: bool = True) -> None:
        self.model = model.copy()
        self._origins: dict[Stored | None, Node | Tensor] = {}
        """For the bytes of each new constant, the node that computed it, or its float16 form."""
        if any(map(_widens, model.nodes)):
            with proven_hints(self.model) as inference:
                for editor in editors(self.model, inference):
                    editor.sweep(self._as_constant)
        for tensor in self.model.tensors if halves else ():
            if tensor.is_constant and tensor.dtype == np.float16 and not tensor.quant:
                half = copy.copy(tensor)
                tensor.data = np.asarray(tensor.data, FLOAT32)
                self._origins[tensor.stored] = half
        self.narrow = {x for x in self.model.tensors if x.stored in self._origins}

    def _as_constant(self, editor: Editor, node: Node) -> Replacement:
        if _widens(node):
            results = [Tensor.of(float_values(node.inputs[0], None, dequantize=True))]
        elif len(node.outputs) == 1 and all(x.is_constant for x in node.inputs):
            if not any(x.stored in self._origins for x in node.inputs):
                return None
            results = editor.fold(node) or []
        else:
            return None
        for result in results:
            self._origins[result.stored] = node.reading(node.inputs)
        return results or None

    def bits(self, weight: Tensor) -> float:
        """What the original model spends on each element of a constant."""
        return 8 * self._bytes(weight) / weight.size

    def _bytes(self, x: Tensor) -> int:
        origin = self._origins.get(x.stored, x)
        if isinstance(origin, Tensor):
            return origin.stored.raw.size if origin.stored else 0
        return _BYTES_PER_NODE + sum(map(self._bytes, origin.inputs))

    def restore(self, model: Model) -> None:
        """Make narrow again the weights that `model`, a later copy, still has unchanged."""
        for graph in model.subgraphs:
            known: dict[Stored | None, Tensor] = {
                x.stored: x for node in graph.nodes for x in node.inputs if x.stored
            }
            graph.nodes = [n for node in graph.nodes for n in (*self._restoring(node, known), node)]

    def _restoring(self, reader: Node, known: dict[Stored | None, Tensor]) -> Iterator[Node]:
        for x in reader.inputs:
            origin = self._origins.get(x.stored)
            if isinstance(origin, Tensor):
                x.dtype, x.stored, x._wire = origin.dtype, origin.stored, dict(origin._wire)
            elif origin:
                node = origin.reading(
                    known.setdefault(t.stored, copy.copy(t)) for t in origin.inputs
                )
                node.outputs, x.stored, x._wire = [x], None, {}
                yield from (*self._restoring(node, known), node)


def _widens(node: Node) -> bool:
    is_cast = is_a(node, QuantDTypeCastParameter) and node.outputs[0].dtype == FLOAT32
    x, *others = node.inputs if is_cast else [None]
    return bool(x and x.is_constant and has_scale(x) and len(x.quant) == 1 and not others)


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

    def __init__(self, only: Collection[Tensor] | None) -> None:
        self.only, self.narrow = only, dict[Tensor, tuple[Tensor, bool]]()

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        inputs, primitive = list(node.inputs), node.primitive
        for at in () if is_quantized(node) else weight_positions(node):
            if at < len(inputs) and _is_large(weight := inputs[at]):
                if weight not in self.narrow:
                    is_wanted = self.only is None or weight in self.only
                    self.narrow[weight] = (
                        _narrowed(editor, weight) if is_wanted else (weight, False)
                    )
                inputs[at], is_turned = self.narrow[weight]
                if is_turned:
                    primitive = Primitive(node.op, {**primitive.attrs, "transpose_b": True})
        if inputs == node.inputs:
            return None
        kind = "QUANT_WEIGHT" if any(map(has_scale, inputs)) else node.quant_type
        twin = Node(primitive, name=node.name, quant_type=kind)
        return editor.redo(twin, inputs, like=node.outputs)


def _narrowed(editor: Editor, weight: Tensor) -> tuple[Tensor, bool]:
    """The weight from integers, and whether that is its transpose."""
    readers, values = editor.readers(weight), emit.values(weight, "a weight")
    places = [(n, at) for n in readers for at, x in enumerate(n.inputs) if x is weight]
    if any(at not in weight_positions(node) for node, at in places):
        return weight, False
    if (grid := grid_of(values)) is None:
        are_plain = all(is_a(n, MatMulParameter) and not n.params.transpose_b for n in readers)
        is_turned = are_plain and values.ndim == 2
        values = values.T if is_turned else values
        if (grid := _grid_of_blocks(values)) is None:
            return weight, False
        return widened(*grid, weight.name, values.shape), is_turned
    is_table = all(is_a(n, GatherParameter) and emit.is_all(n.inputs[2], 0) for n in readers)
    if not is_table or grid.scale.size != len(grid.scale):
        return widened(*grid, weight.name), False
    pairs = zip(grid.scale.ravel().tolist(), grid.zero_point.ravel().tolist(), strict=True)
    table = Tensor.of(grid.steps, quant=[QuantParam(*pair, inited=True) for pair in pairs])
    table.name = weight.name
    return table, False


def _grid_of_blocks(values: Array) -> Grid | None:
    """As `grid_of`, with a scale for each block of the last axis."""
    sizes = (size for size in _BLOCK_SIZES if values.shape[-1] % size == 0 and values.ndim > 1)
    blocks = (values.reshape(-1, values.shape[-1] // size, size) for size in sizes)
    return next(filter(None, (_grid_along(each, (0, 1)) for each in blocks)), None)


def grid_of(values: Array) -> Grid | None:
    """`values` as int8 with one scale, or with one for each channel, if that is what they are."""
    tried = dict.fromkeys([(), (0,), (values.ndim - 1,), tuple(range(values.ndim - 1))])
    return next(
        filter(None, (_grid_along(values, kept) for kept in tried if values.ndim > 1)), None
    )


def _grid_along(values: Array, kept: tuple[int, ...]) -> Grid | None:
    """The grid with a scale for each index of the axes `kept`. It takes 4 bits if it can."""
    shape = [n if axis in kept else 1 for axis, n in enumerate(values.shape)]
    if math.prod(shape) * 6 > values.size:
        return None  # the scales would take most of what is saved
    rows = np.moveaxis(values, kept, range(len(kept))).reshape(math.prod(shape), -1)
    if _scales(rows[:4, :256]) is None or (scale := _scales(rows)) is None:
        return None
    scale = scale.reshape(shape)
    counts, others = np.rint(values / scale), tuple(set(range(values.ndim)) - set(kept))
    low, high = (extreme(counts, others, keepdims=True) for extreme in (np.min, np.max))
    for half in 8, 128:
        zero_point = np.clip(0, -half - low, half - 1 - high).clip(-half, half - 1)
        if (low + zero_point).min() >= -half and (high + zero_point).max() < half:
            return Grid((counts + zero_point).astype(INT8), scale, zero_point.astype(INT8))
    return None


def _scales(rows: Array) -> Array | None:
    """For each row, a step of which all its elements are multiples. The largest is at most 255."""
    sizes = np.abs(rows)
    peak = sizes.max(1, keepdims=True)
    if not np.isfinite(peak).all():
        return None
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
