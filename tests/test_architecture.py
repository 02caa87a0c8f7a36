"""The architecture page names the files and functions that a call really passes through."""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import opkit as ok
from opkit import graph
from opkit.backends.cpu import loops

PACKAGE = Path(ok.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")


def entered(call):
    """The file and qualified name of each of opkit's Python functions that `call` runs."""
    codes = set()
    sys.setprofile(lambda frame, event, _: codes.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    ours = (code for code in codes if Path(code.co_filename).is_relative_to(PACKAGE))
    return {(Path(c.co_filename).relative_to(PACKAGE).as_posix(), c.co_qualname) for c in ours}


def rows_under(heading):
    section = PAGE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    return re.findall(r"^\| `([\w/.]+)` \| `([\w.]+)` \|", section, re.MULTILINE)


def compiled_conv():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[1, 64, 31, 33] x, float[256, 64, 3, 3] w) => (float[1, 256, 31, 33] y) {
            y = Conv<pads = [1, 1, 1, 1]>(x, w)
        }""")
    inputs = {"x": np.ones((1, 64, 31, 33), "float32"), "w": np.ones((256, 64, 3, 3), "float32")}
    graph.compile(graph.from_onnx(model))(inputs)


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`(\w+/[\w/]*\.(?:py|cpp|cu|h))`", PAGE)
    assert len(paths) > 40
    assert [path for path in paths if not (PACKAGE / path).exists()] == []


# No other test has these sizes, so none of the calls is in the cache.
@pytest.mark.parametrize(
    ("heading", "call"),
    [
        ("`exp`", lambda: ok.ops.aten.exp(ok.empty((523, 509)))),
        ("`_softmax`", lambda: ok.ops.aten._softmax(ok.empty((523, 509)), 1, False)),
        ("A compiled `Conv`", compiled_conv),
    ],
)
def test_a_first_call_runs_each_function_of_its_tables(heading, call):
    loops._row.cache_clear()  # or the C++ of an earlier `exp` would serve
    found, missing = entered(call), []
    for file, name in rows_under(heading):
        if file.endswith(".py"):
            is_there = any(f == file and f"{n}.".startswith(f"{name}.") for f, n in found)
        else:
            is_there = re.search(rf"void {name}\(", (PACKAGE / file).read_text(encoding="utf-8"))
        if not is_there:
            missing.append((file, name))
    assert rows_under(heading)
    assert missing == []
