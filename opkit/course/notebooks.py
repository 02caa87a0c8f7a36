"""Where the lessons are, and running them afresh so that their saved outputs are today's."""

import hashlib
import importlib
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkit.core.errors import InvalidValueError

if TYPE_CHECKING:
    from nbformat import NotebookNode

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
_WIDGET = "application/vnd.jupyter.widget-view+json"
_CELL_SECONDS = 120


def folder() -> Path:
    """The folder of lessons: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    inside = package / "notebooks"
    return inside if inside.is_dir() else package.parent / "notebooks"


def lessons() -> list[Path]:
    """The lessons' notebooks, in order."""
    return sorted(folder().glob("*.ipynb"))


def cell_id(text: str, occurrence: int) -> str:
    """The id of a lesson's cell. `occurrence` counts the cells with this text, from 1.

    Learners' copies hold these ids, and cells.py depends on them, so the formula must not change.
    """
    return hashlib.sha256(f"{occurrence} {text}".encode(errors="surrogatepass")).hexdigest()[:8]


def find(name: str) -> Path:
    """The notebook at this path, or else the lesson with this number."""
    if Path(name).suffix == ".ipynb" and Path(name).is_file():
        return Path(name)
    for file in lessons():
        if name in (file.name, file.stem) or file.name.startswith(f"{name.zfill(2)}_"):
            return file
    raise InvalidValueError(f"{name!r} is neither a notebook nor the number of a lesson.")


def refresh(file: Path) -> bool:
    """Run a notebook in this Python, and save it. Says whether that changed the file.

    If a cell fails, the file stays as it was.
    """
    nbformat: Any = importlib.import_module("nbformat")
    try:
        notebook = nbformat.reads(file.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InvalidValueError(f"{file.name} is not a readable notebook: {error}") from None
    # A socket's path has at most 104 bytes on macOS, and TMPDIR may be of any length.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.name == "posix" else None) as sockets:
        _execute(notebook, file, Path(sockets))
    _normalize(notebook)
    text = (nbformat.writes(nbformat.from_dict(notebook)) + "\n").encode()
    if text == file.read_bytes():
        return False
    save(file, text)
    return True


def save(file: Path, data: bytes) -> None:
    """Write a file in one step. If that fails, as on Windows while it is open, it stays."""
    file = file.resolve()
    draft = file.with_name(f".{file.name}.new")
    try:
        draft.write_bytes(data)
        if os.name == "posix" and file.exists():  # on Windows, read-only would pin the draft
            shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _execute(notebook: "NotebookNode", file: Path, sockets: Path) -> None:
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

    importlib.import_module("matplotlib.font_manager")  # its first use ever prints a note
    # With no folders to search, "python3" can only mean this interpreter.
    kernels = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    if os.name == "posix":  # a socket file is private to its user, unlike a port
        kernels.transport, kernels.ip = "ipc", str(sockets / "kernel")
    client = NotebookClient(
        notebook,
        kernels,
        timeout=_CELL_SECONDS,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
    )
    try:
        client.execute(cwd=str(file.resolve().parent), cleanup_kc=True)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        raise InvalidValueError(f"{file.name} failed, and was left as it was.\n{error}") from None


def _normalize(notebook: "NotebookNode") -> None:
    """Remove whatever would differ from one run or machine to the next."""
    notebook.metadata, notebook.nbformat_minor = _METADATA, 5
    seen: Counter[str] = Counter()
    for cell in notebook.cells:
        seen[cell.source] += 1
        cell.id = cell_id(cell.source, seen[cell.source])
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(_WIDGET, None)
            if output.output_type == "error":  # a traceback holds this machine's paths
                output.traceback = [f"{output.ename}: {output.evalue}"]
