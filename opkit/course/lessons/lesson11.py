"""Write a kernel: `out=`, resizing, failure."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import opkit as ok
from opkit import kernels
from opkit.course.checking import Attempt, show
from opkit.course.exercises import exercise


def _check_safe_order(attempt: Attempt) -> None:
    cases = [(3, 0, 5), (3, 2, 2), (4, 0, 1), (4, 1, 0), (0, 1, 2)]
    for count, source, target in [*cases, *attempt.rng.integers(0, 8, (24, 3)).tolist()]:
        found = attempt.call(count, source, target)
        attempt.require(isinstance(found, Iterable), f"it gives {show(found)}, not indices.")
        order, written = list(found), set()
        attempt.require(sorted(order) == list(range(count)), f"{order} is not each index once.")
        for i in order:
            problem = f"step {i} reads slot {source + i}, which an earlier step has overwritten."
            attempt.require(source + i not in written, problem)
            written.add(target + i)


@exercise(
    "Overlap without a temporary",
    _check_safe_order,
    hints=[
        "Draw both rows of slots for target = source + 1. Which slot does step 0 destroy?",
        "If out starts after the input, begin at the far end. Otherwise begin at 0.",
    ],
)
def safe_order(count: int, source: int, target: int) -> list[int]:
    return list(reversed(range(count))) if target > source else list(range(count))


def _filled(shape: tuple[int, ...], dynamism: str, dtype: str = "float32") -> ok.Tensor:
    return ok.empty(shape, dtype, dynamism=dynamism).fill_(7)


def _expect_differences(attempt: Attempt, x: ok.Tensor, out: ok.Tensor, note: str) -> None:
    wanted = ok.tensor(np.diff(x.numpy()))
    # The note goes with the call, as these mistakes often end in an IndexError.
    attempt.case = f"diff_out({show(x)}, out={show(out)})" + (f",\nwhere {note}" if note else "")
    attempt.require(attempt.answer(x, out=out) is out, "it should return out itself.")
    attempt.expect(out, wanted, "out")


def _expect_refusal(attempt: Attempt, x: ok.Tensor, out: ok.Tensor, why: str) -> None:
    shape, memory = out.shape, out.storage.numpy().tobytes()
    try:
        attempt.expect_error(ok.OpkitError, lambda: attempt.call(x, out=out), why)
    except (ValueError, TypeError, AssertionError) as error:
        attempt.fail(
            f"it raised {error!r}, but should refuse with one of opkit's errors, "
            f"such as ok.ShapeError: {why}"
        )
    attempt.require(out.shape == shape, f"it refused, but had resized out to {out.shape}.")
    attempt.require(out.storage.numpy().tobytes() == memory, "it refused, but had written to out.")


def _check_diff_out(attempt: Attempt) -> None:
    def data(length: int, dtype: str = "float32") -> ok.Tensor:
        return ok.tensor(attempt.rng.permutation(90)[:length], dtype)

    shared, both = data(8), data(5)
    for x, out, note in [
        (data(4), _filled((3,), "static"), ""),
        (data(5, "int32"), _filled((4,), "static", "int32"), ""),
        (data(4), _filled((8,), "bound"), "out must be resized"),
        (data(9), _filled((2, 2), "unbound"), "resizing moves out's memory"),
        (data(9)[1::2], data(9)[2:8:2], "both are views with an offset and gaps"),
        (data(1), _filled((3,), "bound"), "the result is empty"),
        (data(0), _filled((3,), "bound"), "x and the result are empty"),
        (shared[:5], shared[2:6], "out overlaps x, so that a write destroys an input"),
        (both, both, "out is x, so that resizing out resizes x"),
    ]:
        _expect_differences(attempt, x, out, note)
    for x, out, why in [
        (data(4), data(6)[1:3], "out is static, and too short."),
        (data(4), _filled((2,), "bound"), "out is bound to 2 elements."),
        (data(4), _filled((8,), "bound", "int32"), "out has another dtype than x."),
        (data(4).view(2, 2), _filled((8,), "unbound"), "x has two axes."),
        (data(4), data(1).expand(3), "out overlaps itself."),
    ]:
        _expect_refusal(attempt, x, out, why)


@exercise(
    "A whole kernel by hand",
    _check_diff_out,
    hints=[
        "Follow leaky_out: every check, then the input's values, then kernels.resize_out, then "
        "the loop. The result has max(len(x) - 1, 0) elements.",
        "Take x.numpy().copy() before you resize, as out may be x itself. Take out.numpy() "
        "after, as its memory may move.",
    ],
)
def diff_out(x: ok.Tensor, *, out: ok.Tensor) -> ok.Tensor:
    if x.ndim != 1:
        raise ok.ShapeError(f"'x' must have one axis, found shape {x.shape}.")
    if out.dtype != x.dtype:
        raise ok.DTypeError(f"'out' must be {x.dtype}, as 'x' is; found {out.dtype}.")
    if out.descriptor.overlaps_itself:
        raise ok.InvalidValueError("'out' overlaps itself.")
    source = x.numpy().copy()
    kernels.resize_out(out, (max(len(source) - 1, 0),))
    target = out.numpy()
    for i in range(len(target)):
        target[i] = source[i + 1] - source[i]
    return out


class _Context:
    def __init__(self, state: ok.ErrorCode) -> None:
        self.failure_state = state

    def fail(self, code: ok.ErrorCode) -> None:
        self.failure_state = code

    def __repr__(self) -> str:
        return "context"


def _check_call_with_context(attempt: Attempt) -> None:
    def exp_out(x: ok.Tensor, *, out: ok.Tensor) -> object:
        return ok.exp(x, out=out)

    def out_of_memory(x: ok.Tensor, *, out: ok.Tensor) -> ok.Tensor:
        raise ok.AllocationError("there is no room for a temporary.")

    def buggy(x: ok.Tensor, *, out: ok.Tensor) -> ok.Tensor:
        raise KeyError("a typo")

    for function in (exp_out, out_of_memory, buggy):
        function.__qualname__ = function.__name__  # as a message shows it

    code, x = ok.ErrorCode, ok.tensor(attempt.rng.normal(size=3), "float32")
    for kernel, length, before, after, note in [
        (exp_out, 3, code.Ok, code.Ok, ""),
        (exp_out, 2, code.Ok, code.InvalidArgument, "The kernel refused this out."),
        (out_of_memory, 3, code.Ok, code.MemoryAllocationFailed, "Each error has its own .code."),
        (exp_out, 3, code.NotFound, code.NotFound, "A success does not clear an earlier failure."),
    ]:
        context, out = _Context(before), _filled((length,), "static")
        try:
            result = attempt.call(context, kernel, x, out)
        except ok.OpkitError as error:
            attempt.fail(f"it let {type(error).__name__} out. Every ok.OpkitError is a refusal.")
        attempt.require(result is out, "it should return out itself, even after a failure.")
        attempt.expect(context.failure_state, after, "context.failure_state", note=note)
        if (kernel, length) == (exp_out, 3):
            attempt.expect(out, x.exp(), "out")
    attempt.expect_error(
        KeyError,
        lambda: attempt.call(_Context(code.Ok), buggy, x, out),
        "a bug in the kernel is not a refusal, and must not be hidden.",
    )


@exercise(
    "From exceptions to a context",
    _check_call_with_context,
    hints=[
        "Every refusal is an ok.OpkitError, and has a .code.",
        "Catch that class only, pass the code to context.fail, and return out on both paths.",
    ],
)
def call_with_context(
    context: Any, kernel: Callable[..., object], x: ok.Tensor, out: ok.Tensor
) -> ok.Tensor:
    try:
        kernel(x, out=out)
    except ok.OpkitError as error:
        context.fail(error.code)
    return out


def _check_define_shrink(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[object, str, float, str]] = [
        ([-2, -0.25, 0.5, 3], "float32", 0.5, ""),
        (rng.normal(size=(3, 4)) * 3, "float64", 1.25, ""),
        (rng.normal(size=5), "float16", 0, ""),
        ([np.nan, np.inf, -np.inf], "float32", 0.5, "Every comparison with NaN is false."),
        ([-3, 0, 2], "int64", 0.5, "Integers become float32."),
    ]
    with ok.Library("exercise", "lesson 11") as lib:
        attempt.call(lib)
        shrink, shrink_out = (ok.find_op(f"exercise::shrink{end}") for end in ("", ".out"))
        if shrink is None or shrink_out is None:
            attempt.fail("it should define shrink and shrink.out in the library that it is given.")
        for values, dtype, by, note in cases:
            x = ok.tensor(values, dtype)
            exact = x.numpy().astype(np.float64)
            wanted = ok.tensor(exact - exact.clip(-by, by), dtype.replace("int64", "float32"))
            for library in ("portable", "optimized"):
                attempt.case = f"shrink({show(x)}, {by}) on the {library} library"
                with ok.kernel_library(library):
                    attempt.expect(shrink(x, by), wanted, note=note)
        attempt.case = f"shrink({show(x)}, -1.0)"
        attempt.expect_error(ok.OpkitError, lambda: shrink(x, -1.0), "'by' is negative.")


@exercise(
    "The same contract from a pattern",
    _check_define_shrink,
    hints=[
        "Use kernels.pointwise with kernels.INT_TO_FLOAT. Its option check= takes a function "
        "that names the arguments it wants, and raises to refuse.",
        "Arrange the comparison so that NaN, for which it is false, takes the branch that does "
        "arithmetic on x.",
    ],
)
def define_shrink(lib: ok.Library) -> None:
    def check(by: float) -> None:
        if by < 0:
            raise ok.InvalidValueError(f"'by' must be 0 or more, found {by}.")

    kernels.pointwise(
        lib,
        "shrink(Tensor self, Scalar by=0.5) -> Tensor",
        kernels.INT_TO_FLOAT,
        numpy=lambda x, by: np.where(np.abs(x) <= by, 0, x - np.copysign(by, x)),
        check=check,
    )
