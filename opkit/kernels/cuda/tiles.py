"""Launching the kernels that are built on tiles.cuh."""

from typing import Any

from opkit.core.dtypes import DType
from opkit.kernels.cuda.programs import launch, wide

_SIDE = 16


def multiply(
    name: str, products: int, rows: int, columns: int, dtype: DType, *values: Any, **settings: Any
) -> None:
    """Run the kernel `name` of its own file, with a block for each tile of each product."""
    # A thread has 4 by 4 sums, unless the result is so thin that most would lie outside it.
    rows_each, columns_each = (4 if length > _SIDE else 1 for length in (rows, columns))
    grid = products * -(-rows // (_SIDE * rows_each)) * -(-columns // (_SIDE * columns_each))
    settings |= {"T": dtype, "Wide": wide(dtype), "rows_each": rows_each}
    launch(f"{name}.cu", name, grid, (_SIDE, _SIDE), *values, columns_each=columns_each, **settings)
