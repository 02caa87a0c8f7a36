"""Noticing what a function reads from its tensors, other than through operators, during a capture.

While the capture lasts, those tensors and their storages have the classes below in place of their
own. So nothing outside a capture pays for it, and no way to the elements goes unseen: whatever does
not pass through a method of the tensor must ask the storage for its buffer.
"""

from typing import Any, Protocol

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, DType
from opkit.core.errors import GraphError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.kernels.indexing import TracedTensor
from opkit.transforms.autograd.attributes import check_exportable


class Watcher(Protocol):
    """Who is told. While it is busy, the reads are its own or a kernel's."""

    is_busy: bool

    def read(self, tensor: Tensor, how: str, shares: bool = False) -> Tensor:
        """The function reads the elements. Returns a plain tensor over the same memory."""

    def read_shape(self, tensor: Tensor) -> None: ...

    def read_strides(self, tensor: Tensor) -> None: ...

    def select(self, x: Tensor, axis: int, index: Tensor) -> Tensor: ...


def watch(tensor: Tensor, watcher: Watcher) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = _WatchedTensor
    vars(tensor.storage)["watcher"] = watcher
    tensor.storage.__class__ = _WatchedStorage


def unwatch(tensor: Tensor) -> None:
    if type(tensor) is _WatchedTensor:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    tensor.storage.__class__ = Storage
    vars(tensor.storage).pop("watcher", None)


def is_watched(storage: Storage) -> bool:
    return isinstance(storage, _WatchedStorage)


def plain(tensor: Tensor) -> Tensor:
    """A tensor over the same memory that nobody watches."""
    own = tensor.storage
    storage = Storage(own.device, vars(own)["buffer"], own.nbytes, own.writable)
    return Tensor(descriptor_of(tensor), storage, tensor.offset, "static")


def descriptor_of(tensor: Tensor) -> TensorDescriptor:
    """Without a word to the watcher."""
    return _DESCRIPTOR.__get__(tensor)  # type: ignore[no-any-return]


_DESCRIPTOR = vars(Tensor)["descriptor"]  # the slot itself


class _WatchedStorage(Storage):
    watcher: Watcher

    def _guarded(self, name: str) -> Any:
        if not self.watcher.is_busy:
            raise GraphError(
                "cannot capture code that reaches a tensor's memory outside an operator call, as a "
                "kernel that is launched directly does: the graph would lack that work.\n"
                "Register the code as an operator, and call that."
            )
        return vars(self)[name]

    @property
    def buffer(self) -> Any:
        return self._guarded("buffer")

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        vars(self)["buffer"] = buffer

    @property
    def address(self) -> int:
        return Storage(self.device, self.buffer, self.nbytes).address


class _WatchedTensor(TracedTensor):
    __slots__ = ()

    @property
    def _watcher(self) -> Watcher | None:
        """None for a copy that outlives the capture."""
        watcher: Watcher | None = vars(self.storage).get("watcher")
        return None if watcher is None or watcher.is_busy else watcher

    def _read(self, how: str, shares: bool = False) -> Tensor:
        return self._watcher.read(self, how, shares) if self._watcher else plain(self)

    def numpy(self) -> Array:
        check_exportable(self)
        return self._read("as an array", shares=True).numpy()

    def __dlpack__(self, **options: Any) -> Any:
        check_exportable(self)
        return self._read("through DLPack", shares=True).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return plain(self).__dlpack_device__()

    def tolist(self) -> Any:
        return self._read("as a list").tolist()

    def item(self) -> Any:
        return self._read("as a number").item()

    def __bool__(self) -> bool:
        """All that a branch learns is whether the number is 0."""
        is_flag = self.dtype.kind == "b" or self._watcher is None
        return bool(self.item() if is_flag else self != 0)

    def __repr__(self) -> str:
        return repr(plain(self))  # to print a tensor while debugging must not change the graph

    def select_from(self, x: Tensor, axis: int) -> Tensor:
        return (
            self._watcher.select(x, axis, self) if self._watcher else super().select_from(x, axis)
        )

    @property
    def descriptor(self) -> TensorDescriptor:
        if self._watcher:
            self._watcher.read_shape(self)
        return descriptor_of(self)

    @descriptor.setter
    def descriptor(self, descriptor: TensorDescriptor) -> None:
        _DESCRIPTOR.__set__(self, descriptor)

    @property
    def strides(self) -> Shape:
        if self._watcher:
            self._watcher.read_strides(self)
        return self.descriptor.strides

    # No data decides these two.
    @property
    def ndim(self) -> int:
        return len(descriptor_of(self).lens)

    @property
    def dtype(self) -> DType:
        return descriptor_of(self).dtype


_WatchedTensor.__name__ = "Tensor"  # as error messages call it
