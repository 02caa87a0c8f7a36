"""Debug a model."""

from itertools import pairwise

import numpy as np

import opkit as ok
from opkit import graph
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.graph.profiling.results import Profile

Inputs = dict[str, Array]


def _model(weight: Array, is_faulty: bool = False) -> graph.Graph:
    aten, g = ok.ops.aten, graph.Graph()
    x = g.pull("x", "float32", (3, len(weight)))
    up = g.call(aten.mm, x, g.constant(weight, "weight"), name="up")
    act = g.call(aten.sin if is_faulty else aten.tanh, up, name="act")
    gate = g.call(aten.sigmoid, up, name="gate")
    g.push("y", g.call(aten.mul, act, gate, name="y"))
    return g


def _cases(attempt: Attempt) -> tuple[graph.Graph, graph.Graph, graph.Graph, Inputs]:
    """A reference, a copy with a wrong activation, one with a wrong weight, and their inputs."""
    weight = attempt.rng.normal(size=(4, 5)).astype("float32")
    inputs = {"x": attempt.rng.normal(size=(3, 4)).astype("float32")}
    return _model(weight), _model(weight, True), _model(weight * 1.5), inputs


def _try(attempt: Attempt, arguments: tuple[object, ...], fault: str, note: str) -> None:
    found = attempt.call(*arguments)
    attempt.case = f"the value {arguments[2]!r}, in a graph where {fault}"
    attempt.require(isinstance(found, int | float | np.floating), "it should return a number.")
    attempt.expect(float(found), attempt.solution(*arguments), note=note, rtol=1e-4)


def _check_drift_of(attempt: Attempt) -> None:
    reference, wrong_act, _, inputs = _cases(attempt)
    for name, note in (
        ("up", "Compare the value of that name, and not the graph's output."),
        ("act", "Divide by the size of the reference's value."),
        ("y", "Run each graph from its own inputs."),
    ):
        _try(attempt, (wrong_act, reference, name, inputs), "'act' is wrong", note)


@exercise(
    "The drift of any value",
    _check_drift_of,
    hints=[
        "graph.extract(g, outputs=[name]) is a graph whose one output is that value.",
        "Get the value from each graph, and give distance the reference's second.",
    ],
)
def drift_of(g: graph.Graph, reference: graph.Graph, name: str, inputs: Inputs) -> float:
    parts = (graph.extract(each, outputs=[name]) for each in (g, reference))
    found, exact = (graph.run(part, inputs)[0].numpy().astype("float64") for part in parts)
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def _check_own_error(attempt: Attempt) -> None:
    reference, wrong_act, wrong_weight, inputs = _cases(attempt)
    for name, note in (
        ("act", "Run the node of g, and compare its result with the reference's."),
        ("y", "This node is right. Feed it the reference's values, and not those of g."),
    ):
        _try(attempt, (wrong_act, reference, name, inputs), "'act' is wrong", note)
    note = "A weight is part of the node under test, so it must not come from the reference."
    _try(attempt, (wrong_weight, reference, "up", inputs), "the weight is wrong", note)


@exercise(
    "A node's own error",
    _check_own_error,
    hints=[
        "The names to feed are those of g[name].node.inputs, less the constants.",
        "graph.extract(g, inputs=names, outputs=[name]) is the node alone.",
    ],
)
def own_error(g: graph.Graph, reference: graph.Graph, name: str, inputs: Inputs) -> float:
    names = [value.name for value in g[name].node.inputs if value.node.op_name != "ConstGen"]
    *given, exact = graph.run(graph.extract(reference, outputs=[*names, name]), inputs)
    node = graph.extract(g, inputs=names, outputs=[name])
    (found,) = graph.run(node, dict(zip(names, given, strict=True)))
    return float(np.linalg.norm((found - exact).numpy()) / np.linalg.norm(exact.numpy()))


def _chain(widths: list[int]) -> graph.Graph:
    g = graph.Graph()
    value = g.pull("x", "float32", (2, widths[0]))
    for place, shape in enumerate(pairwise(widths)):
        weight = g.constant(np.ones(shape, "float32"))
        value = g.call(ok.ops.aten.mm, value, weight, name=f"layer{place}")
    g.push("y", value)
    return g


def _check_heaviest(attempt: Attempt) -> None:
    cases = [
        ([1, 2, 20, 1], 0.5, "Start with the node that has the most FLOPs."),
        ([1, 2, 20, 1], 0.9, "Go on until the nodes together reach the share."),
        ([1, 1, 3], 0.75, "Stop as soon as the share is reached."),
        (attempt.rng.permutation([2, 3, 5, 7, 11, 13]).tolist(), 0.8, ""),
    ]
    for widths, share, note in cases:
        profile = graph.profile(_chain(widths))
        flops = {row.node: row.flops for row in profile.rows}
        attempt.case = f"heaviest(profile, {share}), where the nodes' FLOPs are {flops}"
        attempt.expect(attempt.answer(profile, share), heaviest(profile, share), note=note)


@exercise(
    "The nodes that matter",
    _check_heaviest,
    hints=[
        "sorted(profile.rows, key=lambda row: -row.flops) starts with the heaviest.",
        "Add up the FLOPs as you go, and stop once they reach share * profile.flops.",
    ],
)
def heaviest(profile: Profile, share: float) -> list[str]:
    names, total = [], 0
    for row in sorted(profile.rows, key=lambda row: -int(row.flops or 0)):
        if total >= share * int(profile.flops or 0):
            break
        names.append(row.node)
        total += int(row.flops or 0)
    return names
