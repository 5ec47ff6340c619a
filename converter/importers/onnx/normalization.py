"""Normalisation. RMSNormalization and MeanVarianceNormalization use ONNX's own definitions."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.emit import normalization
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor


@reg_onnx_import("BatchNormalization")
def batch_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    scale, bias, mean, variance = (emit.cast(v, x.dtype) for v in (scale, bias, mean, variance))
    running = []
    if training_mode:
        seen = normalization.batch_moments(x)
        pairs = zip((mean, variance), seen, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = seen
    return [normalization.batch_norm(x, scale, bias, mean, variance, epsilon), *running]


@reg_onnx_import("InstanceNormalization")
def instance_norm(
    node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return normalization.instance_norm(x, scale, bias, epsilon)


@reg_onnx_import("GroupNormalization")
def group_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if node.opset >= 21:
        return normalization.group_norm(x, num_groups, scale, bias, epsilon)
    # Scale and bias had an element for each group, not for each channel.
    groups = emit.standardized(emit.reshape(x, [0, num_groups, -1]), [2], epsilon)
    groups = groups * emit.along(scale, 1, 3) + emit.along(bias, 1, 3)
    return emit.reshape(groups, emit.shape_of(x))


@reg_onnx_import("LayerNormalization")
def layer_norm(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    return normalization.layer_norm(x, scale, bias, axis, epsilon)


@reg_onnx_import("LpNormalization")
def lp_norm(node: OnnxNode, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    norm = emit.reduce("Sum", emit.absolute(x) if p == 1 else x * x, [axis], keep=True)
    norm = norm if p == 1 else emit.sqrt(norm)
    return x / (norm + emit.cast(emit.equal(norm, 0), x.dtype))


@reg_onnx_import("LRN")
def local_response_norm(
    node: OnnxNode,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    return normalization.local_response_norm(x, size, alpha, beta, bias)
