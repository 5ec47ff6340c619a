"""A training graph as a function: from a batch and the variables to the loss and their next values.

Nothing is written in place. So folding, packing and the memory plan see inputs and outputs like any
others, and a step that fails has changed nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter

from opulate.base.errors import UnsupportedError, located
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import Emitter, real_type
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.graph.variables import has_training_mode, is_optimizer, variables
from opulate.schema.dtypes import UNRANKED
from opulate.training.parts import keep_only


def as_inputs(model: Model, state: Sequence[Tensor]) -> None:
    """Turn these stored tensors into the model's last inputs."""
    for tensor in state:
        tensor.dtype = real_type(tensor)
        tensor.stored, tensor.quant = None, ()
    model.inputs.extend(state)


def step_function(model: Model, loss: Tensor, state: Sequence[Tensor], key: Tensor) -> bool:
    """Change `model` in place, and return whether it draws random numbers.

    Its inputs end with `state` and `key`. Its outputs are the loss, a number that is finite if all
    the variables are, and the variables.
    """
    written, order = variables(model), _device_order(model.nodes)
    as_inputs(model, state)
    model.inputs.append(key)
    step = _Step(model, written)
    with model.limits.in_force(), step.graph.active():
        for index, node in enumerate(order):
            with located(node):
                step.add(node, key, index)
        step.graph.label = "the sum of the variables"
        results = [step.latest.get(tensor, tensor) for tensor in written]
        totals = [step.total(y) for y in results if y.dtype.kind == "f"]
        check = sum(totals[1:], start=totals[0]) if totals else Tensor.constant([0.0])
    model.subgraphs[0].nodes = step.graph.steps
    outputs = [step.results.get(loss, loss), check, *results]
    keep_only(model, outputs, lambda node: node.params.has_side_effects)
    return any(key in node.inputs for node in model.nodes)


class _Step:
    def __init__(self, model: Model, written: Sequence[Tensor]) -> None:
        self.graph = Emitter(Inference(Constants(model.version, decodes_weights=False)))
        for tensor in model.inputs:
            self.graph.input(tensor)
        self.written = set(written)
        self.results: dict[Tensor, Tensor] = {}
        """What stands for the outputs of nodes in their training mode."""
        self.latest: dict[Tensor, Tensor] = {}
        self.totals: dict[Tensor, Tensor] = {}
        self.optimisers: dict[Tensor, Node] = {}
        """For each variable, the optimiser that gave it its latest value."""
        self.awaited: dict[Tensor, frozenset[Node]] = {}
        """For each tensor, the optimisers whose outputs it depends on."""

    def add(self, node: Node, key: Tensor, index: int) -> None:
        graph, params, targets = self.graph, node.params, list(node.inputs)
        awaited = frozenset[Node]().union(*(self.awaited.get(x, ()) for x in targets))
        is_optimiser = is_optimizer(node)
        self.awaited |= dict.fromkeys(node.outputs, awaited | {node} if is_optimiser else awaited)
        node.inputs = [
            self._value(x, awaited, is_written=at in params.variable_inputs)
            for at, x in enumerate(targets)
        ]
        graph.label, running = node.name, [targets[at] for at in params.running_inputs]
        # A layer whose weights are frozen keeps its statistics too.
        if has_training_mode(node) and not any(x.is_constant for x in running):
            results = params.in_training(
                graph, node.inputs, graph.add("Concat", key, [index], axis=0)
            )
            if results is not None:
                self.results.update(zip(node.outputs, results, strict=False))
                self.latest.update(zip(running[::-1], results[::-1], strict=False))
                return
        updated = [targets[at] for at in params.variable_inputs]
        if strays := [x for x in updated if x not in self.written]:
            raise UnsupportedError(f"it writes to {strays[0]}, which the file does not store")
        node.outputs += [Tensor("", UNRANKED, x.dtype) for x in updated[len(node.outputs) :]]
        graph.insert(node, folds=False)
        for variable, value in zip(updated, node.outputs, strict=False):
            self.latest[variable] = value
            if value.dtype.kind == "f":
                self.total(value)  # now, while it is in the cache
            self.optimisers.pop(variable, None)
            self.optimisers |= {variable: node} if is_optimiser else {}

    def _value(self, x: Tensor, awaited: frozenset[Node], *, is_written: bool) -> Tensor:
        """No gradient is taken at a weight that its optimiser has already moved."""
        is_early = not is_written and x in self.optimisers and self.optimisers[x] not in awaited
        return x if is_early else self.latest.get(x) or self.results.get(x, x)

    def total(self, x: Tensor) -> Tensor:
        if x not in self.totals:
            flat = self.graph.add("Reshape", x, [-1])
            total = self.graph.add("ReduceFusion", flat, [0], mode="ReduceSum", keep_dims=True)
            self.totals[x] = total
        return self.totals[x]


def _device_order(nodes: Sequence[Node]) -> list[Node]:
    """Breadth first, as on a device: each node as early as its inputs allow."""
    producers = {y: node for node in nodes for y in node.outputs}
    rewriters = {
        x: node
        for node in nodes
        for at in node.params.running_inputs
        if (x := node.inputs[at]) in producers
    }
    sorter: TopologicalSorter[Node] = TopologicalSorter(dict.fromkeys(nodes, ()))
    for node in nodes:
        earlier = (found.get(x) for x in node.inputs for found in (producers, rewriters))
        sorter.add(node, *dict.fromkeys(n for n in earlier if n and n is not node))
    return list(sorter.static_order())
