"""`bake_preprocessing`: a model that takes a picture's bytes, as an app has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from opulate.base.errors import InputError, located
from opulate.converter import boundary, emit
from opulate.converter.diagnose import fix
from opulate.converter.pipeline import optimize
from opulate.graph import Model, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.graph.infer.inference import declared_spec
from opulate.graph.marks import copy_pins
from opulate.inputs.images import (
    HOW_TO_SCALE,
    ChannelOrder,
    ImageOptions,
    Layout,
    ScaleNeeded,
    has_channels_first,
    is_picture,
)
from opulate.schema.dtypes import FLOAT32, UINT8, Array

Pixels: TypeAlias = Literal["rgba", "rgb"]
Numbers: TypeAlias = float | Sequence[float] | None

_LUMA = (0.299, 0.587, 0.114)
"""ITU-R BT.601, by which Pillow makes grey."""


def bake_preprocessing(
    model: Model,
    *,
    mean: Numbers = None,
    scale: Numbers = None,
    channel_order: ChannelOrder = "rgb",
    layout: Layout | None = None,
    pixels: Pixels = "rgba",
) -> Model:
    """A copy whose pictures come in as uint8, by height, width and the channels of `pixels`.

    The other arguments say what `model` takes: (pixel - mean) * scale, in `channel_order`.
    """
    for value, choices in (
        (pixels, Pixels),
        (channel_order, ChannelOrder),
        (layout or "nhwc", Layout),
    ):
        if value not in get_args(choices):
            raise InputError(f"expected one of {list(get_args(choices))}, found {value!r}")
    model = model.copy()
    places = [at for at, x in enumerate(model.inputs) if is_picture(x.shape)]
    if not places:
        raise InputError(f"no input is a batch of pictures of 1, 3 or 4 channels: {model.inputs}")
    for place in places:
        old = model.inputs[place]
        order = boundary.ORDER_TO["NHWC"] if has_channels_first(old.shape[1:], layout) else range(4)
        *extents, channels = (old.shape[axis] for axis in order)
        with located(f"input {old.name!r}"):
            means, scales = _statistics(old, mean, scale, channels)
            mixing = _mixing(channels, channel_order, len(pixels))
        boundary.make_input_float(model, place)
        copy_pins(old, new := Tensor(old.name, (*extents, len(pixels)), UINT8), order)
        _prepend(model, place, new, mixing * scales[:, None], -means * scales, order[1] != 1)
    return fix(optimize(model))


def _statistics(x: Tensor, mean: Numbers, scale: Numbers, channels: int) -> list[Array]:
    quant = declared_spec(x).quant
    if mean is None and scale is None and x.dtype in (np.int8, np.uint8):
        mean = 128 * (x.dtype == np.int8)  # such an input takes the bytes, shifted if it is signed
        if quant:
            mean, scale = mean + quant.zero_point[0], quant.scale[0]
    elif scale is None and (quant or x.dtype.kind == "f"):
        raise ScaleNeeded(HOW_TO_SCALE)
    given = [np.ravel(0.0 if mean is None else mean), np.ravel(1.0 if scale is None else scale)]
    for name, values in zip(("mean", "scale"), given, strict=True):
        if len(values) not in (1, channels) or not np.isfinite(values).all():
            raise InputError(f"{name}: expected 1 or {channels} numbers, found {values.tolist()}")
    return [np.broadcast_to(values.astype(np.float64), channels) for values in given]


def _mixing(channels: int, order: ChannelOrder, given: int) -> Array:
    """For each of the model's channels, the share of each byte of a pixel."""
    if not 0 < channels <= given:
        raise InputError(f"it has {channels} channels, but a pixel has {given} bytes")
    if channels == 1:
        return np.array([[*_LUMA, 0][:given]])
    return np.eye(4)[[2, 1, 0, 3] if order == "bgr" else [0, 1, 2, 3]][:channels, :given]


def _prepend(
    model: Model, place: int, new: Tensor, matrix: Array, bias: Array, is_nchw: bool
) -> None:
    """One convolution does it all, since a device is slow to pick channels."""
    old, graph = model.inputs[place], Emitter()
    graph.label = f"{old.name}/pixels"
    with graph.active():
        y = graph.add(
            "Conv2DFusion", emit.cast(graph.input(new), FLOAT32), matrix[:, None, None], bias
        )
        y = graph.add("Transpose", y, boundary.ORDER_TO["NCHW"]) if is_nchw else y
        y = y if old.dtype.kind == "f" else emit.cast(graph.add("Round", y), old.dtype)
    for node in graph.steps:
        node.outputs = [old if tensor is y else tensor for tensor in node.outputs]
        node.outputs[0].name = node.name
    model.inputs[place] = new
    model.subgraphs[0].nodes[:0] = graph.steps


def baked(model: Model, image: ImageOptions, pixels: Pixels = "rgba") -> Model:
    """As `bake_preprocessing`, with a command's options."""
    return bake_preprocessing(
        model,
        mean=image.mean,
        scale=image.scale,
        channel_order=image.channel_order,
        layout=image.layout,
        pixels=pixels,
    )
