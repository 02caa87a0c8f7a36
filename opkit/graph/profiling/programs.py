"""Timing a compiled graph step by step, and finding the model's nodes that each step stands for."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from opkit.core.devices import CPU, META
from opkit.core.errors import DeviceError
from opkit.core.shape_env import recording
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor
from opkit.graph.compiler.fuse import Fused
from opkit.graph.compiler.program import Compiled, run_segments
from opkit.graph.compiler.runtime import Arena, Binding, Executable, Frame, Step
from opkit.graph.compiler.segment import Segment
from opkit.graph.execution import checked_inputs
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import Node, Value
from opkit.graph.profiling.counting import Counts, Meter, computes, notes_on, reads_elements
from opkit.graph.profiling.results import Profile, Row
from opkit.graph.profiling.timing import Stopwatch, time_graph

_PRODUCT = re.compile("conv|mm|matmul|linear|attention", re.IGNORECASE)


def time_program(compiled: Compiled, inputs: Mapping[str, object], repeats: int) -> Profile:
    if compiled._device is not CPU:
        raise DeviceError(
            f"graph.profile times the CPU, but this is compiled for {compiled._device.name!r}.\n"
            "For a GPU's counts, call it inside ok.cuda.profile()."
        )
    given = checked_inputs(compiled._graph, inputs)
    if len(given) > len(compiled._source.start.unmeasured):
        return time_program(compiled._variant(inputs), inputs, repeats)
    state = dict(compiled.state)
    try:
        compiled(inputs)  # which makes the program, and compiles its kernels
    finally:
        compiled.state.update(state)
    tensors = {pull.outputs[0]: tensor.to(device=CPU.name) for pull, tensor in given.items()}
    entry, segment, binding = compiled._find(tensors)
    if why := compiled._why_node_by_node.get(segment):
        found = time_graph(compiled._graph, inputs, repeats)
        return replace(found, notes=[f"it runs node by node, since {why}", *found.notes])
    runner = _Runner()
    for _ in range(1 + repeats):  # the first run counts, and is not timed
        run_segments(entry.shared, segment, binding, dict(tensors), runner.run)
    origins = _Origins(compiled._graph)
    rows = [row for frame in runner.frames.values() for row in frame.rows(origins)]
    counts = [each for frame in runner.frames.values() for each in frame.counts.values()]
    return Profile(rows, "compiled", notes_on(counts))


class _Runner:
    def __init__(self) -> None:
        self.frames: dict[Segment, _TimedFrame] = {}

    def run(
        self, segment: Segment, binding: Binding, arena: Arena, tensors: Mapping[Value, Tensor]
    ) -> tuple[list[Tensor], set[Storage]]:
        if segment not in self.frames:
            self.frames[segment] = _TimedFrame(segment)
        inputs = map(tensors.__getitem__, segment.inputs)
        return self.frames[segment].run(binding, arena, inputs, Node.blame, lambda: None), set()


class _StepByStep(Executable):
    """A call hands a whole row of steps to native code. Here each is handed over alone."""

    def _groups(self) -> list[list[Node]]:
        return [[node] for node in self.scheduled.steps]


class _TimedFrame(Frame):
    def __init__(self, segment: Segment) -> None:
        parts = segment.scheduled, segment.layout, segment.formulas
        with segment._shared.lock, recording(segment.shape_env):
            super().__init__(_StepByStep(*parts, upload=lambda constant: constant))
        self.counts: dict[Node, Counts] = {}
        self._stopwatch = Stopwatch()

    def _run_step(self, step: Step) -> None:
        if step.node not in self.counts:
            self.counts[step.node] = self._count(step.node)
            super()._run_step(step)
            return
        start = time.perf_counter()
        super()._run_step(step)
        self._stopwatch.stop(step.node, start)

    def _count(self, node: Node) -> Counts:
        """The work of a fallback node may depend on data, so it runs once more to be counted."""
        is_fallback = node in self._scheduled.fallbacks
        inputs = {value: self._get(value) for value in node.inputs}
        if not is_fallback:
            inputs = {value: _on_meta(tensor) for value, tensor in inputs.items()}
        with Meter(node, [*inputs.values()]) as meter:
            device = CPU if is_fallback else META
            results = evaluate(self._with_numbers(node), inputs.__getitem__, device.name)
        return meter.counts(results)

    def rows(self, origins: "_Origins") -> Iterator[Row]:
        scheduled = self._scheduled
        for node, covered in origins.of_steps(scheduled.graph, scheduled.steps).items():
            if node not in self._stopwatch.seconds:  # random data led to this segment only once
                continue
            launches = tuple(launch.name for launch in scheduled.launches.get(node, ()))
            row = self.counts[node].row(node, self._stopwatch.seconds[node])
            names = tuple(each.name for each in covered) or row.nodes
            yield row._replace(node=_main(node, covered).name, nodes=names, launches=launches)


def _on_meta(tensor: Tensor) -> Tensor:
    return Tensor(tensor.descriptor, allocate(META, tensor.storage.nbytes), tensor.offset, "static")


def _main(step: Node, covered: list[Node]) -> Node:
    """A step is named after the last node of its pattern, but a reader looks for the product."""
    products = (node for node in covered if _PRODUCT.search(node.op_name))
    return next(products, step) if _PRODUCT.search(step.op_name) else step


class _Origins:
    """Passes keep the names of nodes and values. So a step stands for the model's node of its name,
    and for the nodes before that one whose values are gone from the program."""

    def __init__(self, model: Graph) -> None:
        self._model = model
        self._places = {node: place for place, node in enumerate(model.nodes)}
        self._named: dict[str, list[Node]] = defaultdict(list)
        self._with_data = set(model._all_pulls)  # the others are folded, or arithmetic on shapes
        for node in filter(computes, model.nodes):
            self._named[node.name].append(node)
            if reads_elements(node) and any(v.node in self._with_data for v in node.inputs):
                self._with_data.add(node)

    def of_steps(self, program: Graph, steps: list[Node]) -> dict[Node, list[Node]]:
        own = {step: self._own(step) for step in steps}
        taken = {node for nodes in own.values() for node in nodes}
        for nodes in own.values():
            for node in nodes:  # the list grows meanwhile
                for source in (v.node for v in node.inputs if v.name not in program.values):
                    if source not in taken and source in self._with_data and computes(source):
                        taken.add(source)
                        nodes.append(source)
        return {step: sorted(nodes, key=self._places.__getitem__) for step, nodes in own.items()}

    def _own(self, step: Node) -> list[Node]:
        calls = step.op.calls if isinstance(step.op, Fused) else [step]
        values = (self._model.values.get(value.name) for call in calls for value in call.outputs)
        makers = [value.node for value in values if value and computes(value.node)]
        return list(dict.fromkeys([*self._named.get(step.name, ())[:1], *makers]))
