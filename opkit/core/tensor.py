"""The tensor: a descriptor, an offset and a storage. Its arithmetic is in `opkit.methods`."""

from typing import Any, NamedTuple

import numpy as np

from opkit.core import dlpack, dlpack_cuda
from opkit.core.attached import Attached
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, DType
from opkit.core.errors import DeviceError, InvalidValueError, ShapeError
from opkit.core.storage import Storage, allocate

MOST_AXES = 64  # NumPy's limit


class Bound(NamedTuple):
    """What a `bound` tensor remembers of its first descriptor."""

    numel: Dim
    dim_order: tuple[int, ...]


class Tensor(Attached):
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
    def device(self) -> str:
        """The name of its device, such as "cpu"."""
        return self.storage.device.name

    def numpy(self) -> Array:
        """The elements as an array: the same memory on the CPU, a copy from any other device."""
        if self.storage.device is CPU:
            return host_array(self).view()
        return strided_array(self.storage.numpy(), self.descriptor, self.offset).copy()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.descriptor.numel != 1:
            raise ShapeError(f"a single element is needed here, found shape {self.shape}.")
        return self.numpy().item()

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
        if self.device == "cuda":
            return dlpack_cuda.export(self, options)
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
        """As in PyTorch, `copy.copy` and `pickle` make a new leaf, which has no `.grad` yet."""
        # A copy of the cached array would no longer look at the copy of the storage.
        kept = [name for name in Tensor.__slots__ if not name.startswith("_")]
        fresh = {"_array_source": None, "autograd": None, "requires_grad": self.requires_grad}
        return None, {name: getattr(self, name) for name in kept} | fresh


def new_tensor(descriptor: TensorDescriptor, device: Device, dynamism: str = "unbound") -> Tensor:
    """An uninitialised tensor with storage of its own."""
    storage = allocate(device, descriptor.nbytes)
    return Tensor(descriptor, storage, -descriptor.lowest_offset, dynamism)


def require_few_axes(shape: Shape) -> None:
    """NumPy's limit holds on every device, so that any tensor can be brought to the host."""
    if len(shape) > MOST_AXES:
        raise ShapeError(f"a tensor with data has {MOST_AXES} axes at most, found {len(shape)}.")


def strided_array(memory: Array, descriptor: TensorDescriptor, offset: Any) -> Array:
    """NumPy's view of what a descriptor picks out of flat memory. NumPy checks the bounds."""
    lens: Any = descriptor.lens
    if len(lens) > MOST_AXES:
        require_few_axes(lens)
    start = offset * descriptor.dtype.itemsize if offset and descriptor.numel else 0
    return np.ndarray(lens, descriptor.dtype, memory, start, descriptor.byte_strides)


def host_array(tensor: Tensor) -> Array:
    """The array that CPU kernels work on, kept until the storage moves or the tensor is resized."""
    buffer = tensor.storage.buffer
    if tensor._array_source is not buffer:
        tensor._array = strided_array(buffer, tensor.descriptor, tensor.offset)
        tensor._array_source = buffer
    return tensor._array


def set_descriptor(tensor: Tensor, descriptor: TensorDescriptor) -> None:
    """Give a tensor a new dense descriptor, and its storage the room for it."""
    if (descriptor.nbytes <= tensor.storage.nbytes) is not True:
        tensor.storage.grow(descriptor.nbytes)
    tensor.descriptor, tensor.offset, tensor._array_source = descriptor, 0, None
