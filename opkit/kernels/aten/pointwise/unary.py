"""Pointwise operators of one tensor.

NumPy's float32 exp, log and tanh miss the last bit or two, and differently on each processor.
So the portable kernels work in float64, and the result is rounded when it is stored.
"""

import math

import ml_dtypes
import numpy as np

from opkit.core.dtypes import FLOATS, INTEGERS, NUMBERS, Array, bool_, float64, int8
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, TO_BOOL, composite, pointwise, same
from opkit.kernels.aten import library
from opkit.kernels.aten.pointwise.arithmetic import flat_gradient
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import as_stored, wide
from opkit.kernels.typed import aten

pointwise(
    library,
    "exp(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda x: np.exp(x.astype(float64)),
    c="ok::exp(self)",
    grad={"self": lambda grad, result: grad * result},
)
pointwise(
    library,
    "log(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda x: np.log(x, dtype=float64),
    c="ok::log(self)",
    grad={"self": lambda grad, self: grad / self},
)
pointwise(
    library,
    "sqrt(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=np.sqrt,
    c="ok::sqrt(self)",
    grad={"self": lambda grad, result: grad / (2 * result)},
)
pointwise(
    library,
    "rsqrt(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda x: 1 / np.sqrt(x),
    c="1 / ok::sqrt(self)",
    grad={"self": lambda grad, result: -0.5 * grad * result**3},
)
pointwise(
    library,
    "reciprocal(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=np.reciprocal,
    c="1 / self",
    grad={"self": lambda grad, result: -grad * (result * result)},
)


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), rearranged so that exp does not overflow where the result is subnormal."""
    small = np.exp(-np.abs(x), dtype=float64)
    result: Array = np.where(x < 0, small, 1) / (1 + small)
    return result


pointwise(
    library,
    "sigmoid(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=sigmoid,
    c="ok::sigmoid(self)",
    grad={"self": lambda grad, result: grad * (1 - result) * result},
)
pointwise(
    library,
    "tanh(Tensor self) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda x: np.tanh(x, dtype=float64),
    c="ok::tanh(self)",
    grad={"self": lambda grad, result: grad * (1 - result * result)},
)
pointwise(
    library,
    "neg(Tensor self) -> Tensor",
    same(NUMBERS),
    numpy=np.negative,
    c="-self",
    out_dtype="exact",
    grad={"self": lambda grad: -grad},
)
pointwise(
    library,
    "abs(Tensor self) -> Tensor",
    same(NUMBERS),
    numpy=np.abs,
    c="ok::abs(self)",
    out_dtype="exact",
    grad={"self": lambda grad, self: grad * aten.sign(self)},
)
pointwise(
    library,
    "sign(Tensor self) -> Tensor",
    same(),
    numpy=lambda x: np.subtract(x > 0, x < 0, dtype=int8),  # 0 for NaN, unlike np.sign
    c="T((self > 0) - (self < 0))",
    out_dtype="exact",
    grad={"self": flat_gradient},
)
pointwise(
    library,
    "_conj_physical(Tensor self) -> Tensor",
    same(),
    numpy=lambda x: x,  # a real number is its own conjugate
    c="self",
    out_dtype="exact",
    in_place=False,
    grad={"self": lambda grad: grad},
)
pointwise(
    library,
    "relu(Tensor self) -> Tensor",
    same(NUMBERS),
    numpy=lambda x: np.where(x < 0, 0, x),
    c="self < 0 ? T(0) : self",  # not `self > 0 ? self : 0`, which would turn NaN into 0
    out_dtype="exact",
    grad=as_stored(self=lambda grad, result: aten.where.self(result <= 0, 0, grad)),
)
pointwise(
    library,
    "bitwise_not(Tensor self) -> Tensor",
    same((bool_, *INTEGERS)),
    numpy=np.invert,
    c="self ^ T(-1)",  # not `~self`, which is nonzero for both bools
    out_dtype="exact",
)
pointwise(
    library,
    "isinf(Tensor self) -> Tensor",
    TO_BOOL,
    numpy=np.isinf,
    c="ok::isinf(self)",
    out_dtype="exact",
    in_place=False,
)
pointwise(
    library,
    "isnan(Tensor self) -> Tensor",
    TO_BOOL,
    numpy=np.isnan,
    c="self != self",
    out_dtype="exact",
    in_place=False,
)


composite(library, "isposinf(Tensor self) -> Tensor")(lambda self: self == math.inf)
composite(library, "isneginf(Tensor self) -> Tensor")(lambda self: self == -math.inf)


@composite(library, "isfinite(Tensor self) -> Tensor", out=None)
def isfinite(self: Tensor) -> Tensor:
    return abs(self) < math.inf if self.dtype in FLOATS else aten.ones_like(self, dtype=bool_)


@composite(library, "signbit(Tensor self) -> Tensor")
def signbit(self: Tensor) -> Tensor:
    """Unlike `self < 0`, it is True for -0."""
    return (aten.copysign.Tensor(1, self) if self.dtype in FLOATS else self) < 0


@composite(
    library,
    "nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
    in_place=True,
)
def nan_to_num(
    self: Tensor, nan: float | None, posinf: float | None, neginf: float | None
) -> Tensor:
    if self.dtype not in FLOATS:
        return aten.clone(self)
    most = float(ml_dtypes.finfo(self.dtype).max)
    found = aten.where.self(self != self, 0.0 if nan is None else nan, self)
    found = aten.where.self(self == math.inf, most if posinf is None else posinf, found)
    return aten.where.self(self == -math.inf, -most if neginf is None else neginf, found)


# `round` takes halves to the even neighbour. Integers are whole already.
_TO_WHOLE = {"ceil": np.ceil, "floor": np.floor, "round": np.rint, "trunc": np.trunc}
for _name, _numpy in _TO_WHOLE.items():
    pointwise(
        library,
        f"{_name}(Tensor self) -> Tensor",
        same(NUMBERS),
        numpy=lambda x, to_whole=_numpy: to_whole(x) if x.dtype in FLOATS else x,
        c=f"ok::{_name}(self)",
        out_dtype="exact",
        grad={"self": flat_gradient},
    )


@composite(
    library,
    "round.decimals(Tensor self, *, int decimals) -> Tensor",
    out="decimals_out",
    in_place=True,
)
def round_to_decimals(self: Tensor, decimals: int) -> Tensor:
    if decimals == 0:
        return aten.round(self)
    require_dtype(FLOATS, self=self)
    scale = float(f"1e{abs(decimals)}")  # where `10.0 ** n` would raise, this is infinite
    if decimals < 0:
        return (aten.round(wide(self) / scale) * scale).to(self.dtype)
    return (aten.round(wide(self) * scale) / scale).to(self.dtype)


@composite(library, "frac(Tensor self) -> Tensor", in_place=True)
def frac(self: Tensor) -> Tensor:
    require_dtype(FLOATS, self=self)
    return self - aten.trunc(self)
