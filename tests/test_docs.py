"""The manual's examples run, and its links and commands are real."""

import doctest
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "python":
            exec(compile("\n" * line + block[2], str(page), "exec"), names)
        else:
            examples = doctest.DocTestParser().get_doctest(block[2], {}, page.name, str(page), line)
            examples.globs = names
            runner.run(examples, clear_globs=False)
    return runner.failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    # In a process of its own, since an example may leave a library open.
    command = [sys.executable, "-W", "error", __file__, str(page)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(text, page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose)
    return [link for link in links if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert broken_links(page.read_text(encoding="utf-8"), page) == []


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_lesson_links_only_to_what_is_copied_with_it(file):
    cells = json.loads(file.read_bytes())["cells"]
    prose = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    assert broken_links(prose, file) == []
    assert "](../" not in prose


def test_a_missing_page_or_heading_is_a_broken_link():
    text = "[a](docs/cpu.md#threads) [b](docs/cpu.md#strings) [c](docs/cpus.md) [d](#nowhere)"
    assert broken_links(text, PAGES[0]) == ["docs/cpu.md#strings", "docs/cpus.md", "#nowhere"]


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = PAGES[0].read_text(encoding="utf-8")
    links = [f"({page.relative_to(ROOT).as_posix()})" for page in PAGES[1:]]
    assert [link for link in links if link not in readme] == []
    (command,) = [line for line in readme.splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8")


def test_the_workflow_runs_the_readmes_commands_on_each_system():
    readme = PAGES[0].read_text(encoding="utf-8")
    jobs = yaml.safe_load((ROOT / ".github/workflows/readme.yml").read_bytes())["jobs"]
    found = {}
    for job, shell in (("posix", "sh"), ("windows", "powershell")):
        lab, tests = found[job] = re.findall(rf"^```{shell}\n(.* -m venv .*)\n```", readme, re.M)
        first, _, last = [step["run"] for step in jobs[job]["steps"] if "run" in step]
        assert (first, last) == (f"{lab} --copy-only", tests)
    for posix, windows in zip(found["posix"], found["windows"], strict=True):
        translated = posix.replace("python3", "py").replace(" && ", "; ")
        assert windows == translated.replace("/bin/", "\\Scripts\\")
    systems = [*jobs["posix"]["strategy"]["matrix"]["os"], jobs["windows"]["runs-on"]]
    assert systems == ["ubuntu-latest", "macos-latest", "windows-latest"]


def test_the_table_of_operators_is_what_the_registry_gives():
    page = runpy.run_path(str(ROOT / "docs" / "operators.py"))["page"]()
    saved = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
    assert saved == page, "run: python docs/operators.py"


def test_every_onnx_operator_is_listed():
    from opkit.graph.onnx.table import FUNCTIONS  # the examples must import for themselves

    listed = set(
        re.findall(r"\w+(?:\.\w+)*", (ROOT / "docs" / "onnx.md").read_text(encoding="utf-8"))
    )
    assert {name.removeprefix("com.microsoft.") for name in FUNCTIONS} - listed == set()


if __name__ == "__main__":
    sys.exit(run_examples(Path(sys.argv[1])))
