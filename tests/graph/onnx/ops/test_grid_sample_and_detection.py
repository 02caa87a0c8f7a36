"""Sampling at given places, and the operators on boxes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import check_named, named, one_node

import opkit as ok
from opkit import graph


def uniform(low, high, *shape):
    return np.random.default_rng(sum(shape)).uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 2), ("cubic", 2), ("nearest", 2), ("linear", 3)]
)
def test_grid_sample(onnxruntime, mode, rank, align_corners, padding_mode):
    options = {"mode": mode, "align_corners": align_corners, "padding_mode": padding_mode}
    model, _ = one_node("GridSample", [uniform(0, 1, 1)] * 2, 20, **options)
    rest = [3] * (rank - 1)
    model = named(model, x0=(2, 2, "H", *rest), x1=(2, *rest, "P", rank))
    check_named(onnxruntime, model, [{"H": 2, "P": 1}, {"H": 5, "P": 4}, {"H": 1, "P": 0}])


def test_deformed_convolution(onnxruntime):
    inputs = [uniform(-1, 1, 1), uniform(-1, 1, 6, 2, 2, 3), *[uniform(0, 1, 6)] * 3]
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 0, 1]}
    model, _ = one_node("DeformConv", inputs, 22, dilations=[1, 2], **options)
    model = named(model, x0=("N", 4, "H", 6), x2=("N", 24, "R", 3), x4=("N", 12, "R", 3))
    check_named(onnxruntime, model, (1, 2, 4), exact=True)


BOXES = np.array([[0, 0, 9, 9], [-3, 2.2, 4.6, 20], [5, 5, 5, 5], [1.5, 3, 8, 4]], np.float32)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "max", "sampling_ratio": 1}, {"sampling_ratio": 2}]
)
def test_roi_align(onnxruntime, opset, options):
    constants, bins = [BOXES, np.array([0, 1, 1, 0])], {"output_height": 2, "output_width": 3}
    model, _ = one_node("RoiAlign", [BOXES], opset, constants, spatial_scale=0.7, **bins, **options)
    check_named(onnxruntime, named(model, x0=(2, "C", "H", 7)), (1, 6))


def test_max_roi_pool(onnxruntime):
    rois = np.hstack([np.float32([[0], [1], [1], [0]]), BOXES])
    model, _ = one_node("MaxRoiPool", [BOXES], 13, [rois], pooled_shape=[2, 3], spatial_scale=0.7)
    check_named(onnxruntime, named(model, x0=(2, "C", "H", 7)), (1, 6))


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_suppression_keeps_a_fresh_number_of_boxes(onnxruntime, center_point_box):
    settings = [np.array([6]), np.float32([0.1]), np.float32([-0.5])]
    model, _ = one_node(
        "NonMaxSuppression", [BOXES] * 2, 11, settings, center_point_box=center_point_box
    )
    model = named(model, x0=(2, "B", 4), x1=(2, 3, "B"))
    report = check_named(
        onnxruntime, model, (0, 1, 30), lambda size: {"x0": uniform(0, 4, 2, size["B"], 4)}
    )
    assert report.values["y0"].dims[0].name not in (None, "B")


def test_a_box_in_an_image_that_is_not_there():
    model, feed = one_node("RoiAlign", [uniform(0, 1, 1, 1, 4, 4)], 16, [BOXES, np.arange(4)])
    with pytest.raises(ok.IndexingError, match="image 1"):
        graph.run(graph.from_onnx(model), feed)
