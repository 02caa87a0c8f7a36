"""The explorer of shapes: inference node by node, at the input sizes that you choose."""

from collections.abc import Iterator
from typing import Any

from opkit.core.errors import OpkitError
from opkit.graph.inference.meta_rule import builtin_rule
from opkit.graph.inference.rules import Rule, check_rule
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node
from opkit.graph.ir.shapes import NoShape, TensorShape
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten, text_size
from opkit.viz.dispatching import chip
from opkit.viz.explorers.controls import Choice, Slider, Text, numbers_in, typed
from opkit.viz.explorers.explorer import Scene
from opkit.viz.explorers.walks import MOST_NODES, Walk, copied
from opkit.viz.picture import Picture

_ANY_RANK = "..."
_MOST_ROWS, _MOST_LISTED = 12, 4
_ROW, _SMALL, _LANE = 19.0, 8.0, 7.0


class Shapes(Scene):
    """It opens where inference fails, else where it first loses a shape, else at its end."""

    def __init__(self, graph: Graph, /, rule: Rule | None = None) -> None:
        self.rule = builtin_rule() if rule is None else rule
        check_rule(self.rule)
        self.graph, self.count = copied(graph, MOST_NODES), len(graph.nodes)
        self.declared = {pull.name: pull.attributes["shape"] for pull in self.graph.pulls}
        self.typed: dict[str, str] = {}  # the inputs whose shapes were changed
        self.problem: OpkitError | None = None
        self.controls = {}
        if self.declared:
            names = list(self.declared)
            self.controls["input"] = Choice("input", names[0], options=names)
            self.controls["shape"] = Text("shape", self._text(names[0]), beside=True)
        self.walk = walk = Walk(self.graph, self.rule, {})
        lost = (n for n, node in enumerate(walk.order, 1) if isinstance(node.problem, NoShape))
        step, last = walk.reached if walk.error else next(lost, walk.reached), max(walk.reached, 1)
        self.controls["step"] = Slider("step", max(step, 1), low=1, high=last, has_buttons=True)

    def changed(self, name: str) -> None:
        if name == "input":
            self.controls["shape"].value = self._text(self["input"])
        elif name == "shape":
            self.typed = self.typed | {self["input"]: self["shape"]}
            try:
                shapes = {name: self._shape(name) for name in self.typed}
            except OpkitError as error:
                self.problem = error
                return
            self.walk, self.problem = Walk(self.graph, self.rule, shapes), None
            step: Any = self.controls["step"]
            step.reach(self.walk.reached)
            step.value = step.high if self.walk.error else step.value

    def draw(self) -> Picture:
        if self.problem is not None:
            raise self.problem
        walk, step, canvas = self.walk, self["step"], Canvas()
        if not walk.order:
            canvas.text(0, 0, "an empty graph")
            return canvas.picture("an empty graph")
        node = walk.order[step - 1]
        lines = [shorten(f"step {step:,} of {len(walk.order):,}: {node.label}", 100)]
        canvas.text(0, 0, lines[0], bold=True)
        lines += _listing(canvas, walk, step - 1)
        notes = list(_notes(walk, node, step == len(walk.order)))
        if self.count > MOST_NODES:
            notes.append(f"only the first {MOST_NODES:,} of {self.count:,} nodes are inferred")
        for place, note in enumerate(notes):
            canvas.paragraph(note, gap=1 if place else 8)
        if walk.error and step == walk.reached:
            notes.append(walk.error)
            canvas.paragraph(walk.error, colour=style.ORANGE)
        return canvas.picture("\n".join(lines + notes))

    def _text(self, name: str) -> str:
        dims = self.declared[name].dims
        return self.typed.get(name, _ANY_RANK if dims is None else typed(dims))

    def _shape(self, name: str) -> TensorShape:
        declared, text = self.declared[name], self.typed[name]
        try:
            if text.strip() == _ANY_RANK:
                return TensorShape(None, declared.dtype)
            return TensorShape(numbers_in(Text("shape", text), declared.dims or ()), declared.dtype)
        except OpkitError as error:
            raise error.within(f"input {name!r}") from None


