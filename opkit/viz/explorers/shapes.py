"""The explorer of shapes: inference node by node, at the input sizes that you choose."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from opkit.core.errors import OpkitError
from opkit.core.shape_env import current
from opkit.graph.inference.driver import infer
from opkit.graph.inference.meta_rule import builtin_rule
from opkit.graph.inference.report import Report
from opkit.graph.inference.rules import Answer, Rule, check_rule
from opkit.graph.ir.graph import Graph, Signature
from opkit.graph.ir.nodes import Node, Value, post_order, substituted
from opkit.graph.ir.shapes import NoShape, TensorShape
from opkit.viz import style
from opkit.viz.canvas import Canvas, chip, shorten, text_size
from opkit.viz.explorers.controls import Choice, Slider, Text, numbers_in, typed
from opkit.viz.explorers.explorer import Scene
from opkit.viz.picture import Picture

_ANY_RANK = "..."
_MOST_ROWS, _MOST_LISTED = 12, 4
_ROW, _SMALL, _LANE = 19.0, 8.0, 7.0

_MOST_NODES = 5000


def _copy(graph: Graph, most: int | None = None, seen: dict[int, Graph] | None = None) -> Graph:
    """A copy of the first `most` nodes, without shapes. Subgraphs are _copy, weights shared."""
    seen = {} if seen is None else seen
    other, values = seen.setdefault(id(graph), Graph()), dict[Value, Value]()

    def replace(item: Value | Graph) -> Value | Graph:
        if isinstance(item, Value):
            return values[item]
        return seen[id(item)] if id(item) in seen else _copy(item, None, seen)

    pulls, pushes = set(graph.pulls), set(graph.pushes)
    for node in graph.nodes[:most]:
        args, attributes = substituted([node.arguments, node.attributes], Value | Graph, replace)
        names = [value.name for value in node.outputs]
        copy = Node(node.name, node.dialect, node.op, args, attributes, names)
        for value, own in zip(node.outputs, copy.outputs, strict=True):
            values[value], own.domain = own, value.domain
        other.nodes.append(copy)
        other.pulls += [copy] * (node in pulls)
        other.pushes += [copy] * (node in pushes)
        if node in graph._state_pulls:
            other._state_pulls[copy] = graph._state_pulls[node]
        if node in graph._state_pushes:
            other._state_pushes[copy] = node.name
    other.values = {name: values[value] for name, value in graph.values.items() if value in values}
    if len(other.pulls) == len(graph.pulls):  # what a file declares is for its own input shapes
        other._signature = Signature(graph._signature.guards)
    return other


@dataclass
class _RecordingRule:
    """Wraps a rule, and records its answers before later conditions simplify them."""

    rule: Rule
    answers: dict[Value, TensorShape] = field(default_factory=dict)
    conditions: dict[Node, list[str]] = field(default_factory=dict)
    asked: Node | None = None  # while its answer is outstanding

    def recognize(self, dialect: str) -> bool:
        return self.rule.recognize(dialect)

    def infer(self, node: Node) -> Answer:
        self.asked, conditions = node, current().conditions
        count = len(conditions)
        answer = self.rule.infer(node)
        self.asked, self.conditions[node] = None, list(map(str, conditions[count:]))
        shapes = answer if isinstance(answer, list | tuple) else [answer]
        for value, shape in zip(node.outputs, shapes, strict=False):
            if isinstance(shape, TensorShape) and not any(n is None for n in shape.dims or [None]):
                self.answers[value] = shape
        return answer


class _InferenceTrace:
    """Shape inference on a copy of a graph, with what was known after each node.

    `order` lists the nodes as inference takes them, without the weights. The first `reached` of
    them were inferred.
    """

    def __init__(self, graph: Graph, rule: Rule, shapes: Mapping[str, TensorShape]) -> None:
        self.graph = graph = _copy(graph)
        for pull in graph.pulls:
            if pull.name in shapes:
                pull.attributes["shape"] = shapes[pull.name]
        recorder = _RecordingRule(rule)
        self.report: Report | None = None
        self.error: str | None = None
        try:
            self.report = infer(graph, recorder)
        except Exception as error:  # a learner's own rule may raise anything
            self.error = f"{type(error).__name__}: " * (not isinstance(error, OpkitError))
            self.error += str(error)
        failed = (node for node in graph.nodes if isinstance(node.problem, OpkitError))
        self.failed = next(failed, recorder.asked)
        self.answers, self.conditions = recorder.answers, recorder.conditions
        self.live = {*post_order(graph._all_pushes or graph.nodes), *graph._all_pulls}
        self.order = sorted(self._shown(), key=lambda node: node not in self.live)
        self.reached = self.order.index(self.failed) + 1 if self.failed else len(self.order)

    def shape(self, value: Value) -> TensorShape | None:
        """What the value's shape was when its node had just been inferred."""
        return self.answers.get(value, value.shape)

    def _shown(self) -> list[Node]:
        found = dict.fromkeys(self.graph._all_pulls)
        for node in self.graph.nodes:
            if node.problem or node is self.failed or any(v.node in found for v in node.inputs):
                found[node] = None
        return [node for node in self.graph.nodes if node in found or not self.graph.pulls]


