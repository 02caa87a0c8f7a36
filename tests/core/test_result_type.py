"""`ok.result_type` against PyTorch's, and against what operators do."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import opkit as ok
from opkit.core.dtypes import REAL

OPERANDS = [(dtype.name, shape) for dtype in REAL for shape in [(), (2,)]] + [True, 2, 2.0]


def test_every_pair_agrees_with_pytorch(torch):
    def ours(item):
        return ok.empty(item[1], item[0]) if isinstance(item, tuple) else item

    def theirs(item):
        is_tensor = isinstance(item, tuple)
        return torch.empty(item[1], dtype=getattr(torch, item[0])) if is_tensor else item

    for a, b in itertools.product(OPERANDS, repeat=2):
        assert f"torch.{ok.result_type(ours(a), ours(b))}" == str(
            torch.result_type(theirs(a), theirs(b))
        )
    for a, b in itertools.product(REAL, repeat=2):
        wanted = torch.promote_types(getattr(torch, a.name), getattr(torch, b.name))
        assert f"torch.{ok.result_type(a, b.name)}" == str(wanted)


@pytest.mark.parametrize("number", [np.True_, np.int64(1), np.float64(1), ml_dtypes.bfloat16(1)])
def test_a_numpy_scalar_counts_as_it_does_in_a_call(number):
    for x in (ok.tensor([True]), ok.tensor([1], "int8"), ok.tensor([1], "float16")):
        assert ok.result_type(x.descriptor, number) == ok.ops.aten.mul(x, number).dtype


@pytest.mark.parametrize(
    "operands", [(), (None,), (1j,), ([1],), (np.ones(2),), ("floof",), ("float8_e4m3fnuz",)]
)
def test_anything_else_is_refused(operands):
    with pytest.raises((ok.ArgumentError, ok.DTypeError)):
        ok.result_type(*operands)
