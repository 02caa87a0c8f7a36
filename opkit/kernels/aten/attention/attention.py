"""Scaled dot-product attention: `softmax(query @ key.T * scale + mask) @ value`.

It is written over operators, so it holds all the scores at once. Where nobody needs to see those
calls, `fused::attention` takes their place, as PyTorch's flash kernel does. 16-bit floats are
computed in float32 and rounded at the end, as in PyTorch.
"""

import math

from opkit.core import dtypes
from opkit.core.conditions import known, require, require_equal
from opkit.core.devices import CPU
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.keys import AUTOCAST_KEYS, BACKEND_BITS, KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import local
from opkit.dispatch.lookup import ops
from opkit.kernels import composite
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import require_broadcasts_to
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.outputs import common_device
from opkit.kernels.typed import aten

_WATCHING = KeySet.of("Python", *AUTOCAST_KEYS) & ~BACKEND_BITS  # they act on each call of a body


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rank: int) -> None:
    tensors = {"query": query, "key": key, "value": value}
    require_dtype(FLOATS, **tensors)
    common_device([*tensors.items(), *([] if mask is None else [("attn_mask", mask)])], ())
    for name, x in tensors.items():
        require(x.ndim >= rank, f"'{name}' needs {rank} axes or more, found shape {x.shape}.")
    both = f"'query' {query.shape} and 'key' {key.shape}"
    require_equal(query.shape[-1], key.shape[-1], f"the last lengths of {both}")
    both = f"'key' {key.shape} and 'value' {value.shape}"
    require_equal(key.shape[-2], value.shape[-2], f"the sequence lengths of {both}")
    allowed = tuple(dict.fromkeys((dtypes.bool_, dtypes.float32, query.dtype)))
    if mask is not None and mask.dtype not in allowed:
        raise DTypeError(
            f"'attn_mask' must be {dtypes.names(allowed)}, found {mask.dtype}.\n"
            "Convert with .to(dtype)."
        )


def _for_each_query_head(x: Tensor, heads: Dim, name: str) -> Tensor:
    """In grouped-query attention, neighbouring heads of the query share one of `x`."""
    *batch, groups, length, width = x.shape
    if known(groups == heads):
        return x
    problem = f"the {groups} heads of '{name}' must divide the {heads} heads of 'query'."
    require(groups > 0, problem)
    require(heads % groups == 0, problem)
    repeated = aten.expand(aten.unsqueeze(x, -3), [*batch, groups, heads // groups, length, width])
    return aten.reshape(repeated, [*batch, heads, length, width])


def _default_scale(query: Tensor) -> float | Tensor:
    """A sum of `width` products of unit variance has the standard deviation sqrt(width)."""
    width = query.shape[-1]
    if isinstance(width, int):
        return 1 / math.sqrt(max(width, 1))
    return aten.rsqrt(aten.full([], width, dtype=query.dtype, device=query.device))


def _future(scores: Shape, device: str) -> Tensor:
    """Whether a key comes after a query. Both are counted from their first, as in PyTorch."""
    queries, keys = (aten.arange(n, device=device) for n in scores[-2:])
    return aten.unsqueeze(queries, 1) < keys


def _bias(mask: Tensor, query: Tensor, scores: Shape, is_causal: bool) -> tuple[Tensor, Tensor]:
    """The mask as a term to add, with -inf for each hidden key, and the queries that see no key."""
    require_broadcasts_to(mask.shape, scores, "attn_mask")
    if mask.dtype == dtypes.bool_:
        zero = aten.zeros([], dtype=query.dtype, device=query.device)
        mask = aten.where.self(mask, zero, -math.inf)
    bias = aten.where.self(_future(scores, query.device), -math.inf, mask) if is_causal else mask
    return bias, ~aten.any(bias != -math.inf, -1, True)


def _can_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """The fused operator has no gradient, runs on the CPU alone, and does not broadcast batches."""
    if local.state.included & local.state.allowed & _WATCHING or q.storage.device is not CPU:
        return False
    if q.dtype != dtypes.float32 or any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return False
    if not q.ndim == k.ndim == v.ndim <= 4 or not (q.numel() and k.numel()):
        return False
    batch = q.ndim - 3 if enable_gqa else q.ndim - 2
    are_groups = not enable_gqa or all(
        x.shape[-3] and q.shape[-3] % x.shape[-3] == 0 for x in (k, v)
    )
    return are_groups and q.shape[:batch] == k.shape[:batch] == v.shape[:batch]


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: object
) -> Tensor:
    cleared = None
    if mask is not None:
        mask = mask if mask.dtype == dtypes.bool_ else wide(mask)
        mask, cleared = _bias(mask, q, (*q.shape[:-1], k.shape[-2]), is_causal)
    missing = 4 - q.ndim
    operands = [x[(None,) * missing] if missing else x for x in (q, k, v)]
    is_causal = is_causal and mask is None
    result: Tensor = ops.fused.attention(
        *operands, mask, scale, is_causal=is_causal, cleared=cleared
    )
    return aten.view(result, result.shape[missing:]) if missing else result


@composite(
    library,
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None,"
    " float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False)"
    " -> Tensor",
    out=None,
    tags=[Tag.nondeterministic_seeded],
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    _check(query, key, value, attn_mask, 3 if enable_gqa else 2)
    if not 0 <= dropout_p <= 1:
        raise InvalidValueError(f"'dropout_p' must be from 0 to 1, found {dropout_p}.")
    q, k, v = wide(query), wide(key), wide(value)
    factor = _default_scale(q) if scale is None else scale
    if not dropout_p and _can_fuse(q, k, v, attn_mask, enable_gqa):
        return _fused(q, k, v, attn_mask, is_causal, factor).to(query.dtype)
    if enable_gqa:
        k = _for_each_query_head(k, q.shape[-3], "key")
        v = _for_each_query_head(v, q.shape[-3], "value")
    scores = (q @ aten.transpose(k, -1, -2)) * factor
    sees_nothing = None
    if attn_mask is not None:
        # A query with every key hidden gives zeros. Its softmax would be NaN, also in the gradient,
        # so it is left unmasked here and cleared afterwards. The mask is smaller than the scores,
        # which makes this cheaper than `_safe_softmax`.
        bias, sees_nothing = _bias(attn_mask, q, scores.shape, is_causal)
        scores = scores + aten.masked_fill(bias, sees_nothing, 0)
    elif is_causal:
        scores = aten.masked_fill(scores, _future(scores.shape, q.device), -math.inf)
    result = aten.dropout(aten._softmax(scores, -1, False), dropout_p, True) @ v
    if sees_nothing is not None:
        result = aten.masked_fill(result, sees_nothing, 0)
    return result.to(query.dtype)
