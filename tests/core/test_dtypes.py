"""Dtype names, conversion and promotion, against PyTorch."""

import itertools

import numpy as np
import pytest

import opkit as ok
from opkit.core import dtypes, promotion


def theirs(torch, dtype):
    return getattr(torch, dtype.name)


def test_names_mean_what_they_do_in_pytorch(torch):
    for name in ("float", "double", "half", "int", "long", "short", *map(str, dtypes.REAL)):
        for spelling in (name, name.upper(), f"torch.{name}", getattr(torch, name)):
            assert theirs(torch, dtypes.as_dtype(spelling)) == getattr(torch, name)
    assert (dtypes.as_dtype("Byte"), dtypes.as_dtype("Char")) == (dtypes.uint8, dtypes.int8)


def test_objects_keep_their_own_meaning():
    for value in (float, int, bool, np.byte, np.longlong, np.dtype("float"), np.dtype("q")):
        assert dtypes.as_dtype(value) == np.dtype(value)
    assert ok.TensorDescriptor(np.dtype("q"), (1,)) == ok.TensorDescriptor("int64", (1,))


@pytest.mark.parametrize("value", [None, 3, "f4", "uint16", complex, np.floating, object, ["int"]])
def test_what_is_no_dtype(value):
    with pytest.raises(ok.DTypeError, match="has no dtype"):
        dtypes.as_dtype(value)


def test_pairs_promote_and_cast_as_in_pytorch(torch):
    for a, b in itertools.product(dtypes.REAL, repeat=2):
        pair = theirs(torch, a), theirs(torch, b)
        assert theirs(torch, promotion.promote_types(a, b)) == torch.promote_types(*pair)
        assert promotion.can_cast(a, b) == torch.can_cast(*pair)


def test_the_three_tiers_promote_as_in_pytorch(torch):
    operands = [(number, number) for number in (True, 1, 1.0)]
    for dtype, lens in itertools.product(dtypes.REAL, [(), (1,)]):
        tensor = torch.ones(lens, dtype=theirs(torch, dtype))
        operands.append((ok.TensorDescriptor(dtype, lens), tensor))
    for (a, x), (b, y) in itertools.product(operands, repeat=2):
        assert theirs(torch, promotion.promote([a, b]).dtype) == torch.result_type(x, y), (a, b)


@pytest.mark.parametrize("target", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_narrowing_rounds_as_in_pytorch(torch, target):
    # Just above a tie of the narrow type, by less than float32 can hold.
    array = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40, -0.1, 65519.0])
    wanted = torch.from_numpy(array).to(theirs(torch, target))
    assert dtypes.cast(array, target).tolist() == wanted.tolist()
