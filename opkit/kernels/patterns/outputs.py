"""The `out=` contract. All checks come before any change, so a refusal leaves `out` alone."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from opkit.backends.cuda.devices import CUDA_DEVICES
from opkit.core import dtypes, dynamism
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dtypes import Array
from opkit.core.errors import DeviceError, DTypeError, InvalidValueError, ShapeError
from opkit.core.promotion import can_cast
from opkit.core.tensor import Tensor, host_array, new_tensor, set_descriptor, strided_array

# exact: `out` has the result's dtype. castable: or any of the same or a higher category.
# accumulator: its dtype is passed on as the `dtype` argument. A tuple: any of those dtypes.
OutDtype: TypeAlias = Literal["exact", "castable", "accumulator"] | tuple[dtypes.DType, ...]


class Destination:
    """Where a call's results go: into new tensors, or into the caller's, which are checked here."""

    __slots__ = ("descriptors", "outs", "results")

    def __init__(self, results: tuple[TensorDescriptor, ...]) -> None:
        self.results = self.descriptors = results
        self.outs: Sequence[Tensor] = ()

    def use(self, outs: dict[str, Tensor], policy: OutDtype, in_place: bool) -> None:
        """Send the results to `outs`, if they can take them."""
        descriptors = []
        for (name, out), result in zip(outs.items(), self.results, strict=True):
            _check_dtype(name, out, result, policy, in_place)
            _check_writable(name, out)
            if in_place and not dynamism.require_same_shape(out, result):
                raise ShapeError(
                    f"the result has shape {result.lens}, but '{name}' has {out.shape}, and an "
                    "in-place operator never resizes.\nUse the operator without the underscore."
                )
            descriptors.append(out.descriptor if in_place else dynamism.resized(out, result, name))
        if len(outs) > 1:
            _check_apart(outs)
        self.outs, self.descriptors = list(outs.values()), tuple(descriptors)

    @property
    def resizes(self) -> bool:
        """Whether one of the caller's tensors has yet to get its shape."""
        return any(a.descriptor is not b for a, b in zip(self.outs, self.descriptors, strict=False))

    def tensors(self, device: Device) -> Sequence[Tensor]:
        """Allocate or resize. Kernels call this last, when nothing can fail any more."""
        if not self.outs:
            return [new_tensor(result, device) for result in self.results]
        for out, descriptor in zip(self.outs, self.descriptors, strict=True):
            if out.descriptor is not descriptor:
                set_descriptor(out, descriptor)
        return self.outs

    def store(self, arrays: Sequence[Array], device: Device) -> Sequence[Tensor]:
        """Fill the tensors. A value is rounded to the result's dtype, and only then to `out`'s."""
        converted = [
            dtypes.cast(dtypes.cast(array, result.dtype), stored.dtype)
            for array, result, stored in zip(arrays, self.results, self.descriptors, strict=True)
        ]
        tensors = self.tensors(device)
        for tensor, array in zip(tensors, converted, strict=True):
            write(tensor, array)
        return tensors


def has_driver(device: Device) -> bool:
    """Whether it runs CUDA source. A device that a user adds may have the CUDA key and not."""
    return CUDA_DEVICES.get(device.name) is device


def write(tensor: Tensor, array: Array) -> None:
    """Set a tensor's elements from the host, on any device."""
    storage = tensor.storage
    if storage.device is CPU:
        _assign(host_array(tensor), array)
    elif has_driver(storage.device) and not tensor.descriptor.overlaps_itself:
        from opkit.kernels.cuda.transfers import upload

        upload(tensor, array)
    elif storage.device.memory is not None:
        staged = storage.numpy()
        _assign(strided_array(staged, tensor.descriptor, tensor.offset), array)
        storage.device.memory.write(storage.buffer, staged)


def _assign(target: Array, source: Array) -> None:
    # NumPy's own guard misses overlap in one dimension: a[::2] = a[:4] reads what it just wrote.
    target[...] = source.copy() if np.may_share_memory(target, source) else source


def _check_dtype(
    name: str, out: Tensor, result: TensorDescriptor, policy: OutDtype, in_place: bool
) -> None:
    if out.dtype == result.dtype:
        return
    allowed = policy if isinstance(policy, tuple) else (result.dtype,)
    if policy == "castable":
        allowed = tuple(dtype for dtype in dtypes.REAL if can_cast(result.dtype, dtype))
    if out.dtype not in allowed:
        remedy = "Pass a tensor of such a dtype, or convert afterwards with .to()."
        if in_place:
            remedy = "In place, a dtype cannot change. Make a new tensor, as in `x = x + y`."
        raise DTypeError(
            f"'{name}' must be {dtypes.names(allowed)} to hold the {result.dtype} result, "
            f"found {out.dtype}.\n{remedy}"
        )


def _check_writable(name: str, out: Tensor) -> None:
    if not out.storage.writable:
        raise InvalidValueError(f"'{name}' is read-only memory.\nWrite to a .clone() of it.")
    if out.descriptor.overlaps_itself:
        raise InvalidValueError(
            f"'{name}' overlaps itself (shape {out.shape}, strides {out.strides}), so several "
            "results would land on one element.\nWrite to a .clone() of it."
        )


def _check_apart(outs: dict[str, Tensor]) -> None:
    seen: dict[str, Tensor] = {}
    for name, out in outs.items():
        for other_name, other in seen.items():
            if out.storage.may_overlap(other.storage) and _may_meet(out, other):
                raise InvalidValueError(
                    f"'{other_name}' and '{name}' share memory.\nGive each result its own tensor."
                )
        seen[name] = out


def _may_meet(a: Tensor, b: Tensor) -> bool:
    if (a.dynamism, b.dynamism) != ("static", "static"):
        return True  # a resize could move one onto the other
    if a.storage.device is CPU:
        return bool(np.shares_memory(host_array(a), host_array(b)))
    if a.storage is not b.storage or a.storage.device.memory is None:
        return True
    stand_in = np.empty(int(a.storage.nbytes), np.uint8)  # only its addresses are looked at
    first, second = (strided_array(stand_in, x.descriptor, x.offset) for x in (a, b))
    return bool(np.shares_memory(first, second))


def common_device(tensors: Sequence[tuple[str, Tensor]], written: Sequence[str]) -> Device | None:
    """The one device of a call. A 0-dim CPU tensor that is only read goes with any."""
    placed = [
        (name, tensor.storage.device)
        for name, tensor in tensors
        if tensor.storage.device is not CPU or tensor.ndim or name in written
    ]
    for name, device in placed[1:]:
        if device is not placed[0][1]:
            raise DeviceError(
                f"'{name}' must be on {placed[0][1].name!r}, as '{placed[0][0]}' is; found "
                f"{device.name!r}.\nMove one with .to(device). Only 0-dim CPU tensors mix."
            )
    return placed[0][1] if placed else None
