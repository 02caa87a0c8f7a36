"""The pictures of promotion and of a float's bits."""

import math
import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit import viz


def test_the_promotion_table_is_pytorchs(torch):
    heading, *rows = (line.split() for line in viz.draw_promotion().text.splitlines()[:11])
    assert len(heading[1:]) == len(rows) == 10
    for a, _, *results in rows:
        for b, result in zip(heading[1:], results, strict=True):
            assert torch.promote_types(getattr(torch, a), getattr(torch, b)) == getattr(
                torch, result
            )


def test_it_lists_exactly_the_pairs_where_numpy_differs():
    picture = viz.draw_promotion()
    names = [name for name in picture.text.split()[1:11] if name != "bfloat16"]
    wanted = []
    for place, a in enumerate(names):
        for b in names[place:]:
            x, y = np.ones(1, a), np.ones(1, b)
            if (x + y).dtype != (ok.tensor(x) + ok.tensor(y)).dtype:
                wanted.append(f"{a} with {b}: NumPy gives {(x + y).dtype}")
    assert picture.text.splitlines()[11:] == wanted
    assert picture.png.startswith(b"\x89PNG")


def test_a_number_that_one_dtype_cannot_hold():
    picture = viz.draw_floats(90000, ["bfloat16", "half"])
    assert picture.text.splitlines()[1:] == [
        "bfloat16 0 10001111 0110000: holds 90112, in steps of 512; the largest is 3.3895e+38",
        "float16  0 11111 0000000000: holds inf; the largest is 65504",
    ]
    assert picture.png.startswith(b"\x89PNG")


@given(st.floats(width=16, allow_nan=False, min_value=-60000, max_value=60000))
def test_bits_and_steps_agree_with_struct_and_numpy(value):
    codes = {"float16": ">e", "float32": ">f", "float64": ">d"}
    lines = viz.draw_floats(value, list(codes)).text.splitlines()[1:]
    for line, (name, code) in zip(lines, codes.items(), strict=True):
        bits = "".join(line.split(":")[0].split()[1:])
        assert bits == "".join(f"{byte:08b}" for byte in struct.pack(code, value))
        step = float(np.spacing(np.array(abs(value), name)))
        assert re.search("steps of (.*);", line)[1] == f"{step:.3g}"


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e308])
def test_values_that_are_not_finite_have_no_steps(value):
    assert "steps" not in viz.draw_floats(value).text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("1",), "must be a number"),
        ((10**400,), "float64"),
        ((1, "float16"), "list"),
        ((1, []), "one or more"),
        ((1, ["int8"]), "found int8"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(ok.OpkitError, match=message):
        viz.draw_floats(*args)
