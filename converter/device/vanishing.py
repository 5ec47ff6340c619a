"""`Vanishing`: the extents that count what a mask or NMS selects, and so may turn out to be 0."""

from __future__ import annotations

from opulate.base.dims import Dim, bounds_of, is_same, symbols_in
from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.inference import Inference


class Vanishing:
    def __init__(self, model: Model, inference: Inference) -> None:
        self._inference = inference
        self._counts: list[int] = []
        scattered = {n.outputs[0] for n in model.nodes if n.op == "ScatterNdUpdate"}
        for node in model.nodes:
            # The second is how a Where is written for a phone.
            selects = _selects(node) or (node.op == "StridedSlice" and node.inputs[0] in scattered)
            if selects or (self._counts and any(map(self.axes, node.inputs))):
                self._follow(node)

    def axes(self, tensor: Tensor) -> list[int]:
        """The axes along which `tensor` may be empty."""
        shape = self._inference.spec(tensor).shape if self._counts else ()
        return [axis for axis, extent in enumerate(shape) if _is_among(extent, self._counts)]

    def _follow(self, node: Node) -> None:
        """An extent that is new in the outputs, depends on data and has no floor is a count too."""
        spec = self._inference.spec
        given = [extent for x in node.inputs for extent in spec(x).shape]
        for extent in (extent for y in node.outputs for extent in spec(y).shape):
            may_vanish = bounds_of(extent)[0] <= 0 and not all(symbols_in(extent))
            if may_vanish and not _is_among(extent, given + self._counts):
                self._counts.append(extent)


def _selects(node: Node) -> bool:
    is_lone_where = node.op == "Where" and len(node.inputs) == 1
    return is_lone_where or node.op in ("NonZero", "NonMaxSuppression")


def _is_among(extent: int, others: list[int]) -> bool:
    return isinstance(extent, Dim) and any(is_same([extent], [other]) for other in others)
