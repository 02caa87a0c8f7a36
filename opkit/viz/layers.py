"""Boxes in layers, each below those that it reads from: the layout of a graph's picture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from opkit.viz import style
from opkit.viz.canvas import Canvas, text_size

SMALL = 7.5
_BOX, _ROW, _GAP, _STUB, _CAPTION = 16, 50, 14, 18, 11
_TINTS = ("#f0f4e4", "#f6eef4", "#eaf5f1", "#faf3e4")
_LOOKS = {
    "node": (style.PALE_BLUE, style.BLUE, 1),
    "module": (style.PAPER, style.BLUE, 1.8),
    "port": (style.PANEL, style.MUTED, 1),
    "trouble": (style.PALE_ORANGE, style.ORANGE, 1),
}


@dataclass(eq=False)
class Box:
    """`title` is written in it, and `label` under it."""

    title: str
    label: str
    look: str  # "node", "module", "port" or "trouble"
    inputs: list["Box"] = field(default_factory=list)
    cut: str = ""  # names its inputs that come from outside the picture
    module: str = ""  # neighbours in the same one share a background, with this caption


@dataclass(eq=False)
class _Vertex:
    """A vertex of the layered layout: a box, or a dummy for an edge that crosses the layer."""

    box: Box | None
    above: list["_Vertex"] = field(default_factory=list)
    x: float = 0
    y: float = 0

    @property
    def module(self) -> str:
        return self.box.module if self.box else ""

    @property
    def caption(self) -> str:
        """A module is named where it begins."""
        return "" if any(each.module == self.module for each in self.above) else self.module

    @property
    def width(self) -> float:
        if (box := self.box) is None:
            return 0
        aside = text_size(box.cut, SMALL)[0] + _STUB + 3 if box.cut else 0
        widths = [text_size(text, SMALL)[0] for text in (box.label, self.caption)]
        return max(text_size(box.title)[0] + 12 + 2 * aside, *widths)


def laid_out(boxes: Sequence[Box]) -> Canvas:
    """Each box must come after its inputs."""
    canvas, layers, y = Canvas(), _layers(boxes), 0.0
    for layer in layers:
        y += _CAPTION * any(vertex.caption for vertex in layer)
        _place(layer, y)
        y += _ROW
    vertices = [vertex for layer in layers for vertex in layer]
    modules = dict.fromkeys(vertex.module for vertex in vertices if vertex.module)
    tints = {module: _TINTS[place % len(_TINTS)] for place, module in enumerate(modules)}
    for vertex in vertices:
        if vertex.module:
            _paint_background(canvas, vertex, tints[vertex.module])
        _paint(canvas, vertex)
    return canvas


def _layers(boxes: Sequence[Box]) -> list[list[_Vertex]]:
    """Each box lies one layer below its lowest input. A long edge has a dummy in each layer."""
    layers: list[list[_Vertex]] = [[] for _ in boxes]
    trails: dict[Box, dict[int, _Vertex]] = {}
    for box in boxes:
        sources = [trails[source] for source in box.inputs]
        depth = max((min(trail) + 1 for trail in sources), default=0)
        for trail in sources:
            for passed in range(max(trail) + 1, depth):
                trail[passed] = _Vertex(None, [trail[passed - 1]])
                layers[passed].append(trail[passed])
        trails[box] = {depth: _Vertex(box, [trail[depth - 1] for trail in sources])}
        layers[depth].append(trails[box][depth])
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


def _paint_background(canvas: Canvas, vertex: _Vertex, tint: str) -> None:
    """It reaches up to a neighbour in the same module, so that the two form one area."""
    left, right = vertex.x - vertex.width / 2 - 4, vertex.x + vertex.width / 2 + 4
    top, bottom = vertex.y - 4 - _CAPTION * bool(vertex.caption), vertex.y + _BOX + 15
    canvas.area([(left, top), (right, top), (right, bottom), (left, bottom)], tint)
    for above in (each for each in vertex.above if each.module == vertex.module):
        reach, y = above.width / 2 + 4, above.y + _BOX + 14
        canvas.area([(above.x - reach, y), (above.x + reach, y), (right, top), (left, top)], tint)
    if vertex.caption:
        y = top + _CAPTION / 2 + 1
        canvas.text(vertex.x, y, vertex.caption, align="center", size=SMALL, bold=True)


def _paint(canvas: Canvas, vertex: _Vertex) -> None:
    box, below = vertex.box, _BOX + 13
    top = vertex.y - (_CAPTION + 3) * bool(vertex.caption)
    for above in vertex.above:
        points = [(above.x, above.y + below), (vertex.x, top - 7), (vertex.x, top)]
        canvas.line(points, arrow=box is not None)
    if box is None:
        canvas.line([(vertex.x, vertex.y), (vertex.x, vertex.y + below)])
        return
    (fill, edge, weight), width = _LOOKS[box.look], text_size(box.title)[0] + 12
    canvas.box(vertex.x - width / 2, vertex.y, width, _BOX, fill=fill, edge=edge, weight=weight)
    canvas.text(vertex.x, vertex.y + _BOX / 2, box.title, align="center")
    canvas.text(vertex.x, vertex.y + _BOX + 7, box.label, align="center", size=SMALL)
    if box.cut:
        left, middle = vertex.x - width / 2, vertex.y + _BOX / 2
        canvas.line([(left - _STUB, middle), (left, middle)], dashed=True, arrow=True)
        x = left - _STUB - 3
        canvas.text(x, middle, box.cut, align="right", size=SMALL, colour=style.MUTED)
