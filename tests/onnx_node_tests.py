"""ONNX's own node tests through `graph.run`. Run this file to count them by outcome."""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import opkit as ok
from opkit import graph

PASSED, REFUSED, RANDOM, WRONG = "passed", "refused", "random", "wrong"


def collect():
    """ONNX makes its cases by running their scripts, which takes some seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case import node

        return node.collect_testcases(None)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _draws(case):
    """Whether the expected values are one library's random numbers."""
    for node in case.model.graph.node:
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            return True
        if node.op_type == "Dropout" and len(node.input) == 3:
            _, ratio, training = case.data_sets[0][0]
            return bool(ratio and training)
    return False


def _compare(found, wanted, case, random):
    np.testing.assert_equal((found.shape, found.dtype), (wanted.shape, wanted.dtype))
    if random:
        return
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted)
        return
    # As ONNX's own runner does, which allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, case.atol)


def outcome(case):
    """One of the four, and why it was refused or wrong. Any other error is raised."""
    names, random = [info.name for info in case.model.graph.input], _draws(case)
    for inputs, outputs in case.data_sets:
        try:
            g = graph.from_onnx(case.model)
            results = graph.run(g, dict(zip(names, map(_array, inputs), strict=True)))
        except ok.UnsupportedError as error:
            return REFUSED, str(error)
        for found, wanted in zip(results, outputs, strict=True):
            try:
                _compare(found.numpy(), np.asarray(_array(wanted)), case, random)
            except AssertionError as error:
                return WRONG, str(error)
    return RANDOM if random else PASSED, ""


def check_inference(case):
    """Whatever inference says of an output must be true of the expected one."""
    g = graph.from_onnx(case.model)
    graph.infer(g)
    for push, wanted in zip(g.pushes, map(_array, case.data_sets[0][1]), strict=True):
        shape = push.outputs[0].shape
        if shape is not None and shape.dims is not None:
            assert (len(shape.dims), shape.dtype) == (wanted.ndim, wanted.dtype)
            for dim, length in zip(shape.dims, wanted.shape, strict=True):
                assert not isinstance(dim, int) or dim == length, (shape, wanted.shape)


if __name__ == "__main__":
    counts = Counter(outcome(case)[0] for case in collect())
    sys.stdout.write(f"{dict(counts)}\n")
