"""A call comes down to launches: records that eager calls, `explain` and compiled graphs share."""

import gc
import inspect
import sys
import weakref

import numpy as np
import pytest
from oracle import aten_operators

import opkit as ok
from opkit import graph
from opkit.core.cache import BoundedCache
from opkit.kernels import PROMOTE, general
from opkit.kernels.patterns.definition import cache
from opkit.kernels.patterns.general import General

aten = ok.ops.aten


def noise(*shape, device="cpu"):
    return ok.tensor(np.random.default_rng(0).normal(size=shape), "float32", device)


def names(launches):
    return [launch.name for launch in launches]


def test_explain_shows_the_launches_on_each_library():
    x = noise(4, 8)
    assert names(ok.explain(aten._softmax, x, 1, False).launches) == ["NumPy"]
    with ok.kernel_library("optimized"):
        (launch,) = ok.explain(aten._softmax, x, 1, False).launches
    assert (launch.name, launch.count) == ("softmax<ok::float32>", 1)
    assert [(buffer.slot, buffer.lens) for buffer in launch.buffers] == [(0, (4, 8)), (1, (4, 8))]
    (launch,) = ok.explain(aten._softmax, x.to("sim"), 1, False).launches
    assert repr(launch).startswith("softmax<<<1, (1, 32)>>>(%0, %1, iterator[4], iterator[8]")
    assert not ok.explain(aten.permute, x, [1, 0]).launches


def test_explain_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("opkit.backends.cpu.cache.load", None)
    monkeypatch.setattr("opkit.kernels.libraries._why_no_compiler", lambda: None)
    image = noise(1, 2, 150, 150)
    found = ok.explain(
        aten.convolution, image, noise(9, 2, 3, 3), None, [1], [1], [1], False, [0], 1
    )
    assert "convolve<ok::float32, false>" in names(found.launches)
    assert "scratch float32[46208]" in repr(found.schedule)


def test_a_declined_call_says_why():
    x = ok.empty((300, 300), "int32")
    found = ok.explain(aten.mm, x, x)
    assert found.library == "portable" and "multiplies only floats" in found.library_why


def test_a_compiled_graph_has_the_launches_of_the_eager_calls_and_plans_their_scratch():
    def model(x, w):  # no rewrite takes a convolution of 16-bit floats
        y = aten.convolution(x, w, None, [1], [1], [1], False, [0], 1)
        return aten._softmax(y, 1, False)

    inputs = {"x": noise(1, 2, 50, 50).to("float16"), "w": noise(9, 2, 3, 3).to("float16")}
    compiled = graph.compile(graph.capture(model, inputs))
    program = compiled.program(inputs)
    with ok.kernel_library("optimized"):
        options = None, [1], [1], [1], False, [0], 1
        eager = ok.explain(aten.convolution, *inputs.values(), *options).launches
        eager += ok.explain(aten._softmax, ok.empty((1, 9, 50, 50), "float16"), 1, False).launches
        assert compiled(inputs)[0].tolist() == model(**inputs).tolist()
    assert names(program.launches) == names(eager)
    scratch = [b for b in program.plan.blocks if b.values[0].startswith("scratch")]
    (padded,) = [b for b in scratch if b.nbytes == 2 * 52 * 52 * 4]
    assert (padded.nbytes, padded.first, padded.last) == (2 * 52 * 52 * 4, 0, 0)


def test_every_call_passes_through_the_dispatcher_however_often_it_is_made():
    x, seen = noise(4), []
    for _ in range(100):
        aten.exp(x)
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        aten.exp(x)
    finally:
        sys.setprofile(None)
    assert {"bind", "dispatch", "redispatch"} <= set(seen) and "rule" not in seen


def test_the_cache_is_bounded_and_drops_its_oldest_entry():
    small = BoundedCache(2)
    for key in "abc":
        small.add(key, key)
    assert list(small) == ["b", "c"]


def test_the_cache_keeps_no_tensor_and_no_closed_definition_alive():
    with ok.Library("demo", "cache") as lib:
        general(lib, "f(Tensor x, Tensor y) -> Tensor", PROMOTE, lambda x: x.lens)(lambda x: x)
        x, y = noise(2), noise(2)
        ok.ops.demo.f(x, y)
        tensors, definition = (
            map(weakref.ref, (x, y)),
            weakref.ref(ok.ops.demo.f.default.definition),
        )
        tensors = list(tensors)
        del x, y
        assert cache and not any(each() is not None for each in tensors)
    gc.collect()
    assert definition() is None


def test_exactly_the_operators_that_draw_are_tagged_as_random():
    for op in aten_operators():
        definition, draws = op.definition, ok.Tag.nondeterministic_seeded in op.tags
        if isinstance(definition, General):  # for composites, PyTorch's tags are the judge
            function = definition.kernels["portable"].function
            draws = inspect.isfunction(function) and "generator" in function.__code__.co_names
        assert (ok.Tag.nondeterministic_seeded in op.tags) == draws, op.name
        assert not (draws and ok.Tag.pure in op.tags)


@pytest.mark.parametrize("tag", ["pointwise", "nondeterministic_seeded", "dynamic_output_shape"])
def test_an_operator_that_pytorch_tags_so_is_never_taken_for_something_else(torch, tag):
    contrary = {"pointwise": ok.Tag.reduction, "nondeterministic_seeded": ok.Tag.pure}
    for op in aten_operators():
        name, _, overload = op.name.removeprefix("aten::").partition(".")
        theirs = getattr(getattr(torch.ops.aten, name), overload or "default", None)
        if theirs is not None and getattr(torch.Tag, tag) in theirs.tags:
            assert getattr(ok.Tag, tag) in op.tags or contrary.get(tag) not in {None, *op.tags}, (
                op.name
            )


def test_a_users_operator_is_pure_only_if_they_say_so(lib):
    for name, tags in (("f", []), ("g", [ok.Tag.pure])):
        schema = f"{name}(Tensor x) -> Tensor"
        general(lib, schema, PROMOTE, lambda x: x.lens, tags=tags)(lambda x: x + 1)
    g = graph.Graph()
    one = g.constant(1.0)
    g.push("a", g.call(ok.ops.demo.f, one)), g.push("b", g.call(ok.ops.demo.g, one))
    left = [node.op_name for node in graph.passes.fold_constants(g).nodes]
    assert "demo::f" in left and "demo::g" not in left
