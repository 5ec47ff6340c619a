"""`Layer`: a float weight that can be stored as integers, and the nodes that read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from opulate.converter.passes.int8 import is_int8_product, weight_axis
from opulate.converter.passes.operands import is_a
from opulate.converter.quantize.roles import Roles
from opulate.graph import Model, Node, Tensor
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.matmul import FullConnectionParameter
from opulate.schema.dtypes import FLOAT32, Array


@dataclass(frozen=True, eq=False)
class Layer:
    weight: Tensor
    nodes: tuple[Node, ...]
    axis: int
    """The weight's axis of output channels, or of a table's rows."""

    @property
    def channels(self) -> int:
        return self.weight.shape[self.axis]

    @property
    def depth(self) -> int:
        return self.weight.size // self.channels

    @property
    def products(self) -> list[Node]:
        """The nodes that multiply rows of their input by the weight."""
        return list(filter(is_int8_product, self.nodes))

    @property
    def groups(self) -> int:
        counts = {node.params.group if is_a(node, Conv2DParameter) else 1 for node in self.nodes}
        return counts.pop() if len(counts) == 1 else 1

    @property
    def inputs_per_group(self) -> int:
        return self.weight.shape[-1] if len(self.weight.shape) > 2 else self.depth

    def along_depth(self, per_channel: Array) -> Array:
        """A value for each channel of the input, as (groups, 1, depth)."""
        width = self.inputs_per_group
        return np.tile(per_channel.reshape(-1, 1, width), self.depth // width)

    def filters(self) -> Array:
        """The weight as (groups, channels of each, depth)."""
        values = np.moveaxis(np.asarray(self.weight.data), self.axis, 0)
        return values.reshape(self.groups, -1, self.depth)

    def as_weight(self, filters: Array) -> Array:
        """The inverse of `filters`."""
        others = (n for axis, n in enumerate(self.weight.shape) if axis != self.axis)
        return np.ascontiguousarray(np.moveaxis(filters.reshape(-1, *others), 0, self.axis))

    def rows(self, node: Node, x: Array, most: int) -> Array:
        """Up to so many of the rows that meet the filters, as (groups, rows, depth)."""
        if is_a(node, Conv2DParameter):
            sliding = node.params.sliding(x.shape, self.weight.shape)
            rows = sliding.patches(sliding.with_border(x))
            rows = rows.reshape(*rows.shape[:-1], self.groups, -1)
            places = rows.shape[:3]
        else:
            rows = x.reshape(-1, 1, self.depth)
            places = rows.shape[:1]
        count = math.prod(places)
        chosen = np.random.default_rng(count).permutation(count)[:most]
        rows = np.moveaxis(rows[np.unravel_index(chosen, places)], -2, 0)
        return rows.reshape(self.groups, len(chosen), self.depth)


def layers_of(
    model: Model,
    skip: Collection[str],
    axis_of: Callable[[Node, int], int | None] | None = None,
    *,
    is_for_int8: bool = False,
) -> Iterator[Layer]:
    """The weights that no node in `skip` reads, and on whose axis of channels all readers agree."""
    for weight, uses in Roles(model, is_for_int8=is_for_int8).weights():
        axes = {None if n.name in skip else (axis_of or _axis_of)(n, at) for n, at in uses}
        if (axis := axes.pop()) is None or axes or not weight.size:
            continue
        if np.isfinite(np.asarray(weight.data)).all():
            yield Layer(weight, tuple(node for node, _ in uses), axis)


def _axis_of(node: Node, position: int) -> int | None:
    return weight_axis(node) if position == node.params.weight_input else None


def bias_of(node: Node) -> Array:
    """The bias of a product, which is 0 if it has none."""
    return np.asarray(node.inputs[2].data, FLOAT32).ravel() if node.inputs[2:] else np.zeros(1)


def set_bias(node: Node, bias: Array) -> None:
    name = node.inputs[2].name if node.inputs[2:] else f"{node.name}_bias"
    node.inputs[2:] = [Tensor.constant(bias.astype(FLOAT32), name)]
    if is_a(node, FullConnectionParameter):
        node.update(has_bias=True)
