"""ONNX operators that a user registers."""

import numpy as np
import onnx
import pytest

import opkit as ok
from opkit import graph

aten = ok.ops.aten
X = np.float32([[-1, 2, 0], [3, -4, 5]])


def model_of(body, outputs="y", version=1, functions=""):
    header = f'<ir_version: 9, opset_import: ["": 18, "acme": {version}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(
        f"{header} g (float[n, 3] x) => ({outputs}) {{{body}}}{functions}"
    )


def imported(*args, **options):
    return graph.from_onnx(model_of(*args, **options))


def run(g, device="cpu"):
    return graph.run(g, {"x": X}, device)[0].tolist()


@pytest.fixture
def lib():
    with ok.Library("demo", "onnx") as library:
        yield library


def test_a_vendors_operator_agrees_with_the_vendor(lib, onnxruntime):
    model = model_of("y = com.microsoft.QuickGelu<alpha = 1.5>(x)")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph.register_onnx(
        lib, "com.microsoft.QuickGelu", lambda x, alpha: x * aten.sigmoid(alpha * x)
    )
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(run(graph.from_onnx(model)), wanted, rtol=1e-5)


def test_it_serves_graphs_imported_earlier_and_goes_with_its_library():
    g = imported("t = acme.Twice(x) y = Relu(t)")
    assert "graph.register_onnx" in graph.infer(g).why("y")[0].why
    with ok.Library("demo") as lib:
        graph.register_onnx(lib, "acme.Twice", lambda x: aten.cat([x, x]))
        assert str(graph.infer(g).values["y"]) == "float32[2*n, 3]"
        assert run(g) == np.maximum(np.vstack([X, X]), 0).tolist()
    assert graph.infer(g).values["t"] is None
    with pytest.raises(ok.UnsupportedError, match="register_onnx"):
        run(g)
    with pytest.raises(ok.RegistrationError, match="closed"):
        graph.register_onnx(lib, "acme.Twice", aten.exp)


def test_the_newest_wins_and_opening_the_library_again_replaces(lib):
    g = imported("y = acme.Op(x)")
    graph.register_onnx(lib, "acme.Op", aten.neg)
    newer = graph.register_onnx(lib, "acme.Op", aten.abs.default)
    assert run(g) == abs(X).tolist()
    newer.remove()
    assert run(g) == (-X).tolist()
    with ok.Library("demo", "onnx"):
        assert graph.infer(g).unknowns


def test_the_version_of_the_domain_chooses(lib):
    graph.register_onnx(lib, "acme.Op", aten.abs, since=4)
    graph.register_onnx(lib, "acme.Op", aten.neg, since=2)
    assert graph.infer(imported("y = acme.Op(x)", version=1)).unknowns
    assert run(imported("y = acme.Op(x)", version=3)) == (-X).tolist()
    assert run(imported("y = acme.Op(x)", version=4)) == abs(X).tolist()


@pytest.mark.parametrize("name", ["Relu", "ai.onnx.Relu", "Selu", "DFT", "NotInOnnx"])
def test_the_default_domain_can_be_overridden_and_added_to(lib, name):
    g = imported(f"y = {name.rpartition('.')[2]}(x)")
    graph.register_onnx(lib, name, aten.neg)
    assert str(graph.infer(g).values["y"]) == "float32[n, 3]"
    assert run(g) == (-X).tolist()


def test_a_models_own_function_outranks_it(lib):
    own = '<domain: "acme", opset_import: ["": 18]> Op (a) => (b) { b = Abs(a) }'
    graph.register_onnx(lib, "acme.Op", aten.neg)
    assert run(imported("y = acme.Op(x)", functions=own)) == abs(X).tolist()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_the_function_gets(lib, device):
    seen = {}

    def function(x, absent, last, *, outputs, device, bias, **others):
        seen.update(others, absent=absent, outputs=outputs, devices={device, bias.device})
        return x + bias, last, None

    graph.register_onnx(lib, "acme.Op", function)
    g = imported('y, z = acme.Op<bias = float[3] {1, 2, 3}, mode = "a", axes = [1]>(x, , x)')
    assert graph.run(g, {"x": X}, device)[0].shape == (2, 3)
    assert seen == {"mode": "a", "axes": [1], "absent": None, "outputs": 2, "devices": {device}}


def test_only_an_output_that_the_node_omits_may_be_none(lib):
    graph.register_onnx(lib, "acme.Op", lambda x: (x, None, -x))
    omitting = imported("t, , y = acme.Op(x)")
    assert not graph.infer(omitting).unknowns
    assert run(omitting) == (-X).tolist()
    with pytest.raises(ok.ArgumentError, match="found NoneType"):
        run(imported("t, u, y = acme.Op(x)"))


def test_conditions_and_fresh_lengths_reach_the_report(lib):
    graph.register_onnx(lib, "acme.Fifth", lambda x: x[4])
    graph.register_onnx(lib, "acme.Find", aten.nonzero)
    report = graph.infer(imported("y = acme.Fifth(x) z = acme.Find(x)", "y, z"))
    assert report.conditions == [("n >= 5", "y")]
    assert str(report.values["z"]) == "int64[u0, 2]"
    assert [cause.node for cause in report.why("z")] == ["z"]


def test_an_input_of_unknown_rank_is_no_crash(lib):
    graph.register_onnx(lib, "acme.Op", aten.neg)
    report = graph.infer(imported("t = acme.Other(x) y = acme.Op(t)"))
    assert [cause.node for cause in report.why("y")] == ["t"]


def test_a_mismatch_names_the_node(lib):
    graph.register_onnx(lib, "acme.Op", lambda x: x.sum(0) + x[:, :2].sum(0))
    with pytest.raises(ok.ShapeError, match=r"node 'y' \(acme.Op\).*broadcast"):
        graph.infer(imported("y = acme.Op(x)"))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = acme.Op(x, x)", "too many positional"),
        ("y = acme.Op<k = 1>(x)", "unexpected keyword argument 'k'"),
        ("y, z = acme.Op(x)", "1 of its 2 outputs"),
    ],
)
def test_a_node_that_the_function_does_not_cover_is_unknown(lib, body, complaint):
    graph.register_onnx(lib, "acme.Op", lambda x: -x)
    assert complaint in graph.infer(imported(body)).why("y")[0].why
    with pytest.raises(ok.UnsupportedError, match=complaint):
        run(imported(body))


def test_a_function_that_reads_data_runs_but_does_not_infer(lib):
    graph.register_onnx(lib, "acme.Op", lambda x: ok.tensor(-x.numpy()))
    assert run(imported("y = acme.Op(x)")) == (-X).tolist()
    assert graph.infer(imported("y = acme.Op(x)")).unknowns


def test_bad_registrations_and_results_are_refused(lib):
    for arguments in [("demo", "a.B", abs), (lib, 3, abs), (lib, "a.B", None)]:
        with pytest.raises(ok.ArgumentError, match="takes a Library"):
            graph.register_onnx(*arguments)
    for name, since in [("", 1), ("acme.", 1), ("acme::Op", 1), ("acme.Op", 0), ("acme.Op", "1")]:
        with pytest.raises(ok.InvalidValueError):
            graph.register_onnx(lib, name, abs, since=since)
    graph.register_onnx(lib, "acme.Op", lambda x: x.numpy())
    with pytest.raises(ok.ArgumentError, match="must return tensors, found ndarray"):
        run(imported("y = acme.Op(x)"))
