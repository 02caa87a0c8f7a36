"""`graph.compile` on the other dialects: ONNX, loco's canonical nodes and PyTorch's exports."""

import inspect
import re
import warnings

import numpy as np
import pytest
from aten_graphs import assert_same_bits
from onnx_models import parse, run_in_runtime
from random_graphs import Generator

import opkit as ok
from opkit import graph
from opkit.course.networks import network
from opkit.graph.onnx.table import FUNCTIONS, TAGS


def checked(g, *feeds):
    """The last feed's program, after each has given run's bits with the same seed."""
    compiled = graph.compile(g)
    for feed in feeds:
        results = []
        for call in (compiled, lambda feed: graph.run(g, feed)):
            ok.manual_seed(0)
            results.append(call(feed) + call(feed))
        assert_same_bits(*results)
    return compiled.program(feed)


@pytest.mark.parametrize("seed", range(15))
def test_a_random_graph_gives_the_runtimes_values(onnxruntime, seed):
    generator = Generator(onnxruntime, seed)
    model = generator.grown(12)
    found = graph.compile(graph.from_onnx(model))(generator.feed)
    for ours, theirs in zip(found, run_in_runtime(onnxruntime, model, generator.feed), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, 1e-4, 1e-5, strict=True)


def test_a_network_gives_the_runtimes_values_in_a_tight_arena(onnxruntime):
    model, feed = network("resnet50"), {"gpu_0/data_0": np.ones((1, 3, 224, 224), np.float32)}
    feed["gpu_0/data_0"] *= np.random.default_rng(0).standard_normal((3, 224, 224), np.float32)
    model.graph.output.add(name=model.graph.node[-1].input[0])  # the softmax would hide errors
    compiled = graph.compile(graph.from_onnx(model))
    for ours, theirs in zip(compiled(feed), run_in_runtime(onnxruntime, model, feed), strict=True):
        assert np.abs(ours.numpy() - theirs).max() <= 1e-4 * np.abs(theirs).max()
    program = compiled.program(feed)
    assert not program.kept and program.plan.nbytes <= 1.15 * program.plan.peak
    assert not any("batch_norm" in step for step in program.plan.steps)


def test_arithmetic_on_shapes_leaves_no_step():
    text = """g (float[n, m] x) => (y) <int64[1] one = {1}> {
        s = Shape(x) p = ReduceProd(s) wanted = Concat<axis = 0>(one, p)
        r = Reshape(x, wanted) y = Neg(r) }"""
    program = checked(graph.from_onnx(parse(text)), {"x": [[1, 2]]}, {"x": [[1], [2], [3]]})
    assert program.plan.steps == ("aten::neg",)


def test_a_shape_that_is_an_input_is_read_in_every_call():
    text = "g (float[6] x, int64[2] s) => (y) { a = Neg(x) r = Reshape(a, s) y = Abs(r) }"
    feeds = [{"x": range(6), "s": s} for s in ([2, 3], [6, 1])]
    program = checked(graph.from_onnx(parse(text)), *feeds)
    assert list(program.kept) == ["r"] and "reads elements" in program.kept["r"]


BRANCHES = """then_branch = a () => (t) { t = Add(twin, same) },
    else_branch = b () => (e) { r = RandomUniformLike(k) e = Mul(first, r) }"""
BEFORE = "first = Neg(x) twin = Neg(x) same = Identity(x) k = Constant<value_floats = [1.0, 2.0]>()"


def test_a_subgraph_finds_values_that_were_merged_and_the_nodes_after_it_are_lowered():
    text = f"g (float[2] x, bool c) => (y) {{ {BEFORE} i = If(c) <{BRANCHES}> y = Abs(i) }}"
    g = graph.from_onnx(parse(text))
    program = checked(g, *({"x": [1, -2], "c": c} for c in (True, False)))
    assert list(program.kept) == ["i"] and program.plan.steps == ("aten::neg", "If", "aten::abs")
    branch = g["i"].node.attributes["then_branch"]
    assert all(value.shape is None for value in branch.values.values())


