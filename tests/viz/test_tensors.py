"""A picture of a tensor must agree with NumPy about where each element is."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkit as ok
from opkit import viz
from opkit.core.layouts import LAYOUTS

D = ok.TensorDescriptor


def elements(picture):
    return [(value, int(slot)) for value, slot in re.findall(r"(\S*)@(\d+)", picture.text)]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-7, 7)), max_size=4))
def test_values_slots_gaps_and_overlaps_agree_with_numpy(axes):
    descriptor = D("int64", [n for n, _ in axes], strides=[s for _, s in axes])
    x = ok.from_memory(np.arange(200) * 3, descriptor)
    picture, values = viz.draw(x), x.numpy().ravel().tolist()
    assert elements(picture) == [(str(value), value // 3) for value in values]
    overlaps = len(set(values)) < len(values)
    assert ("share a slot" in picture.text) == overlaps
    if values and not overlaps:
        gaps = (max(values) - min(values)) // 3 + 1 - len(values)
        assert (f": {gaps} of those slots skipped" in picture.text) == (gaps > 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layouts_strip_is_the_memory_after_converting(layout):
    shape = (2, 8, 1, 2, 2) if "D" in layout else (2, 8, 2, 2)
    converted = ok.to_layout(ok.tensor(np.arange(64).reshape(shape)), layout)
    strip = viz.draw_layouts(shape, [layout]).text.splitlines()[-1]
    assert list(map(int, strip.split())) == converted.storage.numpy("int64").tolist()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ok.tensor(1.5, "bfloat16"), "1.5@0"),
        (lambda: ok.tensor([True, False]), "True@0"),
        (lambda: ok.tensor([np.nan, -np.inf]), "-inf@1"),
        (lambda: ok.empty((10**12, 0), device="meta"), "no elements"),
        (lambda: ok.tensor([7]).expand(10**9, 10**9), "some share a slot"),
        (lambda: ok.empty((64, 3, 224, 224), device="meta", layout="NHWC"), "first corner"),
        (lambda: ok.empty(("B", 4), device="meta"), "length B"),
        (lambda: ok.empty(("B", 4), device="meta")[0], "symbolic"),
        (lambda: D("int8", (2,) * 40), "first corner"),
        (lambda: D("int8", (2,) * 40, strides=[2**50 + 3**k for k in range(20)] * 2), "search"),
        (lambda: D("int8", (3, 2), strides=(2**60, -1)), "skipped"),
        (lambda: D("int8", (1, 8, 1, 3), layout="CHWNc4"), "stored lens (2, 1, 3, 1)"),
    ],
)
def test_odd_and_huge_subjects_give_small_pictures(make, words):
    picture = viz.draw(make())
    assert words in picture.text
    assert len(elements(picture)) <= 96
    assert len(picture.png) < 200_000


def test_highlighting_and_leaving_values_out():
    x = ok.tensor(np.arange(12) * 10).view(3, 4)
    assert "outlined: slots 3, 7, 11" in viz.draw(x, highlight=np.s_[:, -1]).text
    assert viz.draw(x, highlight=1).png != viz.draw(x).png
    assert elements(viz.draw(x[1], values=False)) == [("", slot) for slot in range(4, 8)]


def test_a_picture_is_of_the_moment_it_was_drawn():
    x = ok.tensor([1, 2])
    picture, same = viz.draw(x), viz.draw(x).png
    x.fill_(9)
    assert picture.png == same


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: viz.draw(ok.tensor([1]), highlight=1), "outside the shape"),
        (lambda: viz.draw(ok.tensor([1]), highlight=(0, 0)), "2 entries"),
        (lambda: viz.draw(ok.tensor([1]), highlight="a"), "ints and slices"),
        (lambda: viz.draw_layouts((1, 1, 1, 1), "NCHW"), "is a list"),
        (lambda: viz.draw_layouts((1, 1, 1, 1), [None]), "unknown layout"),
        (lambda: viz.draw_layouts((1, 1), ["NCHW"]), "needs 4 lengths"),
        (lambda: viz.draw_layouts(("N", 1, 1, 1), ["NCHW"]), "numbers only"),
    ],
)
def test_bad_options_are_explained(action, words):
    with pytest.raises(ok.OpkitError, match=words):
        action()
