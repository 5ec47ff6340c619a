"""Device rules for the types that each official kernel takes, with detours for the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.device.helpers import has_type
from opulate.converter.device.rules import ANY, PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import data_inputs, integers, is_quantized, is_unfused
from opulate.graph import Node, Tensor
from opulate.graph.tensor import has_scale
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, OBJECT, DType, computed_as, dtype_of

_F, _FI, _FIB = {"float32"}, {"float32", "int32"}, {"float32", "int32", "bool"}
_WIDE = {"int64", "int16", "float64"}
COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
_ARITHMETIC = (
    *("AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum"),
    *("SquaredDifference", "FloorDiv", "FloorMod", "Mod"),
)

# Operators that only move or choose elements, so that any wider type gives the same result.
_MOVERS = {
    "Reshape Gather GatherNd": _FIB | _WIDE,
    "ExpandDims": _FIB | _WIDE | {"int8"},
    "Unsqueeze": _FIB | {"int64", "uint8"},
    "Transpose": _FIB | {"int8", "uint8"},
    "TileFusion BroadcastTo": _FIB | {"uint8"},
    "Squeeze Concat Fill": _FIB,
    "Split": _FI | {"int64"},
    "SliceFusion": _FI | _WIDE,
    "StridedSlice": _FI | {"int64", "int8"},
    "Flatten Stack Unstack ReverseV2 GatherD Where Select ScatterNd ScatterNdUpdate": _FI,
    "Maximum Minimum Clip ZerosLike OnesLike TopKFusion ArgMaxFusion ArgMinFusion Crop": _FI,
    "PadFusion ReverseSequence DepthToSpace SpaceToDepth": _F,
    "BatchToSpace SpaceToBatch SpaceToBatchND": _F,
    "Shape": _FI | _WIDE | {"int8", "uint8"},
    "Size": _FI,
    "Rank": _F,
    " ".join(COMPARISONS): _FI,
}
_CALCULATORS = {
    " ".join(_ARITHMETIC): _FI,
    "Abs Neg Square Activation AddN Eltwise CumSum TensorScatterAdd Range Unique": _FI,
    "ReduceFusion": _FIB,
    "Ceil Floor Round": _FI,
    "IsFinite PowFusion MatMulFusion BiasAdd": _F,
}
_TAKES = {op: types for ops, types in (_CALCULATORS | _MOVERS).items() for op in ops.split()}
_IS_MOVER = {op for ops in _MOVERS for op in ops.split()}

_CASTS = {
    "float32": {"float32", "int32", "bool", "int64", "uint8", "int16"},
    "int32": {"float32", "int32", "int64"},
    "bool": {"float32", "int32", "bool"},
    "int64": {"float32", "int32", "int64"},
    "uint8": {"float32", "uint8"},
    "int8": {"int8"},
}
_RADIX = 2**11
_MOST_RANK = {
    **dict.fromkeys((*_ARITHMETIC, *COMPARISONS, "LogicalAnd", "LogicalOr", "Stack"), 7),
    **dict.fromkeys(("Unsqueeze", "Squeeze", "ExpandDims", "StridedSlice", "TileFusion"), 8),
    "PadFusion": 6,
}


def _data_type(node: Node) -> DType:
    return computed_as(data_inputs(node)[0].dtype)


def _lacks_kernel(node: Node[Any]) -> bool:
    dtype = _data_type(node)
    is_scaled = has_scale(node.inputs[0]) or node.quant_type == "QUANT_DYNAMIC"
    if is_quantized(node) or is_scaled or dtype == OBJECT:
        return False
    if node.op == "ReduceFusion":
        return dtype.name not in {"ReduceAll": {"bool"}, "ReduceL2": _F}.get(node.params.mode, _FI)
    if node.op == "Select" and emit.is_single(node.inputs[0]) and dtype.itemsize == 1:
        return False  # it copies a whole branch
    takes = _FIB if node.op == "Where" and len(node.inputs) == 1 else _TAKES[node.op]
    return dtype.name not in takes


def _with_data(editor: Editor, node: Node, convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`node` on converted data, with its results cast back."""
    data = node.params.data_inputs(len(node.inputs))
    results = editor.redo(node, [convert(t) if i in data else t for i, t in enumerate(node.inputs)])
    return [emit.cast(y, old.dtype) for y, old in zip(results, node.outputs, strict=True)]


def _operand_types(node: Node) -> set[DType]:
    return {computed_as(tensor.dtype) for tensor in node.inputs if not has_scale(tensor)}


