"""Dtypes and promotion."""

import itertools
from typing import Any

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


def _compare(attempt: Attempt, name: str, *tensors: ok.Tensor, note: str) -> Any:
    """Like `attempt.compare`, but a complaint shows the values, which are the point here."""
    wanted = attempt.solution(*tensors)
    found = attempt.call(*(x.clone() for x in tensors))
    if tensors[0].descriptor.numel <= 4:
        values = ", ".join(str(x.tolist()) for x in tensors)
        attempt.case = f"{name}({values}) with {tensors[0].dtype} tensors"
    attempt.expect(found, wanted, note=note)
    return found


def _check_blend(attempt: Attempt) -> None:
    cases: list[tuple[object, object, str, str]] = [
        ([10, 40], [20, 0], "uint8", ""),
        ([200, 254], [100, 254], "uint8", "The sum must not wrap before it is halved."),
        ([3, 255], [5, 255], "uint8", "Halving each one first loses two halves."),
        ([-3, -128], [0, -127], "int8", "Round down, also below 0: -1.5 becomes -2."),
        ([30000, -30000], [30001, -30000], "int16", "This sum needs more than 16 bits."),
        ([2**24 + 1], [2**24 + 1], "int32", "float32 cannot hold every integer above 2**24."),
    ]
    for dtype in ("uint8", "int8", "int16", "int32") * 2:
        limits = np.iinfo(dtype)
        a, b = attempt.rng.integers(limits.min, limits.max, (2, 3, 4))
        cases.append((a, b, dtype, ""))
    for a, b, dtype, note in cases:
        _compare(attempt, "blend", ok.tensor(a, dtype), ok.tensor(b, dtype), note=note)


@exercise(
    "Blend two images",
    _check_blend,
    hints=[
        "a + b has the dtype of a and b, and wraps there. Convert before you add, not after.",
        "int64 holds any sum of two of these. Divide with //, and convert back to a.dtype.",
    ],
)
def blend(a: ok.Tensor, b: ok.Tensor) -> ok.Tensor:
    return ((a.to("int64") + b) // 2).to(a.dtype)


def _check_rms(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[object, str, str]] = [
        ([3, -4, 5, 1], "float32", ""),
        ([3, -4, 5, 1], "float16", ""),
        ([300, -400], "float16", "The answer fits in float16, but the squares do not."),
        ([1e-4, 1e-4], "float16", "The answer fits in float16, but the squares round to 0."),
        ([1 + 1e-8], "float64", "float32 is wider than the 16-bit floats, but not than this."),
    ]
    for dtype in ("float16", "bfloat16", "float32", "float64") * 2:
        cases.append((rng.normal(size=(3, 50)) * 10 ** rng.uniform(0, 3), dtype, ""))
    for values, dtype, note in cases:
        result = _compare(attempt, "rms", ok.tensor(values, dtype), note=note)
        # The comparison forgives a small absolute error, which is all of a tiny answer.
        attempt.require(result.item() > 0, f"the result is {result.item()}.\n{note}")


@exercise(
    "A root mean square that survives float16",
    _check_rms,
    hints=[
        "Each operator rounds its own result, so x * x is stored in float16 before mean sees it.",
        "Convert once at the start, and once back at the end. Leave float64 as it is.",
    ],
)
def rms(x: ok.Tensor) -> ok.Tensor:
    wide = x.to("float32") if x.dtype.itemsize == 2 else x
    return (wide * wide).mean().sqrt().to(x.dtype)


def _check_add_like_torch(attempt: Attempt) -> None:
    array, rng = np.array, attempt.rng
    cases: list[tuple[Any, Any, str]] = [
        (array([1, 2], "int32"), array([3, 4], "int64"), ""),
        (array([2**24 + 1]), array([0], "float32"), "The higher category wins, at its own width."),
        (array([200], "uint8"), array([100], "int8"), "Neither of these can hold the other."),
        (array([3], "float16"), array(2.0), "A 0-dim operand counts only by its category."),
        (array(2.0), array([3], "float16"), "The 0-dim operand may come first."),
        (array([3]), array(0.5), "A 0-dim operand of a higher category brings its own dtype."),
        (array(3, "float16"), array(2.0), "Two 0-dim operands are of one tier."),
        (array([2049]), array([1], "float16"), "Convert the operands first, and then add."),
    ]
    names = ("bool", "uint8", "int8", "int32", "float16", "float32", "float64")
    for pair in itertools.product(names, names):
        shapes = [[(), (3,), (2, 1)][rng.integers(3)] for _ in pair]
        a, b = (array(rng.integers(0, 60, s), name) for s, name in zip(shapes, pair, strict=True))
        cases.append((a, b, ""))
    for a, b, note in cases:
        wanted = (ok.tensor(a) + ok.tensor(b)).numpy()
        found = attempt.call(a.copy(), b.copy())
        attempt.case = f"add_like_torch({a.dtype}{list(a.shape)}, {b.dtype}{list(b.shape)})"
        attempt.expect(array(found) if isinstance(found, np.generic) else found, wanted, note=note)
        attempt.require(
            np.array_equal(found, wanted),
            f"for {a.tolist()} + {b.tolist()} it gives {found.tolist()}, "
            f"not {wanted.tolist()}.\n{note}",
        )


@exercise(
    "Port an addition to NumPy",
    _check_add_like_torch,
    hints=[
        "Choose the dtype, convert both with .astype, then add. Compare categories first: "
        "a.dtype.kind is 'b', 'u', 'i' or 'f'.",
        "The higher category wins. Within one, an array with dimensions beats a 0-dim one. Only "
        "if that is a tie too is np.promote_types right.",
    ],
)
def add_like_torch(a: Any, b: Any) -> Any:
    def standing(x: Any) -> tuple[int, bool]:
        return {"b": 0, "u": 1, "i": 1, "f": 2}[x.dtype.kind], x.ndim > 0

    if standing(a) == standing(b):
        dtype = np.promote_types(a.dtype, b.dtype)
    else:
        dtype = max(a, b, key=standing).dtype
    return a.astype(dtype) + b.astype(dtype)


def _check_floored(attempt: Attempt) -> None:
    cases = [
        (9, 4, ""),
        (-9, 4, "-9 / 4 is -2.25, and rounding down gives -3."),
        (9, -4, "A floored remainder has the sign of the divisor."),
        (-9, -4, "The quotient is positive here, so the two ways agree."),
        (-8, 4, "An exact division needs no correction."),
        (-1, 4, "A quotient of 0 can stand for a negative fraction."),
    ]
    for a, b in attempt.rng.integers(-40, 41, (30, 2)).tolist():
        cases.append((a, b or 1, ""))
    for a, b, note in cases:
        quotient = int(a / b)
        attempt.expect(attempt.call(quotient, a - quotient * b, b), divmod(a, b), note=note)


@exercise(
    "Floor division from C's",
    _check_floored,
    hints=[
        "The two differ only when something is left over and the true quotient is negative.",
        "That is when the remainder is not 0 and its sign is not the divisor's. Then take 1 from "
        "the quotient, and keep quotient * divisor + remainder the same.",
    ],
)
def floored(quotient: int, remainder: int, divisor: int) -> tuple[int, int]:
    if remainder != 0 and (remainder < 0) != (divisor < 0):
        return quotient - 1, remainder + divisor
    return quotient, remainder
