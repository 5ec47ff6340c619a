"""Reading arithmetic back from the nodes that exporters spell it with."""

from __future__ import annotations

from typing import NamedTuple

from opulate.converter.passes.editor import Editor
from opulate.converter.passes.operands import (
    activation_of,
    attr,
    is_float,
    is_quantized,
    is_unfused,
    number,
)
from opulate.graph import Node, Tensor

_DEPTH = 3  # of nested products: enough for every spelling met, and a bound on the work


class Product(NamedTuple):
    coefficient: float
    factors: list[Tensor]


def plain(editor: Editor, tensor: Tensor, *ops: str) -> Node | None:
    """The float node, one of `ops` and with no fused activation, that computes `tensor`."""
    node = editor.producer(tensor, *ops)
    return (
        node if node and is_float(tensor) and is_unfused(node) and not is_quantized(node) else None
    )


def argument(editor: Editor, tensor: Tensor | None, function: str) -> Tensor | None:
    """x, if `tensor` is function(x). `function` is an operator or a kind of Activation."""
    node = editor.producer(tensor) if tensor else None
    if node is None or is_quantized(node):
        return None
    name = activation_of(node) if node.op == "Activation" else node.op
    return node.inputs[0] if name == function else None


def terms(editor: Editor, tensor: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The operands of the sum that is `tensor`, in both orders."""
    node = plain(editor, tensor, "AddFusion") if tensor else None
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node else []


def plus_number(editor: Editor, tensor: Tensor | None) -> tuple[Tensor | None, float | None]:
    """x and c, if `tensor` is x + c."""
    sums = ((x, number(c)) for x, c in terms(editor, tensor) if number(c) is not None)
    return next(sums, (None, None))


def product(
    editor: Editor, tensor: Tensor, atom: Tensor | None = None, depth: int = _DEPTH
) -> Product:
    """`tensor` as a number times factors, with small powers written out. `atom` is not split."""
    if (value := number(tensor)) is not None:
        return Product(value, [])
    ops = ("MulFusion", "DivFusion", "RealDiv", "Square", "PowFusion")
    node = plain(editor, tensor, *ops) if depth and tensor is not atom else None
    if node is None:
        return Product(1, [tensor])
    x = node.inputs[0]
    if node.op == "Square" or power_of(node) == 3:
        return Product(1, [x] * (2 if node.op == "Square" else 3))
    if node.op == "MulFusion":
        a, b = (product(editor, operand, atom, depth - 1) for operand in node.inputs)
        return Product(a.coefficient * b.coefficient, a.factors + b.factors)
    if node.op != "PowFusion" and (divisor := number(node.inputs[1])):
        a = product(editor, x, atom, depth - 1)
        return Product(a.coefficient / divisor, a.factors)
    return Product(1, [tensor])


def power_of(node: Node) -> float | None:
    """n, if `node` computes x to the constant power n."""
    is_power = node.op == "PowFusion" and (attr(node, "scale"), attr(node, "shift")) == (1, 0)
    return number(node.inputs[1]) if is_power and len(node.inputs) > 1 else None
