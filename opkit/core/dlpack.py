"""Sharing memory through DLPack.

On the CPU, NumPy does the work, and this adds bfloat16, which NumPy's DLPack lacks. On a GPU, CuPy
does it, which includes making one stream wait for the other.
"""

import ctypes
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import as_device
from opkit.core.dtypes import Array, bfloat16
from opkit.core.errors import ExportError
from opkit.core.storage import Storage, allocate

_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_ON_CPU = (1, 3)  # DLDeviceType: ordinary and pinned host memory
_ON_GPU = (2, 13)  # and ordinary and managed device memory
_NEGATIVE_STRIDE = (
    "a tensor with a negative stride is not shared through DLPack, because PyTorch aborts the "
    "process on one."
)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _dtype_code(capsule: Any) -> ctypes.c_uint8:
    """The byte of the capsule's DLTensor that says what kind of number an element is."""
    name, pointer = _capsule_name(capsule), ctypes.sizeof(ctypes.c_void_p)
    # A versioned capsule starts with its version, a context, a deleter and flags.
    header = 8 + 2 * pointer + 8 if name == b"dltensor_versioned" else 0
    fields = pointer + 8 + 4  # data, device, ndim
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + header + fields)


def export(array: Array, options: dict[str, Any]) -> Any:
    """A capsule that shares the array's memory."""
    # PyTorch aborts even on a negative stride that is never stepped, but that one can be flipped.
    idle = [a for a, stride in enumerate(array.strides) if stride < 0 and array.shape[a] == 1]
    array = np.flip(array, tuple(idle)) if idle else array
    if array.size and any(stride < 0 for stride in array.strides) and not options.get("copy"):
        raise ExportError(f"{_NEGATIVE_STRIDE}\nUse .contiguous() first, or .numpy().")
    narrow = array.dtype == bfloat16
    try:
        capsule = (array.view(np.uint16) if narrow else array).__dlpack__(**options)
    except BufferError as error:
        raise ExportError(str(error)) from None
    if narrow:
        _dtype_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """Shows a producer's bfloat16 to NumPy as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _dtype_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UINT, True
        return capsule


def borrow(producer: Any) -> Array:
    """An array over the memory of anything that has `__dlpack__`."""
    source: Any = _Relabelled(producer)
    try:
        if producer.__dlpack_device__()[0] not in _ON_CPU:
            raise BufferError("its memory is not on the CPU; move it there first")
        array = np.from_dlpack(source)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ExportError(f"cannot share this {type(producer).__name__}: {error}") from None
    return array.view(bfloat16) if source.was_bfloat16 else array


def is_on_gpu(producer: Any) -> bool:
    """Whether an object with `__dlpack_device__` holds CUDA memory."""
    try:
        return producer.__dlpack_device__()[0] in _ON_GPU
    except (AttributeError, BufferError, RuntimeError, ValueError):
        return False  # `borrow` reports it


def export_from_gpu(
    descriptor: TensorDescriptor, storage: Storage, offset: int, options: dict[str, Any]
) -> Any:
    """A capsule that shares the tensor's memory."""
    import cupy

    buffer = storage.buffer
    pairs = zip(descriptor.lens, descriptor.byte_strides, strict=True)
    strides = [
        stride if length != 1 and descriptor.numel else abs(stride) for length, stride in pairs
    ]
    if min(strides, default=0) < 0:
        raise ExportError(f"{_NEGATIVE_STRIDE}\nUse .contiguous() first.")
    start = buffer.data + (offset * descriptor.dtype.itemsize if descriptor.numel else 0)
    try:
        with buffer.device:
            array = cupy.ndarray(descriptor.lens, descriptor.dtype, start, tuple(strides))
            return array.__dlpack__(**options)
    except BufferError as error:
        raise ExportError(str(error)) from None


def borrow_from_gpu(producer: Any) -> tuple[TensorDescriptor, Storage]:
    """The producer's strides, and a storage from its lowest address to its highest."""
    device = as_device("cuda")
    gpu = allocate(device, 0).buffer.device.id  # which also says so if CuPy is missing
    import cupy

    try:
        if (theirs := producer.__dlpack_device__()[1]) != gpu:
            raise BufferError(
                f"it is on GPU {theirs}, and 'cuda' is GPU {gpu}; move it there first"
            )
        array = cupy.from_dlpack(producer)
        if array.data.ptr % array.itemsize:
            raise BufferError("its address is not a multiple of its element's size")
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        raise ExportError(f"cannot share this {type(producer).__name__}: {error}") from None
    strides = [stride // array.itemsize for stride in array.strides]
    descriptor = TensorDescriptor(dtypes.tensor_dtype(array.dtype), array.shape, strides=strides)
    # Not a view of `array.data`, whose size CuPy only guesses for memory that came through DLPack.
    start = array.data.ptr + descriptor.lowest_offset * array.itemsize
    memory = cupy.cuda.UnownedMemory(start, descriptor.nbytes, array, gpu)
    buffer = cupy.ndarray(descriptor.nbytes, dtypes.uint8, cupy.cuda.MemoryPointer(memory, 0))
    return descriptor, Storage(device, buffer, descriptor.nbytes)
