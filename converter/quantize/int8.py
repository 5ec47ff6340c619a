"""Full int8: integer weights and activations, with float islands where int8 would not do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import numpy as np

from opulate.base.errors import ConversionError, within_memory
from opulate.converter.device import broken_rules, keep_portable
from opulate.converter.device.convolution import is_grouped
from opulate.converter.hints import annotate, forget_unknown_hints
from opulate.converter.passes.int8 import is_int8_product, lower_to_int8, weight_axis
from opulate.converter.passes.operands import is_a
from opulate.converter.quantize.calibrate import Observation, Progress, RangeMethod, calibrate
from opulate.converter.quantize.roles import Roles
from opulate.converter.quantize.scales import asymmetric, checked_samples, float_copy
from opulate.graph import Model, Node, Tensor
from opulate.graph.quantization import LARGEST_BIAS, float_values, quantization_of, symmetric
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.matmul import FullConnectionParameter
from opulate.runtime.feeds import Feeds
from opulate.schema.dtypes import FLOAT32, Array


def quantize_int8(
    model: Model,
    calibration: Iterable[Feeds],
    *,
    ranges: RangeMethod = "minmax",
    per_channel: bool = True,
    correct_bias: bool = True,
    skip: Collection[str] = (),
    progress: Progress = iter,
) -> Model:
    """A copy that computes its convolutions and products in int8. Inputs and outputs stay float.

    `calibration` holds typical inputs, each as `Session.run` takes them. `ranges` says how a
    tensor's range follows from them: "minmax" spans all values, "percentile" drops 0.01% at each
    end, and "entropy" clips where the distribution suffers least. `correct_bias` cancels the shift
    in the mean that rounding a weight causes. The nodes that `skip` names stay float.
    The samples are read one at a time, unless they are an iterator and `ranges` needs two passes.
    `progress`, such as `tqdm`, wraps each pass over the samples.
    """
    start, samples = float_copy(model, skip), checked_samples(calibration)
    options = {"per_channel": per_channel, "correct_bias": correct_bias}
    model = calibrated(start, samples, ranges=ranges, progress=progress, **options)(skip)
    if not any(node.quant_type == "QUANT_ALL" for node in model.nodes):
        raise ConversionError(
            "nothing to quantise: no convolution or matrix product has constant float weights"
        )
    return model


def calibrated(
    model: Model,
    samples: Iterable[Feeds],
    *,
    ranges: RangeMethod = "minmax",
    per_channel: bool = True,
    correct_bias: bool = True,
    progress: Progress = iter,
) -> Callable[[Collection[str]], Model]:
    """`quantize_int8` for any nodes to skip, after running the samples once."""
    start = float_copy(model, ())
    observed, broken = calibrate(start, samples, ranges, progress), broken_rules(start)
    precise = set(filter(Roles(start).must_be_precise, start.nodes))

    def quantized(skip: Collection[str]) -> Model:
        model = start.copy()
        twins = dict(zip(start.tensors, model.tensors, strict=True))
        seen = {twins[tensor]: found for tensor, found in observed.items()}
        for original, node in zip(start.nodes, model.nodes, strict=True):
            is_seen = all(tensor in seen for tensor in (*node.inputs[:1], *node.outputs))
            is_spared = node.name in skip or original in precise
            if is_seen and not is_spared and is_int8_product(node):
                _round_weight(node, seen[node.inputs[0]], per_channel, correct_bias)
        offers = {tensor: asymmetric(found.low, found.high) for tensor, found in seen.items()}
        with within_memory("quantising"):
            lower_to_int8(model, annotate(model), offers, skip)
        keep_portable(model, broken)
        forget_unknown_hints(model)
        model.validate()
        return model

    return quantized


def _round_weight(node: Node, x: Observation, per_channel: bool, correct_bias: bool) -> None:
    """Give a product a weight that is marked with its scales, and a bias to go with it."""
    axis, weight = weight_axis(node), node.inputs[1]
    values, *biases = (float_values(t, None, dequantize=False) for t in node.inputs[1:])
    if axis is None or not all(np.isfinite(array).all() for array in (values, *biases)):
        return
    bias = np.zeros(values.shape[axis]) + (biases[0].ravel() if biases else 0)
    # A channel of tiny weights under an ordinary bias would overflow the int32.
    least = np.abs(bias) / (asymmetric(x.low, x.high).scale * LARGEST_BIAS)
    # The official runtime takes only one scale for a grouped convolution.
    is_shared = not per_channel or (is_a(node, Conv2DParameter) and is_grouped(node))
    along, least = (None, least.max()) if is_shared else (axis, least)
    steps, entries = symmetric(values, along, least_scale=least)
    quant = quantization_of(Tensor.of(steps, quant=entries), axis)
    assert quant is not None
    rounded = Tensor.constant(reals := quant.dequantize(steps), weight.name, quant=entries)
    rounded.format = weight.format
    if correct_bias:
        bias += _mean_response(np.moveaxis(values - reals, axis, 0), x)
    name = node.inputs[2].name if biases else f"{node.name}_bias"
    node.inputs = [node.inputs[0], rounded, Tensor.constant(bias.astype(FLOAT32), name)]
    if is_a(node, FullConnectionParameter):
        node.update(has_bias=True)


def _mean_response(weights: Array, x: Observation) -> Array | float:
    """What `weights`, of shape [out, ..., in / groups], make of the mean of `x`."""
    outputs, depth = weights.shape[0], weights.shape[-1]
    if (means := x.channel_means) is None or means.size % depth:
        return 0.0  # the node reshapes its input, so these are not its channels
    by_group = means.reshape(-1, 1, depth)
    if len(by_group) > 1 and weights.ndim == 2:
        return 0.0
    summed = weights.reshape(outputs, -1, depth).sum(1).reshape(len(by_group), -1, depth)
    return np.asarray((summed * by_group).sum(-1).ravel())
