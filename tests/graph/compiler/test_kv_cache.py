"""The steps around a KV cache, which a compiled graph must take without Python or spare copies."""

import numpy as np
import pytest

import opkit as ok
from opkit import graph

pytestmark = pytest.mark.usefixtures("optimized")


@pytest.fixture
def optimized():
    with ok.kernel_library("optimized"):
        yield


def test_a_cache_is_joined_and_updated_without_needless_steps():
    def function(cache, new, at):
        joined = ok.cat([ok.zeros(0), cache], -2)
        return [joined.index_copy(1, at, each) for each in (new, -new)]

    inputs = {"cache": ok.randn(2, 90, 3), "new": ok.randn(2, 1, 3), "at": ok.tensor([88])}
    compiled = graph.compile(graph.capture(function, inputs))
    steps = compiled.program(inputs).plan.steps
    assert "aten::cat" not in steps and steps.count("aten::index_copy") == 1
    assert [x.tolist() for x in compiled(inputs)] == [x.tolist() for x in function(**inputs)]
    with pytest.raises(IndexError, match="90"):
        compiled(inputs | {"at": ok.tensor([90])})


def test_outputs_with_one_value_are_copied_by_launches():
    inputs = {"count": ok.tensor([3, 4])}
    compiled = graph.compile(graph.capture(lambda count: [count + 1 for _ in range(3)], inputs))
    assert compiled.program(inputs).plan.steps.count("aten::clone") == 2
    first, *others = compiled(inputs)
    first.zero_()
    assert [each.tolist() for each in others] == [[4, 5], [4, 5]]


def test_positions_and_many_small_parts_need_no_python():
    def function(x):
        return ok.stack([ok.arange(x.shape[0] + k, k, -1) for k in range(20)])

    compiled = graph.compile(graph.capture(function, {"x": ok.empty(("n",), "int64", "meta")}))
    for x in (ok.arange(3), ok.arange(7)):
        assert compiled({"x": x})[0].tolist() == [[*range(len(x) + k, k, -1)] for k in range(20)]
    assert "Python" not in repr(compiled)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[5:].numpy(), np.from_dlpack])
def test_an_outputs_memory_is_used_again_only_when_nothing_holds_it(hold):
    compiled = graph.compile(
        graph.capture(lambda x: x + 1, {"x": ok.empty(("n",), "int64", "meta")})
    )

    def call(number):
        return compiled({"x": ok.full((9000 + number,), number)})[0]

    held = [hold(call(number)) for number in range(4)]
    addresses = {call(number).storage.address for number in range(4, 12)}
    assert [set(each.tolist()) for each in held] == [{1}, {2}, {3}, {4}]
    assert len(addresses) <= 2
