"""graph.profile and `opkit profile`."""

import itertools
import json
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import parse
from optional_packages import oracle

import opkit as ok
from opkit import graph, viz
from opkit.cli import main

aten = ok.ops.aten
LAYER = """g (int64[batch, seq] ids) => (y) <int64[2] flat = {0, -1}> {
    rows = Gather(table, ids)
    product = MatMul(rows, w)
    biased = Add(product, b)
    active = Relu(biased)
    turned = Transpose <perm=[0, 2, 1]> (active)
    y = Reshape(turned, flat) }"""
IDS = {"ids": np.arange(2 * 40).reshape(2, 40)}


def layer_model():
    model = parse(LAYER, 19)
    for name, shape in {"table": (1000, 32), "w": (32, 64), "b": (64,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, "float32"), name))
    return model


@pytest.fixture
def layer():
    return graph.from_onnx(layer_model())


def counts(profile, **sizes):
    return {row.node: graph.at([row.flops, row.nbytes], **sizes) for row in profile}


def test_each_node_has_its_time_flops_and_bytes(layer):
    found = graph.profile(layer, IDS, repeats=1)
    assert counts(found) == {
        "rows": (0, 80 * 8 + 2 * 80 * 32 * 4),  # the ids, and their rows read and written
        "product": (2 * 80 * 32 * 64, 4 * (80 * 32 + 32 * 64 + 80 * 64)),
        "biased": (80 * 64, 4 * (2 * 80 * 64 + 64)),
        "active": (80 * 64, 4 * 2 * 80 * 64),
        "turned": (0, 0),
        "y": (0, 4 * 2 * 80 * 64),  # no view has this order, so it is a copy
    }
    assert all(row.seconds > 0 for row in found)
    assert found.seconds == pytest.approx(sum(each.seconds for each in found.operators))
    assert found.flops == 2 * 80 * 32 * 64 + 2 * 80 * 64


def test_counts_alone_are_expressions_and_read_no_weights(layer, tmp_path):
    onnx.save(layer_model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    apart = graph.from_onnx(tmp_path / "m.onnx")
    (tmp_path / "weights").unlink()
    found = graph.profile(apart)
    assert str(found[1].flops) == "4096*batch*seq"
    assert found.seconds is None and apart["y"].shape is None
    assert counts(found, batch=2, seq=40) == counts(graph.profile(layer, IDS, repeats=1))


SAME_EITHER_WAY = {
    "pooling": "(float[N, 3, 8, 8] x) => (y) { y = MaxPool <kernel_shape=[2, 2]> (x) }",
    "einsum": '(float[N, 3, 4] x) => (y) { y = Einsum <equation="bij,bkj->bik"> (x, x) }',
    "function": "(float[N, 3, 2, 2] x) => (y) { y = MeanVarianceNormalization(x) }",
    "broadcast": """(float[N, 1] x) => (y) <int64[2] s = {1, 9}> { e = Expand(x, s) y = Exp(e) }""",
    "square": "(float[N, 4] x) => (y) { a = Neg(x) b = Mul(x, a) y = Mul(b, b) }",
    "recurrent": """(float[N, 1, 1] x) => (y) <float[1, 4, 1] w = {1, 1, 1, 1}, float[1, 4, 1] r =
        {1, 1, 1, 1}> { y = LSTM <hidden_size=1> (x, w, r) }""",
    "pooled": """(float[1, 3, N, N] x) => (y) {
        y = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (x) }""",
    "resized": """(float[2, 3, N, N] x) => (y) <int64[4] s = {2, 3, 7, 9}> {
        y = Resize <mode="linear"> (x, , , s) }""",
    "extreme": "(float[2, N] x) => (y) { y = ReduceMax(x) }",
    "loop": """(float[N, 4] x) => (y) <int64 n = {3}> { y = Loop(n, , x) <body = b
        (int64 i, bool c, float[N, 4] v) => (c, w) { u = Exp(v) w = Exp(u) }> }""",
}


@pytest.mark.parametrize("name", SAME_EITHER_WAY)
def test_counts_from_shapes_are_those_of_a_run(name):
    g = graph.from_onnx(parse(f"g {SAME_EITHER_WAY[name]}", 19))
    shape = graph.at(g.pulls[0].attributes["shape"], N=5)
    ran = graph.profile(g, {"x": np.ones(shape, "float32")}, repeats=1)
    assert ran.flops > 0
    assert counts(graph.profile(g), N=5) == counts(ran)


def test_what_only_a_run_can_count_is_none_and_is_named():
    g = graph.from_onnx(
        parse("""g (float[N] x, int64 n) => (y, z) {
            y = Loop(n, , x) <body = b (int64 i, bool c, float[N] v) => (c, w) { w = Exp(v) }>
            places = NonZero(x)
            floats = Cast <to=1> (places)
            z = Exp(floats) }""")
    )
    found = graph.profile(g)
    assert found[0].flops is None
    assert str(found[-1].flops) == str(graph.infer(g).values["z"].dims[1])
    assert "only a run can count node 'y' (Loop)" in repr(found)
    assert graph.profile(g, {"x": np.ones(5, "float32"), "n": 7}, repeats=1)[0].flops == 35


@pytest.mark.slow
def test_products_count_as_in_pytorch():
    torch = oracle("torch")
    from torch.utils.flop_counter import FlopCounterMode

    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, groups=2),
        nn.ConvTranspose2d(6, 4, 2, stride=2, groups=2),
        nn.Flatten(2),
        nn.Linear(64, 5),
    )
    x = torch.ones(2, 4, 9, 9)
    with FlopCounterMode(display=False) as theirs:
        model(x)
    g = graph.from_torch(torch.export.export(model, (x,)))
    assert graph.profile(g).flops == theirs.get_total_flops()


