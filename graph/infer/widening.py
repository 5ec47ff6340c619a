"""Following a narrow weight through the nodes of a file that widen it, without widening it.

A file that every runtime loads cannot mark such a weight on the node that uses it. It has a
QuantDTypeCast instead, and then nodes for the zero points, the scales and the final shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opulate.graph.node import Node
from opulate.graph.quantization import codes_of
from opulate.registry import Site, TensorSpec
from opulate.registry.encoding import EncodedSpec, Encoding
from opulate.schema.dtypes import FLOAT32, INT8

WORTH_ENCODING = 1 << 15
"""Elements."""
_LEAST_BLOCK = 8


def encoding_after(node: Node, site: Site, outputs: Sequence[TensorSpec] | None) -> Encoding | None:
    """The encoding of the result of `node`, if that only widens, rescales or moves a weight."""
    if not outputs or len(outputs) > 1 or outputs[0].dtype != FLOAT32:
        return None
    if not site.inputs or not all(spec.is_constant for spec in site.inputs):
        return None
    x, *others = site.inputs
    if node.op == "QuantDTypeCast" and x.quant and x.quant.axis is None and not others:
        if x.dtype == INT8 and x.size > WORTH_ENCODING and node.inputs[0].is_constant:
            return codes_of(node.inputs[0]).scaled(x.quant.scale, x.quant.zero_point)
    elif isinstance(x, EncodedSpec):
        if site.params.only_reshapes:
            return x.encoding.reshaped(outputs[0].shape)
        # The parameters are of another class where a session emulates float16.
        if node.op == "Transpose" and hasattr(site.params, "axes"):
            return x.encoding.transposed(site.params.axes(*site.inputs))
        if node.op in ("MulFusion", "SubFusion") and outputs[0].shape == x.shape:
            return _rescaled(site, x.encoding, others[0])
    return None


def _rescaled(site: Site, old: Encoding, operand: TensorSpec) -> Encoding | None:
    is_plain = getattr(site.params, "activation_type", None) == "NO_ACTIVATION"
    if not (
        is_plain
        and operand.dtype == FLOAT32
        and old.bits < 16
        and old.broadcasts
        and old.scales.all()
    ):
        return None
    if site.op == "MulFusion":
        is_first = old.scales.size == 1 and old.scales.item() == 1
        scales = operand.value if is_first else old.scales * operand.value
        new = old.scaled(scales, old.zero_points)
    else:
        zero_points = old.zero_points + operand.value / old.scales
        new = old.scaled(old.scales, zero_points)
    return new if new.scales.size * _LEAST_BLOCK <= math.prod(new.shape) else None
