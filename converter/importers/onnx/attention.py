"""onnxruntime's fused attention operators, as its CPU kernels compute them."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.attention import attend, hiding, merge_heads, rotate, split_heads
from opulate.converter.importers.onnx.fused import rms_normalized
from opulate.converter.importers.onnx.table import ORT, OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32

_MASK_FILTER = -10000.0


def _refuse(**inputs: Tensor | None) -> None:
    for name, given in inputs.items():
        if given:
            raise ConversionError(f"the input {name} is not supported")


def _per_sample(x: Tensor) -> Tensor:
    return emit.reshape(emit.cast(x, INT32), [-1, 1])


def _rotated(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int, width: int = 0
) -> Tensor:
    tables = (emit.cut(table, 1, 0, width // 2 or None) for table in (cos, sin))
    angles = (emit.gather(table, positions, 0) for table in tables)
    return rotate(x, *angles, is_interleaved=bool(interleaved))


@reg_onnx_import("RotaryEmbedding", domain=ORT)
def rotary_embedding(
    node: OnnxNode,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1.0)
    heads = x
    if x.ndim == 3:
        count = num_heads or emit.fixed_extent(x, 2) // (2 * emit.fixed_extent(cos, 1))
        heads = split_heads(x, count)
    if positions.ndim < 2:  # only the first is given
        positions = _per_sample(positions) + emit.arange(emit.dim(heads, 2))
    y = _rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return merge_heads(y) if x.ndim == 3 else y


@reg_onnx_import("GroupQueryAttention", domain=ORT)
def group_query_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    _refuse(k_scale=k_scale, v_scale=v_scale)
    if not (seqlens_k and total_length) or (do_rotary and not (cos and sin)):
        raise ConversionError("it lacks its sequence lengths, or the tables for do_rotary")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ConversionError(f"{num_heads} heads cannot share {kv_num_heads} evenly")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if k and v:
        q, k, v = map(split_heads, (q, k, v), counts)
    else:
        q, k, v = emit.split(split_heads(q, sum(counts)), 1, counts)
    if q_gain and k_gain:
        q, k = (rms_normalized(x, 3, qk_norm_epsilon)[0] * g for x, g in ((q, q_gain), (k, k_gain)))

    # A first prompt starts at 0 and may be padded at its end. Later tokens end at `seqlens_k`.
    length, total = emit.dim(q, 2), emit.cast(emit.scalar(total_length), INT32)
    last, is_later = _per_sample(seqlens_k), emit.minimum(total - length, 1)
    start = (last + 1 - length) * is_later
    positions = start + emit.arange(length)
    if do_rotary and cos and sin:
        turns = positions
        if position_ids:  # of a first prompt's, only the first is read
            first = emit.gather(emit.reshape(position_ids, [-1]), 0, 0)
            turns = position_ids * is_later + (first + positions) * (1 - is_later)
        q, k = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    if past_key and past_value:
        k, v = _cached(past_key, k, start, total), _cached(past_value, v, start, total)

    newest = emit.minimum(positions, last) if causal else last
    age = emit.unsqueeze(newest, [1, 3]) - emit.arange(emit.dim(k, 2))
    biases = [hiding((age < 0) | (age >= local_window_size) if local_window_size > 0 else age < 0)]
    if attention_bias:  # it does not cover a cache's spare room
        spare = emit.dim(k, 2) - emit.dim(attention_bias, 3)
        biases.append(emit.pad_axis(attention_bias, 3, 0, spare))
    if not head_sink and smooth_softmax == 1:
        head_sink = emit.const([0.0])
    sink = head_sink and emit.reshape(head_sink, [1, -1, 1, 1])
    return [merge_heads(attend(q, k, v, biases, scale=scale, softcap=softcap, sink=sink)), k, v]


def _cached(past: Tensor, new: Tensor, start: Tensor, total: Tensor) -> Tensor:
    """Each sample's first `start` rows of `past`, then `new`, then zeros. `past` may have room."""
    batch, heads, length, size = emit.dims(new)
    held = emit.dim(emit.with_rank(past, 4), 2)
    rows = emit.concat([past, new, emit.cut(new, 2, 0, 1) * 0], 2)
    places = emit.arange(emit.maximum(total, held))
    is_new = emit.cast(places >= start, INT32)
    picks = emit.minimum(places + is_new * (held - start), held + length)
    firsts = emit.reshape(emit.arange(batch * heads) * (held + length + 1), [-1, heads, 1])
    return emit.gather(emit.reshape(rows, [-1, size]), firsts + emit.unsqueeze(picks, [1]), 0)


@reg_onnx_import("MultiHeadAttention", domain=ORT)
def multi_head_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    _refuse(past_sequence_length=past_sequence_length)
    if bias:
        width = emit.dim(q, 2)
        offsets = emit.split(bias, 0, [width, width, emit.dim(bias, 0) - width * 2])
        q, k, v = (x + b if x.ndim == 3 else x for x, b in zip((q, k, v), offsets, strict=True))
    q, k, v = (x if x.ndim == 4 else split_heads(x, num_heads) for x in (q, k, v))
    held = emit.const(0)
    if past_key and past_value:
        held = emit.dim(past_key, 2)
        k, v = emit.concat([past_key, k], 2), emit.concat([past_value, v], 2)
    k, v = (emit.reshape(x, [0, num_heads, 0, 0]) for x in (k, v))
    length, keys = emit.dim(q, 2), emit.arange(emit.dim(k, 2))
    biases = [attention_bias] if attention_bias else []
    if mask:
        biases.append(hiding(_padding(mask, keys, emit.dim(q, 0)), mask_filter_value))
    if unidirectional:
        queries = emit.arange(length)
        is_last = (queries + 1) / length  # that one sees every key, however many there are
        newest = queries + held + is_last * emit.dim(k, 2)
        biases.append(hiding(keys > emit.unsqueeze(newest, [1])))
    return [merge_heads(attend(q, k, v, biases, scale=scale)), k, v]


def _padding(mask: Tensor, keys: Tensor, batch: Tensor) -> Tensor:
    """Which keys are padding, from flags, or from each sample's end and then perhaps its start."""
    if mask.ndim in (2, 3):
        return emit.unsqueeze(mask, range(1, 5 - mask.ndim)) <= 0
    bounds = emit.reshape(emit.with_rank(mask, 1), [-1, batch, 1, 1, 1])
    if bounds.shape[0] > 2:
        raise ConversionError("a mask of cumulative lengths is not supported")
    is_late = keys >= emit.gather(bounds, 0, 0)
    if bounds.shape[0] == 1:
        return is_late
    second = emit.dim(bounds, 0) - 1
    return is_late | (keys < emit.gather(bounds, second, 0) * second)


@reg_onnx_import("Attention", domain=ORT)
def attention(
    node: OnnxNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    projected = emit.matmul(x, weight)
    sizes = qkv_hidden_sizes or [emit.fixed_extent(weight, 1) // 3] * 3
    q, k, v = emit.split(projected + bias if bias else projected, 2, sizes)
    halves = [emit.gather(past, half, 0) for half in (0, 1)] if past else []
    y, *present = multi_head_attention(
        node,
        q,
        k,
        v,
        *(None, mask, attention_bias, *halves),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [y, emit.stack(present, 0)] if node.wants(1) else [y]
