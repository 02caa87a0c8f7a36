"""How the tables in the prelude are made. Each test works one out again."""

import re

import mpmath
import numpy as np
import pytest

from opkit.backends.cpu import codegen


def tables(name):
    """The entries of each array of that name, in the order of the source."""
    bodies = re.findall(rf"\b{name}\[\] = {{(.*?)}}", codegen.headers(), re.DOTALL)
    return [body.replace(",", " ").split() for body in bodies]


def test_the_digits_of_two_over_pi():
    (digits,) = tables("two_over_pi_digits")
    with mpmath.workprec(26 * len(digits) + 64):
        powers = (2 / mpmath.pi * mpmath.ldexp(1, 26 * (k + 1)) for k in range(-4, len(digits) - 4))
        assert [int(digit, 0) for digit in digits] == [int(power) % 2**26 for power in powers]


def fit(function, weight, end, count):
    """A polynomial's coefficients, by weighted least squares at Chebyshev nodes from 0 to `end`."""
    nodes = [end * (1 - mpmath.cospi(mpmath.mpf(2 * k + 1) / 200)) / 2 for k in range(100)]
    rows = [(x, weight(x)) for x in nodes]
    powers = mpmath.matrix([[w * x**n for n in range(count)] for x, w in rows])
    return mpmath.qr_solve(powers, mpmath.matrix([w * function(x) for x, w in rows]))[0]


@pytest.mark.parametrize(("place", "dtype", "end"), [(0, np.float32, 4), (1, np.float64, 6)])
def test_the_polynomials_of_erf(place, dtype, end):
    erf, erfc, sqrt = mpmath.erf, mpmath.erfc, mpmath.sqrt
    problems = {
        "near": (lambda z: erf(sqrt(z)) / sqrt(z) - 1, lambda z: 1, 1),
        "far": (lambda u: mpmath.log(erfc(1 + u)), lambda u: erfc(1 + u), end - 1),
    }
    for name, problem in problems.items():
        written = [dtype(entry.removesuffix("f")) for entry in tables(name)[place]]
        with mpmath.workdps(60):
            assert written == [dtype(float(value)) for value in fit(*problem, len(written))]


def test_the_polynomial_of_gelu():
    written = [np.float32(entry.removesuffix("f")) for entry in tables("normal_tail")[0]]
    with mpmath.workdps(60):
        problem = lambda x: mpmath.log(2 * mpmath.ncdf(-x)) / x, lambda x: x * mpmath.ncdf(-x)
        assert written == [np.float32(float(value)) for value in fit(*problem, 6, len(written))]
