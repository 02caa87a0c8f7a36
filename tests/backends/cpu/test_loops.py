"""Generated loops: tails, strides, threads, and expressions that users write."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit.backends.cpu.loops import LoopLaunch, tiling
from opkit.backends.iterator import Axis, coalesce
from opkit.backends.launch import Schedule
from opkit.backends.loop_ir import Loop, Parameter, Step
from opkit.core.devices import CPU
from opkit.core.dtypes import bool_, float32
from opkit.kernels import PROMOTE, pointwise
from opkit.testing import assert_equal, expect_failure

aten = ok.ops.aten


@pytest.fixture(autouse=True, scope="module")
def optimized():
    with ok.kernel_library("optimized"):
        yield


def noise(*shape):
    return np.random.default_rng(0).normal(0, 4, shape).astype(np.float32)


def run_loop(loop, *arrays):
    tensors, schedule = [*map(ok.from_numpy, arrays)], Schedule(CPU)
    buffers = tuple(map(schedule.operand, tensors))
    schedule.add(LoopLaunch(loop.name, buffers, loop))
    schedule.run(tensors)
    return buffers


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_tail_gets_the_same_bits_and_nothing_after_it_is_written(dtype):
    x = ok.tensor(noise(70000), dtype)
    whole = x.exp()
    for count in [*range(140), 32767, 32768, 32769, 65537]:
        start = count % 7  # so that the memory is aligned to no vector
        window, out = slice(start, start + count), aten.full([count + 80], -1, dtype=dtype)
        assert_equal(aten.exp.out(x[window], out=out[window]), whole[window])
        assert np.count_nonzero(out.numpy() == -1) == 80


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_the_same_bits_at_any_thread_count_and_any_stride(name, set_threads):
    op, x = getattr(aten, name), ok.from_numpy(noise(1201, 1999))
    set_threads(1)
    expected = op(x).numpy()
    for count in (2, 3, 7):
        set_threads(count)
        for part in (np.s_[:], np.s_[:, 1:], np.s_[:, ::2], np.s_[:, :3]):
            assert op(x[part]).numpy().tobytes() == expected[part].tobytes()


def test_threads_compile_and_call_one_new_kernel_at_once(lib, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path))
    op = pointwise(lib, "f(Tensor x, Scalar k) -> Tensor", PROMOTE, None, "x * 12345 + k")
    x = noise(1 << 20)

    def call(k):
        with ok.kernel_library("optimized"):
            assert_equal(op(ok.from_numpy(x), k), x * 12345 + k)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(12)))


@st.composite
def strided(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    lens = [draw(st.sampled_from([n, n, n, 1])) for n in shape]
    memory = noise(*(lens[axis] * abs(steps[axis]) for axis in order)).transpose(np.argsort(order))
    return memory[tuple(slice(None, None, step) for step in steps)]


@given(st.lists(st.integers(1, 15), min_size=1, max_size=5), st.data())
def test_any_strides(shape, data):
    a, b = data.draw(strided(shape)), data.draw(strided(shape))
    assert_equal(ok.from_numpy(a) * ok.from_numpy(b), a * b)


@pytest.mark.parametrize("shape", [(131, 197), (64, 64), (3, 70, 130), (1000, 3), (2, 300, 5)])
def test_tiles_cover_transposed_operands_and_short_rows(shape):
    a, b = noise(*shape), noise(*shape[::-1]).T
    assert_equal(ok.from_numpy(a) * ok.from_numpy(b), a * b)
    row = a.reshape(-1, shape[-1])[1]
    assert_equal(ok.from_numpy(a) * ok.from_numpy(row), a * row)


@pytest.mark.parametrize("shape", [(2, 16), (17, 2), (33, 129), (35, 131), (36, 132), (70, 261)])
def test_transposed_inputs_are_transposed_up_to_their_ragged_edges(shape):
    a, b, c = (Parameter(name, value, (float32,)) for value, name in enumerate("abc"))
    steps = (Step("a * b - c", (a, b, c), float32, float32),)
    wide = noise(3, shape[1], shape[0] + 20)[:, :, 3 : shape[0] + 3]
    arrays = [wide[0].T, wide[1, ::-1].T, wide[2].T, np.empty(shape, float32)]
    loop = Loop((float32,) * 3, steps, ((3, float32),))
    assert tiling(loop, run_loop(loop, *arrays)).access == ("Dense", "Dense", "Strided", "Dense")
    assert_equal(arrays[3], arrays[0] * arrays[1] - arrays[2])


@pytest.mark.parametrize("name", ["neg", "isinf"])
def test_a_result_that_is_streamed_past_the_cache(name):
    x = np.resize(np.array([1, np.inf, -2, 3, -np.inf, 0, 5], np.float32), (3, 2_500_003))
    expected = -x if name == "neg" else np.isinf(x)
    for start in (0, 1, 19):  # rows start anywhere in a cache line
        memory = np.full((3, 2_500_040), 1, expected.dtype)
        out = memory[:, start : start + x.shape[1]]
        getattr(aten, name).out(ok.from_numpy(x), out=ok.from_numpy(out))
        assert np.array_equal(out, expected)
        out[:] = 1
        assert (memory == 1).all()


def test_offsets_beyond_32_bits():
    memory = np.zeros(2**32 + 2, np.int8)  # only the pages that are touched exist
    x = ok.from_numpy(memory).as_strided((3, 2), (2**31, 1))
    x.copy_(ok.tensor([[1, 2], [3, 4], [5, 6]]))
    aten.neg_(x)
    assert memory[[0, 2**31, 2**32 + 1]].tolist() == [-1, -3, -6]


def test_dense_axes_merge_in_any_order():
    assert coalesce((2, 3, 1, 4), *[(48, 4, 9, 12)] * 2).axes == (Axis(24, (4, 4)),)
    assert coalesce((2, 3), (0, 4), (12, 4)).axes == (Axis(3, (4, 4)), Axis(2, (0, 12)))


def test_one_loop_takes_several_steps_and_outputs():
    a, b, y = (Parameter(name, value, (float32,)) for value, name in enumerate("aby"))
    steps = (Step("a * b + a", (a, b), float32, float32), Step("y > b", (y, b), float32, bool_))
    loop = Loop((float32, float32), steps, ((2, float32), (3, bool_)))
    arrays = [*noise(2, 99), np.empty(99, float32), np.empty(99, bool)]
    run_loop(loop, *arrays)
    assert_equal(arrays[2], arrays[0] * arrays[1] + arrays[0])
    assert_equal(arrays[3], arrays[2] > arrays[1])


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0)])
def test_a_loop_over_no_elements_writes_nothing(shape):
    x, out = ok.tensor([1.0] * 5), ok.tensor([2.0] * 5)
    empty = (each.as_strided(shape, (1,) * len(shape)) for each in (x, out))
    aten.neg.out(next(empty), out=next(empty))
    assert out.tolist() == [2] * 5


def test_an_input_with_too_many_axes_is_refused():
    x = ok.tensor([1.0, 2.0]).view([1] * 64 + [2])
    for call in (lambda: aten.sum(x), lambda: aten.argmax(x), lambda: aten.var(x)):
        with pytest.raises(ok.ShapeError, match="64 axes at most"):
            call()


@pytest.mark.parametrize(
    "names",
    [
        ("default", "new", "arg_new", "and", "float", "this", "char16_t"),
        ("T", "ok", "exp", "step0", "i", "OK_INLINE", "__FILE__", "linux", "e1"),
    ],
)
def test_arguments_may_have_names_that_cpp_has_taken(names, lib):
    schema = f"f({', '.join(f'Tensor {name}' for name in names)}) -> Tensor"
    expression = " + ".join(f"{2**i} * {name}" for i, name in enumerate(names))
    op = pointwise(lib, schema, PROMOTE, None, f"{expression} + 1e1 * ok::exp(0.f)")
    found = op(*(ok.tensor([float(i)]) for i in range(len(names))))
    assert found.item() == 10 + sum(i * 2**i for i in range(len(names)))


@pytest.mark.parametrize(("expression", "cause"), [("y + 1", "'y'"), ("x +", "expected")])
def test_a_bad_expression_is_reported_and_changes_nothing(expression, cause, lib):
    pointwise(lib, "f(Tensor x) -> Tensor", PROMOTE, np.negative, expression)
    out = ok.tensor([7.0])
    with expect_failure("Internal", match=f"return {expression};") as failure:
        ok.ops.demo.f.out(ok.tensor([1.0, 2.0]), out=out)
    lines = str(failure.error).splitlines()
    assert lines[0].startswith("demo::f.out: ") and cause in lines[1] and len(lines) <= 5
    assert out.tolist() == [7]
