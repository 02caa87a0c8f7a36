"""The opkit command."""

import json
import os
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import onnx
import pytest
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit.cli import main, trial
from opkit.course.networks import network_files


@pytest.fixture
def model(tmp_path):
    text = "g (float[2, 3] x) => (float[3, 2] y) { a = Exp(x) y = Transpose(a) b = my.Op(a) }"
    onnx.save(parse(text), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def opkit(*words, **env):
    command = [sys.executable, "-m", "opkit", *words]
    env = os.environ | {"PYTHONIOENCODING": "utf-8"} | env
    return subprocess.run(command, capture_output=True, encoding=env["PYTHONIOENCODING"], env=env)


def test_shapes_prints_a_summary_and_then_a_table(model, capsys):
    assert main(["shapes", model]) == 0
    summary, table = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert summary[1:7] == [
        *("inputs:", "  x  float32[2, 3]", "outputs:", "  y  float32[3, 2]"),
        *("conditions: none", "unknowns:"),
    ]
    assert summary[7].startswith("  node 'b' is unknown")
    assert table[3].split(maxsplit=2) == ["y", "Transpose", "float32[3, 2]"]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["--op", "exp", "--op", "my.Op"], ["a", "b"]),
        (["--match", "y"], ["y"]),
        (["--match", "*", "--op", "Exp"], ["a"]),
        (["--match", "[a-z]"], []),
        (["--unknown"], ["b"]),
        (["--summary"], []),
    ],
)
def test_shapes_filters_the_values(model, capsys, words, names):
    assert main(["shapes", model, "--json", *words]) == 0
    assert list(json.loads(capsys.readouterr().out)["values"]) == names
    main(["shapes", model, *words])
    rows = capsys.readouterr().out.partition("dtype and shape\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == names


def test_in_a_terminal_a_long_table_does_not_hide_the_summary(tmp_path, capsys, monkeypatch):
    nodes = " ".join(f"v{n} = my.Op{n % 15}(x)" for n in range(60))
    onnx.save(parse(f"g (float[2] x) => (v0) {{ {nodes} }}"), tmp_path / "m.onnx")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["shapes", str(tmp_path / "m.onnx")])
    text = capsys.readouterr().out
    assert text.count("and 3 more are unknown") == 15 and "made by" not in text
    main(["shapes", str(tmp_path / "m.onnx"), "--all"])
    assert capsys.readouterr().out.count("\nv") == 61


