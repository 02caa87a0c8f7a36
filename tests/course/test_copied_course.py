"""The course as a learner has it: copied, offline, on other cores, in any order, twice over."""

import os
import subprocess
import sys

import nbformat
import pytest

from opkit.course.exercises import numbers

pytestmark = pytest.mark.slow

OFFLINE = """
def _refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit("a lesson must run offline")

__import__("sys").addaudithook(_refuse)
"""


def make_it_run_twice_offline(file):
    notebook = nbformat.read(file, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    again = [nbformat.from_dict(cell | {"id": f"again-{cell.id}"}) for cell in code]
    notebook.cells = [nbformat.v4.new_code_cell(OFFLINE, execution_count=0), *code, *again]
    nbformat.write(notebook, file)
    return len(notebook.cells)


def test_every_saved_output_holds(tmp_path, pytestconfig):
    subprocess.run([sys.executable, "-m", "opkit", "lab", tmp_path, "--copy-only"], check=True)
    files = sorted(tmp_path.glob("*.ipynb"), reverse=True)
    assert len(files) == len(numbers())
    cells = sum(map(make_it_run_twice_offline, files))
    env = os.environ | {"OPKIT_NUM_THREADS": str(os.cpu_count() + 3), "OPENBLAS_NUM_THREADS": "1"}
    options = ["-c", pytestconfig.inipath, "-p", "no:cacheprovider", "--nbval-current-env"]
    command = [sys.executable, "-m", "pytest", "--nbval", *options, *files]
    done = subprocess.run(
        command, capture_output=True, text=True, env=env, cwd=pytestconfig.rootpath
    )
    assert f" {cells} passed" in done.stdout, done.stdout[-6000:]
    assert done.returncode == 0
