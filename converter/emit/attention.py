"""Attention over [batch, heads, length, head size], and rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opulate.converter import emit
from opulate.graph import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * head size]."""
    x = emit.with_rank(x, 3)
    return emit.transpose(emit.reshape(x, [0, 0, heads, emit.dim(x, 2) / heads]), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    width = emit.dim(x, 1) * emit.dim(x, 3)
    return emit.reshape(emit.transpose(x, [0, 2, 1, 3]), [0, 0, width])


def hiding(is_hidden: Tensor, penalty: float = -np.inf) -> Tensor:
    """What to add to the scores so that some keys get no attention."""
    return emit.gather(emit.const([0.0, penalty]), emit.cast(is_hidden, np.int32), 0)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
) -> Tensor:
    """softmax(q kᵀ * scale + biases) v. Neighbouring heads of `q` may share one of `k` and `v`.

    `sink` is one more score in each row, which takes its share and has no value.
    """
    heads, shared = emit.fixed_extent(q, 1), emit.fixed_extent(k, 1)
    batch, _, length, size = emit.dims(q)
    group = heads // shared

    # The heads of a group become more rows, so that no key or value is copied.
    def grouped(x: Tensor) -> Tensor:
        if group == 1:
            return x
        count = 1 if x.shape[1] == 1 else shared
        x = emit.expand(x, [1, count * group, length, 1])
        return emit.reshape(x, [0, count, length * group, 0])

    factor = scale or 1 / emit.sqrt(emit.real(size))
    scores = emit.matmul(grouped(q), k, transpose_b=True) * factor
    if softcap:
        scores = emit.activation("TANH", scores / softcap) * softcap
    if biases:
        scores = scores + grouped(emit.raised_to(emit.total(biases), 4))
    if sink:
        column = emit.expand(grouped(sink), [batch, shared, length * group, 1])
        shares = emit.cut(emit.add("Softmax", emit.concat([scores, column], 3), axis=[3]), 3, 0, -1)
    else:
        shares = emit.add("Softmax", scores, axis=[3])
    return emit.reshape(emit.matmul(shares, v), [0, heads, length, 0])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, is_interleaved: bool) -> Tensor:
    """Turn pairs of each head's first elements by angles of shape [batch, length, pairs].

    A pair is two neighbours if `is_interleaved`, and otherwise one element of each half.
    """
    pairs, size = emit.fixed_extent(cos, 2), emit.fixed_extent(x, 3)
    cos, sin = (emit.unsqueeze(table, [1]) for table in (cos, sin))
    turned = emit.cut(x, 3, 0, 2 * pairs)
    if is_interleaved:
        a, b = (emit.cut(turned, 3, first, None, 2) for first in (0, 1))
    else:
        a, b = emit.split(turned, 3, [pairs, pairs])
    parts = [a * cos - b * sin, b * cos + a * sin]
    if is_interleaved:
        parts = [emit.reshape(emit.stack(parts, 4), [0, 0, 0, 2 * pairs])]
    return emit.concat([*parts, emit.cut(x, 3, 2 * pairs, size)], 3)
