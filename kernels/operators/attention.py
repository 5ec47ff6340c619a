"""Attention: multi-head, with its projections, in the forms that the official converter fuses.

After q, k and v come, with weights as [in, out] and D = head_num * head_size:

- w_qkv, w_out, bias_qkv, bias_out, mask?
- w_qkv, w_out, position_bias, mask?
- with `cross`, either of those with w_q, w_kv in place of w_qkv
- positions, w_q, w_k, w_v, w_positions, u, v, w_out, and perhaps the biases of q, k, v and out,
  as in Transformer-XL
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, require, require_kind
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, Shape

_MASKED_OUT = -10000.0
_RELATIVE_COUNTS = (8, 12)
_NO_BIASES = (None,) * 4


@reg_populate("Attention")
class AttentionParameter(OpParameter):
    head_num: NonNegative = 0
    head_size: NonNegative = 0
    cross: bool = False
    scale: Annotated[float, Field(allow_inf_nan=False)] = 0
    """The factor on the logits. 0 means 1 / sqrt(head_size)."""

    def flops(self, site: Site) -> int:
        q, k, *_ = site.inputs
        width = site.outputs[0].shape[-1]
        return 4 * width * (q.size + k.size + math.prod(q.shape[:-1]) * k.shape[-2])


class _Operands(NamedTuple):
    """The inputs after q, k and v, whichever form they came in."""

    heads: int
    head_size: int
    weights: Sequence[Array]
    """The weights of q, k, v and the output. `biases` has the same order."""
    biases: Sequence[Array | None]
    position_bias: Array | None = None
    mask: Array | None = None
    relative: Sequence[Array] = ()
    """positions, w_positions, u and v."""


def _require_shape(name: str, found: Shape, expected: Shape) -> None:
    require(found == expected, f"{name} must have shape {list(expected)}, found {list(found)}")


def _parts(name: str, x: Array, count: int, width: int) -> list[Array]:
    _require_shape(name, x.shape, (*x.shape[:-1], count * width))
    return np.split(x, count, axis=-1)


def _sorted_out(params: AttentionParameter, operands: Sequence[Array]) -> _Operands:
    if len(operands) in _RELATIVE_COUNTS:
        positions, w_q, w_k, w_v, w_positions, u, v, w_out, *given = operands
        require(u.ndim == 2 and u.size, f"u must be [heads, head size], found {list(u.shape)}")
        relative = positions, w_positions, u, v
        weights, (heads, size) = [w_q, w_k, w_v, w_out], u.shape
        return _Operands(heads, size, weights, given or _NO_BIASES, relative=relative)
    heads, size = params.head_num, params.head_size
    require(heads and size, f"head_num and head_size must be positive, found {heads} and {size}")
    rest = list(operands[2 + params.cross :])
    has_biases = bool(rest) and rest[0].ndim == 1
    require(
        1 <= len(rest) - has_biases <= 2,
        f"expected q, k, v, {'w_q, w_kv' if params.cross else 'w_qkv'}, w_out, then two biases or "
        f"a position bias, then perhaps a mask; found {len(operands) + 3} inputs",
    )
    if params.cross:
        weights = [operands[0], *_parts("w_kv", operands[1], 2, heads * size), operands[2]]
    else:
        weights = [*_parts("w_qkv", operands[0], 3, heads * size), operands[1]]
    mask = rest[-1] if len(rest) - has_biases == 2 else None
    if has_biases:
        biases = [*_parts("bias_qkv", rest[0], 3, heads * size), rest[1]]
        return _Operands(heads, size, weights, biases, mask=mask)
    return _Operands(heads, size, weights, _NO_BIASES, rest[0], mask)


@reg_shape(AttentionParameter)
def attention_shape(
    params: AttentionParameter, q: TensorSpec, k: TensorSpec, v: TensorSpec, *operands: TensorSpec
) -> list[TensorSpec]:
    require(
        q.ndim in (2, 3) and q.ndim == k.ndim and q.shape[:-2] == k.shape[:-2] and k.shape[-2],
        f"q and k must be [batch, length, width], found {list(q.shape)} and {list(k.shape)}",
    )
    _require_shape("v", v.shape, (*k.shape[:-1], *v.shape[-1:]))
    for position, spec in enumerate((q, k, v, *operands)):
        require_kind(spec, "f" if position < 6 else "fbiu", f"input {position}")
    found = _sorted_out(params, [np.broadcast_to(np.float32(0), spec.shape) for spec in operands])
    width, out = found.heads * found.head_size, found.weights[3].shape[-1:]
    shapes = [*((x.shape[-1], width) for x in (q, k, v)), (width, *(out or [width]))]
    for name, w, bias, shape in zip("qkvo", found.weights, found.biases, shapes, strict=True):
        _require_shape(f"the weight of {name}", w.shape, shape)
        if bias is not None:
            _require_shape(f"the bias of {name}", bias.shape, shape[1:])
    batch, queries, keys = math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2]
    _check_logit_terms(found, (batch, found.heads, queries, keys))
    current_limits().check_tensor((batch, max(queries, 2 * keys), width), q.dtype.itemsize)
    return [
        q.like((*q.shape[:-1], *out)),
        q.like((batch, found.heads, found.head_size, keys)),
        q.like((batch, found.heads, keys, found.head_size)),
    ]


def _check_logit_terms(found: _Operands, logits: Shape) -> None:
    batch, _, queries, keys = logits
    current_limits().check_tensor(logits, 8)
    terms = {"the position bias": found.position_bias, "the mask": _per_head(found.mask)}
    for name, term in terms.items():
        if term is not None:
            pairs = zip(term.shape[::-1], logits[::-1], strict=False)
            fits = term.ndim <= 4 and all(extent in (1, whole) for extent, whole in pairs)
            require(fits, f"{name} of shape {list(term.shape)} does not fit {list(logits)}")
    if found.relative:
        positions, w, u, v = found.relative
        _require_shape("v", v.shape, u.shape)
        _require_shape("w_positions", w.shape, (*positions.shape[-1:], u.size))
        _require_shape("positions", positions.shape, (batch, 2 * keys, *w.shape[:1]))
        require(queries <= keys, f"{queries} queries are more than the {keys} keys")


def _per_head(mask: Array | None) -> Array | None:
    return mask[:, None] if mask is not None and mask.ndim == 3 else mask


@reg_kernel(AttentionParameter)
def attention(
    params: AttentionParameter, q: Array, k: Array, v: Array, *operands: Array
) -> list[Array]:
    """The result, keys [batch, heads, size, length] and values [batch, heads, length, size]."""
    found = _sorted_out(params, operands)

    def heads_of(x: Array, w: Array, bias: Array | None = None) -> Array:
        shape = math.prod(x.shape[:-2]), x.shape[-2], found.heads, found.head_size
        return _affine(x, w, bias).astype(q.dtype, copy=False).reshape(shape).swapaxes(1, 2)

    queries, keys, values = map(heads_of, (q, k, v), found.weights, found.biases)
    keys = keys.swapaxes(2, 3)
    if found.relative:
        positions, w, of_content, of_position = found.relative
        logits = (queries + of_content[:, None]) @ keys
        by_distance = (queries + of_position[:, None]) @ heads_of(positions, w).swapaxes(2, 3)
        rows, columns = np.ogrid[: logits.shape[2], : logits.shape[3]]
        logits += by_distance[..., rows, len(rows) - rows + columns]
    else:
        logits = queries @ keys
    logits *= params.scale or 1 / math.sqrt(found.head_size)
    if found.position_bias is not None:
        logits += found.position_bias
    if (mask := _per_head(found.mask)) is not None:
        logits += (1 - mask.astype(q.dtype)) * _MASKED_OUT
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    mixed = shares @ values / shares.sum(axis=-1, keepdims=True)
    joined = mixed.swapaxes(1, 2).reshape(*q.shape[:-1], found.heads * found.head_size)
    return [_affine(joined, found.weights[3], found.biases[3]).astype(q.dtype), keys, values]


def _affine(x: Array, w: Array, bias: Array | None) -> Array:
    return np.asarray(x @ w if bias is None else x @ w + bias)
