"""`graph.compile`. It makes one program for all input sizes, in these stages:

1. symbols.py gives the inputs' lengths symbols. From here on a length is an expression.
2. lower.py replaces each node by the aten calls that it makes.
3. simplify.py folds constants, and removes dead and repeated nodes.
4. rewrites/ puts fused operators in place of patterns, and fuse.py makes loops of pointwise nodes.
5. schedule.py lists each node's launches, which specialize.py gets from the operator's definition.
6. memory.py places the intermediate values and the scratch memory in one arena.

segment.py takes a graph through them. In every call, formulas.py evaluates the expressions and
runtime.py runs the launches.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.launch import Launch
from opkit.core.cache import BoundedCache
from opkit.core.devices import CPU, META, Device, as_device
from opkit.core.errors import DeviceError
from opkit.core.locks import cached_property
from opkit.core.shape_env import recording
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.core.text import listed
from opkit.graph.compiler.fuse import WORTH_COMPILING
from opkit.graph.compiler.lower import Lowering, Source
from opkit.graph.compiler.memory import MemoryPlan
from opkit.graph.compiler.runtime import Arena, Binding, UnexpectedResult
from opkit.graph.compiler.segment import Entry, Segment, Shared, count_calls, optimized
from opkit.graph.execution import (
    check_runnable,
    checked_inputs,
    default_dispatch_state,
    keep_state,
    needs_dispatcher,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Executor, unshared
from opkit.graph.ir.nodes import CONSTANT, Node, Value, blame, is_a
from opkit.graph.ir.rewriter import copied, with_defaults_as_inputs, with_lengths
from opkit.graph.ir.shapes import TensorShape
from opkit.kernels.libraries import current_library

_MOST_PROGRAMS = 16
_MOST_SHOWN = 5  # reasons, guards and operators


def compile(graph: Graph, device: str = "cpu") -> "Compiled":
    """A function that gives what `run` gives on `device`, folded, fused and in one arena.

    The work is done at the first call, and serves other input sizes too. Later changes to `graph`
    do not reach it.
    """
    return Compiled(graph, device)


class Compiled:
    """Call it with the inputs that `graph.run` takes. Several threads may do so at once."""

    def __init__(self, graph: Graph, device: str = "cpu") -> None:
        check_runnable(graph)
        self._device = as_device(device)
        if self._device is META:
            raise DeviceError("'meta' has no kernels to compile. For shapes, use graph.infer.")
        self._graph = copied(graph)
        self._graph.state = copy.deepcopy(graph.state)
        self._source = Source(self._graph)
        constants = (node.attributes["value"] for node in graph.nodes if is_a(node, CONSTANT))
        self._checks = {constant.check for constant in constants if constant.check}
        self._entries: dict[str, Entry] = {}  # by the kernel library
        self._variants: dict[frozenset[str], Compiled] = {}  # by the defaults that are fed
        self._programs: BoundedCache[Program] = BoundedCache(_MOST_PROGRAMS)  # those asked for
        self._why_node_by_node: dict[Segment, str] = {}
        self._latest: tuple[Entry, Segment, Binding] | None = None

    @property
    def state(self) -> dict[str, Tensor]:
        """Its own copy of the graph's `state`, which each call advances."""
        return self._graph.state

    def __call__(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The outputs, in order. They share memory with nothing, so no later call changes them."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._source.start.unmeasured):
            return self._variant(inputs)(inputs)
        for check in self._checks:  # each raises if its file of external weights has changed
            check()
        if not needs_dispatcher([*given.values()]):
            tensors = _on(self._device, given)
            entry, segment, binding = self._find(tensors)
            if segment not in self._why_node_by_node:
                try:
                    return keep_state(
                        self._graph, run_segments(entry.shared, segment, binding, tensors)
                    )
                except UnexpectedResult as error:
                    self._why_node_by_node[segment] = str(error)
        return keep_state(self._graph, Executor(given, self._device.name).outputs(self._graph))

    def program(self, inputs: Mapping[str, Any]) -> "Program":
        """The program that a call with these inputs runs, at their sizes. Nothing is run."""
        given = checked_inputs(self._graph, inputs)
        if len(given) > len(self._source.start.unmeasured):
            return self._variant(inputs).program(inputs)
        return self._program(*self._find(_on(self._device, given)))

    def _program(self, entry: Entry, segment: Segment, binding: Binding) -> "Program":
        return self._programs.get(binding) or self._programs.add(
            binding, Program(entry.shared, segment, binding, self._why_node_by_node)
        )

    def _variant(self, inputs: Mapping[str, Any]) -> "Compiled":
        """Defaults are folded into a program, so overriding some takes other programs."""
        names = frozenset(inputs.keys() & self._graph._signature.defaults.keys())
        if names not in self._variants:
            graph = with_defaults_as_inputs(self._graph, names)
            self._variants[names] = Compiled(graph, self._device.name)
        return self._variants[names]

    def _find(self, tensors: Mapping[Value, Tensor]) -> tuple[Entry, Segment, Binding]:
        library = current_library()
        entry = self._entries.get(library)
        if entry is None or not entry.shared.is_current():
            shared = Shared(self._source, self._device)
            entry = self._entries[library] = Entry(shared, self._source.start)
        found = self._latest = entry, *entry.find(tensors, {})
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._graph, str(self._device.name))

    def __repr__(self) -> str:
        if self._latest is None:
            return "compiled graph, with no program yet: the first call makes one"
        count = sum(len(entry.segments) for entry in self._entries.values())
        amount = f"{count} programs; the latest is the" if count > 1 else "one"
        return f"compiled graph, with {amount} {self._program(*self._latest)}"


