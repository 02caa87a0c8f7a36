"""The paths that small samples never reach: packs, tiles, several warps, several blocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit.backends.iterator import Axis, TensorIterator
from opkit.core.dtypes import int32
from opkit.kernels.cuda.launch import as_struct
from opkit.testing.gpu import library

pytestmark = pytest.mark.slow

aten = ok.ops.aten


@pytest.mark.parametrize("case", library.CASES)
def test_it_agrees_with_the_cpu(cuda_device, case):
    library.check(case, cuda_device)


@pytest.fixture
def launches(monkeypatch):
    """Each launch of the library, as the arguments of `Kernel.launch`. Nothing runs."""
    found = []
    monkeypatch.setattr(ok.cuda.Kernel, "launch", lambda *args, timeout: found.append(args))
    return found


@pytest.mark.parametrize(
    ("case", "width", "names"),
    [
        ("packs and a tail", 4, ["pointwise"]),
        ("packs of half", 8, ["pointwise"]),
        ("packs with a repeated input", 4, ["pointwise"]),
        ("packs in rows with gaps", 4, ["pointwise"]),
        ("misaligned", 1, ["pointwise"]),
        ("rows that break packs", 1, ["pointwise"]),
        ("transposing", None, ["transpose"]),
        ("sum over blocks", 4, ["reduce", "reduce_parts"]),
        ("sum of columns over blocks", 1, ["reduce", "reduce_parts"]),
        ("first of ties over blocks", 4, ["reduce", "reduce_parts"]),
        ("variance far from 0", 4, ["reduce", "reduce_parts"]),
        ("softmax of rows", 4, ["softmax"]),
        ("layer norm", 4, ["layer_norm"]),
    ],
)
def test_the_cases_take_the_paths_that_they_name(launches, case, width, names):
    library.run(case, "sim")
    assert [kernel.name for kernel, *_ in launches] == names
    assert width is None or f"constexpr int width = {width};" in launches[0][0].source


def test_copies_and_factories_stay_on_the_device(launches, monkeypatch):
    x = ok.empty((2, 3, 4, 5), device="sim")
    for way in ("read", "write"):
        monkeypatch.setattr(x.storage.device.memory, way, lambda *_: pytest.fail("on the host"))
    options = {"device": "sim"}
    aten.zeros([3], **options), aten.full([3], 2, **options), aten.arange(3, **options)
    aten.empty([3], **options), aten.full_like(x, 1), x.fill_(1), x[0].copy_(x[1])
    x.to("half"), library.last(x), x[..., ::2].clone()
    aten.clone.out(x, out=ok.empty(0, **options))
    assert len(launches) == 11


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_a_multiplication_and_a_shift_divide(length, n):
    over = TensorIterator(length, (Axis(length, (1,)),), 1)
    _, _, _, multiplier, shift, _ = np.frombuffer(as_struct(over, int32, 1), "u4").tolist()
    for each in (n, n // length * length, max(n // length * length - 1, 0)):
        assert ((each * multiplier >> 32) + each) % 2**32 >> shift == each // length
