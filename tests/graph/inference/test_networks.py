"""Nine real networks, value by value against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import run_in_runtime

import opkit as ok
from opkit import graph
from opkit.course.networks import network, network_files

pytestmark = pytest.mark.slow

NAMES = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


def image(seed, shape=(1, 3, 224, 224)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_every_value_an_output(model):
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return names


@pytest.mark.parametrize("name", NAMES)
def test_every_shape_and_value_is_the_runtimes(onnxruntime, name):
    model = network(name)
    names = with_every_value_an_output(model)
    g = graph.from_onnx(model)
    feed = {g.pulls[0].name: image(0)}
    expected = run_in_runtime(onnxruntime, model, feed)
    report, as_shipped = graph.infer(g), graph.infer(graph.from_onnx(network_files()[name]))
    assert not (report.unknowns or report.conditions or as_shipped.unknowns)
    for value, found, wanted in zip(names, graph.run(g, feed), expected, strict=True):
        for shape in (report.values[value], as_shipped.values[value]):
            assert (shape.dims, shape.dtype) == (wanted.shape, wanted.dtype), value
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), value
        assert np.abs(found.numpy() - wanted).max() <= 1e-4 * np.abs(wanted).max(), value


def test_the_weights_let_the_input_reach_the_end():
    g = graph.from_onnx(network("squeezenet"))
    first, second = (graph.run(g, {"data_0": image(seed)})[0].numpy() for seed in (0, 1))
    assert np.abs(first - second).max() > 1e-3 * first.max()
    assert first.max() < 0.9


def test_resnet_runs_through_the_dispatcher_on_optimized_kernels():
    g = graph.from_onnx(network_files()["resnet50"])
    with ok.trace() as calls:
        (scores,) = graph.run(g, {"gpu_0/data_0": image(0)})
    on_cpu = [call for call in calls if call.key == "CPU"]
    assert sum(call.op == "aten::convolution" for call in on_cpu) == 53
    assert {call.op for call in on_cpu if call.library == "optimized"} >= {"aten::relu"}
    assert scores.shape == (1, 1000)


def test_named_lengths_give_the_shapes_of_a_run_at_any_size():
    g = graph.from_onnx(network_files()["squeezenet"], {"data_0": ("N", 3, "H", "W")})
    symbolic = graph.infer(g).to_dict()
    for n, h, w in [(1, 23, 23), (2, 50, 97)]:
        sized = graph.from_onnx(network_files()["squeezenet"], {"data_0": (n, 3, h, w)})
        sizes = {"N": n, "H": h, "W": w}
        assert all(eval(condition["holds"], sizes) for condition in symbolic["conditions"])
        for name, shape in graph.infer(sized).values.items():
            dims = symbolic["values"][name]["shape"]
            assert tuple(eval(str(dim), sizes) for dim in dims) == shape.dims
    assert not all(eval(c["holds"], {"N": 1, "H": 22, "W": 31}) for c in symbolic["conditions"])


def test_an_unknown_network_gets_a_suggestion():
    with pytest.raises(ok.InvalidValueError, match="Did you mean 'resnet50'"):
        network("resnet")