def _on(device: Device, given: Mapping[Node, Tensor]) -> dict[Value, Tensor]:
    tensors = {}
    for pull, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.storage.device is not device:
            with blame(pull), default_dispatch_state():
                tensor = tensor.to(device=device.name)
        tensors[pull.outputs[0]] = tensor
    return tensors


def run_segments(
    shared: Shared,
    segment: Segment,
    binding: Binding,
    tensors: dict[Value, Tensor],
    run: Callable[..., tuple[list[Tensor], set[Storage]]] = Segment.run,
) -> list[Tensor]:
    """Run one segment after another. `tensors` holds the values that pass between them."""
    borrowed = {tensor.storage for tensor in tensors.values() if isinstance(tensor, Tensor)}
    try:
        arena = shared.arenas.pop()
    except IndexError:
        arena = Arena(shared.device)
    try:
        while True:
            results, constants = run(segment, binding, arena, tensors)
            borrowed |= _among(constants, results)
            if segment.next is None:
                return unshared(results, borrowed)
            tensors.update(zip(segment.outputs, results, strict=True))
            for value in segment.next.cut.dead:
                del tensors[value]
            segment, binding = segment.next.find(tensors, binding.sizes)
    finally:
        shared.arenas.append(arena)


def _among(storages: set[Storage], results: list[Tensor]) -> set[Storage]:
    return storages.intersection([each.storage for each in results if isinstance(each, Tensor)])


