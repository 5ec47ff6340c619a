"""onnxruntime's dynamic quantisation: products of integer weights with inputs rounded as they come.

Its quantiser spells one as five nodes, which `recognized` puts together again. The rounding is
left to the int8 pass, which has the .ms format's own form for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.weights import mark_dynamic
from opulate.converter.importers.onnx.attention import attention
from opulate.converter.importers.onnx.convolution import convolve
from opulate.converter.importers.onnx.fused import embed_layer_norm
from opulate.converter.importers.onnx.graph import current
from opulate.converter.importers.onnx.quantization import dequantize
from opulate.converter.importers.onnx.recurrent import recur
from opulate.converter.importers.onnx.table import ORT, OnnxNode, reg_onnx_import
from opulate.graph import Tensor

if TYPE_CHECKING:
    from onnx import NodeProto

_OWN = "opulate"
"""The domain of the nodes that only `recognized` writes."""
_FLOAT = 1
_SCALES_BIAS = "with scales of these shapes, onnxruntime would scale the bias too"


def recognized(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """`nodes` with one for each `Cast(xInteger(q, w)) * (q's scale * w's)`, where its Mul was.

    What else reads the parts still can, since those are dropped only when nothing does.
    """
    makers = {name: node for node in nodes if not node.domain for name in node.output[:1]}

    def maker(name: str, *ops: str) -> NodeProto | None:
        node = makers.get(name)
        return node if node and node.op_type in ops and node.input else None

    def joined(node: NodeProto, sums: str, scales: str) -> NodeProto | None:
        cast, both = maker(sums, "Cast"), maker(scales, "Mul")
        product = cast and maker(cast.input[0], "MatMulInteger", "ConvInteger")
        rounding = product and maker(product.input[0], "DynamicQuantizeLinear")
        if not (cast and both and product and rounding) or len(rounding.output) != 3:
            return None
        weight_scales = [name for name in both.input if name != rounding.output[1]]
        is_float = any(a.name == "to" and a.i == _FLOAT for a in cast.attribute)
        is_centred = product.input[2:3] == rounding.output[2:]
        if not (is_float and is_centred and len(both.input) == 2 and len(weight_scales) == 1):
            return None
        return type(node)(
            op_type=product.op_type,
            domain=_OWN,
            name=product.name,
            input=[rounding.input[0], product.input[1], *weight_scales, *product.input[3:4]],
            output=node.output,
            attribute=product.attribute,
        )

    def fused(node: NodeProto) -> NodeProto:
        if node.op_type != "Mul" or node.domain or len(node.input) != 2:
            return node
        return joined(node, *node.input) or joined(node, *node.input[::-1]) or node

    return list(map(fused, nodes))


def _is_one_number(scale: Tensor) -> bool:
    return emit.is_single(scale) and scale.ndim < 2


def _is_by_column(scale: Tensor, w: Tensor) -> bool:
    """Whether onnxruntime scales within the product. Other scales apply to its whole result."""
    return scale.ndim < 2 or (scale.ndim == w.ndim and scale.shape[-2:] == (1, w.shape[-1]))


@reg_onnx_import("MatMulInteger", domain=_OWN)
@reg_onnx_import("DynamicQuantizeMatMul", domain=ORT)
def dynamic_matmul(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    emit.require(not bias or _is_by_column(scale, w), _SCALES_BIAS)
    first, is_inner = len(current().steps), scale.ndim < 2
    y = emit.matmul(x, dequantize(node, w, scale if is_inner else emit.const(1.0), zero, axis=-1))
    mark_dynamic(current().steps[first:])
    y = y if is_inner else y * scale
    return y + bias if bias else y


@reg_onnx_import("ConvInteger", domain=_OWN)
def dynamic_conv(
    node: OnnxNode, x: Tensor, w: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    first, is_inner = len(current().steps), _is_one_number(scale)
    weight = dequantize(node, w, scale if is_inner else emit.const(1.0), zero, axis=0)
    y = convolve(node, x, weight, **attrs)
    mark_dynamic(current().steps[first:])
    return y if is_inner else y * scale


@reg_onnx_import("MatMulIntegerToFloat", domain=ORT)
def integer_matmul_to_float(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if x := current().unrounded(a, a_scale, a_zero):
        return dynamic_matmul(node, x, b, b_scale, b_zero, bias)
    # The scales apply to the product, and onnxruntime takes the two in either order.
    if _is_one_number(b_scale) and not _is_one_number(a_scale):
        a_scale, b_scale = b_scale, a_scale
    if _is_one_number(a_scale) and _is_by_column(b_scale, b):
        y = emit.matmul(
            dequantize(node, a, a_scale, a_zero, axis=-2),
            dequantize(node, b, b_scale, b_zero, axis=-1),
        )
        return y + bias if bias else y
    emit.require(not bias, _SCALES_BIAS)
    one = emit.const(1.0)
    steps = dequantize(node, a, one, a_zero, axis=-2), dequantize(node, b, one, b_zero, axis=-1)
    return emit.matmul(*steps) * a_scale * b_scale


@reg_onnx_import("QAttention", domain=ORT)
def quantized_attention(
    node: OnnxNode,
    q: Tensor,
    w: Tensor,
    bias: Tensor,
    scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    if unknown := attrs.keys() - {"scale"}:
        raise ConversionError(f"the attribute {min(unknown)!r} is not supported")
    first, x = len(current().steps), current().unrounded(q, scale, zero)
    real = x or dequantize(node, q, scale, zero), dequantize(node, w, w_scale, w_zero, axis=-1)
    attrs |= {"mask_filter_value": mask_filter_value, "unidirectional": unidirectional}
    results = attention(node, *real, bias, mask, past, num_heads=num_heads, **attrs)
    mark_dynamic(current().steps[first:] if x else ())
    return results


@reg_onnx_import("QEmbedLayerNormalization", domain=ORT)
def quantized_embedding(
    node: OnnxNode, ids: Tensor, *inputs: Tensor, epsilon: float = 1e-12
) -> list[Tensor]:
    """After the segment ids come three tables, gamma and beta; the mask; then scales and zeros."""
    if len(inputs) != 17:
        raise ConversionError(f"expected 18 inputs, found {len(inputs) + 1}")
    coded = zip(inputs[1:6], inputs[7:12], inputs[12:], strict=True)
    real = (q and dequantize(node, q, scale, zero) for q, scale, zero in coded)
    return embed_layer_norm(node, ids, inputs[0], *(*real, inputs[6]), epsilon=epsilon)


@reg_onnx_import("DynamicQuantizeLSTM", domain=ORT)
def dynamic_lstm(node: OnnxNode, x: Tensor, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    """The format has no such LSTM, so this one computes in float, from the same weights."""
    if len(inputs) != 11 or not all((*inputs[:2], *inputs[7:])):
        raise ConversionError("it needs W and R, each with its scale and zero point")

    def real(q: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero = (emit.reshape(p, [emit.dim(q, 0), 1, -1]) for p in parameters)
        return emit.transpose(dequantize(node, q, scale, zero), [0, 2, 1])

    w, r = real(inputs[0], *inputs[7:9]), real(inputs[1], *inputs[9:])
    as_lstm = OnnxNode("LSTM", node.name, node.opset, node.outputs)
    return recur(as_lstm, x, w, r, *inputs[2:7], **attrs)
