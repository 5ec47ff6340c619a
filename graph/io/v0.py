"""Files from before MSL2 ("V0"): their nodes and tensors, restated in today's terms."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opulate.base.errors import FormatError, ModelError
from opulate.graph.defaults import new_primitive, with_defaults
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor, has_scale, narrowed
from opulate.registry import OpParameter
from opulate.registry.deferred import defer
from opulate.registry.plugins import discover
from opulate.registry.populate import parameter_class, populate
from opulate.registry.primitive import SCHEMA_VERSION
from opulate.registry.register import OLDER_SCHEMA, POPULATORS
from opulate.schema import Record, ms_schema
from opulate.schema.dtypes import INT8, UINT8

defer(["opulate.graph.io.v0_populators"], OLDER_SCHEMA)

_QUANT_TYPES = {
    "AwareTraining": "QUANT_ALL",
    "PostTraining": "QUANT_ALL",
    "WeightQuant": "QUANT_WEIGHT",
}


class Upgrade(OpParameter):
    """What a V0 primitive is today. Many of its attributes have since become inputs."""

    op: str
    attrs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    operands: tuple[Any, ...] = ()
    """Inputs from position `start` on. An absent attribute gives None."""
    start: int = 1
    outranks_inputs: bool = False
    """Whether the old runtime went by the attributes, even if the node had the inputs too."""
    paddings: tuple[int, ...] = ()
    """Zeros before and after each axis of input 0, which a node of its own has to add."""

    def form(self, inputs: list[Tensor]) -> tuple[str, dict[str, Any], Sequence[Any]]:
        """The operator, attributes and inputs, for a node that has `inputs`."""
        is_whole = all(operand is not None for operand in self.operands)
        kept = inputs[: self.start] if self.outranks_inputs and is_whole else inputs
        added = self.operands[max(len(kept) - self.start, 0) :]
        if any(operand is None for operand in added):
            raise ModelError(f"it has neither input {len(kept)} nor the attribute in its place")
        return self.op, self.attrs, [*kept, *added]


def complete(root: Record) -> None:
    """Give the records of a V0 file the fields that were added later, with their defaults."""
    if re.fullmatch(r"MindSpore Lite (1\.([2-9]|\d\d)|2\.\d+)\..*", root["version"] or ""):
        raise FormatError(f"the file is damaged: it is from {root['version']}, yet lacks MSL2")
    parts = {"MetaGraph": [root], "Tensor": root["allTensors"], "CNode": root["nodes"]}
    for table, records in parts.items():
        for record in records or ():
            record.update(ms_schema().tables[table].defaults | record)
    for record in root["allTensors"] or ():
        # Converters put an entry with no scale on every tensor.
        if not any(entry["scale"] for entry in record["quantParams"] or ()):
            record["quantParams"] = None
    for record in root["nodes"] or ():
        record["quantType"] = _QUANT_TYPES.get(record["quantType"], record["quantType"])
        primitive = record["primitive"] or {}
        attrs = primitive.get("value") if primitive.get("value_type") == "SoftMax" else None
        if attrs and attrs["axis"] is None and " 1.0." in (root["version"] or ""):
            attrs["axis"] = 0


def upgrade(node: Node) -> list[Node]:
    """Give `node` today's primitive, by way of its old one's populator.

    Return the new nodes that have to run before it.
    """
    params = populate(node.primitive)
    if not isinstance(params, Upgrade):  # a plugin's, which may have no other name
        if op := _current_name(params, node.op):
            node.primitive = new_primitive(op, params.to_attrs(op))
        return []
    if not node.inputs and (params.operands or params.paddings):
        raise ModelError("it has no inputs")
    op, attrs, operands = params.form(node.inputs)
    node.inputs = [
        x if isinstance(x, Tensor) else Tensor.constant(_typed(x), f"{node.name}_in{position}")
        for position, x in enumerate(operands)
    ]
    node.primitive = new_primitive(op, with_defaults(op, attrs, [x.shape for x in node.inputs]))
    if op == "QuantDTypeCast":
        _shift_zero_point(*node.inputs, *node.outputs)
    return [_padding(node, params.paddings)] if params.paddings else []


def _padding(node: Node, paddings: tuple[int, ...]) -> Node:
    """A new node that pads the first input of `node`, which now reads its result."""
    x, name = node.inputs[0], f"{node.name}_pad"
    node.inputs[0] = padded = Tensor(name, (), x.dtype, format=x.format, quant=x.quant)
    widths = Tensor.constant(np.array(paddings, np.int32).reshape(-1, 2), f"{name}_in1")
    return Node("PadFusion", [x, widths], [padded], name=name, quant_type=node.quant_type)


def _typed(operand: Any) -> Any:
    return narrowed(operand) if np.size(operand) else np.zeros(0, np.int32)


def _current_name(params: OpParameter, old: str) -> str | None:
    discover()
    names = [
        op
        for (op, version), entry in POPULATORS.entries.items()
        if version == SCHEMA_VERSION and parameter_class(entry.value) is type(params)
    ]
    return next((op for op in (getattr(params, "op", old), *names) if op in names), None)


def _shift_zero_point(*tensors: Tensor) -> None:
    """The uint8 side of a cast has the zero point of its int8 side, though it is 128 higher."""
    by_type = {tensor.dtype: tensor for tensor in tensors if has_scale(tensor)}
    if UINT8 in by_type and INT8 in by_type:
        unsigned, entry = by_type[UINT8], by_type[INT8].quant[0]
        if unsigned.quant[0][:2] == entry[:2]:
            unsigned.quant = (entry._replace(zero_point=entry.zero_point + 128),)
