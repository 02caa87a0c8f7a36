"""`passes.quantize_weights`, on graphs as users have them."""

import pickle
import weakref

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_models import parse

import opkit as ok
from opkit import graph, viz
from opkit.graph import passes
from opkit.graph.ir.nodes import Constant
from opkit.graph.ir.shapes import TensorShape

aten = ok.ops.aten
# A rounding error is uniform within half a step, and a block's extreme is about 2.5 deviations.
MOST_ERROR = {8: 0.01, 4: 0.13}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def names(g):
    return [node.op_name for node in g.nodes]


def matrices(g):
    """The shapes of the float constants that are as large as a weight."""
    constants = [node.attributes["value"].shape for node in g.nodes if node.op_name == "ConstGen"]
    return [each.dims for each in constants if each.dtype != "uint8" and np.prod(each.dims) > 1000]


def assert_close(g, small, feed, bits):
    with ok.kernel_library("optimized"):
        compiled = graph.compile(small)
        results = graph.run(g, feed), graph.run(small, feed), compiled(feed)
        assert not compiled.program(feed).kept
    for wanted, run, found in (
        [x.to("float64").numpy() for x in each] for each in zip(*results, strict=True)
    ):
        assert run.shape == wanted.shape
        assert 0 < np.linalg.norm(run - wanted) <= MOST_ERROR[bits] * np.linalg.norm(wanted)
        np.testing.assert_allclose(found, run, rtol=1e-5, atol=1e-4)


SPELLINGS = {
    "matmul": lambda g, x, w, b: g.call(aten.matmul, x, g.call(aten.t, w)),
    "permute": lambda g, x, w, b: g.call(aten.mm, x, g.call(aten.permute, w, [1, 0])),
    "transpose": lambda g, x, w, b: g.call(aten.mm, x, g.call(aten.transpose, w, -1, -2)),
    "addmm": lambda g, x, w, b: g.call(aten.addmm, b, x, g.call(aten.t, w), beta=2, alpha=0.5),
    "computed": lambda g, x, w, b: g.call(aten.mm, x, g.call(aten.mul, g.call(aten.t, w), 2)),
    "bmm": lambda g, x, w, b: g.call(
        aten.bmm,
        g.call(aten.unsqueeze, x, 0),
        g.call(aten.view, g.call(aten.expand, g.call(aten.t, w), [1, 70, 33]), [1, 70, 33]),
    ),
}


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_aten_products(spelling, bits):
    g = graph.Graph()
    x, w, b = g.pull("x", "float32", ("n", 70)), g.constant(normal(33, 70)), g.constant(normal(33))
    g.push("y", SPELLINGS[spelling](g, x, w, b))
    before = repr(g)
    small = passes.quantize_weights(g, bits)
    assert repr(g) == before and matrices(small) == []
    name = g.pushes[0].inputs[0].name
    assert str(graph.infer(small).values[name]) == str(graph.infer(g).values[name])
    assert "matmul_nbits" in str(viz.draw(small))
    for rows in (1, 9):
        assert_close(g, pickle.loads(pickle.dumps(small)), {"x": normal(rows, 70)}, bits)
    assert graph.compile(small)({"x": normal(0, 70)})[0].numpy().size == 0


