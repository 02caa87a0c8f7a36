"""The outside of an exported program: its inputs, weights, outputs and state."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from opkit.core.errors import UnsupportedError
from opkit.graph.dialects.aten import add_check
from opkit.graph.dialects.torch_export.aliasing import Variable, add_call
from opkit.graph.dialects.torch_export.calls import has_no_elements, why_foreign, why_not_held
from opkit.graph.dialects.torch_export.guards import InputSizes
from opkit.graph.dialects.torch_export.translator import Translator, needs_views
from opkit.graph.ir.graph import Fixed, Graph, Signature
from opkit.graph.ir.nodes import ASSERT_EQUAL, CANONICAL, CONSTANT, PULL, Node, as_value, is_a
from opkit.graph.ir.rewriter import Rewriter

_UPDATES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


class Importer:
    """`graph` is the result. It is first built with every call, and then without the dead ones."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._draft = Graph()
        self._translator = Translator(self._draft, needs_views(program.graph_module))
        self._sizes = InputSizes(program)
        self._stored: dict[str, Any] = {**program.state_dict, **program.constants}
        self._fixed: dict[str, Fixed] = {}
        self._inputs: dict[str, Variable] = {}
        self._weights: dict[str, Variable] = {}  # by their names in the module
        self._tied: dict[Hashable, Variable] = {}  # by the memory that they show
        self._constants: dict[Variable, Node] = {}

        placeholders = program.graph.find_nodes(op="placeholder")
        specs = program.graph_signature.input_specs
        inputs = [self._input(*pair) for pair in zip(placeholders, specs, strict=True)]
        self._outputs(self._translator.run(program.graph_module, inputs))
        self._refuse_changed_inputs()
        self.graph = self._finished(self._state())
        self._check_repeated_examples()
        paths = self._translator.modules
        modules = {node.name: paths[node] for node in self._draft.nodes if node in paths}
        self.graph._signature = Signature(self._sizes.guards(), fixed=self._fixed, modules=modules)

    def _input(self, node: fx.Node, spec: InputSpec) -> object:
        example, name = node.meta.get("val"), node.name
        if spec.kind == InputKind.TOKEN:  # it only orders side effects
            return None
        if spec.kind != InputKind.USER_INPUT:
            return self._weight(str(spec.target), example, name)
        if isinstance(example, torch.SymInt):
            self._sizes.add_number(name, example)
            given = self._draft.pull(name, "int64", ())
            return Variable(add_call(self._draft, "sym_item", given), example)
        if not isinstance(example, torch.Tensor):  # a Python value, which export has fixed
            self._fixed[name] = Fixed(f"export has fixed it at {example!r}.", example)
            return example
        why = why_foreign([example])
        dims = [self._sizes.add_length(name, *axis) for axis in enumerate(example.shape)]
        pull = self._draft.pull(name, None if why else str(example.dtype), dims)
        found = Variable(as_value(pull), example)
        if why:
            found = self._translator.unknown("input", found, example, name, why)
        self._inputs[name] = found
        return found

    def _weight(self, target: str, example: object, name: str) -> object:
        """One tensor under two names, as tied weights are, is one variable."""
        stored = self._stored.get(target)
        if not isinstance(stored, torch.Tensor):
            why = f"opkit cannot hold {target!r}, which is not a tensor."
            return self._translator.unknown("constant", [], None, name, why)
        key = _memory(stored) and (stored.data_ptr(), stored.dtype, stored.shape, stored.stride())
        if not key or key not in self._tied:
            self._tied[key] = found = self._translator.constant(stored, example, name)
            self._constants[found] = found.read().node
        self._weights[target] = self._tied[key]
        return self._tied[key]

    def _outputs(self, results: list[Any]) -> None:
        """A program that was decomposed already returns its updates, instead of writing."""
        pairs = list(zip(self._program.graph_signature.output_specs, results, strict=True))
        values = [each.read() if isinstance(each, Variable) else each for each in results]
        for (spec, result), value in zip(pairs, values, strict=True):
            if spec.kind in _UPDATES:
                is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
                written = self._inputs if is_input else self._weights
                written[str(spec.target)].write(self._draft, value)
            elif spec.kind != OutputKind.TOKEN and result is not None:
                if not isinstance(result, Variable):
                    value = self._literal(result)
                self._draft.push(value.name, value)

    def _literal(self, result: object) -> Any:
        if isinstance(result, int | float):
            return as_value(self._draft.constant(result))
        why = f"the program returns {result!r}, but a graph's outputs are tensors."
        return self._translator.unknown("constant", [], None, "constant", why).read()

    def _refuse_changed_inputs(self) -> None:
        for name in (
            name for name, each in self._inputs.items() if each.writes or each.is_reshaped
        ):
            raise UnsupportedError(
                f"the program changes {name!r}, but a graph never changes its inputs.\n"
                "Change a clone of it and return that, or make it a buffer of the module."
            )

    def _state(self) -> dict[str, Variable]:
        """The buffers that the program writes to."""
        state: dict[str, Variable] = {}
        for name, buffer in self._weights.items():
            if buffer.is_reshaped:
                raise UnsupportedError(f"the program changes the shape of {name!r} in place.")
            if buffer.writes and buffer not in state.values():
                state[name] = buffer
        memory = {name: _memory(self._stored[name]) for name in self._weights if state}
        for name, buffer in state.items():
            for other, weight in self._weights.items():
                if weight is not buffer and _overlap(memory[name], memory[other]):
                    raise UnsupportedError(
                        f"the program changes {name!r}, which shares memory with {other!r}.\n"
                        "Give each its own memory, with clone()."
                    )
        return state

    def _finished(self, state: dict[str, Variable]) -> Graph:
        """Without the dead nodes, and with a pull and a push for each buffer that is updated."""
        draft, names = self._draft, {self._constants[each]: name for name, each in state.items()}
        updates = {name: each.read() for name, each in state.items()}
        constants = (node for node in self._constants.values() if is_a(node, CONSTANT))
        roots = [*draft.pulls, *draft.pushes, *constants, *(v.node for v in updates.values())]
        nodes, rewriter = self._translator.live_nodes(roots), Rewriter(draft)
        graph = rewriter.graph
        for node in nodes:
            if node in names and is_a(node, CONSTANT):
                initial = node.attributes["value"]
                shape = {"shape": initial.shape}
                pull = rewriter.replace(node.outputs, CANONICAL, PULL, [], shape, node.name)
                graph._state_pulls[pull], graph.state[names[node]] = names[node], initial.tensor
            else:
                rewriter.copy(node)
        for name, value in updates.items():
            graph._push_state(name, rewriter.new[value])
        return graph

    def _check_repeated_examples(self) -> None:
        """Given one tensor as the example for two inputs, export reads one of them for both."""
        graph, specs = self.graph, self._program.graph_signature.input_specs
        inputs = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
        examples = pytree.tree_leaves(self._program.example_inputs)
        used = {value.name for node in graph.nodes for value in node.inputs}
        alike: dict[int, list[str]] = {}
        for name, example in zip(inputs, examples, strict=False):
            if name in self._inputs and isinstance(example, torch.Tensor):
                alike.setdefault(id(example), []).append(name)
        for group in alike.values():
            read = next((name for name in group if name in used), None)
            for name in (name for name in group if read and name not in used):
                message = f"{name!r} must equal {read!r}, as export had one example for both."
                add_check(graph, ASSERT_EQUAL, [graph[name], graph[str(read)]], message)


def _memory(weight: torch.Tensor) -> range:
    """The addresses from its first element to its last. Empty if it has none to be read."""
    if why_not_held(weight) or has_no_elements(weight) or not weight.numel():
        return range(0)
    last = sum((n - 1) * step for n, step in zip(weight.shape, weight.stride(), strict=True))
    return range(weight.data_ptr(), weight.data_ptr() + (last + 1) * weight.element_size())


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
