"""The last pass over a report's conditions: they get clearer, and allow exactly the same sizes."""

import itertools
import random

import pytest

from opkit.core.conditions import readable
from opkit.core.dims import Condition, apply, maximum, minimum, select, symbol

a, b = symbol("a"), symbol("b")
NAMES = {"a": 0, "b": 1}


def texts(*conditions):
    return [str(each) for each in readable(conditions, NAMES) if each is not None]


def stretched(first, second):
    return apply("stretch", first, second)


def test_they_are_put_as_a_person_would():
    assert texts(a == 8 * ((a + 7) // 8)) == ["a % 8 == 0"]
    assert texts(a // 4 == (a + 2) // 4) == ["a % 4 <= 1"]
    halves = (b == 0) | ((a + 1) // 2 == 4 * ((a + 7) // 8))
    assert texts(halves, (b == 0) | (a == 8 * ((a + 7) // 8))) == ["b == 0 or a % 8 == 0"]
    assert texts(apply("broadcasts", a, b), a == stretched(b, a)) == ["b == 1 or a == b"]
    assert texts((b == 0) | (a >= 1), (b >= 1) | (a >= 1)) == ["a >= 1"]
    assert texts(b >= 1, a // b * b == a) == ["b >= 1", "a % max(b, 1) == 0"]
    assert texts(a >= 1, a <= 32) == ["a >= 1", "a <= 32"]


def random_length(rng, depth, names):
    if not depth:
        return rng.choice(names) + rng.choice([0, 0, 1, 3, -1])
    x, y = (random_length(rng, rng.randrange(depth), names) for _ in range(2))
    k = rng.choice([2, 2, 3, 4, 8])
    choices = [
        *[lambda: x // k, lambda: (x + k - 1) // k * k, lambda: x % k, lambda: -x // k],
        *[lambda: x + y, lambda: x * y, lambda: x // maximum(y, 1), lambda: minimum(x, 5 * k)],
        *[lambda: maximum(x, y), lambda: select(x == 1, y, x), lambda: select(x > k, x, y)],
    ]
    return rng.choice(choices)()


def random_condition(rng):
    names = rng.choice([[a], [a], [b], [a, b]])
    x, y = random_length(rng, 2, names), rng.choice([random_length(rng, 1, names), 1, 2, 7])
    found = rng.choice([x == y, x == y, x >= y, x <= y, x != y, a >= 1, b >= 2])
    return found | random_condition(rng) if rng.random() < 0.35 else found


def check_equivalent(seed):
    """Python evaluates both texts, as a reader's code would."""
    rng = random.Random(seed)
    conditions = [random_condition(rng) for _ in range(rng.randint(1, 4))]
    conditions = [each for each in conditions if isinstance(each, Condition)]
    before, after = [str(apply("total", each)) for each in conditions], texts(*conditions)
    old, new = (compile(f"all([{', '.join(each)}])", "", "eval") for each in (before, after))
    for i, j in itertools.product([*range(45), 96, 1001, 5040], repeat=2):
        assert eval(old, {"a": i, "b": j}) == eval(new, {"a": i, "b": j}), (before, after, i, j)
    return before != after


@pytest.mark.parametrize("first", [0, 40])
def test_they_allow_exactly_the_same_sizes(first):
    assert sum(map(check_equivalent, range(first, first + 40))) >= 5
