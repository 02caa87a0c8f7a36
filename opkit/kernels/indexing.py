"""`x[...]` as the view operators that it stands for."""

import operator
from typing import Any

import numpy as np

from opkit.core.errors import IndexingError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops


def get_item(x: Tensor, index: Any) -> Any:
    """A view by ints, slices, None and `...`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    unnamed = x.ndim - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0 or sum(part is ... for part in parts) > 1:
        raise IndexingError(f"too many indices for shape {x.shape}.")
    result, axis = x, 0
    for part in parts:
        if part is ...:
            axis += unnamed
        elif part is None:
            result, axis = ops.aten.unsqueeze(result, axis), axis + 1
        elif isinstance(part, slice):
            step = 1 if part.step is None else part.step
            result, axis = ops.aten.slice(result, axis, part.start, part.stop, step), axis + 1
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            result = ops.aten.select(result, axis, operator.index(part))
        else:
            raise UnsupportedError(
                f"an index is made of ints, slices, None and `...`; found {type(part).__name__}.\n"
                "For masks and lists of indices, index x.numpy()."
            )
    return ops.aten.alias(x) if result is x else result


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """Write a number, or a tensor that broadcasts, into `x[index]`."""
    write = ops.aten.copy_ if isinstance(value, Tensor | np.ndarray | list) else ops.aten.fill_
    write(get_item(x, index), value)
