"""The picture of a graph."""

import pytest
from onnx_models import parse
from optional_packages import oracle

import opkit as ok
from opkit import graph, viz
from opkit.course.networks import network_files


def test_each_value_shows_its_shape_and_the_first_unknown_is_marked():
    g = graph.from_onnx(parse("g (float[n] x) => (y) { a = Exp(x) b = my.Op(a) y = Add(x, b) }"))
    graph.infer(g)
    picture = viz.draw(g)
    assert picture.text.splitlines() == [
        "Pull() -> x: float32[n]",
        "Exp(x) -> a: float32[n]",
        "my.Op (shape unknown)(a) -> b",
        "Add(x, b) -> y",
        "Push(y) -> y",
        "b: opkit has no rule for the ONNX operator my.Op. Add one with graph.register_onnx.",
    ]
    assert picture.png.startswith(b"\x89PNG")


def test_after_an_error_the_picture_is_of_the_node_that_fails():
    g = graph.from_onnx(network_files()["resnet50"], {"gpu_0/data_0": (1, 3, 256, 256)})
    with pytest.raises(ok.ShapeError):
        graph.infer(g)
    text = viz.draw(g, most=5).text
    assert text.count("(fails)") == 1 and "Reshape (fails)" in text
    assert "cannot hold the 8192 elements" in text


def test_a_large_graph_shows_a_neighbourhood_without_weights():
    g = graph.from_onnx(network_files()["squeezenet"])
    *lines, count = viz.draw(g, around="r39", most=4).text.splitlines()
    assert [line.partition("(")[0] for line in lines] == ["Relu", "Relu", "Concat", "Conv"]
    assert count == f"4 of {len(g.nodes)} nodes"
    with pytest.raises(ok.InvalidValueError, match="'most'"):
        viz.draw(g, most=10_000)


def stack_of_blocks(count=3):
    g = graph.Graph()
    x = g.pull("x", "float32", ("n",))
    for block in (f"/model/encoder/layer.{place}" for place in range(count)):
        inner = x
        for name in ("attention/Exp", "attention/Exp_1", "mlp/Exp", "mlp/Exp_1", "mlp/Exp_2"):
            inner = g.call(ok.ops.aten.exp, inner, name=f"{block}/{name}")
        x = g.call(ok.ops.aten.add, x, inner, name=f"{block}/Add")
    g.push("y", x)
    graph.infer(g)
    return g


def titles(picture):
    return [line.partition("(")[0] for line in picture.text.splitlines()]


def test_a_large_graph_is_drawn_module_by_module():
    picture = viz.draw(stack_of_blocks())
    assert titles(picture) == [
        "Pull",
        *(f"/model/encoder/layer.{place}: 6 nodes" for place in range(3)),
        "Push",
        "to open a module: module='/model/encoder/layer.0'",
    ]
    assert "(x) -> …Add: float32[n]" in picture.text and picture.png.startswith(b"\x89PNG")
    assert titles(viz.draw(stack_of_blocks(500)))[1] == "/model/encoder/layer: 3,000 nodes"


def test_a_module_can_be_opened_by_the_end_of_its_path():
    g = stack_of_blocks()
    assert titles(viz.draw(g, module="layer.1", most=3))[:4] == [
        "attention: 2 nodes",
        "mlp: 3 nodes",
        "aten::add.Tensor",
        "inside /model/encoder/layer.1",
    ]
    picture = viz.draw(g, module="layer.1")
    assert titles(picture)[:4] == ["in attention:", "  aten::exp", "  aten::exp", "in mlp:"]
    assert picture.png.startswith(b"\x89PNG")
    with pytest.raises(ok.GraphError, match="Give more of its path"):
        viz.draw(g, module="mlp")
    with pytest.raises(ok.GraphError, match="no module 'decoder'"):
        viz.draw(g, module="decoder")


def test_a_module_that_the_data_enters_twice_is_two_boxes():
    g = graph.Graph()
    x = g.pull("x", "float32", (2,))
    for name in ("a/1", "a/2", "b/3", "b/4", "a/5", "a/6"):
        x = g.call(ok.ops.aten.exp, x, name=name)
    assert titles(viz.draw(g, most=4))[1:4] == ["a: 2 nodes", "b: 2 nodes", "a: 2 nodes"]


def test_a_long_name_keeps_its_end():
    g = graph.Graph()
    g.pull("past_key_values.11.decoder.self_attention.key", "float32", (2,))
    assert viz.draw(g).text == "Pull() -> …self_attention.key"


def test_both_of_pytorchs_exporters_record_modules():
    model = parse("g (float[2] x) => (y) { y = Exp(x) }")
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'net', 'net.head', 'exp']"
    )
    assert "in net.head:" in viz.draw(graph.from_onnx(model)).text
    torch = oracle("torch")
    net = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(torch.nn.ReLU()))
    g = graph.from_torch(torch.export.export(net, (torch.ones(2),)))
    assert titles(viz.draw(g)) == [
        "Pull",
        "in 0:",
        "  aten::tanh",
        "in 1.0:",
        "  aten::relu",
        "Push",
    ]
