"""Operators that take indices or masks."""

import numpy as np

from gradient_cases import case, signed


def given(values, dtype=None):
    """Stands for exactly these integers or booleans."""
    return lambda rng: np.array(values, dtype)


REPEATS, DISTINCT = given([[2, 0, 2], [1, 1, 0]]), given([[2, 0], [1, 2]])
ROWS, GRID = given([True, False, True]), given([[True, False], [True, True], [False, False]])
CASES = [
    case("gather.default", signed(3, 3), 1, REPEATS),
    case("gather.default", signed(), 0, given([0, 0])),
    case("scatter.src", signed(3, 3), -1, DISTINCT, signed(2, 2)),
    case("scatter.src", signed(), 0, given(0), signed()),
    case("scatter.value", signed(2, 3), 1, REPEATS, 1.5),
    case("scatter_add.default", signed(3, 4), 0, REPEATS, signed(2, 3)),
    case("index_select.default", signed(2, 3), -1, given([2, 0, 2])),
    case("index_select.default", signed(2, 3), 0, given(1)),
    case("index_select.default", signed(), 0, given([0])),
    case("embedding.default", signed(4, 2), REPEATS),
    case("embedding.default", signed(4, 2), given(3)),
    case("embedding.default", signed(4, 2), given([3, 0, 3], "int32"), sparse=False),
    case("index.Tensor", signed(3, 2), [REPEATS]),
    case("index.Tensor", signed(2, 2, 3), [given([[-1], [0]]), None, REPEATS]),
    case("index.Tensor", signed(2, 3, 2), [None, GRID]),
    case("index.Tensor", signed(3, 2), [ROWS, given([1, 1])]),
    case("index_put.default", signed(2, 3), [None, given([2, 0])], signed(2, 1)),
    case("index_put.default", signed(3, 2), [REPEATS], signed(3, 2), True),
    case("index_put.default", signed(3, 2), [GRID], signed(3)),
    case("index_put.default", signed(3, 2), [ROWS], signed()),
]
