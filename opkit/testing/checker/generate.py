"""Generating cases: first calls from a schema, and then variants of a call that is accepted.

The checker does not know which calls are valid. It guesses, and the operator accepts or refuses.
A variant changes one thing, such as a length, a layout or a dtype, so that a failure has one cause.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array, DType
from opkit.dispatch.schema import Argument, Type
from opkit.testing.checker.cases import Case, is_float, repeated
from opkit.testing.checker.harness import Harness
from opkit.testing.checker.op_info import names_an_axis

# Unequal lengths first, since they hide no mix-up of axes. Square ones suit products.
SHAPES = ((2, 3, 5), (3, 5), (4, 4), (2, 4, 4), (2, 2, 4, 4), (6,), (2, 2, 2, 4, 4))
_LONGEST_SHUFFLE = 8191
_FIRST_DTYPES = (dtypes.float32, dtypes.int64, dtypes.bool_, dtypes.float64, dtypes.int32)
_PLAIN: dict[str, object] = {"float": 2.5, "Scalar": 2, "bool": False, "Layout": "strided"}
_PLAIN |= {"ScalarType": dtypes.float32, "MemoryFormat": "contiguous", "str": "", "SymFloat": 2.5}
MOST_ELEMENTS = 20_000
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-4, 20.0, -20.0, np.inf, -np.inf, np.nan)
_OTHER_NUMBERS = {"float": (1.0, 0.5, 2.5), "Scalar": (1, 0.5, 3), "bool": (False, True)}


def holds_indices(name: str) -> bool:
    return bool(re.search(r"index|indices|idx|^ids$|_ids$", name))


def random_values(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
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
    """Random 0s and 1s. In a short array, exactly half are each."""
    return rng.permutation(size) % 2 if size <= _LONGEST_SHUFFLE else rng.integers(0, 2, size)


def _different(rng: np.random.Generator, size: int, below: int) -> Array:
    """That many different ints from 0 up. A long shuffle is slow, so many come in shuffled runs."""
    if size <= _LONGEST_SHUFFLE:
        return rng.permutation(below)[:size]
    runs = -(-below // _LONGEST_SHUFFLE)
    numbers = (rng.permutation(runs)[:, None] + rng.permutation(_LONGEST_SHUFFLE) * runs).ravel()
    return numbers[numbers < below][:size]


def first_calls(harness: Harness) -> Iterator[Case]:
    """Calls that the schema allows, the most ordinary first."""
    choices = harness.options.dtypes or _FIRST_DTYPES
    ordered = sorted(choices, key=lambda d: (*_FIRST_DTYPES, d).index(d))
    for dtype, number, shape in itertools.product(ordered, (2, 1), SHAPES):
        args = {a.name: _argument(harness, a, shape, dtype, number) for a in harness.info.inputs}
        yield from with_outs(harness, Case(args))


def with_outs(harness: Harness, case: Case) -> Iterator[Case]:
    """The call with guesses for `out`, unless a functional overload tells what it must be."""
    info = harness.info
    missing = [name for name in info.outs if name not in case.args]
    if info.functional or not missing:
        yield case
        return
    first = next((array for _, array in case.arrays()), np.zeros((2, 3), np.float32))
    shapes = dict.fromkeys([first.shape, first.shape[:-1], (), (0,)])
    for shape, dtype in itertools.product(shapes, (first.dtype, dtypes.bool_, dtypes.int64)):
        out = np.zeros(shape, dtype)
        outs = {n: [out] if info.types[n].kind == "List" else out for n in missing}
        yield Case({**case.args, **outs})


def _argument(
    harness: Harness, argument: Argument, shape: tuple[int, ...], dtype: DType, number: int
) -> object:
    name = argument.name

    def made(type_: Type) -> object:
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
            return harness.rng.integers(0, 2, shape)
        if type_.kind == "Tensor":
            is_mask = re.search(r"mask|^cond", name)
            return random_values(harness.rng, shape, dtypes.bool_ if is_mask else dtype)
        if type_.kind == "float" and number == 1:
            return 0.5
        return {} if type_.kind == "Dict" else _PLAIN.get(type_.kind)

    if argument.default_text is None:
        return made(argument.type)
    # Some operators need one of their optional arguments, as clamp needs a bound.
    is_wanted = number == 1 and argument.type.leaf.kind in ("Tensor", "Scalar")
    return made(argument.type.leaf) if is_wanted and argument.default is None else argument.default


def data_arguments(harness: Harness, case: Case) -> frozenset[str]:
    """The tensors that hold the numbers to compute with: those whose dtype may be varied."""
    arrays = [pair for pair in case.arrays() if is_float(pair[1]) or not holds_indices(pair[0])]
    inputs = [array for name, array in arrays if name not in harness.info.outs]
    if not inputs:
        return frozenset()
    main = max(inputs, key=lambda array: (is_float(array), array.dtype != dtypes.bool_)).dtype
    return frozenset(name for name, array in arrays if array.dtype == main)


def reshaped(harness: Harness, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Values like those of `array` in another shape. Indices and masks are only repeated."""
    if name not in harness.data:
        return np.resize(array, shape)
    new = random_values(harness.rng, shape, array.dtype)
    if is_float(array) and array.size and array.min() > 0 and array.max() < 1:
        return np.asarray(np.abs(new) / 4).astype(array.dtype)  # they may be probabilities
    return np.asarray(np.abs(new)) if array.size and array.min() >= 0 else new


