"""Right kernels give right answers and raise no alarm; each planted bug is found, at its line."""

import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import opkit as ok
from opkit.backends.faults import line_text
from opkit.testing.gpu.user_kernels import SOURCE, SUMS

WRONG = Path(__file__).with_name("planted_bugs.cu").read_text()
BUGS = {
    found[1]: (found[2], number)
    for number, line in enumerate(WRONG.splitlines(), 1)
    if (found := re.search(r"  // (\w+): ([\w-]+)$", line))
}


def launch(name, device, grid, block, *arguments, **options):
    """Arrays go to the device, and come back in order."""
    moved = [ok.tensor(a, device=device) if isinstance(a, np.ndarray) else a for a in arguments]
    ok.cuda.Kernel(SOURCE, name).launch(grid, block, *moved, device=device, **options)
    return [each.numpy() for each in moved if isinstance(each, ok.Tensor)]


def fault_of(name):
    storage = ok.tensor(np.repeat(np.float32([9, 1, 0, 9]), 128), device="sim")
    counts, fresh = ok.tensor([0] * 4, "int32", "sim"), ok.empty(128, device="sim")
    arguments = storage[128:256], storage[256:384], counts, fresh
    with pytest.raises(ok.cuda.KernelFault) as caught:
        ok.cuda.Kernel(WRONG, name).launch(2, 64, *arguments, shared_bytes=256, timeout=0.2)
    assert storage[:128].tolist() == storage[384:].tolist() == [9] * 128
    return caught.value


def test_every_kernel_is_covered():
    assert set(BUGS) == set(re.findall(r"^KERNEL\((\w+)", WRONG, re.MULTILINE))
    assert len(BUGS) >= 20 and len(SUMS) >= 9


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug(name):
    fault = fault_of(name)
    assert (fault.kind, fault.line) == BUGS[name], str(fault)
    assert fault.threads and len(str(fault).splitlines()) <= 5
    assert line_text(WRONG, fault.line) in str(fault)


@pytest.mark.parametrize(
    ("name", "array", "element", "threads"),
    [
        ("one_past_the_end", "#1", 128, [(1, 63)]),
        ("before_the_start", "#2", -1, [(0, 0)]),
        ("constant_overrun", "table", 4, [(0, 4)]),
        ("shared_into_its_neighbour", "a", 32, [(0, 32)]),
        ("too_little_dynamic_shared", "wide", 32, [(0, 32)]),
        ("local_array_in_a_callee", "a", 4, [(0, 0)]),
        ("blocks_add_to_one_total", "#2", 0, [(1, 0), (0, 0)]),
        ("barrier_in_a_branch", None, None, [(0, 0), (0, 32)]),
    ],
)
def test_a_fault_names_the_element_and_the_threads(name, array, element, threads):
    fault = fault_of(name)
    assert (fault.array, fault.element) == (array, element)
    assert [(each.block[0], each.thread[0]) for each in fault.threads] == threads


@pytest.mark.parametrize("name", SUMS)
def test_sums(name, cuda_device):
    x = np.random.default_rng(0).integers(-9, 10, 500).astype("float32")
    for _ in range(2):  # counters and locks are left ready for the next launch
        zero = np.zeros(1, "float32")
        _, total = launch(name, cuda_device, 4, 128, x, zero, 500, shared_bytes=512)
        assert total == x.sum()


@pytest.mark.parametrize(
    ("ctype", "dtype"), [("float", "float32"), ("half", "float16"), ("nv_bfloat16", "bfloat16")]
)
def test_tiled_matmul(ctype, dtype, cuda_device):
    rng = np.random.default_rng(1)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((19, 21), (21, 10)))
    c = ok.empty((19, 10), dtype, cuda_device)
    launch(f"blas::matmul<{ctype}, 8>", cuda_device, (2, 3), (8, 8), a, b, c, 19, 21, 10)
    np.testing.assert_array_equal(c.numpy().astype("float32"), a.astype(int) @ b.astype(int))


def test_softmax(cuda_device):
    x = np.random.default_rng(2).normal(size=(3, 70)).astype("float32")
    (found,) = launch("softmax_in_place", cuda_device, 3, 32, x, 70)
    np.testing.assert_allclose(found, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_three_dimensions(cuda_device):
    (found,) = launch("indices", cuda_device, (2, 3, 4), (4, 8, 2), np.zeros((24, 64), "int32"))
    np.testing.assert_array_equal(found, 1000 * np.arange(24)[:, None] + (np.arange(64) ^ 1))


def test_shuffles_and_votes(cuda_device):
    (found,) = launch("lanes", cuda_device, 1, 32, np.zeros((8, 32), "int32"))
    for lane, column in enumerate(found.view("uint32").T.tolist()):
        assert column == [
            lane - 3 if lane % 8 >= 3 else lane,
            lane + 3 if lane % 16 < 13 else lane,
            lane | 3,
            11 if lane % 3 else sum(range(0, 32, 3)),
            15 << lane // 4 * 4,
            2,
            2 ** (lane + 1) - 1,
            4 if lane < 5 else min(lane * 10**8, 2**31 - 1),
        ]


def test_atomics(cuda_device):
    start = np.int32([0, 0, 0, 0, 255, 0, 0, 0, 0, 0, 0, 0])
    (found,) = launch("every_atomic", cuda_device, 2, 64, start)
    assert found.tolist() == [8128, -256, -127, 127, 240, 511, 128, 5, 8, 73, 0, 128]


def test_half2(cuda_device):
    x, y = np.random.default_rng(3).normal(size=(2, 64)).astype("float16")
    _, found, count = launch("half_axpy", cuda_device, 1, 32, 1.5, x, y, True, np.float16([0]))
    expected = (-1.5 * x.astype(float) + y).astype("float16")
    np.testing.assert_array_equal(found, expected)
    assert count == (expected[::2] > 0).sum()


@pytest.mark.parametrize(
    ("ctype", "dtype"), [("__half", np.float16), ("__nv_bfloat16", ml_dtypes.bfloat16)]
)
def test_rounding_to_every_narrow_float(ctype, dtype, cuda_device):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype="uint16").view(dtype).astype("float32")
        ties = exact / 2 + np.roll(exact, 1) / 2
        x = np.r_[exact, ties, np.nextafter(ties, 0), exact * np.float32(1.001)]
        expected = x.astype(dtype).astype("float32")
        narrow = ok.empty(len(x), dtype, cuda_device)
        *_, wide = launch(f"round_trip<{ctype}>", cuda_device, 1024, 256, x, narrow, x)
        np.testing.assert_array_equal(wide, expected)
        np.testing.assert_array_equal(narrow.numpy().astype("float32"), expected)


def test_maths(cuda_device):
    x = np.linspace(0.01, 0.99, 32, dtype="float32")
    _, found = launch("maths", cuda_device, 1, 32, x, np.zeros((14, 32), "float32"))
    v = x.astype(float)
    expected = [np.exp(v), np.log1p(v), np.tanh(v), v**-0.5, list(map(math.erf, v)), v**2.5]
    expected += [np.sin(v), np.cos(v), v**2, np.cos(np.pi * v), v, np.frexp(v)[0], v]
    np.testing.assert_allclose(found, [*expected, np.minimum(2 * v, 1)], rtol=2e-6)


def test_printf(capsys):
    launch("greets", "sim", 1, 2, 5)
    tail = "1.25 1099511627776"
    assert capsys.readouterr().out == f"0: even  {tail} a 100%\n1: odd   {tail} b 100%\n"
