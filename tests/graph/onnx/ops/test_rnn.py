"""RNN, GRU and LSTM against ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx_models import check_named, named, one_node, run_in_runtime

import opkit as ok
from opkit import graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
PARAMETERS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1}
PARAMETERS |= {"Elu": 1, "ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def operands(op_type, ways, steps=4, batch=3):
    rows, state = GATES[op_type] * 2, (ways, batch, 2)
    shapes = [(steps, batch, 5), (ways, rows, 5), (ways, rows, 2), (ways, 2 * rows), state]
    shapes += [state, (ways, 6)] if op_type == "LSTM" else []
    draw = np.random.default_rng(0)
    found = [draw.uniform(-0.7, 0.7, shape).astype(np.float32) for shape in shapes]
    return [*found[:4], np.array([steps, 1, 0][:batch], np.int32), *found[4:]]


def random_options(draw, op_type, ways):
    options = {"hidden_size": 2, "outputs": 3 if op_type == "LSTM" else 2}
    options["direction"] = "bidirectional" if ways == 2 else draw.choice(["forward", "reverse"])
    if flag := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op_type):
        options[flag] = draw.randint(0, 1)
    if draw.random() < 0.3:
        options["clip"] = 0.4
    if draw.random() < 0.5:
        # ONNX Runtime's RNN alone gives each function an alpha and a beta, used or not.
        allowed = [name for name, n in PARAMETERS.items() if op_type != "RNN" or n != 1]
        names = draw.choices(allowed, k=1 if op_type == "RNN" else FUNCTIONS[op_type] * ways)
        names = options["activations"] = names * (ways if op_type == "RNN" else 1)
        for least, key in enumerate(["activation_alpha", "activation_beta"], 1):
            if values := [draw.uniform(0.1, 0.9) for n in names if PARAMETERS[n] >= least]:
                options[key] = values
    return options


@pytest.mark.parametrize("op_type", GATES)
def test_values_with_random_attributes(onnxruntime, op_type):
    draw = random.Random(0)
    for _ in range(40):
        ways = draw.randint(1, 2)
        given = operands(op_type, ways)[: draw.randint(3, 8)]
        model, feed = one_node(op_type, given, 14, **random_options(draw, op_type, ways))
        expected = run_in_runtime(onnxruntime, model, feed)
        for found, wanted in zip(graph.run(graph.from_onnx(model), feed), expected, strict=True):
            np.testing.assert_allclose(
                found.numpy(), wanted, 1e-4, 1e-5, err_msg=str(model.graph.node), strict=True
            )


@pytest.mark.parametrize("op_type", GATES)
def test_named_lengths(onnxruntime, op_type):
    x, *weights = operands(op_type, 2)[:4]
    model, _ = one_node(op_type, [x], 14, weights, 2, hidden_size=2, direction="bidirectional")
    report = check_named(onnxruntime, named(model, x0=("T", "B", "F")), (1, 2, 5), exact=True)
    assert report.values["y0"].dims == ("T", 2, "B", 2)


def test_the_batch_may_come_first(onnxruntime):
    x, w, r, b, lens, h = operands("GRU", 2)
    options = {"outputs": 2, "hidden_size": 2, "direction": "bidirectional"}
    y, last = run_in_runtime(onnxruntime, *one_node("GRU", [x, w, r, b, lens, h], 14, **options))
    swapped = [x.swapaxes(0, 1), w, r, b, lens, h.swapaxes(0, 1)]
    model, feed = one_node("GRU", swapped, 14, layout=1, **options)
    found = graph.run(graph.from_onnx(model), feed)
    np.testing.assert_allclose(found[0].numpy(), y.transpose(2, 0, 1, 3), 1e-4, 1e-5)
    np.testing.assert_allclose(found[1].numpy(), last.swapaxes(0, 1), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_size": 3}, "'W' must have shape"),
        ({"direction": "up"}, "'direction'"),
        ({"activations": ["Tanh"]}, "'activations' needs 3"),
        ({"activations": ["Tanh", "Tanh", "Swish"]}, "swish"),
    ],
)
def test_bad_attributes_are_named(options, cause):
    model, _ = one_node("LSTM", operands("LSTM", 1), 14, **options)
    with pytest.raises(ok.OpkitError, match=cause):
        graph.infer(graph.from_onnx(model))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(onnxruntime, time_axis):
    axes = {"time_axis": time_axis, "batch_axis": 1 - time_axis}
    model, _ = one_node("ReverseSequence", [np.float32([0])], 13, [np.array([3, 1, 2])], **axes)
    check_named(onnxruntime, named(model, x0=("A", "B", 2)), (1, 3, 4))
