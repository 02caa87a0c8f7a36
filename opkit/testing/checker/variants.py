"""The awkward relatives of a call that is known to work."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array, DType
from opkit.testing.checker.cases import Case, is_float, repeated
from opkit.testing.checker.generating import values
from opkit.testing.checker.subjects import names_an_axis
from opkit.testing.checker.trial import Trial

MOST_ELEMENTS = 20_000
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-4, 20.0, -20.0, np.inf, -np.inf, np.nan)
_OTHER_NUMBERS = {"float": (1.0, 0.5, 2.5), "Scalar": (1, 0.5, 3), "bool": (False, True)}


def reshaped(trial: Trial, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Values like those of `array` in another shape. Indices and masks are only repeated."""
    if name not in trial.data:
        return np.resize(array, shape)
    new = values(trial.rng, shape, array.dtype)
    if is_float(array) and array.size and array.min() > 0 and array.max() < 1:
        return np.asarray(np.abs(new) / 4).astype(array.dtype)  # they may be probabilities
    return np.asarray(np.abs(new)) if array.size and array.min() >= 0 else new


def resized(trial: Trial, case: Case, old: int, new: int) -> Case:
    """Every axis of length `old` changes at once, so that the arguments still fit together."""
    return with_lengths(trial, case, {old: new})


def with_lengths(trial: Trial, case: Case, lengths: Mapping[int, int]) -> Case:
    """`resized`, for several lengths."""

    def change(name: str, array: Array) -> Array:
        shape = tuple(lengths.get(length, length) for length in array.shape)
        if shape != array.shape:
            array = reshaped(trial, name, array, shape)
        is_index = name not in trial.data and array.dtype in dtypes.INTEGERS and array.size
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


def shaped(trial: Trial, case: Case, shape: tuple[int, ...]) -> Case:
    """Every tensor in one shape. An axis that it lacks becomes the last."""
    for name, value in case.args.items():
        axes = value if isinstance(value, list) else [value]
        is_lacking = any(type(n) is int and not -len(shape) <= n < len(shape) for n in axes)
        if names_an_axis(name) and is_lacking:
            case = case.given(name, [-1] if value is axes else -1)
    return case.changed(lambda name, array: reshaped(trial, name, array, shape))


def size_with(case: Case, lengths: Mapping[int, int]) -> int:
    """What `case.size` would be after resizing."""
    shapes = [[lengths.get(n, n) for n in array.shape] for _, array in case.arrays()]
    return max(map(math.prod, shapes), default=0)


def has_one_shape(trial: Trial, case: Case) -> bool:
    """Whether other ranks are worth trying. An example with several tensors states its ranks."""
    inputs = [array for name, array in case.arrays() if name not in trial.subject.outs]
    return bool(inputs) and (trial.is_elementwise or len(inputs) == 1 or not trial.from_example)


def other_shapes(trial: Trial, case: Case) -> Iterator[Case]:
    for length in case.lengths():
        if length > 1:
            yield resized(trial, case, length, 1)
    if has_one_shape(trial, case) and (trial.is_elementwise or not trial.from_example):
        yield from (shaped(trial, case, shape) for shape in ((7,), (3, 2), (2, 3, 1, 2)))
        if not isinstance((trial.functional(case) or trial.run(case)).returned, list):
            # A list of results could have one for each of these elements.
            yield shaped(trial, case, (4099,))


def emptied(trial: Trial, case: Case) -> Iterator[Case]:
    for length in case.lengths():
        empty = resized(trial, case, length, 0)
        # Indices into an empty tensor are out of range, and native code would follow them.
        indices = [
            a for n, a in empty.arrays() if a.dtype in dtypes.INTEGERS and n not in trial.data
        ]
        if not any(array.size for array in indices):
            yield empty


def broadcasts(trial: Trial, case: Case) -> Iterator[Case]:
    """One input of an elementwise call at a time loses an axis, or all of them."""
    names = [name for name, _ in case.arrays() if name not in trial.subject.outs]
    for name in names if trial.is_elementwise and len(names) > 1 else ():
        array = case.args[name]
        if isinstance(array, np.ndarray) and array.ndim and array.size:
            for part in (array[0], array[..., :1], array.flat[0]):
                if name not in trial.subject.written:
                    yield case.given(name, np.array(part))


def other_arguments(trial: Trial, case: Case) -> Iterator[Case]:
    """One plain argument at a time. A count is never made 0 or negative: a loop might not end."""
    first = next((array for _, array in case.arrays()), None)
    for argument in trial.subject.inputs:
        name, type_ = argument.name, argument.type
        kind = type_.items[0].kind if type_.kind == "Optional" else type_.kind
        others: tuple[Any, ...] = _OTHER_NUMBERS.get(kind, ())
        if kind in ("int", "SymInt"):
            others = (0, -1) if names_an_axis(name) else () if trial.from_example else (1, 3)
        elif kind == "List" and names_an_axis(name) and not trial.from_example:
            others = ([0], [-1])
        elif kind == "Tensor" and case.args[name] is None and not trial.from_example:
            others = () if first is None else (values(trial.rng, first.shape, first.dtype),)
        for other in others:
            if isinstance(other, np.ndarray) or other != case.args[name]:
                yield case.given(name, other)


