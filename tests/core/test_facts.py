"""What conditions teach simplifies expressions, and never changes their value where they hold."""

import itertools
import operator
import random

import pytest

import opkit as ok
from opkit.core.conditions import (
    ShapeEnv,
    broadcast,
    fresh_dim,
    known,
    recording,
    require,
    supposing,
)
from opkit.core.dims import maximum, minimum, negated, select, simplified, symbol

A, B, C = symbol("A"), symbol("B"), symbol("C")
GRID = [{"A": a, "B": b} for a, b in itertools.product((0, 1, 2, 3, 4, 6, 9, 40), repeat=2)]
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
ARITHMETIC = (operator.add, operator.sub, operator.mul, minimum, maximum)


@pytest.fixture
def shape_env():
    with recording(ShapeEnv("ABC")) as opened:
        yield opened


def expression(draw, depth):
    kind = draw.random()
    if depth == 0 or kind < 0.15:
        return draw.choice(["A", "A", "A", "B", "B", -2, 0, 1, 2, 3, 5])
    if kind < 0.3:
        return select, claim(draw, depth - 1), *(expression(draw, depth - 1) for _ in "ab")
    if kind < 0.55:
        divisor = draw.choice([2, 2, 3, 4, -2, (operator.add, "B", 1), (maximum, "A", 1)])
        return draw.choice([operator.floordiv, operator.mod]), expression(draw, depth - 1), divisor
    return draw.choice(ARITHMETIC), expression(draw, depth - 1), expression(draw, depth - 1)


def claim(draw, depth):
    kind = draw.random()
    if kind < 0.25:
        return draw.choice([operator.and_, operator.or_]), *(claim(draw, depth // 2) for _ in "ab")
    if kind < 0.3:
        return negated, claim(draw, depth)
    return draw.choice(COMPARISONS), expression(draw, depth), expression(draw, depth // 2)


def value(tree, names):
    if isinstance(tree, tuple):
        return tree[0](*(value(part, names) for part in tree[1:]))
    return names.get(tree, tree)


def where(item, grid):
    code = compile(repr(item), "", "eval")
    return [eval(code, {}, sizes) for sizes in grid]


@pytest.mark.parametrize("seed", range(150))
def test_random_conditions_keep_their_meaning_and_that_of_expressions(shape_env, seed):
    draw, names = random.Random(seed), {"A": A, "B": B}
    trees = [expression(draw, 3), expression(draw, 2), claim(draw, 2)]
    before, allowed = [value(tree, names) for tree in trees], GRID
    for needed in (claim(draw, draw.randint(0, 2)) for _ in range(3)):
        allowed = [sizes for sizes in allowed if value(needed, sizes)]
        try:
            require(value(needed, names), "impossible")
        except ok.ShapeError:
            assert not allowed
            return
        recorded = GRID
        for condition in shape_env.conditions:
            recorded = list(itertools.compress(recorded, where(condition, recorded)))
        assert recorded == allowed
        for tree, old in zip(trees, before, strict=True):
            wanted = [value(tree, sizes) for sizes in allowed]
            assert where(simplified(old), allowed) == where(value(tree, names), allowed) == wanted


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        (lambda: (A - 3) // 2 + 1 >= 3, "A >= 7"),
        (lambda: (minimum(A, 512) == A) | (A == 1), "A <= 512"),
        (lambda: A % 4 == 0, "A % 4 == 0"),
        (lambda: 6 * A * B == 6 * A * C, "A == 0 or B == C"),
        (lambda: A * B != 0, "A >= 1 and B >= 1"),
        (lambda: A * A + A >= 30, "A >= 5"),
        (lambda: 2 * A + 1 == 7, "A == 3"),
        (lambda: (A == B) | ((A == 0) & (B == 0)), "A == B"),
    ],
)
def test_conditions_are_recorded_simplified(shape_env, condition, text):
    require(condition(), "")
    require(condition(), "")
    assert list(map(str, shape_env.conditions)) == [text]


def test_ranges_equalities_and_multiples_are_used(shape_env):
    require((A <= 512) & (A >= 1) & (B == C) & (B % 2 == 0), "")
    assert [minimum(A, 512), simplified(C), simplified(2 * (B // 2))] == ["A", "B", "B"]
    assert known(2 * A * A - A > 0)
    with pytest.raises(ok.ShapeError, match="too long"):
        require(A > 600, "too long")


def test_a_fresh_symbol_gives_way_to_the_inputs(shape_env):
    length = fresh_dim()
    require(length + 1 == A, "")
    assert str(simplified(length)) == "A - 1"


def test_broadcasting_again_adds_nothing(shape_env):
    once = broadcast((A,), (B,))
    assert str(broadcast(once, (A,), (B,), once)) == str(once) == "(A if A != 1 else B,)"
    assert len(shape_env.conditions) == 1


def test_what_is_supposed_binds_only_there(shape_env):
    with supposing(A > 4):
        assert maximum(A, 2) == "A"
        require(B == 3, "")
    with supposing(None):
        require(C == 3, "")
    assert list(map(str, shape_env.conditions)) == ["B == 3 or A <= 4"]


def test_conditions_can_be_taken_back(shape_env):
    require(A >= 2, "")
    require(A == B, "")
    shape_env.keep_first(1)
    assert known(A >= 2)
    assert not known(B >= 2)
