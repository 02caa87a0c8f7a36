"""`graph.compare` and `opkit compare`: planted faults are named, and correct copies pass."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from optional_packages import oracle

import opkit as ok
from opkit import graph, viz
from opkit.cli import main
from opkit.core.errors import ArgumentError, GraphError, ShapeError, UnsupportedError
from opkit.graph.comparison import recording

RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": RNG.normal(size=(200, 64)),
    "w": RNG.normal(size=(64, 64)) / 8,
    "gain": np.ones(64),
}
BLOCK = """g (int64[batch, seq] ids) => (float[batch, seq, 64] y) {
    x = Gather(table, ids)
    norm = LayerNormalization <epsilon=0.00001> (x, gain)
    up = MatMul(norm, w)
    act = Gelu(up)
    share = Softmax <axis=-1> (act)
    y = Add(share, act) }"""


def proto(text, dtype="float32", **weights):
    text = text.replace("float[", "float16[") if dtype == "float16" else text
    model = parser.parse_model('<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>' + text)
    arrays = {name: np.asarray(x, dtype) for name, x in weights.items()}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def model(text, dtype="float32", **weights):
    return graph.from_onnx(proto(text, dtype, **weights))


def block(old="", new="", dtype="float32", **weights):
    assert old in BLOCK
    return model(BLOCK.replace(old, new), dtype, **WEIGHTS | weights)


def with_one_wrong(name, place):
    wrong = WEIGHTS[name].copy()
    wrong[place] += 0.25
    return {name: wrong}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("node", "old", "new", "weights"),
    [
        (None, "", "", {}),
        ("norm", "0.00001", "0.02", {}),
        ("act", "Gelu", 'Gelu <approximate="tanh">', {}),
        ("share", "axis=-1", "axis=1", {}),
        ("y", "Add(share, act)", "Add(share, up)", {}),
        ("up", "", "", with_one_wrong("w", (3, 5))),
        ("x", "", "", with_one_wrong("table", (7, 7))),  # whether or not an id selects it
    ],
)
def test_the_planted_fault_is_the_only_one(dtype, node, old, new, weights):
    changed = block(old, new, dtype, **weights)
    for found in graph.compare(changed, against=block()), graph.compare(block(), against=changed):
        assert [row.node for row in found.faults] == ([node] if node else [])


def test_an_epsilon_that_changes_the_sixth_digit_is_found():
    assert graph.compare(block("0.00001", "0.0"), against=block()).first == "norm"


def test_drift_is_reported_but_not_blamed():
    rows = {r.node: r for r in graph.compare(block("0.00001", "0.5"), against=block()).rows}
    assert rows["up"].error == 0
    assert rows["up"].drift > 0.1


@pytest.mark.parametrize("bits", [8, 4])
def test_quantization_widens_the_tolerance_only_where_it_is(bits):
    def quantized(*change, **weights):
        return graph.passes.quantize_weights(block(*change, **weights), bits)

    assert graph.compare(quantized(), against=block()).first is None
    assert graph.compare(block(), against=quantized()).first is None
    assert graph.compare(quantized("0.00001", "0.001"), against=block()).first == "norm"
    scaled = quantized(w=WEIGHTS["w"] * {8: 1.05, 4: 1.7}[bits])
    assert graph.compare(scaled, against=block()).first == "up"
    assert graph.compare(quantized(w=WEIGHTS["w"].T), against=block()).first == "up"
    assert graph.compare(quantized(), against=block(), rtol=1e-4).first == "up"


def with_one_wrong_code(quantized, step):
    copy = graph.to_onnx(quantized)
    weight = next(each for each in copy.graph.initializer if each.name.endswith("codes"))
    codes = numpy_helper.to_array(weight).copy()
    codes.flat[777] ^= step
    weight.CopyFrom(numpy_helper.from_array(codes, weight.name))
    return graph.from_onnx(copy)


@pytest.mark.parametrize(("bits", "step"), [(8, 64), (4, 8)])
def test_one_wrong_code_is_found_where_no_input_reaches_it(bits, step):
    plain = model("g (float[2, 64] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS["w"])
    quantized, x = graph.passes.quantize_weights(plain, bits), {"x": np.zeros((2, 64), "float32")}
    wrong = with_one_wrong_code(quantized, step)
    assert graph.compare(quantized, x, against=plain).first is None
    assert "a code is far from" in graph.compare(wrong, x, against=plain).summary()
    assert graph.compare(plain, x, against=wrong).first == "y"
    right = with_one_wrong_code(quantized, 0)
    assert graph.compare(with_one_wrong_code(quantized, 1), x, against=right).first == "y"


def test_a_given_tolerance_can_be_wider():
    assert graph.compare(block("0.00001", "0.02"), against=block(), rtol=0.05).first is None
    with pytest.raises(ArgumentError, match="'atol'"):
        graph.compare(block(), against=block(), atol=-1)


def test_a_relu_that_a_quantizer_has_folded_away_is_no_fault():
    plain = model("g (float[9, 64] x) => (y) { a = Neg(x) \n r = Relu(a) \n y = Exp(r) }")
    text = """g (float[9, 64] x) => (y) <uint8 zero = {0}> { r = Neg(x)
        q = QuantizeLinear(r, step, zero) \n d = DequantizeLinear(q, step, zero) \n y = Exp(d) }"""
    for step, first in (0.011, None), (0.002, "r"):  # one cuts off an outlier, the other a third
        assert graph.compare(model(text, step=step), against=plain).first == first


@pytest.mark.parametrize(("step", "fault"), [(0.03, None), (0.03, "y"), (0.02, None), (0.02, "y")])
def test_outliers_that_a_quantizer_cuts_off_excuse_only_what_they_reach(step, fault):
    x = RNG.uniform(-1, 1, (40, 64)).astype("float32")
    x[7, 7] = 127 * 0.03  # on the last code, or far beyond it
    text = """g (float[40, 64] x) => (y) <int8 zero = {0}> { q = QuantizeLinear(x, step, zero)
        d = DequantizeLinear(q, step, zero) \n y = Add(d, bias) }"""
    plain = model("g (float[40, 64] x) => (y) { y = Add(x, shift) }", shift=np.zeros(64))
    copy = model(text, step=step, bias=np.eye(64)[0] * (0.3 if fault else 0))
    assert graph.compare(copy, {"x": x}, against=plain).first == fault


@pytest.mark.parametrize(("alpha", "first"), [(0.1, None), (0.6, "a_quantized")])
def test_codes_between_quantized_operators_are_matched_with_what_they_stand_for(alpha, first):
    plain = model("""g (float[9, 64] x) => (y) { a = LeakyRelu <alpha=0.1> (x) \n t = Transpose(a)
        b = Add(t, t) \n r = Relu(b) \n y = Sigmoid(r) }""")
    text = f"""g (float[9, 64] x) => (y) <uint8 z = {{128}}, uint8 low = {{0}}> {{
        x_quantized = QuantizeLinear(x, s, z)
        a_quantized = com.microsoft.QLinearLeakyRelu <alpha={alpha}> (x_quantized, s, z, s, z)
        t_quantized = Transpose(a_quantized)
        b_quantized = com.microsoft.QLinearAdd(t_quantized, s, z, t_quantized, s, z, s, low)
        y_quantized = com.microsoft.QLinearSigmoid(b_quantized, s, low, fine, low)
        y = DequantizeLinear(y_quantized, fine, low) }}"""
    quantized = model(text, s=0.04, fine=1 / 255)
    found = graph.compare(quantized, against=plain)
    assert [row.node for row in found.faults] == ([first] if first else [])
    assert [row.node for row in found.rows if row.verdict == "unmatched"] == ["x_quantized", "y"]
    assert graph.compare(plain, against=quantized).first == (first and "a")


def test_a_quantized_operator_may_give_floats_or_an_output_of_codes():
    head = "g (float[9, 2] x) => (y, p_quantized) <int8 z = {0}, int8[2, 2] w = {1, 2, 3, 4}> {"
    copy = """q = QuantizeLinear(x, s, z) \n y = com.microsoft.QGemm(q, s, z, w, one, z)
        p_quantized = com.microsoft.QLinearSigmoid(q, s, z, s, z) }"""
    plain = "y = MatMul(x, f) \n p = Sigmoid(x) \n o = QuantizeLinear(p, s, z) }"
    reference = model(head.replace("p_quantized", "o") + plain, s=0.03, f=[[1, 2], [3, 4]])
    assert graph.compare(model(head + copy, s=0.03, one=1), against=reference).first is None


def test_a_half_precision_weight_whose_cast_was_folded_is_no_fault():
    text = "g (float[9, 64] x) => (y) { p = MatMul(x, w) \n y = Cast <to=10> (p) }"
    plain, rounded = model(text, w=WEIGHTS["w"]), WEIGHTS["w"].astype("float32").astype("float16")
    assert graph.compare(model(text, w=rounded), against=plain).first is None
    assert graph.compare(plain, against=model(text, w=rounded)).first is None
    assert graph.compare(model(text, w=rounded * 1.002), against=plain).first == "p"


def test_rounding_that_ruins_an_output_is_traced_to_a_node():
    text = """g (float[9, 64] x) => (y) <int8 z = {0}> { q = QuantizeLinear(x, step, z)
        d = DequantizeLinear(q, step, z) \n a = Neg(d) \n y = Tanh(a) }"""
    plain = model("g (float[9, 64] x) => (y) { a = Neg(x) \n y = Tanh(a) }")
    found = graph.compare(model(text, step=2), against=plain)
    assert "the least exact node is 'a'" in found.summary()


def test_what_two_quantizers_cut_off_from_one_outlier_adds_up():
    x = RNG.uniform(-1, 1, (9, 64)).astype("float32")
    x[7, 7] = 4
    text = """g (float[9, 64] x) => (y) <int8 z = {0}> {
        p = QuantizeLinear(x, wide, z) \n c = DequantizeLinear(p, wide, z)
        q = QuantizeLinear(c, narrow, z) \n d = DequantizeLinear(q, narrow, z) \n y = Neg(d) }"""
    plain = model("g (float[9, 64] x) => (y) { y = Neg(x) }")
    copy = model(text, wide=0.021, narrow=0.02)
    assert graph.compare(copy, {"x": x}, against=plain).first is None


def test_the_errors_of_codes_at_opposite_ends_do_not_cancel():
    x = {"x": np.ones((1, 2), "float32")}
    plain = model("g (float[1, 2] x) => (y) { y = MatMul(x, w) }", w=[[127.4], [-127.6]])
    text = """g (float[1, 2] x) => (y) <int8[2, 1] codes = {127, -128}> {
        d = DequantizeLinear(codes, step) \n y = MatMul(x, d) }"""
    assert graph.compare(model(text, step=1), x, against=plain).first is None


def test_codes_of_16_bits_are_rounded_too():
    text = """g (float[9, 64] x) => (y) <int16 z = {0}> { q = QuantizeLinear(x, step, z)
        d = DequantizeLinear(q, step, z) \n y = Mul(d, gain) }"""
    plain = model("g (float[9, 64] x) => (y) { y = Mul(x, gain) }", gain=1)
    for gain, first in (1, None), (1.001, "y"):
        copy = proto(text, step=2e-4, gain=gain)
        copy.opset_import[0].version = 21
        assert graph.compare(graph.from_onnx(copy), against=plain).first == first


def test_a_dequantizer_that_disagrees_with_its_quantizer_takes_the_blame():
    text = """g (float[9, 64] x) => (y) <int8 z = {0}> { q = QuantizeLinear(x, step, z)
        d = DequantizeLinear(q, other, z) \n y = Neg(d) }"""
    plain = model("g (float[9, 64] x) => (y) { y = Neg(x) }")
    assert graph.compare(model(text, step=0.03, other=0.04), against=plain).first == "d"


def test_a_range_that_is_too_narrow_is_named():
    text = """g (float[9, 64] x) => (y) <int8 z = {0}> { q = QuantizeLinear(x, step, z)
        d = DequantizeLinear(q, step, z) \n y = Neg(d) }"""
    plain = model("g (float[9, 64] x) => (y) { y = Neg(x) }")
    (fault,) = graph.compare(model(text, step=0.01), against=plain).faults
    assert "The range of 'q' cuts off" in fault.why


def test_cancellation_ties_and_masks_in_half_precision_are_no_faults():
    text = """g (float[40, 40] x) => (gap, best, p) { big = Add(x, far) \n gap = Sub(big, far)
        best = ArgMax <axis=1> (big) \n hidden = Add(x, mask) \n p = Softmax(hidden) }"""
    upper = np.triu(np.ones((40, 40)), 1) > 0
    exact = model(text, far=1000.0, mask=np.where(upper, np.finfo("float32").min, 0))
    for lowest in -np.inf, -1e4:
        half = model(text, "float16", far=1000.0, mask=np.where(upper, lowest, 0))
        found = graph.compare(half, against=exact)
        assert found.first is None
        assert min(found.outputs["gap"], found.outputs["best"]) > 0.05
        assert graph.compare(exact, against=half).first is None


def test_an_overflow_is_named_before_the_nan_that_it_causes():
    text = "g (float[4] x) => (y) { e = Exp(x) \n s = ReduceSum(e) \n y = Div(e, s) }"
    x = np.array([1, 2, 3, 12], np.float32)
    found = graph.compare(model(text, "float16"), {"x": x}, against=model(text))
    assert ([row.node for row in found.faults], found.first_nan) == (["e"], "y")
    assert "overflows float16" in found.summary()


def test_a_nan_that_both_sides_make_is_named_but_is_no_fault():
    g = model("g (float[9, 9] x) => (y) { n = Neg(x) \n r = Sqrt(n) \n y = Abs(r) }")
    found = graph.compare(g, against=g)
    assert (found.first, found.first_nan) == (None, "r")


def test_a_node_that_only_passes_nans_on_does_not_count_as_checked():
    text = "g (float[2] x) => (y) { r = Sqrt(x) \n y = Abs(r) }"
    found = graph.compare(model(text.replace("Abs", "Exp")), {"x": [-1, -2]}, against=model(text))
    assert [row.verdict for row in found.rows] == ["ok", "not checked"]
    assert "no node that was checked is faulty" in found.summary()


def test_a_node_that_the_inputs_leave_empty_does_not_count_as_checked():
    text = """g (float[9] x) => (y) { found = Greater(x, high)
        boxes = Compress(x, found) \n y = Exp(boxes) }"""
    found = graph.compare(model(text.replace("Exp", "Neg"), high=99), against=model(text, high=99))
    assert [row.verdict for row in found.rows] == ["ok", "ok", "not checked"]


def test_a_nan_that_only_drift_causes_is_a_fault():
    text = "g (float[1] x) => (y) { a = Add(x, one) \n b = Sub(a, one) \n y = Div(x, b) }"
    x = np.array([2e-4], np.float32)
    found = graph.compare(model(text, "float16", one=1), {"x": x}, against=model(text, one=1))
    assert found.first == "y"


def test_errors_that_are_too_small_alone_may_not_add_up():
    steps = "\n".join(f"v{n + 1} = Mul(v{n}, k{n})" for n in range(100))
    text = f"g (float[64] v0) => (v100) {{ {steps} }}"
    off, exact = (model(text, **{f"k{n}": k for n in range(100)}) for k in (1 + 2.0**-22, 1))
    found = graph.compare(off, against=exact)
    assert "add up" in found.faults[0].why


@pytest.mark.parametrize("shape", ["6, 6", "4, 6"])
def test_a_name_may_stand_for_another_layout(shape):
    head = f"g (float[{shape}] x) => (y) {{"
    plain = model(head + "a = Exp(x) \n b = Sin(a) \n c = Abs(b) \n y = Neg(c) }")
    turned = head + "t = Transpose(x) \n a = Exp(t) \n b = Sin(a) \n u = Transpose(b) \n c = Abs(u)"
    assert graph.compare(model(turned + " y = Neg(c) }"), against=plain).first is None
    assert graph.compare(model(turned + " y = Relu(c) }"), against=plain).first == "y"
    never_back = turned.replace("Transpose(b)", "Identity(b)") + " y = Neg(c) }"
    assert graph.compare(model(never_back), against=plain).first == "a"


def test_with_no_names_in_common_the_outputs_are_still_compared():
    a = model("g (float[5] x) => (y) { e = Exp(x) \n y = Neg(e) }")
    other = "g (float[5] p) => (r) { q = Exp(p) \n r = Neg(q) }"
    assert graph.compare(a, against=model(other)).first is None
    assert graph.compare(a, against=model(other.replace("Exp", "Abs"))).first == "e"
    with pytest.raises(GraphError, match="nothing to compare"):
        graph.compare(a, against=model(other.replace("(r)", "(r, q)")))


def test_swapped_outputs_are_a_fault_though_every_node_is_right():
    def built(first, second):
        g = graph.Graph()
        x = g.pull("x", "float32", (5,))
        values = {"exp": g.call(ok.ops.aten.exp, x), "sin": g.call(ok.ops.aten.sin, x)}
        g.push("a", values[first]), g.push("b", values[second])
        return g

    assert graph.compare(built("sin", "exp"), against=built("exp", "sin")).first == "exp"


def test_a_node_that_raises_is_the_fault():
    found = graph.compare(block(table=WEIGHTS["table"][:9]), {"ids": [[50]]}, against=block())
    assert (found.first, found.rows[-1].verdict) == ("x", "not checked")
    with pytest.raises(ValueError, match="index 50"):
        graph.run(found.reproducer, {})


def test_a_node_whose_shapes_clash_is_saved(tmp_path):
    graph.compare(block(w=WEIGHTS["w"][:9]), against=block()).save(tmp_path / "fault.onnx")
    onnx.checker.check_model(tmp_path / "fault.onnx")
    with pytest.raises(ShapeError, match="64 and 9"):
        graph.run(graph.from_onnx(tmp_path / "fault.onnx"), {})


def test_an_operator_that_opkit_lacks_is_not_called_a_fault():
    lacking = proto(BLOCK.replace("Gelu", "mine.Gelu"), **WEIGHTS)
    lacking.opset_import.add(domain="mine", version=1)
    with pytest.raises(UnsupportedError, match=r"no rule for the ONNX operator mine\.Gelu"):
        graph.compare(graph.from_onnx(lacking), against=block())


def test_a_kernel_of_the_user_that_raises_is_the_fault():
    oracle("onnxruntime")
    with ok.Library("aten") as library:
        library.impl("_softmax", lambda x, dim, half_to_float: [][0], "CPU")
        assert graph.compare(block()).first == "share"


def test_scalars_empty_tensors_and_sequences_are_compared():
    text = """g (float[3, 4] x, float[0] none) => (s, e) <int64 one = {1}> { e = Exp(none)
        rows = SplitToSequence(x) \n row = SequenceAt(rows, one)
        s = ReduceSum <keepdims=0> (row) }"""
    assert graph.compare(model(text, "float16"), against=model(text)).first is None
    assert graph.compare(model(text.replace("{1}", "{2}")), against=model(text)).first == "row"
    found = graph.compare(model(text.replace("nce(x)", "nce <axis=1> (x)")), against=model(text))
    assert [row.node for row in found.faults] == ["rows"]
    assert (
        graph.compare(model(text.replace("Sum", "Max"), "float16"), against=model(text)).first
        == "s"
    )


@pytest.mark.parametrize("lengths", [[], [2, 1]])
def test_inputs_and_outputs_may_be_sequences(lengths):
    text = """g (seq(float[N]) s, float[4] x) => (seq(float[M]) more, seq(float[K]) parts)
        <int64[2] cuts = {1, 3}> {
        e = Exp(x) \n more = SequenceInsert(s, e) \n parts = SplitToSequence(e, cuts) }"""
    given = {"s": [np.ones(n, "float32") for n in lengths]}
    assert graph.compare(model(text), given, against=model(text)).first is None
    found = graph.compare(model(text.replace("1, 3", "3, 1")), given, against=model(text))
    assert [row.node for row in found.faults] == ["parts"]
    found = graph.compare(model(text.replace("(s, e)", "(s, x)")), given, against=model(text))
    assert found.first == "more"
    assert len(graph.run(found.reproducer, {})[0]) == len(lengths) + 1
    oracle("onnxruntime")
    assert [row.verdict for row in graph.compare(model(text), given).rows] == ["ok"] * 3


def test_a_fault_says_which_of_several_nodes_of_one_name_it_is():
    text = "g (float[4] x) => (y) { [n] a = Exp(x) \n [n] b = Sin(a) \n [n] y = Neg(b) }"
    found = graph.compare(model(text.replace("Sin", "Cos")), against=model(text))
    assert "this one gives 'b'" in found.summary()


def test_random_nodes_are_passed_over_unless_only_one_side_is_random():
    text = "g (float[50] x) => (y) { r = RandomNormalLike(x) \n y = Add(x, r) }"
    found = graph.compare(model(text), against=model(text))
    assert ([row.verdict for row in found.rows], found.outputs) == (["random", "ok"], {"y": 0})
    assert graph.compare(model(text.replace("Add", "Sub")), against=model(text)).first == "y"
    steady = model(text.replace("RandomNormalLike", "Identity"))
    assert graph.compare(model(text), against=steady).first == "r"


def test_values_beyond_the_memory_budget_give_the_same_rows(monkeypatch):
    changed, ids = block("axis=-1", "axis=1", "float16"), {"ids": np.arange(80).reshape(2, 40)}
    held = graph.compare(changed, ids, against=block()).rows
    monkeypatch.setattr(recording, "MEMORY_BUDGET", 0)
    assert graph.compare(changed, ids, against=block()).rows == held
    oracle("onnxruntime")
    assert [row.verdict for row in graph.compare(block(), ids).rows] == ["ok"] * 6


def test_a_graph_with_packed_weights_is_compared_with_onnx_runtime():
    oracle("onnxruntime")
    fused = graph.passes.fuse_linear(graph.passes.lower(block(), input_shapes={"ids": (2, 8)}))
    assert any(node.op_name == "fused::pack_matrix" for node in fused.nodes)
    assert {row.verdict for row in graph.compare(fused).rows} == {"ok", "unmatched"}


@pytest.mark.parametrize(
    "nodes",
    [
        "q, a, b = DynamicQuantizeLinear(x) \n y = MatMulInteger(q, w)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)",
        "q = QuantizeLinear(x, s, z) \n y = QLinearMatMul(q, s, z, w, s, z, one, z)",
        """y = com.microsoft.DynamicQuantizeLSTM <hidden_size=4>
            (x, w, r, "", "", "", "", "", s, z, s, z)""",
    ],
)
def test_the_shortcuts_of_onnx_runtime_in_integer_products_are_no_faults(nodes):
    oracle("onnxruntime")
    text = f"g (float[3, 4, 64] x) => (y) <int8[1] z = {{0}}> {{ {nodes} }}"
    quantized = proto(text, s=[0.01], one=[1])
    for name, rows in ("w", 64), ("r", 4):
        codes = RNG.integers(-127, 128, (1, rows, 16), "int8")
        quantized.graph.initializer.append(numpy_helper.from_array(codes, name))
    assert {row.verdict for row in graph.compare(graph.from_onnx(quantized)).rows} == {"ok"}


def test_onnx_runtime_finds_a_wrong_kernel_and_runs_the_saved_node(tmp_path):
    runtime = oracle("onnxruntime")
    with ok.Library("aten") as library:
        library.impl("_softmax", lambda x, dim, half_to_float: x.exp(), "CPU")
        found = graph.compare(block(), against="onnxruntime")
    assert [row.node for row in found.faults] == ["share"]
    found.save(tmp_path / "fault.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "fault.onnx").graph.node] == ["Softmax"]
    result, expected = runtime.InferenceSession(str(tmp_path / "fault.onnx")).run(None, {})
    np.testing.assert_array_equal(result, expected)


@pytest.mark.slow
def test_a_program_is_a_reference_and_stays_unchanged():
    torch = oracle("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return (self.linear(x).relu_() + self.calls).max(-1)

    program = torch.export.export(Net(), (torch.randn(3, 8),))
    g = graph.from_torch(program)
    assert {row.verdict for row in graph.compare(g, against=program).rows} == {"ok"}
    assert program.state_dict["calls"].item() == g.state["calls"].item() == 0
    program.state_dict["linear.bias"].data[2] += 1e-3
    assert [row.node for row in graph.compare(g, against=program).faults] == ["linear"]


def test_the_command_and_the_picture(tmp_path, capsys):
    a, b, ids, out = (str(tmp_path / name) for name in ("a.onnx", "b.onnx", "i.npy", "out.onnx"))
    onnx.save(proto(BLOCK.replace("Gelu", "Relu"), **WEIGHTS), a)
    onnx.save(proto(BLOCK, **WEIGHTS), b)
    np.save(ids, np.array([[1, 2, 3]]))
    assert main(["compare", b, b, "--input", "ids=1,S"]) == 0
    assert "no node is faulty" in capsys.readouterr().out
    assert main(["compare", a, b, "--input", f"ids={ids}", "--json", "--save", out]) == 1
    assert json.loads(capsys.readouterr().out)["first"] == "act"
    assert graph.run(graph.from_onnx(out), {})[0].shape == (1, 3, 64)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", a, b, "--save", b])
    picture = viz.draw(graph.compare(graph.from_onnx(a), against=graph.from_onnx(b)))
    assert "fault: act (Relu)" in picture.text
    assert picture.png.startswith(b"\x89PNG")
