"""Checking that a call is refused, and with which of ExecuTorch's error codes."""

from types import TracebackType
from typing import Self

from opkit.core.errors import ErrorCode, InvalidValueError, OpkitError, did_you_mean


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