class ShapesScene(Scene):
    """Opens at the node that fails, else at the first that loses a shape, else at the last."""

    def __init__(self, graph: Graph, /, rule: Rule | None = None) -> None:
        self.rule = builtin_rule() if rule is None else rule
        check_rule(self.rule)
        self.graph, self.count = _copy(graph, _MOST_NODES), len(graph.nodes)
        self.declared = {pull.name: pull.attributes["shape"] for pull in self.graph.pulls}
        self.typed: dict[str, str] = {}  # the inputs whose shapes were changed
        self.problem: OpkitError | None = None
        self.controls = {}
        if self.declared:
            names = list(self.declared)
            self.controls["input"] = Choice("input", names[0], options=names)
            self.controls["shape"] = Text("shape", self._text(names[0]), beside=True)
        self.trace = trace = _InferenceTrace(self.graph, self.rule, {})
        lost = (n for n, node in enumerate(trace.order, 1) if isinstance(node.problem, NoShape))
        step, last = (
            trace.reached if trace.error else next(lost, trace.reached),
            max(trace.reached, 1),
        )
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
            self.trace, self.problem = _InferenceTrace(self.graph, self.rule, shapes), None
            step = self.slider("step")
            step.set_high(self.trace.reached)
            step.value = step.high if self.trace.error else step.value

    def draw(self) -> Picture:
        if self.problem is not None:
            raise self.problem
        trace, step, canvas = self.trace, self["step"], Canvas()
        if not trace.order:
            canvas.text(0, 0, "an empty graph")
            return canvas.picture("an empty graph")
        node = trace.order[step - 1]
        lines = [shorten(f"step {step:,} of {len(trace.order):,}: {node.label}", 100)]
        canvas.text(0, 0, lines[0], bold=True)
        lines += _listing(canvas, trace, step - 1)
        notes = list(_notes(trace, node, step == len(trace.order)))
        if self.count > _MOST_NODES:
            notes.append(f"only the first {_MOST_NODES:,} of {self.count:,} nodes are inferred")
        for place, note in enumerate(notes):
            canvas.paragraph(note, gap=1 if place else 8)
        if trace.error and step == trace.reached:
            notes.append(trace.error)
            canvas.paragraph(trace.error, colour=style.ORANGE)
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


def _listing(canvas: Canvas, trace: _InferenceTrace, now: int) -> list[str]:
    """A row for each node near the current one, with its shape if inference has got that far."""
    first = max(min(now - _MOST_ROWS * 2 // 3, len(trace.order) - _MOST_ROWS), 0)
    nodes = trace.order[first : first + _MOST_ROWS]
    heights = {node: 26 + _ROW * row for row, node in enumerate(nodes)}
    left = _edges(canvas, trace, heights, trace.order[now])
    names = [shorten(node.op_name, 28) for node in nodes]
    width, lines = max(text_size(name)[0] for name in names) + 12, []
    for place, (node, name) in enumerate(zip(nodes, names, strict=True), first):
        is_done, y = place <= now, heights[node]
        look = "runs" if place == now else "passes" if is_done else "empty"
        is_troubled = is_done and (node.problem or node is trace.failed)
        chip(canvas, left, y, width, name, "fails" if is_troubled else look)
        text = shorten(_outputs(trace, node, is_done), 76) + " (dead)" * (node not in trace.live)
        text += "  <- now" * (place == now)
        ink = style.INK if is_done else style.MUTED
        canvas.text(left + width + 8, y, text, size=_SMALL, colour=ink, bold=place == now)
        lines.append(f"  {name:{max(map(len, names))}}  {text}")
    return lines


def _edges(canvas: Canvas, trace: _InferenceTrace, heights: dict[Node, float], now: Node) -> float:
    """A lane for each value, from its node down to its users. Returns the room that they take."""
    listed, top = set(trace.order), min(heights.values()) - 12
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
            colour, weight = (style.BLUE, 1.6) if user is now else (style.MUTED, 0.7)
            y = heights[user] - 3
            canvas.line([*origin, (x, y), (left, y)], colour=colour, weight=weight, arrow=True)
    return left


def _outputs(trace: _InferenceTrace, node: Node, is_done: bool) -> str:
    names = [shorten(value.name, 28) for value in node.outputs[:_MOST_LISTED]]
    if not is_done or node is trace.failed:
        return ", ".join(names) + ": fails" * is_done
    pairs = zip(names, map(trace.shape, node.outputs), strict=False)
    return ", ".join(f"{name}: {shape or 'unknown'}" for name, shape in pairs)


def _notes(trace: _InferenceTrace, node: Node, is_last: bool) -> Iterator[str]:
    """What the rule was given, what it answered, and what it required."""
    inputs = list(dict.fromkeys(node.inputs))
    for value in inputs[:_MOST_LISTED]:
        yield f"given  {shorten(value.name, 40)}: {_with_data(trace.shape(value))}"
    if len(inputs) > _MOST_LISTED:
        yield f"given  {len(inputs) - _MOST_LISTED:,} more"
    for value in node.outputs[: _MOST_LISTED * (node is not trace.failed)]:
        then = trace.shape(value)
        later = f", which conditions simplify to {value.shape}" * (then != value.shape)
        yield f"gives  {shorten(value.name, 40)}: {_with_data(then)}{later}"
    for condition in trace.conditions.get(node, [])[:_MOST_LISTED]:
        yield f"needs  {condition}" + ", but it is dead" * (node not in trace.live)
    report = trace.report
    known = report.values if report else {}
    causes = [
        cause for v in node.outputs if report and v.name in known for cause in report.why(v.name)
    ]
    for lost, why in list(dict.fromkeys(causes))[:_MOST_LISTED]:
        yield f"lost   {'here' if lost == node.name else f'at node {lost!r}'}: {why}"
    if is_last and report:
        first, *rest = report.summary(_MOST_LISTED).splitlines()
        yield from [f"in all {first}", *(f"       {line}" for line in rest)]


def _with_data(shape: TensorShape | None) -> str:
    if shape is None:
        return "unknown"
    contents = shape.contents or ()
    is_shape = len(contents) <= 8 and shape.dtype is not None and shape.dtype.kind == "i"
    listed = typed("?" if element is None else element for element in contents)
    return f"{shape} holding [{listed}]" if contents and is_shape else str(shape)
