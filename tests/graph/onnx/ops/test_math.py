"""ONNX's arithmetic, reductions, indexing and layers against ONNX Runtime, with named lengths."""

import numpy as np
import pytest
from onnx_models import check_named, one_node, parse, run_in_runtime

import opkit as ok
from opkit import graph

X, XY = "float[A,B] x", "float[A,1] x, float[B,C] y"
IMAGE = "float[A,B,C] x, float[B] s"


def ints(*values):
    return f"Constant<value=int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def model_of(inputs, body, opset):
    return parse(f"g ({inputs}) => (z) {{ {body} }}", opset)


def run(model, feed):
    return [result.numpy() for result in graph.run(graph.from_onnx(model), feed)]


UNARY = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Floor Reciprocal Round Sign Sin Sinh Tan "
    "Softplus Softsign Elu Selu Celu Gelu HardSigmoid HardSwish Mish Shrink ThresholdedRelu "
    "LeakyRelu<alpha=0.3> Elu<alpha=2.0> Hardmax<axis=0> LogSoftmax<axis=0> Softmax EyeLike<k=1> "
    "Trilu Trilu<upper=0> LpNormalization LpNormalization<p=1,axis=0> Clip Dropout "
    "ArgMax<axis=1,select_last_index=1> ArgMin<keepdims=0>"
)
REDUCTIONS = "Sum Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp"
NAMED = [
    *((X, f"z = {op}(x)", 20) for op in UNARY.split()),
    *((X, f"z = {op}(x)", 9) for op in ("Elu", "Selu", "HardSigmoid", "Clip<min=-0.5,max=0.5>")),
    *(("float[A,B,2] x", f"z = {op}(x)", 11) for op in ("Hardmax", "Softmax", "LogSoftmax")),
    *(
        (XY, f"z = {op}(x, y)", 16)
        for op in ("Pow", "Mod<fmod=1>", "Max", "Min", "Mean", "Equal", "Less", "GreaterOrEqual")
    ),
    *((XY, f"z = {op}(x, y)", 12) for op in ("Greater", "LessOrEqual", "PRelu")),
    *(("bool[A] x, bool[B] y", f"n = Not(x) z = {op}(n, y)", 9) for op in ("And", "Or", "Xor")),
    *(
        ("int32[A] x, int32[B] y", f"n = BitwiseNot(x) z = Bitwise{op}(n, y)", 18)
        for op in ("And", "Or", "Xor")
    ),
    ("uint8[A] x, uint8[B] y", 'z = BitShift<direction="LEFT">(x, y)', 11),
    (f"{X}, float low, float high", "z = Clip(x, low, high) w = Clip(x, , high)", 13),
    *((X, f"z = Reduce{op}<axes=[-1],keepdims=0>(x)", 11) for op in REDUCTIONS.split()),
    *((X, f"a = {ints(0)} z = Reduce{op}(x, a)", 18) for op in REDUCTIONS.split()),
    *((X, f"z = Reduce{op}<keepdims=0>(x)", 18) for op in REDUCTIONS.split()),
    *((X, f"z = Reduce{op}<noop_with_empty_axes=1>(x)", 18) for op in ("Sum", "L1", "SumSquare")),
    *(("int32[A,B] x", f"z = Reduce{op}<axes=[1]>(x)", 12) for op in ("Sum", "Mean", "Max", "L2")),
    (f"{X}, int64[1] axes", "z = ReduceSum(x, axes) w = ReduceSum<keepdims=0>(x, axes)", 13),
    (X, "a = Constant<value_int=0>() z = CumSum<exclusive=1,reverse=1>(x, a)", 14),
    (X, "a = Constant<value_int=-1>() z = CumProd<exclusive=1>(x, a)", 26),
    (X, "z, i = TopK<k=2>(x)", 9),
    (X, f"k = {ints(1)} z, i = TopK<axis=0,largest=0>(x, k)", 11),
    (f"{X}, int64[1] k", "z, i = TopK(x, k)", 11),
    ("int64[A,B] x", "z, i, j, n = Unique<sorted=0>(x)", 11),
    ("int8[A,2] x", "z, i, j, n = Unique<axis=0>(x)", 11),
    (f"{X}, int64[C,2] i", "z = GatherElements<axis=1>(x, i)", 13),
    ("float[2,B] x, int64[C,1] i", "z = GatherND(x, i)", 11),
    ("float[A,3,B] x, int64[A,C,1] i", "z = GatherND<batch_dims=1>(x, i)", 13),
    (f"{X}, int64[C,1] i, float[C,1] u", "z = Scatter(x, i, u)", 9),
    *(
        (f"float[A,B] x, int64[C,{k}] i, float[C,B] u", f'z = {op}<reduction="{how}">(x, i, u)', 18)
        for op, k in (("ScatterElements", "B"), ("ScatterND", 1))
        for how in ("add", "mul", "max", "min")
    ),
    ("int64[A,B] i, float[2] v", f"d = {ints(3)} z = OneHot<axis=1>(i, d, v)", 11),
    (f"{X}, bool[C] c", "z = Compress<axis=1>(x, c) w = Compress(x, c)", 11),
    ("float[A,B,B] x", "z = Det(x)", 11),
    (f"{X}, float[C,2] y", "z = MatMul(x, y)", 13),
    (f"{X}, float[2,B] y, float[C] c", "z = Gemm<transB=1>(x, y, c)", 13),
    (f"{X}, float[C,2] y", 'z = Einsum<equation="ij,jk">(x, y)', 12),
    ("float[A,B,B] x, float[C] y", 'z = Einsum<equation="...ii,j->j...">(x, y)', 12),
    (X, "z = BitCast<to=6>(x)", 26),
    (IMAGE, "z = InstanceNormalization(x, s, s)", 9),
    (IMAGE, "v = Abs(s) z = BatchNormalization(x, s, s, s, v)", 15),
    (f"{X}, float[C] s", "z, mean, inverse = LayerNormalization(x, s, s)", 17),
    (f"{X}, float[B] s", "z = RMSNormalization(x, s)", 23),
    ("float[A,4,B] x, float[4] s", "z = GroupNormalization<num_groups=2>(x, s, s)", 21),
    ("float[A,4,B] x, float[2] s", "z = GroupNormalization<num_groups=2>(x, s, s)", 18),
    ("float[A,B,2,2] x", "z = LRN<size=3>(x)", 13),
    ("float[A,2,B,3] x", "z = MeanVarianceNormalization(x)", 13),
    ("float[A,3,B] x, int64[A,B] t", 'z = NegativeLogLikelihoodLoss<reduction="none">(x, t)', 13),
    ("float[A,3] x, int64[A] t", 'z, p = SoftmaxCrossEntropyLoss<reduction="sum">(x, t)', 13),
    ("float[A,2,B,4] q, float[A,2,C,4] k", "z = Attention<is_causal=1>(q, k, k)", 23),
]


