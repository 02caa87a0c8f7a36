"""Pointwise operators beyond the basic arithmetic."""

from gradient_cases import between, case, mask, positive, signed

PAIRS = [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((), (2,))]
ANYWHERE = ["reciprocal", "sign", "_conj_physical", "ceil", "floor", "round", "trunc", "erf"]
ANYWHERE += ["sin", "cos", "atan", "sinh", "cosh", "asinh", "expm1", "elu", "leaky_relu", "gelu"]
CASES = [
    *(case(f"{name}.default", signed(2, 3)) for name in ANYWHERE),
    *(case(f"{name}.default", positive(3)) for name in ("rsqrt", "log1p", "log2", "log10")),
    *(case(f"{n}.default", between(-0.9, 0.9, 4)) for n in ("asin", "acos", "atanh", "tan")),
    case("acosh.default", between(1.1, 3, 4)),
    *(
        case(name, signed(*a), signed(*b))
        for name in ("maximum.default", "minimum.default", "atan2.default", "fmod.Tensor")
        for a, b in PAIRS
    ),
    case("fmod.Scalar", signed(4), 0.7),
    case("rsub.Scalar", signed(3), 0.7, 2.5),
    *(case("clamp.default", signed(9), *b) for b in [(-1, 1.2), (None, 1), (0, None), (1, -1)]),
    case("clamp.Tensor", signed(4, 3), signed(3), signed(4, 1)),
    case("clamp.Tensor", signed(3), None, signed(4, 1)),
    case("clamp.Tensor", signed(4, 3), signed(), None),
    case("hardtanh.default", signed(9), -1.2, 1),
    case("elu.default", signed(6), 1.5, 0.7, 2.0),
    case("leaky_relu.default", signed(6), -0.3),
    case("gelu.default", signed(6), approximate="tanh"),
    *(case("glu.default", signed(4, 2), dim) for dim in (0, -1)),
    *(case("logit.default", between(0.05, 0.95, 9), eps) for eps in (None, 0.3, -1.0)),
    case("masked_fill.Scalar", signed(2, 3), mask(3), 2.0),
    case("masked_fill.Scalar", signed(3), mask(2, 3), 2.0),
    case("fill.Tensor", signed(2, 3), signed()),
]
