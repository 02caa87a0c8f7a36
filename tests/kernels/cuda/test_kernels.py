"""The paths that small samples never reach: packs, tiles, several warps, several blocks."""

from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import run_on

import opkit as ok
from opkit.backends.iterator import Axis, TensorIterator
from opkit.core.dtypes import FLOATS, int32
from opkit.kernels.cuda.launch import as_struct
from opkit.testing import assert_close

aten = ok.ops.aten


def r(*shape, dtype="float32", scale=1):
    return ok.tensor(np.random.default_rng(shape).normal(size=shape) * scale, dtype)


def last(x):
    return ok.to_layout(x, "NHWC")


def backwards(x):
    return ok.from_numpy(x.numpy()[::-1, ::-1])


def holed(x):
    """With rows that start at -inf, are all -inf, or hold +inf or NaN."""
    array = x.numpy()
    array[0, :-3], array[1], array[2, 5], array[3, [9, 700]] = -inf, -inf, inf, nan
    return x


def conv(x, w, bias=None, stride=1, padding=0, dilation=1, transposed=False, groups=1):
    extra = [int(transposed and stride > 1)]
    return "convolution", x, w, bias, [stride], [padding], [dilation], transposed, extra, groups


# Each is a function, so that collecting the tests makes no tensors.
CASES = {
    "packs and a tail": lambda: ("add.Tensor", r(9001), r(9001)),
    "packs of half": lambda: ("mul.Tensor", r(9001, dtype="half"), 3.0),
    "packs with a repeated input": lambda: ("add.Tensor", r(3, 5, 600), r(5, 1)),
    "packs in rows with gaps": lambda: ("add.Tensor", r(40, 256)[:, 4:204], r(200)),
    "misaligned": lambda: ("add.Tensor", r(9001)[1:], r(9000)),
    "rows that break packs": lambda: ("add.Tensor", r(40, 203)[:, :200], r(200)),
    "negative strides": lambda: ("add.Tensor", backwards(r(70, 90)), r(90, 70).t()),
    "eight axes": lambda: ("add.Tensor", r(*[3] * 8).permute(7, 5, 3, 1, 0, 2, 4, 6), r(*[3] * 8)),
    "transposing": lambda: ("copy", r(2, 40, 7, 5), last(r(2, 40, 7, 5, dtype="half"))),
    "sum over blocks": lambda: ("sum", r(70_003)),
    "sum of columns over blocks": lambda: ("sum.dim_IntList", r(1500, 40), [0]),
    "sum of rows": lambda: ("sum.dim_IntList", r(37, 1000), [1]),
    "sum of axes apart": lambda: ("sum.dim_IntList", r(30, 7, 44), [0, 2]),
    "sum of a broadcast": lambda: ("sum.dim_IntList", r(50, 1).expand(3, 50, 60), [0, 2]),
    "first of ties over blocks": lambda: ("max.dim", r(2, 40_000, dtype="int32"), 1),
    "argmin in logical order": lambda: ("argmin", r(90, 100, dtype="int32").t()),
    "first NaN": lambda: ("max.dim", holed(r(6, 1001)), 1),
    "variance far from 0": lambda: ("var_mean.correction", r(2, 40_000) + 100, [1]),
    "softmax of rows": lambda: ("_softmax", holed(r(6, 4100, scale=30)), 1, False),
    "softmax of columns": lambda: ("_log_softmax", holed(r(6, 1001)).t().contiguous(), 0, False),
    "layer norm": lambda: (
        "native_layer_norm",
        *(r(5, 20, 60, dtype="half"), [20, 60], r(20, 60), r(20, 60), 1e-5),
    ),
    "mm": lambda: ("mm", r(70, 35), r(35, 130)),
    "addmm of views": lambda: ("addmm", r(130), r(35, 70).t(), backwards(r(130, 35)).t()),
    "bmm of bytes": lambda: ("bmm", r(3, 5, 40, dtype="int8", scale=30), r(3, 40, 6, dtype="int8")),
    "convolution": lambda: conv(r(2, 6, 11, 9), r(40, 3, 3, 2), r(40), 2, 1, groups=2),
    "channels last": lambda: conv(last(r(2, 5, 9, 9)), r(70, 5, 3, 3), None, 1, 2, 2),
    "transposed": lambda: conv(r(2, 4, 3, 4, 5), r(4, 3, 2, 3, 2), r(6), 2, 1, 1, True, 2),
    "max pool": lambda: (
        "max_pool2d_with_indices",
        last(r(2, 5, 17, 19)),
        [3],
        [2],
        [1],
        [1],
        True,
    ),
    "batch norm": lambda: (
        "_native_batch_norm_legit_no_training",
        *(last(r(2, 8, 20, 20)), r(8), None, r(8), r(8).abs(), 0.1, 1e-5),
    ),
    "cat of dtypes": lambda: ("cat", [r(3, 40), r(5, 40, dtype="int32"), r(0)], -2),
    "pad and cut": lambda: ("constant_pad_nd", r(9, 30).t(), [2, -3, -1, 4], 7),
}


def call_of(case):
    name, *args = CASES[case]()
    return ok.find_op(f"aten::{name}"), args


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_the_cpu(cuda_device, case):
    op, args = call_of(case)
    with ok.trace() as trace:
        found = run_on(cuda_device, op, args, {})
    assert {call.library for call in trace} - {None} == {"CUDA"}
    with ok.kernel_library("portable"):
        expected = run_on("cpu", op, args, {})
    for ours, cpus in zip(found, expected, strict=True):
        assert ours.descriptor == cpus.descriptor
        values = np.abs(cpus.numpy().astype(np.float64))
        # Float sums differ by their order, in proportion to their terms and not their result.
        rtol = {2: 1e-3, 4: 4e-6}[cpus.dtype.itemsize] if cpus.dtype in FLOATS else 0
        atol = rtol * values[np.isfinite(values)].max(initial=0)
        assert_close(ours.to("cpu"), cpus, rtol=rtol, atol=atol)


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
    op, args = call_of(case)
    run_on("sim", op, args, {})
    assert [kernel.name for kernel, *_ in launches] == names
    assert width is None or f"constexpr int width = {width};" in launches[0][0].source


def test_copies_and_factories_stay_on_the_device(launches, monkeypatch):
    x = ok.empty((2, 3, 4, 5), device="sim")
    for way in ("read", "write"):
        monkeypatch.setattr(x.storage.device.memory, way, lambda *_: pytest.fail("on the host"))
    options = {"device": "sim"}
    aten.zeros([3], **options), aten.full([3], 2, **options), aten.arange(3, **options)
    aten.empty([3], **options), aten.full_like(x, 1), x.fill_(1), x[0].copy_(x[1])
    x.to("half"), last(x), x[..., ::2].clone()
    aten.clone.out(x, out=ok.empty(0, **options))
    assert len(launches) == 11


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_a_multiplication_and_a_shift_divide(length, n):
    over = TensorIterator(length, (Axis(length, (1,)),), 1)
    _, _, _, multiplier, shift, _ = np.frombuffer(as_struct(over, int32, 1), "u4").tolist()
    for each in (n, n // length * length, max(n // length * length - 1, 0)):
        assert ((each * multiplier >> 32) + each) % 2**32 >> shift == each // length
