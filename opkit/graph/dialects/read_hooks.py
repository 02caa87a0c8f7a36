"""Hooks that tell a capture what the function reads from its tensors, other than through operators.

Capture runs on real tensors, since the function may branch on their elements. While it lasts, those
tensors and their storages have the classes below in place of their own. So nothing else pays for
the hooks, and no read goes unseen: code that avoids the tensor's methods must ask for the buffer.
"""

from typing import Any, Protocol

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, DType
from opkit.core.errors import GraphError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.kernels.indexing import TracedTensor
from opkit.transforms.autograd.attributes import check_exportable


class ReadObserver(Protocol):
    """It is told of each read. While it is busy, the reads are its own or a kernel's."""

    is_busy: bool

    def read(self, tensor: Tensor, how: str, shares: bool = False) -> Tensor:
        """The function reads the elements. Returns a plain tensor over the same memory."""

    def read_shape(self, tensor: Tensor) -> None: ...

    def read_strides(self, tensor: Tensor) -> None: ...

    def select(self, x: Tensor, axis: int, index: Tensor) -> Tensor: ...


def add_read_hooks(tensor: Tensor, observer: ReadObserver) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = _HookedTensor
    vars(tensor.storage)["observer"] = observer
    tensor.storage.__class__ = _HookedStorage


def remove_read_hooks(tensor: Tensor) -> None:
    if type(tensor) is _HookedTensor:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    tensor.storage.__class__ = Storage
    vars(tensor.storage).pop("observer", None)


def has_read_hooks(storage: Storage) -> bool:
    return isinstance(storage, _HookedStorage)


def unhooked(tensor: Tensor) -> Tensor:
    """A tensor over the same memory that has no hooks."""
    own = tensor.storage
    storage = Storage(own.device, vars(own)["buffer"], own.nbytes, own.writable)
    return Tensor(descriptor_of(tensor), storage, tensor.offset, "static")


def descriptor_of(tensor: Tensor) -> TensorDescriptor:
    """The descriptor, read without telling the observer."""
    return _DESCRIPTOR.__get__(tensor)  # type: ignore[no-any-return]


_DESCRIPTOR = vars(Tensor)["descriptor"]  # the slot itself


class _HookedStorage(Storage):
    observer: ReadObserver

    def _guarded(self, name: str) -> Any:
        if not self.observer.is_busy:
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


class _HookedTensor(TracedTensor):
    __slots__ = ()

    @property
    def _observer(self) -> ReadObserver | None:
        """None for a copy that outlives the capture."""
        observer: ReadObserver | None = vars(self.storage).get("observer")
        return None if observer is None or observer.is_busy else observer

    def _read(self, how: str, shares: bool = False) -> Tensor:
        return self._observer.read(self, how, shares) if self._observer else unhooked(self)

    def numpy(self) -> Array:
        check_exportable(self)
        return self._read("as an array", shares=True).numpy()

    def __dlpack__(self, **options: Any) -> Any:
        check_exportable(self)
        return self._read("through DLPack", shares=True).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return unhooked(self).__dlpack_device__()

    def tolist(self) -> Any:
        return self._read("as a list").tolist()

    def item(self) -> Any:
        return self._read("as a number").item()

    def __bool__(self) -> bool:
        """All that a branch learns is whether the number is 0."""
        is_flag = self.dtype.kind == "b" or self._observer is None
        return bool(self.item() if is_flag else self != 0)

    def __repr__(self) -> str:
        return repr(unhooked(self))  # to print a tensor while debugging must not change the graph

    def select_from(self, x: Tensor, axis: int) -> Tensor:
        return (
            self._observer.select(x, axis, self) if self._observer else super().select_from(x, axis)
        )

    @property
    def descriptor(self) -> TensorDescriptor:
        if self._observer:
            self._observer.read_shape(self)
        return descriptor_of(self)

    @descriptor.setter
    def descriptor(self, descriptor: TensorDescriptor) -> None:
        _DESCRIPTOR.__set__(self, descriptor)

    @property
    def strides(self) -> Shape:
        if self._observer:
            self._observer.read_strides(self)
        return self.descriptor.strides

    def storage_offset(self) -> Dim:
        if self._observer:
            self._observer.read_strides(self)  # a view's offset follows from them
        return super().storage_offset()

    # These two never depend on data, so reading them needs no check.
    @property
    def ndim(self) -> int:
        return len(descriptor_of(self).lens)

    @property
    def dtype(self) -> DType:
        return descriptor_of(self).dtype


_HookedTensor.__name__ = "Tensor"  # as error messages call it
