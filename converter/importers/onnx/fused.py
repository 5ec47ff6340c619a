"""The operators into which onnxruntime's optimiser fuses norms, activations and products."""

from __future__ import annotations

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.onnx.activations import swish
from opulate.converter.importers.onnx.normalization import layer_norm
from opulate.converter.importers.onnx.table import ORT, OnnxNode, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32


def rms_normalized(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square from `axis` on, and the factor that makes it so."""
    axes = range(emit.axis_of(x, axis), x.ndim)
    inverse = 1 / emit.sqrt(emit.reduce("Mean", emit.square(x), axes, keep=True) + epsilon)
    return x * inverse, inverse


@reg_onnx_import("SimplifiedLayerNormalization")
def simplified_layer_norm(
    node: OnnxNode,
    x: Tensor,
    gain: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    normal, inverse = rms_normalized(x, axis, epsilon)
    return [normal * gain, inverse]


@reg_onnx_import("SkipLayerNormalization", domain=ORT)
def skip_layer_norm(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = (x + bias if bias else x) + skip
    return [*layer_norm(node, total, gain, offset, epsilon=epsilon), total]


@reg_onnx_import("SkipSimplifiedLayerNormalization", domain=ORT)
def skip_simplified_layer_norm(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    if node.wants(1):
        raise ConversionError("it has no mean to give as output 1")
    total = (x + bias if bias else x) + skip
    y, inverse = simplified_layer_norm(node, total, gain, epsilon=epsilon)
    return [y, inverse * 0, inverse, total]


@reg_onnx_import("EmbedLayerNormalization", domain=ORT)
def embed_layer_norm(
    node: OnnxNode,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    places: Tensor | None = None,
    segments: Tensor | None = None,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    if not (words and places and gain):
        raise ConversionError("it lacks its word embedding, its position embedding or gamma")
    positions = positions or emit.arange(emit.dim(ids, 1))
    total = emit.gather(words, ids, 0) + emit.gather(places, positions, 0)
    if segments and segment_ids:
        total = total + emit.gather(segments, segment_ids, 0)
    lengths = emit.reduce("Sum", emit.cast(emit.equal(mask, 1), INT32) if mask else ids * 0, [1])
    return [layer_norm(node, total, gain, offset, epsilon=epsilon)[0], lengths, total]


@reg_onnx_import("Gelu", "BiasGelu", "FastGelu", domain=ORT)
def biased_gelu(node: OnnxNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return emit.activation("GELU", x + bias if bias else x, approximate=node.op == "FastGelu")


@reg_onnx_import("QuickGelu", domain=ORT)
def quick_gelu(node: OnnxNode, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(node, x, alpha=alpha)


@reg_onnx_import("FusedMatMul", domain=ORT)
def fused_matmul(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Tensor:
    a, b = (
        emit.move_axis(x, 0, -2) if is_moved else x
        for x, is_moved in ((a, transbatcha), (b, transbatchb))
    )
    return emit.matmul(a, b, transpose_a=bool(transa), transpose_b=bool(transb)) * alpha
