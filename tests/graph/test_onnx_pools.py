"""ONNX pools that are a single call of aten's pooling, against ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx_models import one_node, run_in_runtime

from opkit import graph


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
