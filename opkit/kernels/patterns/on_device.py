"""The `out=` contract on a CUDA device: where a kernel may write, and how results get to `out`."""

from collections.abc import Callable, Sequence
from typing import Any

from opkit.backends.cpu.codegen import Step
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import Device
from opkit.core.dtypes import Array
from opkit.core.tensor import Tensor, new_tensor
from opkit.kernels.cuda import elementwise
from opkit.kernels.cuda.transfers import uploaded
from opkit.kernels.patterns.outputs import Destination


def deliver(
    to: Destination,
    device: Device,
    kernel: Callable[[Sequence[Tensor]], object],
    can_write: Callable[[Tensor, TensorDescriptor], bool],
) -> Sequence[Tensor]:
    """Let `kernel` fill the results: in the caller's tensors if it can, or else apart.

    One that needs resizing is never written directly, since the kernel may yet refuse the call.
    """
    if to.outs and all(
        out.descriptor is wanted and can_write(out, result)
        for out, wanted, result in zip(to.outs, to.descriptors, to.results, strict=True)
    ):
        kernel(to.outs)
        return to.outs
    results = [new_tensor(result, device) for result in to.results]
    kernel(results)
    if not to.outs:
        return results
    for out, result in zip(to.tensors(device), results, strict=True):
        elementwise.copy(out, result)
    return to.outs


def run_pointwise(
    step: Step, inputs: Sequence[Tensor | Array], to: Destination, device: Device
) -> Sequence[Tensor]:
    """Its kernel writes any strides and any dtype, and in place."""

    def can_write(out: Tensor, _: TensorDescriptor) -> bool:
        tensors = (each for each in inputs if isinstance(each, Tensor))
        return all(_is_same_place(out, each) or not may_meet(out, each) for each in tensors)

    return deliver(to, device, lambda outs: elementwise.run(step, inputs, outs[0]), can_write)


def may_meet(a: Tensor, b: Tensor) -> bool:
    """Whether the spans of two tensors overlap. Threads run in no order, so that is a race."""
    if not a.storage.may_overlap(b.storage):
        return False
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return bool(a_start < b_end and b_start < a_end)


def _span(tensor: Tensor) -> tuple[Any, Any]:
    first = tensor.offset + tensor.descriptor.lowest_offset
    start = tensor.storage.address + first * tensor.dtype.itemsize
    return start, start + tensor.descriptor.nbytes


def _is_same_place(a: Tensor, b: Tensor) -> bool:
    """Element for element, so that the thread that reads one is the one that overwrites it."""
    return a.storage is b.storage and a.offset == b.offset and a.descriptor == b.descriptor


def placed(value: Any, device: Device) -> Any:
    """An argument, with a copy on the device for each 0-dim CPU tensor in it."""
    if isinstance(value, list):
        return [placed(item, device) for item in value]
    if isinstance(value, Tensor) and value.storage.device is not device:
        return uploaded(value.numpy(), device)
    return value
