"""Functions, rounding, clamping, activations and masks, against PyTorch in both libraries."""

import itertools
import math

import numpy as np
import pytest
from awkward_inputs import NUMBERS, all_pairs, arrangements, edge_values, small_values
from oracle import Oracle, aten_operators

import opkit as ok
from opkit.core import dtypes
from opkit.core.dtypes import FLOATS, INTEGERS, REAL
from opkit.kernels import generated_source
from opkit.kernels.aten.pointwise.transcendental import erf
from opkit.kernels.patterns.pointwise import Pointwise
from opkit.testing import assert_close, assert_equal, expect_failure

pytestmark = pytest.mark.slow

aten = ok.ops.aten
PAIRS = list(itertools.product(REAL, REAL))
FUNCTIONS = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
FUNCTIONS += ["expm1", "log1p", "log2", "log10", "erf", "rsqrt"]
EXACT = ["ceil", "floor", "round", "trunc", "sign", "reciprocal", "logical_not", "_conj_physical"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
SHIFTS = ["bitwise_left_shift", "bitwise_right_shift"]


def among(library, *few):
    """All dtypes, or a few where each is one more kernel to compile."""
    return REAL if library == "portable" else [dtypes.as_dtype(name) for name in few]


def pairs_among(library, *few):
    return PAIRS if library == "portable" else [(dtype, dtype) for dtype in among(library, *few)]


def spread(dtype, low=-8, high=8):
    return ok.tensor(np.random.default_rng(0).uniform(low, high, 500), dtype)


def without_negative_zero(x):
    """Of 0 and -0, PyTorch's vector code keeps one, and its code for a row's tail the other."""
    return x + 0 if x.dtype in FLOATS else x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, torch):
    """tests/backends/cpu/test_maths.py holds the optimized kernels to the true values."""
    for dtype in REAL:
        Oracle(torch, ulps=2).check(name, edge_values(dtype))
    for dtype in FLOATS:
        Oracle(torch, ulps=2).check(name, spread(dtype))


def test_the_portable_erf_is_within_two_ulps_of_pythons():
    x = np.random.default_rng(0).uniform(-1, 1, (3, 10**4)) * [[7], [1], [2**-8]]
    np.testing.assert_array_max_ulp(erf(x), np.vectorize(math.erf)(x), 2)


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, torch, library):
    for dtype in among(library, "bool", "int64", "float32"):
        Oracle(torch).check(name, edge_values(dtype))
        Oracle(torch).check(name, small_values((20,), dtype))  # halves, for `round`


@pytest.mark.parametrize("name", ["maximum", "minimum", "atan2", *LOGICAL])
def test_two_tensors(name, torch, library):
    for left, right in pairs_among(library, "int8", "float16"):
        x, y = all_pairs(left, right)
        if name in ("maximum", "minimum"):
            x, y = without_negative_zero(x), without_negative_zero(y)
        Oracle(torch, ulps=2 if name == "atan2" else 0).check(name, x, y)


@pytest.mark.parametrize("name", SHIFTS)
def test_shifts(name, torch, library):
    for left, right in pairs_among(library, *INTEGERS):
        counts = ok.tensor(np.arange(-2, 67), "int8").to(right)
        Oracle(torch).check(f"{name}.Tensor", edge_values(left)[:, None], counts)
    for dtype, number in itertools.product(among(library), NUMBERS):
        Oracle(torch).check(f"{name}.Tensor_Scalar", edge_values(dtype), number)


def test_fmod_and_floor_divide(torch, library):
    oracle = Oracle(torch)
    for left, right in pairs_among(library, "uint8", "int32", "float32", "float64"):
        x, y = small_values((6, 7), left), small_values((6, 7), right, seed=1)
        for divisor in (y, aten.masked_fill(y, y == 0, 3)):
            oracle.check("fmod.Tensor", x, divisor)
            if not {left, right} & {dtypes.bfloat16} or not {left, right} & {dtypes.uint8}:
                oracle.check("floor_divide", x, divisor)
    for dtype, number in itertools.product(among(library), [0, True, 2, -3, -0.5, np.inf, np.nan]):
        oracle.check("fmod.Scalar", small_values((9,), dtype), number)


