"""What all explorers share: the entry point, the controls, the widget and the output."""

import subprocess
import sys

import ipywidgets as widgets
import numpy as np
import pytest

import opkit as ok
from opkit import graph, viz

WIDGET = "application/vnd.jupyter.widget-view+json"


def matrix():
    return ok.tensor(np.arange(12)).view(3, 4)


def inside(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from inside(child)


def control(explorer, name):
    return [each for each in inside(explorer.widget) if f"opkit-{name}" in each._dom_classes]


def image(explorer):
    return bytes(explorer.widget.children[-1].value)


def test_the_output_is_a_widget_a_still_and_the_text():
    explorer = viz.explore(matrix())
    data, metadata = explorer._repr_mimebundle_()
    assert set(data) == {WIDGET, "image/png", "text/plain"}
    assert data[WIDGET]["model_id"] == explorer.widget.model_id
    assert data["text/plain"] == repr(explorer) == repr(viz.explore(matrix()))
    assert metadata["image/png"]["width"] == int(explorer.widget.children[-1].width)


def test_a_script_loads_no_widgets_and_paints_nothing():
    script = (
        "import sys, opkit as ok; repr(ok.viz.explore(ok.tensor([1, 2])).set(strides=[0]));"
        "assert not {'ipywidgets', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_widgets_and_python_move_each_other():
    explorer = viz.explore(ok.TensorDescriptor("int8", (1, 2, 1, 2)))
    before, strides = image(explorer), control(explorer, "strides")
    control(explorer, "layout")[0].value = "NHWC"
    assert [each.value for each in strides] == [4, 1, 4, 2] == [*explorer.settings["strides"]]
    assert image(explorer) == explorer.picture.png != before
    strides[3].value = 0
    assert control(explorer, "layout")[0].value == "any strides"
    explorer.set(strides=(500, -70, 1, 1))  # beyond both ends of the sliders
    assert [each.value for each in strides] == [500, -70, 1, 1]
    explorer.set(layout="NCHWc4", shape=(1, 4, 1, 1))
    assert all(each.disabled for each in strides)


def test_a_list_of_options_follows_the_control_before_it():
    explorer = viz.explore("int8", "float16")
    (kind,), (dtype,) = control(explorer, "b_kind"), control(explorer, "b")
    kind.value = "Python number"
    assert (dtype.options, dtype.value) == (("bool", "int", "float"), "float")
    kind.value = "tensor"
    assert dtype.value == explorer.settings["b"] == "float32"


def test_text_from_the_learner_is_in_no_label_and_a_bad_value_is_a_message():
    g, name = graph.Graph(), "<img src=x> $a$"
    g.push("y", g.pull(name, "float32", (2,)))
    explorer = viz.explore(g)
    labels = [each.value for each in inside(explorer.widget) if isinstance(each, widgets.HTML)]
    labels += [getattr(each, "description", "") for each in inside(explorer.widget)]
    assert not any(set(label) & set("<$") for label in labels)
    assert control(explorer, "input")[0].options == (name,)
    control(explorer, "shape")[0].value = "__import__('os')"
    assert "type whole numbers or names" in repr(explorer)
    assert image(explorer) == explorer.picture.png
    previous, following, _ = control(explorer.set(shape="3"), "step")
    for button, step in [(following, 2), (previous, 1)]:
        button.click()
        assert explorer.settings["step"] == step


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"stride": (1, 1)}, "no control 'stride'; it has layout, shape.*strides"),
        ({"offset": 12}, "offset: expected 0 to 11, found 12"),
        ({"offset": 1.0}, "offset: expected an int"),
        ({"strides": (1,)}, r"strides: expected 2 ints, found \(1,\)"),
        ({"index": (True, 0)}, "index: expected an int"),
        ({"layout": "NHWC"}, "layout: expected one of 'any strides'"),
    ],
)
def test_a_refused_setting_moves_nothing(settings, complaint):
    explorer = viz.explore(matrix())
    before = explorer.settings, repr(explorer)
    with pytest.raises(ok.OpkitError, match=complaint):
        explorer.set(shape=(2, 2), **settings)
    assert (explorer.settings, repr(explorer)) == before


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        (([1, 2],), {}, "cannot explore a list.\nIt takes a tensor"),
        ((np.ones(2),), {}, "cannot explore a ndarray"),
        ((matrix(),), {"layout": "NHWC"}, r"(?s)'layout'.*use \.set\(\)"),
        ((1, 2, 3), {}, "too many positional"),
        ((matrix(), None), {}, "an operand is a tensor, a dtype or a number, found NoneType"),
        (("flot32", 1), {}, "no dtype 'flot32'"),
        ((ok.cuda.Kernel("", "f"), 1), {}, "'block'"),
        ((graph.Graph(), 3), {}, "a rule needs the methods"),
        ((ok.ops.aten.exp, "text"), {}, "aten::exp"),
    ],
)
def test_what_cannot_be_explored_is_refused(arguments, options, complaint):
    with pytest.raises(ok.OpkitError, match=complaint):
        viz.explore(*arguments, **options)