def test_shapes_as_json_with_other_input_sizes(model, capsys):
    assert main(["shapes", model, "--json", "--input", "x=N,5"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["values"]["y"] == {"dtype": "float32", "shape": [5, "N"]}
    assert found["values"]["b"] == {"dtype": None, "shape": None}
    assert found["conditions"] == []
    assert [unknown["node"] for unknown in found["unknowns"]] == ["b"]


def test_control_characters_in_names_are_shown_not_sent(tmp_path, capsys):
    proto = parse("g (float[2] x) => (x) { a = Exp(x) }")
    proto.graph.node[0].output[0] = "a\x1b[2J\n"
    onnx.save(proto, tmp_path / "m.onnx")
    main(["shapes", str(tmp_path / "m.onnx")])
    assert r"a\x1b[2J\n" in capsys.readouterr().out


def test_the_written_copy_holds_the_shapes_and_still_runs(onnxruntime, tmp_path):
    source, copy = network_files()["squeezenet"], tmp_path / "copy.onnx"
    assert main(["shapes", str(source), "--input", "data_0=2,3,64,64", "--write", str(copy)]) == 0
    written = onnx.load(copy)
    onnx.checker.check_model(written, full_check=True)
    stored = {info.name: info.type.tensor_type.shape for info in written.graph.value_info}
    assert [dim.dim_value for dim in stored["r0"].dim] == [2, 64, 31, 31]
    assert written.graph.node == onnx.load(source).graph.node
    (scores,) = run_in_runtime(onnxruntime, written, {"data_0": np.ones((2, 3, 64, 64), "f")})
    assert scores.shape == (2, 1000, 1, 1)
    assert list(tmp_path.iterdir()) == [copy]


def test_failures_exit_with_1_and_one_message(model, tmp_path, capsys):
    resnet = str(network_files()["resnet50"])
    for words, message in [
        ([str(tmp_path / "none.onnx")], "cannot read"),
        ([resnet, "--input", "gpu_0/data_0=1,4,224,224"], "has 4 channels"),
        ([model, "--write", str(tmp_path / "none" / "m.onnx")], "cannot write"),
        ([model, "--write", str(tmp_path)], "cannot write"),
    ]:
        assert main(["shapes", *words]) == 1
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out


@pytest.mark.parametrize("given", ["x", "x=1,,2", "x=-1", "=1", "z=1", "x=1 --input x=2"])
def test_bad_usage_exits_with_2(model, given):
    with pytest.raises(SystemExit) as stopped:
        main(["shapes", model, "--input", *given.split()])
    assert stopped.value.code == 2


def test_a_flag_cannot_be_abbreviated(model):
    with pytest.raises(SystemExit) as stopped:
        main(["shapes", model, "--js"])
    assert stopped.value.code == 2


@pytest.mark.parametrize("encoding", ["cp1252", "cp936"])
def test_what_a_pipes_code_page_lacks_is_escaped(tmp_path, encoding):
    shown = {"cp1252": r"\u8f93\u51faé", "cp936": "输出é"}[encoding]
    proto = parse("g (float[2] x) => (x) { a = Exp(x) }")
    proto.graph.node[0].output[0] = "输出é"
    (folder := tmp_path / "my 输出é").mkdir()
    onnx.save(proto, folder / "m.onnx")
    for words, status in [
        (["shapes", folder / "m.onnx", "--write", folder / "copy.onnx"], 0),
        (["shapes", folder / "none.onnx"], 1),
        (["lab", folder, "--copy-only"], 0),
    ]:
        done = opkit(*words, PYTHONIOENCODING=encoding)
        assert done.returncode == status and shown in done.stdout + done.stderr


def test_a_reader_that_has_had_enough_is_no_error(model):
    command = [sys.executable, "-m", "opkit", "shapes", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_doctor_runs_compiled_kernels(capsys):
    assert [trial.main(device) for device in ("cpu", "meta", "sim")] == [0, 0, 0]
    assert capsys.readouterr().out.startswith("optimized C++ kernels")


def test_doctor_notices_a_wrong_result(capsys):
    with ok.Library("aten", "test") as library:
        library.impl("add.Tensor", lambda x, other, alpha=1: x, "CPU")
        assert trial.main("cpu") == 1
    assert "1.0 + 1.0 is 1.0" in capsys.readouterr().out


def test_doctor_says_what_is_missing_and_how_to_get_it(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('a library is damaged: 坏')", "utf-8")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = opkit("doctor", OPKIT_CXX="no-such-compiler", PYTHONPATH=path)
    assert done.returncode == 0
    rows = {line.split()[1]: line for line in done.stdout.splitlines() if line.startswith("  ")}
    assert rows["cpu"].startswith("  yes") and rows["onnx"].startswith("  yes")
    assert "portable NumPy kernels only" in rows["cpu"]
    assert rows["C++"].startswith("  no") and "pip install ziglang" in done.stdout
    assert "a library is damaged: 坏" in rows["torch"] and "[oracle]" in rows["torch"]


def test_shapes_of_a_saved_program(torch, tmp_path, capsys):
    path, shapes = tmp_path / "m.pt2", [{0: torch.export.Dim("n", max=9)}]
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(
            torch.nn.Linear(4, 2), (torch.ones(3, 4),), None, dynamic_shapes=shapes
        )
        torch.export.save(program, path)
    assert main(["shapes", str(path), "--json", "--input", "input=N,4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["values"]["linear"] == {"dtype": "float32", "shape": ["N", 2]}
    assert report["conditions"] == [{"holds": "N <= 9", "node": "input"}]
    assert main(["shapes", str(path), "--input", "input=10,4"]) == 1
    assert "exported for input_0 <= 9" in capsys.readouterr().err
    for words in (["--input", "input=N,5"], ["--input", "x=1"], ["--write", str(tmp_path / "o")]):
        with pytest.raises(SystemExit, match="2"):
            main(["shapes", str(path), *words])
    capsys.readouterr()
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "cut.pt2", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 9 if name.endswith(".json") else None])
    assert main(["shapes", str(tmp_path / "cut.pt2")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "PyTorch cannot load" in line


def test_a_saved_program_that_cannot_be_read(tmp_path, capsys, monkeypatch):
    (tmp_path / "text.pt2").write_bytes(b"no archive")
    zipfile.ZipFile(tmp_path / "m.pt2", "w").close()
    monkeypatch.setitem(sys.modules, "torch", None)
    for name, message in (("none", "cannot read"), ("text", "is damaged"), ("m", "only PyTorch")):
        assert main(["shapes", str(tmp_path / f"{name}.pt2")]) == 1
        assert message in capsys.readouterr().err
