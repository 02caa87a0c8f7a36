"""Course folders as learners leave them."""

import tarfile
from pathlib import Path

import nbformat

from opkit import course
from opkit.course import notebooks

# What the first release's `opkit lab` copied, with only the text of each output.
VERSION_1 = Path(__file__).parents[1] / "course" / "version_1.tar.xz"


def version_1_folder(folder, pattern="*"):
    folder.mkdir(exist_ok=True)
    with tarfile.open(VERSION_1) as archive:
        for member in archive:
            if Path(member.name).match(pattern):
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def read(file):
    return nbformat.read(file, as_version=4)


def lesson_file(number):
    return notebooks.find(str(number))


def stub_of(notebook, name):
    (cell,) = [c for c in notebook.cells if c.cell_type == "code" and f"check({name})" in c.source]
    return cell


def solution(number, name):
    return f"{course.lesson(number).solution(name).code}\n\n\nlesson.check({name})"


def verdict(name, status="solved"):
    """An output as the first release saved it."""
    text = f"Exercise {name}: {status}."
    return nbformat.v4.new_output("execute_result", {"text/plain": text}, execution_count=1)


def write(file, *cells):
    """Each cell is a text of code, or a cell."""
    cells = [nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells]
    file.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file)
    return file
