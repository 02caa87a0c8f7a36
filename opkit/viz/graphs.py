"""The picture of a graph: nodes or whole modules, each above its value's name, dtype and shape."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from opkit.core.errors import ArgumentError, GraphError, InvalidValueError, OpkitError, did_you_mean
from opkit.core.text import listed, printable
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.modules import enclosing, modules_of
from opkit.graph.ir.nodes import PULL, PUSH, Node, Value, as_value
from opkit.graph.ir.shapes import NoShape
from opkit.viz import style
from opkit.viz.canvas import shorten, text_size
from opkit.viz.grouping import Group, grouped
from opkit.viz.layers import SMALL, Box, laid_out
from opkit.viz.picture import Picture, draw

_MOST_NODES, _MOST_OUTPUTS = 60, 3
_FAILS, _CUT = "fails", "…"


@draw.register(Graph)
def _graph(
    graph: Graph,
    /,
    *,
    around: str | Node | Value | None = None,
    module: str | None = None,
    most: int = 16,
    constants: bool = False,
) -> Picture:
    """The `most` nodes nearest to `around`, or the inside of a `module` in `most` boxes.

    By default it shows where inference failed or lost a shape, and otherwise the whole model, which
    is the module "". Weights, and all else that depends on no input, are left out unless
    `constants` is true. An input from a node beyond the picture's edge is marked with "…".
    """
    if not 1 <= most <= _MOST_NODES:
        raise InvalidValueError(f"'most' must be from 1 to {_MOST_NODES}, found {most}.")
    if around is not None and module is not None:
        raise ArgumentError("draw: give either 'around' or 'module', not both.")
    eligible = graph.nodes if constants else _input_dependent(graph)
    centre = _centre(graph, around) if module is None else None
    paths = modules_of(graph)
    inside = "" if module is None else _module_named(module, [*dict.fromkeys(paths.values())])
    if centre is None:
        groups = _overview({node: paths[node] for node in eligible}, inside, most)
    else:
        groups = [Group(None, [node]) for node in _nearest(eligible, paths, centre, most)]
    boxes, lines = _Boxes(paths, inside, groups, set(eligible)).all()
    canvas, shown = laid_out(boxes), [node for group in groups for node in group.nodes]
    for reason in [shorten(_reason(node), 300) for node in shown if _mark(node)][:3]:
        lines.append(reason)
        wrapped = textwrap.fill(reason, 72)
        middle = canvas.bottom + 8 + text_size(wrapped, SMALL)[1] / 2
        canvas.text(0, middle, wrapped, align="center", size=SMALL, colour=style.ORANGE)
    notes = [f"{len(shown):,} of {len(graph.nodes):,} nodes"] * (len(shown) < len(eligible))
    notes[:0] = [f"inside {shorten(inside, 80)}"] * bool(inside)
    closed = [(len(g.nodes), g.level.path) for g in groups if g.level and g.level.path != inside]
    count, largest = max(closed, key=lambda pair: pair[0] * bool(pair[1]), default=(0, ""))
    if count > 1 and largest:
        notes.append(f"to open a module: module={largest!r}")
    for note in notes:
        canvas.text(0, canvas.bottom + 12, note, align="center", colour=style.MUTED)
    return canvas.picture("\n".join(lines + notes) or "an empty graph")


def _overview(paths: Mapping[Node, str], inside: str, most: int) -> list[Group]:
    paths = {node: path for node, path in paths.items() if not inside or inside in enclosing(path)}
    if len(paths) <= most or set(paths.values()) == {inside}:
        return [Group(None, [node]) for node in [*paths][:most]]
    return grouped(paths, most, inside)


def _module_named(name: str, paths: Sequence[str]) -> str:
    """The end of a path will do, if no other module has it."""
    if not isinstance(name, str):
        raise ArgumentError(f"'module' must be a str, found {type(name).__name__}.")
    modules = list(dict.fromkeys(each for path in paths for each in enclosing(path)))
    end = name.strip(f"/.{_CUT}")
    found = [each for each in ("", *modules) if each.lstrip("/") == end]
    found = found or [each for each in modules if each.endswith((f"/{end}", f".{end}"))]
    if not found:
        hint = did_you_mean(name, modules) if modules else " The model records no modules."
        raise GraphError(f"the graph has no module {name!r}.{hint}")
    if found[1:]:
        raise GraphError(f"{name!r} may be {found[0]!r} or {found[1]!r}. Give more of its path.")
    return found[0]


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


def _nearest(nodes: list[Node], paths: Mapping[Node, str], centre: Node, most: int) -> list[Node]:
    """Beyond the centre's own neighbours, nodes in or near its module come first."""
    neighbours: dict[Node, list[Node]] = {node: [] for node in (centre, *nodes)}
    for node in neighbours:
        for source in (value.node for value in node.inputs if value.node in neighbours):
            neighbours[node].append(source)
            neighbours[source].append(node)
    around = set(enclosing(paths[centre]))
    near, waiting = {centre}, dict.fromkeys(neighbours[centre], len(around) + 1)
    while waiting and len(near) < most:
        node = max(waiting, key=waiting.__getitem__)  # of equals, the one that was found first
        near.add(node)
        del waiting[node]
        for other in (other for other in neighbours[node] if other not in near):
            waiting.setdefault(other, len(around.intersection(enclosing(paths[other]))))
    return [node for node in (nodes if centre in nodes else neighbours) if node in near]


