"""`graph.profile`: the time, the FLOPs and the bytes of each node.

counting.py finds a node's FLOPs and bytes from the calls that it makes. timing.py times a graph
node by node, and programs.py a compiled one step by step. results.py holds what they found.
"""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.compiler.program import Compiled
from opkit.graph.execution import default_dispatch_state
from opkit.graph.ir.graph import Graph, check_graph
from opkit.graph.ir.modules import modules_of
from opkit.graph.profiling.counting import count_graph
from opkit.graph.profiling.programs import time_program
from opkit.graph.profiling.results import Profile
from opkit.graph.profiling.timing import time_graph
from opkit.transforms.autograd.grad_mode import no_grad


def profile(
    graph: Graph | Compiled,
    inputs: Mapping[str, Tensor | ArrayLike] | None = None,
    *,
    repeats: int = 5,
) -> Profile:
    """The seconds, FLOPs and bytes of each node of a graph, or each step of a compiled one.

    A time is the shortest in `repeats` runs on the CPU, after a run that warms up. With no `inputs`
    nothing runs and no weight is read: there are no times, and the counts may be expressions.
    """
    if not isinstance(graph, Compiled):
        check_graph(graph)
    if type(repeats) is not int or repeats < 1:
        raise InvalidValueError(f"'repeats' must be an int of 1 or more, found {repeats!r}.")
    with default_dispatch_state(), no_grad():
        if isinstance(graph, Graph):
            found = count_graph(graph) if inputs is None else time_graph(graph, inputs, repeats)
        elif inputs is not None:
            found, graph = time_program(graph, inputs, repeats), graph._graph
        else:
            raise ArgumentError(
                "a compiled graph has no program until it has inputs.\n"
                "Pass some, or pass the graph itself for its counts alone."
            )
    modules = {node.name: path for node, path in modules_of(graph).items() if path}
    found.rows = [row._replace(module=modules.get(row.node, "")) for row in found]
    return found