@pytest.mark.parametrize(("inputs", "body", "opset"), NAMED, ids=[row[1] for row in NAMED])
def test_with_named_lengths(onnxruntime, inputs, body, opset):
    check_named(onnxruntime, model_of(inputs, body, opset), sizes=(0, 1, 3))


def test_einsum_of_three_operands(onnxruntime):
    model = model_of(f"{X}, float[B,C] y", 'z = Einsum<equation="ab,bc,dc->da">(x, y, y)', 12)
    check_named(onnxruntime, model, sizes=(1, 3))  # a length of 0 crashes the runtime


def test_signs_in_integer_division():
    operands = [np.array([-9, 9]), np.array([4, -4])]
    assert run(*one_node("Div", operands, 14))[0].tolist() == [-2, -2]
    assert run(*one_node("Mod", operands, 13))[0].tolist() == [3, -3]
    assert run(*one_node("Mod", operands, 13, fmod=1))[0].tolist() == [-1, 1]
    assert ok.ops.aten.floor_divide(*map(ok.tensor, operands)).numpy().tolist() == [-3, -3]


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_division_by_integer_zero_is_an_error_that_names_the_node(op_type):
    model, feed = one_node(op_type, [np.array([1, 2]), np.array([1, 0])], 14)
    with pytest.raises(ZeroDivisionError, match=rf"^node 'y0' \({op_type}\)"):
        run(model, feed)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Softplus", [np.float32([-200, 0, 200])], {}),
        ("Clip", [np.float32([-np.inf, np.inf, np.nan])], {}),
        ("Clip", [np.float32([-np.inf, np.inf]), np.array(1, "f")], {}),
        ("Sign", [np.float32([-2, 0, np.inf])], {}),
        ("Pow", [np.int32([2, -3, 4]), np.float32([0.5, 3, 1.5])], {}),
        ("Pow", [np.float16([-1, 2]), np.int64([4097, -2])], {}),
        ("ReduceLogSumExp", [np.float32([[1000, 1000], [-1000, -1001]])], {"axes": [1]}),
        ("ReduceMean", [np.int32([-3, -4])], {}),
        ("ReduceL2", [np.float16([3000, 4000])], {}),
        ("ArgMax", [np.float32([1, 3, 3, 0])], {"select_last_index": 1}),
        ("GatherElements", [np.float32([1, 2, 3]), np.int32([-1, 0, -3])], {}),
        ("LayerNormalization", [np.float32([[4096, 4097, 4098]]), np.ones(3, "f")], {}),
        ("Det", [np.float32([[[0, 1], [2, 3]], [[0, 1], [0, 2]]])], {}),
    ],
)
def test_awkward_values(onnxruntime, op_type, inputs, options):
    model, feed = one_node(op_type, inputs, 17, **options)
    (wanted,), (found,) = run_in_runtime(onnxruntime, model, feed), run(model, feed)
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-7, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("GatherElements", [np.float32([1, 2]), np.int64([2])], {}),
        ("GatherND", [np.float32([1, 2]), np.int64([[0, 0]])], {}),
        ("ScatterND", [np.float32([1, 2]), np.int64([[-3]]), np.float32([1])], {}),
        ("ScatterND", [np.float32([1, 2]), np.int64([[0], [1]]), np.float32([1])], {}),
        ("ScatterND", [np.float32([1]), np.int64([[0]]), np.float32([1])], {"reduction": "or"}),
        ("TopK", [np.float32([1, 2]), np.int64([3])], {"outputs": 2}),
        ("ReduceMax", [np.float32([1, 2])], {"axes": [1]}),
        ("Clip", [np.float32([1, 2]), np.float32([0, 1])], {}),
        ("OneHot", [np.int64([1]), np.int64([0]), np.float32([0, 1])], {}),
        ("Einsum", [np.float32([1, 2])], {"equation": "ij"}),
        ("Einsum", [np.float32([1, 2])], {"equation": "i->j"}),
        ("Einsum", [np.float32([1, 2])], {"equation": "i,i"}),
        ("Elu", [np.int64([1, 2])], {}),
        ("EyeLike", [np.ones((2, 2))], {"dtype": 13}),
    ],
)
def test_bad_operands_get_an_error_that_names_the_node(op_type, inputs, options):
    with pytest.raises(ok.OpkitError, match=rf"^node 'y0' \({op_type}\)"):
        run(*one_node(op_type, inputs, 17, **options))
