"""`conv1d` to `conv_transpose3d`: `convolution` at one rank, with or without a batch axis."""

from opkit.core.conditions import known, require
from opkit.core.dims import Dim
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.aten import library
from opkit.kernels.aten.conv.windows import slides
from opkit.kernels.typed import aten

_TENSORS = "Tensor input, Tensor weight, Tensor? bias=None"


def _require_rank(rank: int, input: Tensor, weight: Tensor) -> None:
    axes = ", ".join("C" + "DHW"[-rank:])
    require(
        input.ndim - rank in (1, 2), f"'input' must be {axes} or N, {axes}; found {input.shape}."
    )
    require(weight.ndim == rank + 2, f"'weight' must have {rank + 2} axes, found {weight.shape}.")


def _convolve(rank: int, input: Tensor, weight: Tensor, *rest: object) -> Tensor:
    _require_rank(rank, input, weight)
    if input.ndim == weight.ndim:
        return aten.convolution(input, weight, *rest)
    return aten.squeeze(aten.convolution(aten.unsqueeze(input, 0), weight, *rest), 0)


def _padded_to_same(
    input: Tensor, weight: Tensor, stride: list[Dim], dilation: list[Dim]
) -> tuple[Tensor, list[Dim]]:
    """The input and the padding with which the result keeps the input's spatial lengths."""
    if not all(known(step == 1) for step in stride):
        raise InvalidValueError(f"padding 'same' needs a 'stride' of 1, found {stride}.")
    totals = [slide.span - 1 for slide in slides(weight.shape[2:], stride, [0], dilation)]
    # `convolution` pads both sides alike, so an odd total leaves one element to add at the end.
    if not all(known(total % 2 == 0) for total in totals):
        input = aten.constant_pad_nd(input, [n for total in totals[::-1] for n in (0, total % 2)])
    return input, [total // 2 for total in totals]


def _define(rank: int) -> None:
    ints, zeros, ones = f"SymInt[{rank}]", [0] * rank, [1] * rank

    @composite(
        library,
        f"conv{rank}d({_TENSORS}, {ints} stride={ones}, {ints} padding={zeros}, "
        f"{ints} dilation={ones}, SymInt groups=1) -> Tensor",
        out=None,
    )
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[Dim],
        padding: list[Dim],
        dilation: list[Dim],
        groups: Dim,
    ) -> Tensor:
        options = stride, padding, dilation, False, zeros, groups
        return _convolve(rank, input, weight, bias, *options)

    @composite(
        library,
        f'conv{rank}d.padding({_TENSORS}, {ints} stride={ones}, str padding="valid", '
        f"{ints} dilation={ones}, SymInt groups=1) -> Tensor",
        out=None,
    )
    def conv_with_named_padding(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[Dim],
        padding: str,
        dilation: list[Dim],
        groups: Dim,
    ) -> Tensor:
        if padding not in ("valid", "same"):
            raise InvalidValueError(f"'padding' must be 'valid' or 'same', found {padding!r}.")
        _require_rank(rank, input, weight)
        widths: list[Dim] = [0] * rank
        if padding == "same":
            input, widths = _padded_to_same(input, weight, stride, dilation)
        return conv(input, weight, bias, stride, widths, dilation, groups)

    @composite(
        library,
        f"conv_transpose{rank}d{'.input' if rank > 1 else ''}({_TENSORS}, {ints} stride={ones},"
        f" {ints} padding={zeros}, {ints} output_padding={zeros}, SymInt groups=1,"
        f" {ints} dilation={ones}) -> Tensor",
        out=None,
    )
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[Dim],
        padding: list[Dim],
        output_padding: list[Dim],
        groups: Dim,
        dilation: list[Dim],
    ) -> Tensor:
        options = stride, padding, dilation, True, output_padding, groups
        return _convolve(rank, input, weight, bias, *options)


for _rank in (1, 2, 3):
    _define(_rank)
