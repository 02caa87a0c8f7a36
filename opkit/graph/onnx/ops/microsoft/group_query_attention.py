"""GroupQueryAttention: causal attention over a KV cache in which each sequence has its own length.

Sequence `b` has `seqlens_k[b] + 1` tokens after the step. Its new keys go into the cache after its
earlier ones, and zeros follow. So a batch is padded on the right, and a cache may be longer than
what it holds. Those lengths are data, and only masks and indices depend on them.
"""

import math

from opkit.core.conditions import require, require_equal
from opkit.core.dims import Dim, maximum
from opkit.core.dtypes import int64
from opkit.core.errors import GraphError, IndexingError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import lengths
from opkit.graph.onnx.ops.attention import check_heads, grouped_matmul, joined_heads, split_heads
from opkit.graph.onnx.ops.common import (
    arange_along,
    padded,
    require_one_of,
    require_shape,
    scalar,
    upcast,
    zeros,
)
from opkit.graph.onnx.ops.microsoft.attention import checked_bias, rotated, scale_for
from opkit.graph.onnx.ops.microsoft.common import INT32, refuse, require_dtype, require_floats
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> list[Tensor]:
    """Without `key` and `value`, `query` has all three side by side."""
    if min(heads, groups) < 1:
        raise InvalidValueError(f"it needs 1 or more heads, found {heads} and {groups}.")
    require(query.ndim == 3, f"'query' needs 3 axes, found shape {query.shape}.")
    if key is None and value is None:
        packed = split_heads(query, heads + 2 * groups, "query")
        return list(aten.split_with_sizes(packed, [heads, groups, groups], 1))
    if key is None or value is None:
        raise GraphError("it takes 'key' and 'value' together, or neither.")
    q = split_heads(query, heads, "query")
    require_shape(key, (*query.shape[:2], groups * q.shape[3]), "key")
    require_shape(value, key.shape, "value")
    return [q, split_heads(key, groups, "key"), split_heads(value, groups, "value")]


def _below(counts: Tensor, limit: Dim) -> Tensor:
    """The counts, with 4 axes. Looking them up checks their range, in a compiled graph too."""
    try:
        found = aten.index_select(aten.arange(limit, dtype=int64, device=counts.device), 0, counts)
    except IndexingError:
        raise IndexingError("'seqlens_k' does not fit the lengths of the cache.") from None
    return aten.reshape(found, [counts.shape[0], 1, 1, 1])


def _present(past: Tensor | None, new: Tensor, earlier: Tensor, capacity: Dim) -> Tensor:
    batch, groups, length, size = new.shape
    if past is None:
        kept = zeros([batch, groups, capacity, size], new)
    else:
        require_shape(past, (batch, groups, past.shape[2], size), "past_key and past_value")
        kept = padded(past, [(0, capacity - past.shape[2]), (0, 0)])
        kept = aten.masked_fill(kept, arange_along(capacity, 2, 4, new.device) >= earlier, 0)
    places = earlier + arange_along(length, 2, 4, new.device)
    return aten.scatter.src(kept, 2, aten.expand(places, new.shape), new)


