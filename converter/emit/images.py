"""Resizing, and moving pixels into the batch, as TensorFlow does. NHWC."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.resize import Interpolation, resized_to
from opulate.converter.emit.windows import Slide
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32


def _resize(x: Tensor, size: Tensor, method: str, mode: str) -> Tensor:
    attrs = {"format": "NHWC", "method": method, "coordinate_transform_mode": mode}
    if size.data is None:
        return emit.add("Resize", x, size, **attrs)
    height, width = _size(size)
    return emit.add("Resize", x, new_height=height, new_width=width, **attrs)


def _size(size: Tensor) -> list[int]:
    sizes = emit.ints(size, "the size")
    emit.require(
        len(sizes) == 2 and min(sizes) > 0, f"expected a height and a width, found {sizes}"
    )
    return sizes


def transform_of(corners: bool, centres: bool) -> str:
    emit.require(not (corners and centres), "align_corners and half_pixel_centers are both set")
    return "align_corners" if corners else "half_pixel" if centres else "asymmetric"


def resize_bilinear(x: Tensor, size: Tensor, corners: bool, centres: bool) -> Tensor:
    return _resize(x, size, "LINEAR", transform_of(corners, centres).upper())


def resize_nearest(x: Tensor, size: Tensor, corners: bool, centres: bool) -> Tensor:
    x = emit.with_rank(x, 4)
    is_fixed = size.data is not None and min(x.shape[1:3]) > 0
    if is_fixed and (not corners) and (not np.any(np.remainder(_size(size), x.shape[1:3]))):
        return _resize(x, size, "NEAREST", "ASYMMETRIC")  # each pixel is repeated

    # Resize breaks ties in its own way, so pick the rows and columns in the source's arithmetic.
    y = x
    for axis in (1, 2):
        old, new = emit.cast(emit.dim(x, axis), FLOAT32), emit.gather(size, axis - 1, 0)
        last, steps = old - 1.0, emit.cast(new, FLOAT32)
        if corners:
            old, steps = last, emit.maximum(steps - 1.0, 1.0)
        places = emit.cast(emit.arange(new), FLOAT32) + 0.5 * centres
        places = places * (old / steps)
        places = emit.minimum(places + 0.5 * corners, last)
        y = emit.add("Gather", y, emit.cast(places, INT32), [axis])
    return y


def batch_and_space(x: Tensor, block: Tensor, edges: Tensor, *, to_batch: bool) -> Tensor:
    emit.require(x.ndim in (3, 4), f"{x} must have rank 3 or 4, found {x.ndim}")
    is_sequence = x.ndim == 3
    if is_sequence:
        x = emit.add("Unsqueeze", x, axis=2)
        block = emit.add("Concat", block, [1], axis=0)
        edges = emit.add("Concat", edges, [[0, 0]], axis=0)
    # The official runtime refuses BatchToSpaceND, and the input form of SpaceToBatch.
    primitive, block_field, edges_field = (
        ("SpaceToBatchND", "block_shape", "paddings")
        if to_batch
        else ("BatchToSpace", "block_size", "crops")
    )
    if block.data is None or edges.data is None:
        y = emit.add(primitive, x, block, edges)
    else:
        flat = emit.ints(edges, edges_field)
        attrs = {block_field: emit.ints(block, "the block"), edges_field: (flat[:2], flat[2:])}
        y = emit.add(primitive, x, **attrs)
    return emit.add("Squeeze", y, axis=2) if is_sequence else y


def resize_bicubic(x: Tensor, size: Tensor, corners: bool, centres: bool) -> Tensor:
    """TensorFlow takes the weights from a table with 1,024 steps between two pixels."""
    cubic, transform = -0.5 if centres else -0.75, transform_of(corners, centres)
    method = Interpolation("cubic", transform, "floor", cubic, excludes_outside=centres, steps=1024)
    return resized_to(x, 1, emit.scalars(size), method)


def patches(x: Tensor, rows: Slide, columns: Slide) -> Tensor:
    """What a window covers at each place: [batch, row, column, *kernel, channels]."""
    x = emit.pad(x, [(0, 0), (rows.before, rows.after), (columns.before, columns.after), (0, 0)])
    y = emit.gather(emit.gather(x, columns.padded().taps(), 2), rows.padded().taps(), 1)
    return emit.transpose(y, [0, 1, 3, 2, 4, 5])


RESIZERS = {
    "ResizeBicubic": resize_bicubic,
    "ResizeBilinear": resize_bilinear,
    "ResizeNearestNeighbor": resize_nearest,
}