def test_a_first_call_is_not_timed_and_an_unknown_operator_is_named():
    calls = itertools.count()

    def kernel(x):
        time.sleep(0 if next(calls) else 0.2)
        return x.clone()

    with ok.Library("profiled") as lib:
        lib.define("slow_once(Tensor x) -> Tensor")
        lib.impl("slow_once", kernel, "CPU")
        g = graph.Graph()
        g.push("y", g.call(ok.ops.profiled.slow_once, g.pull("x", "float32", (3,))))
        found = graph.profile(g, {"x": [1, 2, 3]}, repeats=1)
    assert found.seconds < 0.2 and found.nbytes == 24
    assert found.notes == ["opkit has no formula for profiled::slow_once, so its FLOPs count as 0"]


def test_a_compiled_step_names_the_nodes_that_it_stands_for(layer):
    found = graph.profile(graph.compile(layer), IDS, repeats=1)
    (step,) = (row for row in found if row.op == "fused::linear")
    assert (step.node, step.nodes) == ("product", ("product", "biased", "active"))
    assert (step.flops, step.nbytes) == (2 * 80 * 32 * 64, 4 * (80 * 32 + 33 * 64 + 80 * 64))
    assert step.launches and all(row.seconds > 0 for row in found)
    assert {row.node for row in found} == {"rows", "product", "y"}


def test_every_segment_of_a_split_program_is_timed():
    g = graph.Graph()
    x = g.pull("x", "float32", ("n",))
    g.push("y", g.call(aten.sqrt, g.call(aten.masked_select, x, g.call(aten.gt, x, 0))))
    found = graph.profile(graph.compile(g), {"x": [4, -1, 9]})
    assert counts(found) == {"gt": (3, 15), "masked_select": (0, 23), "sqrt": (2, 16)}


def test_the_state_does_not_advance():
    g = graph.Graph()
    count = g.pull("count", "float32", ())
    g._state_pulls[g.pulls.pop()], g.state["count"] = "count", ok.tensor(0.0)
    g._push_state("count", g.push("y", g.call(aten.add, count, 1)).inputs[0])
    for subject in (g, graph.compile(g)):
        assert graph.profile(subject, {}).flops == 1
        assert subject.state["count"].item() == 0


def test_bad_requests_are_refused(layer, tmp_path):
    with pytest.raises(ok.ArgumentError, match="no program until it has inputs"):
        graph.profile(graph.compile(layer))
    with pytest.raises(ok.InvalidValueError, match="'repeats' must be"):
        graph.profile(layer, IDS, repeats=0)
    with pytest.raises(ok.InvalidValueError, match="needs times"):
        graph.profile(layer).save_trace(tmp_path / "t.json")
    with pytest.raises(ok.InvalidValueError, match="needs times"):
        viz.draw(graph.profile(layer))


def test_the_roofline_shows_the_operators_that_do_arithmetic(layer):
    picture = viz.draw(graph.profile(layer, IDS, repeats=1), roofs={"mine": (1e10, 1e11)})
    assert picture.text.splitlines()[1:] == [
        "MatMul: 8.42 flops a byte",
        "Add: 0.124 flops a byte",
        "Relu: 0.125 flops a byte",
    ]
    assert picture.png.startswith(b"\x89PNG")


def test_a_trace_nests_the_modules(tmp_path):
    g = graph.Graph()
    x = g.pull("x", "float32", (2,))
    for name in ("/a/b/one", "/a/b/two", "/a/three", "/c/four"):
        x = g.call(aten.exp, x, name=name)
    g.push("y", x)
    graph.profile(g, {"x": [0, 0]}, repeats=1).save_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    found = [each["ph"] + each["name"] for each in events if each["ph"] in "BE"]
    assert found == ["B/a", "B/a/b", "E/a/b", "E/a", "B/c", "E/c"]


def test_the_command(tmp_path, capsys):
    model, trace = str(tmp_path / "m.onnx"), tmp_path / "trace.json"
    onnx.save(layer_model(), model)
    assert main(["profile", model, "--input", "ids=2,40", "--json", "--trace", str(trace)]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert (rows[1]["node"], rows[1]["flops"]) == ("product", 2 * 80 * 32 * 64)
    slices = [e for e in json.loads(trace.read_bytes())["traceEvents"] if e["ph"] == "X"]
    assert [each["name"] for each in slices] == [row["node"] for row in rows]
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(slices))
    assert main(["profile", model, "--counts"]) == 0
    assert "4096*batch*seq" in capsys.readouterr().out
    assert main(["profile", model, "--compiled", "--repeats", "1"]) == 0
    assert "steps, compiled" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["profile", model, "--trace", model])
    assert onnx.load(model) == layer_model()
