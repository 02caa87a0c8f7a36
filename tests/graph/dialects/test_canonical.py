"""loco's canonical dialect: its shapes, the checks that loco omits, and its values."""

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.graph.dialects.canonical import NODE_TYPES


class Builder:
    """`b.ReLU(x)` adds a node. Inputs get seeded values, in `b.feed`."""

    def __init__(self):
        self.g, self.feed = graph.Graph(), {}

    def input(self, *dims, dtype="float64"):
        name = f"x{len(self.feed)}"
        sizes = [dim if isinstance(dim, int) else 2 for dim in dims]
        self.feed[name] = np.random.default_rng(len(self.feed)).normal(0, 4, sizes).astype(dtype)
        return self.g.pull(name, dtype, dims)

    def feature(self, *nhwc):
        return self.FeatureEncode(self.input(*nhwc), layout="NHWC")

    def filter(self, *hwcn):
        return self.FilterEncode(self.input(*hwcn), layout="HWCN")

    def __getattr__(self, op):
        return lambda *args, **attributes: self.g.add("canonical", op, args, attributes=attributes)

    def shape(self, node):
        graph.infer(self.g)
        return graph.shape_get(node)

    def value(self, node):
        shape = self.shape(self.g.push("y", node))
        found = graph.run(self.g, self.feed)[-1]
        assert (found.shape, found.dtype) == (shape.dims, shape.dtype)
        return found.numpy()


@pytest.fixture
def b():
    return Builder()


def test_there_are_38_nodes():
    assert len({*NODE_TYPES, "Pull", "ConstGen"}) == 38


def test_named_axes_have_no_layout(b):
    nhwc = b.shape(b.AvgPool2D(b.feature(1, 8, 4, 3), window=(2, 2), stride=(2, 2)))
    assert (nhwc.domain, nhwc.count, nhwc.depth, nhwc.height, nhwc.width) == ("feature", 1, 3, 4, 2)
    assert b.shape(b.ReLU(b.FeatureEncode(b.input(1, 3, 4, 2), layout="NCHW"))) == nhwc
    assert nhwc != graph.TensorShape(nhwc.dims) != b.shape(b.FilterEncode(b.input(1, 3, 4, 2)))
    assert repr(nhwc) == "float64 feature[count=1, depth=3, height=4, width=2]"
    with pytest.raises(AttributeError, match="no 'length'"):
        _ = nhwc.length


def test_shapes_of_convolutions_and_transposes(b):
    ker = b.DepthwiseFilterEncode(b.input(2, 2, 3, 2), layout="HWCM")
    assert (b.shape(ker).domain, b.shape(ker).multiplier) == ("depthwise_filter", 2)
    assert b.shape(b.DepthwiseConv2D(b.feature(1, 4, 4, 3), ker)).dims == (1, 6, 3, 3)
    large, options = b.feature(1, 270, 480, 24), {"stride": (2, 2), "pad": (0, 1, 0, 1)}
    spread = b.TransposedConv2D(large, b.filter(3, 3, 24, 12), **options)
    assert b.shape(spread).dims == (1, 12, 540, 960)
    turned = b.TensorTranspose(b.input(10, 20, 30, 40), perm=(2, 3, 0, 1))
    assert b.shape(turned).dims == (30, 40, 10, 20)


def test_an_unknown_length_is_not_zero(b):
    assert str(b.shape(b.TensorConcat(b.input("n"), b.input(4), axis=0))) == "float64[n + 4]"


def test_strided_windows_impose_a_condition_on_a_named_length(b):
    b.MaxPool2D(b.feature(1, "h", 4, 1), window=(2, 2), stride=(2, 2))
    conditions = [holds for holds, _ in graph.infer(b.g).conditions]
    assert [h for h in range(7) if all(eval(c, {"h": h}) for c in conditions)] == [2, 4, 6]


