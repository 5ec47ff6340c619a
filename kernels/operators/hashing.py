"""HashtableLookup, CustomPredict and LshProjection."""

from __future__ import annotations

from typing import Literal

import numpy as np

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, require, require_kind, require_rank
from opulate.kernels.common.farmhash import fingerprint_of_ends
from opulate.registry import OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import FLOAT32, INT32, OBJECT, UINT8, Array


@reg_populate("HashtableLookup")
class HashtableLookupParameter(OpParameter):
    pass


@reg_populate("CustomPredict")
class PredictParameter(OpParameter):
    output_num: NonNegative
    weight_threshold: float = 0


@reg_populate("LshProjection")
class LshProjectionParameter(OpParameter):
    type: Literal["SPARSE", "DENSE"]


def _find(keys: Array, wanted: Array) -> tuple[Array, Array]:
    """Whether each of `wanted` is a key, and the rows of those that are."""
    keys = keys.ravel()
    order = np.argsort(keys, kind="stable")
    first, past = (np.searchsorted(keys, wanted, side, order) for side in ("left", "right"))
    is_found = np.asarray(first < past)
    return is_found, order[np.asarray(first)[is_found]]


@reg_shape(HashtableLookupParameter)
def lookup_shape(
    params: HashtableLookupParameter, wanted: TensorSpec, keys: TensorSpec, values: TensorSpec
) -> list[TensorSpec]:
    require_kind(wanted, "iu", "the lookups")
    require_kind(keys, "iu", "the keys")
    require(
        values.shape[:1] == (keys.size,),
        f"there are {keys.size} keys, but the values have shape {list(values.shape)}",
    )
    return [values.like((wanted.size, *values.shape[1:])), TensorSpec([wanted.size], UINT8)]


@reg_kernel(HashtableLookupParameter)
def lookup(
    params: HashtableLookupParameter, wanted: Array, keys: Array, values: Array
) -> tuple[Array, Array]:
    """The rows of `values`, zero or empty for a miss; and 1 for each hit."""
    is_found, rows = _find(keys, wanted.ravel())
    blank = b"" if values.dtype == OBJECT else 0
    found = np.full((wanted.size, *values.shape[1:]), blank, values.dtype)
    found[is_found] = values[rows]
    return found, is_found.astype(UINT8)


@reg_shape(PredictParameter)
def predict_shape(
    params: PredictParameter,
    features: TensorSpec,
    keys: TensorSpec,
    labels: TensorSpec,
    weights: TensorSpec,
) -> list[TensorSpec]:
    for name, spec in ("features", features), ("keys", keys), ("labels", labels):
        require_kind(spec, "i", name)
    require_kind(weights, "f", "weights")
    require_rank(labels, 2, "labels")
    require(
        labels.shape == weights.shape and labels.shape[0] == keys.size,
        f"labels {list(labels.shape)} and weights {list(weights.shape)} must each have "
        f"a row for each of the {keys.size} keys",
    )
    current_limits().check_tensor((features.size, labels.shape[1]), 8)
    return [TensorSpec([params.output_num], dtype) for dtype in (INT32, FLOAT32)]


@reg_kernel(PredictParameter)
def predict(
    params: PredictParameter, features: Array, keys: Array, labels: Array, weights: Array
) -> tuple[Array, Array]:
    """The labels with the most weight over all features, and their mean weights; then -1 and 0."""
    _, rows = _find(keys, features.ravel())
    named, first, which = np.unique(labels[rows].ravel(), return_index=True, return_inverse=True)
    totals = np.zeros(len(named), FLOAT32)
    np.add.at(totals, which, weights[rows].ravel() / features.size)
    best = np.lexsort((first, -totals))[: params.output_num]
    best = best[totals[best] >= params.weight_threshold]
    chosen, shares = np.full(params.output_num, -1, INT32), np.zeros(params.output_num, FLOAT32)
    chosen[: len(best)], shares[: len(best)] = named[best], totals[best]
    return chosen, shares


@reg_shape(LshProjectionParameter)
def projection_shape(
    params: LshProjectionParameter,
    seeds: TensorSpec,
    features: TensorSpec,
    weights: TensorSpec | None = None,
) -> TensorSpec:
    require_rank(seeds, 2, "seeds")
    require_kind(seeds, "f", "seeds")
    require_kind(features, "iu", "features")
    require(seeds.shape[1] <= 32, f"a hash has at most 32 bits, but there are {seeds.shape[1]}")
    if weights is not None:
        require_kind(weights, "f", "weights")
        require(
            weights.size == features.size,
            f"there are {features.size} features, but {weights.size} weights",
        )
    current_limits().check_tensor((seeds.size, features.size), 8)
    return TensorSpec([seeds.size if params.type == "DENSE" else seeds.shape[0]], INT32)


@reg_kernel(LshProjectionParameter)
def projection(
    params: LshProjectionParameter, seeds: Array, features: Array, weights: Array | None = None
) -> Array:
    """A bit for each seed: the sign of the weighted sum of its hashes with every feature."""
    seed_bits = seeds.astype(FLOAT32).view(np.uint32).astype(np.uint64)
    words = seed_bits[..., None] | features.ravel().astype(np.uint64) << np.uint64(32)
    hashes = fingerprint_of_ends(words, words, 8).view(np.int64).astype(np.float64)
    bits = (hashes.sum(axis=-1) if weights is None else hashes @ weights.ravel()) > 0
    if params.type == "DENSE":
        return np.asarray(bits, INT32).ravel()
    rows, width = bits.shape
    packed = bits @ (1 << np.arange(width, dtype=np.int64))[::-1]
    return np.asarray(packed + (np.arange(rows, dtype=np.int64) << width)).astype(INT32)
