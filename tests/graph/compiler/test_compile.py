"""`graph.compile` gives what `graph.run` gives."""

import copy
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aten_graphs import assert_same_bits, aten, random_graph

import opkit as ok
from opkit import graph, kernels
from opkit.core import progress


def built(function, *dims, dtype="float32"):
    """The graph of `function(call, *inputs)`, whose inputs are named a, b and so on."""
    g = graph.Graph()
    results = function(g.call, *(g.pull(n, dtype, d) for n, d in zip("abc", dims, strict=False)))
    for place, result in enumerate(results if isinstance(results, list) else [results]):
        g.push(f"y{place}", result)
    return g


def gated(call, a, b):
    y = call(aten.add, call(aten.mul, a, b), a)
    return call(aten.mul, y, call(aten.sigmoid, y))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def checked(g, feed):
    """The program, after two calls that must both give run's bits."""
    before, compiled = repr(g), graph.compile(g)
    wanted = graph.run(g, feed)
    for found in (compiled(feed), compiled(feed)):
        assert_same_bits(found, wanted)
    assert repr(g) == before
    return compiled.program(feed)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph(seed):
    g, feed = random_graph(seed)
    program = checked(g, feed)
    assert_same_bits(graph.run(program.graph, feed), graph.run(g, feed))


@pytest.mark.parametrize("seed", range(2))
def test_a_random_graph_in_generated_loops_has_the_bits_of_one_call_at_a_time(seed):
    with ok.kernel_library("optimized"):
        checked(*random_graph(seed, length=19, nodes=9))


def test_a_chain_is_one_loop_with_no_intermediate_value():
    feed = {"a": floats(70_001), "b": floats(70_001, seed=1)[::-1]}
    program = checked(built(gated, ["n"], ["n"]), feed)
    assert program.plan.steps == ("fused[mul, add, sigmoid, mul]",) and program.plan.nbytes == 0
    assert program.source.count("OK_INLINE auto step") == 4
    assert "1 step: 1 generated loop" in repr(program)


def test_each_step_of_a_loop_is_rounded_to_its_dtype():
    g = built(lambda call, a: call(aten.sub, call(aten.add, a, 2048), 2048), [5000], dtype="half")
    (y,) = graph.compile(g)({"a": np.full(5000, 0.5, np.float16)})
    assert not y.numpy().any()  # in float32 it would be 0.5


def test_a_result_does_not_replace_an_input_that_is_also_read_transposed():
    def body(call, a):
        x = call(aten.flip, a, [0])
        return call(aten.flip, call(aten.add, x, call(aten.t, x)), [1])

    plan = checked(built(body, [70, 70]), {"a": floats(70, 70)}).plan
    assert [len(block.values) for block in plan.blocks] == [1, 1]


def test_no_result_shares_memory_with_anything():
    def body(call, a):
        inner = call(aten.flip, a, [0])
        first, again, folded = call(aten.neg, inner), call(aten.neg, inner), call(aten.ones, [3])
        return [a, call(aten.t, a), inner, inner, call(aten.t, inner), first, again, folded]

    g, x = built(body, [2, 3]), floats(2, 3)
    g.push("weight", g.constant([1.0]))
    compiled, wanted = graph.compile(g), graph.run(g, {"a": x})
    kept, spoiled = compiled({"a": x}), compiled({"a": x + 1})
    arrays = [x, *(each.numpy() for each in (*kept, *spoiled))]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
    for each in spoiled:
        each.numpy()[...] = 7
    assert_same_bits(kept + compiled({"a": x}), wanted * 2)


def test_programs_share_the_folded_weights():
    g = graph.Graph()
    weight = g.call(aten.exp, g.call(aten.t, g.constant(floats(9, 20))))
    g.push("y", g.call(aten.mm, g.pull("x", "float32", ["n", 20]), weight))
    compiled, weights = graph.compile(g), []
    for n in range(40):
        feed = {"x": floats(n, 20)}
        with ok.kernel_library("optimized"):  # BLAS's bits depend on the layout, which packing sets
            assert_same_bits(compiled(feed), graph.run(g, feed))
            program = compiled.program(feed)
            assert compiled.program(feed) is program
        weights.append(program.graph["pack_matrix"].node.attributes["value"].tensor)
    assert all(each is weights[0] for each in weights)
    assert repr(compiled).startswith("compiled graph, with 3 programs")  # for 0, 1 and more
    assert_same_bits(copy.deepcopy(compiled)(feed), compiled(feed))


