"""The picture of a graph: nodes in layers, each above its value's name, dtype and shape."""

import textwrap
from dataclasses import dataclass, field
from statistics import fmean

from opkit.core.errors import GraphError, InvalidValueError, OpkitError
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import PULL, PUSH, Node, Value, as_value
from opkit.graph.ir.shapes import NoShape
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten, text_size
from opkit.viz.picture import Picture, draw

_SMALL = 7.5
_BOX, _ROW, _GAP, _STUB = 16, 50, 14, 18
_MOST_NODES, _MOST_OUTPUTS = 60, 3
_FAILS, _CUT = "fails", "…"


@dataclass(eq=False)
class _Vertex:
    """A vertex of the layered layout: a node, or a dummy for an edge that crosses the layer."""

    node: Node | None
    above: list["_Vertex"] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)  # its inputs that come from outside the picture
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        if self.node is None:
            return 0
        box = text_size(_title(self.node))[0] + 12
        aside = text_size(self.cut_label, _SMALL)[0] + _STUB + 3 if self.cut else 0
        return max(box + 2 * aside, text_size(_edge(self.node), _SMALL)[0])

    @property
    def cut_label(self) -> str:
        return _CUT + shorten(", ".join(self.cut), 20)


@draw.register(Graph)
def _graph(
    graph: Graph,
    /,
    *,
    around: str | Node | Value | None = None,
    most: int = 16,
    constants: bool = False,
) -> Picture:
    """The `most` nodes nearest to `around`: by default to where inference failed or lost a shape.

    Weights, and all else that depends on no input, are left out unless `constants` is true. An
    input from a node beyond the picture's edge is marked with "…".
    """
    if not 1 <= most <= _MOST_NODES:
        raise InvalidValueError(f"'most' must be from 1 to {_MOST_NODES}, found {most}.")
    eligible = graph.nodes if constants else _input_dependent(graph)
    centre = _centre(graph, around)
    shown = eligible[:most] if centre is None else _nearest(eligible, centre, most)
    beyond = set(eligible) - set(shown)
    canvas, layers = Canvas(), _layers(shown, beyond)
    for depth, layer in enumerate(layers):
        _place(layer, depth * _ROW)
        for vertex in layer:
            _paint(canvas, vertex)
    lines = [f"{_title(n)}({_sources(n, shown, beyond)}) -> {_edge(n)}" for n in shown]
    for reason in [shorten(_reason(node), 300) for node in shown if _mark(node)][:3]:
        lines.append(reason)
        wrapped = textwrap.fill(reason, 72)
        middle = canvas.bottom + 8 + text_size(wrapped, _SMALL)[1] / 2
        canvas.text(0, middle, wrapped, align="center", size=_SMALL, colour=style.ORANGE)
    if len(shown) < len(eligible):
        lines.append(f"{len(shown)} of {len(graph.nodes):,} nodes")
        canvas.text(0, canvas.bottom + 12, lines[-1], align="center", colour=style.MUTED)
    return canvas.picture("\n".join(lines) or "an empty graph")


def _centre(graph: Graph, around: str | Node | Value | None) -> Node | None:
    if around is None:
        troubled = [node for node in graph.nodes if _mark(node)]
        return min(troubled, key=lambda node: _mark(node) != _FAILS, default=None)
    if isinstance(around, str):
        named = (node for node in graph.nodes if node.name == around)
        return next(named, None) or graph[around].node
    node = around if isinstance(around, Node) else as_value(around).node
    if node not in graph.nodes:
        raise GraphError(f"{node.label} is from another graph.")
    return node


def _input_dependent(graph: Graph) -> list[Node]:
    """The nodes that depend on an input."""
    found = dict.fromkeys(graph._all_pulls)
    for node in graph.nodes:
        if any(value.node in found for value in node.inputs):
            found[node] = None
    return list(found or graph.nodes)


def _nearest(nodes: list[Node], centre: Node, most: int) -> list[Node]:
    neighbours: dict[Node, list[Node]] = {node: [] for node in (centre, *nodes)}
    for node in neighbours:
        for source in (value.node for value in node.inputs if value.node in neighbours):
            neighbours[node].append(source)
            neighbours[source].append(node)
    near = [centre]
    for node in near:
        near += [other for other in dict.fromkeys(neighbours[node]) if other not in near]
        del near[most:]
    return [node for node in (nodes if centre in nodes else neighbours) if node in near]


