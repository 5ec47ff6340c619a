"""`If` and `While`: nodes that hold subgraphs, which are called their regions.

A .ms file has neither. Importers make them, `raising` recovers them from a file, and the converter
flattens them to tail calls only when it writes one. A region may read any tensor that is computed
before its node. Those *captured* tensors end the node's `inputs`, so that code which knows nothing
of regions still sees all that the node needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.registry import OpParameter, Primitive
from opulate.schema.dtypes import INT32

Bound: TypeAlias = tuple[Tensor, Tensor]
"""A start and a stop, between which a loop counts in steps of one."""


class _Pure(OpParameter):
    is_foldable = False


class _Effectful(_Pure):
    has_side_effects = True


class ControlNode(Node):
    def __init__(
        self,
        name: str,
        operands: Sequence[Tensor],
        regions: Sequence[Subgraph],
        outputs: Iterable[Tensor],
    ) -> None:
        super().__init__(Primitive("Depend", {}), operands, outputs, name=name)
        self.regions, self._operand_count = list(regions), len(operands)
        self.capture()

    @property
    def op(self) -> str:
        return type(self).__name__

    @property  # type: ignore[misc]
    def params(self) -> OpParameter:
        return self._params

    @property
    def operands(self) -> list[Tensor]:
        return self.inputs[: self._operand_count]

    def capture(self) -> None:
        """Bring `inputs` up to date after a change to the regions."""
        captured = (tensor for region in self.regions for tensor in captured_by(region))
        self.inputs = [*self.operands, *dict.fromkeys(captured)]
        inner = (node.params for region in self.regions for node in region.nodes)
        self._params = _Effectful() if any(p.has_side_effects for p in inner) else _Pure()


class If(ControlNode):
    """The outputs of the first region if the one operand is true, and otherwise of the second."""


class While(ControlNode):
    """`while condition(*state): *state, *items = body(*state)`. Both regions take the same inputs.

    The operands are the first state, and then a least length for each stack. The outputs are the
    last state, and then the stacks: each has one item an iteration, and zeros up to that length.
    """

    @property
    def condition(self) -> Subgraph:
        return self.regions[0]

    @property
    def body(self) -> Subgraph:
        return self.regions[1]

    @property
    def state(self) -> list[Tensor]:
        return self.body.inputs

    def counters(self) -> dict[Tensor, tuple[Tensor, int]]:
        """The first value and the step of each part of the state that only counts."""
        writers, counters = writers_of(self.body.nodes), {}
        for old, first, new in zip(self.state, self.operands, self.body.outputs, strict=False):
            node = writers.get(new)
            if not node or node.op not in ("AddFusion", "SubFusion") or node.inputs[0] is not old:
                continue
            step = constant_number(node.inputs[1])
            is_plain = getattr(node.params, "activation_type", None) == "NO_ACTIVATION"
            if step and is_plain and node.inputs[1].dtype == INT32:
                counters[old] = first, step if node.op == "AddFusion" else -step
        return counters

    def indices(self) -> list[Tensor]:
        """The parts of the state that are the number of the iteration."""
        counters = self.counters().items()
        return [x for x, (first, step) in counters if (constant_number(first), step) == (0, 1)]

    def bounds(self) -> list[Bound] | None:
        """If the loop runs until the first of some counters reaches its stop, their bounds."""
        counters, writers = self.counters(), writers_of(self.condition.nodes)
        bounds, pending = list[Bound](), list(self.condition.outputs)
        while pending:
            node = writers.get(test := pending.pop())
            if node and node.op == "LogicalAnd":
                pending += node.inputs
            elif node and node.op == "Less":
                (start, up), (stop, down) = (counters.get(x, (x, 0)) for x in node.inputs)
                if up - down != 1 or any(x in writers or x in self.state for x in (start, stop)):
                    return None
                bounds.append((start, stop))
            elif not constant_number(test):
                return None
        return bounds or None


def captured_by(region: Subgraph) -> list[Tensor]:
    """The computed tensors that `region` takes from around it."""
    own = {*region.inputs, *(tensor for node in region.nodes for tensor in node.outputs)}
    read = dict.fromkeys([*(x for node in region.nodes for x in node.inputs), *region.outputs])
    return [tensor for tensor in read if tensor not in own and not tensor.is_constant]


def regions_in(nodes: Iterable[Node]) -> Iterator[Subgraph]:
    """The regions of `nodes` at any depth, each before those inside it."""
    for node in nodes:
        for region in node.regions if isinstance(node, ControlNode) else ():
            yield region
            yield from regions_in(region.nodes)


def is_structured(model: Structure) -> bool:
    """Whether the model has control nodes. Its subgraphs after the first are then their regions."""
    return any(isinstance(node, ControlNode) for node in model.subgraphs[0].nodes)


def list_regions(model: Structure) -> None:
    """Bring a structured model's subgraphs, and what its nodes capture, up to date."""
    main = model.subgraphs[0]
    model.subgraphs = [main, *regions_in(main.nodes)]
    for node in (node for graph in reversed(model.subgraphs) for node in graph.nodes):
        if isinstance(node, ControlNode):
            node.capture()


def substitute(graph: Subgraph, replacements: Mapping[Tensor, Tensor]) -> None:
    """Have `graph`, and the regions inside it, read and return other tensors."""
    graph.outputs = [replacements.get(tensor, tensor) for tensor in graph.outputs]
    for node in graph.nodes:
        node.inputs = [replacements.get(tensor, tensor) for tensor in node.inputs]
        if isinstance(node, ControlNode):
            for region in node.regions:
                substitute(region, replacements)
            node.capture()


def writers_of(nodes: Iterable[Node]) -> dict[Tensor, Node]:
    return {tensor: node for node in nodes for tensor in node.outputs}


def constant_number(tensor: Tensor) -> int | None:
    """The value of a constant that is one whole number or one bool."""
    is_number = tensor.size == 1 and tensor.dtype.kind in "biu" and not tensor.quant
    return int(tensor.data.item()) if is_number and tensor.data is not None else None
