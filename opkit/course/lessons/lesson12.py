"""Test a kernel."""

from collections.abc import Callable

import numpy as np

import opkit as ok
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.testing import CheckError, check_op


def _check_close(attempt: Attempt) -> None:
    nan, inf = float("nan"), float("inf")
    for _ in range(30):
        expected = round(float(attempt.rng.normal() * 10.0 ** attempt.rng.integers(0, 4)), 2)
        gap = (0.25 + 0.01 * abs(expected)) * float(attempt.rng.choice([-1.2, -0.9, 0.9, 1.2]))
        note = "The gap may be atol plus rtol times the size of `expected`."
        attempt.compare(round(expected + gap, 3), expected, 0.01, 0.25, note=note)
    for pair in ((1.0, 2.0), (2.0, 1.0), (-1.0, -2.0)):
        attempt.compare(
            *pair, 0.5, 0.0, note="Only `expected` scales the tolerance, and <= counts."
        )
    for pair in ((nan, nan), (nan, 1.0), (1.0, nan), (nan, -inf)):
        attempt.compare(*pair, 0.01, 0.25, note="NaN matches NaN, and nothing else.")
    for pair in ((inf, inf), (-inf, -inf), (-inf, inf), (1.0, inf), (inf, 1.0)):
        attempt.compare(*pair, 0.01, 0.25, note="An infinity matches only itself.")


@exercise(
    "Close enough",
    _check_close,
    hints=[
        "Deal with NaN and the infinities first. np.isnan and np.isinf find them.",
        "inf - inf is NaN, and rtol * inf allows any gap, so the formula needs finite values.",
    ],
)
def close(actual: float, expected: float, rtol: float, atol: float) -> bool:
    if np.isnan(actual) or np.isnan(expected):
        return bool(np.isnan(actual) and np.isnan(expected))
    if np.isinf(actual) or np.isinf(expected):
        return actual == expected
    return abs(actual - expected) <= atol + rtol * abs(expected)


def _filler(first: int, past: int, value: float) -> Callable[[ok.Tensor], None]:
    def kernel(out: ok.Tensor) -> None:
        start, end = max(out.offset + first, 0), out.offset + out.shape[0] + past
        out.storage.numpy(out.dtype)[start:end] = value

    return kernel


def _check_stays_inside(attempt: Attempt) -> None:
    kinds = [(0, 0, "keeps to out"), (0, 1, "writes one past the end"), (-1, 0, "starts one early")]
    for value in (2.5, 0.0, 1.0, -1.0, 99.0, float("nan")):
        for first, past, what in kinds:
            note = f"This kernel {what}, and the value that it writes is {value}."
            attempt.compare(
                _filler(first, past, value), int(attempt.rng.integers(1, 20)), note=note
            )


@exercise(
    "A guard zone",
    _check_stays_inside,
    hints=[
        "Make a longer tensor, pass the kernel a slice from its middle, and look at both ends.",
        "A stray write of the guard's own value leaves no trace. Run twice, with two values.",
    ],
)
def stays_inside(kernel: Callable[..., object], length: int) -> bool:
    for guard in (5.0, 6.0):
        whole = ok.tensor([guard] * (length + 8))
        kernel(whole[4:-4])
        values = whole.tolist()
        if values[:4] + values[-4:] != [guard] * 8:
            return False
    return True


def _check_shrink(attempt: Attempt) -> None:
    bugs: dict[str, Callable[[list[int]], bool]] = {
        "a list that holds 7": lambda values: 7 in values,
        "a list that holds 3 and 7": lambda values: 3 in values and 7 in values,
        "a list of more than four": lambda values: len(values) > 4,
        "a list with a 7 and no more 3s than 1s": (
            lambda values: 7 in values and values.count(3) <= values.count(1)
        ),
    }
    for what, fails in bugs.items():
        values = [1, 1, *attempt.rng.permutation([0, 2, 3, 3, 4, 5, 7, 8, 9]).tolist()]
        found = attempt.call(fails, list(values))
        attempt.case += f", where {what} fails"
        attempt.require(isinstance(found, list), "it should return a list.")
        rest = iter(values)
        attempt.require(all(item in rest for item in found), f"{found} is not part of the list.")
        attempt.require(fails(found), f"{found} no longer fails.")
        for place in range(len(found)):
            shorter = found[:place] + found[place + 1 :]
            attempt.require(not fails(shorter), f"it stops at {found}, but {shorter} fails too.")


@exercise(
    "Shrink a failure",
    _check_shrink,
    hints=[
        "Try the list without each of its items in turn, and keep a shorter one that still fails.",
        "One removal can make an earlier one possible, so start again after each.",
    ],
)
def shrink(fails: Callable[..., bool], values: list[int]) -> list[int]:
    for place in range(len(values)):
        shorter = values[:place] + values[place + 1 :]
        if fails(shorter):
            return shrink(fails, shorter)
    return values


def _check_centre(attempt: Attempt) -> None:
    def reference(x: Array) -> object:
        return x - x.sum() / max(x.size, 1)

    for shape in ((4,), (), (0,), (2, 0)):
        attempt.compare(ok.tensor(attempt.rng.normal(size=shape), "float32"))
    x = ok.tensor([1.0, float("nan"), 3.0])
    attempt.compare(x, note="One NaN makes the mean NaN, and so every result. np.nansum skips it.")
    attempt.case = "check_op(centre, reference=...)"
    try:
        report = check_op(lambda x: attempt.answer(x), reference, dtypes=["float32", "float64"])
    except CheckError as error:
        attempt.fail(f"it finds a fault: {error.cause}.\n{error.detail}")
    refused = [topic for topic in report.unchecked if "gradient" not in topic]
    attempt.require(not refused, f"it should take every such call, but refuses {refused}.")


@exercise(
    "Mend a kernel",
    _check_centre,
    hints=[
        "Run check_op on your copy of broken_centre, mend what it names, and run it again.",
        "x.numpy() follows strides and offset. An empty tensor has no mean, and needs none.",
    ],
)
def centre(x: ok.Tensor) -> ok.Tensor:
    values = x.numpy()
    mean = values.mean() if values.size else 0
    return ok.tensor(np.asarray(values - mean), x.dtype)
