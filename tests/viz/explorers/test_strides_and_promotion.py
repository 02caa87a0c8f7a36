"""The explorers of strides and of promotion, against NumPy and PyTorch."""

import itertools
import operator
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit import viz
from opkit.core import dtypes

AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(-4, 9)), min_size=2, max_size=2)
OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "<": "lt"}
NUMBERS = {"bool": True, "int": 1, "float": 1.0}
OPERANDS = [(kind, dtype.name) for kind in ("tensor", "0-dim tensor") for dtype in dtypes.REAL]
OPERANDS += [("Python number", name) for name in NUMBERS]


@given(AXES, st.integers(0, 23))
def test_any_strides_show_what_numpy_reads(axes, offset):
    memory, (shape, strides) = np.arange(24) * 10, zip(*axes, strict=True)
    x = ok.from_numpy(memory).view(4, 6)
    text = repr(viz.explore(x).set(shape=shape, strides=strides, offset=offset))
    try:
        wanted = np.ndarray(shape, memory.dtype, memory, offset * 8, [n * 8 for n in strides])
    except ValueError:
        assert "leaves the storage" in text and "!@" in text
    else:
        assert list(map(int, re.findall(r"(\d+)@", text))) == wanted.ravel().tolist()
        assert "!" not in text
        assert ("share a slot" in text) == (len(np.unique(wanted)) < wanted.size)
    assert (x.shape, x.strides, x.offset) == ((4, 6), (6, 1), 0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "CHWN", "NCHWc4", "NCHWc8", "CHWNc4", "CHWNc8"])
def test_the_formula_adds_up_in_every_layout(layout):
    explorer = viz.explore(ok.TensorDescriptor("int8", (1, 1, 1, 1)))
    text = repr(explorer.set(index=(1, 6, 2, 3), shape=(2, 8, 3, 5), layout=layout))
    terms, slot = re.search(r"in slot (.*) = (\d+)", text).groups()
    products = [map(int, re.findall(r"\d+", term)) for term in terms.split(" + ")]
    wanted = ok.TensorDescriptor("int8", (2, 8, 3, 5), layout=layout).offset((1, 6, 2, 3))
    assert sum(np.prod(list(each)) for each in products) == int(slot) == wanted


def test_strides_follow_the_lengths_until_one_is_moved():
    explorer = viz.explore(ok.empty((2, 3, 4, 5), layout="NHWC")).set(index=(1, 2, 3, 4))
    settings = explorer.set(shape=(2, 2, 2, 2)).settings
    assert (settings["layout"], settings["strides"]) == ("NHWC", (8, 1, 4, 2))
    assert settings["index"] == (1, 1, 1, 1)
    assert explorer.set(strides=(9, 1, 4, 2)).set(shape=[1] * 4).settings["strides"] == (9, 1, 4, 2)
    assert explorer.set(layout="column-major", shape=(2, 3, 4, 5)).settings["strides"][-1] == 24


@pytest.mark.parametrize(
    ("subject", "settings", "said"),
    [
        (ok.tensor(3.0), {}, "1 element, in slot 0"),
        (ok.empty((0, 3)), {}, "no elements"),
        (ok.empty((2, 2), device="sim"), {"strides": (1, 1)}, "some share a slot"),
        (ok.empty((10**6, 10**6), device="meta"), {"index": "7, 1"}, "= 7000001"),
        (ok.empty((2,) * 40, device="meta"), {}, "only the first corner"),
        (ok.empty((2, 2)), {"shape": (10**9, 10**9), "strides": (10**9, 3)}, "too many to search"),
        (ok.empty((2, 2)), {"shape": (-1, 2)}, "lengths must be from 0"),
        (ok.empty((2, 2)), {"index": (2, 0)}, "is outside"),
        (ok.empty((1, 3, 1, 1)), {"layout": "NCHWc4"}, "a multiple of 4"),
        (ok.empty((2000, 2)), {"shape": "2, 2, 2"}, "needs 3 strides"),
        (ok.empty((2000, 2)), {"strides": "1.5, 1"}, "found '1.5'"),
        (ok.empty((2000, 2)), {"shape": "9" * 5000}, "over 1,000 characters"),
    ],
)
def test_odd_tensors_and_values(subject, settings, said):
    assert said in repr(viz.explore(subject).set(**settings))


def test_symbols_can_be_replaced_by_numbers():
    explorer = viz.explore(ok.empty(("n", 3), device="meta")[:4].t())
    assert "axis 1: length min(n, 4)" in repr(explorer)
    assert "[2, :] @2 @5" in repr(explorer.set(shape=(3, 2)))


def result(sign, a, b, make, refusal):
    operands = [
        NUMBERS[name] if kind == "Python number" else make((2,) * (kind == "tensor"), name)
        for kind, name in (a, b)
    ]
    try:
        return str(getattr(operator, OPERATORS[sign])(*operands).dtype).removeprefix("torch.")
    except refusal:
        return "refused"


@pytest.mark.parametrize("sign", OPERATORS)
def test_every_promotion_is_pytorchs_and_every_contrast_is_numpys(sign, torch):
    def make(shape, name):
        return torch.ones(shape, dtype=getattr(torch, name))

    explorer = viz.explore("bool", "bool").set(op=sign)
    for a, b in itertools.product(OPERANDS, OPERANDS):
        if a[0] == b[0] == "Python number":
            continue
        explorer.set(a_kind=a[0], a=a[1], b_kind=b[0], b=b[1])
        title, _, contrast, *_ = repr(explorer).splitlines()
        ours = result(sign, a, b, make, RuntimeError)
        assert title.endswith(f": {ours}")
        if "bfloat16" in (a[1], b[1]):
            assert contrast == "NumPy: it has no bfloat16"
        else:
            theirs = result(sign, a, b, np.ones, TypeError)
            said = {"refused": "refused too"}.get(ours, "the same") if theirs == ours else theirs
            assert contrast.startswith(f"NumPy: {said}"), title


@pytest.mark.parametrize(
    ("a", "b", "sign", "said"),
    [
        ("int64", np.float32, "+", "float64, since it looks for a float that is wide enough"),
        (ok.tensor([1], "int8"), ok.tensor(1), "*", "int64, since there a 0-dim array counts"),
        (np.float64(0.5), np.dtype("int8"), "*", "float64, since that is its default float"),
        ("int8", 2, "/", "float64, which is what it divides integers in"),
        ("int64", "float16", "<", "the same, but it compares in float64"),
        (1, 2.0, "+", "Python works on two numbers itself"),
    ],
)
def test_the_reason_why_numpy_differs(a, b, sign, said):
    assert said in repr(viz.explore(a, b).set(op=sign))


def test_an_operand_gets_its_dtype_back_after_a_turn_as_a_number():
    explorer = viz.explore("int8", "float64").set(b_kind="Python number")
    assert explorer.set(b_kind="0-dim tensor").settings["b"] == "float64"
    assert explorer.set(a_kind="Python number").set(a_kind="tensor").settings["a"] == "int8"
    explorer.set(b_kind="Python number").set(b="int")
    assert explorer.set(b_kind="tensor").settings["b"] == "int64"