def resized(harness: Harness, case: Case, old: int, new: int) -> Case:
    """Every axis of length `old` changes at once, so that the arguments still fit together."""
    return with_lengths(harness, case, {old: new})


def with_lengths(harness: Harness, case: Case, lengths: Mapping[int, int]) -> Case:
    """`resized`, for several lengths."""

    def change(name: str, array: Array) -> Array:
        shape = tuple(lengths.get(length, length) for length in array.shape)
        if shape != array.shape:
            array = reshaped(harness, name, array, shape)
        is_index = name not in harness.data and array.dtype in dtypes.INTEGERS and array.size
        for old, new in lengths.items() if is_index else ():
            array = np.asarray(array % new) if 0 < new <= array.max() < old else array
        return array

    return with_sizes(case.changed(change), lengths)


def with_sizes(case: Case, lengths: Mapping[int, int]) -> Case:
    """An argument such as `normalized_shape` has to follow the tensors."""
    for name, value in case.args.items():
        if isinstance(value, list) and re.search(r"shape$|^size$|input_size$", name):
            case = case.given(name, [lengths.get(n, n) if type(n) is int else n for n in value])
    return case


def shaped(harness: Harness, case: Case, shape: tuple[int, ...]) -> Case:
    """Give every tensor this shape. A `dim` that is then out of range becomes -1."""
    for name, value in case.args.items():
        axes = value if isinstance(value, list) else [value]
        is_lacking = any(type(n) is int and not -len(shape) <= n < len(shape) for n in axes)
        if names_an_axis(name) and is_lacking:
            case = case.given(name, [-1] if value is axes else -1)
    return case.changed(lambda name, array: reshaped(harness, name, array, shape))


def size_with(case: Case, lengths: Mapping[int, int]) -> int:
    """What `case.size` would be after resizing."""
    shapes = [[lengths.get(n, n) for n in array.shape] for _, array in case.arrays()]
    return max(map(math.prod, shapes), default=0)


def has_one_shape(harness: Harness, case: Case) -> bool:
    """Whether other ranks are worth trying. An example with several tensors states its ranks."""
    inputs = [array for name, array in case.arrays() if name not in harness.info.outs]
    return bool(inputs) and (harness.is_elementwise or len(inputs) == 1 or not harness.from_example)


def other_shapes(harness: Harness, case: Case) -> Iterator[Case]:
    for length in case.lengths():
        if length > 1:
            yield resized(harness, case, length, 1)
    if has_one_shape(harness, case) and (harness.is_elementwise or not harness.from_example):
        yield from (shaped(harness, case, shape) for shape in ((7,), (3, 2), (2, 3, 1, 2)))
        if not isinstance((harness.functional(case) or harness.run(case)).returned, list):
            # A list of results could have one for each of these elements.
            yield shaped(harness, case, (4099,))


def emptied(harness: Harness, case: Case) -> Iterator[Case]:
    for length in case.lengths():
        empty = resized(harness, case, length, 0)
        # Indices into an empty tensor are out of range, and native code would follow them.
        indices = [
            a for n, a in empty.arrays() if a.dtype in dtypes.INTEGERS and n not in harness.data
        ]
        if not any(array.size for array in indices):
            yield empty


def broadcasts(harness: Harness, case: Case) -> Iterator[Case]:
    """One input of an elementwise call at a time loses an axis, or all of them."""
    names = [name for name, _ in case.arrays() if name not in harness.info.outs]
    for name in names if harness.is_elementwise and len(names) > 1 else ():
        array = case.args[name]
        if isinstance(array, np.ndarray) and array.ndim and array.size:
            for part in (array[0], array[..., :1], array.flat[0]):
                if name not in harness.info.written:
                    yield case.given(name, np.array(part))


def other_arguments(harness: Harness, case: Case) -> Iterator[Case]:
    """Vary one option at a time. A count is never made 0 or negative: a loop might not end."""
    first = next((array for _, array in case.arrays()), None)
    for argument in harness.info.inputs:
        name, type_ = argument.name, argument.type
        kind = type_.items[0].kind if type_.kind == "Optional" else type_.kind
        others: tuple[object, ...] = _OTHER_NUMBERS.get(kind, ())
        if kind in ("int", "SymInt"):
            others = (0, -1) if names_an_axis(name) else () if harness.from_example else (1, 3)
        elif kind == "List" and names_an_axis(name) and not harness.from_example:
            others = ([0], [-1])
        elif kind == "Tensor" and case.args[name] is None and not harness.from_example:
            others = (
                () if first is None else (random_values(harness.rng, first.shape, first.dtype),)
            )
        for other in others:
            if isinstance(other, np.ndarray) or other != case.args[name]:
                yield case.given(name, other)


