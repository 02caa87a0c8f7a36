"""`graph.extract`: the part of a graph that lies between named values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opkit.core.dims import SymDim
from opkit.core.errors import ArgumentError, GraphError, did_you_mean
from opkit.core.text import listed
from opkit.graph.inference.driver import infer
from opkit.graph.ir.graph import Graph, Guard, Signature, Source, check_graph
from opkit.graph.ir.nodes import (
    ATEN,
    CANONICAL,
    PULL,
    Node,
    Value,
    is_a,
    is_check,
    post_order,
)
from opkit.graph.ir.rewriter import Rewriter, copied
from opkit.graph.ir.shapes import AXES, NUMBER, SEQUENCE, TensorShape

_MOST_NAMED = 5


def extract(
    graph: Graph, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    """A new graph that computes the values named in `outputs` from those named in `inputs`.

    Left out, they are the graph's own outputs, and those of its inputs that are needed. A new
    input has its inferred dtype and lengths. Values keep their names, and constants are shared.
    """
    check_graph(graph)
    graph = copied(graph)
    pushed = [(push.name, push.inputs[0]) for push in graph.pushes]
    ends = pushed if outputs is None else _named(outputs, "outputs", graph.values | dict(pushed))
    if not ends:
        raise ArgumentError("'outputs' must name at least one value.")
    starts = {} if inputs is None else _starts(inputs, dict(pushed) | graph.values)
    needed = _needed([value for _, value in ends], starts)
    lacking = [pull for pull in graph.pulls if pull in needed]
    if inputs is None:
        starts = {pull.outputs[0]: pull.name for pull in lacking}
        needed -= set(lacking)
    elif lacking:
        raise GraphError(_why_incomplete(graph, ends, starts, lacking))
    if not all(is_a(value.node, PULL) for value in starts):
        infer(graph)
    return _part(graph, starts, needed, ends)


def _named(names: Sequence[str], what: str, values: Mapping[str, Value]) -> list[tuple[str, Value]]:
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ArgumentError(f"{what!r} must be a list of names, found {names!r}.")
    found: dict[str, Value] = {}
    for name in names:
        if name not in values:
            raise GraphError(f"the graph has no value {name!r}.{did_you_mean(name, values)}")
        if name in found:
            raise ArgumentError(f"{what!r} names {name!r} twice.")
        found[name] = values[name]
    return list(found.items())


def _starts(names: Sequence[str], values: Mapping[str, Value]) -> dict[Value, str]:
    starts: dict[Value, str] = {}
    for name, value in _named(names, "inputs", values):
        if starts.setdefault(value, name) != name:
            raise ArgumentError(f"the inputs {starts[value]!r} and {name!r} are the same value.")
    return starts


def _needed(values: Sequence[Value], starts: Mapping[Value, str]) -> set[Node]:
    roots = [value.node for value in values if value not in starts]
    return set(post_order(roots, starts.__contains__))


def _why_incomplete(
    graph: Graph,
    ends: Sequence[tuple[str, Value]],
    starts: Mapping[Value, str],
    lacking: Sequence[Node],
) -> str:
    """It suggests the last values that do not depend on the given inputs, which close the cut."""
    needed = _needed([value for _, value in ends], starts)
    after, outside = set(starts), {pull.outputs[0] for pull in lacking}
    crossing: dict[str, None] = {}
    for node in (node for node in graph.nodes if node in needed):
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
            crossing |= {value.name: None for value in node.inputs if value in outside}
        elif not outside.isdisjoint(node.inputs):
            outside.update(node.outputs)
    crossing |= {value.name: None for _, value in ends if value in outside}
    pulls = [pull.name for pull in lacking]
    other = f", or else {_listed([*crossing])}" if after > set(starts) and crossing else ""
    return (
        f"the cut is incomplete: the outputs also depend on the graph's input {_listed(pulls)}.\n"
        f"Add {_listed(pulls)} to 'inputs'{'' if crossing.keys() == set(pulls) else other}."
    )


def _listed(names: Sequence[str]) -> str:
    return listed([*map(repr, names)], _MOST_NAMED)


def _part(
    graph: Graph, starts: Mapping[Value, str], needed: set[Node], ends: Sequence[tuple[str, Value]]
) -> Graph:
    state = {name for pull, name in graph._state_pulls.items() if pull in needed}
    needed = needed | _effects(graph, starts, state)
    rewriter = Rewriter(graph)
    for value, name in starts.items():
        _add_input(rewriter, value, name)
    for node in (node for node in graph.nodes if node in needed):
        if starts.keys().isdisjoint(node.outputs):
            rewriter.copy(node)
        else:
            _copy_beside_inputs(rewriter, node)
    part = rewriter.graph
    for name, value in ends:
        part.push(name, rewriter.new[value])
    part.state = {name: graph.state[name] for name in part._state_pulls.values()}
    part._signature = _signature(graph, part)
    return part


def _effects(graph: Graph, starts: Mapping[Value, str], state: set[str]) -> set[Node]:
    """The checks, and the updates of `state`, that the part's inputs are enough to compute."""
    at_hand = {*starts, *(p.outputs[0] for p, name in graph._state_pulls.items() if name in state)}
    roots = []
    for node in graph.nodes:
        if not is_a(node, PULL) and at_hand.issuperset(node.inputs):
            at_hand.update(node.outputs)
            if is_check(node) or graph._state_pushes.get(node) in state:
                roots.append(node)
    return set(post_order(roots, starts.__contains__))


