"""Timing a graph node by node, as `graph.run` executes it."""

import math
import time
from collections.abc import Mapping, Sequence

from opkit.core.devices import CPU
from opkit.core.tensor import Tensor
from opkit.graph.execution import check_runnable, checked_inputs
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Executor
from opkit.graph.ir.nodes import Node
from opkit.graph.profiling.counting import Counts, Meter, computes, notes_on
from opkit.graph.profiling.results import Profile

_TICK = time.get_clock_info("perf_counter").resolution


class Stopwatch:
    """The shortest time of each node. Other programs can only slow a run down."""

    def __init__(self) -> None:
        self.seconds: dict[Node, float] = {}

    def stop(self, node: Node, start: float) -> None:
        elapsed = max(time.perf_counter() - start, _TICK)
        self.seconds[node] = min(elapsed, self.seconds.get(node, math.inf))


def time_graph(graph: Graph, inputs: Mapping[str, object], repeats: int) -> Profile:
    """Counting has a run of its own, since a dispatch mode slows every call down."""
    check_runnable(graph)
    given, stopwatch = checked_inputs(graph, inputs), Stopwatch()
    Executor(given, CPU.name).outputs(graph)  # it compiles the kernels, and loads the weights
    for _ in range(repeats):
        _Timing(given, stopwatch).outputs(graph)
    counting = _Counting(given)
    counting.outputs(graph)
    rows = [counts.row(node, stopwatch.seconds[node]) for node, counts in counting.counts.items()]
    return Profile(rows, "run", notes_on([*counting.counts.values()]))


class _Timing(Executor):
    def __init__(self, given: Mapping[Node, Tensor], stopwatch: Stopwatch) -> None:
        super().__init__(given, CPU.name)
        self._stopwatch = stopwatch

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        start = time.perf_counter()
        results = super().run_node(node)
        self._stopwatch.stop(node, start)
        return results


class _Counting(Executor):
    def __init__(self, given: Mapping[Node, Tensor]) -> None:
        super().__init__(given, CPU.name)
        self.counts: dict[Node, Counts] = {}

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if not computes(node):
            return super().run_node(node)
        with Meter(node, [self.env[value] for value in node.inputs]) as meter:
            results = super().run_node(node)
        self.counts[node] = meter.counts([each for each in results if each is not None])
        return results
