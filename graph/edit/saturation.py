"""Whether a new value for a constant keeps an int8 model within its calibrated ranges."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor, has_scale
from opulate.schema.dtypes import Array

_STEPS_OF_SLACK = 2
_BOUNDS = {"NO_ACTIVATION": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6)}


def may_saturate(
    model: Structure, constant: Tensor, new: Array, real_values: Callable[[Tensor], Array]
) -> Tensor | None:
    """A computed tensor with a fixed scale, which `new` in place of `constant` may outgrow."""
    changed: set[Tensor] = set()
    for node in model.nodes:
        is_affected = not changed.isdisjoint(node.inputs) or (
            constant in node.inputs and not _stays_in_range(node, constant, new, real_values)
        )
        if is_affected:
            # A call hands its arguments to tensors of any subgraph.
            reached = model.tensors if node.params.called_subgraphs() else node.outputs
            if scaled := [t for t in reached if has_scale(t) and not t.is_constant]:
                return scaled[0]
            changed.update(node.outputs)
    return None


def _stays_in_range(
    node: Node, constant: Tensor, new: Array, real_values: Callable[[Tensor], Array]
) -> bool:
    """Whether `node` is an int8 product whose results still fit, on all inputs where they did.

    Each new channel is a multiple of the old one, whose range is known, plus a rest.
    """
    activation = _BOUNDS.get(getattr(node.params, "activation_type", "NO_ACTIVATION"))
    if node.params.weight_input != 1 or activation is None or len(node.inputs) not in (2, 3):
        return False
    (x, weight, *biases), y = node.inputs, node.outputs[0]
    if x.is_constant or not all(t.is_constant for t in (weight, *biases)):
        return False
    if not all(has_scale(t) and len(t.quant) == 1 for t in (x, y)):
        return False
    axis = node.params.channel_axis(1, weight.shape, []) if weight.ndim > 1 else 0
    if any(bias.size != weight.shape[axis] for bias in biases):
        return False

    def layer(values_of: Callable[[Tensor], Array]) -> tuple[Array, Array]:
        rows = np.moveaxis(values_of(weight), axis, 0).reshape(weight.shape[axis], -1)
        bias = values_of(biases[0]).ravel() if biases else np.zeros(len(rows))
        return rows.astype(np.float64), bias.astype(np.float64)

    old_rows, old_bias = layer(real_values)
    rows, bias = layer(lambda tensor: new if tensor is constant else real_values(tensor))
    (low, high), slack = _range_of(y), _STEPS_OF_SLACK * y.quant[0].scale
    # Where the activation cuts the results off, their range says nothing of the sums.
    low = -np.inf if low <= activation[0] + slack else low
    high = np.inf if high >= activation[1] - slack else high
    old_sums = _reach(old_rows, x).clip(low - old_bias, high - old_bias)
    norms = (old_rows * old_rows).sum(1)
    factors = (old_rows * rows).sum(1) / np.where(norms, norms, 1)
    sums = np.sort(factors * old_sums, axis=0) + _reach(rows - factors[:, None] * old_rows, x)
    least, most = sums.clip(*_reach(rows, x)) + bias
    return bool((least >= low - slack).all() and (most <= high + slack).all())


def _range_of(tensor: Tensor) -> Array:
    integers, entry = np.iinfo(tensor.dtype), tensor.quant[0]
    return np.array(
        [(end - entry.zero_point) * entry.scale for end in (integers.min, integers.max)]
    )


def _reach(rows: Array, x: Tensor) -> Array:
    """The least and the largest product of each row with values that `x` can hold."""
    low, high = _range_of(x)
    positive, negative = rows.clip(0, None).sum(1), rows.clip(None, 0).sum(1)
    return np.array([positive * low + negative * high, positive * high + negative * low])
