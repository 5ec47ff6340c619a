"""The checks that need no shapes: structure, parameters and the sizes of constants."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opulate.base.errors import (
    LimitError,
    ModelError,
    OpulateError,
    WiringError,
    in_file,
    located,
    printable,
)
from opulate.base.limits import current_limits, how_to_set
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.weights import storage
from opulate.registry.dispatch import check_input_count
from opulate.registry.populate import unknown_attributes
from opulate.schema.dtypes import FLOAT32

_SHOWN = 5


@contextmanager
def collecting(problems: list[OpulateError], place: object = "") -> Iterator[None]:
    """Note an error in `problems` and carry on, so that all are reported at once."""
    try:
        yield
    except OpulateError as error:
        error.locate(place)
        problems.append(error)


def raise_problems(problems: Sequence[OpulateError], source: str) -> None:
    if not problems:
        return
    message = "; ".join(map(str, problems[:_SHOWN]))
    if len(problems) > _SHOWN:
        message += f"; and {len(problems) - _SHOWN} more, which `opulate check` lists"
    with in_file(source):
        error = type(problems[0])(message)
        error.node, error.tensor = problems[0].node, problems[0].tensor
        raise error


def unknown_fields(model: Structure) -> tuple[str, ...]:
    """The model's fields and attributes that may change its results in unknown ways."""
    fields = [
        *model._unknown_fields,
        *["OpenHarmony's `encrypt`"] * bool(model._wire.get("encrypt")),
    ]
    for node in model.nodes:
        names = unknown_attributes(node.primitive)
        fields += [f"the attribute {name!r} of {printable(node.op)}" for name in names]
    return tuple(dict.fromkeys(fields))


def describe_unknown_fields(model: Structure) -> Iterator[str]:
    if fields := unknown_fields(model):
        more = f" and {len(fields) - _SHOWN} more" * (len(fields) > _SHOWN)
        is_foreign = bool(model._unknown_fields or model._wire.get("encrypt"))
        origin = "; the file seems to be for a newer or a modified MindSpore Lite" * is_foreign
        yield (
            f"opulate does not know {', '.join(fields[:_SHOWN])}{more}, "
            f"so its results may be wrong{origin}"
        )


def require_known_fields(model: Structure) -> None:
    """Refuse to compute with a model that opulate may misread, unless its limits allow that."""
    if (count := len(unknown_fields(model))) > model.limits.max_unknown_fields:
        (fault,) = describe_unknown_fields(model)
        with in_file(model.source):
            raise LimitError(f"{fault}; to go on anyway, {how_to_set('max_unknown_fields', count)}")


def validate(model: Structure) -> None:
    raise_problems(find_problems(model), model.source)


def find_problems(model: Structure) -> list[OpulateError]:
    problems: list[OpulateError] = []
    with model.limits.in_force():
        _check_tensors(model, problems)
        for node in model.nodes:
            with collecting(problems):
                _check_node(node, model)
    filled: set[Tensor] = set()
    for graph in model.subgraphs:
        filled |= _check_dataflow(graph, problems)
    if not model.outputs:
        problems.append(ModelError("the model has no outputs"))
    problems += [
        ModelError(f"the output {tensor} has no data, and no node computes it")
        for tensor in model.outputs
        if tensor not in filled and not tensor.is_constant
    ]
    return problems


def _check_tensors(model: Structure, problems: list[OpulateError]) -> None:
    decompressed = 0
    for tensor in model.tensors:
        with collecting(problems, tensor):
            current_limits().check("max_rank", len(tensor.shape), "the rank")
            if tensor.stored and tensor.is_constant:
                storage.check(tensor.stored, tensor.shape, tensor.dtype, tensor.quant)
                if storage.is_compressed(tensor.stored, tensor.dtype, tensor.quant):
                    decompressed += tensor.size * FLOAT32.itemsize  # as nodes will read them
    with collecting(problems):
        what = "the size in bytes of the decompressed weights"
        current_limits().check("max_decompressed_bytes", decompressed, what)
    problems += [
        ModelError(f"the input {t} has the shape {list(t.shape)}; only -1 may be negative")
        for t in model.inputs
        if min(t.shape, default=0) < -1
    ]


def _check_node(node: Node, model: Structure) -> None:
    params = node.params
    with located(node):
        check_input_count(params, len(node.inputs))
        for index in params.called_subgraphs():
            if not 0 <= index < len(model.subgraphs):
                raise ModelError(
                    f"subgraph index {index} is out of range: there are {len(model.subgraphs)}"
                )


def _check_dataflow(graph: Subgraph, problems: list[OpulateError]) -> set[Tensor]:
    """Check that each tensor is filled once, before it is read. Return those that are filled."""
    filled = set(graph.inputs)
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor in filled or (tensor.stored and tensor not in producers):
                continue
            if tensor in producers:
                fault = f"before {producers[tensor]} computes it: a cycle, or the wrong order"
            else:
                fault = "which has no data, and which no node computes"
            problems.append(WiringError(f"it reads {tensor}, {fault}", at=node))
        for tensor in node.outputs:
            if tensor in filled or tensor.is_constant:
                problems.append(
                    WiringError(f"it writes {tensor}, which already has a value", at=node)
                )
            filled.add(tensor)
    return filled