class _Boxes:
    """The box and the line of text for each group. `eligible` are the nodes that could be shown."""

    def __init__(
        self, paths: Mapping[Node, str], inside: str, groups: Sequence[Group], eligible: set[Node]
    ) -> None:
        self._paths, self._inside, self._groups, self._eligible = paths, inside, groups, eligible
        self._parents = {each for path in set(paths.values()) for each in enclosing(path)[:-1]}
        self._group_of = {node: group for group in groups for node in group.nodes}
        self._leaving = {  # the values that are read outside their own group
            value
            for node in paths
            for value in node.inputs
            if self._group_of.get(node) is not self._group_of.get(value.node)
        }

    def all(self) -> tuple[list[Box], list[str]]:
        boxes: dict[Group, Box] = {}
        lines, module = [], ""
        for group in self._groups:
            box = boxes[group] = self._box(group)
            read = self._read(group)
            above = (self._group_of[v.node] for v in read if v.node in self._group_of)
            box.inputs = [boxes[each] for each in dict.fromkeys(above)]
            if cut := [v.name for v in dict.fromkeys(read) if v.node not in self._group_of]:
                ends = [_end(name.rpartition("/")[2] or name, 24).lstrip(_CUT) for name in cut]
                box.cut = _CUT + listed(ends, None if len(", ".join(ends)) <= 24 else 1)
            if box.module and box.module != module:
                lines.append(f"in {box.module}:")
            module = box.module
            names = [_CUT * (v.node not in self._group_of) + v.name for v in read]
            sources = listed(names, None if len(group.nodes) == 1 else _MOST_OUTPUTS)
            lines.append(f"{'  ' * bool(module)}{box.title}({sources}) -> {box.label}")
        return [*boxes.values()], lines

    def _read(self, group: Group) -> list[Value]:
        inputs = (value for node in group.nodes for value in node.inputs)
        outer = [value for value in inputs if self._group_of.get(value.node) is not group]
        found = [v for v in outer if v.node in self._eligible or v.node in self._group_of]
        return found if len(group.nodes) == 1 else [*dict.fromkeys(found)]

    def _box(self, group: Group) -> Box:
        first, level = group.nodes[0], group.level
        mark = next(filter(None, map(_mark, group.nodes)), None)
        look = "trouble" if mark else "port" if first.op in (PULL, PUSH) else None
        suffix = f" ({mark})" * bool(mark)
        if level is None or len(group.nodes) == 1:
            path = self._paths[first]
            label = listed([_labelled(value, path) for value in first.outputs], _MOST_OUTPUTS)
            title = shorten(first.op_name, 44) + suffix
            return Box(title, label, look or "node", module=self._named(path))
        count, path = f"{len(group.nodes):,}", self._named(level.path)
        if level.kind in ("inputs", "outputs"):
            title = f"{count} {level.kind}"
        elif level.kind == "module" or (path and level.path not in self._parents):
            title = f"{path}: {count} nodes"
        else:
            title = f"{count} other nodes" + f" of {path}" * bool(path)
        values = [value for node in group.nodes for value in node.outputs]
        leaving = [value for value in values if value in self._leaving] or values
        shapes = [_labelled(value, level.path) for value in sorted(leaving, key=_rank)[::-1]]
        return Box(title + suffix, listed(shapes, 1), look or "module")

    def _named(self, path: str) -> str:
        """Less the module that the whole picture lies in."""
        return _end(path[len(self._inside) + 1 :] if self._inside else path, 40)


def _rank(value: Value) -> int:
    return len(value.shape.dims or ()) if value.shape else 0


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


def _labelled(value: Value, module: str) -> str:
    """The picture names the module already, so the value's name can do without it."""
    name = _CUT + value.name[len(module) + 1 :] if _lies_in(value.name, module) else value.name
    return _end(name, 24) + ("" if value.shape is None else f": {shorten(str(value.shape), 64)}")


def _lies_in(name: str, module: str) -> bool:
    return bool(module) and name.startswith(f"{module}/")


def _end(name: str, most: int) -> str:
    """Exported names differ at their ends, so the start goes, up to a separator if there is one."""
    name = printable(name)
    if len(name) <= most:
        return name
    end = name[1 - most :]
    parts = re.split("[/.]", name[-most:], maxsplit=1)
    return _CUT + (parts[-1] if parts[1:] and len(parts[-1]) >= most // 2 else end)
