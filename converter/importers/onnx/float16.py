"""Which of a source's tensors are float16. Only the file can tell, since they are held as float32.

Rounding takes some fifteen nodes, and a Cast from float16 to float16 needs none.
"""

from __future__ import annotations

import onnx

from opulate.converter.importers.onnx.scope import Scope, resolve
from opulate.schema.dtypes import FLOAT32

_FLOAT16 = onnx.TensorProto.FLOAT16
_TYPE = onnx.helper.make_tensor_type_proto(_FLOAT16, None)
_CHOOSING_A_TYPE = (
    "to",
    "dtype",
    "output_dtype",
    "output_datatype",
    "value",
    "body",
    "then_branch",
)


def has_type(name: str, scope: Scope) -> bool:
    return name in scope.types and scope.types[name].tensor_type.elem_type == _FLOAT16


def is_cast_to(node: onnx.NodeProto, scope: Scope) -> bool:
    if node.op_type == "CastLike":
        return len(node.input) == 2 and has_type(node.input[1], scope)
    attributes = resolve(node, scope).attribute if node.op_type == "Cast" and node.input else ()
    return any(attribute.name == "to" and attribute.i == _FLOAT16 for attribute in attributes)


def plain_cast(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", node.input[:1], node.output, to=_FLOAT16)


def pass_on(node: onnx.NodeProto, scope: Scope) -> None:
    """Note that the first result of `node` is float16, if all the floats that it reads are."""
    if node.domain or not node.output or node.output[0] in scope.types:
        return
    if not is_cast_to(node, scope):
        reals = [name for name in node.input if _is_real(name, scope)]
        chooses = node.op_type == "CastLike" or any(
            a.name in _CHOOSING_A_TYPE for a in node.attribute
        )
        if chooses or not reals or not all(has_type(name, scope) for name in reals):
            return
    if _is_real(node.output[0], scope):
        scope.types[node.output[0]] = _TYPE


def _is_real(name: str, scope: Scope) -> bool:
    dtype = getattr(scope.values.get(name), "dtype", None)
    return dtype is not None and dtype in (FLOAT32, "float16")
