"""The tensor descriptor: everything about a tensor but its data. It follows MIOpen's."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from opkit.core import dtypes, layouts
from opkit.core.conditions import known
from opkit.core.dims import Dim, Shape, as_shape, identity, product, typical
from opkit.core.dtypes import DType
from opkit.core.errors import ArgumentError, IndexingError, InvalidValueError
from opkit.core.layouts import LAYOUTS
from opkit.core.locks import cached_property

_INT32_MAX = 2**31 - 1


class TensorDescriptor:
    """A dtype, lengths, and strides counted in elements. Immutable and hashable.

    Give a layout, strides, both or neither. Without strides, `lens` is in the logical order
    N, C, (D,) H, W whatever the layout. A vectorised layout rewrites it into MIOpen's stored
    form (C counts vectors), which is the form to pass together with strides.
    """

    dtype: DType
    lens: Shape
    strides: Shape
    layout: str | None  # as given; see find_layout() for what bare strides amount to
    vector_length: int
    is_symbolic: bool
    key: Hashable  # what equality compares, as plain data

    def __init__(
        self,
        dtype: object,
        lens: Sequence[Dim | str],
        *,
        layout: str | None = None,
        strides: Sequence[Dim | str] | None = None,
    ) -> None:
        dtype = dtypes.as_dtype(dtype)
        lengths = as_shape(lens, "lens")
        if layout is None and strides is None:
            layout = {4: "NCHW", 5: "NCDHW"}.get(len(lengths))
        named = None if layout is None else layouts.as_layout(layout)
        layouts.check_lens(lengths, named)
        if strides is not None:
            steps = as_shape(strides, "strides")
            layouts.check_strides(lengths, steps, named)
        elif named is not None:
            lengths = layouts.stored_lens(lengths, named)
            steps = layouts.dense_strides(lengths, named.order, named.vector_length)
        else:
            steps = layouts.dense_strides(lengths)

        vector_length = named.vector_length if named else 1
        symbolic = not all(type(dim) is int for dim in lengths + steps)
        numbers = tuple(map(identity, lengths + steps)) if symbolic else lengths + steps
        key = dtype.char, layout if vector_length > 1 else None, *numbers
        vars(self).update(
            dtype=dtype,
            lens=lengths,
            strides=steps,
            layout=layout,
            vector_length=vector_length,
            is_symbolic=symbolic,
            key=key if symbolic else repr(key),  # every call hashes it, and a str keeps its hash
        )

    @cached_property
    def shape(self) -> Shape:
        """The logical lengths. They differ from `lens` only in a vectorised layout."""
        if self.vector_length == 1:
            return self.lens
        n, c, h, w = (self.lens[self._stored.index(letter)] for letter in "NCHW")
        return (n, c * self.vector_length, h, w)

    @cached_property
    def numel(self) -> Dim:
        """How many elements there are."""
        return product(self.lens) * self.vector_length

    @cached_property
    def _is_symbolic_and_dense(self) -> bool:
        """The usual case in shape inference, told quickly by how the strides are written."""
        if not self.is_symbolic or self.vector_length > 1:
            return False
        dense = layouts.dense_strides(self.lens)
        return list(map(identity, self.strides)) == list(map(identity, dense))

    @cached_property
    def element_space(self) -> Dim:
        """How many elements lie from the lowest address to the highest, gaps included."""
        if self._is_symbolic_and_dense:
            return self.numel
        if known(self.numel == 0):
            return 0
        space: Dim = self.vector_length
        for length, stride in zip(self.lens, self.strides, strict=True):
            space = space + (length - 1) * (-stride if known(stride <= 0) else stride)
        return space

    @cached_property
    def lowest_offset(self) -> Dim:
        """The offset of the element at the lowest address: 0 unless a stride is negative."""
        if self._is_symbolic_and_dense:
            return 0
        lowest: Dim = 0
        for length, stride in zip(self.lens, self.strides, strict=True):
            if known(stride <= 0) and not known(self.numel == 0):
                lowest = lowest + (length - 1) * stride
        return lowest

    @cached_property
    def nbytes(self) -> Dim:
        """The bytes that a buffer needs: the element space, not the element count."""
        return self.element_space * self.dtype.itemsize

    @cached_property
    def byte_strides(self) -> tuple[Any, ...]:
        """The strides as NumPy counts them."""
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def is_packed(self) -> bool:
        """Whether count and space are equal. That says nothing of order or overlap."""
        return known(self.numel == self.element_space)

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major over `lens`, with 1 innermost."""
        return layouts.is_dense(self.lens, self.strides)

    @cached_property
    def overlaps_itself(self) -> bool:
        """Whether two indices reach one element, so that writing to it has no right answer."""
        plain = self.unvectorised()
        strides = list(map(typical, plain.strides))
        # A symbolic length may be as small as the strides assume, so it counts only at stride 0.
        lens = [
            length if isinstance(length, int) else 1 if stride else 2
            for length, stride in zip(plain.lens, strides, strict=True)
        ]
        return layouts.overlaps_itself(lens, strides)

    @cached_property
    def dim_order(self) -> tuple[int, ...]:
        """The axes of `lens`, from outermost to innermost in memory."""
        size = [(abs(typical(s)), typical(n)) for n, s in zip(self.lens, self.strides, strict=True)]
        return tuple(sorted(range(len(size)), key=size.__getitem__, reverse=True))

    @property
    def lens_fit_int32(self) -> bool:
        """Whether each length fits in 32 bits."""
        return all(known(length <= _INT32_MAX) for length in self.lens)

    @property
    def dims_fit_int32(self) -> bool:
        """Whether each length and stride fits in 32 bits. An offset still may not."""
        return self.lens_fit_int32 and all(
            known(stride <= _INT32_MAX) and known(-stride <= _INT32_MAX) for stride in self.strides
        )

    def offset(self, index: Sequence[int]) -> Dim:
        """How many elements after the first the one at a logical `index` lies."""
        position = self._checked_index(index)
        offset: Dim = 0
        if self.vector_length > 1:
            position[1], offset = divmod(position[1], self.vector_length)
            position = [position["NCHW".index(letter)] for letter in self._stored]
        for step, stride in zip(position, self.strides, strict=True):
            offset = offset + step * stride
        return offset

    def possible_layouts(self) -> tuple[str, ...]:
        """The layouts that the strides are in order for. Axes of length 1 fit anywhere."""
        if self.layout is not None and self.vector_length > 1:
            return (self.layout,)
        return tuple(
            name
            for name, layout in LAYOUTS.items()
            if layout.vector_length == 1
            and len(layout.order) == len(self.lens)
            and layouts.follows_order(self.lens, self.strides, layout.order)
        )

    def is_possible_layout(self, layout: str, labels: str | None = None) -> bool:
        """Whether the strides are in the order of `layout`, with the axes named by `labels`."""
        if not isinstance(layout, str):
            raise ArgumentError(f"a layout is a str such as 'NHWC', found {layout!r}.")
        if labels is None and (layout in LAYOUTS or len(self.lens) not in (4, 5)):
            return layout in self.possible_layouts()
        labels = self._checked_labels(labels)
        names_a_vector = layout.endswith("c") and "c" not in labels
        letters = layout[:-1] if names_a_vector else layout
        if len(letters) != len(labels) or names_a_vector != (self.vector_length > 1):
            return False
        if sorted(letters) != sorted(labels):
            raise InvalidValueError(f"layout {layout!r} must use the letters of {labels!r}.")
        order = [labels.index(letter) for letter in letters]
        return layouts.follows_order(self.lens, self.strides, order)

    def find_layout(self) -> str | None:
        """The layout given, else the first possible one, else None."""
        return self.layout or next(iter(self.possible_layouts()), None)

    def layout_string(self, labels: str | None = None) -> str:
        """The axes' letters from outermost to innermost, such as "HWCN", or "UNKNOWN"."""
        suffix = "c" if self.vector_length > 1 else ""
        if labels is None and self.layout is not None:
            return LAYOUTS[self.layout].letters + suffix
        if labels is None and len(self.lens) not in (4, 5):
            return "UNKNOWN"
        labels = self._checked_labels(labels)
        return "".join(labels[axis] for axis in self.dim_order) + suffix

    def unvectorised(self) -> "TensorDescriptor":
        """The same memory as a tensor holds it: a vectorised layout gains an axis for the lane."""
        if self.vector_length == 1:
            return self
        lens, strides = (*self.lens, self.vector_length), (*self.strides, 1)
        return TensorDescriptor(self.dtype, lens, strides=strides)

    def miopen_refusal(self) -> str | None:
        """Why MIOpen would refuse this descriptor, or None if it would take it."""
        if self.dtype not in dtypes.MIOPEN:
            return f"MIOpen has no {self.dtype}; it has {dtypes.names(dtypes.MIOPEN)}"
        if not self.lens:
            return "MIOpen has no rank 0; it needs at least one length"
        if self.is_symbolic:
            return "MIOpen needs numbers, not symbolic lengths or strides"
        for what, values in (("length", self.lens), ("stride", self.strides)):
            for axis, value in enumerate(values):
                if value < 1:
                    return f"MIOpen needs every {what} to be at least 1; axis {axis} has {value}"
        order = LAYOUTS[self.layout].order if self.layout else ()
        steps = [self.strides[axis] for axis in order]
        if steps != sorted(steps, reverse=True):
            return f"MIOpen wants the strides of length-1 axes in {self.layout} order too"
        return None

    def miopen_text(self) -> str:
        """As MIOpen's logs print it: `{2, 3}, {3, 1}, packed, `, trailing comma included."""
        lens, strides = (", ".join(map(str, dims)) for dims in (self.lens, self.strides))
        return f"{{{lens}}}, {{{strides}}}, " + "packed, " * self.is_packed

    @property
    def _stored(self) -> str:
        if self.layout is not None:
            return LAYOUTS[self.layout].stored
        return "NCHW" if len(self.lens) == 4 else "NCDHW"

    def _checked_labels(self, labels: str | None) -> str:
        labels = self._stored if labels is None else labels
        if not isinstance(labels, str) or not len(labels) == len(set(labels)) == len(self.lens):
            raise InvalidValueError(
                f"labels need a different letter for each of {len(self.lens)} axes, "
                f"found {labels!r}."
            )
        return labels

    def _checked_index(self, index: Sequence[int]) -> list[int]:
        try:
            position = [operator.index(step) for step in index]
        except TypeError:
            raise ArgumentError(f"an index is a sequence of ints, found {index!r}.") from None
        if len(position) != len(self.shape):
            raise IndexingError(f"index {index} needs one entry for each axis of {self.shape}.")
        for axis, (step, length) in enumerate(zip(position, self.shape, strict=True)):
            if step < 0 or known(step >= length):
                raise IndexingError(f"index {index} is outside {self.shape} on axis {axis}.")
        return position

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, TensorDescriptor) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: "TensorDescriptor") -> bool:
        if not isinstance(other, TensorDescriptor):
            return NotImplemented
        return (self.lens, self.strides) < (other.lens, other.strides)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a TensorDescriptor is immutable; build another to change {name!r}")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        layout = f"layout={self.layout!r}, " if self.layout else ""
        return f"TensorDescriptor({self.dtype.name!r}, {self.lens}, {layout}strides={self.strides})"
