"""The modules of the model that a graph was exported from, such as `encoder.layer.0.attention`."""

import re

from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import CONSTANT, PULL, PUSH, Node, is_a

_DEEPEST = 24  # modules inside one another
_NO_MODULE = "_empty_nn_module_stack"  # how the path begins on a node that PyTorch itself has added
_PART = re.compile(r"[^./]+")


def modules_of(graph: Graph) -> dict[Node, str]:
    """The path of each node's module, or "".

    Some exporters record it. Others put it in most names, as in `/encoder/layer.0/MatMul`, and
    there a node with a plain name is taken to be in the module of its first input.
    """
    recorded, found = graph._signature.modules, dict[Node, str]()
    names = [node.name for node in graph.nodes if not is_a(node, PULL, PUSH, CONSTANT)]
    are_paths = 2 * sum("/" in name for name in names) >= len(names)
    for node in graph.nodes:
        if is_a(node, PULL, PUSH, CONSTANT):
            path = ""
        elif recorded or not are_paths:
            path = recorded.get(node.name, "")
        elif "/" in node.name:
            path = node.name.rpartition("/")[0]
        else:
            path = next(filter(None, (found[value.node] for value in node.inputs)), "")
        found[node] = "" if path.startswith(_NO_MODULE) else path
    return found


def enclosing(path: str) -> list[str]:
    """Each module on the path, from the outermost to itself. `layer.0` lies in the list `layer`."""
    ends = [part.end() for part in _PART.finditer(path)]
    return [path[:end] for end in (*ends[:-1][: _DEEPEST - 1], *ends[-1:])]
