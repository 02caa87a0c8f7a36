"""What a test asserts: that tensors are equal or close, or that a call is refused.

As in ExecuTorch, a test may also require a feature of the kernel library, or else be skipped.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from types import TracebackType
from typing import Self, TypeAlias
from unittest import SkipTest

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.dims import identity
from opkit.core.dtypes import Array, DType
from opkit.core.errors import ArgumentError, ErrorCode, InvalidValueError, OpkitError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.kernels import libraries

Compared: TypeAlias = Tensor | Array | Sequence[Tensor | Array]

# ExecuTorch's defaults. Every other dtype must match exactly.
_RTOL = 1e-5
_ATOL = {dtypes.float64: 1e-8, dtypes.float32: 1e-8, dtypes.float16: 1e-3, dtypes.bfloat16: 1e-2}
_MOST_SHOWN = 4


def assert_equal(actual: Compared, expected: Compared, *, check_strides: bool = False) -> None:
    """The same dtype, shape and values. NaN equals NaN, and 0.0 equals -0.0."""
    __tracebackhide__ = True  # pytest then points at the caller
    assert_close(actual, expected, rtol=0, atol=0, check_strides=check_strides)


def assert_close(
    actual: Compared,
    expected: Compared,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_strides: bool = False,
) -> None:
    """The same dtype and shape, and `|actual - expected| <= atol + rtol * |expected|` everywhere.

    NaN matches only NaN, and an infinity only itself. Takes tensors, arrays, or lists of them.
    """
    __tracebackhide__ = True
    rtol, atol = as_tolerance(rtol, "'rtol'"), as_tolerance(atol, "'atol'")
    if problem := _difference(actual, expected, rtol, atol, check_strides):
        raise AssertionError(problem)


def as_tolerance(value: object, label: str) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, int | float | np.integer | np.floating) and value >= 0):
        raise InvalidValueError(f"{label} must be 0 or more, found {value!r}.")
    return float(value)


def _difference(
    actual: object, expected: object, rtol: float | None, atol: float | None, check_strides: bool
) -> str | None:
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            return f"expected {len(expected)} tensors, found {len(actual)}."
        for place, (a, b) in enumerate(zip(actual, expected, strict=True)):
            if problem := _difference(a, b, rtol, atol, check_strides):
                return f"tensor {place}: {problem}"
        return None
    a, b = _tensor(actual, "actual"), _tensor(expected, "expected")
    if a.dtype != b.dtype:
        return f"expected dtype {b.dtype}, found {a.dtype}."
    if list(map(identity, a.shape)) != list(map(identity, b.shape)):
        return f"expected shape {b.shape}, found {a.shape}."
    if check_strides and _stepped(a) != _stepped(b):
        return f"expected strides {b.strides}, found {a.strides}."
    if "meta" in (a.device, b.device):  # no values, so nothing more can differ
        return None if a.device == b.device else f"expected device {b.device}, found {a.device}."
    return _value_difference(
        a.detach().numpy(), b.detach().numpy(), *_tolerances(a.dtype, rtol, atol)
    )


def _tensor(value: object, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        return creation.from_numpy(value)
    raise ArgumentError(
        f"'{name}' must be a Tensor or a NumPy array, found {type(value).__name__}.\n"
        "Make one with ok.tensor, or share another library's with ok.from_dlpack."
    )


def _stepped(tensor: Tensor) -> list[object]:
    """The strides that matter: an axis of length 1 is never stepped, nor is an empty tensor."""
    lens = list(map(identity, tensor.shape))
    pairs = zip(lens, tensor.strides, strict=True)
    return [] if 0 in lens else [identity(stride) for length, stride in pairs if length != 1]


def _tolerances(dtype: DType, rtol: float | None, atol: float | None) -> tuple[float, float]:
    default_rtol, default_atol = (_RTOL, _ATOL[dtype]) if dtype in _ATOL else (0, 0)
    return default_rtol if rtol is None else rtol, default_atol if atol is None else atol


@np.errstate(all="ignore")
def _value_difference(a: Array, b: Array, rtol: float, atol: float) -> str | None:
    if a.dtype in dtypes.FLOATS:
        a, b = a.astype(np.float64), b.astype(np.float64)
        gap, same = np.abs(a - b), (a == b) | (np.isnan(a) & np.isnan(b))
    else:  # float64 cannot tell large integers apart, and their difference may not fit int64
        high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
        gap, same = (high - low).astype(np.float64), a == b
    near = np.isfinite(gap) & (gap <= atol + rtol * np.abs(b.astype(np.float64)))
    wrong = np.flatnonzero(~(same | near))
    if not wrong.size:
        return None
    allowed = f" by more than {atol:g} + {rtol:g} * |expected|" if rtol or atol else ""
    lines = [f"{wrong.size} of {a.size} elements differ{allowed}."]
    # The first shows where the trouble starts, and the worst how bad it gets.
    worst = wrong[np.argmax(np.ravel(gap)[wrong])]
    for flat in dict.fromkeys([*wrong[: _MOST_SHOWN - 1], worst]):
        index = tuple(map(int, np.unravel_index(flat, a.shape)))
        remark = " (the worst)" if flat == worst and wrong.size > 1 else ""
        lines.append(f"  at {list(index)}: expected {b[index]}, found {a[index]}{remark}")
    return "\n".join(lines)


class ExpectedFailure:
    """What `expect_failure` returns. After the block, `error` is what was raised."""

    def __init__(self, code: ErrorCode | None, match: str) -> None:
        self.code = code
        self.match = match
        self.error: OpkitError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        __tracebackhide__ = True  # pytest then points at the caller
        wanted = "a failure" if self.code is None else f"a failure with {_text(self.code)}"
        if error is None:
            raise AssertionError(f"expected {wanted}, but the block succeeded.")
        if not isinstance(error, OpkitError):
            return False  # a crash or a typo is no refusal, and must not pass for one
        if self.code not in (None, error.code):
            raise AssertionError(f"expected {wanted}, found {_text(error.code)}:\n{error}")
        if self.match not in str(error):
            raise AssertionError(f"expected {self.match!r} in the message, found:\n{error}")
        self.error = error
        return True

    def __repr__(self) -> str:
        if self.error is None:
            return "<no failure yet>"
        return f"{_text(self.error.code)}: {self.error}"


def expect_failure(code: ErrorCode | str | None = None, *, match: str = "") -> ExpectedFailure:
    """`with expect_failure("InvalidArgument"):` passes if the block raises such an opkit error.

    With no `code`, any will do. `match` is plain text that the message must contain.
    """
    failures = {member.name: member for member in ErrorCode if member is not ErrorCode.Ok}
    for name, member in failures.items():
        if code in (name, member):
            return ExpectedFailure(member, match)
    if code is not None:
        raise InvalidValueError(
            f"'code' must be an ok.ErrorCode other than Ok, or its name; found {code!r}."
            + did_you_mean(code, failures)
        )
    return ExpectedFailure(None, match)


def _text(code: ErrorCode) -> str:
    return f"{code.name} (0x{code:02x})"


@dataclass(frozen=True)
class SupportedFeatures:
    """ExecuTorch's flags, and `compiled`. Make one to describe a library of your own."""

    library: str
    _: KW_ONLY
    is_aten: bool = False  # the kernels are PyTorch's
    output_resize: bool = False  # even a static `out` is resized to fit
    dtype_double: bool = True  # every floating operator takes float64
    compiled: bool = False  # generated C++ runs, for the operators and sizes that use it

    def require(self, flag: str, value: bool = True) -> None:
        """Skip the running test, under pytest or unittest, unless `flag` has that value."""
        flags = [field.name for field in fields(self)[1:]]
        if flag not in flags:
            raise InvalidValueError(
                f"'flag' must be one of {', '.join(flags)}; found {flag!r}."
                + did_you_mean(flag, flags)
            )
        if getattr(self, flag) != value:
            raise SkipTest(f"needs {flag}={value}, which the {self.library} library does not have")


def supported_features(library: str | None = None) -> SupportedFeatures:
    """The flags of one of opkit's CPU libraries; by default, of the one in use on this thread."""
    name = libraries.current_library() if library is None else library
    with libraries.kernel_library(name):
        chosen, _ = libraries.choose(libraries.WORTH_COMPILING)
    return SupportedFeatures(name, compiled=chosen == "optimized")