def _layers(nodes: list[Node], beyond: set[Node]) -> list[list[_Vertex]]:
    """Each node lies one layer below its lowest input. A long edge has a dummy in each layer."""
    layers: list[list[_Vertex]] = [[] for _ in nodes]
    trails: dict[Node, dict[int, _Vertex]] = {}
    for node in nodes:
        sources = [trails[source] for source in _inputs(node) if source in trails]
        depth = max((min(trail) + 1 for trail in sources), default=0)
        for trail in sources:
            for passed in range(max(trail) + 1, depth):
                trail[passed] = _Vertex(None, [trail[passed - 1]])
                layers[passed].append(trail[passed])
        cut = [value.name for value in dict.fromkeys(node.inputs) if value.node in beyond]
        trails[node] = {depth: _Vertex(node, [trail[depth - 1] for trail in sources], cut)}
        layers[depth].append(trails[node][depth])
    return [layer for layer in layers if layer]


def _place(layer: list[_Vertex], y: float) -> None:
    """Side by side, each as nearly under its inputs as the others allow."""
    for vertex in layer:
        vertex.x, vertex.y = fmean([above.x for above in vertex.above] or [0]), y
    wanted, edge = fmean(vertex.x for vertex in layer), float("-inf")
    for vertex in sorted(layer, key=lambda vertex: vertex.x):
        vertex.x = max(vertex.x, edge + _GAP + vertex.width / 2)
        edge = vertex.x + vertex.width / 2
    shift = wanted - fmean(vertex.x for vertex in layer)
    for vertex in layer:
        vertex.x += shift


def _paint(canvas: Canvas, vertex: _Vertex) -> None:
    node, below = vertex.node, _BOX + 13
    for above in vertex.above:
        points = [(above.x, above.y + below), (vertex.x, vertex.y - 7), (vertex.x, vertex.y)]
        canvas.line(points, arrow=node is not None)
    if node is None:
        canvas.line([(vertex.x, vertex.y), (vertex.x, vertex.y + below)])
        return
    fill, edge = (style.PALE_BLUE, style.BLUE)
    if node.op in (PULL, PUSH):
        fill, edge = style.PANEL, style.MUTED
    if _mark(node):
        fill, edge = style.PALE_ORANGE, style.ORANGE
    width = text_size(_title(node))[0] + 12
    canvas.box(vertex.x - width / 2, vertex.y, width, _BOX, fill=fill, edge=edge, weight=1)
    canvas.text(vertex.x, vertex.y + _BOX / 2, _title(node), align="center")
    canvas.text(vertex.x, vertex.y + _BOX + 7, _edge(node), align="center", size=_SMALL)
    if vertex.cut:
        left, middle = vertex.x - width / 2, vertex.y + _BOX / 2
        canvas.line([(left - _STUB, middle), (left, middle)], dashed=True, arrow=True)
        x = left - _STUB - 3
        canvas.text(x, middle, vertex.cut_label, align="right", size=_SMALL, colour=style.MUTED)


def _mark(node: Node) -> str | None:
    """Only the node where trouble starts is marked, not those that inherit it."""
    if isinstance(node.problem, OpkitError):
        return _FAILS
    shapes = [value.shape for value in node.inputs]
    has_all = all(shape is not None and shape.dims is not None for shape in shapes)
    return "shape unknown" if node.problem and has_all else None


def _reason(node: Node) -> str:
    why = node.problem.why if isinstance(node.problem, NoShape) else str(node.problem)
    return f"{node.name}: {why.removeprefix(f'{node.label}: ')}".partition("\n")[0]


def _inputs(node: Node) -> list[Node]:
    return list(dict.fromkeys(value.node for value in node.inputs))


def _sources(node: Node, shown: list[Node], beyond: set[Node]) -> str:
    named = (value for value in node.inputs if value.node in shown or value.node in beyond)
    return ", ".join(_CUT * (value.node in beyond) + value.name for value in named)


def _title(node: Node) -> str:
    return shorten(node.op_name, 44) + f" ({_mark(node)})" * bool(_mark(node))


def _edge(node: Node) -> str:
    labels = [
        shorten(value.name, 24)
        + ("" if value.shape is None else f": {shorten(str(value.shape), 64)}")
        for value in node.outputs[:_MOST_OUTPUTS]
    ]
    more = len(node.outputs) - len(labels)
    return ", ".join(labels) + f" and {more} more" * bool(more)
