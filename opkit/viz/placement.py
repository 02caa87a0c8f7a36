"""Which element lies in which slot of memory: the facts behind a picture of a tensor."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, IndexingError

Index: TypeAlias = tuple[int, ...]

_MOST_ELEMENTS = 96  # a larger tensor is drawn by its first corner
_CORNER_ELEMENTS = 54
_MOST_ALONG = 24  # elements along one axis
_MOST_SLOTS = 64  # memory up to this size is drawn whole
_LONGEST_GAP = 3  # in larger memory, a longer span with nothing to show is elided
_MOST_TO_SEARCH = 100_000  # elements, when only a search can tell whether two share a slot


class Span(NamedTuple):
    """One slot and the elements in it, or an elided run of slots that hold none of those shown."""

    start: int
    length: int
    indices: list[Index]


class Placement:
    """The elements that will be drawn. `memory` is the storage's contents, if they are to show."""

    def __init__(
        self,
        descriptor: TensorDescriptor,
        offset: int,
        size: int,
        memory: Array | None = None,
        highlight: object = None,
    ) -> None:
        self.descriptor, self.offset, self.size, self.memory = descriptor, offset, size, memory
        self.shape = tuple(map(int, descriptor.shape))
        self.shown = _corner(self.shape)
        self.is_whole = self.shown == self.shape or 0 in self.shape
        indices = itertools.product(*map(range, self.shown))
        self.slots = {index: offset + int(descriptor.offset(index)) for index in indices}
        self.highlighted = _highlighted(highlight, self.shape, list(self.slots))

    @property
    def is_outside(self) -> bool:
        """Whether some element lies beyond an end of the memory, as no real tensor's does."""
        first, space = self.offset + self.descriptor.lowest_offset, self.descriptor.element_space
        return bool(space and (first < 0 or first + space > self.size))

    def spans(self) -> list[Span]:
        """The whole memory, from its first slot to its last, and on to any element outside it."""
        held = defaultdict(list)
        for index, slot in self.slots.items():
            held[slot].append(index)
        spans, reached = [], min([0, *held])
        end = max([self.size, *(slot + 1 for slot in held)])
        is_large = end - reached > _MOST_SLOTS
        for slot in [*sorted(held), end]:
            if is_large and slot - reached > _LONGEST_GAP:
                spans.append(Span(reached, slot - reached, []))
            else:
                spans += [Span(idle, 1, []) for idle in range(reached, slot)]
            if slot < end:
                spans.append(Span(slot, 1, held[slot]))
            reached = slot + 1
        return spans

    def value(self, slot: int) -> str:
        """What a slot holds, in a few characters; nothing if values are not shown."""
        if self.memory is None:
            return ""
        if not 0 <= slot < self.size:
            return "!"
        number = self.memory[slot].item()
        return str(number) if isinstance(number, int) and abs(number) < 10**6 else f"{number:.3g}"

    def group(self, index: Index) -> int:
        """What an element is coloured by: its row in a matrix, its channel in an image."""
        return 0 if len(index) < 2 else index[1 if len(index) > 3 else 0]

    def facts(self) -> str:
        """How the whole tensor uses its memory, also when only a corner is drawn."""
        count, space = int(self.descriptor.numel), int(self.descriptor.element_space)
        if not count:
            return "no elements"
        first = self.offset + int(self.descriptor.lowest_offset)
        if count == 1:
            return f"1 element, in slot {first:,}"
        return f"{count:,} elements in slots {first:,} to {first + space - 1:,}: {self._use()}"

    def _use(self) -> str:
        descriptor = self.descriptor
        if descriptor.unvectorised().is_contiguous:
            return "contiguous" if descriptor.vector_length == 1 else "no gaps"
        overlaps = _overlaps(descriptor.unvectorised())
        if overlaps is None:
            return "too many to search for shared slots"
        if overlaps:
            return "some share a slot"
        gaps = int(descriptor.element_space - descriptor.numel)
        return f"{gaps:,} of those slots skipped" if gaps else "no gaps, but not in reading order"


def _overlaps(descriptor: TensorDescriptor) -> bool | None:
    """The general question is subset sum, so it is only asked when the answer comes quickly."""
    if descriptor.numel > descriptor.element_space:
        return True
    pairs = zip(descriptor.strides, descriptor.lens, strict=True)
    reach = 0
    for stride, length in sorted((abs(int(s)), int(n)) for s, n in pairs if n > 1):
        if stride == 0:
            return True
        if stride <= reach:
            return descriptor.overlaps_itself if descriptor.numel <= _MOST_TO_SEARCH else None
        reach += stride * (length - 1)
    return False


def _corner(shape: Index) -> Index:
    """The lengths to draw. The longest axis gives way first, and the outermost among equals."""
    shown = [min(length, _MOST_ALONG) for length in shape]
    most = _MOST_ELEMENTS if math.prod(shape) <= _MOST_ELEMENTS else _CORNER_ELEMENTS
    while math.prod(shown) > most:
        shown[shown.index(max(shown))] -= 1
    return tuple(shown)


def _highlighted(highlight: object, shape: Index, indices: list[Index]) -> list[Index]:
    if highlight is None:
        return []
    parts = tuple(highlight) if isinstance(highlight, tuple | list) else (highlight,)
    if len(parts) > len(shape):
        raise IndexingError(f"'highlight' has {len(parts)} entries, but the shape is {shape}.")
    allowed: list[Sequence[int]] = []
    for part, length in zip(parts, shape, strict=False):
        try:
            along = range(length)
            allowed.append(
                along[part] if isinstance(part, slice) else [along[operator.index(part)]]
            )
        except IndexError:
            raise IndexingError(f"'highlight' {parts} is outside the shape {shape}.") from None
        except (TypeError, ValueError):
            raise ArgumentError(
                f"'highlight' takes ints and slices, as in np.s_[0, :]; found {part!r}."
            ) from None
    return [index for index in indices if all(map(operator.contains, allowed, index))]
