"""Attention and RotaryEmbedding.

Both work on (batch, heads, sequence, head size). They compute 16-bit floats in float32, because a
score of 100 is off by up to 0.03 in float16, which changes its weight by 3%.
"""

import functools
import math

from opkit.core.conditions import known, require, require_equal
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import DType, bool_, float64, int64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import (
    arange_along,
    padded,
    require_one_of,
    require_shape,
    rounded_once,
    upcast,
)
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


def split_heads(x: Tensor, heads: int, name: str) -> Tensor:
    """An input of three axes has its heads side by side on the last."""
    require(x.ndim in (3, 4), f"{name!r} needs 3 or 4 axes, found shape {x.shape}.")
    if x.ndim == 4:
        return x
    if heads < 1:
        raise InvalidValueError(f"{name!r} has 3 axes, so the node must give its number of heads.")
    batch, length, width = x.shape
    require(width % heads == 0, f"the last axis of {name!r} {x.shape} must hold {heads} heads.")
    return aten.transpose(aten.reshape(x, [batch, length, heads, width // heads]), 1, 2)


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return aten.reshape(aten.transpose(x, 1, 2), [batch, length, heads * size])


def with_past(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else aten.cat([past, new], 2)


def grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared`, where a group of heads of `x` uses one head of `shared`, without copying it."""
    (batch, heads, rows, inner), groups = x.shape, shared.shape[1]
    if known(heads == groups):
        return aten.matmul(x, shared)
    stacked = aten.reshape(x, [batch, groups, heads // groups * rows, inner])
    return aten.reshape(aten.matmul(stacked, shared), [batch, heads, rows, shared.shape[3]])


def bias_for(is_masked: Tensor, scores: Tensor) -> Tensor:
    """The bias that takes these keys out of the softmax."""
    return aten.where(
        is_masked, -math.inf, aten.zeros([], dtype=scores.dtype, device=scores.device)
    )


def _mask_bias(mask: Tensor, scores: Tensor, may_be_short: bool) -> Tensor:
    bias = bias_for(~mask, scores) if mask.dtype == bool_ else mask.to(scores.dtype)
    if may_be_short and mask.ndim:
        missing = scores.shape[3] - mask.shape[-1]
        require(missing >= 0, f"'attn_mask' {mask.shape} has more than {scores.shape[3]} keys.")
        bias = padded(bias, [(0, missing)], -math.inf)
    aten.expand(bias, scores.shape)  # for its check: the mask must not make the scores larger
    return bias


def _masked_keys(
    scores: Tensor, earlier: Dim, lengths: Tensor | None, left: int, right: int
) -> list[Tensor]:
    """Masks of the keys past `lengths` and outside each query's window. -1 means no limit."""
    batch, _, queries, keys = scores.shape
    key, query = arange_along(keys, 3, 4, scores.device), arange_along(queries, 2, 4, scores.device)
    if lengths is None:
        masked, query = [], query + earlier
    else:  # the queries are the last of each sequence
        require_shape(lengths, (batch,), "nonpad_kv_seqlen")
        ends = aten.reshape(lengths, [batch, 1, 1, 1])
        masked, query = [key >= ends], query + (ends - queries)
    if left >= 0:
        masked.append(query - key > left)
    if right >= 0:
        masked.append(key - query > right)
    return masked


def _step_by_step(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, softcap: float, dtype: DType
) -> list[Tensor]:
    """The result, and then the scores as they are, capped, biased, and after the softmax."""
    raw = grouped_matmul(q, aten.transpose(k, 2, 3))
    capped = (softcap * aten.tanh(raw / softcap) if softcap > 0 else raw).to(dtype)
    biased = capped if bias is None else capped + bias
    weights = aten._softmax(biased, 3, False)
    if bias is not None:  # a query that may see no key gets zeros, not NaN
        weights = aten.where(aten.any(bias != -math.inf, -1, True), weights, 0)
    return [grouped_matmul(weights.to(q.dtype), v), raw, capped, biased, weights]


def check_heads(queries: Shape, keys: Shape, values: Shape) -> None:
    require_equal(queries[0], keys[0], "the batch lengths of 'Q' and 'K'")
    require_equal(queries[3], keys[3], "the head sizes of 'Q' and 'K'")
    for axis, what in enumerate(("batch lengths", "numbers of heads", "sequence lengths")):
        require_equal(keys[axis], values[axis], f"the {what} of 'K' and 'V'")
    problem = f"the {queries[1]} heads of 'Q' must be a multiple of the {keys[1]} of 'K'."
    require(keys[1] > 0, problem)
    require(queries[1] % keys[1] == 0, problem)


def _attention(since: int) -> None:
    @operator("Attention", since)
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        lengths: Tensor | None = None,
        *,
        is_causal: int = 0,
        kv_num_heads: int = 0,
        left_window_size: int = -1,
        q_num_heads: int = 0,
        qk_matmul_output_mode: int = 0,
        right_window_size: int = -1,
        scale: float | None = None,
        softcap: float = 0.0,
        softmax_precision: int = 1,
        outputs: int,
    ) -> list[Tensor]:
        require_one_of(qk_matmul_output_mode, range(4), "qk_matmul_output_mode")
        if min(left_window_size, right_window_size) < -1:
            raise InvalidValueError("a window's size must be 0 or more, or -1 for no limit.")
        if past_key is not None and lengths is not None:
            raise InvalidValueError("'nonpad_kv_seqlen' cannot be given together with 'past_key'.")
        q = upcast(split_heads(query, q_num_heads, "Q"))
        k = with_past(past_key, split_heads(key, kv_num_heads, "K"))
        v = with_past(past_value, split_heads(value, kv_num_heads, "V"))
        check_heads(q.shape, k.shape, v.shape)
        if scale is None:  # on "meta" it is not used, and the size may be symbolic
            scale = 1.0 if q.is_meta else max(int(q.shape[3]), 1) ** -0.5
        earlier = 0 if past_key is None else past_key.shape[2]
        reach = left_window_size, 0 if is_causal else right_window_size
        dtype = float64 if dtype_of(softmax_precision) == float64 else q.dtype
        like = aten.expand(aten.zeros([], dtype=dtype, device=q.device), [*q.shape[:3], k.shape[2]])
        biases = [bias_for(each, like) for each in _masked_keys(like, earlier, lengths, *reach)]
        if mask is not None:
            biases.append(_mask_bias(mask, like, may_be_short=since >= 24))
        bias = functools.reduce(aten.add, biases) if biases else None
        operands, shown = (q * scale, upcast(k), v.to(q.dtype), bias), []
        if outputs <= 3 and softcap <= 0 and dtype == q.dtype:
            y = aten.scaled_dot_product_attention(*operands, scale=1.0, enable_gqa=True)
        else:
            y, *steps = _step_by_step(*operands, softcap, dtype)
            shown = [steps[qk_matmul_output_mode].to(query.dtype)] if outputs > 3 else []
        y = y.to(query.dtype)
        return [y if query.ndim == 4 else joined_heads(y), k, v, *shown]


_attention(since=23)
_attention(since=24)


def _per_token(cache: Tensor, positions: Tensor | None, shape: Shape, name: str) -> Tensor:
    """The cosines or sines in `shape`, which is (batch, sequence, pairs), for any head."""
    rank = 3 if positions is None else 2
    require(cache.ndim == rank, f"{name!r} needs {rank} axes, found shape {cache.shape}.")
    require(cache.shape[-1] >= shape[2], f"{name!r} {cache.shape} needs {shape[2]} columns.")
    angles = aten.narrow(cache, -1, 0, shape[2])
    angles = angles if positions is None else aten.index(angles, [positions.to(int64)])
    return aten.unsqueeze(aten.expand(upcast(angles), shape), 1)


@operator("RotaryEmbedding", since=23)
@rounded_once
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """Each pair of a head's elements is a point in the plane, rotated by its token's angle."""
    heads = split_heads(x, num_heads, "X")
    batch, count, length, size = heads.shape
    rotary_dim = rotary_embedding_dim or size
    problem = f"{rotary_dim} elements of a head of {size} cannot turn in pairs."
    require((rotary_dim % 2 == 0) & (rotary_dim >= 0) & (rotary_dim <= size), problem)
    pairs = rotary_dim // 2
    cos = _per_token(cos_cache, positions, (batch, length, pairs), "cos_cache")
    sin = _per_token(sin_cache, positions, (batch, length, pairs), "sin_cache")
    axis, layout = (4, [pairs, 2]) if interleaved else (3, [2, pairs])
    points = aten.reshape(aten.narrow(heads, 3, 0, 2 * pairs), [batch, count, length, *layout])
    real, imaginary = aten.unbind(points, axis)
    rotated = aten.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], axis)
    y = aten.reshape(rotated, [batch, count, length, rotary_dim])
    if not known(rotary_dim == size):
        y = aten.cat([y, aten.narrow(heads, 3, rotary_dim, size - rotary_dim)], 3)
    return y if x.ndim == 4 else joined_heads(y)
