"""Sorting an ONNX graph's nodes. The format asks for a topological order, but not all files have
one.
"""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterator

import onnx

from opkit.core.errors import GraphError


def node_name(node: onnx.NodeProto) -> str:
    """Its own name, or else that of its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def captured_names(node: onnx.NodeProto) -> list[str]:
    """What the node's subgraphs read from the graphs around them."""
    subgraphs = [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
    return list(dict.fromkeys(name for graph in subgraphs for name in free_names(graph)))


def free_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a graph uses but does not define."""
    defined = {item.name for items in (graph.input, graph.initializer) for item in items}
    defined.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in (*node.input, *captured_names(node))]
    used += [output.name for output in graph.output]
    return [name for name in dict.fromkeys(used) if name and name not in defined]


def topological_order(graph: onnx.GraphProto, given: Container[str]) -> Iterator[onnx.NodeProto]:
    """Kahn's algorithm, which keeps the file's order where it can. `given` is defined already."""
    nodes = list(graph.node)
    waits_for = [
        {name for name in (*node.input, *captured_names(node)) if name and name not in given}
        for node in nodes
    ]
    readers = defaultdict(list)
    for place, names in enumerate(waits_for):
        for name in names:
            readers[name].append(place)
    ready = [place for place, names in enumerate(waits_for) if not names]
    while ready:
        node = nodes[heapq.heappop(ready)]
        yield node
        for name in node.output:
            for place in readers.pop(name, ()):
                waits_for[place].remove(name)
                if not waits_for[place]:
                    heapq.heappush(ready, place)
    if readers:
        raise _why_unsortable(nodes, waits_for)


def _why_unsortable(nodes: list[onnx.NodeProto], waits_for: list[set[str]]) -> GraphError:
    """Follow an unsorted node's missing inputs, until one has no producer or they form a cycle."""
    producer = {name: place for place, node in enumerate(nodes) for name in node.output}
    place = next(place for place, names in enumerate(waits_for) if names)
    seen = set()
    while place not in seen:
        seen.add(place)
        name = min(waits_for[place])
        if name not in producer:
            return GraphError(
                f"node {node_name(nodes[place])!r} reads {name!r}, which nothing makes."
            )
        place = producer[name]
    return GraphError(f"the graph has a cycle through node {node_name(nodes[place])!r}.")
