"""ONNX's formats, files that are no model, and the copy that holds the shapes."""

import mmap
import os
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from links import make_link
from onnx import numpy_helper, serialization
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.cli import main

DOUBLED = "g (float[n, 2] x) => (float[9, 9] y) { a = Exp(x) y = Concat<axis = 0>(a, a) }"
TEXT = f'<ir_version: 9, opset_import: ["": 13]>\n{DOUBLED}\n'
FORMATS = ["protobuf", "onnxtxt", "textproto", "json"]


def write(source, target, *words):
    return main(["shapes", str(source), "--write", str(target), *words])


def in_format(model, form):
    return serialization.registry.get(form).serialize_proto(model)


def loaded(file, form):
    with warnings.catch_warnings(action="ignore"):
        return onnx.load(file, form)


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
        ("m.onnxtxt", b"g (" + b"seq(" * 100_000, "nest more than 200"),
        ("m.onnxtxt", b"g (" + b"seq( # )\n" * 100_000, "nest more than 200"),
        ("m.txt", b"<ir_version: 99999999999999999999> g () => () {}", "does not parse"),
        ("m.txt", b'{"graph": {"nodes": []}}', 'no field named "nodes"'),
        ("m.txt", b"g (float[2] x) => (y) { y = Exp(x) }", "opset_import"),
        ("m.txt", TEXT.encode("utf-16"), "UTF-16. Save it as UTF-8"),
        ("m.txt", TEXT.encode("utf-32"), "UTF-32"),
        ("m.txt", ("# café\n" + TEXT).encode("latin-1"), "UTF-8"),
        ("m.onnx", b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "data",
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
    if how == "link":
        make_link(file.parent / "link.bin", outside)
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


@pytest.mark.parametrize("form", FORMATS[1:])
def test_text_as_windows_saves_it(tmp_path, form):
    text = in_format(parse(DOUBLED), form).decode().replace("\n", "\r\n")
    (tmp_path / "m.txt").write_bytes(text.encode("utf-8-sig"))
    assert str(graph.infer(graph.from_onnx(tmp_path / "m.txt")).values["y"]) == "float32[2*n, 2]"


@pytest.mark.parametrize("form", FORMATS)
def test_brackets_and_hashes_in_strings_are_only_text(tmp_path, form):
    model, file = parse(DOUBLED), tmp_path / "m.txt"
    model.doc_string = '\\"# ' + "(" * 300
    file.write_bytes(in_format(model, form))
    assert write(file, file) == 0
    assert loaded(file, form).doc_string == model.doc_string


@pytest.mark.parametrize(
    ("start", "size", "message"),
    [
        (b"\x08\x01", 3 << 30, "at most 2 GB"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', 3 << 30, "safetensors"),
        (b"PK\x03\x04", 1 << 30, "zip"),
        (np.ones(4, "f").tobytes(), 1 << 30, "damaged"),
    ],
    ids=["large", "safetensors", "zip", "floats"],
)
def test_a_large_file_of_weights_is_refused_unread(tmp_path, start, size, message):
    file = tmp_path / "m.onnx"
    file.write_bytes(start)
    with file.open("r+b") as opened:
        if os.name == "nt":  # where `truncate` would write every zero
            mmap.mmap(opened.fileno(), size).close()
        else:
            opened.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(ok.GraphError, match=message):
            graph.from_onnx(file)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
        file.unlink()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("name", "target"), [("m.txt", "m.txt"), ("m.onnx", "m.onnx"), ("m", "b")])
def test_the_format_is_kept(tmp_path, form, name, target):
    model = parse("g (float[n] x) => (y) { a = Add(x, w) y = Neg(a) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array([1 / 3], "f"), "w"))
    (tmp_path / name).write_bytes(in_format(model, form))
    status = write(tmp_path / name, tmp_path / target)
    copy = loaded(tmp_path / target, form)
    assert status == 0 and stored(copy) == {"x": ["n"], "a": ["n"], "y": ["n"]}
    assert numpy_helper.to_array(copy.graph.initializer[0]) == np.float32(1 / 3)


@pytest.mark.parametrize("form", ["onnxtxt", "textproto"])
def test_comments_are_never_written_over(tmp_path, form, capsys):
    file, link = tmp_path / "m.txt", tmp_path / "link.onnx"
    file.write_bytes(before := b"# mine\n" + in_format(parse(DOUBLED), form))
    assert write(file, file) == 1
    assert "comments would be lost" in capsys.readouterr().err
    assert write(file, tmp_path / "copy.onnx") == 0 and file.read_bytes() == before
    assert stored(onnx.load(tmp_path / "copy.onnx"))["a"] == ["n", 2]
    make_link(link, file)
    assert [write(file, link), write(link, file)] == [1, 1] and file.read_bytes() == before


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("part", ["doc", "metadata", "denotation", "unknown", "default"])
def test_a_copy_holds_everything_or_is_refused(tmp_path, form, part, capsys):
    model = parse(DOUBLED + '<domain: "my", opset_import: ["": 13]> f (x) => (y) { y = Exp(x) }')
    match part:
        case "doc":
            model.graph.node[0].doc_string = "mine"
        case "metadata":
            model.graph.node[0].metadata_props.add(key="source", value="net.py:7")
        case "denotation":
            model.graph.output[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        case "unknown":
            model.graph.MergeFromString(b"\xf8\x07\x01")
        case "default":
            model.functions[0].attribute_proto.append(onnx.helper.make_attribute("a", 2))
    source, target = tmp_path / "m.onnx", tmp_path / f"copy.{form}"
    onnx.save(model, source)
    if write(source, target) == 1:
        assert form == "onnxtxt" or (part == "unknown" and form != "protobuf")
        assert "cannot hold" in capsys.readouterr().err and not target.exists()
        return
    copy = loaded(target, form)
    copy.graph.ClearField("value_info")
    for each in (model, copy):
        for dim in each.graph.output[0].type.tensor_type.shape.dim:
            dim.ClearField("value")
    assert copy == model


@pytest.mark.parametrize("words", [[], ["--input", "x=5,2"]])
def test_what_the_model_says_of_a_length_that_data_decides_stays(tmp_path, words):
    text = "g (float[n, 2] x) => (int64[2, found] y) { a = NonZero(x) y = Neg(a) }"
    onnx.save(parse(text), file := tmp_path / "m.onnx")
    assert write(file, file, *words) == 0
    assert stored(onnx.load(file))["a"] == stored(onnx.load(file))["y"] == [2, "found"]


def test_other_input_sizes_leave_no_stale_length(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y, seq(float[n, 2]) s) {
        y = my.Op(x) s = SequenceConstruct(x) }"""
    onnx.save(parse(text), file := tmp_path / "m.onnx")
    assert write(file, file, "--input", "x=5,3") == 0
    y, s = onnx.load(file).graph.output
    for kind in (y.type, s.type.sequence_type.elem_type):
        assert [dim.WhichOneof("value") for dim in kind.tensor_type.shape.dim] == [None, None]


def test_a_link_and_the_permissions_stay(tmp_path):
    file, link = tmp_path / "m.onnx", tmp_path / "link.onnx"
    onnx.save(parse(DOUBLED), file)
    make_link(link, file)
    file.chmod(0o400)
    assert write(link, link) == 1 and "a" not in stored(onnx.load(file))
    file.chmod(0o600)
    mode = file.stat().st_mode
    assert write(link, link) == 0 and "a" in stored(onnx.load(file))
    assert link.is_symlink() and file.stat().st_mode == mode


def test_a_read_only_file_stays(tmp_path, capsys):
    onnx.save(parse(DOUBLED), file := tmp_path / "m.onnx")
    file.chmod(0o400)
    assert write(file, file) == 1 and "it is read-only" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks a file that is open")
def test_a_file_that_another_program_holds_stays(tmp_path, capsys):
    onnx.save(parse(DOUBLED), file := tmp_path / "m.onnx")
    with file.open("rb"):
        assert write(file, file) == 1 and "close it there" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file] and "a" not in stored(onnx.load(file))


def test_the_deepest_text_fits_the_stack_of_a_thread(tmp_path):
    (file := tmp_path / "m.txt").write_bytes(
        b"g (float x) => (y) {" + b"y = If(c) <g = b () => (y) {" * 198
    )
    with ThreadPoolExecutor(1) as pool, pytest.raises(ok.GraphError, match="does not parse"):
        pool.submit(graph.from_onnx, file).result()


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def stop(descriptor):
        raise KeyboardInterrupt

    (file := tmp_path / "m.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr("os.fsync", stop)
    assert write(file, file) == 130
    assert list(tmp_path.iterdir()) == [file] and file.read_text(encoding="utf-8") == TEXT
