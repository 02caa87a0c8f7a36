"""One program serves every size that passes its guards, and gives what `graph.run` gives."""

import numpy as np
import pytest
from aten_graphs import assert_same_bits, aten, random_graph
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.backends.cpu import threads
from opkit.backends.launch import launch_hook
from opkit.core.dims import select, symbol
from opkit.graph.compiler.formulas import Evaluation, Formulas
from opkit.graph.compiler.segment import Segment

RNG = np.random.default_rng(0)


@pytest.fixture
def compiled_segments(monkeypatch):
    made, init = [], Segment.__init__
    monkeypatch.setattr(Segment, "__init__", lambda *args: (init(*args), made.append(args[0]))[0])
    return made


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def assert_like_run(compiled, g, feed, device="cpu"):
    for found, wanted in zip(compiled(feed), graph.run(g, feed, device), strict=True):
        assert (found.device, found.dtype, found.shape) == (device, wanted.dtype, wanted.shape)
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), 2e-5, 2e-5)


ENCODER = """g (float[batch, n, 64] x, float[batch, n] mask) => (y, total)
    <int64 zero = {0}, int64 one = {1}, int64[1] axis = {0}, int64[1] last = {-1},
     int64[2] heads = {4, 16}, int64[1] width = {64}, int64[2] middle = {1, 2}> {
    shape = Shape<end = 2>(x)
    split = Concat<axis = 0>(shape, heads)
    byhead = Reshape(x, split)
    q = Transpose<perm = [0, 2, 1, 3]>(byhead)
    k = Transpose<perm = [0, 2, 3, 1]>(byhead)
    scores = MatMul(q, k)
    wide = Unsqueeze(mask, middle)
    masked = Add(scores, wide)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Concat<axis = 0>(shape, width)
    flat = Reshape(back, joined)
    sum = Add(flat, x)
    mean = ReduceMean(sum, last)
    y = Sub(sum, mean)
    both = Concat<axis = 1>(y, x)
    total = ReduceSum(both, last) }"""


def test_one_program_serves_all_lengths_from_one_native_call(compiled_segments, monkeypatch):
    g = graph.from_onnx(parse(ENCODER, 18))
    compiled = graph.compile(g)
    for batch, n in [(3, 40), (2, 2), (4, 4), (2, 16), (5, 64), (3, 3), (2, 301), (16, 7)]:
        feed = {"x": floats(batch, n, 64) / 4, "mask": floats(batch, n)}
        assert_like_run(compiled, g, feed)
        plan = compiled.program(feed).plan
        for a in plan.blocks:
            live = [
                b for b in plan.blocks if b is not a and b.first <= a.last and a.first <= b.last
            ]
            assert all(
                a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset for b in live
            )
    assert len(compiled_segments) == 1
    calls, run_all = [], threads.runtime().run_all
    monkeypatch.setattr(threads.runtime(), "run_all", lambda *args: calls.append(run_all(*args)))
    monkeypatch.setattr(threads.runtime(), "run", None)
    compiled({"x": floats(2, 9, 64), "mask": floats(2, 9)})
    assert len(calls) == 1


def test_lengths_of_0_and_1_get_programs_of_their_own(compiled_segments):
    g = graph.Graph()
    a, b = (g.pull(name, "float32", [name * 2]) for name in "ab")
    g.push("y", g.call(aten.slice, g.call(aten.add, a, b), 0, 1))
    compiled = graph.compile(g)
    for m, n in [(5, 5), (7, 7), (1, 6), (1, 9), (6, 1), (2, 2), (0, 0), (0, 1), (1, 1), (9, 9)]:
        feed = {"a": floats(m), "b": floats(n)}
        assert_same_bits(compiled(feed), graph.run(g, feed))
    assert len(compiled_segments) == 7


