"""The tensor: a descriptor, an offset and a storage.

Every method is either written here, or declared at the end of the class. The declared ones call
operators or autograd, which core does not know, so `opkit.methods` gives them their bodies.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opkit.core import dlpack
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, DType
from opkit.core.errors import DeviceError, InvalidValueError, ShapeError
from opkit.core.storage import Storage, allocate

MOST_AXES = 64  # NumPy's limit
# Autograd adds its refusal to share the memory of a tensor that requires a gradient.
export_checks: list[Callable[["Tensor"], None]] = []


class Bound(NamedTuple):
    """What a `bound` tensor remembers of its first descriptor."""

    numel: Dim
    dim_order: tuple[int, ...]


class Tensor:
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

    if TYPE_CHECKING:  # the methods of `opkit.methods`

        def _unary(self) -> "Tensor": ...
        def _binary(self, other: object, /) -> "Tensor": ...
        def _aten(self, *args: Any, **kwargs: Any) -> "Tensor": ...

        __neg__ = __pos__ = __abs__ = __invert__ = zero_ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = _binary
        __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _binary

        __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _binary
        __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _binary

        view = reshape = permute = expand = t = transpose = squeeze = unsqueeze = _aten
        as_strided = contiguous = clone = detach = _aten
        exp = log = sqrt = tanh = sigmoid = relu = abs = isinf = isnan = sum = mean = _aten
        add = sub = mul = div = pow = neg = amax = mm = bmm = matmul = _aten
        copy_ = fill_ = add_ = sub_ = mul_ = div_ = exp_ = relu_ = _aten

        requires_grad: bool
        grad: "Tensor | None"

        @property
        def T(self) -> "Tensor": ...
        @property
        def is_leaf(self) -> bool: ...
        @property
        def grad_fn(self) -> Any: ...
        def requires_grad_(self, requires_grad: bool = True) -> "Tensor": ...
        def backward(
            self, gradient: "Tensor | None" = None, *, retain_graph: bool = False
        ) -> None: ...
        def to(
            self, *targets: object, dtype: object = None, device: str | None = None
        ) -> "Tensor": ...
        def __eq__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __repr__(self) -> str: ...
        def __copy__(self) -> "Tensor": ...
        def __deepcopy__(self, memo: dict[int, object]) -> "Tensor": ...
        def __len__(self) -> int: ...
        def __index__(self) -> int: ...
        def __iter__(self) -> Iterator["Tensor"]: ...
        def __contains__(self, value: object, /) -> bool: ...
        def __getitem__(self, index: object, /) -> "Tensor": ...
        def __setitem__(self, index: object, value: object, /) -> None: ...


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
    if tensor._array_source is not buffer:
        tensor._array = strided_array(buffer, tensor.descriptor, tensor.offset)
        tensor._array_source = buffer
    return tensor._array


def set_descriptor(tensor: Tensor, descriptor: TensorDescriptor) -> None:
    """Give a tensor a new dense descriptor, and its storage the room for it."""
    if (descriptor.nbytes <= tensor.storage.nbytes) is not True:
        tensor.storage.grow(descriptor.nbytes)
    tensor.descriptor, tensor.offset, tensor._array_source = descriptor, 0, None
