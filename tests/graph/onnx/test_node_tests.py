"""ONNX's own node tests: each has the outcome that is pinned for it, at its own tolerances."""

import json
import os
import re

import numpy as np
import onnx
import pytest
from onnx_formulas import attention
from onnx_models import run_in_runtime
from onnx_node_tests import (
    PASSED,
    PIN,
    REFUSED,
    WRONG,
    check_compiled,
    check_inference,
    collect,
    departures,
    outcome,
    pin_of,
)
from packaging.version import Version

import opkit as ok
from opkit import graph
from opkit.graph.onnx.table import FUNCTIONS

pytestmark = pytest.mark.slow

# These graphs take the logarithm of a sum that has been rounded to 1 already, yet expect the value
# of the exact sum. Run node by node in their own dtype, they give 0.
UNREACHABLE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$")
# This one expects a float16 Softmax that rounds each of its steps. opkit's rounds once.
ROUNDED = "test_attention_4d_causal_fp16_expanded"
# These expect the rounding error of a float32 transform, 2e-7, where the exact value is 0.
NOISY = ["test_dft_inverse", "test_dft_inverse_opset19"]
# ONNX Runtime follows neither ONNX's text nor its tests here, and shapes follow the runtime.
OTHER_SHAPE = re.compile(r"test_averagepool_1d_dilations_same_")


@pytest.fixture(scope="module")
def cases():
    return collect()


@pytest.fixture(scope="module")
def outcomes(cases):
    return {case.name: outcome(case) for case in cases}


@pytest.fixture(scope="module")
def pinned():
    return json.loads(PIN.read_text(encoding="utf-8"))


def test_each_case_has_its_pinned_outcome(cases, outcomes, pinned):
    if Version(onnx.__version__) < Version(pinned["onnx"]):
        report = pytest.fail if os.environ.get("OPKIT_REQUIRE_ORACLES") else pytest.skip
        report(f"needs onnx {pinned['onnx']} or later, which corrected some expected values")
    assert len(outcomes) == len(cases), "two cases have one name"
    opsets = {c.name: max(each.version for each in c.model.opset_import) for c in cases}
    lines = departures(pinned, pin_of(cases, outcomes), opsets)
    reasons = [f"{line}. {outcomes.get(line.split()[0], ('', ''))[1]}" for line in lines]
    assert not lines, "\n".join(
        [*reasons, "To accept: python tests/support/onnx_node_tests.py --pin"]
    )


@pytest.mark.parametrize(
    ("old", "new", "opset", "fails_elsewhere"),
    [
        (PASSED, REFUSED, 20, True),
        (PASSED, "random", 20, True),
        (PASSED, WRONG, 21, True),
        (REFUSED, WRONG, 20, True),
        (None, WRONG, 20, True),
        (PASSED, REFUSED, 21, False),
        (PASSED, None, 20, False),
        (REFUSED, PASSED, 20, False),
        (None, REFUSED, 20, False),
    ],
)
def test_what_the_pin_catches(old, new, opset, fails_elsewhere):
    def pin(version, kind):
        return {"onnx": version, "opset": 20, "cases": {kind: ["test_a"]} if kind else {}}

    assert departures(pin("1", old), pin("1", new), {"test_a": opset})
    assert bool(departures(pin("1", old), pin("2", new), {"test_a": opset})) == fails_elsewhere


def test_only_the_explained_are_pinned_as_wrong(pinned):
    others = [name for name in pinned["cases"][WRONG] if not UNREACHABLE.match(name)]
    assert others == [ROUNDED, *NOISY]


def test_the_noisy_transforms_are_exact_in_opkit(cases):
    for case in (case for case in cases if case.name in NOISY):
        inputs, _ = case.data_sets[0]
        feed = dict(zip((info.name for info in case.model.graph.input), inputs, strict=True))
        (found,) = graph.run(graph.from_onnx(case.model), feed)
        exact = np.fft.ifft(inputs[0].astype(float) @ [1, 1j], axis=1)
        np.testing.assert_allclose(found.numpy() @ [1, 1j], exact, 1e-7, 1e-12)


def test_the_case_with_a_rounded_softmax_is_further_from_the_truth_than_opkit(cases):
    for case in (case for case in cases if case.name == ROUNDED):
        inputs, (expected,) = case.data_sets[0]
        feed = dict(zip("QKV", inputs, strict=True))
        found = graph.run(graph.from_onnx(case.model), feed)[0].numpy()
        exact = attention(*(each.astype(float) for each in inputs), is_causal=1)
        assert abs(found - exact).mean() < abs(expected - exact).mean()
        np.testing.assert_allclose(found, exact, case.rtol)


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
    own = {name for name in FUNCTIONS if "." not in name}
    # ONNX has no node test for these, or has them only inside a subgraph.
    sequences = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase"}
    assert own - covered - drawing <= {"MaxRoiPool", *sequences}


def test_each_operator_compiles_on_named_lengths(cases, outcomes):
    passed = (c for c in cases if outcomes[c.name][0] == PASSED and len(c.model.graph.node) == 1)
    by_operator = {case.model.graph.node[0].op_type: case for case in passed}
    assert len(by_operator) > 150
    with ok.kernel_library("portable"):
        for case in by_operator.values():
            check_compiled(case)
