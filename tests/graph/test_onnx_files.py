"""ONNX's text formats, external weights, and the copy that holds the shapes."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.cli import main

DOUBLED = "g (float[n, 2] x) => (float[9, 9] y) { a = Exp(x) y = Concat<axis = 0>(a, a) }"


def stored(model):
    infos = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    dims = {info.name: info.type.tensor_type.shape.dim for info in infos}
    return {name: [d.dim_param or d.dim_value for d in each] for name, each in dims.items()}


def with_weights(folder, location="w.bin"):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 2], "f"), "w"))
    folder.mkdir(exist_ok=True)
    file = folder / "m.onnx"
    onnx.save(model, file, save_as_external_data=True, location="w.bin", size_threshold=0)
    model = onnx.load(file, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    file.write_bytes(model.SerializeToString())
    return file


@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
@pytest.mark.parametrize("is_named_so", [True, False])
def test_text_formats_whatever_the_name(tmp_path, form, is_named_so):
    file = tmp_path / f"m.{form if is_named_so else 'onnx'}"
    with warnings.catch_warnings(action="ignore"):
        onnx.save(parse(DOUBLED), file, form)
    assert str(graph.infer(graph.from_onnx(file)).values["y"]) == "float32[2*n, 2]"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.onnxtxt", b"<ir_version: 9> g (float[2] x) => (y) { y = Exp(x }", "does not parse"),
        ("m.onnxtxt", b"g (" + b"seq(" * 100_000, "not an ONNX model"),
        ("m.onnx", b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
    ],
    ids=["typo", "nesting", "safetensors", "html"],
)
def test_other_files_get_their_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ok.GraphError, match=message):
        graph.from_onnx(tmp_path / name)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder_are_not_read(tmp_path, how):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(np.array([5, 6], "f").tobytes())
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[how]
    file = with_weights(tmp_path / "model", location)
    (file.parent / "link.bin").symlink_to(outside)
    g = graph.from_onnx(file)
    assert graph.infer(g).values["w"].contents is None
    with pytest.raises(ok.GraphError, match="node 'w'"):
        graph.run(g, {"x": [0.0, 0.0]})


def test_a_name_is_never_evaluated(tmp_path):
    model = parse(DOUBLED)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"open('{tmp_path}/a', 'w')"
    rows, _ = graph.infer(graph.from_onnx(model)).to_dict()["values"]["x"]["shape"]
    assert rows.isidentifier() and not list(tmp_path.iterdir())


def test_the_copy_keeps_the_models_own_names_and_all_else(onnxruntime, tmp_path):
    model = parse(DOUBLED)
    model.doc_string = "kept"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch size"
    onnx.save(model, tmp_path / "m.onnx")
    assert main(["shapes", str(tmp_path / "m.onnx"), "--write", str(tmp_path / "copy.onnx")]) == 0
    copy = onnx.load(tmp_path / "copy.onnx")
    onnx.checker.check_model(copy, full_check=True)
    assert stored(copy) == {
        "x": ["batch size", 2],
        "a": ["batch size", 2],
        "y": ["2*batch_size", 2],
    }
    assert run_in_runtime(onnxruntime, copy, {"x": np.ones((3, 2), "f")})[0].shape == (6, 2)
    for each in (model, copy):
        each.graph.ClearField("value_info")
        each.graph.output[0].ClearField("type")
    assert copy == model


def test_a_copy_stays_beside_its_weights_and_never_replaces_them(tmp_path):
    file = with_weights(tmp_path / "model")
    weights = (file.parent / "w.bin").read_bytes()
    targets = [tmp_path / "copy.onnx", file.parent / "w.bin", file.parent / "copy.onnx"]
    assert [main(["shapes", str(file), "--write", str(target)]) for target in targets] == [1, 1, 0]
    onnx.checker.check_model(targets[-1])
    assert (file.parent / "w.bin").read_bytes() == weights


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    file = tmp_path / "m.onnx"
    onnx.save(parse(DOUBLED), file)
    before = file.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    assert main(["shapes", str(file), "--write", str(file)]) == 1
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == before
