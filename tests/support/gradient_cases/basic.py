"""Arithmetic, products, sums and the common views."""

from gradient_cases import case, mask, positive, signed

PAIRS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,)), ((0, 2), (1,))]
CASES = [
    *(case(f"{n}.default", signed(2, 3)) for n in ("exp", "sigmoid", "tanh", "neg", "abs", "relu")),
    *(
        case(f"{n}.default", signed(2, 1))
        for n in ("clone", "alias", "t", "squeeze", "sum", "mean")
    ),
    *(case(f"{n}.default", positive(3)) for n in ("log", "sqrt", "_to_copy")),
    *(
        case(f"{name}.Tensor", signed(*a), signed(*b))
        for name in ("add", "sub", "mul", "div", "remainder")
        for a, b in PAIRS
    ),
    *(case(f"{n}.Scalar", signed(3), 0.7) for n in ("add", "sub", "mul", "div", "remainder")),
    *(case(f"{n}.Tensor", signed(2, 3), signed(3), alpha=2.5) for n in ("add", "sub")),
    *(
        case(f"div.{kind}_mode", signed(3), other, rounding_mode=mode)
        for kind, other in (("Tensor", signed(3)), ("Scalar", 0.7))
        for mode in (None, "floor", "trunc")
    ),
    *(case("pow.Tensor_Tensor", positive(*a), signed(*b)) for a, b in PAIRS),
    *(case("pow.Tensor_Scalar", positive(3), exponent) for exponent in (0, 1, 2, -1.5)),
    case("pow.Scalar", 1.7, signed(3)),
    case("where.self", mask(2, 3), signed(3), signed(2, 1)),
    case("copy.default", signed(2, 3), signed(2, 3)),
    case("fill.Scalar", signed(3), 2.0),
    case("mm.default", signed(2, 3), signed(3, 4)),
    case("mm.default", signed(2, 0), signed(0, 4)),
    case("bmm.default", signed(2, 2, 3), signed(2, 3, 1)),
    case("addmm.default", signed(4), signed(2, 3), signed(3, 4)),
    case("addmm.default", signed(2, 2), signed(2, 3), signed(3, 2), beta=0.5, alpha=-2),
    *(
        case("matmul.default", signed(*a), signed(*b))
        for a, b in [((3,), (3,)), ((3,), (2, 3, 2)), ((2, 1, 2, 3), (2, 3, 1)), ((2, 2, 3), (3,))]
    ),
    *(
        case(name, signed(*shape), dim, keepdim)
        for name in ("sum.dim_IntList", "mean.dim", "amax.default")
        for shape, dim in [((2, 3, 2), [1]), ((2, 3, 2), [-1, 0]), ((2, 2), []), ((), [0])]
        for keepdim in (False, True)
    ),
    *(
        case(f"{name}.default", signed(*shape), dim, False)
        for name in ("_softmax", "_log_softmax")
        for shape, dim in [((2, 3), 0), ((2, 3), -1), ((), 0)]
    ),
    case("cat.default", [signed(2, 1), signed(2, 0), signed(2, 3)], -1),
    case("cat.default", [signed(0), signed(2, 3), signed(1, 3)]),
    case("constant_pad_nd.default", signed(2, 3), [1, -1, 0, 2], 5.0),
    case("permute.default", signed(2, 3, 2), [1, -1, 0]),
    case("transpose.int", signed(2, 3, 1), 0, -1),
    case("expand.default", signed(2, 1), [3, -1, 2]),
    case("select.int", signed(2, 3), 1, -1),
    case("slice.Tensor", signed(2, 6), 1, -5, 9, 2),
    case("slice.Tensor", signed(3), 0, 2, 1),
    case("unsqueeze.default", signed(2), -1),
    case("squeeze.dim", signed(1, 2, 1), 0),
    case("squeeze.dims", signed(1, 2, 1), [0, 1]),
    case("view.default", signed(2, 3), [3, -1]),
    case("reshape.default", signed(2, 3), [-1]),
    case("as_strided.default", signed(2, 4), [2, 2], [1, 3], 1),
    case("as_strided.default", signed(8), [2, 4, 3], [0, 1, 2]),
]
