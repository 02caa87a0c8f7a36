"""Running a graph and its reference on the same inputs, so that their values can be checked."""

import math
from contextlib import ExitStack
from numbers import Real
from typing import TYPE_CHECKING, Literal

import numpy as np

from opkit.core.errors import ArgumentError, GraphError, OpkitError, UnsupportedError
from opkit.graph.comparison import references
from opkit.graph.comparison.checker import Checker
from opkit.graph.comparison.decoding import decoded
from opkit.graph.comparison.difference import Tolerance
from opkit.graph.comparison.matching import inputs_for, inputs_for_both
from opkit.graph.comparison.recording import Recording
from opkit.graph.comparison.report import Comparison
from opkit.graph.execution import check_runnable
from opkit.graph.inputs import Inputs
from opkit.graph.ir.graph import Graph, check_graph
from opkit.graph.ir.nodes import Node
from opkit.transforms.autograd.grad_mode import no_grad

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def compare(
    graph: Graph,
    inputs: Inputs | None = None,
    *,
    against: "Graph | Literal['onnxruntime'] | ExportedProgram" = "onnxruntime",
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Find the first node that, given the reference's inputs, does not give the reference's result.

    Values are matched by name. Inputs that are left out are generated. The tolerance is what the
    two sides' rounding and quantization can explain, unless `rtol` or `atol` sets another.
    """
    check_graph(graph)
    if not graph._all_pushes:
        raise GraphError("the graph has no output to compare.\nAdd one with g.push.")
    tolerance = _tolerance(rtol, atol)
    _check_operators(graph)
    with ExitStack() as stack, np.errstate(all="ignore"), no_grad():
        added: dict[Node, Node] = {}
        if isinstance(against, Graph):
            (graph, added), against = decoded(graph, against), decoded(against, graph).graph
            ours, theirs = inputs_for_both(graph, against, inputs)
            reference = references.of_graph(against, theirs, stack)
            run = Recording(graph, ours, stack)
        elif isinstance(against, str) and against == "onnxruntime":
            references.require_onnxruntime()
            run = Recording(graph, ours := inputs_for(graph, inputs), stack)
            reference = references.of_onnxruntime(run, stack)
        elif hasattr(against, "graph_signature"):
            run = Recording(graph, ours := inputs_for(graph, inputs), stack)
            reference = references.of_program(against, run, stack)
        else:
            found = repr(against) if isinstance(against, str) else type(against).__name__
            raise ArgumentError(
                "'against' must be a graph, 'onnxruntime' or a torch.export program, "
                f"found {found}.\nFor an ONNX model, call graph.from_onnx first."
            )
        if run.random and (reference.run is None or reference.run.random):
            # With the reference's draws, what follows them can be compared.
            run = Recording(graph, ours, stack, draws=reference.values)
        return Checker(run, reference, tolerance, added).comparison()


def _check_operators(graph: Graph) -> None:
    """An operator that opkit lacks is no fault of the model, whereas a malformed node is."""
    try:
        check_runnable(graph)
    except UnsupportedError as error:
        hint = "graph.extract can cut out a part without it, which can be compared."
        raise UnsupportedError(f"{error}\n{hint}") from None
    except OpkitError:
        pass  # the run blames the node


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    for name, number in (("rtol", rtol), ("atol", atol)):
        if number is not None and not (isinstance(number, Real) and 0 <= number < math.inf):
            raise ArgumentError(f"{name!r} must be a finite number from 0 up, found {number!r}.")
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
