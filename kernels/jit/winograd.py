"""3×3 convolution by Winograd's minimal filtering, F(m×m, 3×3).

Patches of (m + 2)² pixels go to a basis in which convolution is one product per point. That takes
2.25 (m = 2) or 4 (m = 4) times fewer multiplications, which become (m + 2)² matrix products.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.base.sizes import typical
from opulate.kernels.common.views import laid_over, strided
from opulate.kernels.common.winograd import matrices
from opulate.kernels.jit import gemm
from opulate.kernels.jit.access import Arguments, load_floats, offsets, vectors
from opulate.kernels.jit.finish import Finish, plain_finish
from opulate.kernels.jit.ir import FLOAT, Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import FLOAT32, Array, Shape

_CYCLES_PER_WEIGHT = 4
"""To bring a vector of weights from memory, which the transformed ones seldom leave."""
_MAX_WEIGHT_BYTES = 8 << 20
"""Past this, a layer gains little, since it waits for memory, and takes a great deal more of it."""
_CYCLES_PER_POINT = 6
"""To transform one vector, to or from a point."""


def best_tile(output_shape: Shape, channels: int) -> int | None:
    """The m that is expected to be quickest, or None if that is plain convolution."""
    batch, height, width, filters = map(typical, output_shape)
    lanes = current_target().lanes
    inputs, outputs = math.ceil(channels / lanes), math.ceil(filters / lanes)

    def cycles(tile: int | None) -> float:
        if tile is None:
            return 9 * channels * outputs * max(batch * height * width / 2, _CYCLES_PER_WEIGHT)
        if 4 * (tile + 2) ** 2 * channels * filters > _MAX_WEIGHT_BYTES:
            return math.inf
        patches = batch * math.ceil(height / tile) * math.ceil(width / tile)
        products = channels * outputs * (patches / 2 + _CYCLES_PER_WEIGHT)
        return (tile + 2) ** 2 * (products + _CYCLES_PER_POINT * patches * (inputs + outputs))

    return min((None, 2, 4), key=cycles)


def pack(weights: Array, bias: Array, tile: int) -> gemm.Right:
    """`weights` (out, 3, 3, in), as one matrix for each point."""
    _, of_weights, of_output = matrices(tile)
    both_ways = np.kron(of_weights, of_weights).astype(np.float32)
    # The bias is the points that transform back to a constant.
    ones = np.linalg.lstsq(of_output, np.ones(tile))[0]
    initial = np.outer(np.kron(ones, ones), bias)
    taps = weights.reshape(len(weights), 9, -1).transpose(1, 2, 0)
    return gemm.pack(taps, initial, FLOAT_PRODUCT, lambda block: np.tensordot(both_ways, block, 1))


def _combination(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(
        ((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    (first, total), *rest = terms
    total = total if first == 1 else total * first
    for coefficient, value in rest:
        if abs(coefficient) == 1:
            total = total + value if coefficient > 0 else total - value
        else:
            total = value.fma(coefficient, total)
    return total


def _to_points(tile: int, line: Sequence[Value]) -> list[Value]:
    """The rows for p and -p share their odd terms, and their even ones but for the sign."""
    of_input = matrices(tile)[0]
    is_odd = np.arange(tile + 2) % 2
    result = [_combination(of_input[0], line)]
    for row in of_input[1:-1:2]:
        # The last odd term is absent and the last even one is 1, by the degree of the polynomial.
        even, odd = _combination(row * (1 - is_odd), line), row * is_odd
        factor = odd[tile - 1]
        odd_part = _combination(odd / factor, line)
        result += [_combination((1, sign * factor), (even, odd_part)) for sign in (1, -1)]
    return [*result, _combination(of_input[-1], line)]


def _from_points(tile: int, line: Sequence[Value]) -> list[Value]:
    of_output = matrices(tile)[2]
    pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
    folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combination((row[0], *row[1:-1:2], row[-1]), (line[0], *folded[power % 2], line[-1]))
        for power, row in enumerate(of_output)
    ]


@dataclass(frozen=True)
class InputKernel:
    tile: int
    tail: int

    def emit(self, f: Function) -> None:
        span = range(self.tile + 2)
        line, pixel, plane = f.integer("x.line"), f.integer("x.pixel"), f.integer("points.plane")
        with f.loop(*f.bounds(0)) as patch:
            source = f.pointer("x") + f.pointer("x.patches")[patch]
            target = f.pointer("points") + patch * f.integer("points.patch")
            for channel, valid in vectors(f, *f.bounds(1), self.tail):
                halfway = []
                for y in span:
                    row = source + channel * 4 + line * y
                    loaded = [load_floats(row + pixel * x, "float32", valid) for x in span]
                    halfway.append(_to_points(self.tile, loaded))
                for x in span:
                    column = _to_points(self.tile, [row[x] for row in halfway])
                    for y, value in enumerate(column):
                        (target + channel * 4 + plane * (y * len(span) + x)).store(value, valid)


@dataclass(frozen=True)
class OutputKernel:
    tile: int
    tail: int
    finish: Finish

    def emit(self, f: Function) -> None:
        span, vector_bytes = range(self.tile + 2), 4 * f.lanes
        across, down, plane = f.integer("across"), f.integer("down"), f.integer("points.plane")
        height, width = f.integer("height"), f.integer("width")
        halfway = f.array(self.tile * len(span))
        with f.loop(*f.bounds(0)) as patch:
            source = f.pointer("points") + patch * f.integer("points.patch")
            image, top = patch // across // down, patch // across % down * self.tile
            left = patch % across * self.tile
            for channel, valid in vectors(f, *f.bounds(1), self.tail):
                for x in span:
                    at = [source + channel * 4 + plane * (y * len(span) + x) for y in span]
                    column = _from_points(self.tile, [load_floats(a, "float32", valid) for a in at])
                    for y, value in enumerate(column):
                        (halfway + (y * len(span) + x) * vector_bytes).store(value)
                # The patches at the bottom and right may hang over the image.
                with f.loop(0, (height - top).at_most(self.tile)) as y_in_patch:
                    stored = halfway + y_in_patch * (len(span) * vector_bytes)
                    line = [(stored + x * vector_bytes).load(FLOAT, f.lanes) for x in span]
                    for x, value in enumerate(_from_points(self.tile, line)):
                        with f.when(left + x < width):
                            cursor = self.finish.at(f, image * height + top + y_in_patch, left + x)
                            cursor.write(value, channel, valid)


@dataclass(frozen=True)
class Layout:
    """The points before and after the products, each (points, patches, channels) in scratch."""

    tile: int
    patches: int
    channels: int
    filters: int

    def _plane(self, channels: int) -> int:
        """An odd number of cache lines, so that a patch's points fall in different cache sets."""
        return ceil_divide(4 * self.patches * channels, 64) // 2 * 128 + 64

    @property
    def scratch_bytes(self) -> int:
        return (self.tile + 2) ** 2 * (self._plane(self.channels) + self._plane(self.filters))

    def _points(self, scratch: Array, start: int, channels: int) -> Array:
        shape = (self.tile + 2) ** 2, self.patches, channels
        first = laid_over(scratch, (), FLOAT32, start)
        return strided(first, shape, (self._plane(channels), 4 * channels, 4))

    def phases(
        self,
        x: Array,
        weights: gemm.Right,
        size: tuple[int, int],
        finish: Finish,
        arguments: Arguments,
        scratch: Array,
    ) -> Iterator[list[Launch]]:
        """From the bordered `x` to images of `size`."""
        middle = (self.tile + 2) ** 2 * self._plane(self.channels)
        before = self._points(scratch, 0, self.channels)
        after = self._points(scratch, middle, self.filters)
        yield [_input_launch(x, before, size, self.tile)]
        store = plain_finish(after[..., None, :])
        yield [gemm.gemm_launch(gemm.Left.of(before), weights, *store)]
        yield [_output_launch(after, size, self.tile, finish, arguments)]


