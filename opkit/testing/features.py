"""What a kernel library can do, so that one test suite serves several and skips the rest."""

from dataclasses import KW_ONLY, dataclass, fields
from unittest import SkipTest

from opkit.core.errors import InvalidValueError, did_you_mean
from opkit.kernels import libraries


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
