"""A boxed kernel that runs any operator on the CPU: the fallback that a new backend starts with."""

from typing import Any

from opkit.core.devices import CPU, Device, as_device
from opkit.core.errors import OpkitError
from opkit.core.keys import KeySet
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor, host_array, set_descriptor
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.nested import on_tensors
from opkit.dispatch.operator import Operator
from opkit.kernels.patterns.outputs import common_device
from opkit.kernels.transfers import write

_CPU = KeySet.of("CPU")


def cpu_fallback(op: Operator, keys: KeySet, stack: Stack) -> Any:
    """Copy the arguments to the CPU, run its kernel, and copy back the results and the writes.

    Register it with `lib.fallback(ok.cpu_fallback, "PrivateUse1")`. On CUDA it already serves every
    operator that is derived from a definition and has no kernel there.
    """
    arguments = list(zip(op.schema.arguments, stack, strict=True))
    named = [value for a, value in arguments if a.type.leaf.kind == "Device" and value is not None]
    try:
        device = common_device(
            [(a.name, tensor) for a, value in arguments for tensor in tensors_in(value)],
            [a.name for a, _ in arguments if a.type.is_written],
        )
    except OpkitError as error:
        raise error.within(op.name) from None
    mirror = _Mirror(as_device(named[0]) if named else device or CPU)
    on_cpu = [
        "cpu"
        if a.type.leaf.kind == "Device" and isinstance(value, str)
        else on_tensors(mirror.down, value)
        for a, value in arguments
    ]
    result = op.redispatch(_CPU, on_cpu)
    mirror.write_back(tensors_in([value for a, value in arguments if a.type.is_written]))
    return on_tensors(mirror.up, result)


class _Mirror:
    """The CPU's twins of one call's tensors.

    Whole storages are copied, not elements. So the kernel meets the same strides, the same overlaps
    and the same limits on resizing, and gives the same answer or refusal as on the CPU.
    """

    def __init__(self, device: Device) -> None:
        self.device = device  # of new results
        self.twins: dict[int, Any] = {}  # by id: from each tensor and storage to its twin
        self.originals: dict[int, Any] = {}  # and back

    def down(self, tensor: Tensor) -> Any:
        storage = tensor.storage
        if storage.device is CPU:
            return tensor
        if id(storage) not in self.twins:
            self._pair(storage, _copied(storage, CPU))
            self.twins[id(storage)].writable = storage.writable
        if id(tensor) not in self.twins:
            self._pair(tensor, _over(self.twins[id(storage)], tensor))
        return self.twins[id(tensor)]

    def write_back(self, written: list[Tensor]) -> None:
        moved = [tensor for tensor in written if id(tensor) in self.twins]
        for tensor in moved:
            if (descriptor := self.twins[id(tensor)].descriptor) is not tensor.descriptor:
                set_descriptor(tensor, descriptor)
        for tensor in moved:  # its elements alone: the bytes between them may never have been set
            write(tensor, host_array(self.twins[id(tensor)]))

    def up(self, tensor: Tensor) -> Any:
        """An argument comes back as itself, and a view of one as a view of the original."""
        if id(tensor.storage) not in self.originals:
            self._pair(_copied(tensor.storage, self.device), tensor.storage)
        if id(tensor) not in self.originals:
            self._pair(_over(self.originals[id(tensor.storage)], tensor), tensor)
        return self.originals[id(tensor)]

    def _pair(self, original: object, twin: object) -> None:
        self.twins[id(original)], self.originals[id(twin)] = twin, original


def _over(storage: Storage, like: Tensor) -> Tensor:
    tensor = Tensor(like.descriptor, storage, like.offset, like.dynamism)
    tensor.bound = like.bound
    return tensor


def _copied(source: Storage, device: Device) -> Storage:
    target = allocate(device, source.nbytes)
    if device.memory is not None:
        device.memory.write(target.buffer, source.numpy())
    return target
