"""DLPack on the CPU. NumPy does the work; this adds bfloat16, which NumPy's DLPack lacks."""

import ctypes
from typing import Any

import numpy as np

from opkit.core.dtypes import Array, bfloat16
from opkit.core.errors import ExportError

_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_ON_CPU = (1, 3)  # DLDeviceType: ordinary and pinned host memory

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
        raise ExportError(
            "a tensor with a negative stride is not shared through DLPack, because PyTorch "
            "aborts the process on one.\nUse .contiguous() first, or .numpy()."
        )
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
