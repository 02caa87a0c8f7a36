"""Rules: functions that compute one of PyTorch's operators with others. Nearly all are its own."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

Rule: TypeAlias = Callable[..., Any]


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op._name, key))


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself computes it with other operators."""
    return bool(torch._C._dispatch_has_kernel(op._name) and op._can_decompose())


def rules_for(op: OpOverload) -> list[Rule]:
    """The likeliest comes first."""
    rules = [_OWN_RULES.get(op._name), op if is_composite(op) else None]
    rules += [decomposition_table.get(op), getattr(op, "impl_aten", None)]  # the last is a prim's
    if op._schema.is_mutable:  # this gives the functional operator, and then `copy_`
        rules.insert(0, torch.func.functionalize(lambda *args, **kwargs: op(*args, **kwargs)))
    return [rule for rule in rules if rule is not None]


def _empty(size: list[int], order: list[int], **options: Any) -> torch.Tensor:
    """A graph's values have no strides."""
    return torch.empty(size, **options)


def _grouped_mm(
    x: torch.Tensor,
    weights: torch.Tensor,
    offs: torch.Tensor,
    bias: None = None,
    out_dtype: None = None,
) -> torch.Tensor:
    """The product in a mixture of experts: the rows up to `offs[e]` are for `weights[e]`.

    Each expert's rows are padded to whole blocks, of a size at which twice as many blocks as
    experts always suffice. So it is one `bmm`, and no shape depends on the routing.
    """
    if x.ndim != 2 or weights.ndim != 3 or bias is not None:
        raise NotImplementedError
    (count, width), experts = x.shape, len(weights)
    size, rows = count // experts + 1, torch.arange(count, device=x.device)
    starts = torch.cat([offs.new_zeros(1), offs[:-1]])
    blocks = (torch.cat([offs[:-1], offs.new_full([1], count)]) - starts + size - 1) // size
    first_blocks = blocks.cumsum(0) - blocks
    expert_of_row = (rows[:, None] >= starts[1:]).sum(1)
    expert_of_block = (torch.arange(2 * experts, device=x.device)[:, None] >= first_blocks[1:]).sum(
        1
    )
    places = (first_blocks * size - starts)[expert_of_row] + rows
    padded = x.new_zeros(2 * experts * size, width).index_put([places], x)
    products = padded.view(2 * experts, size, width).bmm(weights[expert_of_block])
    return products.flatten(0, 1)[places].masked_fill((rows >= offs[-1])[:, None], 0)


_OWN_RULES: dict[str, Rule] = {
    **dict.fromkeys(("aten::empty_permuted", "aten::empty_strided"), _empty),
    **dict.fromkeys(("aten::_grouped_mm", "transformers::grouped_mm_fallback"), _grouped_mm),
}
