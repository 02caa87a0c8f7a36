"""`x[...]` as the operators that it stands for.

As in PyTorch, ints, slices and None are applied first, and give a view. Tensors of integers and
masks then go together to `index` or `index_put`. NumPy counts an int among those, so `x[0, :, i]`
has its axes in another order there.
"""

from typing import Any

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.conditions import known
from opkit.core.dims import SymDim
from opkit.core.errors import IndexingError, OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops

aten = ops.aten
MASK_DTYPES = (dtypes.bool_, dtypes.uint8)
_KINDS = "an index is made of ints, slices, None, `...`, masks, and tensors or lists of integers"


class TracedTensor(Tensor):
    """A tensor that a tracer follows. As a 0-dim index, it gets to make the `select` itself."""

    __slots__ = ()

    def select_from(self, x: Tensor, axis: int) -> Tensor:
        return aten.select(x, axis, int(self))  # type: ignore[no-any-return]


def get_item(x: Tensor, index: Any) -> Any:
    """A view, or a copy if the index holds a mask, a tensor, an array or a list."""
    view, indices = _apply_views(x, index)
    return aten.index(view, indices) if indices else view


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """Write a number, or a tensor that broadcasts, into `x[index]`."""
    target, indices = _apply_views(x, index)
    if not isinstance(value, Tensor):
        if not indices:
            aten.fill_(target, value)
            return
        value = aten.scalar_tensor(value, dtype=x.dtype, device=x.device)
    # As in NumPy and PyTorch, the value may have leading axes of length 1 to spare.
    while value.ndim > (0 if indices else target.ndim) and known(value.shape[0] == 1):
        value = aten.select(value, 0, 0)
    if indices:
        aten.index_put_(target, indices, _beside(x, value))
    else:
        aten.copy_(target, value)


def _apply_views(x: Tensor, index: Any) -> tuple[Any, list[Tensor | None]]:
    """The view that the plain parts make, and the `indices` that are left to apply to it."""
    parts = [_checked(part) for part in _parts(index)]
    unnamed = x.ndim - sum(map(_axes_named, parts))
    if unnamed < 0:
        raise IndexingError(f"too many indices for shape {x.shape}: found {x.ndim - unnamed}.")
    if sum(part is ... for part in parts) > 1:
        raise IndexingError("an index may hold one `...` only.")
    view, axis = x, 0
    indices: list[Tensor | None] = []
    covered = 0  # the axes of `view` that `indices` has spoken for
    for part in parts:
        if part is ...:
            axis += unnamed
        elif part is None:
            view, axis = aten.unsqueeze(view, axis), axis + 1
        elif isinstance(part, slice):
            bounds = map(_number, (part.start, part.stop, 1 if part.step is None else part.step))
            view, axis = aten.slice(view, axis, *bounds), axis + 1
        elif isinstance(part, TracedTensor) and _is_number(part):
            view = part.select_from(view, axis)
        elif isinstance(part, Tensor):
            if part.ndim == 0:  # True or False: the mask of a new axis of length 1
                view, part = aten.unsqueeze(view, axis), aten.unsqueeze(part, 0)
            indices += [*[None] * (axis - covered), _beside(x, part)]
            covered = axis = axis + _axes_named(part)
        else:
            view = aten.select(view, axis, part)
    return aten.alias(x) if view is x and not indices else view, indices


def _parts(index: Any) -> tuple[Any, ...]:
    is_short_list = isinstance(index, list) and len(index) < 32  # PyTorch's limit
    if is_short_list and any(
        isinstance(item, Tensor | list | tuple | np.ndarray) for item in index
    ):
        raise IndexingError(
            "a list of lists or tensors is ambiguous: PyTorch reads one for each axis, and NumPy "
            "one array.\nWrite x[rows, columns] for the first, or x[ok.tensor(...)] for the second."
        )
    return index if isinstance(index, tuple) else (index,)


def _checked(part: Any) -> Any:
    """A part of an index as a number, a slice, None, `...` or a Tensor."""
    if isinstance(part, bool | np.bool_ | list | tuple | range | np.ndarray):
        part = _as_tensor(part)
    if isinstance(part, Tensor):
        if part.dtype in dtypes.FLOATS:
            raise IndexingError(f"{_KINDS}; found a tensor of {part.dtype}.")
        return part if isinstance(part, TracedTensor) else _number(part)
    if isinstance(part, int | np.integer | SymDim | slice) or part is None or part is ...:
        return part
    raise IndexingError(f"{_KINDS}; found {type(part).__name__}.")


def _as_tensor(part: Any) -> Tensor:
    try:
        array = np.asarray(part)
    except OpkitError:
        raise
    except ValueError:
        raise IndexingError("the lists in an index must have equal lengths.") from None
    if array.dtype in MASK_DTYPES:
        return creation.tensor(array)
    is_empty_list = not array.size and not isinstance(part, np.ndarray)
    if not is_empty_list and array.dtype.kind not in "iu":
        raise IndexingError(f"{_KINDS}; found elements of {array.dtype}.")
    if array.size and int(array.max()) >= 2**63:  # it would wrap around to a negative one
        raise IndexingError(f"index {array.max()} is outside every axis.")
    return creation.tensor(array.astype(np.int64))


def _is_number(part: object) -> bool:
    """A 0-dim tensor of integers counts as its number."""
    return (
        isinstance(part, Tensor)
        and not part.ndim
        and part.dtype not in (*MASK_DTYPES, *dtypes.FLOATS)
    )


def _number(part: Any) -> Any:
    return int(part) if _is_number(part) else part


def _axes_named(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in MASK_DTYPES:
        return part.ndim
    return 0 if part is None or part is ... else 1


def _beside(x: Tensor, other: Any) -> Any:
    """Indices and values may come from the CPU, as lists and arrays do."""
    return other.to(x.device) if other.device == "cpu" else other
