"""The types, shapes and constant values that follow from one ONNX node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from opulate.base.errors import ConversionError
from opulate.schema.dtypes import Array, DType, Shape

# A plugin that registers an exporter must load without onnx, so each function imports it.
if TYPE_CHECKING:
    import onnx

OPSET = 18
IR_VERSION = 8

_LARGEST_READ = 64
"""Larger constants are no shapes or axes, so inference is not shown them."""
_LARGEST_FOLDED = 1 << 16

_FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Cast": lambda x, to: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


class Typed(Protocol):
    """An operand, as far as its type goes."""

    dtype: DType
    dims: Shape | None
    data: Array | None


def element_type(dtype: DType) -> int:
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(dtype))


def make_node(
    op: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Mapping[str, Any], name: str = ""
) -> onnx.NodeProto:
    from onnx import helper, numpy_helper

    converted = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attrs.items()
    }
    return helper.make_node(op, inputs, outputs, name, **converted)


def infer(
    op: str, inputs: Sequence[Typed | None], count: int, attrs: Mapping[str, Any]
) -> list[tuple[DType, Shape | None]]:
    """Each output's type and shape. Refuses a node that ONNX does not allow."""
    import onnx
    from onnx import helper, numpy_helper

    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    types = {name: _type_of(x) for name, x in given.items()}
    constants = {
        name: numpy_helper.from_array(x.data, name)
        for name, x in given.items()
        if x.data is not None and x.data.size <= _LARGEST_READ
    }
    node = make_node(op, names, [f"out{i}" for i in range(count)], attrs)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, OPSET),
            node,
            types,
            constants,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        operands = ", ".join(f"{x.dtype}{list(x.dims or ())}" for x in given.values())
        reason = " ".join(str(error).split())
        raise ConversionError(f"ONNX has no {op} of ({operands}): {reason}") from None
    return [_read_type(found[name].tensor_type, op, inputs) for name in node.output]


def _type_of(x: Typed) -> onnx.TypeProto:
    from onnx import helper

    dims = None if x.dims is None else [None if extent < 0 else extent for extent in x.dims]
    return helper.make_tensor_type_proto(element_type(x.dtype), dims)


def _read_type(found: Any, op: str, inputs: Sequence[Any]) -> tuple[DType, Shape | None]:
    from onnx import helper

    dtype = helper.tensor_dtype_to_np_dtype(found.elem_type)
    if found.HasField("shape"):
        return dtype, tuple(d.dim_value if d.HasField("dim_value") else -1 for d in found.shape.dim)
    rank = _rank(op, inputs)
    return dtype, None if rank is None else (-1,) * rank


def _rank(op: str, inputs: Sequence[Any]) -> int | None:
    """Where ONNX gives up because an operand is computed, though the rank needs only its length."""
    if op in ("Reshape", "ConstantOfShape"):
        return inputs[-1].size if inputs[-1].is_static else None
    if inputs[0].dims is None:
        return None
    if op in ("Pad", "Resize", "Slice", "Split", "Tile", "TopK"):
        return len(inputs[0].dims)
    if op in ("Expand", "Unsqueeze", "Squeeze") and inputs[1].is_static:
        rank, count = inputs[0].ndim, inputs[1].size
        return int({"Expand": max(rank, count), "Unsqueeze": rank + count}.get(op, rank - count))
    return None


def fold(op: str, inputs: Sequence[Typed | None], attrs: Mapping[str, Any]) -> Array | None:
    """The result of plain arithmetic on small constants, so that formulas leave no nodes behind."""
    arrays = [x.data for x in inputs if x and x.data is not None and x.data.size <= _LARGEST_FOLDED]
    if op not in _FOLDS or len(arrays) != len(inputs) or (op in ("Max", "Min") and arrays[2:]):
        return None
    return np.asarray(_FOLDS[op](*arrays, **attrs))
