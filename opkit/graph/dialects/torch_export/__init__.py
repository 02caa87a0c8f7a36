"""From a `torch.export` program to a graph. The operators have the same names and schemas.

| Module | Its job |
|---|---|
| importer.py | the program's inputs, weights, outputs and state |
| guards.py | names for the inputs' lengths, and what export assumed about them |
| translator.py | each call becomes a node, or the nodes of its decomposition |
| calls.py | what one call writes to, and whether opkit can take it as it is |
| decomposition.py | asks PyTorch what one call consists of |
| rules.py | the functions that are traced for that |
| aliasing.py | turns writes to tensors and their views into new values |
| squeezes.py | refuses a length of 1 where squeezing it would change the later calls |
| files.py | reads `.pt2` files |
| eager.py | runs the program in PyTorch, for `graph.compare` |

They import PyTorch, so they are loaded only once there is a program.
"""

from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError
from opkit.graph.ir.graph import Graph

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def from_torch(program: "ExportedProgram") -> Graph:
    """The graph of a `torch.export.export` result. Only operators that opkit lacks are decomposed.

    Weights are copied, and the buffers that the program updates become the graph's `state`.
    """
    if not hasattr(program, "graph_signature"):
        raise ArgumentError(
            f"expected a torch.export.ExportedProgram, found {type(program).__name__}.\n"
            "Make one with torch.export.export(model, example_inputs)."
        )
    from opkit.graph.dialects.torch_export.importer import Importer

    return Importer(program).graph