def _softmax(scores: Tensor, is_seen: Tensor, sink: Tensor | None) -> Tensor:
    """A sink is one more score for each head, which takes its share but has no value."""
    scores = aten.masked_fill(scores, ~is_seen, -math.inf)
    if sink is None:
        return aten.masked_fill(aten._softmax(scores, 3, False), ~is_seen, 0)
    column = aten.expand(aten.reshape(upcast(sink), [-1, 1, 1]), [*scores.shape[:3], 1])
    return aten.narrow(
        aten._softmax(aten.cat([scores, column], 3), 3, False), 3, 0, scores.shape[3]
    )


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None,
    sin_cache: Tensor | None,
    position_ids: Tensor | None,
    attention_bias: Tensor | None,
    head_sink: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    query_seqlens: Tensor | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,  # of the two weights, which are refused
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    outputs: int,
) -> list[Tensor]:
    refuse(
        "GroupQueryAttention",
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        query_seqlens=query_seqlens,
        sliding_window_cache=sliding_window_cache,
    )
    require_floats(query=query, key=key, value=value, past_key=past_key, past_value=past_value)
    require_floats(query=query, attention_bias=attention_bias, head_sink=head_sink)
    require_dtype(INT32, seqlens_k=seqlens_k, total_sequence_length=total_sequence_length)
    require_one_of(qk_output, (1, 2) if outputs > 3 else (0, 1, 2), "qk_output")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    check_heads(q.shape, k.shape, v.shape)
    batch, _, length, _ = q.shape
    total, capacity, ends, earlier = _extents(
        seqlens_k, total_sequence_length, past_key, past_value, batch, length
    )
    places = earlier + arange_along(length, 2, 4, q.device)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise GraphError("with 'do_rotary', it needs 'cos_cache' and 'sin_cache'.")
        require(cos_cache.ndim == 2, f"'cos_cache' needs 2 axes, found shape {cos_cache.shape}.")
        positions = _positions(position_ids, aten.reshape(places, [batch, length]), total)
        turn = cos_cache, sin_cache, positions, rotary_interleaved, 2 * cos_cache.shape[-1]
        q, k = rotated(q, *turn), rotated(k, *turn)
    present = [_present(*pair, earlier, capacity) for pair in ((past_key, k), (past_value, v))]
    q, k, v = upcast(q), *(upcast(aten.narrow(each, 2, 0, total)) for each in present)

    keys = arange_along(total, 3, 4, q.device)
    is_seen = (keys < ends) & (keys <= places) if causal else keys < ends
    if local_window_size >= 0:
        require_one_of(causal, (1,), "causal")
        is_seen = is_seen & (keys > places - local_window_size)
    sink = zeros([num_heads], q) if head_sink is None and smooth_softmax == 1 else head_sink
    require_shape(sink, (num_heads,), "head_sink")
    bias = None if attention_bias is None else checked_bias(attention_bias, q, total)
    if sink is None and softcap <= 0 and outputs <= 3:
        mask = is_seen if bias is None else aten.masked_fill(bias, ~is_seen, -math.inf)
        y = aten.scaled_dot_product_attention(
            q, k, v, mask, scale=scale_for(q, scale), enable_gqa=True
        )
        return [joined_heads(y).to(query.dtype), *present]
    scores = grouped_matmul(q, aten.transpose(k, 2, 3)) * scale_for(q, scale)
    scores = softcap * aten.tanh(scores / softcap) if softcap > 0 else scores
    scores = scores if bias is None else scores + bias
    weights = _softmax(scores, is_seen, sink)
    shown = weights if qk_output == 2 else aten.masked_fill(scores, ~is_seen, 0)
    return [
        joined_heads(grouped_matmul(weights, v)).to(query.dtype),
        *present,
        shown.to(query.dtype),
    ]


def _extents(
    seqlens_k: Tensor,
    total_length: Tensor,
    past_key: Tensor | None,
    past_value: Tensor | None,
    batch: Dim,
    length: Dim,
) -> tuple[Dim, Dim, Tensor, Tensor]:
    """The longest sequence, the new cache's length, and each sequence's tokens after and before."""
    if (past_key is None) != (past_value is None):
        raise GraphError("it takes 'past_key' and 'past_value' together, or neither.")
    held: Dim = 0
    if past_key is not None:
        require(past_key.ndim == 4, f"'past_key' needs 4 axes, found shape {past_key.shape}.")
        require_shape(past_value, past_key.shape, "past_value")
        held = past_key.shape[2]
    name = "total_sequence_length"
    (total,) = lengths(scalar(total_length, name), name)
    require(total >= length, f"{name!r} is {total}, but there are {length} new tokens.")
    require_equal(seqlens_k.descriptor.numel, batch, "the elements of 'seqlens_k' and the batch")
    last = aten.reshape(seqlens_k, [batch])
    earlier = _below(aten.clamp(last + 1 - length, 0), held + 1)
    return total, maximum(total, held), _below(last, total) + 1, earlier


def _positions(given: Tensor | None, places: Tensor, total: Dim) -> Tensor:
    """For a first prompt the runtime reads only the first of those given, and counts on."""
    if given is None:
        return places
    require_dtype((int64,), position_ids=given)
    require_shape(given, places.shape, "position_ids")
    if given.is_meta or total != places.shape[1]:
        return given
    return given[:1, :1] + places
