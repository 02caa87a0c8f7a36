"""Making tensors: from nothing, from Python data, and over memory that belongs to others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opkit.core import dlpack, dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, as_device
from opkit.core.dims import Dim, SymDim
from opkit.core.dtypes import Array, DType
from opkit.core.dynamism import set_dynamism
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, ShapeError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor, new_tensor


def empty(
    shape: Sequence[Dim | str] | Dim,
    dtype: object = "float32",
    device: str = "cpu",
    *,
    dynamism: str = "unbound",
    layout: str | None = None,
) -> Tensor:
    """An uninitialised tensor. On "meta", a length may be a name."""
    lens = (shape,) if isinstance(shape, int | np.integer | SymDim) else shape
    descriptor = TensorDescriptor(dtypes.tensor_dtype(dtype), lens, layout=layout)
    return set_dynamism(new_tensor(descriptor.unvectorised(), as_device(device)), dynamism)


def tensor(data: Any, dtype: object = None, device: str = "cpu") -> Tensor:
    """A contiguous copy of `data`. Arrays keep their dtype; Python floats become float32."""
    array = _as_array(data, None if dtype is None else dtypes.tensor_dtype(dtype))
    result = new_tensor(TensorDescriptor(array.dtype, array.shape), as_device(device))
    if (memory := result.storage.device.memory) is not None:
        memory.write(result.storage.buffer, array.ravel().view(np.uint8))
    return result


def _as_array(data: Any, dtype: DType | None) -> Array:
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | Tensor):
        # NumPy's own way in fails on another library's bfloat16, and on a GPU's memory.
        data = from_dlpack(data).numpy() if dlpack.is_on_gpu(data) else dlpack.borrow(data)
    if _is_masked(data):
        raise ArgumentError("a tensor has no mask; pass data.filled(value) instead.")
    try:
        array = np.asarray(data)
    except ValueError:
        raise ShapeError("data must be rectangular, but its rows differ in length.") from None
    if array.dtype.kind not in "biuf" and array.dtype != dtypes.bfloat16:
        raise DTypeError(f"data must be real numbers within 64 bits, found dtype {array.dtype}.")
    if not _is_python_data(data):
        with np.errstate(all="ignore"):
            return dtypes.cast(array, dtype or dtypes.tensor_dtype(array.dtype.newbyteorder("=")))
    if dtype is None:
        dtype = _python_dtype(data, array)
    try:
        with np.errstate(all="ignore"):
            return np.array(data, dtype) if dtype in dtypes.INTEGERS else dtypes.cast(array, dtype)
    except (OverflowError, ValueError) as error:
        raise InvalidValueError(f"data does not fit {dtype}: {error}.") from None


def _python_dtype(data: Any, array: Array) -> DType:
    if array.dtype.kind in "biu":
        return dtypes.bool_ if array.dtype.kind == "b" else dtypes.int64
    # NumPy takes ints such as [2**63, -1] for floats. They are ints that do not fit.
    is_huge = bool((array >= 2.0**63).any())
    if is_huge and all(isinstance(number, int) for number in np.array(data, object).flat):
        return dtypes.int64
    return dtypes.float32


def _is_python_data(data: Any) -> bool:
    while isinstance(data, list | tuple | range) and len(data):
        data = data[0]
    return type(data) in (bool, int, float, list, tuple, range)


def from_numpy(array: Array) -> Tensor:
    """A tensor over the array's own memory, with the array's strides."""
    if not isinstance(array, np.ndarray) or _is_masked(array):
        raise ArgumentError(
            f"from_numpy needs a plain numpy.ndarray, found {type(array).__name__}.\n"
            "Use ok.tensor to copy other data, or ok.from_dlpack to share it."
        )
    array, size = np.asarray(array), array.itemsize
    dtypes.tensor_dtype(array.dtype.newbyteorder("="))
    steps = [stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]
    if not (array.dtype.isnative and array.flags.aligned) or any(step % size for step in steps):
        raise InvalidValueError(
            "this array cannot be shared: it is byte-swapped, misaligned, or strided by part of "
            "an element.\nUse ok.tensor to copy it."
        )
    strides = [stride // size for stride in array.strides]
    descriptor = TensorDescriptor(array.dtype, array.shape, strides=strides)
    memory = _span(array, int(descriptor.nbytes))
    storage = Storage(CPU, memory, descriptor.nbytes, writable=array.flags.writeable)
    return Tensor(descriptor, storage, -descriptor.lowest_offset, "static")


def _is_masked(data: Any) -> bool:
    """np.ma is slow to load, so only a subclass of ndarray gets as far as touching it."""
    is_subclass = isinstance(data, np.ndarray) and type(data) is not np.ndarray
    return is_subclass and isinstance(data, np.ma.MaskedArray)


def _span(array: Array, nbytes: int) -> Array:
    """The bytes from the array's lowest address to its highest."""
    if nbytes == 0:
        return np.empty(0, np.uint8)
    lowest = [slice(-1, None) if stride < 0 else slice(1) for stride in array.strides]
    first = array[(*lowest, ...)].reshape(1).view(np.uint8)
    return as_strided(first, (nbytes,), (1,), writeable=array.flags.writeable)


def from_dlpack(source: Any) -> Tensor:
    """A tensor over the memory of a PyTorch tensor, or of anything else with `__dlpack__`."""
    if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
        raise ArgumentError(
            f"from_dlpack needs an object with __dlpack__, found {type(source).__name__}.\n"
            "Pass the tensor itself, not a capsule."
        )
    if dlpack.is_on_gpu(source):
        descriptor, storage = dlpack.borrow_from_gpu(source)
        return Tensor(descriptor, storage, -descriptor.lowest_offset, "static")
    return from_numpy(source if type(source) is np.ndarray else dlpack.borrow(source))


def from_memory(memory: Array, descriptor: TensorDescriptor) -> Tensor:
    """A tensor that reads a flat array through `descriptor`, as a kernel would. Nothing is copied.

    A vectorised layout gives its 5-D view.
    """
    if not isinstance(descriptor, TensorDescriptor):
        raise ArgumentError(
            f"'descriptor' must be a TensorDescriptor, found {type(descriptor).__name__}."
        )
    flat = from_numpy(memory)
    if flat.dtype != descriptor.dtype:
        raise DTypeError(f"the descriptor says {descriptor.dtype}, but memory is {flat.dtype}.")
    if (
        flat.ndim != 1
        or not flat.descriptor.is_contiguous
        or len(memory) < descriptor.element_space
    ):
        raise ShapeError(
            f"memory must be flat and contiguous, with at least {descriptor.element_space} "
            f"elements; found shape {flat.shape} with strides {flat.strides}."
        )
    return Tensor(descriptor.unvectorised(), flat.storage, -descriptor.lowest_offset, "static")