def test_a_call_that_fails_does_not_spoil_the_program():
    g = graph.Graph()
    g.push("y", g.call(aten.add, *(g.pull(name, "float32", [name * 2]) for name in "ab")))
    compiled = graph.compile(g)
    with pytest.raises(ok.ShapeError, match=r"shapes \(2,\) and \(3,\) do not broadcast"):
        compiled({"a": floats(2), "b": floats(3)})
    feed = {"a": floats(3), "b": floats(3)}
    assert_same_bits(compiled(feed), graph.run(g, feed))
    assert not compiled.program(feed).kept


@pytest.mark.parametrize(
    "view",
    [lambda n: floats(3, n).T, lambda n: floats(40, 8)[:n, ::3], lambda n: floats(n, 3)[::-1]],
)
def test_strides_follow_the_sizes(view, compiled_segments):
    g = graph.Graph()
    g.push("y", g.call(aten.mul, g.pull("x", "float32", ["n", 3]), 2))
    compiled = graph.compile(g)
    for n in (5, 3, 30):
        with ok.kernel_library("optimized"):
            assert_same_bits(compiled({"x": (x := view(n))}), graph.run(g, {"x": x}))
    assert len(compiled_segments) == 1


def test_a_branch_on_a_length_is_a_guard():
    text = """g (float[n] x) => (y) <int64 limit = {4}> { n = Size(x) long = Greater(n, limit)
        y = If(long) <then_branch = a () => (t) { t = Neg(x) },
                      else_branch = b () => (e) { e = Abs(x) }> }"""
    g = graph.from_onnx(parse(text))
    compiled = graph.compile(g)
    for n, guard in [(9, "n >= 5"), (4, "n <= 4"), (5, "n >= 5")]:
        feed = {"x": floats(n)}
        assert_same_bits(compiled(feed), graph.run(g, feed))
        assert guard in repr(compiled.program(feed)) and not compiled.program(feed).kept


def test_a_length_may_be_an_output_or_an_operand():
    text = """g (float[n, m] x) => (s, y) { s = Shape(x) count = Size(x)
        f = Cast<to = 1>(count) y = Div(x, f) }"""
    g = graph.from_onnx(parse(text))
    compiled = graph.compile(g)
    for shape in [(2, 3), (7, 5)]:
        feed = {"x": floats(*shape)}
        assert_same_bits(compiled(feed), graph.run(g, feed))
        assert_same_bits(graph.run(compiled.program(feed).graph, feed), graph.run(g, feed))


def test_after_a_shape_that_depends_on_data_the_rest_is_compiled(compiled_segments):
    g = graph.Graph()
    x = g.pull("x", "float32", ["n"])
    doubled, weight = g.call(aten.mul, x, 2), g.call(aten.exp, g.constant(floats(3)))
    first = g.call(aten.outer, doubled, weight)
    kept = g.call(aten.masked_select, doubled, g.call(aten.gt, g.call(aten.sum, first, [1]), 0))
    scaled = g.call(aten.sigmoid, g.call(aten.mul, g.call(aten.unsqueeze, kept, 1), weight))
    g.push("y", g.call(aten.cat, [scaled, first]))
    g.push("same", x)
    compiled = graph.compile(g)
    assert "once a call has given" in repr(compiled.program({"x": floats(5000)}))
    for n in (5000, 6000, 4500):
        feed = {"x": floats(n)}
        assert_like_run(compiled, g, feed)
        assert not np.shares_memory(compiled(feed)[1].numpy(), feed["x"])
    program = compiled.program(feed)
    assert list(program.kept) == ["masked_select"] and "ok::sigmoid" in program.source
    assert len(compiled_segments) == 2
    assert_like_run(lambda feed: graph.run(program.graph, feed), g, feed)
    assert_like_run(compiled, g, {"x": -np.ones(5000, np.float32)})


