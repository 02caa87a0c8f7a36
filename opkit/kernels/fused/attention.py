"""Attention as one operator, whose optimized kernel never stores the matrix of scores.

Every tensor has the axes (batch, head, token, width). The other arguments take in what models put
around the two products and the softmax:

- Neighbouring heads of `query` share one of `key` or `value`, if those have fewer.
- `past_key` and `past_value` come before `key` and `value`, so a cache need not be joined to them.
- A float `mask` is added to the scores, and a bool one is True where a key may be seen.
- `is_causal` hides from query i the keys after key i.
- A query that sees no key gets NaN. Exporters guard against that in two ways: `cleared` is True for
  the queries whose result is to be 0, and `zeroes_nan` puts 0 in place of weights that are NaN.
- With `joins_heads`, the heads of each token lie side by side in the result's memory.
"""

from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core.conditions import require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, bool_, float32
from opkit.core.errors import InvalidValueError
from opkit.kernels import general, interruptible, same
from opkit.kernels.aten.copy.copy import require_broadcasts_to
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.fused import library

_CPP = Path(__file__).with_suffix(".cpp")
MOST_WIDTH = sources.constant(_CPP, "most_width")
_ITEM_QUERIES = sources.constant(_CPP, "item_queries")


def _shape(
    query: TensorDescriptor,
    key: TensorDescriptor,
    value: TensorDescriptor,
    mask: TensorDescriptor | None,
    past_key: TensorDescriptor | None,
    past_value: TensorDescriptor | None,
    cleared: TensorDescriptor | None,
) -> Shape:
    if (past_key is None) != (past_value is None):
        raise InvalidValueError("'past_key' and 'past_value' must be given together.")
    shapes = {"query": query.lens, "key": key.lens, "value": value.lens}
    if past_key is not None and past_value is not None:
        shapes |= {"past_key": past_key.lens, "past_value": past_value.lens}
    for name, lens in shapes.items():
        require(len(lens) == 4, f"'{name}' must have 4 axes, found shape {lens}.")

    def agree(what: str, axis: int, one: str, other: str) -> None:
        both = f"'{one}' {shapes[one]} and '{other}' {shapes[other]}"
        require_equal(shapes[one][axis], shapes[other][axis], f"the {what} of {both}")

    batch, heads, queries, _ = query.lens
    for name in list(shapes)[1:]:
        agree("batch lengths", 0, "query", name)
        problem = f"the {shapes[name][1]} heads of '{name}' must divide the {heads} of 'query'."
        require(shapes[name][1] > 0, problem)
        require(heads % shapes[name][1] == 0, problem)
        if name.endswith("key"):
            agree("widths", 3, "query", name)
            agree("numbers of tokens", 2, name, name.replace("key", "value"))
        else:
            agree("widths", 3, "value", name)
    keys = key.lens[2] + (0 if past_key is None else past_key.lens[2])
    if mask is not None:
        require_broadcasts_to(mask.lens, (batch, heads, queries, keys), "mask")
    if cleared is not None:
        require_broadcasts_to(cleared.lens, (batch, heads, queries, 1), "cleared")
    return batch, heads, queries, value.lens[3]


def _on_cpu(
    schedule: Schedule,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None,
    scale: float,
    is_causal: bool,
    past_key: Buffer | None,
    past_value: Buffer | None,
    cleared: Buffer | None,
    zeroes_nan: bool,
    strided_out: Buffer,
) -> None:
    (batch, heads, queries, width), value_width = query.lens, value.lens[3]
    if width > MOST_WIDTH or value_width > MOST_WIDTH:
        raise Declined(f"the optimized kernel takes heads of up to {MOST_WIDTH} elements")
    bias, visible = (None, mask) if mask and mask.dtype == bool_ else (mask, None)
    shared, others = (past_key, past_value, key, value), (bias, visible, cleared)
    layouts = [1, *query.strides]
    for x in shared:
        layouts += [heads // x.lens[1], *x.strides] if x else [1, 0, 0, 0, 0]
    for x in others:
        layouts += [1, *x.broadcast_strides(4)] if x else [1, 0, 0, 0, 0]
    cpu.launch(
        *(schedule, cpu.kernel(_CPP, "attention"), batch * heads * -(-queries // _ITEM_QUERIES)),
        *(query, *shared, *others, strided_out, (*layouts, 1, *strided_out.strides)),
        *(heads, queries, past_key.lens[2] if past_key else 0, key.lens[2], width, value_width),
        *(float(scale), is_causal, zeroes_nan),
        cost=8,
    )


@general(
    library,
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, float scale=1.0, *,"
    " bool is_causal=False, Tensor? past_key=None, Tensor? past_value=None, Tensor? cleared=None,"
    " bool zeroes_nan=False, bool joins_heads=False) -> Tensor",
    same((float32,), fixed={"mask": (bool_, float32), "cleared": (bool_,)}),
    _shape,
    order=lambda joins_heads: (0, 2, 1, 3) if joins_heads else (),
    optimized=_on_cpu,
)
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    scale: float,
    is_causal: bool,
    past_key: Array | None,
    past_value: Array | None,
    cleared: Array | None,
    zeroes_nan: bool,
) -> Array:
    def for_each_head(*parts: Array | None) -> Array:
        heads = query.shape[1]
        return np.concatenate([x.repeat(heads // x.shape[1], 1) for x in parts if x is not None], 2)

    key, value = for_each_head(past_key, key), for_each_head(past_value, value)
    scores = interruptible.matmul(query, key.swapaxes(2, 3)) * np.float32(scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool_ else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    result = interruptible.matmul(np.nan_to_num(weights) if zeroes_nan else weights, value)
    return result if cleared is None else np.where(cleared, 0, result)
