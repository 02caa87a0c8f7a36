"""Resize and Upsample against ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx_models import check_named, named, one_node, parse

from opkit import graph

IMAGE = np.zeros((1, 2, 1, 1), np.float32)
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
COORDINATES += ["asymmetric", "tf_crop_and_resize"]


def floats(*values):
    return np.array(values, np.float32)


def resize(constants, opset=19, op_type="Resize", **options):
    return named(one_node(op_type, [IMAGE], opset, constants, **options)[0], x0=(1, 2, "H", "W"))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_values_with_random_attributes(onnxruntime, mode):
    draw = random.Random(0)
    for _ in range(40):
        options = {"mode": mode, "coordinate_transformation_mode": draw.choice(COORDINATES)}
        if mode == "nearest":
            roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
            options["nearest_mode"] = draw.choice(roundings)
        elif options["coordinate_transformation_mode"] != "tf_crop_and_resize":
            options["antialias"] = draw.randint(0, 1)
        if mode == "cubic":
            options |= {"exclude_outside": draw.randint(0, 1), "cubic_coeff_a": -0.5}
        roi = floats(0, 0, 0.2, -0.1, 1, 1, 0.9, 1.2)
        if draw.random() < 0.5:
            target = [floats(1, 1, *draw.choices([0.5, 0.75, 1.5, 2, 3], k=2))]
        else:
            target = [floats(), np.array([1, 2, *draw.choices([1, 2, 3, 9], k=2)])]
        model = resize([roi, *target], extrapolation_value=7.0, **options)
        check_named(onnxruntime, model, [{"H": 4, "W": 7}, {"H": 5, "W": 6}])


@pytest.mark.parametrize("scale", [2, 0.5, 1.5, 0.6, 0.7, 1 / 3, 1.1, 2.3, 1.05, 160])
def test_lengths_follow_float_arithmetic(onnxruntime, scale):
    sizes = [{"H": 1, "W": width} for width in (*range(31), 90, 170, 1000, 4410)]
    check_named(onnxruntime, resize([floats(), floats(1, 1, 1, scale)]), sizes, values=False)


def test_a_length_is_an_expression_only_if_integers_agree_with_floats():
    _, _, height, width = (
        graph.infer(graph.from_onnx(resize([floats(), floats(1, 1, 1.5, 1.05)]))).values["y0"].dims
    )
    assert height.symbols == {"H"} and width.name not in (None, "W")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset", "scale"), [("Upsample", 9, 2), ("Resize", 10, 0.75)])
def test_older_forms(onnxruntime, op_type, opset, scale, mode):
    check_named(onnxruntime, resize([floats(1, 1, scale, 1.5)], opset, op_type, mode=mode))


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_aspect_ratio(onnxruntime, policy):
    constants = [floats(), floats(), np.array([6, 4])]
    model = resize(constants, axes=[3, 2], keep_aspect_ratio_policy=policy, mode="linear")
    check_named(onnxruntime, model, (1, 3, 5))


def test_sizes_from_another_shape(onnxruntime):
    model = parse("""g (float[1, H] x, float[1, K] z) => (y) {
        sizes = Shape(z) y = Resize(x, "", "", sizes) }""")
    assert check_named(onnxruntime, model, exact=True).values["y"].dims == (1, "K")


def test_scales_from_data_keep_the_rank_and_the_other_axes(onnxruntime):
    model = parse('g (float[N, H] x, float[1] s) => (y) { y = Resize<axes=[1]>(x, "", s) }', 19)
    report = check_named(onnxruntime, model, (1, 4), lambda _: {"s": floats(2)})
    assert report.values["y"].dims[0] == "N"
