"""`graph.compile`. It makes a program for each set of input sizes, in these stages:

1. lower.py replaces each node by the aten calls that it makes.
2. simplify.py folds constants, and removes dead and repeated nodes.
3. fuse.py joins pointwise nodes into loops.
4. schedule.py lists each node's launches, which specialize.py gets from the operator's definition.
5. memory.py places the intermediate values and the scratch memory in one arena.
6. runtime.py runs the launches, in every call.
"""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.launch import Launch
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.errors import OpkitError
from opkit.core.locks import new_lock
from opkit.core.progress import slow
from opkit.core.tensor import Tensor
from opkit.graph.compiler.fuse import WORTH_COMPILING, fuse
from opkit.graph.compiler.lower import Lowering
from opkit.graph.compiler.memory import plan_arena
from opkit.graph.compiler.rewrites import REWRITES
from opkit.graph.compiler.runtime import Frame, Step, UnexpectedResult, load_steps
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.compiler.simplify import FoldCache, fold, merge, remove_dead
from opkit.graph.execution import (
    check_runnable,
    checked_inputs,
    default_dispatch_state,
    keep_state,
    needs_dispatcher,
)
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Executor, unshared
from opkit.graph.ir.nodes import CONSTANT, PULL, PUSH, Node, blame, is_a
from opkit.graph.ir.rewriter import copied, with_defaults_as_inputs
from opkit.graph.ir.shapes import static_descriptor
from opkit.graph.onnx.dialect import is_registered
from opkit.kernels import libraries
from opkit.kernels.libraries import current_library

_MOST_PROGRAMS = 16
_MOST_REASONS = 5


def compile(graph: Graph) -> "Compiled":
    """A function that gives what `run` gives on the CPU, after folding, fusion and memory planning.

    The work is done at the first call with each set of input sizes. Later changes to `graph` do not
    reach it.
    """
    return Compiled(graph)