def layouts(trial: Trial, case: Case) -> Iterator[Case]:
    """The same values in other memory: all tensors at once, then each alone."""
    subject = trial.subject
    names = list(dict.fromkeys([*dict(case.arrays()), *subject.outs]))
    rank = max((array.ndim for _, array in trial.run(case).case.arrays()), default=0)
    if subject.written:
        yield case.laid_out(dict.fromkeys(subject.written, "padded"))
    for layout in ("transposed", "stepped", "offset", "channels-last", "reversed", "padded"):
        if names and rank >= {"transposed": 2, "channels-last": 3}.get(layout, 0):
            yield case.laid_out(dict.fromkeys(names, layout))
            if len(names) > 1 and layout in ("transposed", "offset"):
                yield from (case.laid_out({name: layout}) for name in names)
    if read := [name for name in names if name in trial.data and name not in subject.written]:
        same_rows = case.changed(lambda name, array: repeated(array) if name == read[0] else array)
        yield same_rows.laid_out({read[0]: "expanded"})


def special_values(trial: Trial, case: Case) -> Iterator[Case]:
    """Zeros and large numbers. Where each element stands alone, every pair of special ones too."""
    floats = [name for name, array in case.arrays() if name in trial.data and is_float(array)]
    floats = [name for name in floats if name not in trial.subject.outs]
    yield case.changed(lambda name, array: array * 0 if name in floats else array)
    yield case.changed(lambda name, array: array * 4 if name in floats else array)
    if floats and trial.is_elementwise:
        pairs = np.array(list(itertools.product(_SPECIAL, repeat=min(len(floats), 2)))).T
        yield shaped(trial, case, pairs[0].shape).changed(
            lambda name, array: (
                pairs[floats.index(name) % 2].astype(array.dtype) if name in floats else array
            )
        )


def large_values(trial: Trial, case: Case) -> Iterator[Case]:
    """Where exp overflows or vanishes in float32: a softmax must take off the maximum first."""
    floats = {name for name, array in case.arrays() if name in trial.data and is_float(array)}
    large = case.changed(lambda name, array: array * 64 if name in floats else array)
    yield large
    yield large.changed(lambda name, array: -array if name in floats else array)


def with_nan(trial: Trial, case: Case) -> Iterator[Case]:
    """One NaN at a time: first, last, and where the value was largest and smallest."""
    for name, value in case.args.items():
        array = value[0] if isinstance(value, list) and value else value
        if name in trial.subject.outs or not isinstance(array, np.ndarray):
            continue
        if is_float(array) and array.size:
            places = (0, array.size - 1, int(array.argmax()), int(array.argmin()))
            for place in dict.fromkeys(places):
                spoilt = array.copy()
                spoilt.flat[place] = np.nan
                yield case.given(name, [spoilt, *value[1:]] if value is not array else spoilt)


def retyped(trial: Trial, case: Case, dtype: DType, only: str | None = None) -> Case:
    """The data in another dtype, with fresh values."""

    def change(name: str, array: Array) -> Array:
        if name not in trial.data or only not in (None, name) or array.dtype == dtype:
            return array
        new = values(trial.rng, array.shape, dtype)
        return np.asarray(np.abs(new)) if array.size and array.min() >= 0 else new

    return case.changed(change)


def mixed_dtypes(trial: Trial, case: Case) -> Iterator[Case]:
    """Pairs on which NumPy's rules, "the first wins" and "the widest wins" each go wrong."""
    names = [name for name in case.args if name in trial.data and name not in trial.subject.outs]
    pairs = [("float32", "int64"), ("float32", "float64"), ("int32", "int64"), ("uint8", "int8")]
    pairs += [("float16", "int32"), ("float16", "bfloat16")]
    for pair in pairs if len(names) > 1 else ():
        chosen = [dtypes.as_dtype(name) for name in pair]
        if all(dtype in (trial.options.dtypes or dtypes.REAL) for dtype in chosen):
            for most, last in (chosen, chosen[::-1]):
                mixed = retyped(trial, retyped(trial, case, most), last, names[-1])
                yield mixed
                other = mixed.args[names[-1]]
                if trial.is_elementwise and pair in pairs[1:3] and np.size(other):
                    yield mixed.given(names[-1], np.array(np.ravel(other)[0]))  # a 0-dim one