def test_a_branch_that_constants_choose_is_inlined_and_still_draws():
    text = f"g (float[2] x) => (y) <bool c = {{0}}> {{ {BEFORE} y = If(c) <{BRANCHES}> }}"
    g = graph.from_onnx(parse(text))
    program = checked(g, {"x": [1, -2]})
    assert not program.kept and "aten::rand" in program.plan.steps


def test_a_subgraph_that_draws_is_not_folded():
    text = (
        f"g () => (y) <bool c = {{0}}, float[2] x = {{1, 2}}> {{ {BEFORE} y = If(c) <{BRANCHES}> }}"
    )
    folded = graph.passes.fold_constants(graph.from_onnx(parse(text)))
    assert [node.op_name for node in folded.nodes if node.inputs] == ["If", "Push"]
    assert graph.run(folded, {})[0].tolist() != graph.run(folded, {})[0].tolist()


def test_a_draw_moves_the_generator_on_though_only_its_shape_is_used():
    text = """g (float[2] x) => (s, y) {
        r = RandomNormalLike(x) s = Shape(r) y = RandomUniformLike(x) }"""
    checked(graph.from_onnx(parse(text)), {"x": [1, 2]})


def test_exactly_the_onnx_operators_that_draw_are_tagged_as_random():
    def draws(function):
        module = inspect.getsource(inspect.getmodule(function) or inspect)
        return bool(re.search(r"generator\(|np\.random|aten\.(rand|native_dropout)", module))

    for name, versions in FUNCTIONS.items():
        is_tagged = ok.Tag.nondeterministic_seeded in TAGS[name]
        assert is_tagged == any(map(draws, versions.values())), name


def test_a_cast_of_bits():
    text = "g (float[2] x) => (y) { a = Neg(x) b = BitCast<to = 6>(a) y = Abs(b) }"
    assert list(checked(graph.from_onnx(parse(text, 26)), {"x": [1, -2]}).kept) == ["b"]


def test_an_error_names_the_onnx_node():
    g = graph.from_onnx(parse("g (int64[2] x) => (y) { z = Sub(x, x) y = Div(x, z) }"))
    with pytest.raises(ok.ZeroDivisorError, match=r"^node 'y' \(Div\): aten::div"):
        graph.compile(g)({"x": [1, 2]})


def test_a_registered_function_runs_in_every_call_even_if_it_comes_later(lib):
    compiled = graph.compile(graph.from_onnx(parse("g (float x) => (y) { y = Neg(x) }")))
    assert compiled({"x": 1})[0].item() == -1
    factors = [2]
    graph.register_onnx(lib, "Neg", lambda x: x * factors[-1])
    assert compiled({"x": 1})[0].item() == 2
    factors.append(3)
    assert compiled({"x": 1})[0].item() == 3


@pytest.mark.parametrize("is_sized_by_data", [False, True])
def test_canonical_nodes(is_sized_by_data):
    g = graph.Graph()
    x = g.pull("x", "float32", (2, 2))
    rows = g.call(ok.ops.aten.masked_select, x, g.call(ok.ops.aten.gt, x, 0))
    left = g.call(ok.ops.aten.view, rows, [-1, 2]) if is_sized_by_data else x
    matrices = [g.add("canonical", "MatrixEncode", [each]) for each in (left, x)]
    product = g.add("canonical", "ReLU", [g.add("canonical", "MatMul", matrices)])
    g.push("y", g.add("canonical", "MatrixDecode", [product], attributes={"layout": "WH"}))
    assert bool(checked(g, {"x": [[1, -2], [3, -4]]}).kept) == is_sized_by_data


def test_an_export_that_computes_with_its_sizes(torch):
    class Model(torch.nn.Module):
        def forward(self, x):
            flat = x.t().reshape(x.shape[0] * 2, -1) * x.shape[0] + 1
            return flat, x[x > 0] + x.shape[0]

    with warnings.catch_warnings(action="ignore"):
        sizes = [{0: torch.export.Dim.DYNAMIC}]
        g = graph.from_torch(
            torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=sizes)
        )
    checked(g, *({"x": torch.arange(n * 4.0).reshape(n, 4) - 5} for n in (3, 5)))
