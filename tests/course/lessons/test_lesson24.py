"""Lesson 24's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

from opkit import course, graph


def value(g, name, inputs):
    return graph.run(graph.extract(g, list(inputs), [name]), inputs)[0].numpy()


def distance(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def drift(g, reference, name, inputs):
    return distance(value(g, name, inputs), value(reference, name, inputs))


def with_weights_fed(g, reference, name, inputs):
    fed = {v.name: value(reference, v.name, inputs) for v in g[name].node.inputs}
    return distance(value(g, name, fed), value(reference, name, inputs))


def by_compare(g, reference, name, inputs):
    return next(r.error for r in graph.compare(g, inputs, against=reference).rows if r.node == name)


def until(rows, wanted, side="left"):
    count = np.searchsorted(np.cumsum([row.flops for row in rows]), wanted, side) + 1
    return [row.node for row in rows[:count]]


def ranked(profile):
    return sorted(profile.rows, key=lambda row: row.flops, reverse=True)


RIGHT = [
    ("drift_of", drift),
    ("own_error", by_compare),
    ("heaviest", lambda p, share: until(ranked(p), share * p.flops)),
]

WRONG = [
    ("drift_of", lambda g, r, name, x: drift(g, r, "y", x), "not the graph's output"),
    ("drift_of", lambda g, r, name, x: drift(r, g, name, x), "size of the reference's"),
    ("own_error", drift, "Feed it the reference's values"),
    ("own_error", with_weights_fed, "A weight is part of the node"),
    ("heaviest", lambda p, share: until(p.rows, share * p.flops), "most FLOPs"),
    ("heaviest", lambda p, share: [ranked(p)[0].node], "together reach"),
    ("heaviest", lambda p, share: until(ranked(p), share * p.flops, "right"), "as soon as"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(24).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(24).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