def _listing(canvas: Canvas, walk: Walk, now: int) -> list[str]:
    """A row for each node near the current one, with its shape if inference has got that far."""
    first = max(min(now - _MOST_ROWS * 2 // 3, len(walk.order) - _MOST_ROWS), 0)
    nodes = walk.order[first : first + _MOST_ROWS]
    heights = {node: 26 + _ROW * row for row, node in enumerate(nodes)}
    left = _edges(canvas, walk, heights, walk.order[now])
    names = [shorten(node.op_name, 28) for node in nodes]
    width, lines = max(text_size(name)[0] for name in names) + 12, []
    for place, (node, name) in enumerate(zip(nodes, names, strict=True), first):
        is_done, y = place <= now, heights[node]
        look = "runs" if place == now else "passes" if is_done else "empty"
        is_troubled = is_done and (node.problem or node is walk.failed)
        chip(canvas, left, y, width, name, "fails" if is_troubled else look)
        text = shorten(_outputs(walk, node, is_done), 76) + " (dead)" * (node not in walk.live)
        text += "  <- now" * (place == now)
        ink = style.INK if is_done else style.MUTED
        canvas.text(left + width + 8, y, text, size=_SMALL, colour=ink, bold=place == now)
        lines.append(f"  {name:{max(map(len, names))}}  {text}")
    return lines


def _edges(canvas: Canvas, walk: Walk, heights: dict[Node, float], now: Node) -> float:
    """A lane for each value, from its node down to its users. Returns the room that they take."""
    listed, top = set(walk.order), min(heights.values()) - 12
    users: dict[Node, list[Node]] = {}
    for node in heights:
        for source in list(dict.fromkeys(v.node for v in node.inputs if v.node in listed))[:4]:
            users.setdefault(source, []).append(node)
    lanes: list[list[tuple[float, float]]] = []
    left = 72.0
    spans = {source: (heights.get(source, top), heights[to[-1]]) for source, to in users.items()}
    for source, (start, end) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
        free = (lane for lane in lanes if all(end <= a or b <= start for a, b in lane))
        if (lane := next(free, None)) is None:
            lanes.append(lane := [])
        lane.append((start, end))
        x = left - 13 - _LANE * next(n for n, each in enumerate(lanes) if each is lane)
        origin = [(left, start + 4), (x, start + 4)] if source in heights else [(x, start)]
        for user in sorted(users[source], key=lambda user: user is now):
            look: Any = {"colour": style.BLUE, "weight": 1.6} if user is now else {"weight": 0.7}
            y = heights[user] - 3
            canvas.line([*origin, (x, y), (left, y)], arrow=True, **look)
    return left


def _outputs(walk: Walk, node: Node, is_done: bool) -> str:
    names = [shorten(value.name, 28) for value in node.outputs[:_MOST_LISTED]]
    if not is_done or node is walk.failed:
        return ", ".join(names) + ": fails" * is_done
    pairs = zip(names, map(walk.shape, node.outputs), strict=False)
    return ", ".join(f"{name}: {shape or 'unknown'}" for name, shape in pairs)


def _notes(walk: Walk, node: Node, is_last: bool) -> Iterator[str]:
    """What the rule was given, what it answered, and what it required."""
    inputs = list(dict.fromkeys(node.inputs))
    for value in inputs[:_MOST_LISTED]:
        yield f"given  {shorten(value.name, 40)}: {_with_contents(walk.shape(value))}"
    if len(inputs) > _MOST_LISTED:
        yield f"given  {len(inputs) - _MOST_LISTED:,} more"
    for value in node.outputs[: _MOST_LISTED * (node is not walk.failed)]:
        then = walk.shape(value)
        later = f", which conditions simplify to {value.shape}" * (then != value.shape)
        yield f"gives  {shorten(value.name, 40)}: {_with_contents(then)}{later}"
    for condition in walk.conditions.get(node, [])[:_MOST_LISTED]:
        yield f"needs  {condition}" + ", but it is dead" * (node not in walk.live)
    report = walk.report
    known = report.values if report else {}
    causes = [
        cause for v in node.outputs if report and v.name in known for cause in report.why(v.name)
    ]
    for lost, why in list(dict.fromkeys(causes))[:_MOST_LISTED]:
        yield f"lost   {'here' if lost == node.name else f'at node {lost!r}'}: {why}"
    if is_last and report:
        first, *rest = report.summary(_MOST_LISTED).splitlines()
        yield from [f"in all {first}", *(f"       {line}" for line in rest)]


def _with_contents(shape: TensorShape | None) -> str:
    if shape is None:
        return "unknown"
    contents = shape.contents or ()
    is_shape = len(contents) <= 8 and shape.dtype is not None and shape.dtype.kind == "i"
    listed = typed("?" if element is None else element for element in contents)
    return f"{shape} holding [{listed}]" if contents and is_shape else str(shape)