def test_a_tensor_that_starts_inside_its_storage():
    g, whole = built(lambda call, a: call(aten.neg, call(aten.slice, a, 0, 1)), [3]), floats(4, 3)
    compiled = graph.compile(g)
    for row, wanted in zip(ok.from_numpy(whole), whole, strict=True):
        assert compiled({"a": row})[0].tolist() == (-wanted[1:]).tolist()


def test_a_diagonal_is_a_view_like_any_other():
    g = built(lambda call, a: call(aten.neg, call(aten.diagonal, a, 1)), [3, 3])
    assert checked(g, {"a": floats(3, 3)}).plan.steps == ("aten::neg",)


def test_as_strided_sees_the_storage_that_run_shows_it():
    def body(call, a):
        once = call(aten.as_strided, call(aten.neg, call(aten.t, a)), [2], [3], 1)
        return [call(aten.as_strided, once, [3], [1], 2), call(aten.as_strided, a, [2], [1], 0)]

    checked(built(body, [2, 3]), {"a": ok.from_numpy(floats(3, 3))[1:]})


def test_threads_that_call_at_once_get_their_own_results():
    g = built(lambda call, a: call(aten.flip, call(aten.neg, call(aten.flip, a, [0])), [0]), ["n"])
    compiled = graph.compile(g)

    def works(seed):
        x = floats(3000 + seed % 20, seed=seed)
        return all(np.array_equal(compiled({"a": x})[0].numpy(), -x) for _ in range(10))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(works, range(100)))


def test_a_chain_longer_than_pythons_stack_is_cut_into_loops_that_share_one_block():
    def body(call, a):
        for _ in range(1500):
            a = call(aten.add.Tensor, a, 1)
        return a

    compiled, feed = graph.compile(built(body, [4096])), {"a": np.zeros(4096, np.float32)}
    assert (compiled(feed)[0].numpy() == 1500).all()
    plan = compiled.program(feed).plan
    assert (len(plan.steps), plan.nbytes) == (24, 4096 * 4)


@pytest.mark.parametrize(
    "feed",
    [
        {"a": [1, 2], "b": [1, 0]},
        {"a": [1, 2]},
        {"a": [1, 2], "b": [1, 2], "c": 0},
        {"a": [1, 2], "b": [1, 2, 3]},
        {"a": [[1]], "b": [1]},
        {"a": floats(2), "b": [1, 2]},
        {"a": ok.empty(2, "int64", "meta"), "b": [1, 2]},
        {"a": [9, 2], "b": [1, 1]},
        {"a": np.ones(5000, int), "b": np.arange(5000)},
        [1, 2],
    ],
)
def test_errors_are_those_of_run(feed):
    def body(call, a, b):
        quotient = call(aten.div, call(aten.abs, a), b, rounding_mode="floor")
        return call(aten.index_select, a, 0, call(aten.abs, quotient))

    g = built(body, ["n"], ["m"], dtype="int64")
    compiled = graph.compile(g)
    with pytest.raises(ok.OpkitError) as wanted:
        graph.run(g, feed)
    with pytest.raises(wanted.type) as found:
        compiled(feed)
    assert str(found.value) == str(wanted.value)
    assert compiled({"a": [1, 0], "b": [1, 1]})[0].tolist() == [0, 1]


def test_random_nodes_draw_what_run_draws():
    def body(call, a):
        draws = [call(aten.rand, [3]), call(aten.rand, [3]), call(aten.randn, [3])]
        dropped = [call(aten.native_dropout, call(aten.ones, [30]), 0.5, True)[0] for _ in "ab"]
        return [call(aten.add, call(aten.sub, *draws[:2]), a), draws[2], *dropped]

    g, feed = built(body, [3]), {"a": floats(3)}
    compiled = graph.compile(g)
    ok.manual_seed(0)
    wanted = graph.run(g, feed) + graph.run(g, feed)
    ok.manual_seed(0)
    assert_same_bits(compiled(feed) + compiled(feed), wanted)


def test_operators_of_a_user(lib):
    schema, rule = "{}(Tensor self) -> Tensor".format, kernels.same()
    in_c = kernels.pointwise(lib, schema("in_c"), rule, lambda x: x * 3, "self * 3")
    in_numpy = kernels.pointwise(lib, schema("in_numpy"), rule, lambda x: x + 1)
    kernels.general(lib, schema("general"), rule, lambda self: self.lens)(lambda self: self[::-1])
    plain = lib.define(schema("plain"))
    lib.impl("plain", lambda x: ok.from_numpy(x.numpy()[::-1]), "CPU")
    lib.impl("plain", lambda x: ok.empty(x.shape, x.dtype, "meta"), "Meta")
    general = ok.find_op(plain.name.replace("plain", "general"))

    def body(call, a):
        for op in (in_c, aten.neg, plain, in_numpy, general, aten.neg, in_c):
            a = call(op, a)
        return a

    g, feed = built(body, ["n"]), {"a": floats(5000)}
    program = checked(g, feed)
    assert list(program.kept) == ["plain"] and "2 generated loops" in repr(program)
    lib.impl("plain", lambda x: ok.empty(5, x.dtype, "meta"), "Meta")
    assert "does not give the shape inferred" in repr(checked(g, feed))


