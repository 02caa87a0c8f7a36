"""The everyday tensor operators: scans, sorting, norms, short formulas and indexed updates."""

import numpy as np

from gradient_cases import case, mask, positive, signed
from gradient_cases.pointwise import between


def with_zeros(*rows):
    """Stands for a float tensor that is 0 where `rows` are."""
    return lambda rng: signed(*np.shape(rows))(rng) * np.array(rows)


INDEX = np.array([[2, 0], [2, 1], [0, 1]])
ZEROS = with_zeros([1, 0, 1, 0, 1, 0], [0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0])
CASES = [
    case("triu.default", signed(2, 3), 1),
    case("diag_embed.default", signed(2, 2), -1, 2, 0),
    case("addcmul.default", signed(2), signed(2, 1), signed(2), value=0.3),
    case("addcdiv.default", signed(2, 2), signed(2, 1), signed(2), value=0.3),
    case("lerp.Scalar", signed(2), signed(2), 0.7),
    case("lerp.Tensor", signed(2), signed(2, 1), signed(2)),
    *(
        case(name, signed(2, 2), signed(2))
        for name in ("copysign.Tensor", "hypot.default", "logaddexp.default", "fmax.default")
    ),
    case("xlogy.Tensor", signed(2, 2), positive(2)),
    case("erfc.default", signed(3)),
    case("erfinv.default", between(-0.9, 0.9, 3)),
    case("square.default", signed(3)),
    case("masked_fill.Tensor", signed(2, 3), mask(3), signed()),
    case("logsumexp.default", signed(2, 3), [1]),
    *(
        case("linalg_vector_norm.default", signed(2, 3), order, [1])
        for order in (1, 2, 3, -0.5, np.inf)
    ),
    case("std_mean.correction", signed(2, 3), [1], correction=0),
    case("cumprod.default", signed(2, 3), 1),
    case("cumprod.default", signed(), 0),
    case("cumprod.default", ZEROS, 1),
    case("logcumsumexp.default", signed(2, 3), 1),
    *(case(f"{name}.default", signed(2, 3), 1) for name in ("cummax", "cummin", "sort")),
    case("sort.stable", signed(3, 2), stable=True, dim=0, descending=True),
    case("kthvalue.default", signed(2, 3), 2),
    case("median.default", signed(2, 2)),
    case("median.dim", signed(3, 2), 0, True),
    case("index_add.default", signed(2, 3), 1, np.array([2, 2]), signed(2, 2), alpha=2),
    case("index_copy.default", signed(2, 3), -1, np.array([2, 0]), signed(2, 2)),
    case("index_fill.int_Tensor", signed(2, 3), 1, np.array([2, 0]), signed()),
    *(
        case("scatter_reduce.two", signed(4, 2), 0, INDEX, signed(3, 2), how, include_self=own)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ),
]
