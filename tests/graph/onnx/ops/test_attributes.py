"""Each ONNX operator against ONNX Runtime, over its attributes and opsets."""

import random

import numpy as np
import pytest
from onnx_models import one_node, run_in_runtime

import opkit as ok
from opkit import graph


def floats(*shape):
    return np.asarray(np.random.default_rng(sum(shape)).standard_normal(shape), np.float32)


def ints(*values):
    return np.array(values, np.int64)


def case(op_type, inputs, opset, constants=(), **options):
    return pytest.param(*one_node(op_type, inputs, opset, constants, **options), id=op_type)


def check(onnxruntime, model, feed):
    expected = run_in_runtime(onnxruntime, model, feed)
    g = graph.from_onnx(model)
    graph.infer(g)
    for push, found, wanted in zip(g.pushes, graph.run(g, feed), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, 1e-4, 1e-5, strict=True)
        shape = graph.shape_get(push)
        assert (shape.dims, shape.dtype) == (wanted.shape, wanted.dtype)


SPECIAL = np.array([np.inf, -np.inf, np.nan, 0, -2], np.float32)
CHANNELS = [floats(3), floats(3) + 1, floats(3) * 2, floats(3) ** 2]
CASES = [
    *(case(op, [floats(2, 3)], 13) for op in ("Abs", "Exp", "Neg", "Relu", "Sigmoid", "Tanh")),
    *(case(op, [floats(4) ** 2], 9) for op in ("Log", "Sqrt", "Identity")),
    *(case(op, [floats(2, 1, 3), floats(4, 1)], 14) for op in ("Add", "Sub", "Mul", "Div")),
    case("Div", [ints(-9, 9), ints(4, -4)], 14),
    case("Sum", [floats(2, 3), floats(3), floats()], 13),
    case("Sum", [floats(2)], 9),
    case("IsNaN", [SPECIAL], 13),
    case("IsInf", [SPECIAL], 10),
    case("IsInf", [SPECIAL], 10, detect_negative=0),
    case("IsInf", [SPECIAL], 10, detect_positive=0),
    case("MatMul", [floats(5, 1, 2, 3), floats(4, 3, 6)], 13),
    case("MatMul", [floats(3), floats(3, 2)], 13),
    case("Gemm", [floats(2, 3), floats(3, 4)], 13, alpha=0.5),
    case("Gemm", [floats(3, 2), floats(4, 3), floats(4)], 9, transA=1, transB=1, beta=-2.0),
    case("ConstantOfShape", [], 9, [ints(2, 0, 3)]),
    case("ConstantOfShape", [], 9, [ints()]),
    case("Reshape", [floats(2, 3, 4)], 9, [ints(0, -1)]),
    case("Reshape", [floats(3, 0)], 14, [ints(0, 5)], allowzero=1),
    case("Reshape", [floats(1, 1)], 13, [ints()]),
    *(case("Flatten", [floats(2, 3, 4)], 13, axis=axis) for axis in (0, 2, 3, -1)),
    case("Unsqueeze", [floats(2, 3)], 9, axes=[3, 0]),
    case("Unsqueeze", [floats(2, 3)], 13, [ints(-1, 1)]),
    case("Transpose", [floats(2, 3, 4)], 9),
    case("Transpose", [floats(2, 3, 4)], 13, perm=[1, 2, 0]),
    case("Concat", [floats(2, 3), floats(2, 0), floats(2, 1)], 13, axis=-1),
    case("Concat", [], 13, [ints(1), ints(2, 3)], axis=0),
    case("BatchNormalization", [floats(2, 3, 4)], 9, CHANNELS, epsilon=0.1),
    case("BatchNormalization", [floats(2, 3)], 15, CHANNELS),
    case("LRN", [floats(2, 7, 3, 2)], 13, size=3, alpha=0.7, beta=0.6, bias=2.0),
    *(case("Softmax", [floats(2, 3, 4)], opset) for opset in (9, 13)),
    *(case("LogSoftmax", [floats(2, 3, 4)], opset, axis=-2) for opset in (11, 13)),
    *(case("Dropout", [floats(2, 3)], opset, outputs=2) for opset in (9, 10, 13)),
    case("Dropout", [floats(2, 3)], 13, [np.float32(0.5), np.array(False)]),
    case("GlobalAveragePool", [floats(2, 3, 5)], 9),
    case("GlobalAveragePool", [floats(2, 3, 2, 4, 3)], 9),
    case("MaxPool", [np.arange(20, dtype=np.int8).reshape(1, 1, 20) - 30], 12, kernel_shape=[3]),
]


