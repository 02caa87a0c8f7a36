"""A descriptor's arguments as a record, for parametrised tests. It follows MIOpen's."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, as_shape
from opkit.core.dtypes import DType


@dataclass(frozen=True, init=False)
class TensorDescriptorParams:
    """What `TensorDescriptor` takes, not yet checked: a test table may hold bad cases too.

    It prints on one line, so `ids=str` names each case. Empty strides mean that none are given.
    """

    dtype: DType
    lens: Shape
    layout: str | None
    strides: Shape

    def __init__(
        self,
        dtype: object,
        lens: Sequence[Dim | str],
        *,
        layout: str | None = None,
        strides: Sequence[Dim | str] | None = None,
    ) -> None:
        vars(self).update(
            dtype=dtypes.as_dtype(dtype),
            lens=as_shape(lens, "lens"),
            layout=layout,
            strides=() if strides is None else as_shape(strides, "strides"),
        )

    @property
    def ndim(self) -> int:
        """How many lengths there are."""
        return len(self.lens)

    def descriptor(self) -> TensorDescriptor:
        """Build it. This is where bad lengths, strides or layouts are refused."""
        strides = self.strides or None
        return TensorDescriptor(self.dtype, self.lens, layout=self.layout, strides=strides)

    def __str__(self) -> str:
        lens, strides = (",".join(map(str, dims)) for dims in (self.lens, self.strides))
        return f"{self.dtype}, {self.layout or 'none'}, {{{lens}}}, {{{strides}}}"

    def __repr__(self) -> str:
        layout = f", layout={self.layout!r}" if self.layout else ""
        strides = f", strides={self.strides}" if self.strides else ""
        return f"TensorDescriptorParams({self.dtype.name!r}, {self.lens}{layout}{strides})"
