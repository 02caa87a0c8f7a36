"""The roofline picture: where it puts things, and that its text holds nothing timed."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import opkit as ok
from opkit import viz
from opkit.viz import roofline

ROOFS = {"one": (10e9, 50e9), "all": (20e9, 200e9)}
KERNELS = {"add": (1e6, 12e6, 1e-3), "product": (2e9, 4e6, 0.02)}


def test_the_text_is_the_same_on_a_faster_machine():
    faster = viz.draw_roofline(
        {name: (3 * bandwidth, 7 * peak) for name, (bandwidth, peak) in ROOFS.items()},
        {name: (flops, size, seconds / 5) for name, (flops, size, seconds) in KERNELS.items()},
    )
    assert faster.text == viz.draw_roofline(ROOFS, KERNELS).text
    assert faster.text.splitlines()[1:] == ["add: 0.0833 flops a byte", "product: 500 flops a byte"]


def test_ridges_and_kernels_are_in_place_in_view_and_told_apart_without_colour():
    figure = Figure()
    roofline._paint(figure, ROOFS, KERNELS)
    (axes,) = figure.axes
    one, every, add, product = axes.lines
    for line, ridge in ((one, [5, 50]), (every, [10, 200])):
        start, corner, end = line.get_xydata()
        assert corner.tolist() == ridge
        assert start[1] / start[0] == pytest.approx(ridge[1] / ridge[0])
        assert end[1] == ridge[1]
    spots = np.vstack([add.get_xydata(), product.get_xydata()])
    np.testing.assert_allclose(spots, [[1 / 12, 1], [500, 100]])
    assert axes.viewLim.count_contains(spots) == 2
    assert one.get_linestyle() != every.get_linestyle()
    assert add.get_marker() != product.get_marker()


def test_names_stay_text():
    kernels = {r"$\nonsense$": KERNELS["add"], "_softmax": KERNELS["add"]}
    figure = Figure()
    roofline._paint(figure, ROOFS, kernels)
    assert [text.get_text() for text in figure.legends[0].texts][2:] == list(kernels)
    assert viz.draw_roofline(ROOFS, kernels).png.startswith(b"\x89PNG")


def test_it_needs_no_kernels():
    assert viz.draw_roofline({"mine": (np.float32(1e9), 10**10)}).png.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("roofs", "kernels", "kind", "complaint"),
    [
        ((1e9, 1e10), None, ok.ArgumentError, "'roofs' must be a dict"),
        ({}, None, ok.InvalidValueError, "'roofs' is empty"),
        ({"a": (1e9, "fast")}, None, ok.ArgumentError, "bytes a second, flops a second"),
        (ROOFS, {"copy": (0, 8, 1.0)}, ok.InvalidValueError, "'copy'.*flops must be"),
        (ROOFS, {"add": (1, 8, float("nan"))}, ok.InvalidValueError, "seconds must be"),
        (ROOFS, {"add": (1, 8)}, ok.ArgumentError, r"\(flops, bytes, seconds\)"),
        (ROOFS, dict.fromkeys(range(13), (1, 1, 1)), ok.InvalidValueError, "12 kernels at most"),
    ],
)
def test_what_cannot_be_drawn_is_refused(roofs, kernels, kind, complaint):
    with pytest.raises(kind, match=complaint):
        viz.draw_roofline(roofs, kernels)
