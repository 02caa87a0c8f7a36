"""The picture of a backward graph: its nodes in the order in which they run, and what they keep."""

from collections.abc import Mapping

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.nested import mapped
from opkit.transforms.autograd.engine import reachable
from opkit.transforms.autograd.formulas import OperatorNode, SavedTensor
from opkit.transforms.autograd.nodes import AccumulateGrad, Node
from opkit.transforms.autograd.views import gradient_edge
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten, text_size
from opkit.viz.picture import Picture, draw

_SMALL = 8.0
_BOX, _ROW, _GAP = 16, 34, 12
_MOST_NODES = 60


@draw.register
def _backward(
    root: Node, /, *, names: Mapping[str, Tensor] | None = None, most: int = 24
) -> Picture:
    """The first `most` nodes from a tensor's `grad_fn`. `names` gives the leaves their names."""
    if type(most) is not int or not 1 <= most <= _MOST_NODES:
        raise InvalidValueError(f"'most' must be from 1 to {_MOST_NODES}, found {most!r}.")
    nodes, leaves = _in_order(root), _leaves({} if names is None else names)
    shown = nodes[:most]
    titles = {node: shorten(leaves.get(node) or node.name(), 32) for node in shown}
    receives, lanes = _receives(nodes), _lanes(shown)
    width = max(text_size(title)[0] for title in titles.values()) + 12
    spots = {node: (lanes[node] * (width + _GAP), row * _ROW) for row, node in enumerate(shown)}

    canvas, lines = Canvas(), []
    first = (max(lanes.values()) + 0.5) * (width + _GAP) + _GAP
    second = first + max(text_size(text, _SMALL)[0] for text in [*receives.values(), "_" * 14]) + 20
    canvas.text(first, -14, "gets a gradient", size=_SMALL, colour=style.MUTED)
    canvas.text(second, -14, "has saved", size=_SMALL, colour=style.MUTED)
    for row, node in enumerate(shown, 1):
        x, y = spots[node]
        targets = [target for target in _targets(node) if target in spots]
        for to_x, to_y in map(spots.__getitem__, targets):
            canvas.line([(x, y + _BOX), (to_x, y + _ROW - 8), (to_x, to_y)], arrow=True)
        saved, is_broken = _saved(node)
        fill, edge = (style.PALE_BLUE, style.BLUE) if node.edges else (style.PANEL, style.MUTED)
        if is_broken:
            fill, edge = style.PALE_ORANGE, style.ORANGE
        canvas.box(x - width / 2, y, width, _BOX, fill=fill, edge=edge, weight=1)
        canvas.text(x, y + _BOX / 2, titles[node], align="center")
        canvas.text(first, y + _BOX / 2, receives[node], size=_SMALL)
        canvas.text(second, y + _BOX / 2, saved, size=_SMALL)
        sends = ", ".join(str(shown.index(target) + 1) for target in targets)
        facts = [("gets", receives[node]), ("saved", saved), ("sends to", sends)]
        lines.append(f"{row} {titles[node]}: " + "; ".join(f"{a} {b}" for a, b in facts if b))
    if len(shown) < len(nodes):
        lines.append(f"{len(shown)} of {len(nodes):,} nodes")
        canvas.text(0, canvas.bottom + 12, lines[-1], align="center", colour=style.MUTED)
    return canvas.picture("\n".join(line.removesuffix(": ") for line in lines))


def _targets(node: Node) -> list[Node]:
    return list(dict.fromkeys(edge.node for edge in node.edges if edge))


def _in_order(root: Node) -> list[Node]:
    """As the engine runs them, with each leaf just after the last node that sends to it."""
    steps = [n for n in reachable([root]) if n is root or not isinstance(n, AccumulateGrad)]
    last_sender = {target: node for node in steps for target in _targets(node)}
    order = []
    for node in steps:
        leaves = [target for target in _targets(node) if isinstance(target, AccumulateGrad)]
        order += [node, *(leaf for leaf in leaves if last_sender[leaf] is node)]
    return order


def _lanes(shown: list[Node]) -> dict[Node, int]:
    """A node keeps its column from its first sender down, so that no line runs through a box."""
    lanes, waiting = {shown[0]: 0}, {shown[0]}
    for node in shown:
        waiting.remove(node)
        for target in sorted(_targets(node), key=lambda target: not target.edges):
            if target in shown and target not in lanes:
                lanes[target] = min(set(range(len(shown))) - {lanes[other] for other in waiting})
                waiting.add(target)
    return lanes


def _leaves(names: Mapping[str, Tensor]) -> dict[Node, str]:
    if not isinstance(names, Mapping) or not all(isinstance(x, Tensor) for x in names.values()):
        raise ArgumentError("'names' must be a dict from each leaf's name to the tensor.")
    edges = {name: gradient_edge(tensor) for name, tensor in names.items()}
    return {
        edge.node: f"{name}.grad" for name, edge in edges.items() if edge and not edge.node.edges
    }


def _receives(nodes: list[Node]) -> dict[Node, str]:
    """The dtype and shape of each gradient that arrives. The root's is the caller's to give."""
    found: dict[Node, dict[int, str]] = {node: {} for node in nodes}
    for edge in (edge for node in nodes for edge in node.edges if edge):
        found[edge.node][edge.output] = f"{edge.descriptor.dtype}{list(edge.descriptor.lens)}"
    return {
        node: shorten(", ".join(outputs[place] for place in sorted(outputs)), 48)
        for node, outputs in found.items()
    }


def _saved(node: Node) -> tuple[str, bool]:
    """The tensors that a node keeps, and whether it is certain to fail if it runs."""
    if not isinstance(node, OperatorNode):
        return "", False
    if node.formulas is None:
        return "nothing: it has no formula", True
    if node.holds_tensors and not node.values:
        return "tensors that are freed now", True
    names = [argument.name for argument in node.schema.arguments]
    parts, is_broken = [], False
    for place, value in sorted(node.values.items()):
        items: list[object] = []
        mapped(items.append, value)
        if tensors := [item for item in items if isinstance(item, SavedTensor)]:
            changed = any(each.data.storage.version != each.version for each in tensors)
            name = names[place] if place < len(names) else "result"
            parts.append(name + " (changed since)" * changed)
            is_broken |= changed
    return shorten(", ".join(parts), 64), is_broken
