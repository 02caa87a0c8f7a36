"""Lesson 19's checks accept other right answers, and say what is wrong with plausible ones."""

import pytest

import opkit as ok
from opkit import course, graph
from opkit.graph.ir.nodes import post_order


def visits_by_watching(g):
    asked = []

    class Watching:
        def recognize(self, dialect):
            return True

        def infer(self, node):
            asked.append(node.name)
            return graph.TensorShape(())

    graph.apply(Watching()).to(g)
    return asked


def walk(node, step=1):
    before = [name for value in node.inputs[::step] for name in walk(value.node, step)]
    return [*before, node.name]


def walked(pushes, step=1):
    return [name for push in pushes for name in walk(push, step)]


def once(names):
    return list(dict.fromkeys(names))


def erase(nodes):
    for node in nodes:
        graph.shape_erase(node)


def users(g, edited):
    return [node for node in g.nodes if edited.outputs[0] in node.inputs]


def joining(shape, dialects=("mine",)):
    class Rule:
        def recognize(self, dialect):
            return dialect in dialects

        def infer(self, node):
            return shape([graph.shape_get(v) for v in node.inputs], node.attributes["axis"])

    return Rule


def by_meta_kernel(shapes, axis):
    joined = ok.ops.aten.cat([ok.empty(s.dims, s.dtype, "meta") for s in shapes], axis)
    return graph.TensorShape(joined.shape, joined.dtype)


def unchecked(shapes, axis):
    dims = list(shapes[0].dims)
    dims[axis] = sum(shape.dims[axis] for shape in shapes)
    return graph.TensorShape(dims, shapes[0].dtype)


def checking_two(shapes, axis):
    by_meta_kernel(shapes[:2], axis)
    return unchecked(shapes, axis)


def add(g, op, *inputs, **attributes):
    return g.add("canonical", op, inputs, attributes=attributes)


def feature(g, x, bias, layout):
    encoded = add(g, "FeatureEncode", x, layout=layout)
    return add(g, "FeatureBiasAdd", encoded, add(g, "BiasEncode", bias))


def brighten_by_axes(g, x, bias, source, target):
    total = add(g, "TensorBiasAdd", x, add(g, "BiasEncode", bias), axis=source.index("C"))
    return add(g, "TensorTranspose", total, perm=[source.index(axis) for axis in target])


RIGHT = [
    ("visits", visits_by_watching),
    ("forget", lambda g, e: erase([node for node in g.nodes if e in post_order([node])])),
    ("JoinRule", joining(by_meta_kernel)),
    ("brighten", brighten_by_axes),
]

WRONG = [
    ("visits", lambda g: [node.name for node in g.nodes], "feeds no output"),
    ("visits", lambda g: walked(g.pushes)[::-1], "after its inputs"),
    ("visits", lambda g: walked(g.pushes[::-1]), "visited once"),
    ("visits", lambda g: once(walked(g.pushes[::-1], -1)), "left to right"),
    ("visits", lambda g: once(walked(g.pushes)), "last output goes first"),
    ("forget", lambda g, e: erase([e]), "'b' keeps a stale shape"),
    ("forget", lambda g, e: erase([e, *users(g, e)]), "'c' keeps a stale shape"),
    ("forget", lambda g, e: erase(g.nodes), "'x' lost its shape"),
    ("forget", lambda g, e: erase(g.nodes[g.nodes.index(e) :]), "'b' lost its shape"),
    ("JoinRule", joining(by_meta_kernel, ("mine", "aten")), "no other dialect"),
    ("JoinRule", joining(lambda shapes, axis: shapes[0]), "the shape is"),
    ("JoinRule", joining(lambda shapes, axis: None), "gave no shape"),
    ("JoinRule", joining(lambda s, axis: by_meta_kernel(s[:2], axis)), "the shape is"),
    ("JoinRule", joining(lambda *args: graph.TensorShape(unchecked(*args).dims)), "the dtype"),
    ("JoinRule", joining(unchecked), "axis 1 differ"),
    ("JoinRule", joining(checking_two), "the last input"),
    ("brighten", lambda g, x, b, s, t: feature(g, x, b, s), "decode it"),
    ("brighten", lambda g, x, b, s, t: brighten_by_axes(g, x, b, s, s), "has shape"),
    ("brighten", lambda g, x, b, s, t: add(g, "FeatureBiasAdd", x, b), "is a feature"),
    ("brighten", lambda g, x, b, s, t: x, "differs in"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(19).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(19).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
