"""The operators that neural networks are written in."""

import numpy as np

from gradient_cases import between, case, positive, signed


def spread(rng):
    """On each piece of the hard activations."""
    return np.array([-4.5, -2.25, -0.25, 0.375, 1.5, 3.5, 7.0])


def upsampling(name, rank, *corners):
    small, large = [1, 1, *[2] * rank], [*[2] * (rank - 1), 3]
    return [
        case(f"{name}.default", signed(*small), large, *corners),
        case(f"{name}_backward.default", signed(1, 1, *large), large, small, *corners),
    ]


PLAIN = ["silu", "mish", "softplus", "log_sigmoid", "selu", "celu", "relu6", "hardsigmoid"]
PLAIN += ["hardswish", "hardshrink", "softshrink"]
CLASSES, WEIGHT = np.array([2, -100, 0]), np.array([0.5, 1.0, 2.0])
SEEN = np.array([[True, False, True], [False, False, False]])
QKV = signed(1, 2, 2), signed(1, 3, 2), signed(1, 3, 1)
WINDOW = [2, 2], [1, 1], [1, 0], [2, 1]
CASES = [
    *(case(f"{name}.default", spread) for name in PLAIN),
    case("softplus.default", spread, 2, 4),
    case("celu.default", spread, 0.5),
    case("threshold.default", spread, 0.5, 3),
    case("_prelu_kernel.default", signed(2, 3), signed(3)),
    case("prelu.default", signed(2, 3), signed(3)),
    case("dot.default", signed(3), signed(3)),
    case("mv.default", signed(2, 3), signed(3)),
    case("addmv.default", signed(2), signed(2, 3), signed(3), beta=0.5, alpha=2),
    case("baddbmm.default", signed(2, 1, 2), signed(2, 1, 2), signed(2, 2, 2), beta=2, alpha=0.5),
    case("linear.default", signed(2, 1, 2), signed(3, 2), signed(3)),
    case("einsum.default", "...ii,ij,j->...j", [signed(1, 2, 2), signed(2, 2), signed(1)]),
    case("conv1d.padding", signed(1, 3), signed(2, 1, 2), signed(2), [1], "same"),
    case("_safe_softmax.default", signed(2, 3), 1),
    case("rms_norm.default", signed(2, 3), [3], signed(3)),
    case(
        "instance_norm.default", signed(2, 1, 3), signed(1), None, None, None, True, 0, 0.1, False
    ),
    case("scaled_dot_product_attention.default", *QKV, None, 0.0, True),
    case("scaled_dot_product_attention.default", *QKV, SEEN, scale=0.5),
    case("scaled_dot_product_attention.default", *QKV, signed(2, 3)),
    case("cross_entropy_loss.default", signed(3, 3), CLASSES, WEIGHT, 1, -100, 0.25),
    case("cross_entropy_loss.default", signed(2, 3), positive(2, 3), WEIGHT, 0, -100, 0.25),
    case("nll_loss_nd.default", signed(1, 3, 3), CLASSES[None], None, 2),
    *(
        case(f"{name}_loss.default", signed(4), signed(4))
        for name in ("mse", "l1", "huber", "smooth_l1")
    ),
    case("kl_div.default", signed(3), positive(3)),
    case("binary_cross_entropy.default", between(0.1, 0.9, 3), between(0.1, 0.9, 3), WEIGHT),
    case("binary_cross_entropy_with_logits.default", signed(3), between(0, 1, 3), WEIGHT, WEIGHT),
    case("pad.default", signed(1, 3), [2, 1], "circular"),
    case("im2col.default", signed(1, 2, 3), *WINDOW),
    case("col2im.default", signed(4, 4), [2, 3], *WINDOW),
    *(each for rank in (1, 3) for each in upsampling(f"upsample_nearest{rank}d", rank)),
    *(each for rank in (1, 2, 3) for each in upsampling(f"_upsample_nearest_exact{rank}d", rank)),
    *upsampling("upsample_linear1d", 1, False),
    *upsampling("upsample_trilinear3d", 3, True),
    *upsampling("upsample_bicubic2d", 2, False),
    *upsampling("_upsample_bicubic2d_aa", 2, False),
]
