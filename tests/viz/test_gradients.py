"""The picture of a backward graph."""

import numpy as np
import pytest

import opkit as ok
from opkit import viz
from opkit.viz import gradients


def leaf(*shape):
    return ok.tensor(np.ones(shape), "float32", requires_grad=True)


def test_it_shows_the_order_the_shapes_and_what_is_saved():
    a, b = leaf(2, 1), leaf(3)
    picture = viz.draw((a * b).exp().sum().grad_fn, names={"a": a})
    assert picture.text.splitlines() == [
        "1 SumBackward: sends to 2",
        "2 ExpBackward: gets float32[2, 3]; saved result; sends to 3",
        "3 MulBackward: gets float32[2, 3]; saved self, other; sends to 4, 5",
        "4 a.grad: gets float32[2, 1]",
        "5 AccumulateGrad: gets float32[3]",
    ]
    assert picture.png.startswith(b"\x89PNG")


def test_it_marks_each_reason_why_backward_would_fail(lib):
    lib.define("opaque(Tensor x) -> Tensor")
    lib.impl("opaque", lambda x: x + 1, "CPU")
    used = leaf(2).exp().sum()
    used.backward()
    for loss, mark in [
        (leaf(2).exp().add_(1).sum(), "result (changed since)"),
        (used, "freed"),
        (ok.ops.demo.opaque(leaf(2)).sum(), "no formula"),
    ]:
        assert mark in viz.draw(loss.grad_fn).text
        with pytest.raises(ok.AutogradError):
            loss.backward()


def test_drawing_leaves_the_graph_usable():
    x = leaf(2, 2)
    base = x * 3
    base[0] *= x[1]
    loss = ok.ops.aten.cat([base, x]).sum()
    (before,) = ok.grad(loss, x, retain_graph=True)
    assert viz.draw(loss.grad_fn, names={"x": x}).png
    assert ok.grad(loss, x)[0].tolist() == before.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_every_edge_goes_down_and_none_through_a_box(seed):
    rng, values = np.random.default_rng(seed), [leaf(2), leaf(2), leaf(2)]
    for _ in range(12):
        first, second = rng.integers(len(values), size=2)
        values.append(values[first] * values[second] + values[-1])
    order = gradients._in_order(values[-1].grad_fn)
    lanes = gradients._lanes(order)
    for row, node in enumerate(order):
        for target in gradients._targets(node):
            assert order.index(target) > row
            between = order[row + 1 : order.index(target)]
            assert lanes[target] not in [lanes[other] for other in between]


def test_a_long_graph_is_cut_short():
    y = leaf(1)
    for _ in range(2000):
        y = y + 1
    lines = viz.draw(y.grad_fn, most=3).text.splitlines()
    assert len(lines) == 4
    assert lines[-1] == "3 of 2,001 nodes"


def test_bad_options_are_refused():
    node = leaf(1).exp().grad_fn
    with pytest.raises(ok.InvalidValueError, match="from 1 to 60"):
        viz.draw(node, most=0)
    with pytest.raises(ok.ArgumentError, match="'names' must be a dict"):
        viz.draw(node, names=["x"])
