"""Large weights are read from a model's file apart from the rest."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opkit as ok
from opkit import graph
from opkit.graph.onnx.weights import read_apart

rng = np.random.default_rng(0)
ARRAYS = {
    "bytes": rng.integers(0, 256, 20001).astype(np.uint8),
    "small": rng.standard_normal(3, np.float32),
    "floats": rng.standard_normal((70, 90), np.float32),
    "doubles": rng.standard_normal((3000, 1)),
}


def saved(tmp_path, change=lambda model: None):
    weights = [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in ARRAYS]
    model = helper.make_model(helper.make_graph([], "g", [], outputs, weights, "the end"))
    change(model)
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def test_the_two_parts_make_the_whole_model(tmp_path):
    model, weights = read_apart(path := saved(tmp_path))
    assert [*weights] == [0, 2, 3]
    for place, data in weights.items():
        model.graph.initializer[place].raw_data = data.tobytes()
    assert model == onnx.load(path)


def test_the_weights_outlive_their_file(tmp_path):
    g = graph.from_onnx(path := saved(tmp_path))
    path.write_bytes(b"")
    for found, wanted in zip(graph.run(g, {}), ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    data = (path := saved(tmp_path)).read_bytes()
    for length in (1, 3, 20, 10000, 30000, len(data) - 3):
        path.write_bytes(data[:length])
        with pytest.raises(ok.GraphError, match="is not an ONNX model"):
            graph.from_onnx(path)


def test_bytes_that_do_not_fit_the_shape_are_refused(tmp_path):
    g = graph.from_onnx(saved(tmp_path, lambda model: model.graph.initializer[2].dims.append(2)))
    with pytest.raises(ok.GraphError, match="its data cannot be read"):
        graph.run(g, {})
