"""Random integers: from a range, as a permutation, or as indices drawn by their weights."""

import ml_dtypes
import numpy as np

from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, bool_, float64, int64
from opkit.core.errors import InvalidValueError
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.factories.factories import INT64_OPTIONS, factory
from opkit.kernels.aten.random.distributions import GENERATOR, RANDOM, drawn_like, no_generator
from opkit.kernels.generator import generator


def _require_range(dtype: DType, low: Dim, high: Dim) -> None:
    if known(low >= high):
        raise InvalidValueError(f"'low' must be less than 'high', found {low} and {high}.")
    if dtype in FLOATS:  # beyond this, it skips some integers
        most = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if known(low < least) or known(high - 1 > most):
        raise InvalidValueError(
            f"{dtype} holds the integers from {least} to {most}, not all from {low} to {high - 1}."
        )


def _range_shape(size: list[Dim], high: Dim, dtype: DType | None, low: Dim = 0) -> Shape:
    _require_range(int64 if dtype is None else dtype, low, high)
    return tuple(size)


def _like_shape(self: TensorDescriptor, high: Dim, dtype: DType | None, low: Dim = 0) -> Shape:
    return _range_shape(list(self.lens), high, self.dtype if dtype is None else dtype, low)


def randint(result: ConcreteDescriptor, high: int, low: int = 0) -> Array:
    """From `low` up to, but not including, `high`."""
    return np.asarray(generator().integers(int(low), int(high), result.lens))


_INTEGERS = DtypeRule(operands=("high",))  # an int, so int64 unless the call names a dtype
for _name, _like, _out, _range in (
    ("randint", "randint_like", "out", "SymInt high"),
    ("randint.low", "randint_like.low_dtype", "low_out", "SymInt low, SymInt high"),
):
    factory(
        _name,
        f"{_range}, SymInt[] size",
        out=_out,
        dtype=_INTEGERS,
        shape=_range_shape,
        options=INT64_OPTIONS,
        tags=RANDOM,
    )(randint)
    drawn_like(_like, f", {_range}", DtypeRule(operands=("self",)), _like_shape)(randint)


def _permutation_shape(n: Dim, dtype: DType | None) -> Shape:
    require(n >= 0, f"'n' must not be negative, found {n}.")
    if known(n > 0):
        _require_range(int64 if dtype is None else dtype, 0, n)
    return (n,)


@factory(
    "randperm",
    "SymInt n",
    dtype=DtypeRule(NUMBERS, operands=("n",)),
    shape=_permutation_shape,
    options=INT64_OPTIONS,
    tags=RANDOM,
)
def randperm(n: int) -> Array:
    return generator().permutation(n)


def _samples_shape(
    self: TensorDescriptor, num_samples: Dim, replacement: bool, generator: object
) -> Shape:
    no_generator(generator)
    require(len(self.lens) in (1, 2), f"'self' must have 1 or 2 axes, found shape {self.lens}.")
    require(num_samples > 0, f"'num_samples' must be positive, found {num_samples}.")
    require(
        self.lens[-1] >= (1 if replacement else num_samples),
        f"'self' has {self.lens[-1]} weights in a row, too few to draw {num_samples} from.",
    )
    return (*self.lens[:-1], num_samples)


@general(
    library,
    f"multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, {GENERATOR})"
    " -> Tensor",
    same(FLOATS, results=(int64,)),
    _samples_shape,
    grad={},
    tags=RANDOM,
)
def multinomial(
    self: Array, num_samples: int, replacement: bool, result: ConcreteDescriptor
) -> Array:
    """Indices into each row, each drawn with a chance in proportion to its weight."""
    rows = np.atleast_2d(self).astype(float64)
    if not (np.isfinite(rows) & (rows >= 0)).all() or not rows.any(-1).all():
        raise InvalidValueError(
            "the weights in 'self' must be finite and not negative, and no row may be all 0."
        )
    rows /= rows.max(-1, keepdims=True)
    if replacement:
        draws = generator().random((len(rows), num_samples))
        edges = rows.cumsum(-1)
        picks = [np.searchsorted(e / e[-1], d, "right") for e, d in zip(edges, draws, strict=True)]
        return np.reshape(picks, result.lens)
    # A race: each index waits for a random time whose rate is its weight, and the first ones win.
    times = generator().standard_exponential(rows.shape) / np.abs(rows)
    order = times.argmin(-1) if num_samples == 1 else times.argsort(-1)[:, :num_samples]
    return np.reshape(order, result.lens)


function_only("randint_like")
