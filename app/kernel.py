"""The C++ skeleton of a Custom operator's kernel, and test vectors from its numpy kernel."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opulate.app.project import write_files
from opulate.app.spelling import c_string, pascal_case, snake_case, template
from opulate.base.errors import InputError, ModelError
from opulate.converter.checking.samples import accepted_inputs
from opulate.converter.checking.trial import first_calls
from opulate.converter.diagnose import bound_inputs
from opulate.graph import Model, Node, Tensor
from opulate.registry.attributes import as_text, binary_mark
from opulate.registry.lowering import find_lowering
from opulate.registry.primitive import CUSTOM_PREFIX
from opulate.runtime.feeds import Feeds
from opulate.schema.dtypes import Array, type_id_of

_MOST_CASES = 4
_TYPES: dict[type, str] = {bool: "bool", int: "int64_t", float: "double", str: "std::string"}


def write_kernels(
    model: Model, folder: Path, inputs: Feeds | None
) -> tuple[list[Path], list[Path]]:
    """The files written, and the skeletons that were there already, and may have been filled in."""
    nodes = [n for n in model.nodes if n.primitive.is_custom and not find_lowering(n.params)]
    if not nodes:
        raise InputError("the model has no Custom operator that lacks a lowering")
    cases = _cases(model, nodes, accepted_inputs(model) if inputs is None else inputs)
    files, kept = {name: template(name).encode() for name in ("kernel.h", "kernel_test.cc")}, []
    ops = list(dict.fromkeys(node.op for node in nodes))
    types = [op.removeprefix(CUSTOM_PREFIX) for op in ops]
    for op, name in zip(ops, snake_case(types, "custom"), strict=True):
        if (skeleton := folder / f"{name}_kernel.cc").exists():
            kept.append(skeleton)
        else:
            files[skeleton.name] = _skeleton(name, [n for n in nodes if n.op == op]).encode()
        own = [case for case in cases if case[0].nodes[0].op == op]
        for number, (case, arrays) in enumerate(own[:_MOST_CASES]):
            files[f"vectors/{name}_{number}.ms"] = case.to_bytes()
            files[f"vectors/{name}_{number}.ms.bin"] = b"".join(x.tobytes() for x in arrays)
    return write_files(folder, files), kept


def _cases(model: Model, nodes: Sequence[Node], inputs: Feeds) -> list[tuple[Model, list[Array]]]:
    """Each node that runs as a model by itself, with the values of its inputs and outputs."""
    calls = first_calls(model, bound_inputs(model, inputs))
    return [_alone(node, values) for node, values in calls.items() if node in nodes]


def _alone(node: Node, values: Mapping[Tensor, Any]) -> tuple[Model, list[Array]]:
    given = list(dict.fromkeys(x for x in node.inputs if not x.is_constant))
    arrays = {x: np.array(values[x]) for x in (*given, *node.outputs)}
    twins = {
        x: Tensor(f"tensor_{at}", value.shape, value.dtype, quant=x.quant)
        for at, (x, value) in enumerate(arrays.items())
    }
    alone = node.reading([twins.get(x, x) for x in node.inputs])
    alone.outputs = [twins[y] for y in node.outputs]
    return Model(map(twins.__getitem__, given), alone.outputs, [alone]), [*arrays.values()]


def _skeleton(name: str, nodes: Sequence[Node]) -> str:
    params = nodes[0].params
    fields = {key: field for key, field in type(params).model_fields.items() if key != "op"}
    members, reads = [], []
    for (key, field), member in zip(fields.items(), snake_case(fields, "the"), strict=True):
        attribute = field.alias or key
        default = (
            None if field.is_required() else _plain(field.get_default(call_default_factory=True))
        )
        values = [_plain(getattr(node.params, key)) for node in nodes]
        stored = [node.primitive.attrs.get(attribute) for node in nodes]
        kind, call = _type_of([*values, default]), "Text"
        if mark := binary_mark(field):
            kind, call = f"std::vector<{_packed_type(np.dtype(mark.dtype))}>", "Packed"
            default = default if default is None or isinstance(default, list) else [default]
        elif not kind or not all(map(_is_text_of, stored, values)):
            kind, default = "std::string", None  # the bytes as they are, often JSON
        is_optional = default is None and (None in stored or not field.is_required())
        members.append(
            f"std::optional<{kind}> {member};"
            if is_optional
            else f"{kind} {member}{_initial(default)};"
        )
        is_required = str(default is None and not is_optional).lower()
        reads.append(f"attributes.{call}({c_string(attribute)}, &{member}, {is_required})")
    return template(
        "kernel.cc.in",
        name=pascal_case(name),
        type=c_string(nodes[0].op.removeprefix(CUSTOM_PREFIX)),
        members="".join(f"\n  {member}" for member in members),
        reads=" &&\n           ".join(reads) or "true",
        types=", ".join(
            map(str, sorted({type_id_of(x.dtype) for n in nodes for x in n.inputs[:1]}))
        ),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _type_of(values: Sequence[Any]) -> str | None:
    """The one C++ type of all these values, if they are numbers, words or flat lists of them."""
    values = [value for value in values if value is not None]
    is_list = any(isinstance(value, list) for value in values)
    kinds = {type(x) for value in values for x in (value if isinstance(value, list) else [value])}
    kinds -= {int} if float in kinds else set()
    kind = _TYPES.get(kinds.pop()) if len(kinds) == 1 else None
    return kind and (f"std::vector<{kind}>" if is_list else kind)


def _is_text_of(data: bytes | None, value: Any) -> bool:
    """Whether `data` is absent, or gives `value` when it is read as text with commas."""
    items = value if isinstance(value, list) else [value]
    try:
        if data is None or data == as_text("", value):
            return True
        return [float(part) for part in data.split(b",")] == items
    except (ValueError, ModelError):
        return False


def _packed_type(dtype: np.dtype[Any]) -> str:
    named = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
    return named.get(dtype.name, f"{dtype.name}_t")


def _initial(value: Any) -> str:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return "{" + ", ".join(map(_literal, items)) + "}"


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
    return c_string(value) if isinstance(value, str) else repr(value).lower()
