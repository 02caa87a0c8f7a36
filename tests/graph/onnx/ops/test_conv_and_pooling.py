"""Convolution, pooling and their kin against ONNX Runtime, down to inputs smaller than a window."""

import random

import numpy as np
import pytest
from onnx_models import check_named, named, one_node, parse, run_in_runtime

import opkit as ok
from opkit import graph


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def random_window(draw, op_type, rank):
    window = [draw.randint(1, 4) for _ in range(rank)]
    options = {"kernel_shape": window, "strides": [draw.randint(1, 3) for _ in window]}
    if draw.random() < 0.3:
        options["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        options["pads"] = [draw.randrange(size) for size in window * 2]
    if draw.random() < 0.4 and not (op_type == "Conv" and "auto_pad" in options):
        options["dilations"] = [draw.randint(1, 2) for _ in window]
    if op_type.endswith("Pool"):
        options["ceil_mode"] = draw.randint(0, 1)
    return options


def random_model(draw, op_type, rank, runnable=False):
    options, weights = random_window(draw, op_type, rank), []
    if (
        runnable
        and op_type.endswith("Pool")
        and ("auto_pad" in options or (op_type == "AveragePool" and options["ceil_mode"]))
    ):
        options.pop("dilations", None)
    if op_type.startswith("Conv"):
        group = options["group"] = draw.choice([1, 2])
        channels = (6, 4 // group) if op_type == "Conv" else (4, 6 // group)
        weights = [floats(*channels, *options["kernel_shape"]), floats(6)][: draw.randint(1, 2)]
    if op_type == "ConvTranspose":
        options["output_padding"] = [draw.randrange(stride) for stride in options["strides"]]
        if rank == 1 and draw.random() < 0.3:
            options["output_shape"] = [draw.randint(3, 9)]
    options |= {
        "AveragePool": {"count_include_pad": draw.randint(0, 1)},
        "LpPool": {"p": draw.randint(1, 3)},
        "MaxPool": {"outputs": 2, "storage_order": draw.randint(0, 1)},
    }.get(op_type, {})
    model, _ = one_node(op_type, [floats(1, 4, *[1] * rank)], 22, weights, **options)
    return named(model, x0=("N", 4, *"HWD"[:rank]))


WINDOWED = ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"]


@pytest.mark.parametrize("op_type", WINDOWED)
def test_lengths_and_conditions_at_every_small_size(onnxruntime, op_type):
    draw = random.Random(0)
    sizes = [{"N": n, "H": length} for n in (0, 2) for length in range(10)]
    for _ in range(15):
        model = random_model(draw, op_type, 1)
        check_named(onnxruntime, model, sizes, exact=True, values=False)


@pytest.mark.parametrize("op_type", WINDOWED)
def test_values_in_one_to_three_axes(onnxruntime, op_type):
    draw = random.Random(1)
    sizes = [{"N": 2, "H": length, "W": 8, "D": 7} for length in (3, 7, 8)]
    for _ in range(15):
        check_named(onnxruntime, random_model(draw, op_type, draw.randint(1, 3), True), sizes)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(onnxruntime, op_type):
    model, _ = one_node(op_type, [floats(1, 1, 1, 2)], 13)
    check_named(onnxruntime, named(model, x0=("N", "C", "H", 2)), (0, 1, 3), exact=True)


def test_a_window_that_is_short_of_less_than_a_stride_still_counts():
    model, feed = one_node("MaxPool", [floats(1, 1, 2)], 22, kernel_shape=[3], strides=[2])
    (found,) = graph.run(graph.from_onnx(model), feed)
    assert found.tolist() == [[[feed["x0"].max()]]]


@pytest.mark.parametrize(
    "options", [{"auto_pad": "SAME_UPPER"}, {"ceil_mode": 1, "count_include_pad": 1}]
)
def test_where_onnx_and_the_runtime_disagree_shapes_follow_the_runtime_and_nothing_runs(
    onnxruntime, options
):
    window = {"kernel_shape": [3], "dilations": [2], "strides": [2]}
    model, feed = one_node("AveragePool", [floats(1, 1, 8)], 22, **window, **options)
    check_named(onnxruntime, model, values=False)
    with pytest.raises(ok.UnsupportedError, match="different results"):
        graph.run(graph.from_onnx(model), feed)


def test_convolution_with_named_weights_and_no_channels(onnxruntime):
    model, _ = one_node("Conv", [floats(1, 1, 4), floats(1, 1, 2)], 22)
    sizes = [{"C": c, "M": m, "K": k} for c in (0, 2) for m in (1, 3) for k in (1, 4, 5)]
    check_named(onnxruntime, named(model, x0=(1, "C", 4), x1=("M", "C", "K")), sizes, exact=True)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_move_between_depth_and_space(onnxruntime, mode):
    model, feed = one_node("DepthToSpace", [floats(2, 8, 3, 2)], 13, blocksize=2, mode=mode)
    check_named(onnxruntime, named(model, x0=(2, "C", "H", 2)), (0, 1, 4, 8), exact=True)
    (spread,) = run_in_runtime(onnxruntime, model, feed)
    back, _ = one_node("SpaceToDepth", [spread], 28, blocksize=2, mode=mode)
    (found,) = graph.run(graph.from_onnx(back), {"x0": spread})
    np.testing.assert_array_equal(found.numpy(), feed["x0"])


def test_space_to_depth_needs_whole_blocks(onnxruntime):
    model, _ = one_node("SpaceToDepth", [floats(2, 3, 2, 2)], 13, blocksize=2)
    check_named(onnxruntime, named(model, x0=(2, 3, "H", "W")), (0, 1, 2, 4), exact=True)


def test_unpooling_puts_maxima_back(onnxruntime):
    model = parse("""g (float[N, 2, H, 4] x) => (y) {
        best, places = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        shape = Shape(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(best, places, shape)
        z = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(best, places) }""")
    report = check_named(onnxruntime, model, (1, 2, 4))
    assert report.values["y"].dims == ("N", 2, "H", 4)


def test_columns_add_up_to_an_image(onnxruntime):
    options = {"pads": [1, 0, 0, 2], "strides": [2, 1], "dilations": [1, 2]}
    model, _ = one_node("Col2Im", [floats(1, 1, 1)], 18, [ints(5, 4), ints(2, 3)], **options)
    sizes = [
        {"N": n, "R": rows, "L": count} for n in (1, 2) for rows in (6, 12) for count in (5, 6)
    ]
    check_named(onnxruntime, named(model, x0=("N", "R", "L")), sizes, exact=True)


@pytest.mark.parametrize(
    ("op_type", "weights", "options", "cause"),
    [
        ("MaxPool", [], {"kernel_shape": [9]}, "does not fit"),
        ("LpPool", [], {"kernel_shape": [2], "p": 0}, "'p'"),
        ("AveragePool", [], {"kernel_shape": [2], "auto_pad": "SAME"}, "'auto_pad'"),
        ("ConvTranspose", [floats(2, 2, 2)], {"output_padding": [1]}, "'output_padding'"),
        ("ConvTranspose", [floats(2, 2, 2), floats(3)], {}, "'B'"),
        ("DepthToSpace", [], {"blocksize": 2}, "N, C, H, W"),
    ],
)
def test_bad_calls_name_their_cause(op_type, weights, options, cause):
    model, feed = one_node(op_type, [floats(1, 2, 4)], 22, weights, **options)
    g = graph.from_onnx(model)
    for action in (lambda: graph.infer(g), lambda: graph.run(g, feed)):
        with pytest.raises(ok.OpkitError, match=cause):
            action()


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_uneven_padding_and_windows_that_hang_over(onnxruntime, op_type):
    draw, rng = random.Random(0), np.random.default_rng(0)
    for _ in range(80):
        window = [draw.randint(1, 4) for _ in range(draw.randint(1, 2))]
        options = {"kernel_shape": window, "strides": [draw.randint(1, 3) for _ in window]}
        options["pads"] = [draw.randrange(size) for size in window * 2]
        options["ceil_mode"] = draw.randint(0, 1)
        if op_type == "MaxPool":
            options["dilations"] = [draw.randint(1, 2) for _ in window]
        else:
            options["count_include_pad"] = draw.randint(0, 1)
        x = rng.standard_normal([2, 3, *(draw.randint(7, 10) for _ in window)], np.float32)
        model, feed = one_node(op_type, [x], 22, **options)
        (found,), (wanted,) = (
            graph.run(graph.from_onnx(model), feed),
            run_in_runtime(onnxruntime, model, feed),
        )
        np.testing.assert_allclose(found.numpy(), wanted, 1e-5, 1e-6, err_msg=str(options))
