"""Setting a tensor's elements on any device, without going through the dispatcher."""

import numpy as np

from opkit.backends.cuda.devices import has_driver
from opkit.backends.launch import Schedule
from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import Array
from opkit.core.layouts import is_dense
from opkit.core.tensor import Tensor, host_array, new_tensor, strided_array
from opkit.kernels import elementwise


@np.errstate(all="ignore")
def copy_into(out: Tensor, source: Tensor) -> None:
    """Between two tensors of one shape that are on one device, and lie apart."""
    device = out.storage.device
    if has_driver(device):
        schedule = Schedule(device)
        elementwise.copy(schedule, schedule.operand(source), schedule.operand(out))
        schedule.run([source, out])
    else:
        write(out, dtypes.cast(host_array(source) if device is CPU else source.numpy(), out.dtype))


def write(tensor: Tensor, array: Array) -> None:
    """From the host."""
    storage = tensor.storage
    if storage.device is CPU:
        _assign(host_array(tensor), array)
    elif has_driver(storage.device) and not tensor.descriptor.overlaps_itself:
        _upload(tensor, array)
    elif storage.device.memory is not None:
        staged = storage.numpy()
        _assign(strided_array(staged, tensor.descriptor, tensor.offset), array)
        storage.device.memory.write(storage.buffer, staged)


def _assign(target: Array, source: Array) -> None:
    # NumPy's own guard misses overlap in one dimension: a[::2] = a[:4] reads what it just wrote.
    target[...] = source.copy() if np.may_share_memory(target, source) else source


def _upload(tensor: Tensor, array: Array) -> None:
    """Set the elements, and no byte between them: the simulator knows which were written."""
    descriptor, storage = tensor.descriptor, tensor.storage
    assert storage.device.memory is not None
    if descriptor.numel == 0:
        return
    if tensor.offset == 0 and is_dense(descriptor.lens, descriptor.strides, descriptor.dim_order):
        staged = np.empty(int(descriptor.nbytes), np.uint8)
        strided_array(staged, descriptor, 0)[...] = array
        storage.device.memory.write(storage.buffer, staged)
    else:
        dense = new_tensor(TensorDescriptor(array.dtype, array.shape), storage.device)
        _upload(dense, array)
        copy_into(tensor, dense)
