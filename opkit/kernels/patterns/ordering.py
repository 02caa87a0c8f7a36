"""In which order a result's axes lie in memory. As in PyTorch, results follow their inputs."""

from collections.abc import Sequence
from typing import TypeAlias

from opkit.backends.launch import Buffer
from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, product, typical
from opkit.core.layouts import format_order, is_dense

Order: TypeAlias = tuple[int, ...]  # axes, from outermost to innermost

_CHANNELS_LAST = {4: format_order("channels_last", 4), 5: format_order("channels_last_3d", 5)}


def pointwise_order(shape: Shape, operands: Sequence[TensorDescriptor]) -> Order:
    """TensorIterator's choice: the first operand that tells two axes apart decides for them."""
    if all(
        d.is_contiguous and (d.is_symbolic or known(d.numel == product(shape))) for d in operands
    ):
        return tuple(range(len(shape)))
    return sorted_order(shape, operands)


def sorted_order(shape: Shape, operands: Sequence[TensorDescriptor]) -> Order:
    """The axes by stride. An insertion sort, since "no operand has a view" is not transitive."""
    lens = list(map(typical, shape))
    strides = [_steps(operand, lens) for operand in operands]

    def outside(a: int, b: int) -> bool | None:
        for steps in strides:
            if steps[a] and steps[b] and (steps[a] != steps[b] or lens[a] > lens[b]):
                return steps[a] >= steps[b]
        return None

    inner_first = list(reversed(range(len(lens))))
    for moving in range(1, len(lens)):
        for other in reversed(range(moving)):
            verdict = outside(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return tuple(reversed(inner_first))


def _steps(operand: TensorDescriptor, lens: list[int]) -> list[int]:
    missing = len(lens) - len(operand.lens)
    pairs = zip(operand.lens, operand.strides, lens[missing:], strict=True)
    return [0] * missing + [abs(typical(s)) if typical(n) == full else 0 for n, s, full in pairs]


def looks_channels_last(descriptor: TensorDescriptor) -> bool:
    """PyTorch's guess. Where length-1 axes allow both readings, their strides break the tie."""
    if len(descriptor.lens) not in _CHANNELS_LAST:
        return False
    lens, strides = (list(map(typical, dims)) for dims in (descriptor.lens, descriptor.strides))
    least = 0
    for axis in reversed(_CHANNELS_LAST[len(lens)]):
        if lens[axis] == 0 or strides[axis] < max(least, 1) or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * lens[axis]
    return True


def image_order(*descriptors: TensorDescriptor) -> Order:
    """Channels-last if any of them looks so, else contiguous: for convolution, pooling, norms."""
    rank = len(descriptors[0].lens)
    if any(map(looks_channels_last, descriptors)):
        return _CHANNELS_LAST[rank]
    return tuple(range(rank))


def requested_order(descriptor: TensorDescriptor, memory_format: str | None) -> Order:
    """The order for a copy in `memory_format`. None means "preserve"."""
    if memory_format in (None, "preserve"):
        return sorted_order(descriptor.lens, [descriptor])
    return format_order(str(memory_format), len(descriptor.lens))


def is_in_format(descriptor: TensorDescriptor, memory_format: str) -> bool:
    """Whether it is dense in that memory format already."""
    return is_dense(
        descriptor.lens, descriptor.strides, format_order(memory_format, len(descriptor.lens))
    )


def is_laid_out_as(descriptor: TensorDescriptor | Buffer, other: TensorDescriptor) -> bool:
    """Whether two of one shape have the same strides. Those of length-1 axes do not count."""
    triples = zip(descriptor.strides, other.strides, other.lens, strict=True)
    return all(known(length == 1) or found == wanted for found, wanted, length in triples)
