"""Convolution, pooling, resizing and padding, and their backward operators."""

import numpy as np

from gradient_cases import case, signed


def small(*shape):
    """Sums of several of these stay where tanh, which the checks apply, is not flat."""
    return lambda rng: rng.uniform(-0.9, 0.9, shape)


def places(*shape):
    return lambda rng: rng.uniform(-1.7, 1.7, shape)


def winners(rng):
    return np.array([[[4, 4], [6, 8]]])


# input, weight, result; then stride, padding, dilation, transposed, output_padding, groups
CONVOLUTIONS = [
    ((2, 2, 6), (2, 1, 2), (2, 2, 3), ([2], [1], [2], False, [0], 2)),
    ((1, 2, 3), (2, 2, 2), (1, 4, 5), ([2], [1], [1], True, [1], 2)),
    ((1, 1, 4, 3), (2, 1, 2, 2), (1, 2, 1, 4), ([3, 1], [0, 1], [1], False, [0], 1)),
    ((1, 2, 2, 1), (2, 1, 2, 1), (1, 1, 5, 1), ([1], [0], [2], True, [1, 0], 1)),
    ((1, 1, 2, 3, 2), (1, 1, 2, 2, 1), (1, 1, 1, 2, 2), ([1], [0], [1], False, [0], 1)),
]
RESIZES = [([5, 2], None, None), ([2, 7], 0.7, 1.8), ([3, 8], None, None)]
FILTERS = [
    ("upsample_nearest2d", []),
    *(
        (name, [corners])
        for name in ("upsample_bilinear2d", "_upsample_bilinear2d_aa")
        for corners in (False, True)
    ),
]
# self, padding, result
PADS = [
    ((2, 3), [2, 1], (2, 6)),
    ((1, 3, 3), [-1, 2, 1, 0], (1, 4, 4)),
    ((1, 1, 2, 2, 2), [1, 0, 0, 1, 1, -1], (1, 1, 2, 3, 3)),
]

CASES = [
    *(
        case("convolution.default", small(*x), small(*w), small(y[1]), *options)
        for x, w, y, options in CONVOLUTIONS
    ),
    case("convolution.default", small(0, 1, 3), small(2, 1, 2), None, [1], [0], [1], False, [0], 1),
    *(
        case("convolution_backward.default", small(*y), small(*x), small(*w), [y[1]], *rest, mask)
        for x, w, y, rest in CONVOLUTIONS[:3]
        for mask in ([True, True, True], [True, True, False])
    ),
    case("max_pool2d.default", signed(1, 2, 3, 4), 2),
    case("max_pool2d.default", signed(1, 5, 4), [3, 2], [1, 2], 1, [1, 2], True),
    case("max_pool2d_with_indices.default", signed(1, 2, 3, 4), 2),
    case("max_pool2d_with_indices.default", signed(1, 5, 4), [3, 2], [1, 2], 1, [1, 2], True),
    case(
        "max_pool2d_with_indices_backward.default",
        *(signed(1, 2, 2), signed(1, 3, 3), 2, 1, 0, 1, False, winners),
    ),
    case("avg_pool2d.default", signed(1, 2, 3, 4), 2),
    case("avg_pool2d.default", signed(1, 4, 4), 3, 2, 1, True, False),
    case("avg_pool2d.default", signed(1, 4, 3), [3, 2], 1, [1, 0], True, True, -5),
    case(
        "avg_pool2d_backward.default", signed(1, 3, 3), signed(1, 4, 4), 3, 2, 1, True, True, None
    ),
    *(case("_adaptive_avg_pool2d.default", signed(1, 5, 3), size) for size in ([3, 4], [1, 1])),
    case("_adaptive_avg_pool2d_backward.default", signed(1, 3, 4), signed(1, 5, 3)),
    *(
        case(f"{name}.default", signed(1, 1, 3, 4), size, *corners, *scales)
        for name, corners in FILTERS
        for size, *scales in RESIZES
    ),
    *(
        case(f"{name}.vec", signed(1, 1, 3, 2), None, *corners, [0.7, 2.5])
        for name, corners in FILTERS
    ),
    *(
        case(f"{name}_backward.default", signed(1, 1, 5, 2), [5, 2], [1, 1, 3, 4], *corners)
        for name, corners in FILTERS
    ),
    *(
        case("grid_sampler_2d.default", small(1, 2, 2, 3), places(1, 2, 2, 2), mode, pad, corners)
        for mode in range(3)
        for pad, corners in ((0, False), (1, True), (2, False), (2, True))
    ),
    case("pixel_shuffle.default", signed(4, 1, 2), 2),
    case("pixel_unshuffle.default", signed(1, 1, 2, 4), 2),
    *(
        each
        for kind in ("reflection", "replication")
        for rank, (x, padding, y) in enumerate(PADS, 1)
        for each in (
            case(f"{kind}_pad{rank}d.default", signed(*x), padding),
            case(f"{kind}_pad{rank}d_backward.default", signed(*y), signed(*x), padding),
        )
    ),
]
