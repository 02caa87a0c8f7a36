"""What all explorers share: the entry point, the controls, the widget and the output."""

import base64
import io
import subprocess
import sys

import ipywidgets as widgets
import numpy as np
import pytest
from PIL import Image

import opkit as ok
from opkit import graph, viz
from opkit.viz.canvas import Canvas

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


def test_outside_colab_ipywidgets_7_gives_the_still(monkeypatch):
    monkeypatch.setattr(widgets, "__version__", "7.7.1")
    assert set(viz.explore(matrix())._repr_mimebundle_()[0]) == {"image/png", "text/plain"}


def test_the_output_is_a_widget_a_still_and_the_text(monkeypatch):
    if widgets.__version__.startswith("7."):
        monkeypatch.setitem(sys.modules, "google.colab", None)
    explorer = viz.explore(matrix())
    data, metadata = explorer._repr_mimebundle_()
    assert set(data) == {WIDGET, "image/png", "text/plain"}
    assert data[WIDGET]["model_id"] == explorer.widget.model_id
    assert data["text/plain"] == repr(explorer) == repr(viz.explore(matrix()))
    assert metadata["image/png"]["width"] == int(explorer.widget.children[-1].width)


def test_only_the_still_has_a_banner_above_the_picture():
    explorer = viz.explore(matrix())
    saved = base64.b64decode(explorer._repr_mimebundle_()[0]["image/png"])
    still, live = (
        np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)
        for png in (saved, image(explorer))
    )
    banner, rest = still[: -len(live)], still[-len(live) :, : live.shape[1]]
    assert (banner[..., 0] - banner[..., 2]).max() > 100  # orange text
    assert abs(rest - live).mean() < 2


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
    assert dtype.value == explorer.settings["b"] == "float16"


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


def launch():
    source = """__global__ void f(float* y) {
        for (int i = 0; i < gridDim.x; ++i) y[blockIdx.x * blockDim.x + threadIdx.x] = i;
    }"""
    return viz.explore(ok.cuda.Kernel(source, "f"), 1, 4, ok.empty(40, device="sim"))


def chain():
    g = graph.Graph()
    x = g.call(ok.ops.aten.mm, g.pull("x", "float32", (2, 3)), g.pull("w", "float32", (4, 2)))
    g.push("y", g.call(ok.ops.aten.exp, x))
    return viz.explore(g)


@pytest.mark.parametrize(
    ("make", "moves"),
    [
        (
            lambda: viz.explore(ok.TensorDescriptor("int8", (1, 3, 2, 2))),
            [
                {"layout": "NHWC", "shape": (1, 8, 2, 2), "index": (0, 7, 1, 1)},
                {"strides": (-70, 500, 1, 1)},
                {"layout": "NCHW", "shape": (1, 1, 1, 1)},
            ],
        ),
        (launch, [{"grid": "8", "block": "8"}, {"grid": "1", "block": "1"}]),
        (chain, [{"shape": "2, 4", "step": 5}, {"shape": "2, 5"}]),
    ],
)
def test_no_message_lets_the_browser_see_a_value_outside_its_range(make, moves, monkeypatch):
    """The parts of a message take effect in an order that depends on Python's hash seed."""
    explorer, states, sent = make(), {}, []
    sliders = [each for each in inside(explorer.widget) if isinstance(each, widgets.IntSlider)]
    # ipywidgets 7 sends nothing unless it sees a kernel.
    monkeypatch.setattr(type(sliders[0].comm), "kernel", True, raising=False)
    monkeypatch.setattr(type(sliders[0].comm), "send", lambda *args, **kwargs: None)
    for slider in sliders:
        states[slider] = slider.get_state(["min", "value", "max"])
        slider._send = lambda message, buffers, to=slider: sent.append((to, message["state"]))
    for move in moves:
        explorer.set(**move)
    assert any("max" in message for _, message in sent)
    for slider, message in sent:
        old, new = states[slider], states[slider] | message
        low, value, high = ((old[key], new[key]) for key in ("min", "value", "max"))
        assert max(low) <= min(value) and max(value) <= min(high)
        states[slider] = new
    assert all(states[each]["value"] == each.value for each in sliders)


@pytest.mark.parametrize(
    ("make", "name", "trait", "value", "stage"),
    [
        (lambda: viz.explore(matrix()), "strides", "value", 9, "_paint"),
        (lambda: viz.explore("int8", "float16"), "b_kind", "index", 2, "draw"),
        (lambda: viz.explore(ok.ops.aten.exp, matrix()), "kernels", "value", False, "draw"),
        (chain, "shape", "value", "2, 4", "changed"),
    ],
)
def test_stop_puts_the_control_back_and_says_so(make, name, trait, value, stage, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def on_screen():
        return [
            each.value
            for key in explorer.settings
            for each in control(explorer, key)
            if hasattr(each, "value")
        ]

    explorer = make()
    moved = next(each for each in control(explorer, name) if getattr(each, trait) != value)
    before = explorer.settings, on_screen(), image(explorer), repr(explorer)
    with monkeypatch.context() as patch:
        patch.setattr(Canvas if stage == "_paint" else type(explorer._scene), stage, interrupt)
        moved.set_state({trait: value})  # as a message from the browser does
    assert (explorer.settings, on_screen(), image(explorer), repr(explorer)) == before
    (note,) = control(explorer, "note")
    assert ">Stopped." in note.value
    moved.set_state({trait: value})
    assert explorer.settings != before[0] and not note.value


def test_an_error_puts_the_control_back_and_is_named(monkeypatch):
    def fail(_):
        raise MemoryError("<no room>")

    explorer = viz.explore(matrix())
    (offset,), (note,) = control(explorer, "offset"), control(explorer, "note")
    monkeypatch.setattr(type(explorer._scene), "draw", fail)
    with pytest.raises(MemoryError):
        offset.value = 3
    assert offset.value == 0 and ">MemoryError: &lt;no room&gt;." in note.value
    with pytest.raises(MemoryError):
        explorer.set(offset=2)
    assert offset.value == explorer.settings["offset"] == 0