def layouts(harness: Harness, case: Case) -> Iterator[Case]:
    """The same values in other memory: all tensors at once, then each alone."""
    info = harness.info
    names = list(dict.fromkeys([*dict(case.arrays()), *info.outs]))
    rank = max((array.ndim for _, array in harness.run(case).case.arrays()), default=0)
    if info.written:
        yield case.laid_out(dict.fromkeys(info.written, "padded"))
    for layout in ("transposed", "stepped", "offset", "channels-last", "reversed", "padded"):
        if layout == "reversed" and info.is_pytorch:
            continue  # PyTorch has no negative strides
        if names and rank >= {"transposed": 2, "channels-last": 3}.get(layout, 0):
            yield case.laid_out(dict.fromkeys(names, layout))
            if len(names) > 1 and layout in ("transposed", "offset"):
                yield from (case.laid_out({name: layout}) for name in names)
    if read := [name for name in names if name in harness.data and name not in info.written]:
        same_rows = case.changed(lambda name, array: repeated(array) if name == read[0] else array)
        yield same_rows.laid_out({read[0]: "expanded"})


def special_values(harness: Harness, case: Case) -> Iterator[Case]:
    """Zeros and large numbers, and for an elementwise operator each pair of special values."""
    floats = [name for name, array in case.arrays() if name in harness.data and is_float(array)]
    floats = [name for name in floats if name not in harness.info.outs]
    yield case.changed(lambda name, array: array * 0 if name in floats else array)
    yield case.changed(lambda name, array: array * 4 if name in floats else array)
    if floats and harness.is_elementwise:
        pairs = np.array(list(itertools.product(_SPECIAL, repeat=min(len(floats), 2)))).T
        yield shaped(harness, case, pairs[0].shape).changed(
            lambda name, array: (
                pairs[floats.index(name) % 2].astype(array.dtype) if name in floats else array
            )
        )


def large_values(harness: Harness, case: Case) -> Iterator[Case]:
    """Values at which exp overflows or vanishes in float32, as in a naive softmax."""
    floats = {name for name, array in case.arrays() if name in harness.data and is_float(array)}
    large = case.changed(lambda name, array: array * 64 if name in floats else array)
    yield large
    yield large.changed(lambda name, array: -array if name in floats else array)


def with_nan(harness: Harness, case: Case) -> Iterator[Case]:
    """One NaN at a time: first, last, and where the value was largest and smallest."""
    for name, value in case.args.items():
        array = value[0] if isinstance(value, list) and value else value
        if name in harness.info.outs or not isinstance(array, np.ndarray):
            continue
        if is_float(array) and array.size:
            places = (0, array.size - 1, int(array.argmax()), int(array.argmin()))
            for place in dict.fromkeys(places):
                spoilt = array.copy()
                spoilt.flat[place] = np.nan
                yield case.given(name, [spoilt, *value[1:]] if value is not array else spoilt)


def retyped(harness: Harness, case: Case, dtype: DType, only: str | None = None) -> Case:
    """The data in another dtype, with fresh values."""

    def change(name: str, array: Array) -> Array:
        if name not in harness.data or only not in (None, name) or array.dtype == dtype:
            return array
        new = random_values(harness.rng, array.shape, dtype)
        return np.asarray(np.abs(new)) if array.size and array.min() >= 0 else new

    return case.changed(change)


def mixed_dtypes(harness: Harness, case: Case) -> Iterator[Case]:
    """Pairs on which NumPy's rules, "the first wins" and "the widest wins" each go wrong."""
    names = [name for name in case.args if name in harness.data and name not in harness.info.outs]
    pairs = [("float32", "int64"), ("float32", "float64"), ("int32", "int64"), ("uint8", "int8")]
    pairs += [("float16", "int32"), ("float16", "bfloat16")]
    for pair in pairs if len(names) > 1 else ():
        chosen = [dtypes.as_dtype(name) for name in pair]
        if all(dtype in (harness.options.dtypes or dtypes.REAL) for dtype in chosen):
            for most, last in (chosen, chosen[::-1]):
                mixed = retyped(harness, retyped(harness, case, most), last, names[-1])
                yield mixed
                other = mixed.args[names[-1]]
                if harness.is_elementwise and pair in pairs[1:3] and np.size(other):
                    yield mixed.given(names[-1], np.array(np.ravel(other)[0]))  # a 0-dim one
