"""Symbolic dimensions compute what Python's ints do, at every size."""

import itertools
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opkit as ok
from opkit.core.conditions import ShapeEnv, broadcast, fresh_dim, known, recording, require_equal
from opkit.core.dims import maximum, minimum, select, symbol

A, B = symbol("A"), symbol("B")
SIZES = [{"A": a, "B": b} for a, b in itertools.product((0, 1, 2, 7), (0, 1, 3, 12))]
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
FUNCTIONS = (operator.add, operator.sub, operator.mul, minimum, maximum)


def if_one(a, b):
    return select(a == 1, b, a)


def grow(trees):
    divisors = st.sampled_from([2, 3, 4, -2, (operator.add, "B", 1)])
    return st.tuples(st.sampled_from([*FUNCTIONS, if_one]), trees, trees) | st.tuples(
        st.sampled_from([operator.floordiv, operator.mod]), trees, divisors
    )


TREES = st.recursive(st.sampled_from(["A", "B", "A", -3, 0, 1, 2, 5]), grow, max_leaves=6)


def value(tree, names):
    if isinstance(tree, tuple):
        return tree[0](value(tree[1], names), value(tree[2], names))
    return names.get(tree, tree)


def at(sizes, expression):
    return eval(repr(expression), dict(sizes))


@settings(max_examples=300)
@given(TREES, TREES, st.sampled_from(COMPARISONS))
def test_expressions_and_comparisons_print_as_python_that_gives_the_same(left, right, compare):
    a, b = (value(tree, {"A": A, "B": B}) for tree in (left, right))
    truth = compare(a, b)
    for sizes in SIZES:
        assert at(sizes, a) == value(left, sizes)
        assert at(sizes, truth) == compare(value(left, sizes), value(right, sizes))


POLYNOMIALS = st.recursive(
    st.sampled_from(["A", "B", (operator.floordiv, "A", 2), -3, 1, 2]),
    lambda trees: st.tuples(st.sampled_from(FUNCTIONS[:3]), trees, trees),
    max_leaves=5,
)


@given(POLYNOMIALS, POLYNOMIALS, st.integers(0, 2))
def test_a_factor_cancels_unless_something_is_left_over(left, right, extra):
    a, b = (value(tree, {"A": A, "B": B}) for tree in (left, right))
    b = b * b + 2 * A + 1
    found = (a * b + extra) // b
    assert extra or repr(found) == repr(a)
    for sizes in SIZES:
        assert at(sizes, found) == (at(sizes, a) * at(sizes, b) + extra) // at(sizes, b)


def test_an_expression_is_the_same_after_pickling_and_from_any_thread():
    def build(_):
        return [(symbol(f"threads{n}") + 1) // 2 * B for n in range(200)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(build, range(4))
    assert all(each == first for each in [*others, pickle.loads(pickle.dumps(first))])


def test_what_simplifies_is_a_plain_int_or_bool():
    assert [type(dim) for dim in (A - A, 2 * A % 2, (4 * A + 2) // 2 - 2 * A)] == [int] * 3
    assert known(A + B == B + A)
    assert known(A + 1 > 0)
    assert known(A * B // B == A)
    assert repr((A // 2) // 3) == "A // 6"
    assert known(A * np.int64(2) == 2 * A)


def test_an_undecided_comparison_cannot_be_branched_on():
    for action in (lambda: bool(A == B), lambda: bool(A), lambda: max(A, 2), lambda: range(A)):
        with pytest.raises(ok.UndecidedError):
            action()


def test_dividing_by_zero_is_an_opkit_error():
    for divide in (operator.floordiv, operator.mod):
        with pytest.raises(ok.ZeroDivisorError):
            divide(A, 0)


def test_choosing_a_layout_never_fails_or_adds_a_condition():
    with recording(ShapeEnv()) as shape_env:
        for length in (A - B, 512 - A, A % 2, A // (A - B), A % (A - B)):
            d = ok.TensorDescriptor("float", (2, length, 3, 5))
            assert "NCHW" in d.possible_layouts()
            assert (d.lowest_offset, d.is_packed, d.overlaps_itself) == (0, True, False)
    assert shape_env.conditions == []


def test_broadcasting_two_symbols_is_neither_the_first_nor_the_larger():
    with recording(ShapeEnv()) as shape_env:
        (length,) = broadcast((A,), (B,))
    (condition,) = shape_env.conditions
    for a, b in itertools.product(range(4), repeat=2):
        sizes = {"A": a, "B": b}
        assert at(sizes, condition) == (a == b or 1 in (a, b))
        if at(sizes, condition):
            assert (at(sizes, length),) == np.broadcast_shapes((a,), (b,))


@given(st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), max_size=3))
def test_broadcasting_ints_is_numpys(shapes):
    try:
        wanted = np.broadcast_shapes(*shapes)
    except ValueError:
        with pytest.raises(ok.ShapeError, match="do not broadcast"):
            broadcast(*shapes)
    else:
        assert broadcast(*shapes) == wanted


def test_requirements_are_checked_or_recorded_and_fresh_names_are_free():
    with recording(ShapeEnv(taken=["u0"])) as shape_env:
        assert require_equal(A, 3, "lengths") == 3
        assert [fresh_dim().name, fresh_dim().name] == ["u1", "u2"]
        with pytest.raises(ok.ShapeError, match="lengths must be equal"):
            require_equal(A, A + 1, "lengths")
    assert repr(shape_env.conditions) == "[A == 3]"
