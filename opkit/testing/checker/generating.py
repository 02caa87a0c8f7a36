"""First calls, made up from a schema. The operator itself says which of them make sense."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array, DType
from opkit.dispatch.schema import Argument, Type
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.subjects import names_an_axis
from opkit.testing.checker.trial import Trial

# Unequal lengths first, since they hide no mix-up of axes. Square ones suit products.
SHAPES = ((2, 3, 5), (3, 5), (4, 4), (2, 4, 4), (2, 2, 4, 4), (6,), (2, 2, 2, 4, 4))
_LONGEST_SHUFFLE = 8191
_FIRST_DTYPES = (dtypes.float32, dtypes.int64, dtypes.bool_, dtypes.float64, dtypes.int32)
_PLAIN: dict[str, Any] = {"float": 2.5, "Scalar": 2, "bool": False, "Layout": "strided"}
_PLAIN |= {"ScalarType": dtypes.float32, "MemoryFormat": "contiguous", "str": "", "SymFloat": 2.5}


def holds_indices(name: str) -> bool:
    return bool(re.search(r"index|indices|idx|^ids$|_ids$", name))


def values(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Small numbers of both signs, away from 0, and all different as far as the dtype allows."""
    size = math.prod(shape)
    if dtype == dtypes.bool_:
        return np.asarray(_coins(rng, size) == 0).reshape(shape)
    if dtype in dtypes.FLOATS:
        step = 2.0 ** -np.ceil(np.log2(max(size, 8) / 2))  # a power of 2 keeps the digits few
        sizes = 0.25 + step * _different(rng, size, int(2.5 / step)) + step / 2
    else:
        sizes = 1 + _different(rng, size, max(size, 9)) % 9
    signs = 1 if dtype == dtypes.uint8 else 1 - 2 * _coins(rng, size)
    return np.asarray(sizes * signs).astype(dtype).reshape(shape)


def _coins(rng: np.random.Generator, size: int) -> Array:
    """0s and 1s. Of a few, just half are each."""
    return rng.permutation(size) % 2 if size <= _LONGEST_SHUFFLE else rng.integers(0, 2, size)


def _different(rng: np.random.Generator, size: int, below: int) -> Array:
    """That many different ints from 0 up. A long shuffle is slow, so many come in shuffled runs."""
    if size <= _LONGEST_SHUFFLE:
        return rng.permutation(below)[:size]
    runs = -(-below // _LONGEST_SHUFFLE)
    numbers = (rng.permutation(runs)[:, None] + rng.permutation(_LONGEST_SHUFFLE) * runs).ravel()
    return numbers[numbers < below][:size]


def first_calls(trial: Trial) -> Iterator[Case]:
    """Guesses, the most ordinary first."""
    choices = trial.options.dtypes or _FIRST_DTYPES
    ordered = sorted(choices, key=lambda d: (*_FIRST_DTYPES, d).index(d))
    for dtype, number, shape in itertools.product(ordered, (2, 1), SHAPES):
        args = {a.name: _argument(trial, a, shape, dtype, number) for a in trial.subject.inputs}
        yield from with_outs(trial, Case(args))


def with_outs(trial: Trial, case: Case) -> Iterator[Case]:
    """With no functional overload to tell what `out` must be, the usual choices."""
    subject = trial.subject
    missing = [name for name in subject.outs if name not in case.args]
    if subject.functional or not missing:
        yield case
        return
    first = next((array for _, array in case.arrays()), np.zeros((2, 3), np.float32))
    shapes = dict.fromkeys([first.shape, first.shape[:-1], (), (0,)])
    for shape, dtype in itertools.product(shapes, (first.dtype, dtypes.bool_, dtypes.int64)):
        out = np.zeros(shape, dtype)
        outs = {n: [out] if subject.types[n].kind == "List" else out for n in missing}
        yield Case({**case.args, **outs})


def _argument(
    trial: Trial, argument: Argument, shape: tuple[int, ...], dtype: DType, number: int
) -> Any:
    name = argument.name

    def made(type_: Type) -> Any:
        if type_.kind == "Optional":
            return made(type_.items[0]) if type_.leaf.kind == "Tensor" else None
        if type_.kind == "List":
            if type_.leaf.kind in ("int", "SymInt") and names_an_axis(name):
                return [0] if number == 1 else [len(shape) - 1]
            if name in ("size", "shape", "normalized_shape") and number == 2:
                return list(shape[-1:] if name == "normalized_shape" else shape)
            return [made(type_.items[0]) for _ in range(type_.length or 2)]
        if type_.kind in ("int", "SymInt"):
            return (0 if name.endswith("0") else len(shape) - 1) if names_an_axis(name) else number
        if type_.kind == "Tensor" and holds_indices(name):
            return trial.rng.integers(0, 2, shape)
        if type_.kind == "Tensor":
            is_mask = re.search(r"mask|^cond", name)
            return values(trial.rng, shape, dtypes.bool_ if is_mask else dtype)
        if type_.kind == "float" and number == 1:
            return 0.5
        return {} if type_.kind == "Dict" else _PLAIN.get(type_.kind)

    if argument.default_text is None:
        return made(argument.type)
    # Some operators need one of their optional arguments, as clamp needs a bound.
    is_wanted = number == 1 and argument.type.leaf.kind in ("Tensor", "Scalar")
    return made(argument.type.leaf) if is_wanted and argument.default is None else argument.default


def data_arguments(trial: Trial, case: Case) -> frozenset[str]:
    """The tensors that hold the numbers to compute with: those whose dtype may be varied."""
    arrays = [pair for pair in case.arrays() if is_float(pair[1]) or not holds_indices(pair[0])]
    inputs = [array for name, array in arrays if name not in trial.subject.outs]
    if not inputs:
        return frozenset()
    main = max(inputs, key=lambda array: (is_float(array), array.dtype != dtypes.bool_)).dtype
    return frozenset(name for name, array in arrays if array.dtype == main)
