"""`Degrees`: what becomes of a node's result when its inputs are scaled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from opulate.graph import Node

Term: TypeAlias = Mapping[int, float]
"""The inputs of which one part of a result is a product, by position, and the power of each."""


class Degrees(NamedTuple):
    """A node computes its result times `s` if each of its terms is times `s`.

    An input that is named in neither field has to keep its true values.
    """

    terms: Sequence[Term] = ()
    cancelled: Term = MappingProxyType({})
    """The inputs whose common scale has no effect, and the power of it that each takes."""

    def scales(self, position: int) -> bool:
        return position in self.cancelled or any(position in term for term in self.terms)


def _alike(positions: Iterable[int]) -> Degrees:
    return Degrees([{position: 1} for position in positions])


_FIRST = _alike([0])
_PRODUCT = Degrees([{0: 1, 1: 1}, {2: 1}])
_QUOTIENT = Degrees([{0: 1, 1: -1}])
_NORM = Degrees([{1: 1}, {2: 1}], {0: 1})

_BY_OP = {
    op: degrees
    for ops, degrees in [
        ("Abs Neg AvgPoolFusion MaxPoolFusion LeakyRelu PReLUFusion Resize", _FIRST),
        ("CumSum TopKFusion Tril Triu", _FIRST),
        ("AddFusion SubFusion BiasAdd Maximum Minimum", _alike([0, 1])),
        ("MulFusion ScaleFusion MatMulFusion FullConnection", _PRODUCT),
        ("Conv2DFusion Conv2dTransposeFusion", _PRODUCT),
        ("DivFusion RealDiv", _QUOTIENT),
        ("Square", Degrees([{0: 2}])),
        ("Sqrt", Degrees([{0: 0.5}])),
        ("Rsqrt", Degrees([{0: -0.5}])),
        ("Reciprocal", Degrees([{0: -1}])),
        ("LayerNormFusion InstanceNorm GroupNormFusion", _NORM),
        ("BatchNorm", Degrees([], {0: 1, 1: 1, 2: 2})),
        ("FusedBatchNorm", _NORM._replace(cancelled={0: 1, 3: 1, 4: 2})),
        ("Shape Size Rank ZerosLike OnesLike ArgMaxFusion ArgMinFusion", Degrees([], {0: 1})),
        ("Equal NotEqual Less LessEqual Greater GreaterEqual", Degrees([], {0: 1, 1: 1})),
    ]
    for op in ops.split()
}


def degrees_of(node: Node) -> Degrees | None:
    """None if the node needs the true values of all its inputs, as a sigmoid does."""
    degrees, count = _unbounded_degrees(node), len(node.inputs)
    if degrees is None or (degrees.cancelled and len(node.outputs) > 1):
        return None
    terms = [term for term in degrees.terms if max(term) < count]
    if is_clipped(node) and not all(has_weight(node, term) for term in terms):
        return None
    return degrees._replace(terms=terms)


def is_clipped(node: Node) -> bool:
    """Whether a fused activation needs the true result, though the inputs may be scaled."""
    return getattr(node.params, "activation_type", None) == "RELU6"


def has_weight(node: Node, term: Term) -> bool:
    """Whether the term has a constant, which can take up any scale."""
    return any(node.inputs[position].is_constant for position in term)


def _unbounded_degrees(node: Node) -> Degrees | None:
    attrs, count = dict(node.params), len(node.inputs)
    match node.op:
        case _ if node.params.only_moves or (node.op == "Where" and count == 3):
            return _alike(node.params.data_inputs(count))
        case "AddN":
            return _alike(range(count))
        case "Eltwise" if attrs["mode"] == "PROD":
            return Degrees([dict.fromkeys(range(count), 1)])
        case "Eltwise":
            return _alike(range(count))
        case "Activation":
            return _FIRST if attrs["activation_type"] in ("RELU", "LEAKY_RELU", "ABS") else None
        case "PadFusion":
            return _alike([0, 2])
        case "ReduceFusion" if attrs["mode"] == "ReduceSumSquare":
            return _BY_OP["Square"]
        case "ReduceFusion":
            return None if attrs["mode"] in ("ReduceProd", "ReduceAll") else _FIRST
        case "PowFusion":
            exponent = node.inputs[1].data
            if exponent is None or exponent.size != 1 or attrs["shift"]:
                return None
            return Degrees([{0: exponent.item()}]) if abs(exponent.item()) in (0.5, 1, 2) else None
        case "ArgMaxFusion" | "ArgMinFusion" if attrs["out_max_value"]:
            return _FIRST
    return _BY_OP.get(node.op)
