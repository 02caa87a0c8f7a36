"""`x[...]` as the view operators that it stands for."""

from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.dims import SymDim
from opkit.core.errors import IndexingError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops


def get_item(x: Tensor, index: Any) -> Any:
    """A view by ints, slices, None and `...`."""
    parts = [_plain(part) for part in (index if isinstance(index, tuple) else [index])]
    unnamed = x.ndim - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0:
        raise IndexingError(f"too many indices for shape {x.shape}: found {x.ndim - unnamed}.")
    if sum(part is ... for part in parts) > 1:
        raise IndexingError("an index may hold one `...` only.")
    result, axis = x, 0
    for part in parts:
        if part is ...:
            axis += unnamed
        elif part is None:
            result, axis = ops.aten.unsqueeze(result, axis), axis + 1
        elif isinstance(part, slice):
            step = 1 if part.step is None else part.step
            result, axis = ops.aten.slice(result, axis, part.start, part.stop, step), axis + 1
        else:
            result = ops.aten.select(result, axis, part)
    return ops.aten.alias(x) if result is x else result


def _plain(part: Any) -> Any:
    """A part of an index, checked. A 0-dim tensor of integers counts as its number."""
    if isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (dtypes.int32, dtypes.int64):
        return int(part)
    is_number = isinstance(part, int | np.integer | SymDim) and not isinstance(part, bool)
    if is_number or isinstance(part, slice) or part is None or part is ...:
        return part
    raise UnsupportedError(
        f"an index is made of ints, slices, None and `...`; found {type(part).__name__}.\n"
        "For masks and lists of indices, index x.numpy()."
    )


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """Write a number, or a tensor that broadcasts, into `x[index]`."""
    target = get_item(x, index)
    # As in NumPy and PyTorch, the value may have leading axes of length 1 to spare.
    while isinstance(value, Tensor) and value.ndim > target.ndim and known(value.shape[0] == 1):
        value = ops.aten.select(value, 0, 0)
    write = ops.aten.copy_ if isinstance(value, Tensor | np.ndarray | list) else ops.aten.fill_
    write(target, value)
