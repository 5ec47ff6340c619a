"""Putting the nodes of an operator's lowering in the place of its node."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from opulate.base.dims import Dim, Undecided, is_static, symbol
from opulate.base.errors import ModelError, OpulateError, PluginError, Undetermined
from opulate.graph import quantization
from opulate.graph.edit.agreement import require_agreement
from opulate.graph.edit.emit import Emitter
from opulate.graph.edit.tracing import Trace, nested
from opulate.graph.gradients import with_forward_epsilons
from opulate.graph.infer.calls import infer_model
from opulate.graph.infer.inference import Inference, hint_of
from opulate.graph.node import Node, needed_for
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor, has_scale, is_clustered
from opulate.registry import PluginWarning, TensorSpec
from opulate.registry.dispatch import blame, inherited
from opulate.registry.lowering import find_lowering
from opulate.registry.register import SHAPE_RULES
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import OBJECT, UNRANKED, type_id_of

M = TypeVar("M", bound=Structure)


class Formula(NamedTuple):
    """Nodes that read a node's inputs, and the tensors that have the values of its outputs."""

    nodes: list[Node]
    results: list[Tensor]


def formula_of(node: Node, inference: Inference) -> Formula:
    """The lowering of `node`, for all the sizes that `inference` allows its inputs.

    Raises `Undetermined` if it needs to know more of them.
    """
    lowering, site = find_lowering(node.params), inference.site(node)
    if lowering is None:
        raise Undetermined("a plugin has replaced the kernel that its lowering agrees with")
    if any(spec.shape == UNRANKED or spec.dtype == OBJECT for spec in site.inputs):
        raise Undetermined("its lowering needs the ranks of its inputs before the run")
    graph, specs = Trace(node.name or node.op, measures=True), _with_own_symbols(site.inputs)
    originals: dict[Tensor, Tensor] = {}
    inputs = []
    for position, (tensor, spec) in enumerate(zip(node.inputs, specs, strict=True)):
        if tensor.is_constant:
            inputs.append(_real_constant(node, position, inference.constants.version))
            continue
        x = graph.stand_in(spec)
        originals |= {} if x.is_constant else {x: tensor}
        inputs.append(_cast(graph, x, Tensor()) if spec.is_quantized else x)
    try:
        results = graph.call(lowering.value, replace(site, inputs=tuple(specs)), inputs)
        if len(results) < len(node.outputs):
            raise ModelError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
    except Exception as error:
        if isinstance(error, Undecided | TypeError) and not all(is_static(s.shape) for s in specs):
            reason = f"its lowering needs a number for an open extent ({error})"
            raise Undetermined(f"{reason}; fix the model's input shapes") from error
        raise blame(site, lowering.owner, "lowering", error)  # noqa: B904
    results = [
        _cast(graph, y, declared) if has_scale(declared) and y.dtype.kind == "f" else y
        for y, declared in zip(results, node.outputs, strict=False)
    ]
    for inner in graph.steps:
        inner.inputs = [originals.get(tensor, tensor) for tensor in inner.inputs]
        for tensor in inner.outputs:
            tensor.shape = hint_of(tensor.shape)
    nodes = needed_for(results, graph.steps, lambda inner: inner.params.has_side_effects)
    return Formula(nodes, [originals.get(y, y) for y in results])


def lower_in(graph: Emitter, node: Node) -> list[Tensor]:
    """Add the lowering of `node` to the graph that it is part of, and return the results."""
    nodes, results = formula_of(node, graph.inference)
    try:
        require_agreement(node, nodes, results, graph.inference)
    except PluginError as error:  # the node stays, and `report_unlowered` says why
        raise Undetermined(error.reason) from error
    for inner in nodes:
        graph.insert(inner, folds=False)
    return results


class Lowered(NamedTuple):
    origins: dict[Node, Node]
    """The node that each new one helps to compute."""
    refusals: dict[Node, OpulateError]
    """Why a node that was to be lowered stays."""


