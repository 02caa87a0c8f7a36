"""Each pass on its own, and the pictures of what it does."""

import itertools

import numpy as np
import pytest
from aten_graphs import assert_same_bits, aten, random_graph
from onnx_models import parse

import opkit as ok
from opkit import graph, viz
from opkit.graph import passes

REWRITES = [getattr(passes, name) for name in passes.__all__ if "memory" not in name.lower()]


def calls(g):
    return [node.op_name.removeprefix("aten::") for node in g.nodes if node.inputs][
        : -len(g.pushes)
    ]


@pytest.mark.parametrize("seed", range(26))
def test_passes_keep_the_results_in_any_order_and_leave_their_argument_alone(seed):
    g, feed = random_graph(seed)
    wanted = graph.run(g, feed)
    for rewrite in np.random.default_rng(seed).permutation(REWRITES * 2):
        before, new = [*map(repr, g.nodes), repr(g)], rewrite(g)
        assert new is not g and [*map(repr, g.nodes), repr(g)] == before
        assert_same_bits(graph.run(g := new, feed), wanted)


def test_onnx_nodes_with_named_lengths_are_folded_merged_and_removed():
    text = """g (float[n] x) => (y) <float two = {2}, float zwei = {2}> {
        a = Sqrt(two) b = Sqrt(zwei) c = Mul(x, a) d = Mul(x, b) dead = Exp(x) y = Add(c, d) }"""
    g = graph.from_onnx(parse(text))
    assert calls(passes.fold_constants(g)) == ["Mul", "Mul", "Exp", "Add"]
    assert calls(passes.merge_repeated_nodes(g)) == ["Sqrt", "Mul", "Exp", "Add"]
    assert calls(passes.remove_dead_nodes(g)) == ["Sqrt", "Sqrt", "Mul", "Mul", "Add"]
    lowered = passes.lower(g, {"x": (3,)})
    assert calls(lowered) == ["sqrt", "mul.Tensor", "sqrt", "mul.Tensor", "add.Tensor"]
    assert str(lowered["y"].shape) == "float32[3]"
    with pytest.raises(ok.UndecidedError, match="Pass input_shapes"):
        passes.lower(g)
    with pytest.raises(ok.ArgumentError, match="no input 'z'"):
        passes.lower(g, {"x": (3,), "z": (1,)})


@pytest.mark.parametrize("function", [*REWRITES, passes.plan_memory, graph.compile])
def test_what_is_no_graph_is_refused(function):
    with pytest.raises(ok.ArgumentError, match="Graph"):
        function("model.onnx")


def test_numbers_that_python_finds_equal_are_not_merged():
    g = graph.Graph()
    x = g.pull("x", "bool", [1])
    results = [g.call(aten.mul, x, n) for n in (0, 0.0, -0.0, False, 0)]
    results += [g.call(aten.mul, x, g.constant(n)) for n in (0.0, -0.0)]
    for place, result in enumerate(results):
        g.push(f"y{place}", result)
    assert len(calls(passes.merge_repeated_nodes(g))) == 6


def test_a_constant_node_that_fails_stays():
    g = graph.Graph()
    g.push("y", g.call(aten.remainder, g.constant([1]), g.constant([0])))
    with pytest.raises(ok.ZeroDivisorError, match="node 'remainder'"):
        graph.run(passes.fold_constants(g), {})


def centred():
    g = graph.Graph()
    x, bias = g.pull("x", "float32", ("n", 100)), g.pull("bias", "float32", (100,))
    y = g.call(aten.relu, g.call(aten.add, x, g.call(aten.neg, bias)))
    g.push("y", g.call(aten.abs, g.call(aten.sub, y, g.call(aten.mean, y, [1], True))))
    return g


def test_fusion_stops_at_other_shapes_and_where_it_would_make_a_cycle():
    fused = passes.fuse_pointwise(centred())
    assert calls(fused) == ["neg", "fused[add, relu]", "mean.dim", "fused[sub, abs]"]
    assert str(graph.infer(fused).values["abs"]) == "float32[n, 100]"
    feed = {
        "x": np.linspace(-1, 1, 5000, dtype="f").reshape(50, 100),
        "bias": np.ones(100, "f") / 9,
    }
    assert_same_bits(graph.run(fused, feed), graph.run(centred(), feed))


def test_gradients_flow_through_a_fused_node():
    g = passes.fuse_pointwise(graph.capture(lambda x: x * x + x, {"x": ok.empty(5000)}))
    x = ok.tensor(np.full(5000, 3, np.float32)).requires_grad_()
    graph.run(g, {"x": x})[0].sum().backward()
    assert (x.grad.numpy() == 7).all()


@pytest.mark.parametrize("seed", range(26))
def test_blocks_that_live_together_lie_apart(seed):
    plan = passes.plan_memory(random_graph(seed, length=9, nodes=60)[0])
    for a, b in itertools.combinations(plan.blocks, 2):
        meet = a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        assert not (meet and a.first <= b.last and b.first <= a.last)
    assert all(block.offset % 64 == 0 for block in plan.blocks) and plan.peak <= plan.nbytes
    for step, live in enumerate(plan.live):
        assert live == sum(b.nbytes for b in plan.blocks if b.first <= step <= b.last)


def test_a_view_keeps_its_storage_alive_and_the_picture_says_it_all():
    def body(x):
        first = aten.flip(x, [0])
        return aten.flip(aten.t(first) + aten.flip(aten.flip(first, [1]), [0]), [0])

    picture = viz.draw(passes.plan_memory(graph.capture(body, {"x": ok.empty((5, 5))})))
    assert picture.text.splitlines()[:6] == [
        "arena of 384 bytes, 1.00 times the peak of live values (384); without reuse 512",
        "flip: 128 bytes at 0, steps 0 to 3",
        "flip_3: 128 bytes at 128, steps 1 to 2",
        "flip_4: 128 bytes at 256, steps 2 to 3",
        "add: 128 bytes at 128, steps 3 to 4",
        "step 0, aten::flip: 128 bytes live",
    ]
    assert picture.png.startswith(b"\x89PNG")
    assert viz.draw(passes.plan_memory(graph.Graph())).png.startswith(b"\x89PNG")


def test_a_picture_marks_inputs_from_beyond_its_edge_and_can_show_constants():
    picture = viz.draw(centred(), around="abs", most=2)
    assert picture.text.splitlines()[0] == "aten::sub.Tensor(…relu, …mean) -> sub"
    assert picture.png.startswith(b"\x89PNG")
    g = graph.from_onnx(parse("g (float x) => (y) <float k = {2}> { r = Sqrt(k) y = Mul(x, r) }"))
    assert "Sqrt" not in viz.draw(g).text and "Sqrt(k) -> r" in viz.draw(g, constants=True).text