def _input_launch(x: Array, points: Array, size: tuple[int, int], tile: int) -> Launch:
    """From the bordered image `x` to `points` (points, patches, channels)."""
    (batch, _, _, channels), (image, line, pixel, _) = x.shape, x.strides
    down, across = (ceil_divide(extent, tile) for extent in size)
    patches = offsets((batch, down, across), (image, line * tile, pixel * tile))
    arguments: Arguments = {"x": x, "x.patches": patches, "x.line": line, "x.pixel": pixel}
    return _launch(InputKernel(tile, channels % current_target().lanes), arguments, points)


def _output_launch(
    points: Array, size: tuple[int, int], tile: int, finish: Finish, arguments: Arguments
) -> Launch:
    """From `points` (points, patches, channels) to images of `size`."""
    height, width = size
    arguments = arguments | {
        "height": height,
        "width": width,
        "down": ceil_divide(height, tile),
        "across": ceil_divide(width, tile),
    }
    tail = points.shape[2] % current_target().lanes
    return _launch(OutputKernel(tile, tail, finish), arguments, points)


def _launch(kernel: InputKernel | OutputKernel, arguments: Arguments, points: Array) -> Launch:
    plane, patch, _ = points.strides
    lanes = current_target().lanes
    return Launch(
        kernel,
        arguments | {"points": points, "points.plane": plane, "points.patch": patch},
        window_of(points.shape[1:], (1, lanes)),
        cycles=4 * points.size // lanes,
        split_order=(0, 1),
    )