TENSOR_NODES = [
    ("Forward", [(2, 3)], {}, lambda x: x),
    ("ReLU", [(2, 3)], {}, lambda x: np.maximum(x, 0)),
    ("ReLU6", [(9, 3)], {}, lambda x: np.clip(x, 0, 6)),
    ("Tanh", [(2,)], {}, np.tanh),
    ("EltwiseSqrt", [(5,)], {}, lambda x: np.sqrt(np.where(x < 0, np.nan, x))),
    ("EltwiseAdd", [(2, 3)] * 2, {}, np.add),
    ("EltwiseSub", [(2, 3)] * 2, {}, np.subtract),
    ("EltwiseMul", [(2, 3)] * 2, {}, np.multiply),
    ("EltwiseDiv", [(2, 3)] * 2, {}, np.divide),
    ("EltwiseMax", [(2, 3)] * 2, {}, np.maximum),
    ("FixedReshape", [(2, 3)], {"dims": (3, 1, 2)}, lambda x: x.reshape(3, 1, 2)),
    ("TensorSoftmax", [(2, 3)], {"axis": 0}, lambda x: np.exp(x) / np.exp(x).sum(0)),
    ("TensorConcat", [(2, 3), (2, 1)], {"axis": 1}, lambda *x: np.hstack(x)),
    ("TensorBroadcast", [(2, 1)], {"mapping": {1: 3}}, lambda x: x.repeat(3, 1)),
    ("TensorReduce", [(2, 3)], {"axes": [1]}, lambda x: x.mean(1, keepdims=True)),
    ("TensorTranspose", [(2, 3)], {"perm": (1, 0)}, np.transpose),
    (
        "TensorConstantPad",
        [(2, 3), (1,)],
        {"padding": [(1, 0), (0, 2)]},
        lambda x, c: np.pad(x, [(1, 0), (0, 2)], constant_values=c[0]),
    ),
]


@pytest.mark.parametrize(("op", "shapes", "attributes", "reference"), TENSOR_NODES)
def test_tensor_nodes_against_numpy(b, op, shapes, attributes, reference):
    found = b.value(getattr(b, op)(*(b.input(*shape) for shape in shapes), **attributes))
    np.testing.assert_allclose(found, reference(*b.feed.values()), 1e-12, strict=True)


def test_a_dense_layer_against_numpy(b):
    left, right = b.MatrixEncode(b.input(2, 3)), b.MatrixEncode(b.input(4, 3), layout="WH")
    product = b.MatrixDecode(b.MatMul(left, right))
    found = b.value(b.TensorBiasAdd(product, b.BiasEncode(b.input(2)), axis=0))
    x, w, bias = b.feed.values()
    np.testing.assert_allclose(found, x @ w.T + bias[:, None], 1e-12)


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2D", "TransposedConv2D"])
def test_convolutions_against_pytorch(torch, b, op):
    ifm, options = b.feature(2, 6, 5, 3), {"stride": (2, 1), "pad": (1, 0, 0, 2)}
    if op == "DepthwiseConv2D":
        ker = b.DepthwiseFilterEncode(b.input(3, 2, 3, 2), layout="HWCM")
    else:
        ker = b.filter(3, 2, 3, 6)
    ofm = b.FeatureBiasAdd(getattr(b, op)(ifm, ker, **options), b.BiasEncode(b.input(6)))
    found = b.value(b.FeatureDecode(ofm, layout="NHWC"))
    x, w, bias = map(torch.from_numpy, b.feed.values())
    x, functional = x.permute(0, 3, 1, 2), torch.nn.functional
    if op == "TransposedConv2D":
        wanted = functional.conv_transpose2d(x, w.permute(2, 3, 0, 1), bias, (2, 1))[..., 1:, :-2]
    else:
        groups = 3 if op == "DepthwiseConv2D" else 1
        weight = w.reshape(3, 2, -1, 6).permute(3, 2, 0, 1)
        wanted = functional.conv2d(
            functional.pad(x, (0, 2, 1, 0)), weight, bias, (2, 1), 0, 1, groups
        )
    np.testing.assert_allclose(found, wanted.permute(0, 2, 3, 1).numpy(), 1e-9)


