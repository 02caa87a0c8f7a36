"""The tensor: a descriptor, an offset and a storage.

The methods here only look at the tensor. Those that call operators or autograd, which core does not
know, are inherited from `TensorBase`, where `opkit.variants` puts them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np

from opkit.core import dlpack
from opkit.core.conditions import wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META, Device, DeviceName
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array, DType
from opkit.core.errors import DeviceError, IndexingError, InvalidValueError, ShapeError
from opkit.core.layouts import fits_format
from opkit.core.storage import Storage, allocate
from opkit.core.tensor_base import TensorBase

MOST_AXES = 64  # NumPy's limit
# Autograd adds its refusal to share the memory of a tensor that requires a gradient.
export_checks: list[Callable[["Tensor"], None]] = []


class Bound(NamedTuple):
    """What a `bound` tensor remembers of its first descriptor."""

    numel: Dim
    dim_order: tuple[int, ...]


class Tensor(TensorBase):
    """A strided view of a storage. Make one with `ok.tensor`, `ok.empty` or `ok.from_numpy`.

    `offset` counts elements from the start of the storage. `dynamism` says how an operator may
    resize this tensor when it is the `out` argument: "static", "bound" or "unbound".
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_array_source",
        "autograd",
        "bound",
        "descriptor",
        "dynamism",
        "keys",
        "offset",
        "storage",
    )
    __array_priority__ = 1000  # so that NumPy leaves `array + tensor` to the tensor

    def __init__(
        self, descriptor: TensorDescriptor, storage: Storage, offset: Dim, dynamism: str
    ) -> None:
        self.descriptor = descriptor
        self.storage = storage
        self.offset = offset
        self.dynamism = dynamism
        self.bound: Bound | None = None
        self.keys = storage.device.tensor_keys
        self.autograd: Any = None  # opkit.transforms owns it; others may only ask its `is_idle`
        self._array: Array  # see host_array
        self._array_source: object = None

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.descriptor.lens

    @property
    def strides(self) -> Shape:
        """In elements, where NumPy's are in bytes."""
        return self.descriptor.strides

    @property
    def ndim(self) -> int:
        """How many axes there are."""
        return len(self.descriptor.lens)

    @property
    def dtype(self) -> DType:
        """The elements' type, as a NumPy dtype."""
        return self.descriptor.dtype

    @property
    def device(self) -> DeviceName:
        """The name of its device, such as "cpu"."""
        return self.storage.device.name

    @property
    def is_cpu(self) -> bool:
        """Whether it is on "cpu"."""
        return self.storage.device is CPU

    @property
    def is_cuda(self) -> bool:
        """Whether it has the CUDA key: on "cuda", and on "sim" too."""
        return self.storage.device.key == "CUDA"

    @property
    def is_meta(self) -> bool:
        """Whether it is on "meta", and so has no data."""
        return self.storage.device is META

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Dim:
        """The bytes of all its elements. `descriptor.nbytes` counts the gaps between them too."""
        return self.numel() * self.itemsize

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> Dim: ...
    def size(self, dim: int | None = None) -> Shape | Dim:
        """`shape`, or the length of one axis."""
        return _of_axis(self.shape, dim)

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: int) -> Dim: ...
    def stride(self, dim: int | None = None) -> Shape | Dim:
        """`strides`, or the stride of one axis."""
        return _of_axis(self.strides, dim)

    def dim(self) -> int:
        """How many axes there are."""
        return self.ndim

    def numel(self) -> Dim:
        """How many elements there are."""
        return self.descriptor.numel

    def element_size(self) -> int:
        """The bytes of one element."""
        return self.itemsize

    ndimension, nelement = dim, numel

    def storage_offset(self) -> Dim:
        """`offset`."""
        return self.offset

    def data_ptr(self) -> int:
        """The address of its first element. On "meta", addresses start at 0."""
        return self.storage.address + int(self.offset) * self.itemsize

    def is_contiguous(self, memory_format: str | None = "contiguous") -> bool:
        """Whether it has no gaps and its axes are in the order of that memory format."""
        return fits_format(self.shape, self.strides, memory_format or "contiguous")

    def is_floating_point(self) -> bool:
        """Whether its dtype is one of the four floats."""
        return self.dtype in FLOATS

    def numpy(self) -> Array:
        """The elements as an array: the same memory on the CPU, a copy from any other device."""
        self._check_export()
        if self.storage.device is CPU:
            return host_array(self).view()
        return strided_array(self.storage.numpy(), self.descriptor, self.offset).copy()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._without_history().numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.descriptor.numel != 1:
            raise ShapeError(f"a single element is needed here, found shape {self.shape}.")
        return self._without_history().numpy().item()

    def _check_export(self) -> None:
        for check in export_checks if self.autograd is not None else ():
            check(self)

    def _without_history(self) -> "Tensor":
        """Python numbers may be read from any tensor, as in PyTorch."""
        return self if self.autograd is None else untracked(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and self.storage.device is not CPU:
            raise InvalidValueError(f"a tensor on {self.device!r} reaches NumPy only as a copy.")
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        self._check_export()
        if self.device == "cuda":
            return dlpack.export_from_gpu(self.descriptor, self.storage, int(self.offset), options)
        self.__dlpack_device__()
        return dlpack.export(self.numpy(), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == "cuda":
            return self.storage.buffer.__dlpack_device__()  # type: ignore[no-any-return]
        if self.storage.device is not CPU:
            raise DeviceError(
                f"DLPack can share a tensor on 'cpu' or 'cuda', not one on {self.device!r}."
            )
        return self.numpy().__dlpack_device__()

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        _ = self.requires_grad  # brings a view's history up to date, if its base was written to
        # A copy of the cached array would no longer look at the copy of the storage.
        kept = [name for name in Tensor.__slots__ if not name.startswith("_")]
        return None, {name: getattr(self, name) for name in kept} | {"_array_source": None}


def _of_axis(values: Shape, dim: int | None) -> Shape | Dim:
    if dim is None:
        return values
    if not values:
        raise IndexingError(f"a 0-dim tensor has no axis {dim}.")
    return values[wrap_axis(dim, len(values))]


def new_tensor(descriptor: TensorDescriptor, device: Device, dynamism: str = "unbound") -> Tensor:
    """An uninitialised tensor with storage of its own."""
    storage = allocate(device, descriptor.nbytes)
    return Tensor(descriptor, storage, -descriptor.lowest_offset, dynamism)


def untracked(tensor: Tensor) -> Tensor:
    """The same memory and version counter, with no history."""
    return Tensor(tensor.descriptor, tensor.storage, tensor.offset, "static")


def require_few_axes(shape: Shape) -> None:
    """NumPy's limit holds on every device, so that any tensor can be brought to the host."""
    if len(shape) > MOST_AXES:
        raise ShapeError(f"a tensor with data has {MOST_AXES} axes at most, found {len(shape)}.")


def strided_array(memory: Array, descriptor: TensorDescriptor, offset: Any) -> Array:
    """NumPy's view of what a descriptor picks out of flat memory. NumPy checks the bounds."""
    lens: Any = descriptor.lens
    start = offset * descriptor.dtype.itemsize if offset and descriptor.numel else 0
    try:
        return np.ndarray(lens, descriptor.dtype, memory, start, descriptor.byte_strides)
    except ValueError:
        require_few_axes(lens)
        raise


def host_array(tensor: Tensor) -> Array:
    """The array that CPU kernels work on, kept until the storage moves or the tensor is resized."""
    buffer = tensor.storage.buffer
    if tensor._array_source is buffer:
        return tensor._array
    array = tensor._array = strided_array(buffer, tensor.descriptor, tensor.offset)
    tensor._array_source = buffer
    return array


def set_descriptor(tensor: Tensor, descriptor: TensorDescriptor) -> None:
    """Give a tensor a new dense descriptor, and its storage the room for it."""
    if (descriptor.nbytes <= tensor.storage.nbytes) is not True:
        tensor.storage.grow(descriptor.nbytes)
    tensor.descriptor, tensor.offset, tensor._array_source = descriptor, 0, None
