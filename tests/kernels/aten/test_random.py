"""The random operators: their distributions, their seed, and what PyTorch fixes about them."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from awkward_inputs import arrangements, edge_values, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import FLOATS, REAL
from opkit.testing import assert_close, assert_equal, expect_failure

aten = ok.ops.aten
COUNT = 200_000
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    ok.manual_seed(0)


def assert_follows(sample, points, probabilities):
    """Kolmogorov and Smirnov's test, which a right sample fails once in a thousand seeds."""
    values = np.sort(sample.numpy().astype(float))
    below = np.searchsorted(values, points) / len(values)
    assert np.abs(below - probabilities).max() < 1.95 / math.sqrt(len(values))


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.to("double").numpy(), b.to("double").numpy())[0, 1]) < 4 / COUNT**0.5


@every_float
def test_rand_is_uniform_and_never_1(dtype):
    x = aten.rand([COUNT], dtype=dtype)
    assert x.dtype == dtype
    assert 0 <= aten.min(x).item() < 0.001
    assert 0.99 < aten.max(x).item() < 1
    points = np.arange(257) / 256  # which even bfloat16 can tell apart
    assert_follows(x, points, points)
    assert_uncorrelated(x[1:], x[:-1])
    assert aten.max(aten.rand.out([COUNT], out=ok.empty(0, dtype))).item() < 1


@every_float
def test_randn_is_normal(dtype):
    x = aten.randn([COUNT], dtype=dtype)
    assert x.dtype == dtype
    points = np.arange(-32, 33) / 8
    assert_follows(x, points, [(1 + math.erf(point / math.sqrt(2))) / 2 for point in points])
    assert aten.max(abs(x)).item() > 4
    assert_uncorrelated(x[1:], x[:-1])
    assert_uncorrelated(x, aten.randn([COUNT]))


@every_float
@pytest.mark.parametrize(("p", "train"), [(0.1, True), (0.75, None)])
def test_dropout_drops_its_share_and_scales_the_rest(dtype, p, train):
    x = small_values((COUNT,), dtype).requires_grad_()
    y, kept = aten.native_dropout(x, p, train)
    assert abs(kept.sum().item() - (1 - p) * COUNT) < 4 * math.sqrt(p * (1 - p) * COUNT)
    assert_uncorrelated(kept[1:], kept[:-1])
    assert_close(y.detach(), x.detach() * kept / (1 - p))
    y.add_(1).sum().backward()  # the gradient needs the mask alone
    assert_close(x.grad, kept.to(dtype) / (1 - p))


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_dropout_without_chance(torch, dtype):
    for p, train in [(0, True), (1, True), (0.5, False), (1.5, False), (1.5, True), (-1, None)]:
        Oracle(torch).check("native_dropout", edge_values(dtype), p, train)


def test_dropout_keeps_the_order_of_axes(torch):
    for x in [*arrangements((2, 3, 2)), ok.tensor(1.0)]:
        Oracle(torch).check("native_dropout", x, 0, True)
    y, kept = aten.native_dropout(ok.empty((0, 2)), 0.5, True)
    assert (y.shape, kept.shape, kept.dtype) == ((0, 2), (0, 2), bool)


def draws():
    return aten.cat(
        [aten.rand([9]), aten.randn([9]), aten.native_dropout(aten.ones([9]), 0.5, True)[0]]
    )


def test_a_seed_repeats_the_draws_and_only_draws_use_it_up():
    first, second = draws(), draws()
    assert first.tolist() != second.tolist()
    ok.manual_seed(np.int64(0))
    aten.rand([5], device="meta")
    ok.explain(aten.randn, [5])
    with expect_failure(match="static"):
        aten.rand.out([5], out=aten.ones([4])[:2])
    assert_equal(draws(), first)
    ok.manual_seed(-1)
    assert draws().tolist() != first.tolist()


def test_threads_share_one_stream_with_nothing_lost_or_repeated():
    expected = aten.rand([64, 1000], dtype="double").tolist()
    ok.manual_seed(0)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda _: aten.rand([1000], dtype="double").tolist(), range(64))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("seed", [1.5, "1", None, True, 2**64, -(2**63) - 1])
def test_bad_seeds(seed):
    with pytest.raises(ok.OpkitError, match="'seed' must"):
        ok.manual_seed(seed)


@pytest.mark.parametrize("name", ["rand", "randn"])
def test_shapes_and_refusals(name):
    op = getattr(aten, name)
    assert [op(size).shape for size in ([], [0, 2])] == [(), (0, 2)]
    assert op([], dtype="half").dtype == np.float16
    size = ok.empty(("N", 2), device="meta").shape
    assert op(size, device="meta").shape == ("N", 2)
    for call in (lambda: op([-1]), lambda: op([2], dtype="int64"), lambda: op([2**62, 8])):
        with pytest.raises(ok.OpkitError):
            call()


def test_numpys_generators_load_on_the_first_draw():
    code = (
        "import sys, opkit; opkit.ops.aten.rand; print('numpy.random' in sys.modules);"
        "print(opkit.ops.aten.rand([2]).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n(2,)\n"
