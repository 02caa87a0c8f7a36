"""Random floats in the shape of a tensor: uniform, normal, exponential and Bernoulli."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import broadcast
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.copy.copy import FORMAT, OPTIONS, require_broadcasts_to, same_shape
from opkit.kernels.aten.random.random import rand, randn
from opkit.kernels.generator import generator
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.typed import aten

GENERATOR = "Generator? generator=None"
RANDOM = (Tag.nondeterministic_seeded,)


def no_generator(given: object) -> None:
    if given is not None:
        raise UnsupportedError(
            "opkit has one generator, so 'generator' must be None.\nSeed it with ok.manual_seed."
        )


def drawn_like(
    name: str, arguments: str, dtype: DtypeRule, shape: Callable[..., Shape] = same_shape
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Define a random factory whose shape, dtype, device and memory order follow `self`."""
    return general(
        library,
        f"{name}(Tensor self{arguments}, *, {OPTIONS}, {FORMAT}) -> Tensor",
        dtype,
        shape,
        order=lambda self, memory_format: requested_order(self, memory_format),
        out=None,
        crosses_devices=True,
        grad={},
        tags=RANDOM,
    )


drawn_like("rand_like", "", same(FLOATS))(rand)
drawn_like("randn_like", "", same(FLOATS))(randn)


def _same_shape(self: TensorDescriptor, generator: object) -> Shape:
    no_generator(generator)
    return self.lens


_random = partial(general, library, grad={}, tags=RANDOM)
_refilling = partial(_random, order=lambda self: requested_order(self, "preserve"), in_place=True)


@_refilling(
    f"uniform(Tensor self, float from=0., float to=1., *, {GENERATOR}) -> Tensor",
    same(FLOATS),
    _same_shape,
)
def uniform(from_: float, to: float, result: ConcreteDescriptor) -> Array:
    if not (from_ <= to and math.isfinite(to - from_)):
        raise InvalidValueError(f"'from' and 'to' must be finite and rise, found {from_} and {to}.")
    for name, bound in (("from", from_), ("to", to)):
        require_fits(bound, result.dtype, name)
    values = dtypes.cast(np.asarray(generator().uniform(from_, to, result.lens)), result.dtype)
    low, high = dtypes.cast(np.array([from_, to]), result.dtype)
    return np.where(values == high, low, values)  # rounding can reach `to`, which is left out


@_refilling(
    f"exponential(Tensor self, float lambd=1., *, {GENERATOR}) -> Tensor", same(FLOATS), _same_shape
)
def exponential(lambd: float, result: ConcreteDescriptor) -> Array:
    if not lambd > 0:
        raise InvalidValueError(f"'lambd' must be positive, found {lambd}.")
    return generator().standard_exponential(result.lens) / lambd


def _normal_shape(
    mean: object, std: object, generator: object, size: list[Dim] | None = None
) -> Shape:
    no_generator(generator)
    shapes = [each.lens for each in (mean, std) if isinstance(each, TensorDescriptor)]
    return broadcast(*shapes) if size is None else tuple(size)


def normal(mean: Array | float, std: Array | float, result: ConcreteDescriptor) -> Array:
    if not np.all(np.greater_equal(std, 0)):
        raise InvalidValueError(f"'std' must be 0 or more, found {np.min(std)}.")
    return mean + std * generator().standard_normal(result.lens, dtypes.widened(result.dtype))


for _overload, _arguments in (
    ("Tensor_float", "Tensor mean, float std=1."),
    ("float_Tensor", "float mean, Tensor std"),
    ("Tensor_Tensor", "Tensor mean, Tensor std"),
):
    _random(
        f"normal.{_overload}({_arguments}, *, {GENERATOR}) -> Tensor",
        same(FLOATS, operands=("std" if _overload == "float_Tensor" else "mean",)),
        _normal_shape,
        out=f"{_overload}_out",
        out_dtype="castable",
    )(normal)

_SIZED = f"float mean, float std, SymInt[] size, *, {GENERATOR}"
_random(
    f"normal.float_float({_SIZED}, {OPTIONS}) -> Tensor",
    DtypeRule(FLOATS),
    _normal_shape,
    out=f"normal.float_float_out({_SIZED}, Tensor(a!) out) -> Tensor(a!)",
    out_dtype="accumulator",
)(normal)

_NORMAL = f"float mean=0., float std=1., *, {GENERATOR}"


@composite(
    library,
    f"normal_functional(Tensor self, {_NORMAL}) -> Tensor",
    out=None,
    in_place=f"normal_(Tensor(a!) self, {_NORMAL}) -> Tensor(a!)",
    tags=RANDOM,
)
def normal_like(self: Tensor, mean: float, std: float, generator: object) -> Tensor:
    return aten.normal(
        mean, std, self.shape, generator=generator, dtype=self.dtype, device=self.device
    )


def _coins_shape(self: TensorDescriptor, p: TensorDescriptor, generator: object) -> Shape:
    require_broadcasts_to(p.lens, self.lens, "p")
    return _same_shape(self, generator)


@composite(
    library, f"bernoulli(Tensor self, *, {GENERATOR}) -> Tensor", out_dtype=dtypes.REAL, tags=RANDOM
)
def bernoulli(self: Tensor, generator: object) -> Tensor:
    return aten.contiguous(aten.bernoulli.Tensor(self, self, generator=generator))


@_refilling(
    f"bernoulli.Tensor(Tensor self, Tensor p, *, {GENERATOR}) -> Tensor",
    DtypeRule(fixed={"p": FLOATS}),
    _coins_shape,
    out="Tensor_out",
)
def coins(p: Array, result: ConcreteDescriptor) -> Array:
    """1 with the probability `p`, and otherwise 0."""
    if (wrong := p[~((p >= 0) & (p <= 1))]).size:
        raise InvalidValueError(f"a probability must be from 0 to 1, found {wrong[0]}.")
    return np.less(generator().random(result.lens), p)


@composite(
    library,
    f"bernoulli.p(Tensor self, float p, *, {GENERATOR}) -> Tensor",
    out=None,
    in_place=f"bernoulli_.float(Tensor(a!) self, float p=0.5, *, {GENERATOR}) -> Tensor(a!)",
    tags=RANDOM,
)
def equal_coins(self: Tensor, p: float, generator: object) -> Tensor:
    chance = aten.new_full(self, [], p, dtype=dtypes.float64)
    return aten.bernoulli.Tensor(self, chance, generator=generator)


function_only("exponential normal_functional rand_like randn_like uniform")