@pytest.mark.parametrize(("model", "feed"), CASES)
def test_operator(onnxruntime, model, feed):
    check(onnxruntime, model, feed)


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
def test_windows_with_random_attributes(onnxruntime, op_type):
    draw = random.Random(0)
    for _ in range(300):
        rank = draw.choice([1, 2, 2, 3])
        window = [draw.randint(1, 3) for _ in range(rank)]
        options = {"kernel_shape": window, "strides": [draw.randint(1, size) for size in window]}
        if draw.random() < 0.3:
            options["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        else:
            before = [draw.randint(0, size - 1) for size in window]
            options["pads"] = before + draw.choice([before, [draw.randrange(s) for s in window]])
            if op_type != "AveragePool":
                options["dilations"] = [draw.randint(1, 2) for _ in window]
            if op_type != "Conv":
                options["ceil_mode"] = draw.randint(0, 1)
        inputs = [floats(2, 4, *(draw.randint(5, 8) for _ in window))]
        if op_type == "Conv":
            options["group"] = draw.choice([1, 2])
            inputs += [floats(6, 4 // options["group"], *window), floats(6)][: draw.randint(1, 2)]
        if op_type == "AveragePool":
            options["count_include_pad"] = draw.randint(0, 1)
        check(onnxruntime, *one_node(op_type, inputs, 19, **options))


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        case("Add", [floats(2), floats(3)], 14),
        case("Add", [floats(2), ints(1, 2)], 14),
        case("Exp", [ints(1, 2)], 13),
        case("Reshape", [floats(0, 6)], 13, [ints(0, 2, -1)]),
        case("Reshape", [floats(6)], 13, [ints(6, 0)]),
        case("Concat", [floats(2, 3), floats(0)], 13, axis=0),
        case("Gemm", [floats(3), floats(3, 4)], 13),
        case("Conv", [floats(1, 3, 4, 4), floats(2, 2, 1, 1)], 13),
        case("Conv", [floats(1, 3, 4, 4), floats(2, 3, 1, 1)], 13, kernel_shape=[2, 2]),
        case("MaxPool", [floats(1, 3, 4, 4)], 13, kernel_shape=[2, 2], strides=[0, 1]),
        case("MaxPool", [floats(1, 3, 4, 4)], 13, kernel_shape=[2]),
        case("Unsqueeze", [floats(2)], 9, axes=[0, 0]),
        case("Transpose", [floats(2, 3)], 13, perm=[0, 0]),
    ],
)
def test_what_the_runtime_refuses_is_refused_by_node(onnxruntime, model, feed):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_in_runtime(onnxruntime, model, feed)
    g = graph.from_onnx(model)
    for action in (lambda: graph.infer(g), lambda: graph.run(g, feed)):
        with pytest.raises(ok.OpkitError, match=r"^node 'y0' \("):
            action()


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        case("BatchNormalization", [floats(2, 3)], 7, CHANNELS, spatial=0),
        case("Add", [floats(2), floats(2)], 6),
    ],
)
def test_what_opkit_lacks_is_refused_not_guessed(model, feed):
    with pytest.raises(ok.UnsupportedError):
        graph.run(graph.from_onnx(model), feed)
