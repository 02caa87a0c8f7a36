"""Rules: functions that compute one of PyTorch's operators with others. Nearly all are its own."""

import math
from collections.abc import Callable, Sequence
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


def _bilinear(
    x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    products = torch.einsum("...i,oij,...j->...o", x, weight, y)
    return products if bias is None else products + bias


def _avg_pool3d(
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """The mean of a box is the mean, over its depth, of the means of its planes."""
    if divisor_override is not None:
        raise NotImplementedError
    window = [
        list(each) * (3 // len(each)) for each in (kernel_size, stride or kernel_size, padding)
    ]
    pool, flags = torch.ops.aten.avg_pool2d, (ceil_mode, count_include_pad)
    planes = pool(x.flatten(0, -3), *(each[1:] for each in window), *flags)
    columns = planes.flatten(1).unflatten(0, (-1, x.shape[-3]))
    depth = ([each[0], across] for each, across in zip(window, (1, 1, 0), strict=True))
    means: torch.Tensor = pool(columns, *depth, *flags)
    return means.reshape(*x.shape[:-3], means.shape[1], *planes.shape[1:])


def _embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: torch.Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[torch.Tensor, ...]:
    """Rows that belong to no bag go into a spare one. Only its backward reads the other results."""
    if scale_grad_by_freq:
        raise NotImplementedError
    count, rows = offsets.shape[0] - include_last_offset, torch.embedding(weight, indices)
    places = torch.arange(indices.shape[0], device=indices.device)
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(indices == padding_idx % weight.shape[0], count)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    index, how = bags[:, None].expand_as(rows), ("sum", "mean", "amax")[mode]
    empty = rows.new_zeros(count + 1, weight.shape[1])
    joined = empty.scatter_reduce(0, index, rows, how, include_self=False).narrow(0, 0, count)
    unused = offsets.new_zeros(0, dtype=torch.promote_types(indices.dtype, offsets.dtype))
    return joined, unused, unused, unused[:, None] if mode == 2 else unused


def _stft(
    x: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> torch.Tensor:
    """Each frame times the Fourier matrix. A call with a complex result never gets here."""
    if align_to_window:
        raise NotImplementedError
    window = x.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = torch.nn.functional.pad(window, (spare // 2, spare - spare // 2))
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * window
    steps = torch.arange(n_fft, device=x.device)
    bins = steps if onesided is False else steps[: n_fft // 2 + 1]
    angles = (bins[:, None] * steps % n_fft).double() * (-2 * math.pi / n_fft)
    waves = torch.stack([angles.cos(), angles.sin()], -1) * (n_fft**-0.5 if normalized else 1)
    return torch.einsum("...tn,knc->...ktc", frames, waves.to(x.dtype))


_OWN_RULES: dict[str, Rule] = {
    "aten::stft": _stft,
    "aten::bilinear": _bilinear,
    "aten::avg_pool3d": _avg_pool3d,
    "aten::embedding_bag.padding_idx": _embedding_bag,
    **dict.fromkeys(("aten::empty_permuted", "aten::empty_strided"), _empty),
    **dict.fromkeys(("aten::_grouped_mm", "transformers::grouped_mm_fallback"), _grouped_mm),
}
