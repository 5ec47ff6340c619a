"""What passes and device rules ask about a node and its constant operands."""

from __future__ import annotations

import math
from typing import TypeGuard, TypeVar

import numpy as np

from opulate.converter import emit
from opulate.graph import Node, Tensor
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.activation import ActivationParameter
from opulate.kernels.operators.binary import BinaryParameter
from opulate.registry import OpParameter
from opulate.schema.dtypes import FLOAT32, Array, computed_as

P = TypeVar("P", bound=OpParameter)


def is_a(node: Node, kind: type[P]) -> TypeGuard[Node[P]]:
    return isinstance(node.params, kind)


def function_of(node: Node) -> str:
    """What `node` computes: its operator, or its kind if it is an Activation."""
    match node.params:
        case ActivationParameter(activation_type=kind):
            return kind
        case BinaryParameter(function=function):
            return function
    return node.op


def broadcast_inputs(node: Node) -> list[Tensor]:
    """The inputs of a node that works element by element, and none of any other."""
    return node.inputs[: node.params.broadcast_inputs(len(node.inputs))]


def data_inputs(node: Node) -> list[Tensor]:
    return [node.inputs[position] for position in node.params.data_inputs(len(node.inputs))]


def reads_only_shapes(node: Node) -> bool:
    return node.op in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")


def activation_of(node: Node) -> str:
    """The node's own activation, or the one fused into it."""
    return getattr(node.params, "activation_type", "NO_ACTIVATION")


def is_unfused(node: Node) -> bool:
    return activation_of(node) == "NO_ACTIVATION"


def is_quantized(node: Node) -> bool:
    """Whether the node reads or writes computed 8-bit integers that stand for reals."""
    tensors = (*node.inputs, *node.outputs)
    return any(has_scale(t) and t.dtype.itemsize == 1 and not t.is_constant for t in tensors)


def is_float(tensor: Tensor) -> bool:
    return computed_as(tensor.dtype) == FLOAT32


def keeps_scale(node: Node) -> bool:
    """For a Reshape, Transpose or the like: whether it leaves out requantising."""
    x, y = node.inputs[0], node.outputs[0]
    return scale_of(x) == scale_of(y) and (not has_scale(x) or x.dtype == y.dtype)


def scale_of(tensor: Tensor) -> tuple[tuple[float, int], ...]:
    return tuple((q.scale, q.zero_point) for q in tensor.quant) if has_scale(tensor) else ()


def operand(node: Node, position: int) -> Tensor | None:
    return node.inputs[position] if position < len(node.inputs) else None


def integers(node: Node, position: int) -> list[int] | None:
    """The elements of an input that is an integer constant."""
    tensor = operand(node, position)
    if tensor is None or tensor.dtype.kind not in "iu" or (data := tensor.data) is None:
        return None
    return [int(value) for value in data.flat]


def floats(tensor: Tensor | None) -> Array | None:
    """The values of a float constant, wide enough to calculate with."""
    if tensor is None or not is_float(tensor) or (data := tensor.data) is None:
        return None
    return data.astype(np.float64)


def number(tensor: Tensor | None) -> float | None:
    """The value of a float constant with one element."""
    values = floats(tensor) if tensor and emit.is_single(tensor) else None
    return None if values is None else float(values.flat[0])


def is_near(value: float | None, wanted: float) -> bool:
    """Equal but for the rounding of a float32 constant."""
    return value is not None and math.isclose(value, wanted, rel_tol=1e-6)


def permutation(node: Node | None) -> list[int] | None:
    """The axes of a Transpose that does nothing else."""
    if node is None or node.op != "Transpose" or not keeps_scale(node):
        return None
    perm = integers(node, 1)
    return [axis % len(perm) for axis in perm] if perm else None


def inverse(perm: list[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]
