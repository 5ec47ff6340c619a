"""BatchNormGrad and LayerNormGrad."""

from __future__ import annotations

from opulate.kernels.common.checks import checked_axis, require
from opulate.kernels.common.formulas import Value, averaged, reshaped, shaped_like, summed
from opulate.registry import OpParameter, Site, reg_lowering, reg_populate
from opulate.registry.lowering import Graph

_LAYER_EPSILON = 1e-12
"""The device's, for a node whose variance comes from no layer norm of the graph."""


@reg_populate("BatchNormGrad")
class BatchNormGradParameter(OpParameter):
    """The outputs are the gradients of x, the scale and the offset."""

    epsilon: float = 0.0
    is_training: bool = False
    """Whether the mean and variance are those of x, and so have gradients of their own."""


@reg_lowering(BatchNormGradParameter)
def batch_norm_grad(
    params: BatchNormGradParameter,
    graph: Graph,
    dy: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    reserve: Value = None,
    *,
    site: Site,
) -> list[Value]:
    if "FusedBatchNormGradCPU" in site.name:  # only its name tells that it takes the offset too
        require(reserve is not None, "expected the inputs (dy, x, scale, offset, mean, variance)")
        mean, variance = variance, reserve
    dy, axes = shaped_like(graph, dy, x, "dy"), range(x.ndim - 1)
    gain, mean, variance = (reshaped(graph, t, x.shape[-1:]) for t in (scale, mean, variance))
    inverse = graph.add("Rsqrt", variance + params.epsilon)
    standard = (x - mean) * inverse
    d_offset, d_scale = summed(graph, dy, axes), summed(graph, dy * standard, axes)
    if params.is_training:
        share = graph.apply("DivFusion", d_offset * 0 + x.shape[-1], x.size)
        dy = dy - d_offset * share - standard * (d_scale * share)
    return [dy * (gain * inverse), *(reshaped(graph, d, scale.shape) for d in (d_scale, d_offset))]


@reg_populate("LayerNormGrad")
class LayerNormGradParameter(OpParameter):
    """The outputs are the gradients of x, gamma and beta."""

    begin_norm_axis: int = 0
    begin_params_axis: int = 0


@reg_lowering(LayerNormGradParameter)
def layer_norm_grad(
    params: LayerNormGradParameter,
    graph: Graph,
    x: Value,
    dy: Value,
    variance: Value,
    mean: Value,
    gamma: Value,
    epsilon: Value = _LAYER_EPSILON,
) -> list[Value]:
    first = checked_axis(params.begin_norm_axis, x.ndim, "begin_norm_axis")
    shared = checked_axis(params.begin_params_axis, x.ndim, "begin_params_axis")
    axes, by_row = range(first, x.ndim), (*x.shape[:first], *[1] * (x.ndim - first))
    inverse = graph.add("Rsqrt", reshaped(graph, variance, by_row) + epsilon)
    standard = (x - reshaped(graph, mean, by_row)) * inverse
    dy = shaped_like(graph, dy, x, "dy")
    scaled = dy * reshaped(graph, gamma, x.shape[shared:])
    along, across = averaged(graph, scaled * standard, axes), averaged(graph, scaled, axes)
    sums = (summed(graph, terms, range(shared)) for terms in (dy * standard, dy))
    dx = (scaled - across - standard * along) * inverse
    return [dx, *(reshaped(graph, total, gamma.shape) for total in sums)]
