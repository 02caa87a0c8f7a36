"""From the host to a device."""

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import Device
from opkit.core.dtypes import Array
from opkit.core.layouts import is_dense
from opkit.core.tensor import Tensor, new_tensor, strided_array
from opkit.kernels.cuda import elementwise


def upload(tensor: Tensor, array: Array) -> None:
    """Set a tensor's elements, and no byte between them: the simulator knows which were written."""
    descriptor, storage = tensor.descriptor, tensor.storage
    assert storage.device.memory is not None
    if descriptor.numel == 0:
        return
    if tensor.offset == 0 and is_dense(descriptor.lens, descriptor.strides, descriptor.dim_order):
        staged = np.empty(int(descriptor.nbytes), np.uint8)
        strided_array(staged, descriptor, 0)[...] = array
        storage.device.memory.write(storage.buffer, staged)
    else:
        elementwise.copy(tensor, uploaded(array, storage.device))


def uploaded(array: Array, device: Device) -> Tensor:
    """A new, contiguous tensor."""
    tensor = new_tensor(TensorDescriptor(array.dtype, array.shape), device)
    upload(tensor, array)
    return tensor
