"""Pictures as objects, and the dispatcher's pictures."""

import io
import subprocess
import sys

import matplotlib
import pytest
from PIL import Image

import opkit as ok
from opkit import viz
from opkit.viz.canvas import Canvas
from opkit.viz.figure import painted


def labelled(text):
    canvas = Canvas()
    canvas.text(0, 0, text)
    return canvas.picture(text)


def drawn_text(picture):
    with painted(picture._paint) as figure:
        return [text.get_text() for text in figure.axes[0].texts]


def assert_framed(picture):
    """The border is opaque paper: nothing is cut off, and a dark theme cannot show through."""
    with Image.open(io.BytesIO(picture.png)) as image:
        assert "transparency" not in image.info
        grey = image.convert("L")
    assert grey.getextrema()[0] < 100
    grey.paste(255, (4, 4, grey.width - 4, grey.height - 4))
    assert grey.getextrema()[0] > 245


def test_a_notebook_gets_an_image_and_the_text():
    data, metadata = labelled("hello")._repr_mimebundle_()
    assert set(data) == {"image/png", "text/plain"}
    assert data["text/plain"] == repr(labelled("hello")) == "hello"
    assert metadata["image/png"]["width"] > 0


@pytest.mark.parametrize("text", [r"$\frac$ costs $5", "<b>&", "中文", "w" * 120, "two\nlines"])
def test_any_text_is_drawn_as_it_is_and_fits(text):
    assert drawn_text(labelled(text)) == text.split("\n")
    assert_framed(labelled(text))


def test_the_users_settings_neither_change_it_nor_are_changed():
    plain = labelled("x").png
    with matplotlib.rc_context({"savefig.facecolor": "black", "text.usetex": True}):
        assert labelled("x").png == plain
        assert matplotlib.rcParams["text.usetex"]


def test_matplotlib_loads_only_for_an_image_and_pyplot_never():
    script = (
        "import sys, opkit as ok; picture = ok.viz.draw(ok.tensor([1]));"
        "assert 'matplotlib' not in sys.modules; picture.png;"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF"), ("a.txt", b"x\n")],
)
def test_saving(name, start, tmp_path):
    labelled("x").save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_failed_save_leaves_the_file(tmp_path):
    file = tmp_path / "kept.svg"
    file.write_text("kept", encoding="utf-8")
    with pytest.raises(ZeroDivisionError):
        viz.Picture("", lambda figure: 1 / 0).save(file)
    assert file.read_text(encoding="utf-8") == "kept"
    with pytest.raises(ok.InvalidValueError, match=r"\.png, \.svg"):
        labelled("x").save(tmp_path / "notes.docx")


def test_an_unknown_subject_is_refused():
    with pytest.raises(ok.ArgumentError, match=r"cannot draw a list.*Tensor"):
        viz.draw([1, 2])


def test_an_unknown_option_is_refused():
    with pytest.raises(ok.ArgumentError, match=r"'colour'.\n.*Tensor are: highlight, values"):
        viz.draw(ok.tensor([1]), colour="red")
    with pytest.raises(ok.ArgumentError, match="Table are: none"):
        viz.draw(ok.ops.aten.exp.default.table(), 3)


@pytest.mark.parametrize(
    ("scale", "limits", "label"),
    [
        ("log", (0.01, 1e4), "1000"),
        ("log", (2, 7), "3"),
        ("symlog", (-1e3, 1e3), "-100"),
        ("logit", (0.001, 0.999), "0.99"),
    ],
)
def test_log_axes_show_plain_numbers(scale, limits, label):
    picture = viz.Picture("", lambda figure: figure.subplots().set(yscale=scale, ylim=limits))
    with painted(picture._paint) as figure:
        labels = [text.get_text() for text in figure.axes[0].get_yticklabels(which="both")]
    assert label in labels
    assert not any("$" in text for text in labels)


def test_a_call_is_drawn_with_the_stack_that_a_kernel_gets(lib):
    op = lib.define("f(int[2] size, float k=2., *, bool flag=False) -> ()")
    picture = viz.draw(op, flag=1, size=3)
    assert picture.text.splitlines() == [
        "demo::f",
        "stack[0] = [3, 3], for int[2] size, from size=3",
        "stack[1] = 2.0, for float k=2., from the default",
        "stack[2] = True, for bool flag=False, from flag=1",
    ]
    assert {"size=3", "[3, 3]", "[1] default"} <= set(drawn_text(picture))
    assert_framed(picture)
    with pytest.raises(ok.ArgumentError, match="'size' is missing"):
        viz.draw(op)


def test_a_call_by_the_bare_name_is_drawn_for_its_overload(lib):
    assert viz.draw(ok.ops.aten.pow, 2, ok.tensor([1.0])).text.startswith("aten::pow.Scalar\n")
    assert viz.draw(lib.define("nothing() -> ()")).text == "demo::nothing"


def test_an_explanation_shows_every_key_and_the_failure(lib):
    lib.define("f(Tensor x) -> Tensor")
    lib.impl("f", lambda x: x, "CUDA")
    explanation = ok.explain(ok.ops.demo.f, ok.tensor([1.0]))
    picture = viz.draw(explanation)
    assert picture.text == repr(explanation)
    shown = drawn_text(picture)
    assert {*explanation.masked, *(entry.key for entry in explanation.path)} <= set(shown)
    assert any("the call fails here" in text for text in shown)
    assert_framed(picture)


def test_a_table_shows_every_key_and_registration(lib):
    lib.define("f(Tensor x) -> Tensor")
    assert "no kernel of its own" in drawn_text(viz.draw(ok.find_op("demo::f").table()))
    lib.impl("f", lambda x: x)
    lib.impl("f", lambda x: x, "FPGA")
    table = ok.find_op("demo::f").table()
    shown = set(drawn_text(viz.draw(table)))
    assert {*table, "CompositeImplicitAutograd", "ambiguous autogradother"} <= shown
    assert_framed(viz.draw(table))


def test_a_trace_is_cut_short_when_long():
    x = ok.tensor([1.0])
    with ok.trace() as calls:
        assert drawn_text(viz.draw(calls)) == ["no calls"]
        for _ in range(500):
            x.exp()
    assert drawn_text(viz.draw(calls))[-1] == f"... and {len(calls) - 40:,} more"
    assert_framed(viz.draw(calls))
