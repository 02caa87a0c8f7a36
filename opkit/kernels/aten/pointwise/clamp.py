"""maximum, minimum, clamp and hardtanh. A NaN in any operand gives NaN.

`fmax` and `fmin` are the exception: they choose the number.
"""

from typing import TypeAlias

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, int64, uint8
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import PROMOTE, DtypeRule, composite, known, pointwise, same
from opkit.kernels.aten import Scalar, function_only, library
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.typed import aten

Bound: TypeAlias = TensorDescriptor | Scalar | None  # as a rule sees `min` or `max`


# Of 0 and -0 these keep the first. Which one np.maximum keeps depends on the processor.
def _larger(a: Array, b: Array) -> Array:
    return np.where((a < b) | (b != b), b, a)


def _smaller(a: Array, b: Array) -> Array:
    return np.where((b < a) | (b != b), b, a)


def _extremum_gradient(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    """The chosen operand gets the whole gradient, and equal operands get half each."""
    return aten.where.self(loses, 0, aten.where.self(ties, grad / 2, grad))


pointwise(
    library,
    "maximum(Tensor self, Tensor other) -> Tensor",
    PROMOTE,
    numpy=_larger,
    c="ok::maximum(self, other)",
    in_place=False,
    grad={
        "self": lambda grad, self, other: _extremum_gradient(grad, self < other, self == other),
        "other": lambda grad, self, other: _extremum_gradient(grad, self > other, self == other),
    },
)
pointwise(
    library,
    "minimum(Tensor self, Tensor other) -> Tensor",
    PROMOTE,
    numpy=_smaller,
    c="ok::minimum(self, other)",
    in_place=False,
    grad={
        "self": lambda grad, self, other: _extremum_gradient(grad, self > other, self == other),
        "other": lambda grad, self, other: _extremum_gradient(grad, self < other, self == other),
    },
)


@composite(library, "fmax(Tensor self, Tensor other) -> Tensor", out_dtype="castable")
def fmax(self: Tensor, other: Tensor) -> Tensor:
    return aten.where.self((self >= other) | (other != other), self, other)


@composite(library, "fmin(Tensor self, Tensor other) -> Tensor", out_dtype="castable")
def fmin(self: Tensor, other: Tensor) -> Tensor:
    return aten.where.self((self <= other) | (other != other), self, other)


def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    """The upper bound comes last, so it wins where the bounds cross."""
    x = x if low is None else _larger(x, low)
    return x if high is None else _smaller(x, high)


def _clamp_in_c(min: Bound, max: Bound) -> str:
    raised = "self" if min is None else "ok::maximum(self, min)"
    return raised if max is None else f"ok::minimum({raised}, max)"


def _clamp_rule(min: Bound, max: Bound) -> DtypeRule:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise InvalidValueError("'min' and 'max' are both None; give at least one of them.")
    if len(bounds) == 1 and isinstance(bounds[0], TensorDescriptor):
        return PROMOTE  # this is `maximum` or `minimum`, which take bool too
    return DtypeRule(NUMBERS, operands=("self", "min", "max"))


def _check_bounds(min: Scalar | None, max: Scalar | None, result: TensorDescriptor) -> None:
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    if not any(isinstance(bound, float) and np.isnan(bound) for bound in bounds.values()):
        for name, bound in bounds.items():
            require_fits(bound, result.dtype, name)


def _inside_gradient(
    grad: Tensor, self: Tensor, min: Tensor | Scalar | None, max: Tensor | Scalar | None
) -> Tensor:
    grad = grad if min is None else aten.where.self(self >= min, grad, 0)
    return grad if max is None else aten.where.self(self <= max, grad, 0)


def _min_gradient(grad: Tensor, self: Tensor, min: Tensor, max: Tensor | None) -> Tensor:
    return aten.where.self(self < min if max is None else (self < min) & (min < max), grad, 0)


def _max_gradient(grad: Tensor, self: Tensor, min: Tensor | None, max: Tensor) -> Tensor:
    return aten.where.self(self > max if min is None else (self > max) | (max < min), grad, 0)


pointwise(
    library,
    "clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor",
    _clamp_rule,
    numpy=_clamp,
    c=_clamp_in_c,
    check=_check_bounds,
    out_dtype="exact",
    grad=as_stored(self=_inside_gradient),
)
pointwise(
    library,
    "clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor",
    _clamp_rule,
    numpy=_clamp,
    c=_clamp_in_c,
    out="Tensor_out",
    grad=as_stored(self=_inside_gradient, min=_min_gradient, max=_max_gradient),
)


def _clamp_one_side(
    self: Tensor, min: Tensor | Scalar | None = None, max: Tensor | Scalar | None = None
) -> Tensor:
    return aten.clamp(self, min, max)


for _side in ("min", "max"):
    _schema = f"clamp_{_side}(Tensor self, Scalar {_side}) -> Tensor"
    composite(library, _schema, in_place=True)(_clamp_one_side)
    _schema = f"clamp_{_side}.Tensor(Tensor self, Tensor {_side}) -> Tensor"
    composite(library, _schema, out="Tensor_out", out_dtype="castable", in_place=True)(
        _clamp_one_side
    )


def _check_limits(min_val: Scalar, max_val: Scalar, result: TensorDescriptor) -> None:
    """Unlike `clamp`, it does not promote: for integers, a limit loses its fraction."""
    if result.dtype in FLOATS and (min_val != min_val or max_val != max_val):
        return
    for name, limit in (("min_val", min_val), ("max_val", max_val)):
        if result.dtype not in FLOATS and isinstance(limit, float):
            require_fits(limit, int64, name)
            limit = int(limit)
        if result.dtype == uint8 and known(limit < 0):
            raise InvalidValueError(f"'{name}' is {limit}, but uint8 has no negative values.")
        require_fits(limit, result.dtype, name)


pointwise(
    library,
    "hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
    same(NUMBERS),
    numpy=_clamp,
    c="ok::minimum(ok::maximum(self, min_val), max_val)",
    check=_check_limits,
    out_dtype="exact",
    grad={
        "self": lambda grad, self, min_val, max_val: aten.where.self(
            (self > min_val) & (self < max_val), grad, 0
        )
    },
)


function_only("hardtanh hardtanh_")
