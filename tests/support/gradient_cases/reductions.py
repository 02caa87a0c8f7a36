"""Reductions, norms, distances and dropout."""

import math

import numpy as np

from gradient_cases import case, signed


def with_zeros(*rows):
    return lambda rng: np.array(rows, float)


ONE_AXIS = [((2, 3), 0), ((2, 3, 2), -2), ((), 0)]
AXES = [((2, 3, 2), [1]), ((2, 3, 2), [-1, 0]), ((2, 2), [])]
NORMS = [0, 0.5, 1, 1.5, 2, 3, math.inf]
RUNNING = np.array([0.5, -1.0]), np.array([2.0, 0.5])
AFFINE = [(None, None), (signed(2), signed(2))]
BATCHES = [(3, 2), (2, 2, 1, 2)]
BATCH_NORM = "_native_batch_norm_legit"

CASES = [
    *(case(f"{n}.default", signed(*s)) for n in ("max", "min", "prod") for s in ((2, 3), ())),
    *(
        case("amin.default", signed(*shape), dim, keep)
        for shape, dim in AXES
        for keep in (False, True)
    ),
    *(
        case(name, signed(*shape), dim, keepdim)
        for name in ("max.dim", "min.dim", "prod.dim_int")
        for shape, dim in ONE_AXIS
        for keepdim in (False, True)
    ),
    case("prod.dim_int", with_zeros([0, 0.5, 1.5], [0, 0, 2], [0, 0, 0], [1, 0.5, 2]), 1),
    case("prod.dim_int", signed(2, 0), 1),
    case("prod.default", with_zeros([0, 0.5], [1.5, 2])),
    *(case("cumsum.default", signed(*shape), dim) for shape, dim in ONE_AXIS),
    *(case("topk.default", signed(*shape), 1, dim) for shape, dim in ONE_AXIS),
    *(case("topk.default", signed(2, 4), k, -1, False) for k in (0, 3)),
    *(
        case(f"{name}.correction", signed(*shape), dim, correction=correction, keepdim=keepdim)
        for name in ("var", "var_mean")
        for shape, dim in [*AXES[:2], ((2, 2), None)]
        for correction, keepdim in ((None, False), (0.5, True))
    ),
    *(case("var.dim", signed(2, 3), [1], unbiased) for unbiased in (False, True)),
    case("native_layer_norm.default", signed(2, 3), [3], None, None, 1e-5),
    case("native_layer_norm.default", signed(3), [3], signed(3), signed(3), 1e-5),
    case("native_layer_norm.default", signed(2, 2, 2), [2, 2], signed(2, 2), signed(2, 2), 0.1),
    case("native_group_norm.default", signed(2, 2, 3), None, None, 2, 2, 3, 1, 0.1),
    case("native_group_norm.default", signed(1, 4, 2, 1), signed(4), signed(4), 1, 4, 2, 2, 0.1),
    *(
        each
        for x in (signed(*shape) for shape in BATCHES)
        for affine in AFFINE
        for each in (
            case(f"{BATCH_NORM}.no_stats", x, *affine, True, 0.1, 0.1),
            case(f"{BATCH_NORM}_no_training.default", x, *affine, *RUNNING, 0.1, 0.1),
            case(f"{BATCH_NORM}_functional.default", x, *affine, *RUNNING, True, 0.1, 0.1),
            case(f"{BATCH_NORM}_functional.default", x, *affine, *RUNNING, False, 0.1, 0.1),
        )
    ),
    *(case("_cdist_forward.default", signed(2, 2), signed(3, 2), p, 2) for p in NORMS),
    case("_cdist_forward.default", signed(2, 2, 2), signed(2, 1, 2), 2, 1),
    *(case("_pdist_forward.default", signed(3, 2), p) for p in NORMS),
    case("native_dropout.default", signed(2, 3), 0.5, False),
    *(case("native_dropout.default", signed(2, 3), p, True) for p in (0, 1)),
]
