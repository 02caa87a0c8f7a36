"""DLPack on "cuda". CuPy does the work, which includes making one stream wait for the other."""

from typing import TYPE_CHECKING, Any

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import as_device
from opkit.core.errors import ExportError
from opkit.core.storage import Storage, allocate

if TYPE_CHECKING:
    from opkit.core.tensor import Tensor

_ON_GPU = (2, 13)  # DLDeviceType: ordinary and managed device memory


def is_on_gpu(producer: Any) -> bool:
    """Whether an object with `__dlpack_device__` holds CUDA memory."""
    try:
        return producer.__dlpack_device__()[0] in _ON_GPU
    except (AttributeError, BufferError, RuntimeError, ValueError):
        return False  # `dlpack.borrow` reports it


def export(tensor: "Tensor", options: dict[str, Any]) -> Any:
    """A capsule that shares the tensor's memory."""
    import cupy

    descriptor, buffer = tensor.descriptor, tensor.storage.buffer
    pairs = zip(descriptor.lens, descriptor.byte_strides, strict=True)
    strides = [
        stride if length != 1 and descriptor.numel else abs(stride) for length, stride in pairs
    ]
    if min(strides, default=0) < 0:
        raise ExportError(
            "a tensor with a negative stride is not shared through DLPack, because PyTorch "
            "aborts the process on one.\nUse .contiguous() first."
        )
    start = buffer.data + (tensor.offset * tensor.dtype.itemsize if descriptor.numel else 0)
    try:
        with buffer.device:
            array = cupy.ndarray(descriptor.lens, tensor.dtype, start, tuple(strides))
            return array.__dlpack__(**options)
    except BufferError as error:
        raise ExportError(str(error)) from None


def borrow(producer: Any) -> tuple[TensorDescriptor, Storage]:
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
