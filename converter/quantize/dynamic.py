"""Dynamic quantisation: int8 weights, and products that round their inputs as they run."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from opulate.converter.device import broken_rules, keep_portable
from opulate.converter.emit.weights import DYNAMIC
from opulate.converter.hints import proven_hints
from opulate.converter.passes.int8 import is_matrix_product, lower_to_int8, weight_axis
from opulate.converter.passes.operands import is_a
from opulate.converter.passes.storage import store_narrowly, weight_positions
from opulate.converter.quantize.roles import Roles
from opulate.converter.quantize.scales import float_copy, has_short_channels
from opulate.graph import Model, Node, Tensor
from opulate.graph.quantization import float_values, symmetric
from opulate.graph.variables import sparing_variables
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.recurrent import LSTMParameter


@sparing_variables
def quantize_dynamic(
    model: Model,
    *,
    per_channel: bool = True,
    min_size: int = 256,
    min_channels: int = 1,
    skip: Collection[str] = (),
) -> Model:
    """A copy whose matrix products compute in int8, on a range that each run measures.

    It needs no samples. Embeddings, convolutions and LSTMs get int8 weights and compute in float.
    Weights stay float as they do in `quantize_weights`.
    """
    original, model = model, float_copy(model, skip)
    for tensor, uses in Roles(model).weights():
        values, axes = tensor.data, {_axis(node, at) for node, at in uses}
        assert values is not None
        if (axis := axes.pop()) is None or axes or any(node.name in skip for node, _ in uses):
            continue
        if values.size < max(min_size, 1) or values.shape[axis] < min_channels:
            continue
        if not np.isfinite(values).all():
            continue
        is_shared = not per_channel or has_short_channels(values, axis, 8)
        steps, entries = symmetric(values, None if is_shared else axis)
        tensor.data = float_values(Tensor.of(steps, quant=entries), axis, dequantize=True)
        tensor.quant = entries
        for node, _ in uses:
            is_product = is_matrix_product(node) and not is_a(node, Conv2DParameter)
            if is_product or (is_a(node, GatherParameter) and not is_shared):
                node.quant_type = DYNAMIC
    with proven_hints(model) as inference:
        lower_to_int8(model, inference)
    store_narrowly(model, halves=False)
    keep_portable(model, broken_rules(original))
    return model


def _axis(node: Node, position: int) -> int | None:
    if position not in weight_positions(node):
        return None
    return 1 if is_a(node, LSTMParameter) else weight_axis(node)
