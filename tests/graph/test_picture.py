"""The picture of a graph."""

import pytest
from onnx_models import parse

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
