"""The activations that an operator's options fuse into it."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.importers.tflite.operation import require
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand
from opulate.schema.reader import Record

_FUSED = {"NONE": "NO_ACTIVATION", "RELU": "RELU", "RELU6": "RELU6"}


def fused(options: Record, primitive: str, /, *inputs: Operand, **attrs: object) -> Tensor:
    """`primitive` and then the activation in `options`: in the same node if .ms allows that."""
    name = options["fused_activation_function"]
    y = emit.add(primitive, *inputs, activation_type=_FUSED.get(name, "NO_ACTIVATION"), **attrs)
    return y if name in _FUSED else clamped(y, options)


def clamped(x: Tensor, options: Record) -> Tensor:
    """`x` through a fused activation. Outside recurrent cells, all of those clamp."""
    name = options["fused_activation_function"]
    require(name in (*_FUSED, "RELU_N1_TO_1"), f"its fused activation {name} is not supported")
    return activated(x, name)


def activated(x: Tensor, name: str) -> Tensor:
    if name == "RELU_N1_TO_1":
        return emit.clamp(x, -1, 1)
    require(name in (*_FUSED, "TANH"), f"its activation {name} is not supported")
    return emit.activation(_FUSED.get(name, name), x)
