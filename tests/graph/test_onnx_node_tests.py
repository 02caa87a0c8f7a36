"""ONNX's own node tests: each passes at its own tolerances, or is refused as unsupported."""

import re

import numpy as np
import pytest
from onnx_models import run_in_runtime
from onnx_node_tests import PASSED, WRONG, check_inference, collect, outcome

from opkit import graph
from opkit.graph.onnx_dialect.table import FUNCTIONS

# These graphs take the logarithm of a sum that has been rounded to 1 already, yet expect the value
# of the exact sum. Run node by node in their own dtype, they give 0.
UNREACHABLE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$")
# ONNX Runtime follows neither ONNX's text nor its tests here, and shapes follow the runtime.
OTHER_SHAPE = re.compile(r"test_averagepool_1d_dilations_same_")


@pytest.fixture(scope="module")
def cases():
    return collect()


@pytest.fixture(scope="module")
def outcomes(cases):
    return {case.name: outcome(case) for case in cases}


def test_most_pass(outcomes):
    assert sum(kind == PASSED for kind, _ in outcomes.values()) >= 1800


def test_no_answer_is_wrong_but_the_unreachable(outcomes):
    wrong = {name: why for name, (kind, why) in outcomes.items() if kind == WRONG}
    assert {name: why for name, why in wrong.items() if not UNREACHABLE.match(name)} == {}


def test_the_unreachable_give_what_their_own_nodes_say(cases):
    for case in (case for case in cases if UNREACHABLE.match(case.name)):
        (x,), _ = case.data_sets[0]
        axis = int(re.search(r"axis_(-?\d)", case.name)[1])
        shifted = x - x.max(axis, keepdims=True)
        wanted = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        (found,) = graph.run(graph.from_onnx(case.model), {"x": x})
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


def test_the_runtime_misses_the_unreachable_too(cases, onnxruntime):
    """But for float16, which it computes in float32."""
    for case in (c for c in cases if UNREACHABLE.match(c.name) and "float16" not in c.name):
        (x,), (wanted,) = case.data_sets[0]
        (found,) = run_in_runtime(onnxruntime, case.model, {"x": x})
        assert not np.allclose(found, wanted, case.rtol, case.atol)


def test_inference_never_contradicts_an_expected_output(cases):
    for case in cases:
        if "_expanded" not in case.name and not OTHER_SHAPE.match(case.name):
            check_inference(case)


def test_every_operator_passes_one(cases, outcomes):
    passing = (case for case in cases if outcomes[case.name][0] == PASSED)
    covered = {node.op_type for case in passing for node in case.model.graph.node}
    assert len(covered) >= 130
    drawing = {name for name in FUNCTIONS if name.startswith(("Random", "Bernoulli", "Multinom"))}
    assert set(FUNCTIONS) - covered - drawing <= {"MaxRoiPool"}  # for which ONNX has no test
