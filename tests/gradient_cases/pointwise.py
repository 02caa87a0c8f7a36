"""Pointwise operators beyond the basic arithmetic."""

from gradient_cases import case, mask, positive, signed

PAIRS = [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((), (2,))]
CASES = [
    *(case(f"{n}.default", signed(2, 3)) for n in ("reciprocal", "sign", "_conj_physical")),
    case("rsqrt.default", positive(3)),
    *(
        case(f"{name}.default", signed(*a), signed(*b))
        for name in ("maximum", "minimum")
        for a, b in PAIRS
    ),
    *(case("clamp.default", signed(9), *b) for b in [(-1, 1.2), (None, 1), (0, None), (1, -1)]),
    case("clamp.Tensor", signed(4, 3), signed(3), signed(4, 1)),
    case("clamp.Tensor", signed(3), None, signed(4, 1)),
    case("clamp.Tensor", signed(4, 3), signed(), None),
    case("hardtanh.default", signed(9), -1.2, 1),
    case("masked_fill.Scalar", signed(2, 3), mask(3), 2.0),
    case("masked_fill.Scalar", signed(3), mask(2, 3), 2.0),
]
