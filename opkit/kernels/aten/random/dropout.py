"""Dropout as models call it. Where nothing is dropped, the result is the input itself."""

from collections.abc import Callable

from opkit.core.conditions import known, require
from opkit.core.dtypes import FLOATS, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite
from opkit.kernels.aten import function_only, library
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten


def _of_elements(input: Tensor, p: float) -> Tensor:
    return aten.native_dropout(input, p, True)[0]


def _of_channels(input: Tensor, p: float) -> Tensor:
    """One draw decides for a whole channel of a sample."""
    require_dtype(FLOATS, input=input)
    require(input.ndim >= 2, f"'input' needs the axes N and C, found shape {input.shape}.")
    shape = [*input.shape[:2], *[1] * (input.ndim - 2)]
    ones = aten.ones(shape, dtype=widened(input.dtype), device=input.device)
    return (input * _of_elements(ones, p)).to(input.dtype)


def _define(name: str, drop: Callable[[Tensor, float], Tensor]) -> None:
    @composite(
        library,
        f"{name}(Tensor input, float p, bool train) -> Tensor",
        out=None,
        in_place=f"{name}_(Tensor(a!) self, float p, bool train) -> Tensor(a!)",
        tags=[Tag.nondeterministic_seeded, Tag.maybe_aliasing_or_mutating],
    )
    def dropout(input: Tensor, p: float, train: bool) -> Tensor:
        if not 0 <= p <= 1:
            raise InvalidValueError(f"'p' is a probability, so it must be from 0 to 1; found {p}.")
        if not train or p == 0 or known(input.descriptor.numel == 0):
            return input
        return drop(input, p)


_define("dropout", _of_elements)
_define("feature_dropout", _of_channels)


function_only("dropout_ feature_dropout_")