def lowered(
    model: M, is_wanted: Callable[[Node], bool], *, is_to_run: bool = True
) -> tuple[M, Lowered]:
    """`model` with lowerings in place of the nodes that are wanted. The two share all else.

    If it `is_to_run`, a node stays unless the rules vouch for its shapes at every size.
    Otherwise it is for a file, and a node stays if its lowering disagrees with its kernel.
    """
    model, found = model if is_to_run else with_forward_epsilons(model), Lowered({}, {})
    if not any(find_lowering(node.params) and is_wanted(node) for node in model.nodes):
        return model, found
    inference = infer_model(model)

    def expand(node: Node) -> Iterator[Node]:
        if not (find_lowering(node.params) and is_wanted(node)) or (
            is_to_run and not _is_vouched_for(node, inference)
        ):
            yield node
            return
        try:
            if node in inference.faults:
                raise inference.faults[node]
            with nested():
                formula = formula_of(node, inference)
                if not is_to_run:
                    require_agreement(node, *formula, inference)
                nodes = _writing(node, formula)
                for inner in nodes:
                    inference.visit(inner)
                nodes = [leaf for inner in nodes for leaf in expand(inner)]
        except (OpulateError, RecursionError) as error:
            found.refusals[node] = error if isinstance(error, OpulateError) else ModelError(error)
            yield node
        else:
            found.origins.update(dict.fromkeys(nodes, node))
            yield from nodes

    with model.limits.in_force():
        nodes = {node: list(expand(node)) for node in model.nodes}
    result = copy.copy(model)
    result.subgraphs = [
        replace(graph, nodes=[inner for node in graph.nodes for inner in nodes[node]])
        for graph in model.subgraphs
    ]
    return result, found


def report_unlowered(model: Structure, kept: Collection[Node | None]) -> None:
    """Say why plugins' lowerings have not replaced the `kept` nodes. A wrong one is an error."""

    def is_wanted(node: Node) -> bool:
        lowering = find_lowering(node.params)
        return node in kept and lowering is not None and lowering.owner != BUILT_IN

    for node, error in lowered(model, is_wanted, is_to_run=False)[1].refusals.items():
        if isinstance(error, PluginError):
            raise error
        warnings.warn(f"{node} stays as it is: {error.reason}", PluginWarning, stacklevel=2)


def _is_vouched_for(node: Node, inference: Inference) -> bool:
    """Not if a shape rule of its own has a check to make, which its lowering might not."""
    rule = inherited(node.params, SHAPE_RULES.get)
    has_check = inference.guards.get(node) and rule and not rule.is_implied
    return not has_check and inference.guessed.isdisjoint(node.inputs)


def _writing(node: Node, formula: Formula) -> list[Node]:
    """The formula's nodes, changed to write the outputs of `node`."""
    nodes, swaps = list(formula.nodes), dict[Tensor, Tensor]()
    written = {tensor for inner in nodes for tensor in inner.outputs}
    for result, output in zip(formula.results, node.outputs, strict=True):
        if result in written and result not in swaps:
            swaps[result] = output
        else:
            nodes.append(Node("Depend", [result], [output], name=node.name))
    for inner in nodes:
        inner.inputs = [swaps.get(tensor, tensor) for tensor in inner.inputs]
        inner.outputs = [swaps.get(tensor, tensor) for tensor in inner.outputs]
    return nodes


def _with_own_symbols(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """A plain symbol for each open extent, so that all that follows from them can be measured."""
    symbols: dict[object, int] = {}

    def own(extent: int) -> int:
        return symbols.setdefault(extent.terms, symbol()) if isinstance(extent, Dim) else extent

    return [s.with_value(s.value).with_shape([own(extent) for extent in s.shape]) for s in specs]


def _real_constant(node: Node, position: int, version: str | None) -> Tensor:
    tensor = node.inputs[position]
    is_scaled = has_scale(tensor) and quantization.is_weight_quantized(node, version)
    if not is_scaled and not is_clustered(tensor):
        return tensor
    axis = quantization.channel_axis(node, position, version)
    return Tensor.of(quantization.float_values(tensor, axis, dequantize=True))


def _cast(graph: Trace, x: Tensor, like: Tensor) -> Tensor:
    """`x`, quantised or dequantised to be stored as `like` is."""
    y = Tensor("", UNRANKED, like.dtype, quant=like.quant)
    types = {"src_t": type_id_of(x.dtype), "dst_t": type_id_of(y.dtype)}
    name = graph.fresh_name("QuantDTypeCast")
    cast = Node("QuantDTypeCast", [x], [y], types, name=name, quant_type="QUANT_ALL")
    return graph.insert(cast, folds=False)[0]
