"""Rounding weights to integers so that a layer's results change least."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opulate.converter.quantize.calibrate import Moments
from opulate.schema.dtypes import FLOAT32, INT8, Array

_SHRINKINGS = np.array([1, 1.04, 1.08, 1.13, 1.2, 0.95, 0.9], FLOAT32)
"""A group's peak goes to the lowest integer times one of these."""
_LEAST_DAMPING = 0.01
_BLOCK = 64
_ELEMENTS_AT_ONCE = 1 << 16


class Grid(NamedTuple):
    """The values that weights (groups, channels, depth) may take: integers times scales."""

    scales: Array
    """(groups, channels, runs), where the weights of each run along the depth share a scale."""
    low: int
    high: int

    def spread(self, depth: int) -> Array:
        runs = self.scales.shape[-1]
        return self.scales if runs == 1 else self.scales.repeat(depth // runs, -1)

    def nearest(self, values: Array, scales: Array) -> Array:
        return np.rint(values / scales).clip(self.low, self.high)


def channel_grid(filters: Array, bits: int, *, is_shared: bool, least: Array | float = 0) -> Grid:
    """A scale for each channel, or one for all, that spans the weights on both sides of zero."""
    top = (1 << bits - 1) - 1
    scales = np.maximum(np.abs(filters).max(-1, keepdims=True) / top, least).astype(FLOAT32)
    return Grid(_usable(np.full_like(scales, scales.max()) if is_shared else scales), -top, top)


def group_grid(filters: Array, bits: int, size: int, moments: Moments | None) -> Grid:
    """A scale for each run of `size`. Its peak is negative: the lowest integer has no opposite."""
    half, runs = 1 << bits - 1, filters.reshape(-1, filters.shape[-1] // size, size)
    importance = moments.mean_squares().reshape(-1, size) if moments else np.ones((1, size))
    importance = (importance / (importance.max() or 1) + 1e-6).astype(FLOAT32)
    grid = Grid(np.empty((*runs.shape[:2], 1), FLOAT32), -half, half - 1)
    step = 1 + _ELEMENTS_AT_ONCE // filters.shape[-1]
    for start in range(0, len(runs), step):
        part = runs[start : start + step]
        peaks = np.take_along_axis(part, np.abs(part).argmax(-1, keepdims=True), -1)
        tried = _usable(peaks / -half / _SHRINKINGS[: 1 if bits > 4 else None, None, None, None])
        errors = np.square(grid.nearest(part, tried) * tried - part)
        best = np.einsum("...k,...k->...", errors, importance).argmin(0)
        grid.scales[start : start + step] = np.take_along_axis(tried, best[None, ..., None], 0)[0]
    return grid._replace(scales=grid.scales.reshape(*filters.shape[:2], -1))


def _usable(scales: Array) -> Array:
    return np.where(np.abs(scales) < np.finfo(FLOAT32).tiny, np.float32(1), scales)


def rounded(filters: Array, grid: Grid, products: Array | None) -> Array:
    """The integers for `filters`. `products` are the mean products of the inputs, by pairs.

    Given those, the depth is rounded in order of importance, and each error is made up for by the
    weights that are still to come. That is GPTQ, in the form that needs one Cholesky factor.
    """
    dtype, depth = INT8 if grid.high < 128 else np.int16, filters.shape[-1]
    if products is None:
        return grid.nearest(filters, grid.spread(depth)).astype(dtype)
    energy = np.einsum("gkk->k", products)
    order = np.argsort(-energy, kind="stable")
    feedback = _feedback(products.take(order[::-1], 1).take(order[::-1], 2))
    weights = np.ascontiguousarray(filters.transpose(0, 2, 1)[:, order])
    scales = np.ascontiguousarray(grid.scales.transpose(0, 2, 1))
    steps, errors = np.empty(weights.shape, dtype), np.empty_like(weights)
    for start in range(0, depth, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = weights[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for at in range(start, min(start + _BLOCK, depth)):
            owed = feedback[:, at, None, start:at] @ errors[:, start:at]
            scale = scales[:, order[at] * scales.shape[1] // depth]
            steps[:, order[at]] = nearest = grid.nearest(targets[:, at - start] + owed[:, 0], scale)
            errors[:, at] = weights[:, at] - nearest * scale
    return steps.transpose(0, 2, 1)


def _feedback(last_first: Array) -> Array:
    """For each weight, the share of each earlier one's error that it takes on."""
    damped = last_first.astype(np.float64)
    diagonal = np.einsum("gkk->gk", damped)
    diagonal += _LEAST_DAMPING * np.median(diagonal, -1, keepdims=True) + 1e-6 * diagonal.max()
    diagonal[diagonal == 0] = 1
    factor = np.linalg.cholesky(damped.swapaxes(1, 2), upper=True).astype(FLOAT32)
    return np.asarray(factor[:, ::-1, ::-1] / np.einsum("gkk->gk", factor)[:, ::-1, None])
