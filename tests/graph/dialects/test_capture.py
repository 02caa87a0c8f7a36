"""Capturing a function's calls as a graph."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.graph import passes


def random(*shape):
    return ok.tensor(np.random.default_rng(sum(shape)).standard_normal(shape), "float32")


def ops_of(g):
    return [node.op_name for node in g.nodes if node.dialect == "aten"]


def test_the_graph_computes_what_the_function_does_on_other_inputs():
    weight = random(3, 4).requires_grad_()

    def layer(x, bias):
        hidden = (x @ weight + bias).relu()
        return hidden.t().reshape(-1), hidden.sum() * 2 + ok.ops.aten.ones([])

    g = graph.capture(layer, {"x": random(2, 3), "bias": random(4)})
    assert ops_of(g)[:3] == ["aten::mm", "aten::add.Tensor", "aten::relu"]
    assert not graph.infer(g).unknowns
    x, bias = random(2, 3) * 3, random(4) + 1
    for found, wanted in zip(graph.run(g, {"x": x, "bias": bias}), layer(x, bias), strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted.detach().numpy(), strict=True)


def test_meta_examples_capture_without_computing():
    g = graph.capture(lambda x: x.exp().sum(), {"x": ok.empty((3,), device="meta")})
    assert graph.run(g, {"x": [0.0, 0.0, 0.0]})[0].item() == 3


def test_one_example_for_two_inputs_still_makes_two():
    same = ok.tensor([1.0])
    g = graph.capture(lambda a, b: a - b, {"a": same, "b": same})
    assert graph.run(g, {"a": [5.0], "b": [3.0]})[0].tolist() == [2]


def test_in_place_calls_become_functional_and_keep_the_dtype():
    def accumulate(x):
        total = x * 2
        total += ok.tensor([0.5], "float64")
        return total

    g = graph.capture(accumulate, {"x": ok.tensor([1.0])})
    (found,) = graph.run(g, {"x": [3.0]})
    assert (found.tolist(), found.dtype) == ([6.5], np.float32)


def test_writes_that_a_graph_cannot_express_are_refused():
    def through_a_view(x):
        y = x * 2
        y[0] += 1
        return y

    with pytest.raises(ok.GraphError, match="another view"):
        graph.capture(through_a_view, {"x": random(2)})
    with pytest.raises(ok.GraphError, match="writes to an argument"):
        graph.capture(lambda x: ok.ops.aten.exp(x, out=ok.empty(2)), {"x": random(2)})
    with pytest.raises(ok.ArgumentError, match="must return tensors"):
        graph.capture(lambda x: None, {"x": random(2)})


def swapped_through_numpy(x):
    y = x * 2
    array = y.numpy()
    y += x
    return x * float(array[0])


def gradient_of_a_square(x):
    x = x.clone().requires_grad_()
    return ok.grad((x.exp() * x).sum(), [x])[0]


def accumulated(x):
    total = ok.tensor([0.0, 0.0, 0.0])
    for row in x:
        total += row
    return total


def accumulated_and_read(x):
    total = ok.tensor(0.0)
    total += x.sum()
    return x * total.item()


TABLE = ok.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]])
FOLLOWED = {
    "index": lambda x: x[x[0].to("int64")],
    "index of a weight": lambda x: TABLE[x[0].to("int32"), 1] + TABLE[:, (-x[0] // 2).to("int64")],
    "iteration": lambda x: sum(row * place for place, row in enumerate(x)),
    "lengths": lambda x: x.reshape(len(x), 1) * x.shape[0],
    "mask": lambda x: x[x > 1] * 2,
    "sum of a mask": lambda x: x[x > 1].sum() + x,
    "copy": lambda x: copy.copy(x * 2) + 1,
    "print": lambda x: x + 0 * len(repr(x)),
    "read of a weight": lambda x: x * TABLE.sum().item(),
    "gradient": gradient_of_a_square,
    "accumulator": accumulated,
}
CHECKED = {
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * float(x[0]),
    "int": lambda x: x + int(x[0]),
    "format": lambda x: x * float(f"{x[0]:.1f}"),
    "branch": lambda x: x if x[0] > 1 else -x,
    "contains": lambda x: x if 1.0 in x else -x,
    "list index": lambda x: x * [1, 2, 3][x[0].to("int64")],
    "slice": lambda x: x[: x[0].to("int64")],
    "list of indices": lambda x: x[[0, int(x[0])]],
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: ok.from_numpy(np.cumsum(x.numpy())),
    "asarray": lambda x: x * float(np.asarray(x).sum()),
    "ufunc": lambda x: ok.tensor(np.sin(np.array(x))),
    "dlpack": lambda x: ok.from_numpy(np.from_dlpack(x)) + 1,
    "tensor": lambda x: ok.tensor(x) + 1,
    "tensor of tensors": lambda x: ok.tensor([x[0], x[1]]),
    "length of a mask": lambda x: x / len(x[x > 1]),
    "shape of a mask": lambda x: x * (x[x > 1] + 1).shape[0],
    "numel of a mask": lambda x: x * x[x > 1].descriptor.numel,
    "rows of a mask": lambda x: sum(x[x > 1]),
    "array that follows a write": swapped_through_numpy,
    "accumulator": accumulated_and_read,
}
EXAMPLE, OTHER = [1.0, 3.0, 0.5], [2.0, 4.0, 8.0]


def runners(g):
    """Each way to run it, also after the passes and a pickle."""
    for step in (passes.fold_constants, passes.merge_repeated_nodes, passes.remove_dead_nodes):
        g = step(g)
    lowered = pickle.loads(pickle.dumps(passes.fuse_pointwise(passes.lower(g))))
    return [partial(graph.run, g), graph.compile(g), partial(graph.run, lowered)]


@pytest.mark.parametrize("function", FOLLOWED.values(), ids=FOLLOWED)
def test_what_the_graph_follows_is_right_on_other_inputs(function):
    g = graph.capture(function, {"x": ok.tensor(EXAMPLE)})
    for run, x in itertools.product(runners(g), (EXAMPLE, OTHER)):
        assert run({"x": x})[0].tolist() == function(ok.tensor(x)).tolist()


@pytest.mark.parametrize("function", CHECKED.values(), ids=CHECKED)
def test_what_python_read_is_checked_in_each_run(function):
    g = graph.capture(function, {"x": ok.tensor(EXAMPLE)})
    assert "checks each run: the captured function read" in graph.infer(g).summary()
    for run in runners(g):
        assert run({"x": EXAMPLE})[0].tolist() == function(ok.tensor(EXAMPLE)).tolist()
        with pytest.raises(ok.InvalidValueError, match="the captured function read"):
            run({"x": OTHER})


def test_a_0_dim_index_is_an_input_like_any_other():
    x = ok.tensor([10.0, 11.0, 12.0])
    g = graph.capture(lambda x, i: x[i], {"x": x, "i": ok.tensor(0)})
    assert graph.infer(g).summary() == "3 of 3 values have a shape"
    for run in runners(g):
        assert [run({"x": x, "i": i})[0].item() for i in (2, -2)] == [12, 11]
        with pytest.raises(ok.IndexingError):
            run({"x": x, "i": 3})


def test_a_check_asks_for_no_more_than_was_read():
    g = graph.capture(lambda x: x * x[0].item() if x[1] else x, {"x": ok.tensor([2.0, 1.0, 0.0])})
    assert len(passes.remove_dead_nodes(g).nodes) == len(g.nodes)
    assert graph.run(g, {"x": [2.0, 5.0, 7.0]})[0].tolist() == [4, 10, 14]


def test_strides_that_the_function_depends_on_are_checked():
    x = ok.tensor([[1.0, 2.0], [3.0, 4.0]])
    for function in (lambda x: x.contiguous().as_strided([2], [1]), lambda x: x * x.strides[0]):
        g = graph.capture(function, {"x": x})
        for run in runners(g):
            assert run({"x": x * 2})[0].tolist() == function(x * 2).tolist()
            with pytest.raises(ok.ShapeError, match=r"strides, which must be \(2, 1\)"):
                run({"x": x.t()})


def test_state_that_outlives_the_call_is_refused():
    count, array = ok.tensor([0.0]), np.zeros(2, np.float32)

    def counting(x):
        return x * count.add_(1)

    def caching(x):
        ok.from_numpy(array)[:1].copy_(x)
        return -x

    for function in (counting, caching):
        with pytest.raises(ok.GraphError, match="outlives the call"):
            graph.capture(function, {"x": ok.tensor([1.0])})
    assert type(count) is ok.Tensor and count.tolist() == [1]


def test_memory_that_is_reached_around_the_operators_is_refused():
    def writing(x):
        y = x * 2
        y.numpy()[0] = 0
        return y + 1

    def refilling(x):
        array = np.ones(2, np.float32)
        scale = ok.from_numpy(array)
        y = x * scale
        array[:] = 3
        return y * scale

    for function in (writing, refilling):
        with pytest.raises(ok.GraphError, match="changed outside an operator call"):
            graph.capture(function, {"x": random(2)})
    for function in (
        lambda x: x * int(x.storage.numpy()[0]),
        lambda x: ok.tensor(x.storage.address),
    ):
        with pytest.raises(ok.GraphError, match="memory outside an operator call"):
            graph.capture(function, {"x": random(2)})


def test_a_number_that_an_operator_returns_is_checked():
    with ok.Library("demo") as lib:
        op = lib.define("first(Tensor x) -> float")
        lib.impl("first", lambda x: x.tolist()[0], "CPU")
        g = graph.capture(lambda x: x * op(x), {"x": ok.tensor([2.0])})
    with pytest.raises(ok.InvalidValueError, match="through demo::first"):
        graph.run(g, {"x": [3.0]})


def test_the_examples_are_left_alone_and_share_nothing():
    same, kept = ok.tensor([1.0]), []
    g = graph.capture(lambda a, b: kept.append(a.add_(1)) or a - b, {"a": same, "b": same})
    assert (same.tolist(), type(kept[0]), (kept[0] + 1).tolist()) == ([1], ok.Tensor, [3])
    assert graph.run(g, {"a": [5.0], "b": [3.0]})[0].tolist() == [3]


def test_after_one_seed_a_run_draws_what_a_call_draws():
    def noisy(x):
        first, _, last = (ok.ops.aten.rand([3]) for _ in range(3))
        return last - first * x

    x = ok.tensor(EXAMPLE)
    g = graph.capture(noisy, {"x": x})
    ok.manual_seed(1)
    wanted = [noisy(x).tolist() for _ in range(2)]
    for run in (partial(graph.run, g), graph.compile(g)):
        ok.manual_seed(1)
        assert [run({"x": x})[0].tolist() for _ in range(2)] == wanted
    with pytest.raises(ok.GraphError, match="manual_seed"):
        graph.capture(lambda x: ok.manual_seed(0) or noisy(x), {"x": x})
