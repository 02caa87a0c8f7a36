"""`graph.compile`: a graph that makes a program for each set of input sizes that it meets."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from opkit.core.devices import CPU
from opkit.core.locks import new_lock
from opkit.core.tensor import Tensor
from opkit.graph.compiler.caller import needs_dispatcher
from opkit.graph.compiler.folding import Folds
from opkit.graph.compiler.program import Program
from opkit.graph.compiler.rewriting import copied, is_a, overriding
from opkit.graph.inputs import checked_inputs
from opkit.graph.ir import Graph
from opkit.graph.nodes import CONSTANT, Node
from opkit.graph.running import blaming, check_runnable, run_nodes
from opkit.kernels.libraries import current_library

_MOST_PROGRAMS = 16


class Compiled:
    """Call it with the inputs that `graph.run` takes. Several threads may do so at once."""

    def __init__(self, graph: Graph) -> None:
        check_runnable(graph)
        self._graph = copied(graph)
        self._folds = Folds(self._graph)
        constants = (node.attributes["value"] for node in graph.nodes if is_a(node, CONSTANT))
        self._checks = {constant.check for constant in constants if constant.check}
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()  # the latest used is last
        self._overriding: dict[frozenset[str], Compiled] = {}  # by the defaults that are fed
        self._lock = new_lock()

    def __call__(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The outputs, in order. They share memory with nothing, so the next call spares them."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._graph.pulls):
            return self._taking(inputs)(inputs)
        for check in self._checks:
            check()
        if needs_dispatcher([*given.values()]):
            return run_nodes(self._graph, given, CPU.name)
        given = _on_cpu(given)
        return self._program(given)._run(given)

    def program(self, inputs: Mapping[str, Any]) -> Program:
        """The program that a call with these inputs runs. Nothing is run."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._graph.pulls):
            return self._taking(inputs).program(inputs)
        return self._program(_on_cpu(given))

    def _taking(self, inputs: Mapping[str, Any]) -> "Compiled":
        """Programs fold the defaults, so those that are overridden call for other programs."""
        names = frozenset(inputs.keys() & self._graph._signature.defaults.keys())
        if names not in self._overriding:
            self._overriding[names] = Compiled(overriding(self._graph, names))
        return self._overriding[names]

    def _program(self, given: Mapping[Node, Tensor]) -> Program:
        key = current_library(), *[tensor.descriptor.key for tensor in given.values()]
        program = self._programs.get(key)
        if program is None or not program._is_current():
            with self._lock:
                program = self._make(key, given)
        with suppress(KeyError):  # another thread has just evicted it
            self._programs.move_to_end(key)
        return program

    def _make(self, key: Hashable, given: Mapping[Node, Tensor]) -> Program:
        if not all(program._is_current() for program in list(self._programs.values())):
            self._programs.clear()
            self._folds = Folds(self._graph)
        if (program := self._programs.get(key)) is None:
            descriptors = {pull: tensor.descriptor for pull, tensor in given.items()}
            program = self._programs[key] = Program(self._graph, descriptors, self._folds)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        return program

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._graph,)

    def __repr__(self) -> str:
        programs = list(self._programs.values())
        if not programs:
            return "compiled graph, with no program yet: the first call makes one for its sizes"
        count = f"{len(programs)} programs; the latest is the" if programs[1:] else "one"
        return f"compiled graph, with {count} {programs[-1]}"


def _on_cpu(given: dict[Node, Tensor]) -> dict[Node, Tensor]:
    for pull, tensor in given.items():
        if tensor.storage.device is not CPU:
            with blaming(pull):
                given[pull] = tensor.to(device=CPU.name)
    return given


def compile(graph: Graph) -> Compiled:
    """A function that gives what `run` gives on the CPU, after folding, fusion and memory planning.

    The work is done at the first call with each set of input sizes. Later changes to `graph` do not
    reach it.
    """
    return Compiled(graph)
