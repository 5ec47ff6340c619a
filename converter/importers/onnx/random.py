"""Random tensors. They follow the same distributions as the source's, but not its numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opulate.converter import emit
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32, DType


def _uniform(extents: emit.Extents, seed: float | None) -> Tensor:
    target = emit.vector(extents)
    if emit.known_size(target) == 0:
        return emit.scalar(_uniform([1], seed))
    # To the primitive, 0 means "no seed".
    seeds: dict[str, Any] = {} if seed is None else {"seed": hash(seed) % 2**31, "seed2": 1}
    return emit.add("UniformReal", target, **seeds)


@reg_onnx_import("RandomUniform", "RandomUniformLike")
def uniform(
    node: OnnxNode,
    like: Tensor | None = None,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    y = _uniform(emit.shape_of(like) if like else shape, seed) * (high - low) + low
    return emit.cast(y, dtype or (like or y).dtype)


@reg_onnx_import("RandomNormal", "RandomNormalLike")
def normal(
    node: OnnxNode,
    like: Tensor | None = None,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    pattern = emit.cast(like, FLOAT32) if like else emit.full(shape, 0.0)
    y = emit.add("RandomNormal", pattern, seed=seed, mean=mean, scale=scale)
    return emit.cast(y, dtype or (like or y).dtype)


@reg_onnx_import("Bernoulli")
def bernoulli(
    node: OnnxNode, chance: Tensor, *, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    is_hit = _uniform(emit.shape_of(chance), seed) < emit.cast(chance, FLOAT32)
    return emit.cast(is_hit, dtype or chance.dtype)


@reg_onnx_import("Multinomial")
def multinomial(
    node: OnnxNode,
    logits: Tensor,
    *,
    dtype: DType = INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    logits = emit.cast(emit.with_rank(logits, 2), FLOAT32)
    bounds = emit.cumsum(emit.add("Softmax", logits, axis=[1]), 1)
    draws = _uniform([emit.dim(logits, 0), sample_size], seed) * emit.cut(bounds, 1, -1, None)
    passed = emit.unsqueeze(bounds, [1]) <= emit.unsqueeze(draws, [2])
    return emit.cast(emit.reduce("Sum", emit.cast(passed, INT32), [2]), dtype)
