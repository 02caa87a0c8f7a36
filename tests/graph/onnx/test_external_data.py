"""Weights in files beside a model: where they may lie, and that they are mapped."""

import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from links import make_link
from onnx import numpy_helper
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.cli import main
from opkit.graph.onnx import external_data

X = {"x": np.array([10, 20], "f")}


def saved(
    folder, text="g (float[2] x) => (float[2] y) { y = Add(x, w) }", one_file=True, **weights
):
    model = parse(text)
    weights = weights or {"w": np.array([1, 2], "f")}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    options = {"location": "w.bin", "size_threshold": 0, "all_tensors_to_one_file": one_file}
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, **options)
    return folder / "m.onnx"


def cached(folder, model_in="blobs", weights_in="blobs"):
    """As Hugging Face's cache holds it: links in a snapshot, to files named by their hashes."""
    snapshot = folder / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    file = saved(snapshot)
    for name, home, blob in (("m.onnx", model_in, "1f"), ("w.bin", weights_in, "2e")):
        if home:
            (folder / home).mkdir(exist_ok=True)
            (snapshot / name).rename(folder / home / blob)
            make_link(snapshot / name, Path("..", "..", home, blob))
    return file


@pytest.mark.parametrize("model_in", ["blobs", None])
@pytest.mark.parametrize("weights_in", ["blobs", "elsewhere", None])
def test_links_are_followed_as_far_as_the_runtime_does(onnxruntime, tmp_path, model_in, weights_in):
    file = cached(tmp_path, model_in, weights_in)
    if weights_in in (None, model_in):
        assert graph.run(graph.from_onnx(file), X)[0].tolist() == [11, 22]
        assert onnxruntime.InferenceSession(file).run(None, X)[0].tolist() == [11, 22]
    else:
        with pytest.raises(ok.GraphError, match="leads out of the model's folder"):
            graph.run(graph.from_onnx(file), X)
        with pytest.raises(Exception, match="escapes model directory"):
            onnxruntime.InferenceSession(file)


def test_no_copy_is_written_that_could_not_reach_the_weights(tmp_path):
    file = cached(tmp_path)
    g = graph.from_onnx(file)
    graph.run(g, X)
    targets = [file.parent / "copy.onnx", file.parent / "w.bin", tmp_path / "blobs" / "2e", file]
    assert [main(["shapes", str(file), "--write", str(each)]) for each in targets] == [1, 1, 1, 0]
    for each in (g, graph.from_onnx(file)):
        assert graph.run(each, X)[0].tolist() == [11, 22]


@pytest.mark.parametrize("place", ["initializer", "node", "subgraph", "unaligned"])
def test_weights_are_not_copied(tmp_path, place, monkeypatch):
    monkeypatch.setattr(external_data, "_MAX_READ", 0)
    weights = numpy_helper.from_array(np.arange(2**22, dtype="f"), "w")
    branch = "b () => (z) { z = Gather(w, i) }"
    choice = f"y = If(c) <then_branch = {branch}, else_branch = {branch}>"
    model = parse(f"g (int64[2] i, bool c) => (y) {{ {choice} }}")
    if place == "node":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=weights))
    elif place == "subgraph":
        for attribute in model.graph.node[0].attribute:
            attribute.g.initializer.append(weights)
    else:
        odd = [numpy_helper.from_array(np.ones(3, "i1"), "odd")] if place == "unaligned" else []
        model.graph.initializer.extend([*odd, weights])
    options = {"size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    feed = {"i": np.array([5, -1]), "c": np.array(True)}
    graph.run(graph.from_onnx(tmp_path / "m.onnx"), feed)  # loads the modules
    tracemalloc.start()
    try:
        g = graph.from_onnx(tmp_path / "m.onnx")
        graph.infer(g)
        assert graph.run(g, feed)[0].tolist() == [5, 2**22 - 1]
        copies = tracemalloc.get_traced_memory()[1] / 2**24
    finally:
        tracemalloc.stop()
    assert copies < (1.2 if place == "unaligned" else 0.2)


def test_a_result_is_the_callers_own_and_a_pickle_needs_no_file(tmp_path):
    g = graph.from_onnx(saved(tmp_path, "g (float[2] x) => (y) { y = Identity(w) }"))
    for run in (lambda: graph.run(g, X), lambda: graph.compile(g)(X)):
        run()[0].add_(1)
        assert run()[0].tolist() == [1, 2]
    data = pickle.dumps(g)
    (tmp_path / "w.bin").unlink()
    assert graph.run(pickle.loads(data), X)[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"offset": "4"}, "truncated"),
        ({"offset": "-4"}, "from byte -4"),
        ({"offset": "four"}, "cannot be read"),
        ({"length": "4"}, "needs 8 bytes"),
        ({"location": "."}, "not a regular file"),
        ({"location": "w\0"}, "(No such file|not found)"),
    ],
)
def test_data_that_is_not_where_the_model_says(tmp_path, entry, message):
    model = onnx.load(file := saved(tmp_path), load_external_data=False)
    for each in model.graph.initializer[0].external_data:
        each.value = entry.get(each.key, each.value)
    file.write_bytes(model.SerializeToString())
    with pytest.raises(ok.GraphError, match=f"node 'w'.*{message}"):
        graph.run(graph.from_onnx(file), X)


@pytest.mark.parametrize("data", [b"", np.array([3, 4], "f").tobytes()], ids=["cut", "other"])
def test_a_file_that_is_written_over_is_noticed(tmp_path, data):
    file = saved(tmp_path)
    os.utime(tmp_path / "w.bin", (0, 0))
    unused, used = graph.from_onnx(file), graph.from_onnx(file)
    compiled = graph.compile(used)
    assert compiled(X)[0].tolist() == [11, 22]
    (tmp_path / "w.bin").write_bytes(data)
    runs = [lambda: graph.run(unused, X), lambda: graph.run(used, X), lambda: compiled(X)]
    if os.name == "nt":  # these two have read their weights, and keep them
        assert [runs.pop()()[0].tolist() for _ in range(2)] == [[11, 22]] * 2
    for run in runs:
        with pytest.raises(ok.GraphError, match="have changed since the model was imported"):
            run()


def test_only_files_beyond_those_that_are_read_are_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(external_data, "_MAX_READ", 16)
    weights = {name: np.full(2, 2**place, "f") for place, name in enumerate("abc")}
    text = "g (float[2] x) => (y) { y = Sum(x, a, b, c) }"
    g = graph.from_onnx(saved(tmp_path, text, one_file=False, **weights))
    assert graph.run(g, X)[0].tolist() == [17, 27]
    is_copy = [g[name].node.attributes["value"].tensor.storage.writable for name in weights]
    assert is_copy == [True, True, False]


def test_files_beyond_those_that_may_stay_open_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(external_data, "_MAX_MAPPED", 2)
    monkeypatch.setattr(external_data, "_MAX_READ", 0)
    weights = {name: np.full(2, 2**place, "f") for place, name in enumerate("abcd")}
    text = "g (float[2] x) => (y) { y = Sum(x, a, b, c, d) }"
    g = graph.from_onnx(saved(tmp_path, text, one_file=False, **weights))
    assert graph.run(g, X)[0].tolist() == [25, 35]
    is_copy = [g[name].node.attributes["value"].tensor.storage.writable for name in weights]
    assert is_copy == [False, False, True, True]