DIVISIONS = {
    "floor_divide": (aten.floor_divide, lambda a, b: a // b),
    "floor": (lambda a, b: aten.div(a, b, rounding_mode="floor"), lambda a, b: a // b),
    "trunc": (
        lambda a, b: aten.div(a, b, rounding_mode="trunc"),
        lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ),
    "remainder": (aten.remainder, lambda a, b: a % b),
    "fmod": (aten.fmod, lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1)),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_is_pythons_and_wraps(name, library):
    """PyTorch is no oracle here: it dies of the lowest integer over -1."""
    op, exact = DIVISIONS[name]
    for dtype in INTEGERS:
        x = edge_values(dtype)
        y = ok.tensor([b for b in x.tolist() if b], dtype)
        expected = [[exact(a, b) % 2**64 for b in y.tolist()] for a in x.tolist()]
        assert_equal(op(x[:, None], y), ok.tensor(np.array(expected, np.uint64).astype(dtype)))


@pytest.mark.parametrize("name", ["floor_divide_", "remainder_", "fmod_"])
def test_an_integer_zero_is_refused_before_anything_is_written(name, library):
    op, x = getattr(aten, name), ok.tensor([7, 8, 9], "uint8")
    for divisor in (ok.tensor([2, 2, 0], "uint8"), 0, False, 256, ok.tensor(256)):
        with pytest.raises(ZeroDivisionError, match="'other' holds a 0 as uint8"):
            op(x, divisor)
    assert x.tolist() == [7, 8, 9]
    assert op(x[:0], 0).shape == (0,)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_steps_are_rounded_as_in_pytorch(dtype, torch, library):
    x, y = spread(dtype, -300, 300)[:448], spread(dtype)[52:]
    for divisor in (y, y[:1], y[0], 0.3):
        Oracle(torch).check_overload(aten.div.Tensor_mode, x, divisor, rounding_mode="trunc")
    # A multiple of 64 elements, since in a row's tail PyTorch rounds the product as well.
    Oracle(torch).check_overload(aten.add.Tensor, x, y, alpha=-3.1)
    for eps in (None, 0.1):
        Oracle(torch, ulps=1).check("logit", spread(dtype, 0, 1), eps)


def test_rsub(torch, library):
    for dtype, number in itertools.product(among(library, "int8"), NUMBERS):
        Oracle(torch).check("rsub.Scalar", small_values((9,), dtype), number)
        Oracle(torch, ulps=2).check("rsub.Scalar", -small_values((9,), dtype).to("int8"), 9, number)


@pytest.mark.parametrize("name", ["clamp", "hardtanh"])
def test_clamping_to_numbers(name, torch, library):
    others = [2, -0.5, *([None] if name == "clamp" else [])]
    numbers = [*NUMBERS, others[-1]] if library == "portable" else [0.0, -1.0, math.nan]
    for dtype, a, b in itertools.product(among(library, "float32"), numbers, others):
        for bounds in ((a, b), (b, a)):
            op = getattr(aten, name).default
            Oracle(torch).check_overload(op, edge_values(dtype), *bounds)
    for dtype in among(library, "int8"):
        Oracle(torch).check(name, edge_values(dtype), 1, 2.5)


def test_clamping_to_tensors(torch, library):
    for left, right in pairs_among(library, "float32"):
        x, y = map(without_negative_zero, all_pairs(left, right))
        high = small_values(x.shape[1:], left)
        for bounds in ((y, high), (y, None), (None, y), (None, None), (y[1, 0], y[-1, 0])):
            Oracle(torch).check("clamp.Tensor", x, *bounds)


ACTIVATIONS = [
    ("leaky_relu", {}),
    ("leaky_relu", {"negative_slope": -3}),
    ("leaky_relu", {"negative_slope": 1e300}),
    ("elu", {}),
    ("elu", {"alpha": 1.5, "scale": -2, "input_scale": 0.25}),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("gelu", {"approximate": "cubic"}),
    *(("logit", {"eps": eps}) for eps in (None, 0.0, 0.25, -1.0, 0.75)),
]


@pytest.fixture
def without_onednn(torch):
    """ATen's own kernel is the oracle. On some processors oneDNN's gelu makes NaN of infinity."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS, ids=str)
@pytest.mark.usefixtures("without_onednn")
def test_activations(name, options, torch, library):
    for dtype in among(library, "float32", "float64"):
        # Left of 0, 1 + erf(x) cancels, and so does log near 1: there, errors are absolute.
        wide = np.float64 if dtype == dtypes.float64 else np.float32
        oracle = Oracle(torch, ulps=3, atol=8 * np.finfo(wide).eps * (name in ("gelu", "logit")))
        oracle.check(name, edge_values(dtype), **options)
        if dtype in FLOATS:
            oracle.check(name, spread(dtype, *((0, 1) if name == "logit" else ())), **options)


def test_glu(torch):
    oracle = Oracle(torch, ulps=2)
    for dtype, dim in itertools.product(REAL, range(-4, 4)):
        oracle.check("glu", small_values((2, 3, 4), dtype), dim)
    for shape in [(), (0,), (2,), (0, 4), (2, 2, 4), (2, 4, 2, 6)]:
        for x, dim in itertools.product(arrangements(shape), (0, -1)):
            oracle.check("glu", x, dim)


def test_masked_fill_and_fill(torch, library):
    oracle, mask = Oracle(torch), small_values((2, 9)) > 0
    for dtype, number in itertools.product(among(library, "uint8", "bfloat16"), NUMBERS):
        oracle.check("masked_fill.Scalar", small_values((2, 9), dtype), mask, number)
    for left, right in pairs_among(library):
        x, y = small_values((9,), left), small_values((9,), right)
        oracle.check("masked_fill.Scalar", x, y, 1)
        for value in (y[0], y[:1]):
            oracle.check("fill.Tensor", x, value)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3, 4), (2, 3, 1, 2)])
def test_strides_and_broadcasting(shape, torch):
    oracle = Oracle(torch, ulps=2, atol=1e-6)
    for x in arrangements(shape):
        for name in ("sin", "floor", "elu", "leaky_relu", "gelu", "hardtanh", "logit", *EXACT[-2:]):
            oracle.check_overload(getattr(aten, name).default, x)
        oracle.check_overload(aten.clamp.default, x, 0)
        oracle.check_overload(aten.rsub.Scalar, x, 1)
        oracle.check_overload(aten.fill.Tensor, x, ok.tensor(2))
        for y in arrangements(shape[1:], seed=1):
            oracle.check_overload(aten.clamp.Tensor, y, None, x)
            oracle.check_overload(aten.masked_fill.Scalar, x, y > 0, 1)


def pointwise_overloads():
    definitions = ((op, op.definition) for op in aten_operators())
    return [op for op, definition in definitions if isinstance(definition, Pointwise)]


def plain_arguments(op, x):
    by_kind = {"Tensor": x, "Scalar": 2, "str": "floor"}
    wanted = [a for a in op.schema.arguments if not a.default_text or a.name == "min"]
    given = {a.name: by_kind[a.type.leaf.kind] for a in wanted}
    given |= {"value": x[0]} if given.get("value") is x else {}
    return given | {name: x > 0 for name in ("condition", "mask") if name in given}


def test_every_pointwise_operator_has_a_c_expression():
    for op in pointwise_overloads():
        x = ok.tensor([1, 1], "int32" if "bitwise" in op.name else "float32")
        assert "step0" in generated_source(op, **plain_arguments(op, x))


def test_which_out_dtypes_are_taken(torch):
    for op in pointwise_overloads():
        if op.schema.arguments[-1].name == "out":
            for source, target in itertools.product(["bool", "int16", "float32"], repeat=2):
                given = plain_arguments(op, ok.tensor([1, 1], source))
                Oracle(torch, ulps=2).check_overload(op, **given | {"out": ok.empty(0, target)})


def test_symbolic_shapes():
    x, row = (ok.empty(shape, device="meta") for shape in [("b", 1, "n"), (3, 1)])
    b, _, n = x.shape
    for result in (aten.clamp(x, None, row), aten.masked_fill(x, row > 0, 1), aten.atan2(x, row)):
        assert result.shape == (b, 3, n)
    assert aten.glu(x).shape == (b, 1, n // 2)
    assert aten.glu(x, 0).shape == (b // 2, 1, n)
    for result in (aten.clamp(x, n), aten.hardtanh(x, 0, n), x**n, aten.fmod(x, n), aten.elu(x, n)):
        assert result.shape == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: aten.clamp(x), "'min' and 'max' are both None"),
        (lambda x: aten.clamp(x.to("int8"), 300), "'min' is 300, which int8 cannot hold"),
        (lambda x: aten.hardtanh(x.to("uint8")), "'min_val' is -1, but uint8"),
        (lambda x: aten.gelu(x, approximate="fast"), "'approximate' must be 'none' or 'tanh'"),
        (lambda x: aten.glu(x), "axis 0 of 'self' must have an even length, found 3"),
        (lambda x: aten.masked_fill(x, x, 0), "'mask' must be bool, found float32"),
        (lambda x: aten.fill.Tensor(x, x), "'value' must be 0-dim"),
    ],
)
def test_refusals_name_the_argument(call, message):
    with expect_failure(match=message):
        call(ok.tensor([1.0, 2.0, 3.0]))


CORNERS = {
    **{name: lambda aten, x, y, name=name: getattr(aten, name)(x) for name in FUNCTIONS},
    **{
        name: lambda aten, x, y, name=name: getattr(aten, name)(x)
        for name in ("abs", "sign", "floor", "reciprocal", "hardtanh", "leaky_relu", "elu", "logit")
    },
    **{
        name: lambda aten, x, y, name=name: getattr(aten, name)(x, y)
        for name in ("maximum", "minimum", "atan2", "fmod", "clamp")
    },
    "gelu": lambda aten, x, y: aten.gelu(x) + aten.gelu(y, approximate="tanh"),
    "logit with eps": lambda aten, x, y: aten.logit(x, 0.5),
    "clamp to numbers": lambda aten, x, y: aten.clamp(x, 0, 1) + aten.clamp(y, 0.5),
    "clamp to an upper number": lambda aten, x, y: aten.clamp(x, None, 1),
    "clamp to an upper tensor": lambda aten, x, y: aten.clamp(x, None, y),
    "clamp to two tensors": lambda aten, x, y: aten.clamp(x, y, y.t()),
    "clamp between tensors": lambda aten, x, y: aten.clamp(x, y - 1, y),
}


@pytest.mark.parametrize("name", CORNERS)
def test_gradients_at_kinks_ties_and_infinities(name, torch):
    def gradients(system):
        values = [0.0, -1.0, 1.0, 0.5, 2.0, np.inf, -np.inf, np.nan]
        x, y = (system.tensor(grid).requires_grad_() for grid in np.meshgrid(values, values))
        (CORNERS[name](system.ops.aten, x, y) + x + y).sum().backward()
        return ok.tensor(np.stack([x.grad.numpy(), y.grad.numpy()]))

    assert_close(gradients(ok), gradients(torch), rtol=1e-14, atol=1e-15)