class Program:
    """What `graph.compile` made, seen at one set of input sizes. Its repr says what each pass did.

    Where a shape depends on data, the later segments appear once a call has compiled them.
    """

    def __init__(
        self, shared: Shared, first: Segment, binding: Binding, node_by_node: Mapping[Segment, str]
    ) -> None:
        self._shared, self._first, self._binding = shared, first, binding
        self._node_by_node = node_by_node

    @cached_property
    def graph(self) -> Graph:
        """The graph after all passes, with numbers for lengths. `graph.run` takes it."""
        first, number = self._first, self._binding.number
        if first.next is None:
            return with_lengths(first.scheduled.graph, number)
        source = self._shared.source
        inputs = {value: self._binding.descriptor(each) for value, each in first.measured.items()}
        with default_dispatch_state():
            lowered = Lowering(source, source.start, first.given | inputs, splits=False).graph
            return optimized(lowered, self._shared, lambda: None)[0]

    @cached_property
    def plan(self) -> MemoryPlan:
        """The memory plan, up to the first shape that depends on data."""
        return self._first.layout.plan(self._binding.number)

    @property
    def kept(self) -> dict[str, str]:
        """The reason for each fallback node, by the name of its first output."""
        return {name: why for segment, _ in self._segments() for name, why in segment.kept.items()}

    @property
    def source(self) -> str:
        """The generated C++ of each distinct loop."""
        sources: dict[str, Node] = {}
        for segment, _ in self._segments():
            with recording(segment.shape_env):
                sources |= {loop.source: node for node, loop in _loops(segment).items()}
        return "\n".join(f"// {node.op_name}\n{source}" for source, node in sources.items())

    @property
    def launches(self) -> list[Launch]:
        """All that a call launches, in order, apart from what the fallback nodes do."""
        return [each for segment, at in self._segments() for each in segment.launches(at)]

    def _segments(self) -> Iterator[tuple[Segment, Binding]]:
        """Of the later ones, those that ran last."""
        found: tuple[Segment, Binding] | None = self._first, self._binding
        while found is not None:
            yield found
            found = found[0].next.latest if found[0].next else None

    def __repr__(self) -> str:
        first, pulls = self._first, self._shared.source.graph.pulls
        bound = {value: self._binding.descriptor(each) for value, each in first.measured.items()}
        given = first.given | {value: TensorShape(d.lens, d.dtype) for value, d in bound.items()}
        shapes = (f"{pull.name}: {given[pull.outputs[0]]}" for pull in pulls)
        lines = [f"program for {', '.join(shapes) or 'no inputs'}"]
        if first in self._node_by_node:
            return f"{lines[0]}\n  runs node by node, since {self._node_by_node[first]}"
        segments = [segment for segment, _ in self._segments()]
        totals = [("given", count_calls(self._shared.source.graph)), *first.counts]
        lines += [f"  {name:<22}{_counted(count, 'node'):>12}" for name, count in totals]
        lines += [f"  {line}" for line in (_kinds(segments), self.plan.summary())]
        return "\n".join(lines + [f"  {note}" for note in self._notes(segments)])

    def _notes(self, segments: list[Segment]) -> Iterator[str]:
        first, last = segments[0], segments[-1]
        if guards := first.shape_env.conditions:
            yield f"it serves all sizes with {_listed(list(map(str, guards)))}"
        deferred = dict.fromkeys(node.op_name for each in segments for node in _deferred(each))
        if first.why_unfused:
            yield f"nothing is fused: {first.why_unfused}"
        elif deferred and any(each.scheduled.is_optimized for each in segments):
            yield f"Python issues the launches of {_listed([*deferred])}"
        elif deferred and self._shared.device is CPU:
            yield f"nothing is compiled: no planned step has {WORTH_COMPILING:,} elements"
        if segments[1:]:
            yield (
                f"it is split into {len(segments)} segments where shapes depend on data; the nodes "
                "and the arena are the first one's"
            )
        if last.next is not None:
            yield "the rest is compiled once a call has given the shapes that depend on data"
        yield from _reasons(segments)


def _kinds(segments: list[Segment]) -> str:
    schedules = [segment.scheduled for segment in segments]
    steps = sum(len(each.steps) for each in schedules)
    loops = sum(each.is_one_loop(node) for each in schedules for node in each.steps)
    fallbacks = sum(len(each.fallbacks) for each in schedules)
    return (
        f"{_counted(steps, 'step')}: {_counted(loops, 'generated loop')}, "
        f"{_counted(steps - loops - fallbacks, 'bound kernel')}, "
        f"{fallbacks:,} through the dispatcher"
    )


def _reasons(segments: list[Segment]) -> Iterator[str]:
    nodes: dict[str, list[Node]] = {}
    for segment in segments:
        for name, why in segment.kept.items():
            nodes.setdefault(why, []).append(segment.scheduled.graph[name].node)
    for why, (first, *others) in list(nodes.items())[:_MOST_SHOWN]:
        yield f"{first.label}{f' and {len(others):,} more' * bool(others)}: {why}"


def _loops(segment: Segment) -> dict[Node, LoopLaunch]:
    scheduled = segment.scheduled
    return {node: loop for node in scheduled.launches if (loop := scheduled.loop_of(node))}


def _deferred(segment: Segment) -> list[Node]:
    return [node for node in segment.scheduled.planned if node not in segment.scheduled.launches]


def _listed(items: list[str]) -> str:
    return listed(items, _MOST_SHOWN)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
