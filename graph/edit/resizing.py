"""Refusing other input shapes for a model that has the old extents built in.

The converter pins the extents that it folds in. An exporter, or another converter, leaves no such
mark, so the nodes are also searched for the usual signs of one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opulate.base.dims import evaluate, symbols_in
from opulate.base.errors import InputError
from opulate.graph.infer.inference import Inference
from opulate.graph.marks import is_pinned
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.registry import TensorSpec
from opulate.schema.dtypes import Shape

WAY_ON = "convert the source again with the shape that you need, or with -1 for any (--shape)"

_ANY_EXTENT = 55440
"""Stands for an open extent. Every small number divides it."""
_PADS = {"Conv2DFusion": "pad_list", "MaxPoolFusion": "pad", "AvgPoolFusion": "pad"}


def require_unpinned(name: str, tensor: Tensor, shape: Shape) -> None:
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=False)):
        if old not in (-1, new) and is_pinned(tensor, axis):
            raise InputError(
                f"input {name!r} cannot become {list(shape)}: the model was converted for an "
                f"extent of {old} on axis {axis}, and has that built in; {WAY_ON}"
            )


def require_no_built_in_extent(
    before: Inference, after: Inference, batches: Collection[Tensor]
) -> None:
    """Compare a model at the old and the new shapes. `batches` are the inputs with a new batch."""
    growths = {_growth(before.specs[x], after.specs[x]) for x in batches}
    for node, site in after.sites.items():
        if not node.inputs or not node.outputs or node not in before.sites:
            continue
        (x, *_), (y, *_) = before.sites[node].inputs, before.sites[node].outputs
        pairs = enumerate(zip(_numbers(x), _numbers(site.inputs[0]), strict=False))
        changed = {axis: new for axis, (old, new) in pairs if old != new}
        if node.op == "Reshape" and _growth(y, site.outputs[0]) in growths:
            changed.pop(0, None)  # it does make more samples of more
        if changed and all(tensor.is_constant for tensor in node.inputs[1:]):
            for axis, sign in _signs(node, _numbers(x), _numbers(y), changed):
                raise InputError(
                    f"{node} {sign}, as if written for the old extent of {x.shape[axis]} on its "
                    f"axis {axis}; {WAY_ON}"
                )


def _numbers(spec: TensorSpec) -> Shape:
    return tuple(evaluate(n, dict.fromkeys(symbols_in(n), _ANY_EXTENT)) for n in spec.shape)


def _growth(old: TensorSpec, new: TensorSpec) -> float:
    """The factor by which axis 0 has grown."""
    return math.prod(_numbers(new)[:1]) / max(math.prod(_numbers(old)[:1]), 1)


def _operand(node: Node, position: int) -> list[Any]:
    data = node.inputs[position].data if position < len(node.inputs) else None
    return [] if data is None else list(data.ravel().tolist())


def _signs(
    node: Node[Any], x: Shape, y: Shape, changed: Mapping[int, int]
) -> Iterator[tuple[int, str]]:
    """The changed axes that `node` seems to be written for. `x` and `y` are the old shapes."""
    for axis, new in changed.items():
        old, is_spatial = x[axis], axis in (1, 2)
        if node.op == "Reshape" and not _is_absorbed(axis, x, y, _operand(node, 1)):
            yield axis, f"regroups the elements as {_operand(node, 1)}"
        elif node.op == "Gather" and _operand(node, 2)[0] % len(x) == axis:
            if old > 1 and old - 1 in _operand(node, 1):
                yield axis, f"takes index {old - 1}, which was the last"
        elif node.op in ("StridedSlice", "SliceFusion"):
            if (end := _ends(node, len(x)).get(axis, 0)) > 1 and old - end in (0, 1):
                yield axis, f"ends its slice at {end}"
        elif node.op == "Resize" and is_spatial and not _is_by_factors(node):
            if min(old, y[axis]) and max(old, y[axis]) % min(old, y[axis]) == 0:
                yield axis, f"resizes to a fixed {y[axis]}"
        elif node.op in _PADS and is_spatial and node.params.pad_mode == "PAD":
            attrs = node.primitive.attrs
            pads = list(attrs.get(_PADS[node.op]) or ())[2 * axis - 2 : 2 * axis]
            stride = (attrs.get("stride") or attrs.get("strides") or (1, 1))[-2:][axis - 1]
            if len(set(pads)) > 1 and stride > 1 and (new == _ANY_EXTENT or (new - old) % stride):
                yield axis, f"pads unevenly, by {pads}, for a stride of {stride}"


def _is_absorbed(axis: int, x: Shape, y: Shape, target: list[int]) -> bool:
    """Whether a Reshape copies that axis, or its -1 stands where the axis starts."""
    if target[axis : axis + 1] == [0]:
        return True
    if -1 not in target or len(target) != len(y):
        return False
    free, start = target.index(-1), math.prod(x[:axis])
    first, last = math.prod(y[:free]), math.prod(y[: free + 1])
    return first <= start < last or (start == last and x[axis] == 1)


def _ends(node: Node[Any], rank: int) -> dict[int, int]:
    """Where a slice ends along each axis, if it counts that from the front."""
    starts, ends, params = _operand(node, 1), _operand(node, 2), node.params
    if node.op == "SliceFusion":
        axes = params.axes
        ends = [a + n if min(a, n) >= 0 else -1 for a, n in zip(starts, ends, strict=False)]
    elif params.ellipsis_mask or params.new_axis_mask:
        return {}
    else:
        axes = _operand(node, 3) if len(node.inputs) == 5 else ()
        ends = [-1 if params.end_mask >> at & 1 else end for at, end in enumerate(ends)]
    return {axis % rank: end for axis, end in zip(axes or range(rank), ends, strict=False)}


def _is_by_factors(node: Node) -> bool:
    return len(node.inputs) > 1 and (node.inputs[1].dtype.kind == "f" or node.inputs[1].size == 1)