@pytest.mark.parametrize("convention", [None, "valid", "full"])
def test_pools_against_pytorch(torch, b, convention):
    ifm, options = b.FeatureEncode(b.input(1, 2, 5, 5)), {"window": (3, 3), "pad": (1, 1, 1, 1)}
    x, functional = torch.from_numpy(b.feed["x0"]), torch.nn.functional
    if convention is None:
        node, wanted = b.MaxPool2D(ifm, **options), functional.max_pool2d(x, 3, 1, 1)
    else:
        node = b.AvgPool2D(ifm, **options, convention=convention)
        wanted = functional.avg_pool2d(x, 3, 1, 1, count_include_pad=convention == "full")
    np.testing.assert_allclose(b.value(node), wanted.numpy(), 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: b.EltwiseAdd(b.input(2, 3), b.input(2, 1)), "axis 1 of shapes"),
        (lambda b: b.EltwiseMul(b.input(2, 3), b.input(3)), "never broadcasts"),
        (lambda b: b.EltwiseAdd(b.input(2), b.input(2, dtype="int32")), "one dtype"),
        (lambda b: b.Tanh(b.input(2, dtype="int32")), "must be floating"),
        (lambda b: b.FixedReshape(b.input(2, 3), dims=(7,)), "cannot hold the 6"),
        (lambda b: b.FeatureBiasAdd(b.feature(1, 2, 2, 3), b.BiasEncode(b.input(2))), "the bias"),
        (lambda b: b.BiasEncode(b.input(2, 3)), "does not have the axes"),
        (lambda b: b.Conv2D(b.feature(1, 4, 4, 3), b.filter(1, 1, 2, 5)), "has 3 channels"),
        (lambda b: b.MaxPool2D(b.feature(1, 5, 4, 1), window=(2, 2), stride=(2, 2)), "do not tile"),
        (lambda b: b.TensorBroadcast(b.input(2), mapping={0: 3}), "only length 1"),
        (lambda b: b.FeatureEncode(b.input(1, 2, 3, 4), layout="NHWW"), "'layout'"),
        (lambda b: b.Conv2D(b.input(1, 1, 1, 1), b.filter(1, 1, 1, 1)), "must be a feature"),
        (lambda b: b.g.call(ok.ops.aten.exp, b.feature(1, 1, 1, 1)), "decode it first"),
    ],
)
def test_mistakes_are_refused_by_inference_and_by_running(b, build, message):
    b.g.push("y", build(b))
    for action in (lambda: graph.infer(b.g), lambda: graph.run(b.g, b.feed)):
        with pytest.raises(ok.OpkitError, match=f"^node .*{message}"):
            action()


def test_the_verifier_lists_every_problem_in_dead_nodes_too(b):
    x = b.input(2)
    b.g.push("y", b.ReLU(x))
    assert graph.verify(b.g) == []
    b.EltwiseAdd(x, None)
    b.EltwiseMax(x, b.BiasEncode(x))
    b.TensorSoftmax(x, axes=0)
    b.Relu(x)
    assert [(node, why.partition(".")[0]) for node, why in graph.verify(b.g)] == [
        ("EltwiseAdd", "argument 1 is missing"),
        ("EltwiseMax", "argument 1 must be a tensor, but 'BiasEncode' is a bias"),
        ("TensorSoftmax", "it has no attribute 'axes'"),
        ("TensorSoftmax", "attribute 'axis' is missing"),
        ("Relu", "there is no canonical node 'Relu'; for data, use g"),
    ]


def test_dialects_mix_in_one_graph(b):
    from opkit.graph.onnx.table import OnnxOp

    rectified = b.ReLU(b.input(2, 3))
    flat = b.g.add("onnx", OnnxOp("Flatten", 13), [rectified], attributes={"axis": 0})
    found = b.value(b.g.call(ok.ops.aten.neg, flat))
    np.testing.assert_array_equal(found, -np.maximum(b.feed["x0"], 0).reshape(1, 6))
