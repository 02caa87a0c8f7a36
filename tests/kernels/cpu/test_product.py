"""The CPU's own matrix product: its edges, its epilogue, its accuracy and its bits."""

import sys

import numpy as np
import pytest
from guard_pages import before_a_guard_page
from strided import assert_as_portable, on_library, strided

import opkit as ok
from opkit.backends.cpu.kernel import BuiltinKernel
from opkit.backends.launch import Schedule
from opkit.core.devices import CPU
from opkit.core.errors import InvalidValueError, ShapeError
from opkit.kernels.aten.matmul import cpu as matmul

aten, fused = ok.ops.aten, ok.ops.fused
# On either side of a tile, a panel, a strip, a band, two bands and a slab.
ROWS, INNER = [0, 1, 2, 4, 5, 7, 96, 97, 193], [0, 1, 3, 17, 64, 384, 389, 771]
COLUMNS = [0, 1, 3, 8, 16, 23, 48, 64, 67, 531]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def optimized():
    with ok.kernel_library("optimized"):
        yield


def sizes(rng, count):
    return [[int(rng.choice(each)) for each in (ROWS, INNER, COLUMNS)] for _ in range(count)]


def normal(rng, *shape, dtype="float32"):
    return ok.from_numpy(rng.standard_normal(shape).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_awkward_sizes_and_strides(rng, dtype):
    for m, k, n in sizes(rng, 120):
        layouts = rng.choice(["contiguous", "permuted", None if m * k * n else "permuted"], 2)
        left, right = (
            strided(rng, (2, *lens), dtype, layout)
            for lens, layout in zip([(m, k), (k, n)], layouts, strict=True)
        )
        wanted = left.numpy().astype(float) @ right.numpy().astype(float)
        np.testing.assert_array_equal(aten.bmm(left, right).numpy(), wanted, f"{m, k, n}")
        addend = strided(rng, [(n,), (m, n)][rng.integers(2)], dtype, "contiguous")
        found = aten.addmm(addend, left[0], right[0])
        np.testing.assert_array_equal(found.numpy(), wanted[0] + addend.numpy(), f"{m, k, n}")
        addends = strided(rng, (2, m, n), dtype, "contiguous")
        found = aten.baddbmm(addends, left, right)
        np.testing.assert_array_equal(found.numpy(), wanted + addends.numpy(), f"{m, k, n}")


def test_a_batch_that_is_packed_beforehand(rng):
    left = strided(rng, (2, 200, 400), layout="permuted")
    for right in (strided(rng, (2, 400, 339)), strided(rng, (1, 400, 339)).expand(2, -1, -1)):
        launches = ok.explain(aten.bmm, left, right).schedule.launches
        assert any(each.name.startswith("pack_panels") for each in launches)
        assert_as_portable(aten.bmm, left, right)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_edges_stay_inside_their_buffers(rng):
    def guarded(*shape):
        return before_a_guard_page(rng.integers(-3, 4, shape).astype(np.float32))

    for m, k, n in filter(all, sizes(rng, 80)):
        left, out, bias, other = guarded(m, k), guarded(m, n), guarded(n), guarded(m, n)
        for right in (guarded(k, n), guarded(n, k).t()):
            wanted = left.numpy() @ right.numpy()
            np.testing.assert_array_equal(aten.mm(left, right, out=out).numpy(), wanted)
            panels = fused.pack_matrix(right, out=guarded(-(-n // 16), k, 16))
            fused.linear(left, panels, n, bias, other, other, "leaky_relu", 1.0, out=out)
            wanted = (wanted + bias.numpy() + other.numpy()) * other.numpy()
            np.testing.assert_array_equal(out.numpy(), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_linear_with_any_strides(rng, dtype):
    for m, k, n in filter(all, sizes(rng, 25)):
        lead = [(m,), (2, m), ()][rng.integers(3)]
        matrix = strided(rng, (k, n), dtype)
        assert_as_portable(fused.pack_matrix, matrix)
        more = [strided(rng, lens, dtype) for lens in [(n,), (*lead, n), (*lead, n)]]
        more = [each if rng.integers(2) else None for each in more]
        operands = strided(rng, (*lead, k), dtype), fused.pack_matrix(matrix), n, *more
        assert_as_portable(fused.linear, *operands, "clamp", -50.0, 70.0)


def test_linear_of_nothing():
    for m, k, n in [(0, 3, 5), (2, 0, 5), (2, 3, 0)]:
        found = fused.linear(ok.ones((m, k)), fused.pack_matrix(ok.ones((k, n))), n, ok.ones(n))
        np.testing.assert_array_equal(found.numpy(), np.ones((m, n), "f"), strict=True)


@pytest.mark.parametrize(
    "name", ["relu6", "leaky_relu", "hardswish", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
)
def test_activations_against_pytorch(torch, rng, name):
    x = np.concatenate([rng.standard_normal(96) * 4, [np.nan, 1e30, -1e30, 0, -90]])
    x, F = x.astype("f"), torch.nn.functional
    function = getattr(F, name, lambda x: F.gelu(x, approximate="tanh"))
    options = {"relu6": ("clamp", 0.0, 6.0), "leaky_relu": (name, 0.01)}.get(name, (name,))
    wanted, panels = function(torch.tensor(x).double()), fused.pack_matrix(ok.tensor(x[None]))
    for library in ("portable", "optimized"):
        operands = ok.ones((7, 1)), panels, len(x), None, None, None
        (found,) = on_library(library, fused.linear, *operands, *options)
        np.testing.assert_allclose(found.numpy(), wanted.expand(7, -1), rtol=1e-6, atol=5e-7)


def test_long_sums_do_not_drift(rng):
    for m, n in [(1, 1), (9, 9)]:
        left, right = rng.random((m, 200_000), "f"), rng.random((200_000, n), "f")
        found = aten.mm(ok.from_numpy(left), ok.from_numpy(right)).numpy()
        np.testing.assert_allclose(found, left.astype(float) @ right.astype(float), rtol=2e-6)


def test_the_same_bits_at_any_thread_count(rng):
    lens = [(200, 400, 150), (1, 900, 1100), (1100, 900, 2)]
    pairs = [(normal(rng, m, k), normal(rng, k, n)) for m, k, n in lens]
    before, found = ok.cpu.get_num_threads(), []
    try:
        for count in (1, 3):
            ok.cpu.set_num_threads(count)
            found.append([aten.mm(*pair).numpy().tobytes() for pair in pairs])
    finally:
        ok.cpu.set_num_threads(before)
    assert found[0] == found[1]


@pytest.mark.parametrize("hidden", [["__AVX512F__"], ["__AVX512F__", "__AVX__", "__aarch64__"]])
def test_the_same_bits_with_another_processors_tile(rng, monkeypatch, hidden):
    operands = [normal(rng, 97, 400), normal(rng, 400, 93), ok.empty((97, 93))]
    wanted, built_in = aten.mm(*operands[:2]), matmul.kernel

    def kernel(*arguments):
        own = built_in(*arguments)
        source = "".join(f"#undef {name}\n" for name in hidden) + own.source
        return BuiltinKernel(source, own.name, strided=True)

    monkeypatch.setattr(matmul, "kernel", kernel)
    schedule = Schedule(CPU)
    matmul.multiply(schedule, *map(schedule.operand, operands))
    schedule.run(operands)
    assert operands[2].numpy().tobytes() == wanted.numpy().tobytes()


def test_bad_arguments():
    x, panels = ok.ones((2, 3)), fused.pack_matrix(ok.ones((3, 5)))
    with pytest.raises(ShapeError, match=r"'panels' must have shape \(2, 3, 16\), found \(1, 3"):
        fused.linear(x, panels, 17)
    with pytest.raises(ShapeError, match=r"'residual' must have shape \(2, 5\), found \(5,\)"):
        fused.linear(x, panels, 5, None, ok.ones(5))
    with pytest.raises(InvalidValueError, match=r"'activation' must be one of .* found 'relu'"):
        fused.linear(x, panels, 5, activation="relu")
    with pytest.raises(ShapeError, match="'matrix' must have 2 axes"):
        fused.pack_matrix(ok.ones(3))
