"""`from_pte`, and the graph that it returns."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from opkit.core.errors import ArgumentError, OpkitError
from opkit.graph.compiler.memory import MemoryPlan
from opkit.graph.inputs import set_input_shapes
from opkit.graph.ir.graph import Graph, Signature
from opkit.graph.pte.files import ProgramFile, reporting_damage, with_external_data
from opkit.graph.pte.method import Method
from opkit.graph.pte.plan import file_plan
from opkit.graph.pte.sizes import settle_lengths
from opkit.graph.pte.translator import Translator

_DEFAULT_DATA = "_default_external_constant.ptd"  # where ExecuTorch saves weights unless told


class PteGraph(Graph):
    """One method of an ExecuTorch program, with what else its file says about it.

    `plan` is the file's memory plan, which is for inputs of the shapes in `bounds`. `operators` has
    the kernel keys of each operator that the method calls. `methods` names all the file's methods.
    """

    methods: tuple[str, ...]
    operators: dict[str, tuple[str, ...]]
    bounds: dict[str, tuple[int, ...]]
    plan: MemoryPlan


def from_pte(
    path: str | os.PathLike[str],
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    method: str | None = None,
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
) -> PteGraph:
    """The graph of a method of a `.pte` file: "forward", or the only one, unless `method` says.

    `input_shapes` gives dynamic lengths names or numbers. `data` names the `.ptd` files that hold
    its weights, if they do not lie beside it.
    """
    if not isinstance(method, str | None):
        raise ArgumentError(f"'method' must be a name, found {type(method).__name__}.")
    file = _path(path)
    graph = PteGraph()
    with reporting_damage(file):
        program = ProgramFile(file)
        found = program.method(method)
        found = with_external_data(found, _data_files(file, found, data))
        try:
            translated = Translator(found, graph)
            guards = settle_lengths(graph, translated.bounds, translated.planned)
        except OpkitError as error:
            raise error.within(str(file)) from None
    graph._signature = Signature(guards, fixed=translated.fixed)
    graph.methods, graph.operators = tuple(program.methods), found.kernel_keys()
    graph.bounds = {name: spec.sizes for name, spec in translated.bounds.items()}
    graph.plan = file_plan(found, translated.names, translated.made, translated.state)
    set_input_shapes(graph, input_shapes or {})
    return graph


def _path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"expected the path of a file, found {type(given).__name__}.")
    return Path(given)


def _data_files(file: Path, method: Method, data: object) -> list[Path]:
    if data is not None:
        return [_path(each) for each in (data if isinstance(data, list | tuple) else [data])]
    if not any(spec.is_external for spec in method.tensors(*range(len(method.values))).values()):
        return []
    beside = (file.with_suffix(".ptd"), file.with_name(_DEFAULT_DATA))
    return [each for each in beside if each.is_file()][:1]
