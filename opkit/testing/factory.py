"""Inputs for tests: ExecuTorch's TensorFactory, and MIOpen's record of a descriptor's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import as_device
from opkit.core.dims import Dim, Shape, as_shape
from opkit.core.dtypes import Array, DType
from opkit.core.dynamism import set_dynamism
from opkit.core.errors import ArgumentError, DTypeError, ShapeError
from opkit.core.layouts import dense_strides, format_order, is_dense
from opkit.core.tensor import Bound, Tensor, new_tensor

Dims = Sequence[Dim]  # such as another tensor's shape


class TensorFactory:
    """Makes tensors of one dtype. By default they are static: `out=` cannot resize them.

    `data` is always in memory order, as a kernel's pointer meets it.
    """

    def __init__(self, dtype: object, device: str = "cpu") -> None:
        self.dtype = dtypes.tensor_dtype(dtype)
        self.device = as_device(device).name

    def make(
        self, sizes: Dims, data: object, strides: Dims | None = None, *, dynamism: str = "static"
    ) -> Tensor:
        """A tensor over a copy of `data`. `strides` may reorder the axes, but leave no gap."""
        steps = () if strides is None else as_shape(strides, "strides")
        descriptor = TensorDescriptor(self.dtype, sizes, strides=steps or None)
        if not is_dense(descriptor.lens, descriptor.strides, descriptor.dim_order):
            raise ShapeError(
                f"'strides' {descriptor.strides} must reach each element of {descriptor.lens} "
                "once, going up, with no gaps.\nFor any other strides, use ok.from_memory."
            )
        values = creation.tensor(data, self.dtype).numpy().ravel()
        if values.size != descriptor.numel:
            raise ShapeError(
                f"'data' must have {descriptor.numel} values for sizes {descriptor.lens}, "
                f"found {values.size}."
            )
        tensor = set_dynamism(new_tensor(descriptor, as_device(self.device)), dynamism)
        if (memory := tensor.storage.device.memory) is not None:
            memory.write(tensor.storage.buffer, values.view(np.uint8))
        return tensor

    def make_with_dimorder(
        self, sizes: Dims, data: object, dim_order: Sequence[int], *, dynamism: str = "static"
    ) -> Tensor:
        """`dim_order` lists the axes from outermost to innermost in memory."""
        lens = as_shape(sizes, "sizes")
        if sorted(dim_order) != list(range(len(lens))):
            raise ShapeError(f"'dim_order' must name each axis of {lens} once, found {dim_order}.")
        strides = dense_strides(lens, dim_order)
        tensor = self.make(sizes, data, strides, dynamism=dynamism)
        if tensor.bound is not None:  # with an axis of length 1, strides do not tell the order
            tensor.bound = Bound(tensor.bound.numel, tuple(dim_order))
        return tensor

    def make_channels_last(self, sizes: Dims, data: object, *, dynamism: str = "static") -> Tensor:
        """`sizes` is N, C, (D,) H, W; in `data` the channel moves fastest."""
        rank = len(as_shape(sizes, "sizes"))
        order = format_order("channels_last_3d" if rank == 5 else "channels_last", rank)
        return self.make_with_dimorder(sizes, data, order, dynamism=dynamism)

    def channels_last_like(self, tensor: Tensor, *, dynamism: str = "static") -> Tensor:
        """The same value at each index, moved into channels-last memory."""
        sizes = _sizes(tensor)
        if tensor.dtype != self.dtype:
            raise DTypeError(f"this factory makes {self.dtype}, but 'tensor' is {tensor.dtype}.")
        values = tensor.detach().numpy()
        data = np.moveaxis(values, 1, -1) if tensor.ndim > 1 else values
        return self.make_channels_last(sizes, data, dynamism=dynamism)

    def full(self, sizes: Dims, value: float, *, dynamism: str = "static") -> Tensor:
        """Every element is `value`."""
        return self.make(sizes, self._repeated(sizes, value), dynamism=dynamism)

    def full_channels_last(self, sizes: Dims, value: float, *, dynamism: str = "static") -> Tensor:
        """Every element is `value`, in channels-last memory."""
        return self.make_channels_last(sizes, self._repeated(sizes, value), dynamism=dynamism)

    def zeros(self, sizes: Dims, *, dynamism: str = "static") -> Tensor:
        """Every element is 0."""
        return self.full(sizes, 0, dynamism=dynamism)

    def zeros_channels_last(self, sizes: Dims, *, dynamism: str = "static") -> Tensor:
        """Every element is 0, in channels-last memory."""
        return self.full_channels_last(sizes, 0, dynamism=dynamism)

    def ones(self, sizes: Dims, *, dynamism: str = "static") -> Tensor:
        """Every element is 1."""
        return self.full(sizes, 1, dynamism=dynamism)

    def zeros_like(self, tensor: Tensor, *, dynamism: str = "static") -> Tensor:
        """Only the sizes are taken: the dtype is the factory's, and the result is contiguous."""
        return self.zeros(_sizes(tensor), dynamism=dynamism)

    def ones_like(self, tensor: Tensor, *, dynamism: str = "static") -> Tensor:
        """Only the sizes are taken, as in `zeros_like`."""
        return self.ones(_sizes(tensor), dynamism=dynamism)

    def _repeated(self, sizes: Dims, value: float) -> Array:
        count = int(TensorDescriptor(self.dtype, sizes).numel)
        return creation.tensor(value, self.dtype).numpy().repeat(count)

    def __repr__(self) -> str:
        return f"TensorFactory({self.dtype.name!r}, device={self.device!r})"


class TensorListFactory:
    """Makes the list of `out` tensors for an operator that returns `Tensor[]`."""

    def __init__(self, dtype: object, device: str = "cpu") -> None:
        self._factory = TensorFactory(dtype, device)

    def zeros_like(self, tensors: Sequence[Tensor], *, dynamism: str = "static") -> list[Tensor]:
        """`TensorFactory.zeros_like` for each tensor."""
        return [self._factory.zeros_like(tensor, dynamism=dynamism) for tensor in tensors]

    def __repr__(self) -> str:
        return repr(self._factory).replace("Factory", "ListFactory")


def _sizes(tensor: Tensor) -> Dims:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"'tensor' must be a Tensor, found {type(tensor).__name__}.")
    return tensor.shape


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
