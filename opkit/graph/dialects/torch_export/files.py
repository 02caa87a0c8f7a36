"""Reading the `.pt2` files that `torch.export.save` writes."""

import importlib.util
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.core.errors import GraphError, UnsupportedError
from opkit.graph.dialects.torch_export import from_torch
from opkit.graph.inputs import set_input_shapes
from opkit.graph.ir.graph import Graph

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def from_pt2(path: Path, input_shapes: Mapping[str, Sequence[int | str]]) -> Graph:
    graph = from_torch(read_program(path))
    set_input_shapes(graph, input_shapes)
    return graph


def read_program(path: Path) -> "ExportedProgram":
    """PyTorch unpickles parts of the file, which can run any code."""
    _check_archive(path)
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(f"only PyTorch can read {path}.\nInstall it: pip install torch")
    from torch.export.pt2_archive._package import load_pt2

    from opkit.graph.dialects.torch_export.decomposition import quiet

    try:
        with quiet(), path.open("rb") as file:
            programs = list(load_pt2(file).exported_programs.values())
    except Exception as error:  # unpickling runs the file's own code
        raise GraphError(f"PyTorch cannot load {path}: {_first_cause(error)}") from None
    if len(programs) != 1:
        raise GraphError(f"{path} must hold one exported program, but holds {len(programs)}.")
    return programs[0]


def _check_archive(path: Path) -> None:
    try:
        zipfile.ZipFile(path).close()
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}.") from None
    except zipfile.BadZipFile:
        raise GraphError(f"{path} is damaged, or is not from torch.export.save.") from None


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0] or type(error).__name__
