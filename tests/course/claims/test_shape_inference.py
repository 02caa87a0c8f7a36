"""What lessons 19 and 20 say of ONNX, ONNX Runtime and PyTorch, asked of each."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from opkit import graph
from opkit.course import network
from opkit.course.lessons.lesson20 import reshaped
from opkit.graph import at


@pytest.fixture
def runner(onnxruntime):
    def make(model):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda **inputs: session.run(None, inputs)[0]

    return make


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)


@pytest.mark.parametrize("shape", [(1, 1), (3, 20), (1, 512), (1, 513), (0, 4), (2, 0)])
def test_the_encoder_runs_just_where_its_conditions_hold(runner, shape):
    onnx.checker.check_model(network("encoder"))
    run, g = runner(network("encoder")), graph.from_onnx(network("encoder"))
    ids = np.random.default_rng(0).integers(100, size=shape)
    if all(at(holds, batch=shape[0], seq=shape[1]) for holds, _ in graph.infer(g).conditions):
        np.testing.assert_allclose(graph.run(g, {"ids": ids})[0].numpy(), run(ids=ids), atol=1e-4)
    else:
        with pytest.raises(Exception, match=r"running (Add|Reshape) node"):
            run(ids=ids)


def test_the_runtime_takes_squeezenet_from_23_on(runner):
    model = network("squeezenet")
    (image,) = (info for info in model.graph.input if info.name == "data_0")
    image.type.tensor_type.shape.dim[2].dim_param = "H"
    run = runner(model)
    assert run(data_0=np.zeros((1, 3, 23, 224), np.float32)).shape == (1, 1000, 1, 1)
    with pytest.raises(Exception, match="running Conv node"):
        run(data_0=np.zeros((1, 3, 22, 224), np.float32))


def test_the_runtime_reshapes_as_the_exercise_does(runner):
    run = runner(parsed("f (float[] x, int64[n] to) => (float[] y) { y = Reshape(x, to) }"))
    for shape, target in [((2, 3, 4), (0, -1)), ((2, 3, 4), (-1, 0, 2)), ((0, 6), (-1, 3))]:
        found = run(x=np.zeros(shape, np.float32), to=np.int64(target))
        assert found.shape == reshaped(shape, target)
    with pytest.raises(Exception, match="running Reshape node"):
        run(x=np.zeros((0, 6), np.float32), to=np.int64([0, 2, -1]))


def test_onnx_follows_contents_when_asked_to():
    def heads(data_prop):
        found = onnx.shape_inference.infer_shapes(network("encoder"), data_prop=data_prop).graph
        shapes = [info.type.tensor_type.shape for info in found.value_info if info.name == "heads"]
        return [dim.dim_param for shape in shapes for dim in shape.dim][:2]

    assert heads(True) == ["batch", "seq"] != heads(False)


def test_export_runs_on_fake_tensors_and_names_lengths_from_data_u0(torch):
    seen = []

    class Finder(torch.nn.Module):
        def forward(self, x):
            found = x.nonzero()
            seen.append((type(x).__name__, x.device.type, str(found.shape[0])))
            return found

    torch.export.export(Finder(), (torch.ones(4),), strict=False)
    assert seen == [("FakeTensor", "cpu", "u0")]


def test_the_files_that_the_lessons_name_exist(torch, onnxruntime):
    for package, file, word in [
        (torch, "_meta_registrations.py", "def meta_mm"),
        (torch, "include/c10/core/SymInt.h", "SymInt"),
        (onnx, "defs/shape_inference.h", "DataPropagation"),
        (onnxruntime, "tools/symbolic_shape_infer.py", "class SymbolicShapeInference"),
    ]:
        assert word in (Path(package.__file__).parent / file).read_text(encoding="utf-8")