def _add_input(rewriter: Rewriter, value: Value, name: str) -> None:
    """An input is a plain tensor, so a node after it restores any other domain."""
    part, shape = rewriter.graph, _input_shape(rewriter.old, value)
    node = part.add(CANONICAL, PULL, attributes={"shape": shape}, outputs=[name])
    part.pulls.append(node)
    if value.domain == NUMBER:
        options = {"is_length": True} if value.node.op == "sym_size" else {}
        node = part.add(
            ATEN, "sym_item", [node], attributes=options, outputs=[rewriter.unused(name)]
        )
    elif value.domain in AXES:
        encode = f"{value.domain.title().replace('_', '')}Encode"
        node = part.add(CANONICAL, encode, [node], outputs=[rewriter.unused(name)])
    rewriter.new[value] = node.outputs[0]


def _input_shape(graph: Graph, value: Value) -> TensorShape:
    if is_a(value.node, PULL):
        declared: TensorShape = value.node.attributes["shape"]
        return declared
    shape = graph._signature.defaults.get(value.name) or value.shape or TensorShape(None)
    if shape.domain == SEQUENCE:
        return shape
    dtype, stored = graph._signature.declared.get(value.name, (None, None))
    dims = stored if shape.dims is None else shape.dims
    plain = dims and [SymDim(dim.expr) if isinstance(dim, SymDim) else dim for dim in dims]
    named = Graph().pull(value.name, dtype if shape.dtype is None else shape.dtype, plain)
    found: TensorShape = named.attributes["shape"]
    return found


def _copy_beside_inputs(rewriter: Rewriter, node: Node) -> None:
    """Some of its outputs are inputs now, so what it computes for those goes unused."""
    given = {value: rewriter.new[value] for value in node.outputs if value in rewriter.new}
    values = dict(rewriter.graph.values)
    copy = rewriter.copy(node)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        if old in given and old.name in values:
            new.name = rewriter.unused(old.name)
            rewriter.graph.values |= {old.name: values[old.name], new.name: new}
    rewriter.new |= given


def _signature(graph: Graph, part: Graph) -> Signature:
    old, pulls = graph._signature, {pull.name for pull in part.pulls}
    kept = part.values.keys() - pulls
    return replace(
        old,
        guards=tuple(_guards(graph, part)),
        strides={name: each for name, each in old.strides.items() if name in pulls},
        fixed={name: each for name, each in old.fixed.items() if name not in pulls},
        defaults={name: each for name, each in old.defaults.items() if name in kept},
    )


def _guards(graph: Graph, part: Graph) -> Iterator[Guard]:
    """Those whose sizes can still be read from an input."""
    places = {pull.name: place for place, pull in enumerate(part.pulls)}
    lengths = {
        dim.name: Source(pull.name, axis)
        for pull in part.pulls
        for axis, dim in enumerate(pull.attributes["shape"].dims or ())
        if isinstance(dim, SymDim)
    }
    for guard in graph._signature.guards:
        sources = {
            name: source if source.input in places else lengths[name]
            for name, source in guard.sources.items()
            if source.input in places or name in lengths
        }
        if sources and len(sources) == len(guard.sources):
            last = max((source.input for source in sources.values()), key=places.__getitem__)
            yield Guard(guard.holds, sources, last)