class Compiled:
    """Call it with the inputs that `graph.run` takes. Several threads may do so at once."""

    def __init__(self, graph: Graph) -> None:
        check_runnable(graph)
        self._graph = copied(graph)
        self._graph.state = copy.deepcopy(graph.state)
        self._folds = FoldCache(self._graph)
        constants = (node.attributes["value"] for node in graph.nodes if is_a(node, CONSTANT))
        self._checks = {constant.check for constant in constants if constant.check}
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()  # the latest used is last
        self._variants: dict[frozenset[str], Compiled] = {}  # by the defaults that are fed
        self._lock = new_lock()

    @property
    def state(self) -> dict[str, Tensor]:
        """Its own copy of the graph's `state`, which each call advances."""
        return self._graph.state

    def __call__(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The outputs, in order. They share memory with nothing, so no later call changes them."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._graph._all_pulls):
            return self._variant(inputs)(inputs)
        for check in self._checks:  # each raises if its file of external weights has changed
            check()
        if needs_dispatcher([*given.values()]):
            return keep_state(self._graph, Executor(given, CPU.name).outputs(self._graph))
        given = _on_cpu(given)
        return keep_state(self._graph, self._program(given)._run(given))

    def program(self, inputs: Mapping[str, Any]) -> "Program":
        """The program that a call with these inputs runs. Nothing is run."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._graph._all_pulls):
            return self._variant(inputs).program(inputs)
        return self._program(_on_cpu(given))

    def _variant(self, inputs: Mapping[str, Any]) -> "Compiled":
        """Defaults are folded into a program, so overriding some takes other programs."""
        names = frozenset(inputs.keys() & self._graph._signature.defaults.keys())
        if names not in self._variants:
            self._variants[names] = Compiled(with_defaults_as_inputs(self._graph, names))
        return self._variants[names]

    def _program(self, given: Mapping[Node, Tensor]) -> "Program":
        key = current_library(), *[tensor.descriptor.key for tensor in given.values()]
        program = self._programs.get(key)
        if program is None or not program._is_current():
            with self._lock:
                program = self._make(key, given)
        with suppress(KeyError):  # another thread has just evicted it
            self._programs.move_to_end(key)
        return program

    def _make(self, key: Hashable, given: Mapping[Node, Tensor]) -> "Program":
        if not all(program._is_current() for program in list(self._programs.values())):
            self._programs.clear()
            self._folds = FoldCache(self._graph)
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
            with blame(pull):
                given[pull] = tensor.to(device=CPU.name)
    return given


class Program:
    """What `graph.compile` made for one set of input sizes. Its repr says what each pass did.

    `graph` is what runs, and `plan` is its memory plan. `kept` has the reason for each fallback
    node, by the name of its first output.
    """

    def __init__(
        self, source: Graph, inputs: Mapping[Node, TensorDescriptor], folds: FoldCache
    ) -> None:
        self._source = source
        self._inputs = {pull.name: descriptor for pull, descriptor in inputs.items()}
        self._counts = [("given", _calls(source))]
        with slow("compiling the graph") as advance, default_dispatch_state():
            lowering = Lowering(source, inputs)
            self._after("lower", lowering.graph)
            self._after("fold_constants", fold(self.graph, folds, advance))
            # A random node whose result is unused still advances the generator, as under `run`.
            effects = [node for node in self.graph.nodes if not is_pure(node)]
            self._after("remove_dead_nodes", remove_dead(self.graph, effects))
            self._after("merge_repeated_nodes", merge(self.graph))
            self._why_unfused = _why_no_loops(self.graph)
            if self._why_unfused is None:
                self._rewrite(folds, advance)
                self._after("fuse_pointwise", fuse(self.graph))
            self._scheduled = GraphSchedule(self.graph, self._inputs)
            self.plan, self._offsets = plan_arena(self._scheduled)
        reasons = {node.outputs[0].name: why for node, why in self._scheduled.fallbacks.items()}
        self.kept = {name: lowering.fallbacks.get(name, why) for name, why in reasons.items()}
        constants = (node for node in self.graph.nodes if is_a(node, CONSTANT))
        self._constants = {node.attributes["value"].tensor.storage for node in constants}
        self._registrations = [(op, op.declaration, [*op.kernels]) for op in lowering.operators]
        self._onnx_operators = lowering.onnx_operators
        self._steps: list[Step] | None = None  # nothing is compiled until the first run
        self._idle: list[Frame] = []
        self._why_node_by_node: str | None = None

    def _rewrite(self, folds: FoldCache, advance: Callable[[], None]) -> None:
        before = self.graph
        for name, rewrite in REWRITES.items():
            if (graph := rewrite(self.graph)) is not self.graph:
                self._after(name, graph)
        if self.graph is not before:
            folded = fold(self.graph, folds, advance)
            effects = [node for node in folded.nodes if not is_pure(node)]
            self._after("fold_constants", remove_dead(folded, effects))

    def _after(self, name: str, graph: Graph) -> None:
        self.graph = graph
        self._counts.append((name, _calls(graph)))

    @property
    def source(self) -> str:
        """The generated C++ of each distinct loop."""
        loops = {loop.source: node for node, loop in self._loops().items()}
        return "\n".join(f"// {node.op_name}\n{source}" for source, node in loops.items())

    @property
    def launches(self) -> list[Launch]:
        """All that a call launches, in order, apart from what the fallback nodes do."""
        return list(self._scheduled.schedule.launches)

    def _loops(self) -> dict[Node, LoopLaunch]:
        scheduled = self._scheduled
        return {node: loop for node in scheduled.launches if (loop := scheduled.loop_of(node))}

    def _is_current(self) -> bool:
        """Whether no operator in it has been redefined or given another kernel since."""
        return not is_registered(self._onnx_operators) and all(
            op.declaration is declaration and op.kernels == kernels
            for op, declaration, kernels in self._registrations
        )

    def _run(self, given: Mapping[Node, Tensor]) -> list[Tensor]:
        if self._why_node_by_node is None:
            try:
                return self._run_in_frame(given)
            except UnexpectedResult as error:
                self._why_node_by_node = str(error)
        return Executor(given, CPU.name).outputs(self._source)

    def _run_in_frame(self, given: Mapping[Node, Tensor]) -> list[Tensor]:
        if self._steps is None:
            with slow("compiling the kernels"):
                self._steps = load_steps(self._scheduled, self._offsets)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._scheduled, self._offsets, self.plan.nbytes)
        step = None
        try:
            for pull, tensor in zip(self.graph._all_pulls, given.values(), strict=True):
                frame.put(pull.outputs[0], tensor)
            with slow("running the graph", len(self._steps)) as advance:
                for step in self._steps:
                    frame.run(step)
                    advance()
            results = [frame.get(push.inputs[0]) for push in self.graph._all_pushes]
        except OpkitError as error:
            raise self._blamed(step.node, error) if step else error from None
        finally:
            frame.clear()
            self._idle.append(frame)
        inputs = {tensor.storage for tensor in given.values()}
        return unshared(results, inputs | self._constants.intersection(r.storage for r in results))

    def _blamed(self, step: Node, error: OpkitError) -> OpkitError:
        """The error as `run` words it: the node of the user's graph, and then the operator."""
        if step in self._scheduled.fallbacks:
            return step.blame(error)
        if not str(error).startswith(f"{step.op_name}: "):
            error.within(step.op_name)
        nodes = (node for node in self._source.nodes if not is_a(node, PULL, PUSH, CONSTANT))
        return next((node for node in nodes if node.name == step.name), step).blame(error)

    def __repr__(self) -> str:
        shapes = (f"{pull.name}: {pull.attributes['shape']}" for pull in self.graph.pulls)
        lines = [f"program for {', '.join(shapes) or 'no inputs'}"]
        if self._why_node_by_node:
            return f"{lines[0]}\n  runs node by node, since {self._why_node_by_node}"
        lines += [f"  {name:<22}{_counted(count, 'node'):>12}" for name, count in self._counts]
        scheduled, loops = self._scheduled, len(self._loops())
        kinds = (
            f"{_counted(loops, 'generated loop')}, "
            f"{_counted(len(scheduled.steps) - loops - len(self.kept), 'bound kernel')}, "
            f"{len(self.kept):,} through the dispatcher"
        )
        lines += [
            f"  {_counted(len(scheduled.steps), 'step')}: {kinds}",
            f"  {self.plan.summary()}",
        ]
        return "\n".join(lines + [f"  {note}" for note in self._notes()])

    def _notes(self) -> list[str]:
        notes = [f"nothing is fused: {self._why_unfused}"] if self._why_unfused else []
        if not self._why_unfused and not self._scheduled.is_optimized and self._scheduled.steps:
            notes.append(f"nothing is compiled: no planned step has {WORTH_COMPILING:,} elements")
        counts = Counter(self.kept.values())
        first = {why: name for name, why in reversed(self.kept.items())}
        for why, count in list(counts.items())[:_MOST_REASONS]:
            others = f" and {count - 1:,} more" * (count > 1)
            notes.append(f"{self.graph[first[why]].node.label}{others}: {why}")
        return notes


def _why_no_loops(graph: Graph) -> str | None:
    """Why fusion is skipped, if it is. Unfused, a chain's inner values can share the arena."""
    made = (static_descriptor(v.shape) for node in graph.nodes if node.inputs for v in node.outputs)
    is_large = any(each is not None and each.numel >= WORTH_COMPILING for each in made)
    if not is_large and libraries.current_library() == "auto":  # no need to look for a compiler
        return None
    library, why = libraries.choose(libraries.WORTH_COMPILING)
    return None if library == "optimized" else f"the kernels are portable ({why})"


def _calls(graph: Graph) -> int:
    return sum(not is_a(node, PULL, PUSH, CONSTANT) for node in graph.nodes)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
