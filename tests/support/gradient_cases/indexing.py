"""Operators that take indices or masks, and those that only move elements."""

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
    case("masked_select.default", signed(2, 1, 2), GRID),
    case("masked_scatter.default", signed(3, 2), GRID, signed(2, 2)),
    case("masked_scatter.default", signed(2, 1), ROWS, signed(4)),
    *(case(f"{name}.default", signed(2, 3)) for name in ("lift_fresh_copy", "t_copy")),
    *(
        case(name.replace(".", f"{suffix}."), *args)
        for suffix in ("", "_copy")
        for name, *args in [
            ("narrow.default", signed(2, 4), 1, -3, 2),
            ("diagonal.default", signed(3, 2, 4), 1, 0, -1),
            ("diagonal.default", signed(2, 2), -5),
            ("unfold.default", signed(6, 2), 0, 3, 2),
            ("unfold.default", signed(2, 3), -1, 0, 1),
            ("unfold.default", signed(), 0, 1, 1),
            ("split.Tensor", signed(2, 5), 2, -1),
            ("split_with_sizes.default", signed(3, 2), [2, 0, 1]),
            ("unbind.int", signed(2, 3), -1),
        ]
    ),
    case("view_copy.default", signed(2, 3), [-1, 2]),
    case("expand_copy.default", signed(2, 1), [2, 2, 3]),
    case("as_strided_copy.default", signed(6), [2, 2], [1, 1], 2),
    case("select_scatter.default", signed(2, 3), signed(2), 1, -1),
    case("slice_scatter.default", signed(2, 5), signed(2, 2), 1, 1, None, 2),
    case("stack.default", [signed(2, 3), signed(2, 3)], -1),
    case("stack.default", [signed(), signed()]),
    case("flip.default", signed(2, 3, 2), [0, -2]),
    case("roll.default", signed(2, 3), [4]),
    case("roll.default", signed(2, 3), [1, -1], [0, -1]),
    *(case("tril.default", signed(2, 3, 2), diagonal) for diagonal in (0, -1)),
    case("repeat.default", signed(2, 3), [2, 1, 2]),
    case("repeat.default", signed(2), [0]),
    case("repeat.default", signed(), []),
]
