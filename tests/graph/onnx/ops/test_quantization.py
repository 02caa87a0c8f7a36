"""Quantization against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import check_named, named, one_node

import opkit as ok
from opkit import graph


def drawn(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(limits.min, limits.max, shape, dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng(1).uniform(0.005, 0.02, shape), np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(
    ("shape", "options"), [((), {}), ((5,), {"axis": -1}), ((2, 3), {"block_size": 2})]
)
def test_there_and_back(onnxruntime, dtype, shape, options):
    parameters = [scales(*shape), drawn(dtype, *shape)]
    sizes = [{"N": n, "C": c} for n in (1, 2) for c in (1, 4, 5, 6)]
    for op_type, x in ("QuantizeLinear", scales(1, 1)), ("DequantizeLinear", drawn(dtype, 1, 1)):
        model, _ = one_node(op_type, [x], 21, parameters, **options)
        check_named(onnxruntime, named(model, x0=("N", "C")), sizes, exact=True)


def test_halves_round_to_even_and_extremes_saturate(onnxruntime):
    x = np.array([0.5, 1.5, 2.5, -0.5, 1e9, -1e9, np.inf], np.float32)
    model, feed = one_node("QuantizeLinear", [x], 13, [np.float32(1), np.int8(3)])
    check_named(onnxruntime, model, feed=lambda _: feed)


def test_dynamic_quantization(onnxruntime):
    model, feed = one_node("DynamicQuantizeLinear", [np.zeros((2, 2), np.float32)], 11, outputs=3)
    check_named(onnxruntime, model, feed=lambda _: feed)
    check_named(onnxruntime, named(model, x0=("N", "C")))


@pytest.mark.parametrize("each", [(), (4,)])
def test_products_and_convolutions(onnxruntime, each):
    x, zero, one = drawn(np.uint8, 1, 1, 1), drawn(np.uint8), scales()
    matrix, filters, zeros = (drawn(np.uint8, *shape) for shape in [(3, 4), (4, 3, 2), each])
    window, bias = {"pads": [1, 0], "dilations": [2]}, np.arange(4, dtype=np.int32) * 99
    same = np.full(each, 7, np.uint8)  # ONNX Runtime convolves with one zero point only
    for op_type, constants, options in [
        ("MatMulInteger", [matrix, zero, zeros], {}),
        ("QLinearMatMul", [one, zero, matrix, scales(*each), zeros, one, zero], {}),
        ("ConvInteger", [filters, zero, zero], window),
        ("QLinearConv", [one, zero, filters, scales(*each), same, one, zero, bias], window),
    ]:
        model = named(one_node(op_type, [x], 13, constants, **options)[0], x0=(2, "A", "B"))
        feed = lambda size: {"x0": drawn(np.uint8, 2, size["A"], size["B"])}  # noqa: E731
        check_named(onnxruntime, model, (1, 3, 4), feed)


def test_a_dtype_that_opkit_lacks_is_refused():
    model, feed = one_node("QuantizeLinear", [scales(2)], 21, [scales()], output_dtype=17)
    with pytest.raises(ok.UnsupportedError, match="output_dtype"):
        graph.run(graph.from_onnx(model), feed)
