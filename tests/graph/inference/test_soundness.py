"""Every reported length and condition, against runs of ONNX Runtime at many sizes."""

import random

import pytest
from onnx_models import check_named
from random_graphs import NAMES, Generator


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph(onnxruntime, seed):
    generator, draw = Generator(onnxruntime, seed), random.Random(seed)
    model, sizes = generator.grown(12), [generator.sizes]
    sizes += [generator.sizes | {name: length} for name in NAMES for length in range(9)]
    sizes += [{name: draw.randrange(7) for name in NAMES} for _ in range(40)]
    report = check_named(onnxruntime, model, sizes, values=False)
    assert all(shape.dims is not None for shape in report.values.values())
