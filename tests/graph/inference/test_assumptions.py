"""Lengths that are right only up to some size say so, and `graph.at` gives none beyond it."""

import numpy as np
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph


def resizing(scale, more=""):
    return parse(f"""g (float[N] x) => (z)
        <float[1] s = {{{scale}}}, float[9] nine = {{1,2,3,4,5,6,7,8,9}}> {{
        y = Resize(x, , s)
        again = Resize(x, , s)
        {more or "z = Neg(again)"} }}""")


@pytest.mark.parametrize("scale", [1, 2, 3, 0.5, 1.5, 12, 17, 1 / 3])
def test_a_scaled_length_is_float32s_or_is_refused(scale):
    report = graph.infer(graph.from_onnx(resizing(scale)))
    assert graph.at(report.values["z"], N=600) == (round(600 * scale),)
    refused = 0
    for n in (2**20 - 1, 5592405, 5592407, 6000001, 2**24, 2**24 + 1, 2**26 + 3):
        wanted = int(np.float32(n) * np.float32(scale))
        for item in (report.values["y"], report.values["z"], list(report.values["z"].dims)):
            try:
                assert graph.at(item, N=n) == (wanted,)
            except ok.UndecidedError:
                refused += 1
        assert graph.at(report.values["x"], N=n) == (n,)
    assert refused


def test_the_report_states_the_assumption_once():
    report = graph.infer(graph.from_onnx(resizing(3)))
    assert report.conditions == []
    assert [(row["node"], row["holds"]) for row in report.to_dict()["assumptions"]] == [
        ("y", "N <= 5592405")
    ]
    assert "node 'y' assumes N <= 5592405, as float32 rounds" in report.summary()


def test_an_assumption_that_the_conditions_imply_is_left_out():
    report = graph.infer(graph.from_onnx(resizing(3, "z = MatMul(y, nine)")))
    assert report.conditions == [("N == 3", "z")]
    assert "assumptions" not in report.to_dict()


def test_an_assumption_inside_a_subgraph_is_the_outer_nodes():
    branch = "b () => (r) { r = Resize(x, , s) }"
    text = f"""g (float[N] x, bool c) => (y) <float[1] s = {{3}}> {{
        y = If <then_branch = {branch}, else_branch = {branch}> (c) }}"""
    with pytest.raises(ok.UndecidedError, match="N <= 5592405"):
        graph.at(graph.infer(graph.from_onnx(parse(text))).values["y"], N=6000001)