@silent(
    (*_ARITHMETIC, *COMPARISONS, "PowFusion", "Concat", "Stack"),
    "refuses or misreads operands of different types",
    lambda n: len(_operand_types(n)) > 1 and not is_quantized(n),
)
def in_one_type(editor: Editor, node: Node) -> Replacement:
    types = _operand_types(node)
    dtype = np.result_type(*([t for t in types if t.kind == "f"] or types))
    return editor.redo(node, [emit.cast(tensor, dtype) for tensor in node.inputs])


@loud(tuple(_TAKES), "has no kernel for this type of data", _lacks_kernel)
@silent("Concat", "miscomputes a Concat of bools", lambda n: has_type(n, "bool"), seen_on=PHONE)
def in_another_type(editor: Editor, node: Node[Any]) -> Replacement:
    dtype = _data_type(node)
    if node.op == "Rank":  # its result has the type of a float operand
        return emit.reshape(emit.add("Size", emit.shape_of(node.inputs[0])), (1,))
    is_exact = node.op in _IS_MOVER or (
        node.op == "ReduceFusion" and node.params.mode in ("ReduceMax", "ReduceMin")
    )
    if dtype == INT32 and is_exact:
        return _in_parts(editor, node)
    if dtype.name not in ("bool", "uint8"):
        return None
    wider = FLOAT32 if is_exact or dtype == BOOL else INT32
    if is_exact and dtype == BOOL and "int32" in _TAKES[node.op]:
        wider = INT32  # which stays as it is with float16 enabled
    if wider == INT32 and not is_unfused(node):
        return None
    # The cast from int32 wraps round, as uint8 arithmetic does.
    return _with_data(editor, node, lambda tensor: emit.cast(tensor, wider))


def _in_parts(editor: Editor, node: Node[Any]) -> Replacement:
    """Move int32 data as three floats, each of so few bits that float16 holds it exactly."""
    if node.op == "PadFusion" and len(node.inputs) < 3 and node.params.constant_value:
        value = np.int32(node.params.constant_value)
        return editor.redo(node, [*node.inputs, value], constant_value=0)

    def moved(unit: int) -> Tensor:
        def digit(x: Tensor) -> Tensor:
            rest = x if unit == 1 else (x - x % unit) // unit
            return emit.cast(rest if unit == _RADIX**2 else rest % _RADIX, FLOAT32)

        return _with_data(editor, node, digit)[0]

    return moved(_RADIX**2) * _RADIX**2 + moved(_RADIX) * _RADIX + moved(1)


loud(
    ANY,
    "has no float64 kernel",
    lambda n: (
        n.inputs and has_type(n, "float64") and n.op not in (*_TAKES, "Cast", "PartialFusion")
    ),
)


def cast_result(node: Node) -> DType:
    type_ids = integers(node, 1)
    return computed_as(dtype_of(type_ids[0]) if type_ids else node.outputs[0].dtype)


def _lacks_cast(node: Node) -> bool:
    return cast_result(node).name not in _CASTS.get(computed_as(node.inputs[0].dtype).name, ())


@loud("Cast", "has no cast between these types", _lacks_cast)
def cast_through_float(editor: Editor, node: Node) -> Replacement:
    x, dtype = node.inputs[0], cast_result(node)
    if not has_type(node, "int32", "bool", "uint8") or dtype.name not in _CASTS["float32"]:
        return None
    if x.dtype == INT32 and dtype == BOOL:
        return emit.not_equal(x, 0)
    if x.dtype == INT32:
        if dtype != np.uint8:
            return None
        x = x % 256
    return emit.cast(emit.cast(x, FLOAT32), dtype)


def _wide_operands(node: Node) -> list[Tensor]:
    """Shapes, axes and the like that are int64 constants."""
    operands = node.inputs[1:] if node.op not in ("Reshape", "Gather") else node.inputs[2:]
    is_data = node.inputs[0].dtype == np.int64 or node.op == "PartialFusion"
    return [] if is_data else [t for t in operands if t.dtype == np.int64 and t.is_constant]


@silent(ANY, "reads int64 operands as int32", lambda n: n.inputs and _wide_operands(n))
def narrow_operands(editor: Editor, node: Node) -> Replacement:
    wide = _wide_operands(node)
    if any(np.abs(np.asarray(tensor.data, float)).max(initial=0) >= 2**31 for tensor in wide):
        return None
    return editor.redo(node, [emit.cast(t, INT32) if t in wide else t for t in node.inputs])


silent(
    ANY,
    "refuses or miscomputes tensors of so high a rank",
    lambda n: any(len(t.shape) > _MOST_RANK.get(n.op, 8) for t in (*n.inputs, *n.outputs)),
)