def test_formulas_give_what_their_expressions_do():
    n, m = symbol("n"), symbol("m")
    written = [
        lambda n, m: (n * m + 3) // 4 - n % 3,
        lambda n, m: ok.kernels.minimum(n * n, 7 * m) * ok.kernels.maximum(n - m, 2),
        lambda n, m: select((n > m) & (m != 0), n // ok.kernels.maximum(m, 1), 5 - n),
    ]
    formulas = Formulas()
    for sizes in RNG.integers(0, 9, (50, 2)).tolist():
        at = Evaluation(formulas, dict(zip("nm", sizes, strict=True)))
        assert [at.number(each(n, m)) for each in written] == [each(*sizes) for each in written]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_at_other_sizes(seed):
    g, feed = random_graph(seed, are_named=True)
    compiled = graph.compile(g)
    for grow in (0, 3, -2, 1):
        sized = {
            name: np.resize(x, [n + grow * (n > 1) for n in x.shape]) if grow else x
            for name, x in feed.items()
        }
        try:
            wanted = graph.run(g, sized)
        except ok.OpkitError as error:
            with pytest.raises(type(error)):
                compiled(sized)
        else:
            assert_same_bits(compiled(sized), wanted)


def test_on_a_gpu_it_fuses_and_plans_an_arena(cuda_device):
    g = graph.Graph()
    x, weight = g.pull("x", "float32", ["n", 8]), g.call(aten.t, g.constant(floats(8, 8)))
    y = g.call(aten.add, g.call(aten.mm, x, weight), g.constant(floats(8)))
    gate = g.call(aten.mul, y, g.call(aten.sigmoid, g.call(aten.mul, y, 1.702)))
    kept = g.call(aten.masked_select, gate, g.call(aten.gt, gate, 0))
    g.push("sorted", g.call(aten.sort, g.call(aten.exp, g.call(aten.neg, kept)))[0])
    g.push("total", g.call(aten.sum, gate, [0]))
    g.push("weight", weight)
    compiled = graph.compile(g, device=cuda_device)
    for n in (5, 33):
        feed = {"x": floats(n, 8)}
        assert_like_run(compiled, g, feed, cuda_device)
    counts = []
    for call in (compiled, lambda feed: graph.run(g, feed, cuda_device)):
        with launch_hook(lambda kernel, call=call: counts.append(call)):
            call(feed)
    program = compiled.program(feed)
    launched = counts.count(compiled)  # the fallback node's too
    assert 0 < len(program.launches) <= launched <= len(counts) - launched - 3
    assert program.plan.steps[1] == "fused[add, mul, sigmoid, mul, gt]"
    assert program.plan.nbytes == 1088  # the product alone: 33 rows of 32 bytes, in whole lines


def test_meta_has_nothing_to_compile():
    with pytest.raises(ok.DeviceError, match=r"use graph\.infer"):
        graph.compile(graph.Graph(), device="meta")


def test_one_program_pools_and_resizes_back_at_odd_and_even_sizes():
    text = """g (float[b, 2, h, w] x) => (y) { sizes = Shape(x)
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)
        y = Resize<mode = "linear">(small, , , sizes) }"""
    g = graph.from_onnx(parse(text, 19))
    compiled = graph.compile(g)
    for batch, *lens in [(2, 8, 8), (3, 7, 8), (2, 10, 13)]:
        feed = {"x": floats(batch, 2, *lens)}
        assert_like_run(compiled, g, feed)
    assert not compiled.program(feed).kept
    assert repr(compiled).startswith("compiled graph, with one program")


@pytest.mark.parametrize(
    ("coordinates", "kept"), [("asymmetric", []), ("half_pixel_symmetric", ["y"])]
)
def test_resize_by_scales_is_lowered_unless_it_needs_a_length_as_a_number(coordinates, kept):
    text = f"""g (float[1, 2, h, w] x) => (y) <float[4] scales = {{1, 1, 2, 1.5}}> {{
        y = Resize<coordinate_transformation_mode = "{coordinates}">(x, , scales) }}"""
    g = graph.from_onnx(parse(text, 19))
    compiled = graph.compile(g)
    for lens in [(4, 4), (3, 7), (9, 2)]:
        feed = {"x": floats(1, 2, *lens)}
        assert_like_run(compiled, g, feed)
    assert list(compiled.program(feed).kept) == kept
    assert repr(compiled).startswith("compiled graph, with one program")
