"""The `out=` contract. All checks come before any change, so a refusal leaves `out` alone."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Literal, TypeAlias

from opkit.backends.launch import Operand
from opkit.core import dtypes, dynamism
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, META, Device
from opkit.core.dims import Dim
from opkit.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    InvalidValueError,
    ShapeError,
)
from opkit.core.overlap import Overlap, overlap, share_an_element
from opkit.core.promotion import can_cast
from opkit.core.tensor import MOST_AXES, Tensor, set_descriptor
from opkit.kernels import transfers

# exact: `out` has the result's dtype. castable: or any of the same or a higher category.
# accumulator: its dtype is passed on as the `dtype` argument. A tuple: any of those dtypes.
OutDtype: TypeAlias = Literal["exact", "castable", "accumulator"] | tuple[dtypes.DType, ...]


class Destination:
    """The caller's tensors for a call's results. Making it checks that they can take them."""

    def __init__(
        self,
        outs: dict[str, Tensor],
        results: Sequence[TensorDescriptor],
        policy: OutDtype,
        in_place: bool = False,
    ) -> None:
        descriptors = []
        for (name, out), result in zip(outs.items(), results, strict=True):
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
        return any(a.descriptor is not b for a, b in zip(self.outs, self.descriptors, strict=True))

    def tensors(self) -> Sequence[Tensor]:
        """Resize them. This comes last, when nothing can fail any more."""
        for out, descriptor in zip(self.outs, self.descriptors, strict=True):
            if out.descriptor is not descriptor:
                set_descriptor(out, descriptor)
        return self.outs

    def store(
        self,
        results: Sequence[Tensor],
        copy: Callable[[Tensor, Tensor], object] = transfers.copy_into,
    ) -> None:
        """Resize the caller's tensors, and copy the finished results into them."""
        for out, result in zip(self.tensors(), results, strict=True):
            copy(out, result)


def can_write(outs: Sequence[Tensor], inputs: Sequence[Operand], in_place: bool) -> bool:
    """Whether a kernel can write straight into `outs`, without spoiling what it has yet to read."""
    for out in outs:
        storage = out.storage
        if not storage.writable:
            return False
        for other in inputs:
            if isinstance(other, Tensor) and storage.may_overlap(other.storage):
                found = overlap(out, other)
                if found is Overlap.PARTIAL or (found is Overlap.FULL and not in_place):
                    return False
    return len(outs) == 1 or all(overlap(*pair) is Overlap.NO for pair in combinations(outs, 2))


def resize_out(out: Tensor, shape: Sequence[Dim]) -> None:
    """Give `out` this shape if its dynamism allows, or else raise and leave it as it was.

    An `out` that has the shape keeps its strides and values. Otherwise its values mean nothing
    and its memory may move, so call `out.numpy()` afterwards. Only the shape is checked.
    """
    if not isinstance(out, Tensor):
        raise ArgumentError(f"'out' must be a Tensor, found {type(out).__name__}.")
    wanted = TensorDescriptor(out.dtype, shape)
    if out.storage.device is not META and (wanted.is_symbolic or len(wanted.lens) > MOST_AXES):
        raise ShapeError(
            f"a tensor with data has {MOST_AXES} axes at most, and none symbolic; found shape "
            f"{wanted.lens}.\nUse device='meta'."
        )
    descriptor = dynamism.resized(out, wanted, "out")
    if descriptor is not out.descriptor:
        set_descriptor(out, descriptor)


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
    return a.storage.device is META or share_an_element(a, b)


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
