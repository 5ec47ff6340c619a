"""Products of matrices."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.emit import contraction
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.graph import Tensor


@reg_onnx_import("MatMul")
def matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return emit.matmul(a, b)


@reg_onnx_import("Gemm")
def gemm(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: int = 0,
    transb: int = 0,
) -> Tensor:
    a, b = (emit.with_rank(a, 2) if node.opset < 29 else a, emit.with_rank(b, 2))
    y = emit.matmul(a, b, transpose_a=bool(transa), transpose_b=bool(transb))
    if not (float(alpha).is_integer() and float(beta).is_integer()):
        y = emit.real(y)
    y = y * alpha
    if c and beta:
        y = y + emit.cast(c, y.dtype) * beta
    return emit.cast(y, a.dtype)


@reg_onnx_import("Einsum")
def einsum(node: OnnxNode, *operands: Tensor, equation: str) -> Tensor:
    return contraction.einsum(equation, operands)
