"""Sequences under infer, run and compile, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import parse, runtime_session

import opkit as ok
from opkit import graph


def constant(name, value):
    return f"{name} = Constant <value = int64 {{{value}}}> ()"


def loop(body, start="SequenceEmpty()"):
    """A loop of `n` trips, in which `body` makes `next` from the sequence `s` and the count `i`."""
    return f"""empty = {start} go = Constant <value = bool {{1}}> ()
    z = Loop(n, go, empty) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) next) {{
        d = Identity(c) {body} }}>"""


ROWS = f"{constant('zero', 0)} shape = Shape(x) n = Gather(shape, zero)"
CHOICE = """z = If(flag) <
    then_branch = a () => (seq(float) one) { one = SequenceConstruct(x) },
    else_branch = b () => (seq(float) two) { m = Neg(x) two = SequenceConstruct(x, m) }>"""
PREFIX = "k = Constant <value_ints = [0]> () e = Unsqueeze(i, k) t = Slice(x, k, e)"
MODELS = {  # the nodes, and what inference says of y
    "unbind": (
        f"""z = SplitToSequence <axis = 1, keepdims = 0> (x)
        {constant("k", -2)} y = SequenceAt(z, k)""",
        "float32[N]",
    ),
    "rows": (
        """z = SplitToSequence <keepdims = 0> (x)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (z)""",
        "float32[3, N]",
    ),
    "as PyTorch exports unbind": (
        f"""{constant("k", 1)} z = SplitToSequence <keepdims = 0> (x, k)
        y = ConcatFromSequence <axis = 0> (z)""",
        "float32[3*N]",
    ),
    "chunks": (
        f"{constant('k', 2)} z = SplitToSequence(x, k) y = ConcatFromSequence <axis = 0> (z)",
        "float32[u0, 3]",
    ),
    "edited": (
        f"""{constant("k", 0)} a = SplitToSequence <axis = 1> (x) b = SequenceErase(a)
        z = SequenceInsert(b, x, k) y = ConcatFromSequence <axis = 1> (z)""",
        "float32[N, 5]",
    ),
    "loop": (
        f"""{ROWS} {loop("t = Gather(x, i) next = SequenceInsert(s, t)")}
        y = ConcatFromSequence <axis = 0> (z)""",
        "float32[3*N]",
    ),
    "ragged loop": (
        f"""{ROWS} {loop(f"{PREFIX} next = SequenceInsert(s, t)", "SequenceConstruct(x)")}
        y = SequenceAt(z, n)""",
        "float32[u, 3]",
    ),
    "if": (f"{CHOICE} y = ConcatFromSequence <axis = 0, new_axis = 1> (z)", "float32[u0, N, 3]"),
    "input": (
        "z = SequenceInsert(given, x) y = ConcatFromSequence <axis = 0> (z)",
        "float32[u0, 3]",
    ),
    "map": (
        """z = SequenceMap(given, x) <body = b (float[a, 3] p, float[N, 3] q) => (float[a, N] r) {
            t = Transpose(q) r = MatMul(p, t) }> y = SequenceLength(z)""",
        "int64[]",
    ),
}


def model_of(nodes):
    inputs = "float[N, 3] x, bool flag, seq(float[M, 3]) given"
    return parse(f"g ({inputs}) => (y, z) {{ {nodes} }}", 17)


def feed_of(rows):
    draw = np.random.default_rng(rows)
    x, *given = (draw.standard_normal((rows + i, 3), np.float32) for i in range(rows))
    return {"x": x, "flag": np.array(rows % 2 == 0), "given": given}


@pytest.mark.parametrize("name", MODELS)
def test_it_infers_runs_and_compiles_as_the_runtime_runs(name, onnxruntime):
    nodes, inferred = MODELS[name]
    model = model_of(nodes)
    g, session = graph.from_onnx(model), runtime_session(onnxruntime, model)
    report, compiled = graph.infer(g), graph.compile(g)
    assert str(report.values["y"]).startswith(inferred.partition("u,")[0])
    for feed in map(feed_of, (2, 5, 1, 4)):
        y, z = session.run(None, feed)
        said = report.to_dict()["values"]["z"]
        sizes = {"N": len(feed["x"]), "given_0": len(feed["given"])}
        for item in z:
            dims = [*said["shape"], *said["sequence_of"]]
            for dim, length in zip(dims, [len(z), *item.shape], strict=True):
                assert dim is None or "u" in str(dim) or graph.at(dim, **sizes) == length
        for found, listed in (graph.run(g, feed), compiled(feed)):
            assert type(listed) is list
            for ours, theirs in zip([found, *listed], [y, *z], strict=True):
                np.testing.assert_allclose(ours.numpy(), theirs, 1e-5, 1e-6, strict=True)
    assert "node by node" not in repr(compiled)


def test_a_sequence_of_known_tensors_vanishes_when_compiled():
    model = parse(f"g (float[N, 3] x) => (y) {{ {MODELS['edited'][0]} }}")
    assert graph.compile(graph.from_onnx(model)).program({"x": feed_of(4)["x"]}).kept == {}


def test_the_other_tools_take_sequences():
    g, feed = graph.from_onnx(model_of(MODELS["edited"][0])), feed_of(3)
    assert "ConcatFromSequence" in repr(graph.profile(g, feed))
    lowered = graph.compile(g).program(feed).graph
    assert graph.run(lowered, feed)[0].tolist() == graph.run(g, feed)[0].tolist()


def test_its_tensors_share_no_memory_with_an_input_or_a_later_call():
    g, feed = graph.from_onnx(model_of(MODELS["input"][0])), feed_of(3)
    for call in (graph.compile(g), lambda feed: graph.run(g, feed)):
        _, listed = call(feed)
        for item, given in zip(listed, [*feed["given"], feed["x"]], strict=True):
            assert not np.shares_memory(item.numpy(), given)


@pytest.mark.parametrize(
    ("nodes", "change", "error", "message"),
    [
        ("y = SequenceLength(given)", {"given": np.ones(3)}, ok.ArgumentError, "must be a list"),
        ("y = SequenceLength(given)", {"given": [[1.0]]}, ok.ShapeError, "'given': tensor 0"),
        (f"{constant('k', 2)} y = SequenceAt(given, k)", {}, ok.IndexingError, "position 2"),
        ("y = ConcatFromSequence <axis = 0> (given)", {"given": []}, ok.ShapeError, "is empty"),
        ("y = SequenceInsert(given, flag)", {}, ok.DTypeError, "cannot take a tensor of bool"),
        ("y = Relu(given)", {}, ok.DTypeError, "cannot be a sequence"),
        ("y = SequenceLength(x)", {}, ok.DTypeError, "must be a sequence"),
    ],
)
def test_what_is_refused(nodes, change, error, message):
    g = graph.from_onnx(model_of(f"{nodes} z = Identity(x)"))
    for call in (graph.compile(g), lambda feed: graph.run(g, feed)):
        with pytest.raises(error, match=message):
            call(feed_of(2) | change)
