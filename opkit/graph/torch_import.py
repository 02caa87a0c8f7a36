"""From a `torch.export` program to a graph. The operators have the same names and schemas."""

import operator
import warnings
from collections.abc import Container
from typing import Any

from opkit.core.creation import from_dlpack
from opkit.core.errors import ArgumentError, OpkitError, UnsupportedError
from opkit.dispatch.lookup import find_op
from opkit.graph import names
from opkit.graph.aten_dialect import NUMBER_OPS
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, as_value

_NUMBER_NAMES = {"_local_scalar_dense": "sym_item", "item": "sym_item"}


def from_torch(program: Any) -> Graph:
    """The graph of a `torch.export.export` result. Operators that opkit lacks are decomposed.

    Weights are copied. A dynamic length is named after the first input and axis that has it.
    """
    if not hasattr(program, "graph_signature"):
        raise ArgumentError(
            f"expected a torch.export.ExportedProgram, found {type(program).__name__}.\n"
            "Make one with torch.export.export(model, example_inputs)."
        )
    return _Importer(_decomposed(program)).graph


def _decomposed(program: Any) -> Any:
    """First into PyTorch's core operators, which also removes mutation, then further if need be."""
    from torch import _decomp, export

    usual: Any = export.default_decompositions()
    table = {op: rule for op, rule in usual.items() if not _can_keep(op)}
    tried = set(table)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of its own deprecations
        program = program.run_decompositions(table)
        while lacking := _lacking(program, _decomp.decomposition_table.keys() - tried):
            tried.add(lacking)
            wider = table | {lacking: _decomp.decomposition_table[lacking]}
            further = program.run_decompositions(wider)
            # Some end in `prims`, which are no nearer to running and are harder to recognise.
            if not any(_name(node.target).startswith("prims::") for node in further.graph.nodes):
                program, table = further, wider
    return program


def _lacking(program: Any, among: Container[Any]) -> Any:
    targets = (node.target for node in program.graph.nodes if node.target in among)
    return next((op for op in targets if not (_ours(op) or _number_op(op))), None)


def _can_keep(op: Any) -> bool:
    """Only opkit's own computations: PyTorch cannot keep an operator that may return a view."""
    ours = _ours(op)
    return bool(ours and not ours.schema.is_mutable and ours.table()["CPU"].source == "CPU")


def _ours(target: Any) -> Any:
    return find_op(target.name()) if hasattr(target, "_schema") else None


def _number_op(target: Any) -> str | None:
    name = getattr(target, "__name__", "").partition(".")[0]
    if hasattr(target, "_schema") and not name.startswith("sym_"):
        return _NUMBER_NAMES.get(name)
    name = f"sym_{name.removeprefix('_').removeprefix('sym_')}"
    return name if name in NUMBER_OPS else None


class _Importer:
    def __init__(self, program: Any) -> None:
        self.program = program
        self.graph = Graph()
        self.values: dict[Any, Any] = {}  # for each of PyTorch's nodes, a value or a tuple of them
        self.symbols: dict[str, str] = {}
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        needed = _needed(program.graph)
        for node in program.graph.nodes:
            try:
                if node.op == "placeholder":
                    self.values[node] = self._input(node, specs.get(node.name))
                elif node.op == "output":
                    self._outputs(node.args[0])
                elif node in needed:
                    self.values[node] = self._call(node)
            except OpkitError as error:
                raise error.within(f"node {node.name!r}") from None

    def _input(self, node: Any, spec: Any) -> Any:
        example = node.meta.get("val")
        if spec is not None and spec.kind.name != "USER_INPUT":
            stored: Any = {**self.program.state_dict, **self.program.constants}.get(spec.target)
            if not hasattr(stored, "detach"):
                raise UnsupportedError(f"opkit cannot hold a {spec.kind.name.lower()} input.")
            return as_value(self.graph.constant(from_dlpack(stored.detach().cpu()), node.name))
        if type(example).__name__ == "SymInt":
            given = self.graph.pull(node.name, "int64", ())
            return as_value(self.graph.add(ATEN, "sym_item", [given]))
        if not hasattr(example, "shape"):  # a Python value, which export has fixed
            return example
        dims = [self._dim(dim, f"{node.name}_{axis}") for axis, dim in enumerate(example.shape)]
        return as_value(self.graph.pull(node.name, str(example.dtype), dims))

    def _dim(self, dim: Any, name: str) -> int | str:
        text = str(dim)
        return (
            int(text) if text.isdecimal() else self.symbols.setdefault(text, names.identifier(name))
        )

    def _call(self, node: Any) -> Any:
        args, kwargs = self._argument(node.args), self._argument(node.kwargs)
        if node.target is operator.getitem:
            return args[0][args[1]]
        op = _number_op(node.target) or _ours(node.target) or _name(node.target)
        results = node.meta.get("val")
        is_many = isinstance(results, list | tuple)
        outputs = [f"{node.name}.{n}" for n in range(len(results))] if is_many else [node.name]
        added = self.graph.add(ATEN, op, args, attributes=kwargs, outputs=outputs, name=node.name)
        return added.outputs if is_many else as_value(added)

    def _argument(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.fx.Node):
            return self.values[value]
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, dict):
            return {name: self._argument(item) for name, item in value.items()}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value).removeprefix("torch.").removesuffix("_format")
        return "cpu" if isinstance(value, torch.device) else value

    def _outputs(self, results: Any) -> None:
        for spec, result in zip(self.program.graph_signature.output_specs, results, strict=True):
            if spec.kind.name != "USER_OUTPUT":
                raise UnsupportedError(
                    f"the program changes {spec.target!r}, but a graph's values never change.\n"
                    "Call model.eval() before exporting, and leave the inputs as they are."
                )
            if result is not None:
                value = (
                    self.values[result] if hasattr(result, "op") else self.graph.constant(result)
                )
                self.graph.push(as_value(value).name, value)


def _needed(graph: Any) -> set[Any]:
    """The nodes that feed an output. The others are checks of what export assumed."""
    needed = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _name(target: Any) -> str:
    return str(target.name() if callable(getattr(target, "name", None)) else target)
