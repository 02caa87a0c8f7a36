"""Attention, QAttention, MultiHeadAttention and RotaryEmbedding.

A padding mask adds `mask_filter_value` to a score, where ONNX's Attention adds -inf. So a query
whose keys are all padding still gets weights, as it does in the models that these were fused from.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.conditions import known, require, require_equal
from opkit.core.dims import Dim
from opkit.core.dtypes import int64
from opkit.core.errors import GraphError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops import attention as standard
from opkit.graph.onnx.ops.attention import check_heads, joined_heads, split_heads, with_past
from opkit.graph.onnx.ops.common import Ints, arange_along, require_shape, scalar, upcast, zeros
from opkit.graph.onnx.ops.microsoft.common import INT32, refuse, require_dtype, require_floats
from opkit.graph.onnx.ops.microsoft.integer_products import matmul_integer_to_float
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_FILTER = -10000.0


class Scores(NamedTuple):
    """What is done to the scores before the softmax. A `scale` of 0 asks for the usual one."""

    scale: float
    mask: Tensor | None
    filter_value: float
    is_causal: int
    bias: Tensor | None = None


def scale_for(q: Tensor, scale: float) -> float:
    """On "meta" it is not used, and the head size may be symbolic."""
    return scale or (1.0 if q.is_meta else max(int(q.shape[3]), 1) ** -0.5)


def checked_bias(bias: Tensor, q: Tensor, keys: Dim) -> Tensor:
    require(bias.ndim == 4, f"'attention_bias' needs 4 axes, found shape {bias.shape}.")
    require_shape(bias, (*bias.shape[:2], q.shape[2], keys), "attention_bias")
    aten.expand(bias, [*q.shape[:3], keys])  # for its check
    return upcast(bias)


def _is_padding(mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    """A mask has a 0 for each hidden key. Or it lists where sequences end, and then may start."""
    require_dtype(INT32, mask=mask)
    require(1 <= mask.ndim <= 4, f"the mask needs 1 to 3 axes, found shape {mask.shape}.")
    refuse("attention", **{"a mask of 4 axes": mask.ndim == 4})
    if mask.ndim == 2:
        return aten.reshape(aten.expand(mask, [batch, keys]) <= 0, [batch, 1, 1, keys])
    if mask.ndim == 3:
        require_shape(mask, (batch, queries, keys), "mask")
        return aten.unsqueeze(mask <= 0, 1)
    count, key = mask.shape[0], arange_along(keys, 3, 4, mask.device)
    refuse("attention", **{"a mask of 3*batch + 2 positions": known(count == 3 * batch + 2)})
    problem = f"a mask of one axis needs {batch} or {2 * batch} positions, found {count}."
    require((count == batch) | (count == 2 * batch), problem)
    ends = aten.reshape(aten.narrow(mask, 0, 0, batch), [batch, 1, 1, 1])
    if mask.is_meta or count == batch:
        return key >= ends
    return (key >= ends) | (key < aten.reshape(aten.narrow(mask, 0, batch, batch), ends.shape))


def _attended(
    q: Tensor, k: Tensor, v: Tensor, earlier: Dim, how: Scores, shows: bool
) -> list[Tensor]:
    """The result with its heads joined and, if it `shows` them, the scores before the softmax."""
    check_heads(q.shape, k.shape, v.shape)
    require_equal(q.shape[1], k.shape[1], "the numbers of heads of the queries and of the keys")
    (batch, _, queries, _), keys, dtype = q.shape, k.shape[2], q.dtype
    q, k, v = map(upcast, (q, k, v))
    biases = [] if how.bias is None else [checked_bias(how.bias, q, keys)]
    if how.mask is not None:
        is_padding = _is_padding(how.mask, batch, queries, keys)
        biases.append(aten.where(is_padding, how.filter_value, zeros([], q)))
    if how.is_causal:
        query = arange_along(queries, 2, 4, q.device)
        # As in the runtime, the last query sees every key, also where there are more keys.
        is_later = (arange_along(keys, 3, 4, q.device) > query + earlier) & (query < queries - 1)
        biases.append(standard.bias_for(is_later, q))
    bias, scale = functools.reduce(aten.add, biases) if biases else None, scale_for(q, how.scale)
    found = [joined_heads(aten.scaled_dot_product_attention(q, k, v, bias, scale=scale))]
    if shows:
        scores = aten.matmul(q, aten.transpose(k, 2, 3)) * scale
        found.append(scores if bias is None else scores + bias)
    return [each.to(dtype) for each in found]


def _self_attention(
    projected: Tensor, widths: Ints, heads: int, past: Tensor | None, how: Scores, outputs: int
) -> list[Tensor]:
    """`projected` has the queries, keys and values side by side. `past` stacks keys and values."""
    total = projected.shape[2]
    if widths and len(widths) != 3:
        raise InvalidValueError(f"'qkv_hidden_sizes' needs 3 values, found {widths}.")
    require(bool(widths) or total % 3 == 0, f"the {total} columns of 'weights' must divide by 3.")
    sizes: Sequence[Dim] = widths or (total // 3,) * 3
    parts = aten.split_with_sizes(projected, sizes, 2)
    q, k, v = (split_heads(part, heads, "input") for part in parts)
    earlier: Dim = 0
    if past is not None:
        require(past.ndim == 5, f"'past' needs 5 axes, found shape {past.shape}.")
        earlier = past.shape[3]
        require_shape(past, (2, *k.shape[:2], earlier, k.shape[3]), "past")
        k, v = with_past(past[0], k), with_past(past[1], v)
    (y,) = _attended(q, k, v, earlier, how, False)
    return [y, aten.stack([k, v])] if outputs > 1 else [y]


def _check_projection(x: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    problem = f"'input' {x.shape} needs 3 axes, and 'weights' {weights.shape} two."
    require(x.ndim == 3 and weights.ndim == 2, problem)
    require_shape(bias, weights.shape[1:], "bias")


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    past_sequence_length: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    refuse(
        "Attention",
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length,
    )
    require_floats(input=x, weights=weights, bias=bias, past=past, attention_bias=attention_bias)
    _check_projection(x, weights, bias)
    projected = aten.linear(x, aten.t(weights), bias)
    how = Scores(scale, mask_index, mask_filter_value, unidirectional, attention_bias)
    return _self_attention(projected, qkv_hidden_sizes, num_heads, past, how, outputs)


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None,
    input_zero_point: Tensor | None,
    weight_zero_point: Tensor | None,
    past: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    refuse("QAttention", do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_floats(bias=bias, past=past)
    _check_projection(x, weights, bias)
    parameters = input_scale, weight_scale, input_zero_point, weight_zero_point
    projected = matmul_integer_to_float(x, weights, *parameters, bias)
    how = Scores(scale, mask_index, mask_filter_value, unidirectional)
    return _self_attention(projected, None, num_heads, past, how, outputs)


def _unpacked(packed: Tensor, count: int, name: str) -> Sequence[Tensor]:
    """(batch, sequence, heads, count, head size) as `count` tensors with their heads joined."""
    require(packed.ndim == 5, f"a packed {name!r} needs 5 axes, found shape {packed.shape}.")
    batch, length, heads, found, size = packed.shape
    require_equal(found, count, f"axis 3 of a packed {name!r} and the number of its parts")
    parts = (aten.select(packed, 3, place) for place in range(count))
    return [aten.reshape(part, [batch, length, heads * size]) for part in parts]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    key_padding_mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_sequence_length: Tensor | None,
    cache_indirection: Tensor | None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    """Keys and values of 4 axes come from a cache, so they have had their bias already."""
    shared = {"past_sequence_length": past_sequence_length, "cache_indirection": cache_indirection}
    refuse("MultiHeadAttention", **shared)
    require_floats(query=query, key=key, value=value, bias=bias, past_key=past_key)
    require_floats(query=query, past_value=past_value, attention_bias=attention_bias)
    if (past_key is None) != (past_value is None) or (key is None and value is not None):
        raise GraphError("it takes 'past_key' only with 'past_value', and 'value' only with 'key'.")
    if key is None:
        query, key, value = _unpacked(query, 3, "query")
    elif value is None:
        key, value = _unpacked(key, 2, "key")
    require(query.ndim == 3, f"'query' needs 3 axes, found shape {query.shape}.")
    q, k, v = (split_heads(x, num_heads, n) for x, n in ((query, "Q"), (key, "K"), (value, "V")))
    if bias is not None:
        widths = [num_heads * each.shape[3] for each in (q, k, v)]
        require_shape(bias, (sum(widths),), "bias")
        parts = aten.split_with_sizes(bias, widths)
        of_q, of_k, of_v = (aten.reshape(part, [num_heads, 1, -1]) for part in parts)
        q, k, v = (q + of_q, k + of_k, v + of_v) if key.ndim == 3 else (q + of_q, k, v)
    k, v = with_past(past_key, k), with_past(past_value, v)
    how = Scores(scale, key_padding_mask, mask_filter_value, unidirectional, attention_bias)
    earlier = 0 if past_key is None else past_key.shape[2]
    y, *scores = _attended(q, k, v, earlier, how, outputs > 3)
    return [y, k, v, *scores]


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: int, width: Dim
) -> Tensor:
    """Rotate the first `width` elements of each head. A position must be a row of the caches."""
    require_shape(sin, cos.shape, "sin_cache")
    if not isinstance(width, int):
        if x.is_meta:
            return zeros(x.shape, x)
        width = int(width)
    angles = (aten.embedding(cache, positions) for cache in (cos, sin))
    return standard.rotary_embedding(
        x, *angles, interleaved=interleaved, rotary_embedding_dim=width
    )


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`position_ids` has each token's position, or just that of the first."""
    refuse("RotaryEmbedding", is_packed_batching=is_packed_batching, scale=scale != 1)
    require_floats(input=x, cos_cache=cos_cache, sin_cache=sin_cache)
    require_dtype((int64,), position_ids=position_ids)
    require(x.ndim in (3, 4), f"'input' needs 3 or 4 axes, found shape {x.shape}.")
    require(cos_cache.ndim == 2, f"'cos_cache' needs 2 axes, found shape {cos_cache.shape}.")
    if rotary_embedding_dim and not num_heads:
        raise InvalidValueError("with 'rotary_embedding_dim', it needs 'num_heads'.")
    heads, size = x, 2 * cos_cache.shape[1]
    if x.ndim == 3:
        require((size > 0) & (num_heads >= 0), "it needs a head size and a number of heads.")
        count = num_heads if rotary_embedding_dim else x.shape[2] // size
        heads = aten.transpose(aten.reshape(x, [*x.shape[:2], count, x.shape[2] // count]), 1, 2)
    if not rotary_embedding_dim:
        require_equal(heads.shape[3], size, "the head size and twice the columns of 'cos_cache'")
    batch, _, length, _ = heads.shape
    if position_ids.ndim < 2:
        positions = scalar(position_ids, "position_ids") + arange_along(length, 1, 2, x.device)
    else:
        require_shape(positions := position_ids, (batch, length), "position_ids")
    y = rotated(heads, cos_cache, sin_cache, positions, interleaved, rotary_embedding_dim or size)
    return y if x.ndim == 4 else joined_heads(y)
