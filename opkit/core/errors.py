"""The errors that all layers share. Each is also the built-in that a Python user would catch."""

import difflib
from collections.abc import Iterable
from enum import IntEnum
from typing import Self


class ErrorCode(IntEnum):
    """ExecuTorch's error codes. Its kernels store one in a context; opkit's errors carry one."""

    Ok = 0x00
    Internal = 0x01
    InvalidState = 0x02
    EndOfMethod = 0x03
    AlreadyLoaded = 0x04
    NotSupported = 0x10
    NotImplemented = 0x11
    InvalidArgument = 0x12
    InvalidType = 0x13
    OperatorMissing = 0x14
    RegistrationExceedingMaxKernels = 0x15
    RegistrationAlreadyRegistered = 0x16
    NotFound = 0x20
    MemoryAllocationFailed = 0x21
    AccessFailed = 0x22
    InvalidProgram = 0x23
    InvalidExternalData = 0x24
    OutOfResources = 0x25
    DelegateInvalidCompatibility = 0x30
    DelegateMemoryAllocationFailed = 0x31
    DelegateInvalidHandle = 0x32


class OpkitError(Exception):
    """The base of all opkit errors. `code` is what ExecuTorch would report."""

    code = ErrorCode.InvalidArgument

    def __init__(self, message: str, code: ErrorCode | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    def within(self, place: str) -> Self:
        """Put the operator or node in front, so that inner code need not know who called it."""
        self.args = (f"{place}: {self}",)
        return self


class ArgumentError(OpkitError, TypeError):
    """An argument is missing, unexpected or of the wrong type."""


class DTypeError(OpkitError, TypeError):
    """A dtype is unknown, or not one that the operator takes."""


class InvalidValueError(OpkitError, ValueError):
    """An argument has the right type but a value that cannot work."""


class ShapeError(OpkitError, ValueError):
    """Lengths, strides or layouts do not fit together."""


class UndecidedError(ShapeError):
    """The answer depends on sizes or values that are not known yet."""


class IndexingError(OpkitError, IndexError):
    """An index or an axis is out of range."""


class ZeroDivisorError(OpkitError, ZeroDivisionError):
    """An integer is divided by 0."""


class DeviceError(OpkitError, RuntimeError):
    """A device is unknown, holds no data, or is mixed with another."""


class AllocationError(OpkitError, MemoryError):
    """A device has too little memory."""

    code = ErrorCode.MemoryAllocationFailed


class ExportError(OpkitError, BufferError):
    """Memory cannot be shared through DLPack, which prescribes BufferError for that."""

    code = ErrorCode.NotSupported


class SchemaError(OpkitError, ValueError):
    """A schema does not parse, or a kernel does not match it."""


class RegistrationError(OpkitError, RuntimeError):
    """A registration clashes with another, or is gone."""

    code = ErrorCode.InvalidState


class UnknownOperatorError(OpkitError, AttributeError):
    """No operator or overload has that name."""

    code = ErrorCode.OperatorMissing


class UnsupportedError(OpkitError, NotImplementedError):
    """The request is valid, but opkit has no kernel or rule for it."""

    code = ErrorCode.NotSupported


class CompileError(OpkitError, RuntimeError):
    """The compiler refused a kernel's source."""

    code = ErrorCode.Internal


class GraphError(OpkitError, ValueError):
    """A graph or a model is malformed or unreadable."""

    code = ErrorCode.InvalidProgram


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, with a space in front, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def why_not_written(error: OSError) -> str:
    """The cause, for a message. Windows replaces no open file, and says only "Access is denied"."""
    cause = error.strerror or str(error)
    if getattr(error, "winerror", None) in (5, 32):  # ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION
        return f"{cause.rstrip('.')}. If another program has it open, close it there first"
    return cause
