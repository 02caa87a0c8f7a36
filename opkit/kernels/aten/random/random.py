"""Random operators. A seed fixes what they draw, but the numbers are not PyTorch's."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, REAL, Array, bool_
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import library
from opkit.kernels.generator import generator
from opkit.kernels.patterns.ordering import requested_order


def _sampler(name: str) -> Callable[[Any], Any]:
    return general(
        library,
        f"{name}(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None) -> Tensor",
        DtypeRule(FLOATS),
        lambda size: size,
        out=f"{name}.out(SymInt[] size, *, Tensor(a!) out) -> Tensor(a!)",
        out_dtype="accumulator",
        tags=[Tag.nondeterministic_seeded],
    )


@_sampler("rand")
def rand(result: Any) -> Any:
    wide: Any = dtypes.widened(result.dtype)
    values = generator().random(result.lens, wide)
    if wide == result.dtype:
        return values
    # Rounding to the nearest 16-bit float would turn 0.9999 into 1, so extra bits are cut off.
    steps = 2 ** (ml_dtypes.finfo(result.dtype).nmant + 1)
    return np.floor(values * steps) / steps


@_sampler("randn")
def randn(result: Any) -> Any:
    wide: Any = dtypes.widened(result.dtype)
    return generator().standard_normal(result.lens, wide)


def _drops(train: bool | None) -> bool:
    return train is not False  # None means training


def _scale(p: float) -> float:
    """What makes up for the dropped elements, so that the expected value stays."""
    return 0.0 if p == 1 else 1 / (1 - p)


def _dropout_shapes(input: TensorDescriptor, p: float, train: bool | None) -> list[Shape]:
    if _drops(train) and not 0 <= p <= 1:
        raise InvalidValueError(f"'p' is a probability, so it must be from 0 to 1; found {p}.")
    return [input.lens, input.lens]


def _dropout_gradient(grad: Any, result1: Tensor, p: float, train: bool | None) -> Any:
    return grad[0] * result1 * _scale(p) if _drops(train) else grad[0]


@general(
    library,
    "native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)",
    lambda train: same(FLOATS if _drops(train) else REAL, results=(None, bool_)),
    _dropout_shapes,
    order=lambda input: requested_order(input, "preserve"),
    grad={"input": _dropout_gradient},
    tags=[Tag.nondeterministic_seeded],
)
def dropout(input: Array, p: float, train: bool | None) -> tuple[Any, Any]:
    """Returns the output, and the mask of what was kept."""
    if not _drops(train):
        return input, np.ones(input.shape, bool)
    kept = generator().random(input.shape) >= p
    return input * kept * _scale(p), kept  # a product, so a dropped NaN is still NaN
