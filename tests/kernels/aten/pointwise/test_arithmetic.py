"""The pointwise operators against PyTorch: functional, `out=`, in-place and Meta."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from awkward_inputs import NUMBERS, all_pairs, arrangements, edge_values, small_values
from oracle import Oracle, aten_operators

import opkit as ok
from opkit.core import dtypes
from opkit.core.dtypes import FLOATS, REAL
from opkit.core.promotion import promote_types
from opkit.testing import assert_equal

pytestmark = pytest.mark.slow

aten = ok.ops.aten
INEXACT = ["exp", "log", "sqrt", "sigmoid", "tanh"]
UNARY = [*INEXACT, "neg", "abs", "relu", "bitwise_not", "isinf", "isnan"]
BINARY = ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"]
BINARY += ["bitwise_and", "bitwise_or", "bitwise_xor"]
DIVISIONS = [("remainder", {})] + [("div", {"rounding_mode": m}) for m in (None, "floor", "trunc")]
PAIRS = list(itertools.product(REAL, REAL))
# Each pair of dtypes is a kernel to compile, so this chain stands in: all ten, left and right.
CHAIN = list(zip(REAL, REAL[3:] + REAL[:3], strict=True))


def test_schemas_are_pytorchs(torch):
    for op in aten_operators():
        assert str(op.schema) == str(Oracle(torch).torch_op(op.name)._schema)


@pytest.mark.parametrize("name", UNARY)
def test_unary(name, torch, library):
    for dtype in REAL:
        x = edge_values(dtype)
        if name == "sigmoid" and dtype != dtypes.float64:
            x = x[x.to("float32") != -100]  # the next test's
        Oracle(torch, ulps=2 if name in INEXACT else 0).check(name, x)


def test_sigmoid_is_subnormal_where_pytorchs_exp_overflows(torch, library):
    wide = torch.tensor([-100.0], dtype=torch.float64).sigmoid()
    assert wide.float() > 0 == torch.tensor([-100.0]).sigmoid()
    for dtype in ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"):
        found = aten.sigmoid(ok.tensor([-100], dtype))
        assert found.tolist() == wide.to(getattr(torch, found.dtype.name)).tolist()


@pytest.mark.parametrize("name", BINARY)
def test_binary(name, torch, library):
    pairs = [(dtype, dtype) for dtype in REAL] + (CHAIN if name in ("add", "div", "lt") else [])
    for left, right in PAIRS if library == "portable" else pairs:
        Oracle(torch).check(f"{name}.Tensor", *all_pairs(left, right))


@pytest.mark.parametrize("name", BINARY)
def test_binary_with_a_number(name, torch, library):
    few = ["uint8", "float16"] if name in ("add", "mul", "lt") else []
    oracle = Oracle(torch)
    for dtype, number in itertools.product(REAL if library == "portable" else few, NUMBERS):
        x = edge_values(dtype)
        oracle.check(f"{name}.Tensor" if name == "mul" else f"{name}.Scalar", x, number)
        # Of PyTorch's forms of mul, mul_.Scalar alone rounds the number to 16 bits first.
        oracle.check_overload(getattr(aten, name).Scalar, x, number)


@pytest.mark.parametrize("name", ["add", "mul", "div", "lt"])
def test_a_zero_dim_operand(name, torch):
    for left, right in PAIRS:
        x, single = edge_values(left), edge_values(right)[1 if right == dtypes.bool_ else 2]
        for a, b in ((x, single), (single, x), (x[1], single)):
            Oracle(torch).check_overload(getattr(aten, name).Tensor, a, b)


def check_division(oracle, name, x, y, options):
    common = promote_types(x.dtype, y.dtype)
    if options.get("rounding_mode") == "floor" and dtypes.widened(common) != common:
        # PyTorch rounds each step to 16 bits, so that a quotient above 64 may be off by one.
        # opkit rounds last, which is PyTorch's float32 answer.
        (wide,) = oracle.check(name, x.to("float32"), y.to("float32"), **options)
        assert_equal(aten.div(x, y, **options), wide.to(common))
    else:
        oracle.check(name, x, y, **options)


@pytest.mark.parametrize(("name", "options"), DIVISIONS, ids=str)
def test_division(name, options, torch, library):
    suffix = "_mode" if options else ""
    for left, right in PAIRS if library == "portable" else CHAIN[::3]:
        x, y = small_values((6, 7), left), small_values((6, 7), right, seed=1)
        nonzero = aten.where(y == 0, ok.tensor(3, right), y)
        for divisor in (y, nonzero):
            check_division(Oracle(torch), f"{name}.Tensor{suffix}", x, divisor, options)
    numbers = [0, True, 2, -3, 0.0, -0.5, np.inf, np.nan] if library == "portable" else [0, -3]
    for dtype, number in itertools.product(REAL if library == "portable" else ["int8"], numbers):
        Oracle(torch).check(f"{name}.Scalar{suffix}", small_values((9,), dtype), number, **options)
    special = ok.tensor([0.0, -0.0, 0.1, 1, -9, np.inf, -np.inf, np.nan])
    Oracle(torch).check(f"{name}.Tensor{suffix}", special, special[:, None], **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_remainder_is_exact_where_pytorchs_overflows(dtype, library):
    for a, b in itertools.product(edge_values(dtype).tolist(), repeat=2):
        if np.isfinite([a, b]).all() and b:
            expected = ok.tensor(float(Fraction(a) % Fraction(b)), dtype)
            assert_equal(ok.tensor(a, dtype) % ok.tensor(b, dtype), expected)


def test_pow(torch, library):
    oracle = Oracle(torch, ulps=2)
    for left, right in PAIRS if library == "portable" else [(dtype, dtype) for dtype in REAL]:
        oracle.check("pow.Tensor_Tensor", *all_pairs(left, right))
    few = ["bool", "float32"]
    for dtype, number in itertools.product(REAL if library == "portable" else few, [*NUMBERS, -2]):
        x = edge_values(dtype)
        oracle.check("pow.Scalar", number, x)
        # For float16 alone, PyTorch's power of a half is not a root: they differ at -inf and -0.
        is_root = dtype == dtypes.float16 and abs(number) == 0.5
        oracle.check("pow.Tensor_Scalar", x.abs() if is_root else x, number)


@pytest.mark.parametrize("name", ["add", "sub"])
def test_alpha(name, torch, library):
    for dtype, alpha in itertools.product(REAL if library == "portable" else ["int8"], NUMBERS):
        x, y = small_values((9,), dtype), small_values((9,), dtype, seed=1)
        # PyTorch may or may not round the product, by dtype and by place in the row.
        Oracle(torch, ulps=2).check(
            f"{name}.Tensor", x.abs() if dtype in FLOATS else x, y, alpha=alpha
        )


def test_where(torch, library):
    for left, right in PAIRS if library == "portable" else CHAIN:
        x, y = all_pairs(left, right)
        Oracle(torch).check("where.self", small_values(x.shape) > 0, x, y)
    for dtype in REAL:
        x = small_values((5,), dtype)
        Oracle(torch).check("where.self", x, x, x)


@pytest.mark.parametrize("shape", [(), (0,), (37,), (2, 0, 3), (2, 1, 3), (2, 3, 4), (2, 3, 1, 2)])
def test_strides_and_broadcasting(shape, torch, library):
    oracle, op = Oracle(torch), aten.add.Tensor
    others = [
        *arrangements(shape[1:]),
        small_values((2, *(1 for _ in shape))),
        ok.empty(5).fill_(1),
    ]
    for x in arrangements(shape):
        oracle.check("neg", x)
        oracle.check("isinf", x)
        oracle.check_overload(aten.pow.Scalar, 1, x)
        oracle.check_overload(aten.add.Scalar, x, 2)
        for y in [*others, x]:
            oracle.check_overload(op, x, y)
            oracle.check_overload(op, y, x)


@pytest.mark.parametrize(
    "name",
    [
        op.name.removeprefix("aten::")
        for op in aten_operators()
        if op.schema.name.removeprefix("aten::") in [*UNARY, *BINARY, "remainder", "pow", "where"]
        and op.schema.arguments[-1].name == "out"
    ],
)
def test_which_out_dtypes_are_taken(name, torch):
    op = ok.find_op(f"aten::{name}")
    for source, target in PAIRS:
        x = ok.tensor([1, 1], source)
        by_kind = {"Tensor": x, "Scalar": 2, "Optional": "floor"}
        given = {a.name: by_kind[a.type.kind] for a in op.schema.arguments if not a.default_text}
        given |= {"condition": x > 0} if "condition" in given else {}
        given |= {"out": ok.empty(0, target)}
        # A float32 result may be a last bit off, and then be stored in float64.
        Oracle(torch, atol=3e-7).check_overload(op, **given)