def test_a_kernel_of_a_user_runs_once_for_each_node_in_each_call(lib):
    count = itertools.count()
    plain = lib.op("plain(Tensor x) -> Tensor", lambda x: x + next(count))
    derived = kernels.pointwise(
        lib, "derived(Tensor x) -> Tensor", kernels.same(), lambda x: x + next(count)
    )
    g = graph.Graph()
    zero = g.constant(0)
    for place, op in enumerate((plain, plain, derived, derived)):
        g.push(f"y{place}", g.call(op, zero))
    compiled = graph.compile(g)
    assert [y.item() for y in compiled({}) + compiled({})] == list(range(8))


def test_a_kernel_that_is_overridden_later_is_used():
    compiled = graph.compile(built(lambda call, a: call(aten.neg, call(aten.abs, a)), [1]))
    assert compiled({"a": [2.0]})[0].item() == -2
    with ok.Library("aten", "test") as override:
        override.impl("abs", lambda x: x * 5, "CPU")
        assert compiled({"a": [2.0]})[0].item() == -10
    assert compiled({"a": [2.0]})[0].item() == -2


def test_gradients_and_autocast_go_node_by_node():
    compiled = graph.compile(built(lambda call, a: call(aten.mm, a, a), [1, 1]))
    x = ok.tensor([[3.0]]).requires_grad_()
    with ok.no_grad():
        assert not compiled({"a": x})[0].requires_grad
    compiled({"a": x})[0].sum().backward()
    assert x.grad.item() == 6
    with ok.autocast("cpu"):
        assert compiled({"a": [[3.0]]})[0].dtype.name == "bfloat16"


def test_a_trace_shows_neither_compiling_nor_bound_steps():
    compiled = graph.compile(built(gated, [1], [1]))
    with ok.trace() as calls:
        compiled({"a": [1.0], "b": [2.0]})
    assert not calls


def test_a_kernel_that_brings_a_gradient_of_its_own_keeps_it(lib):
    weight = ok.tensor([3.0]).requires_grad_()
    scaled = lib.op("scaled(Tensor x) -> Tensor", lambda x: x * weight)
    lib.impl("scaled", lambda x: ok.empty(x.shape, x.dtype, "meta"), "Meta")
    g = built(lambda call, a: call(aten.neg, call(scaled, a)), [1])
    graph.compile(g)({"a": [2.0]})[0].sum().backward()
    assert weight.grad.item() == -2


def test_the_portable_library_fuses_nothing_and_says_so():
    with ok.kernel_library("portable"):
        program = checked(built(gated, ["n"], ["n"]), {"a": floats(9000), "b": floats(9000)})
    assert len(program.plan.steps) == 4 and "nothing is fused" in repr(program)


def test_without_a_compiler():
    script = """
import sys; sys.modules["ziglang"] = None
import numpy as np, opkit as ok; from opkit import graph
compiled = graph.compile(graph.capture(lambda x: x * x + x, {"x": ok.empty(70_000)}))
print(compiled({"x": np.ones(70_000, "float32")})[0].numpy().sum(), compiled)"""
    environment = os.environ | {"PATH": "", "OPKIT_CXX": ""}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.startswith(b"140000.0") and b"no working C++ compiler" in done.stdout


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.delenv("OPKIT_PROGRESS", raising=False)
    g, feed = built(gated, [1], [1]), {"a": [1.0], "b": [2.0]}
    graph.run(g, feed)
    assert "running the graph, 1 of 7" in capsys.readouterr().err
    graph.compile(g)(feed)
    shown = capsys.readouterr().err
    assert "compiling the graph" in shown and "running the graph, 1 of 1" in shown


def test_a_tensor_that_a_users_composite_holds_is_read_in_every_call():
    weight, feed = ok.tensor([1.0, 2.0]), {"a": np.ones(2, np.float32)}
    with ok.Library("holding") as lib:
        kernels.composite(lib, "scaled(Tensor x) -> Tensor")(lambda x: x * (weight + 1))
        compiled = graph.compile(built(lambda call, a: call(ok.ops.holding.scaled, a), (2,)))
        assert compiled(feed)[0].tolist() == [2, 3]
        weight.mul_(10)
        assert compiled(feed)[0].tolist() == [11, 21]
