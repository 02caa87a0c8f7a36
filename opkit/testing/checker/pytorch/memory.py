"""Tensors on their way to PyTorch and back, and guard zones round the memory that a kernel sees."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import Array, DType
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.nested import Path

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.REAL}
MARGIN, INTACT = 256, 90  # a guard zone's least length, and the byte that it holds
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EMPTY = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_BELOW_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)


def tensors_in(value: object, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Each PyTorch tensor in a value, after the indices that lead to it."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        for index, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, index))


def comparable(tensor: torch.Tensor) -> tuple[torch.Tensor, str]:
    """A result in a form that opkit can hold, and the code that converts `{}` to that form."""
    if tensor.layout != torch.strided:
        return tensor.to_dense(), "{}.to_dense()"
    if tensor.is_quantized:
        return tensor.int_repr(), "{}.int_repr()"
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()), "torch.view_as_real({}.resolve_conj())"
    if tensor.dtype not in DTYPES:  # such as float8, which is compared by its bits
        bits = _BITS[tensor.element_size()]
        return tensor.view(bits), f"{{}}.view({bits})"
    return tensor, "{}"


def to_opkit(tensor: torch.Tensor) -> Tensor:
    """A copy on the host, with the same strides."""
    descriptor = _descriptor(tensor)
    span = tensor.detach().resolve_neg().as_strided((int(descriptor.element_space),), (1,))
    memory = span.view(torch.uint8).cpu().numpy().copy()
    return Tensor(descriptor, Storage(CPU, memory, memory.nbytes), 0, "static")


def bits(tensor: torch.Tensor) -> bytes:
    """Its elements, for telling whether any has changed."""
    return to_opkit(comparable(tensor)[0]).numpy().tobytes()


def to_torch(values: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def _descriptor(tensor: torch.Tensor) -> TensorDescriptor:
    return TensorDescriptor(DTYPES[tensor.dtype], tuple(tensor.shape), strides=tensor.stride())


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _room(numel: int, nbytes: int) -> int:
    """A guard zone with room for a kernel that takes every element to be 8 bytes, and dense."""
    return MARGIN + max(8 * numel - nbytes, 0)


class _Zone(NamedTuple):
    memory: torch.Tensor
    where: str  # words for a message

    def damage(self) -> str | None:
        is_intact = (self.memory.cpu().numpy() == INTACT).all()
        return None if is_intact else f"something wrote {self.where}."


class Argument:
    """PyTorch's copy of an opkit tensor: the whole storage, between two guard zones."""

    def __init__(self, source: Tensor, device: torch.device) -> None:
        self.source = source
        memory, dtype = source.storage.numpy(), getattr(torch, source.dtype.name)
        shape, size = [*map(int, source.shape)], memory.nbytes
        self.zones: list[_Zone] = []
        if not size:  # an empty `out` has to be resizable, which a part of a storage is not
            self.tensor = torch.empty(shape, dtype=dtype, device=device)
        else:
            end = MARGIN + size
            whole = end + _room(int(source.descriptor.numel), size)
            block = torch.full((whole,), INTACT, dtype=torch.uint8, device=device)
            block[MARGIN:end] = torch.from_numpy(memory)
            self.tensor = torch.empty(0, dtype=dtype, device=device).set_(
                block.untyped_storage()[MARGIN:end],
                int(source.offset),
                shape,
                [*map(int, source.strides)],
            )
            self.zones += [
                _Zone(block[end:], f"past the end of an argument of {size} bytes"),
                _Zone(block[:MARGIN], f"in front of an argument of {size} bytes"),
            ]
        self._storage = self.tensor.untyped_storage()
        self._address, self._view = self._storage.data_ptr(), self._geometry()

    def _geometry(self) -> tuple[object, ...]:
        tensor = self.tensor
        start = tensor.untyped_storage().data_ptr()
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), start

    def copy_back(self) -> None:
        """Do to the opkit tensor whatever the call did to PyTorch's."""
        source = self.source
        if self.zones:
            source.storage.buffer[:] = _bytes(self._storage).cpu().numpy()
        if self._geometry() != self._view:
            now = self.view(self.tensor) or [to_opkit(comparable(self.tensor)[0])]
            source.descriptor, source.offset = now[0].descriptor, now[0].offset
            source.storage = now[0].storage

    def view(self, tensor: torch.Tensor) -> list[Tensor]:
        """The same view of the opkit tensor's storage, if `tensor` lies in this one's memory."""
        start, storage = tensor.data_ptr() - self._address, self.source.storage
        if not (tensor.numel() and self.zones and tensor.device == self._storage.device):
            return []
        descriptor = _descriptor(tensor)
        if not 0 <= start <= int(storage.nbytes) - int(descriptor.nbytes):
            return []
        return [Tensor(descriptor, storage, start // tensor.element_size(), "static")]


class GuardedMemory(TorchDispatchMode):
    """Fills what `torch.empty` and its kin return, and puts a guard zone after each new tensor.

    A mode is off while it handles a call, so it would see nothing inside a user's operator. This
    one turns itself on again, and calls the operator's kernel directly.
    """

    supports_higher_order_operators = True

    def __init__(self, fill: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fill = fill
        self.zones: dict[torch.UntypedStorage, _Zone] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a function under torch.compile would run uncompiled

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.is_view:
            return func(*args, **kwargs)
        tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        if tensors and not torch._library.utils.is_builtin(func):
            keys = torch._C._dispatch_keys(tensors[0])
            for tensor in tensors[1:]:
                keys = keys | torch._C._dispatch_keys(tensor)
            with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), self:
                return func.redispatch(keys & _BELOW_MODES, *args, **kwargs)
        shapes = [tensor.shape for tensor in tensors]
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            for tensor, shape in zip(tensors, shapes, strict=True):
                if tensor.shape != shape and tensor.layout == torch.strided:
                    self.zones.pop(tensor.untyped_storage(), None)  # it may grow into its zone
            return result
        is_empty = func._opname in _EMPTY
        for _, tensor in tensors_in(result):
            if (is_empty or tensor.ndim) and _is_new(tensor, tensors):
                self._guard(tensor, is_empty)
        return result

    def _guard(self, tensor: torch.Tensor, is_empty: bool) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        storage.resize_(size + _room(tensor.numel(), size))
        memory = _bytes(storage)
        if is_empty:
            memory.fill_(self.fill)
        where = f"past the end of a new tensor of {size} bytes"
        self.zones[storage] = _Zone(memory[size:].fill_(INTACT), where)


def _is_new(tensor: torch.Tensor, arguments: list[torch.Tensor]) -> bool:
    """Whether it has plain memory of its own. Some operators return a view without saying so."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return False
    storage = tensor.untyped_storage()
    shared = (
        each.untyped_storage() is storage for each in arguments if each.layout == tensor.layout
    )
    return bool(tensor.numel() and storage.data_ptr() and storage.resizable()) and not any(shared)


@contextmanager
def numpy_filled(fill: int) -> Iterator[set[DType]]:
    """Fill what `np.empty` and `np.empty_like` return. Gives the dtypes of those arrays."""
    seen: set[DType] = set()

    def filling(name: str, allocate: Callable[..., Array]) -> Callable[..., Array]:
        def filled(*args: object, **kwargs: object) -> Array:
            array = allocate(*args, **kwargs)
            is_current = vars(np)[name] is filled  # a module imported meanwhile may have kept it
            if is_current and isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                array.fill(fill)
                seen.add(array.dtype)
            return array

        return filled

    # Numba compiles a kernel during its first call, and knows only NumPy's own functions.
    names = () if "numba" in sys.modules else ("empty", "empty_like")
    originals = {name: vars(np)[name] for name in names}
    vars(np).update({name: filling(name, function) for name, function in originals.items()})
    try:
        yield seen
    finally:
        vars(np).update(originals)
