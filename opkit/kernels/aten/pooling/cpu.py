"""The launches of the optimized CPU pooling kernels, which are in pooling.cpp."""

from collections.abc import Sequence
from pathlib import Path

from opkit.backends.cpu.kernel import BuiltinKernel
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core.conditions import known
from opkit.core.dims import Dim, minimum, select, typical
from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.aten.reduce import cpu as reduce
from opkit.kernels.cpu.launch import kernel, launch

_CPP = Path(__file__).with_name("pooling.cpp")
_ADAPTIVE = Slide(0, 0, 0, 1)
_LANES = 8
_MOST_PADDING = 1 << 16  # the kernel steps over it one tap at a time


def _unpadded_windows(slide: Slide[int], length: int, count: int, least: int) -> tuple[Dim, Dim]:
    """The range of windows that touch no padding. It starts at -1 if it has under `least`."""
    if not slide.size:
        return -1, -1
    first = -(-slide.padding // slide.stride)
    end = minimum((length + slide.padding - slide.span) // slide.stride + 1, count)
    return select(end - first >= least, first, -1), end


def _pool(
    schedule: Schedule,
    function: BuiltinKernel,
    x: Buffer,
    out: Buffer,
    along: Sequence[Slide[int]],
    counts_padding: bool,
    last_argument: Buffer | int | None,
) -> None:
    if any(slide.padding > _MOST_PADDING or slide.span >= 2**40 for slide in along):
        raise Declined("the window or the padding is too large for the optimized kernel")
    batch, channels = (1, *x.lens)[-4:-2]
    image = [channels, *(0, *x.strides)[-4:-2]]
    for slide, axis in zip(along, (-2, -1), strict=True):
        margin = slide.padding if counts_padding else 0
        image += [x.lens[axis], out.lens[axis], *slide, margin, x.strides[axis]]
    whole: tuple[Dim, Dim]
    if known(x.strides[-3] == 1) and channels >= _LANES:
        blocks, block, whole = 1, channels, (-1, -1)
    else:
        blocks, block = max(channels // _LANES, 1), _LANES
        whole = _unpadded_windows(
            along[1], x.lens[-1], out.lens[-1], _LANES if channels >= _LANES else 1
        )
    launch(
        schedule,
        function,
        batch * blocks * out.lens[-2],
        *(x, tuple(image), (*(0, *out.strides)[-4:], blocks, block, *whole), out, last_argument),
        cost=2 + min(typical(out.numel * along[0].size * along[1].size) / typical(x.numel), 1000),
    )


def max_pool(
    schedule: Schedule, x: Buffer, out: Buffer, indices: Buffer | None, along: Sequence[Slide[int]]
) -> None:
    """The largest element of each window and, if they are wanted, their indices."""
    if indices is not None and x.lens[-2] * x.lens[-1] >= 2**31:
        raise Declined("the optimized kernel counts an image's pixels in 32 bits")
    function = kernel(_CPP, "max_pool", x.dtype, indices is not None)
    _pool(schedule, function, x, out, along, False, indices)


def avg_pool(
    schedule: Schedule,
    x: Buffer,
    out: Buffer,
    along: Sequence[Slide[int]],
    counts_padding: bool = False,
    divisor: int = 0,
) -> None:
    """With a `divisor` of 0, each window is divided by its own size."""
    _pool(schedule, kernel(_CPP, "avg_pool", x.dtype), x, out, along, counts_padding, divisor)


def adaptive_avg_pool(schedule: Schedule, self: Buffer, out: Buffer) -> None:
    """Where the output length divides the input's, the windows are regular and vectorize better."""
    if out.lens[-2:] == (1, 1):  # as in PyTorch, this is a mean, whose sums are the more accurate
        return reduce.total(schedule, "Mean", self, (self.ndim - 2, self.ndim - 1), out)
    pairs = zip(self.lens[-2:], out.lens[-2:], strict=True)
    along = [_ADAPTIVE if n % count else Slide(n // count, n // count, 0, 1) for n, count in pairs]
    return avg_pool(schedule, self, out, along)
