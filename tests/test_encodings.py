"""Text is never read or written in the system's own encoding, which on Windows is not UTF-8.

ruff checks this too, but only where it can tell that an object is a path.
"""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLACES = {"read_text": 0, "write_text": 1}  # where the encoding is among the arguments


def lacks_encoding(call):
    name, keywords = getattr(call.func, "attr", None), {word.arg for word in call.keywords}
    if "encoding" in keywords:
        return False
    if name in PLACES:
        return len(call.args) <= PLACES[name]
    if name == "open" and not call.args:
        return True
    if name == "open" and isinstance(mode := call.args[0], ast.Constant):
        return "b" not in mode.value
    return "text" in keywords and ast.unparse(call.func).startswith("subprocess.")


def faults(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if lacks_encoding(call)]


def test_every_text_file_and_pipe_names_its_encoding():
    files = [file for top in ("opkit", "docs", "benchmarks") for file in (ROOT / top).rglob("*.py")]
    assert [f"{file}:{line}" for file in files for line in faults(file.read_bytes())] == []


def test_each_way_to_leave_it_out_is_found():
    wrong = ["f.read_text()", "f.write_text(t)", "f.open()", "f.open('w')"]
    wrong.append("subprocess.run(words, text=True)")
    right = ["f.read_text('utf-8')", "f.write_text(t, encoding='utf-8')", "f.open('rb')"]
    assert faults("\n".join(wrong + right)) == [1, 2, 3, 4, 5]