def onnx_graph(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return graph.from_onnx(model)


@pytest.mark.parametrize("bits", [8, 4])
def test_onnx_products(bits):
    g = onnx_graph(
        """g (float[B, S, 70] x, float[70, S] z) => (a, b, c) {
            a = MatMul(x, w)
            b = Gemm <transA = 1, alpha = 0.5, beta = 2.0> (z, w, bias)
            rows = Flatten <axis = 2> (x)
            t = Transpose(w)
            c = Gemm <transB = 1> (rows, t) }""",
        w=normal(70, 33),
        bias=normal(33),
    )
    small = passes.quantize_weights(g, bits)
    assert matrices(small) == [] and sum(name.endswith(".codes") for name in small.values) == 1
    assert str(graph.infer(small).values["a"]) == "float32[B, S, 33]"
    assert_close(g, small, {"x": normal(2, 5, 70), "z": normal(70, 5)}, bits)


def test_a_default_is_built_in():
    g = onnx_graph(
        "g (float[2, 70] x, float[70, 33] w) => (y) { y = MatMul(x, w) }", w=normal(70, 33)
    )
    small, feed = passes.quantize_weights(g), {"x": normal(2, 70), "w": normal(70, 33)}
    assert matrices(small) == []
    graph.run(g, feed)
    with pytest.raises(ok.OpkitError, match="quantize_weights has built its default"):
        graph.run(small, feed)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("lookup", [aten.embedding, lambda table, ids: table[ids]])
def test_a_tied_embedding_reads_the_same_codes_of_8_bits(bits, lookup):
    table, ids = ok.tensor(normal(50, 70)), ok.tensor([[3, 49, 0]])
    g = graph.capture(lambda ids: lookup(table, ids) @ table.t(), {"ids": ids})
    small = passes.quantize_weights(g, bits)
    assert matrices(small) == [] and sum(name.endswith(".codes") for name in small.values) == 1
    assert_close(g, small, {"ids": ids}, 8)


@pytest.mark.parametrize("widens_first", [False, True])
def test_a_tie_is_found_through_a_widening(widens_first):
    table, ids = ok.tensor(normal(50, 70), "bfloat16"), ok.tensor([3, 49, 0])

    def model(ids):
        rows = (table.to("float32") if widens_first else table).index_select(0, ids)
        return rows, rows.to("float32") @ table.to("float32").t()

    g = graph.capture(model, {"ids": ids})
    small = passes.quantize_weights(g, 4)
    assert matrices(small) == [] and graph.run(small, {"ids": ids})[0].dtype == model(ids)[0].dtype
    assert_close(g, small, {"ids": ids}, 8)


def test_an_embedding_alone_stays():
    table, ids = ok.tensor(normal(50, 70)), ok.tensor([3])
    g = graph.capture(lambda ids: aten.embedding(table, ids), {"ids": ids})
    assert names(passes.quantize_weights(g)) == names(g)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_module_of_pytorch(torch, dtype):
    torch.manual_seed(0)
    layers = torch.nn.Linear(70, 64), torch.nn.ReLU(), torch.nn.Linear(64, 33, bias=False)
    module, x = (
        torch.nn.Sequential(*layers).to(getattr(torch, dtype)).eval(),
        ok.tensor(normal(2, 5, 70), dtype),
    )
    g = graph.from_torch(
        torch.export.export(module, (torch.zeros(2, 5, 70, dtype=getattr(torch, dtype)),))
    )
    small, feed = passes.quantize_weights(g), {g.pulls[0].name: x}
    assert matrices(small) == []
    wanted, found = (graph.compile(each)(feed)[0] for each in (g, small))
    assert found.dtype == wanted.dtype
    np.testing.assert_allclose(found.to("float32").numpy(), wanted.to("float32").numpy(), atol=0.02)


def product_by(weight):
    g = graph.Graph()
    g.push("y", g.call(aten.matmul, g.pull("x", None, None), g.constant(weight)))
    return g


@pytest.mark.parametrize(
    "weight",
    [
        normal(70, 33).astype("float64"),
        normal(70, 33).astype("int32"),
        normal(15, 33),
        normal(70, 0),
        normal(70),
        normal(2, 70, 33),
        np.where(normal(70, 33) > 2, np.inf, normal(70, 33)),
    ],
    ids=lambda weight: f"{weight.dtype}{weight.shape}",
)
def test_what_is_left_alone(weight):
    g = product_by(weight)
    assert names(passes.quantize_weights(g)) == names(g)


def test_each_weight_is_read_once_and_let_go():
    loaded, g = [], graph.Graph()

    def load():
        assert all(earlier() is None for earlier in loaded)
        tensor = ok.tensor(normal(32, 32))
        loaded.append(weakref.ref(tensor.storage))
        return tensor

    x = g.pull("x", "float32", (1, 32))
    for _ in range(3):
        w = g.constant(Constant(TensorShape((32, 32), "float32"), load))
        x = g.call(aten.mm, g.call(aten.mm, x, w), w)
    g.push("y", x)
    graph.run(passes.quantize_weights(g), {"x": normal(1, 32)})
    assert len(loaded) == 3


def test_the_steps_after_the_product_fuse_into_it():
    w, v, b = (
        ok.tensor(normal(*shape, seed=i)) for i, shape in enumerate([(70, 33), (70, 33), (33,)])
    )
    x = ok.tensor(normal(2, 5, 70))
    g = graph.capture(lambda x: aten.relu(x @ w + b) * (x @ v), {"x": x})
    small = passes.quantize_weights(g)
    with ok.kernel_library("optimized"):
        assert graph.compile(small).program({"x": x}).plan.steps == ("fused::linear_nbits",) * 2
    assert_close(g, small, {"x": x}, 8)


@pytest.mark.parametrize("bits", [2, 16, 8.0, "8", None])
def test_other_widths_are_refused(bits):
    with pytest.raises(ok.InvalidValueError, match="'bits' must be 8 or 4"):
        passes.quantize_weights(product_by(normal(70, 33)), bits)
