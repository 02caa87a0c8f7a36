"""ONNX's random operators: their distributions, and that inference never relies on a draw."""

import numpy as np
import pytest
from onnx_models import check_named, parse

import opkit as ok
from opkit import graph

COUNT = 40_000  # the tolerances below are five standard errors or more


def drawn(body, x):
    g = graph.from_onnx(parse(f"g (float[A,B] x) => (z) {{ {body} }}", 18))
    ok.manual_seed(0)
    first, second = (graph.run(g, {"x": x})[0].numpy() for _ in range(2))
    assert not np.array_equal(first, second)
    ok.manual_seed(0)
    assert np.array_equal(first, graph.run(g, {"x": x})[0].numpy())
    return first.ravel()


@pytest.mark.parametrize("call", ["RandomNormalLike<{}>(x)", "RandomNormal<shape=[40000],{}>()"])
def test_normal(call):
    z = drawn(f"z = {call.format('mean=3.0,scale=2.0')}", np.zeros((1, COUNT), "f"))
    assert (z.mean(), z.std()) == pytest.approx((3, 2), abs=0.05)
    assert np.mean(abs(z - 3) < 2) == pytest.approx(0.6827, abs=0.012)


@pytest.mark.parametrize("call", ["RandomUniformLike<{}>(x)", "RandomUniform<shape=[40000],{}>()"])
def test_uniform(call):
    z = drawn(f"z = {call.format('low=-1.0,high=3.0')}", np.zeros((1, COUNT), "f"))
    assert np.histogram(z, 4, (-1, 3))[0] / COUNT == pytest.approx([0.25] * 4, abs=0.011)
    assert -1 <= z.min() <= z.max() <= 3


def test_bernoulli():
    z = drawn("z = Bernoulli(x)", np.tile(np.float32([0, 0.2, 1]), (COUNT, 1)))
    assert z.reshape(-1, 3).mean(0).tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


def test_multinomial():
    z = drawn(f"z = Multinomial<sample_size={COUNT}>(x)", np.log(np.float32([[1, 2, 7]])))
    assert np.bincount(z) / COUNT == pytest.approx([0.1, 0.2, 0.7], abs=0.012)


TRAINING = "r = Constant<value_float=0.75>() t = Constant<value=bool {1}>()"


def test_dropout_in_training():
    z = drawn(f"{TRAINING} z = Dropout(x, r, t)", np.ones((1, COUNT), "f"))
    assert set(z) == {0, 4}
    assert np.mean(z == 0) == pytest.approx(0.75, abs=0.011)


CALLS = [
    *("RandomNormal<shape=[1,2]>()", "RandomUniform<shape=[1,2]>()", "RandomNormalLike(x)"),
    *("RandomUniformLike(x)", "Bernoulli<dtype=7>(x)", "Multinomial(x)", "Dropout(x, r, t)"),
]


@pytest.mark.parametrize("call", CALLS)
def test_shapes_with_named_lengths(onnxruntime, call):
    model = parse(f"g (float[A,B] x) => (z) {{ {TRAINING} z = {call} }}", 18)
    check_named(onnxruntime, model, sizes=(0, 1, 3), values=False)


@pytest.mark.parametrize("call", CALLS)
def test_a_draw_is_never_folded_or_remembered(call):
    body = f"x = Constant<value=float[1,2] {{0.5, 0.5}}>() {TRAINING} a = {call} b = {call}"
    counted = "i = Cast<to=7>(a) j = Cast<to=7>(b) y = NonZero(i) z = NonZero(j)"
    values = graph.infer(
        graph.from_onnx(parse(f"g () => (y, z) {{ {body} {counted} }}", 18))
    ).values
    assert values["a"].contents is None
    counts = [values[name].dims[1] for name in "yz"]
    assert not any(isinstance(count, int) for count in counts)
    assert str(counts[0]) != str(counts[1])
