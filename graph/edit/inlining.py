"""Copying one model's nodes into another that is being built."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import InputError, UnsupportedError
from opulate.graph import quantization
from opulate.graph.edit.emit import real_type
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor, has_scale
from opulate.graph.validate import unknown_fields
from opulate.schema.dtypes import UNRANKED, computed_as, type_id_of


def require_one_graph(model: object) -> None:
    if not isinstance(model, Structure):
        raise InputError(f"expected a Model, as load returns it; found {type(model).__name__}")
    model_calls = [node for node in model.nodes if node.params.called_subgraphs()]
    if model_calls:
        raise UnsupportedError(
            f"a Builder cannot hold control flow, such as {model_calls[0]}; "
            "`model.insert_after` can add nodes to this model"
        )


def inlined(part: Structure, inputs: Sequence[Tensor], host: Structure) -> list[Node]:
    """The nodes of `part`, changed to read `inputs` and to mean the same within `host`."""
    if len(inputs) != len(part.inputs):
        takes = ", ".join(map(repr, part.inputs))
        raise InputError(
            f"the model takes {len(part.inputs)} inputs ({takes}), found {len(inputs)}"
        )
    if part._wire.get("encrypt"):  # the host has no place for a mark on only some of its weights
        part._unknown_fields = part._unkept = unknown_fields(part)
    nodes: list[Node] = []
    given = {own: _adapted(x, own, nodes) for own, x in zip(part.inputs, inputs, strict=True)}
    for node in part.nodes:
        _restate_weights(node, part.version, host.version)
        node.inputs = [given.get(tensor, tensor) for tensor in node.inputs]
    part.outputs = [given.get(tensor, tensor) for tensor in part.outputs]
    return [*nodes, *part.nodes]


def _adapted(x: Tensor, wanted: Tensor, nodes: list[Node]) -> Tensor:
    """`x`, stored and labelled as `wanted` is, by way of what this adds to `nodes`."""

    def through(op: str, y: Tensor, *operands: Tensor, **attrs: int) -> Tensor:
        y.name = f"{wanted.name or 'input'}_{len(nodes)}"
        kind = "QUANT_ALL" if has_scale(x) or has_scale(y) else "QUANT_NONE"
        nodes.append(Node(op, [x, *operands], [y], attrs, name=y.name, quant_type=kind))
        return y

    def cast(y: Tensor) -> Tensor:
        return through("QuantDTypeCast", y, src_t=type_id_of(x.dtype), dst_t=type_id_of(y.dtype))

    _check_fit(x, wanted)
    if has_scale(x) and (x.dtype, x.quant[0][:2]) != (wanted.dtype, *(q[:2] for q in wanted.quant)):
        x = cast(Tensor(shape=x.shape, format=x.format))
    if has_scale(wanted) and not has_scale(x):
        x = cast(Tensor("", x.shape, wanted.dtype, format=x.format, quant=wanted.quant))
    if x.format != wanted.format and len(x.shape) > 2:  # some operators go by the label
        same = Tensor.constant([0] * len(x.shape))
        x = through(
            "Reshape", Tensor("", x.shape, x.dtype, format=wanted.format, quant=x.quant), same
        )
    return x


def _check_fit(x: Tensor, wanted: Tensor) -> None:
    is_unknown = not x.is_constant and x.shape in ((), UNRANKED)
    pairs = zip(x.shape, wanted.shape, strict=False)
    fits = len(x.shape) == len(wanted.shape) and all(a == b or -1 in (a, b) for a, b in pairs)
    if not (fits or is_unknown):
        hint = "; `model.set_input_shapes` can change that" * (len(x.shape) == len(wanted.shape))
        raise InputError(f"the model takes {wanted!r}, found {x!r}{hint}")
    if real_type(x) != real_type(wanted):
        is_raw = has_scale(wanted) and x.dtype == computed_as(wanted.dtype)
        hint = ", which has no scale; give it the real numbers, as float32" * is_raw
        raise InputError(f"the model takes {wanted!r}, found {x!r}{hint}")


def _restate_weights(node: Node, old: str | None, new: str | None) -> None:
    """A file's version decides how its quantised weights are read."""
    is_dequantized = quantization.is_weight_quantized(node, old)
    if is_dequantized and not quantization.is_weight_quantized(node, new):
        node.quant_type = quantization.WEIGHT_QUANTIZED[0]
    for position, tensor in enumerate(node.inputs):
        axis = quantization.channel_axis(node, position, old) if tensor.is_constant else None
        if axis is not None and axis != quantization.channel_axis(node, position, new):
            node.inputs[position] = Tensor.of(
                quantization.float_values(tensor, axis, dequantize=True)
            )
            node.inputs[position].name = tensor.name


def rename_clashes(items: Sequence[Node] | Sequence[Tensor], taken: set[str]) -> None:
    """Number those of `items` whose names are `taken`."""
    used = taken | {item.name for item in items}
    for item in items:
        if item.name and item.name in taken:
            count = 2
            while f"{item.name}_{count}" in used:
                count += 1
            item.name = f"{item.name}_{count}"
            used.add(item.name)
