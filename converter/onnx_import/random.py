"""Random tensors. They follow the same distributions as the source's, but not its numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.table import OnnxNode, reg_onnx_import
from opulate.converter.onnx_import.values import Value, emit
from opulate.schema.dtypes import FLOAT32, INT32, DType


def _uniform(extents: move.Extents, seed: float | None) -> Value:
    target = move.vector(extents)
    if target.size == 0:
        return move.scalar(_uniform([1], seed))
    # To the primitive, 0 means "no seed".
    seeds: dict[str, Any] = {} if seed is None else {"seed": hash(seed) % 2**31, "seed2": 1}
    return emit("UniformReal", target, shape=move.shape_from(target), dtype=FLOAT32, **seeds)


@reg_onnx_import("RandomUniform", "RandomUniformLike")
def uniform(
    node: OnnxNode,
    like: Value | None = None,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Value:
    y = _uniform(move.shape_of(like) if like else shape, seed) * (high - low) + low
    return calc.cast(y, dtype or (like or y).dtype)


@reg_onnx_import("RandomNormal", "RandomNormalLike")
def normal(
    node: OnnxNode,
    like: Value | None = None,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Value:
    pattern = calc.cast(like, FLOAT32) if like else move.full(shape, 0.0)
    y = emit("RandomNormal", pattern, shape=pattern.shape, seed=seed, mean=mean, scale=scale)
    return calc.cast(y, dtype or (like or y).dtype)


@reg_onnx_import("Bernoulli")
def bernoulli(
    node: OnnxNode, chance: Value, *, dtype: DType | None = None, seed: float | None = None
) -> Value:
    is_hit = _uniform(move.shape_of(chance), seed) < calc.cast(chance, FLOAT32)
    return calc.cast(is_hit, dtype or chance.dtype)


@reg_onnx_import("Multinomial")
def multinomial(
    node: OnnxNode,
    logits: Value,
    *,
    dtype: DType = INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    logits = calc.cast(move.with_rank(logits, 2), FLOAT32)
    bounds = calc.cumsum(emit("Softmax", logits, shape=logits.shape, axis=[1]), 1)
    draws = _uniform([move.dim(logits, 0), sample_size], seed) * move.cut(bounds, 1, -1, None)
    passed = move.unsqueeze(bounds, [1]) <= move.unsqueeze(draws, [2])
    return calc.cast(calc.reduce("Sum", calc.cast(passed, INT32), [2]), dtype)
