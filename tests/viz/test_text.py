"""Whatever a user calls something, its picture is well formed and shows the name as text."""

import json
from xml.etree import ElementTree

import pytest

import opkit as ok
from opkit import course, graph, viz
from opkit.viz.figure import painted

NAME = "\x01\x1b\ud800\uffff\u202e$^$<b>&--"
SPELT = r"\x01\x1b\ud800\uffff\u202e$^$<b>&--"


def named(name):
    g = graph.Graph()
    g.push("y", g.call(ok.ops.aten.exp, g.pull(name, "float32", (2,)), name=f"{name}!"))
    graph.infer(g)
    return g


def backward(name):
    w = ok.tensor([1.0], requires_grad=True)
    return viz.draw((w * w).grad_fn, names={name: w})


def own(name):
    def paint(figure):
        left, right = figure.subplots(1, 2)
        left.bar([name], [1], label=name)
        right.set_xticks([0], [name])
        figure.legend(title=name)

    return viz.Picture(name, paint)


PICTURES = {
    "graph": lambda name: viz.draw(named(name + name[:4])),  # it keeps a long name's end
    "explorer": lambda name: viz.explore(named(name)).picture,
    "backward": backward,
    "roofline": lambda name: viz.draw_roofline({name: (1e9, 1e9)}, {name: (1, 1, 1e-8)}),
    "sectors": lambda name: course.draw_sectors({name: range(32)}),
    "own": own,
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_name_is_shown_as_text_in_a_well_formed_file(kind, tmp_path):
    picture = PICTURES[kind](NAME)
    picture.save(tmp_path / "a.txt")
    picture.save(tmp_path / "a.svg")
    assert SPELT[:20] in (tmp_path / "a.txt").read_text(encoding="utf-8")
    tags = {
        element.tag.rpartition("}")[2] for element in ElementTree.parse(tmp_path / "a.svg").iter()
    }
    assert "svg" in tags and "b" not in tags
    assert SPELT[:20] in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_controls_can_send_any_name_to_the_browser_and_read_it_back():
    g = graph.Graph()
    g.pull("x", "float32", (2,))
    g.push("y", g.pull(NAME, "float32", (3,)))
    explorer = viz.explore(g)
    menu = explorer.widget.children[0].children[1].children[0]
    assert (
        SPELT
        in json.loads(json.dumps(menu.get_state(), ensure_ascii=False).encode())["_options_labels"]
    )
    menu.set_state({"index": 1})
    assert explorer.settings["input"] == NAME and explorer.settings["shape"] == "3"


@pytest.mark.parametrize("title", ["w" * 20_000, "w\n" * 5000], ids=["wide", "tall"])
def test_a_very_long_text_is_cut_short_in_the_image_alone(title):
    picture = course.draw_banks({title: range(32)})
    with painted(picture._paint) as figure:
        assert max(figure.get_size_inches()) < 13
    assert picture.text.startswith(title)
