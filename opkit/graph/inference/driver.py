"""`graph.infer`: the nodes in turn, each building on the conditions of those before it.

The conditions and the fresh symbols are held by the shape environment (`ShapeEnv`).
"""

import copy
from collections.abc import Mapping
from typing import Any

from opkit.core.conditions import require
from opkit.core.dims import SymDim, simplified, symbol
from opkit.core.dtypes import FLOATS
from opkit.core.errors import IndexingError, ShapeError
from opkit.core.shape_env import ShapeEnv, current, recording
from opkit.graph.inference.explanations import DataSources, clash
from opkit.graph.inference.meta_rule import builtin_rule, with_fresh_symbols
from opkit.graph.inference.report import Report, Requirement, Unknown, disagreements, requirements
from opkit.graph.inference.rules import Rule, annotate, check_rule, is_ready, shape_erase
from opkit.graph.inference.sizes import holds_at, names_in
from opkit.graph.inference.trust import Bridges
from opkit.graph.ir.dialect import dialect_of
from opkit.graph.ir.graph import Graph, Source, check_graph
from opkit.graph.ir.nodes import Node, Value, is_check
from opkit.graph.ir.shapes import AssumingDim, Assumption, NoShape, TensorShape, pass_on, symbols


def infer(graph: Graph, rule: Rule | None = None) -> Report:
    """Give every node its shapes afresh, dead nodes too, by the built-in rules or by `rule`.

    Shapes that cannot fit raise an error that names the node and where the lengths came from.
    A shape that cannot be known is no error: the report says why.
    """
    check_graph(graph)
    rule = builtin_rule() if rule is None else rule
    check_rule(rule)
    declared = [name for pull in graph.pulls for name in symbols(pull.attributes.get("shape"))]
    with recording(ShapeEnv(dict.fromkeys([*declared, *sorted(graph.symbols())]))) as shape_env:
        state = _Inference(graph, rule)
        try:
            state.infer_nodes({})
        except (ShapeError, IndexingError) as error:
            if not state.node.inputs:  # a guard on an input, which says all there is to say
                raise
            imposed = list(zip(shape_env.conditions, state.condition_nodes, strict=False))
            shape_env.keep_first(len(imposed))
            error.args = ("\n".join([str(error), *clash(state.node, imposed)]),)
            raise
        needed = requirements(shape_env, state.condition_nodes)
        _simplify_again(graph)
        bridges, on_trust = state.bridge()
        assumptions = _attach_assumptions(graph)
        _attach_narrow_types(graph)
        values = {name: value.shape for name, value in graph.values.items()}
        differing = list(disagreements(graph._signature.declared, values, shape_env))
    return Report(
        values,
        needed + state.unsolved,
        state.unknowns() + bridges.misfits,
        state.by_symbol,
        state.by_value | bridges.causes,
        assumptions,
        _open_checks(graph),
        _defaults_that_decide_shapes(graph),
        differing,
        state.unsupported,
        _taken_on_trust=bridges.taken,
        _conditions_on_trust=on_trust,
    )


def infer_body(graph: Graph, given: Mapping[Node, TensorShape]) -> list[Unknown]:
    """Infer a subgraph from the shapes of its inputs. Returns where its outputs' were lost."""
    state = _Inference(graph, builtin_rule())
    state.infer_nodes(given)
    pass_on(each for v in graph.values.values() if v.shape for each in v.shape._assumes)
    causes = (state.by_value.get(push.inputs[0].name) for push in graph.pushes)
    return [cause for cause in causes if cause is not None]


class _Inference:
    """One pass over a graph. It notes which node imposed each condition and lost each length."""

    def __init__(self, graph: Graph, rule: Rule) -> None:
        self.graph, self.rule = graph, rule
        self.node: Node  # the one being inferred
        self.condition_nodes: list[str] = []  # for each condition in the shape environment
        self.unsolved: list[Requirement] = []  # guards that are beyond the algebra of lengths
        self.by_value: dict[str, Unknown] = {}
        self.by_symbol: dict[str, Unknown] = {}
        self.losses: list[tuple[Unknown, str | None]] = []  # each with its fresh symbol, if any
        self.unsupported: set[str] = set()  # the reasons why some node has no rule
        self.data = DataSources(self.by_value)

    def infer_nodes(self, given: Mapping[Node, TensorShape]) -> None:
        shape_env, live = current(), _live(self.graph)
        for node in self.graph.nodes:
            shape_erase(node)
        for node in self.graph.nodes:
            if node in given:
                node.outputs[0].shape = given[node]
            elif node in live:
                count = len(shape_env.conditions)
                self._visit(node, shape_env)
                if not node.inputs:
                    self._require_guards(node)
                self.condition_nodes += [node.name] * (len(shape_env.conditions) - count)
        # A dead node does not run, so what it needs is neither reported nor built upon.
        scratch_env = None
        for node in (node for node in self.graph.nodes if node not in live and node not in given):
            if scratch_env is None or scratch_env.conditions:
                scratch_env = ShapeEnv(parent=shape_env)
                scratch_env.lasting = shape_env.lasting
            with recording(scratch_env):
                self._visit(node, scratch_env)

    def bridge(self) -> tuple[Bridges, list[Requirement]]:
        """Go on past unknown operators, with stored shapes. Also returns what those call for."""
        bridges = Bridges(self.graph, self.by_value)
        with recording(ShapeEnv(parent=current())) as shape_env:
            bridges.cross(lambda node: self._visit(node, shape_env))
        return bridges, requirements(shape_env, bridges.condition_nodes)

    def _visit(self, node: Node, shape_env: ShapeEnv) -> None:
        self.node = node
        conditions, fresh = len(shape_env.conditions), len(shape_env.fresh)
        causes = [self.by_value[v.name] for v in node.inputs if v.name in self.by_value]
        why = self._missing_rule(node) if causes else None
        is_own = why is not None or not causes
        if why is None:
            why = self._apply_rule(node) if is_ready(node) else causes[0].why
        if not any(value.shape for value in node.outputs):
            shape_env.keep_first(conditions)  # they were for an answer that never came
            if (missing := self._missing_rule(node)) is not None:
                self.unsupported.add(missing)
            else:
                partial = dialect_of(node).partial_shapes(node)
                for value, shape in zip(node.outputs, partial, strict=True):
                    value.shape = shape
        if why is not None and is_own:
            node.problem = NoShape(why)
            causes.append(Unknown(node.name, why))
            self.losses.append((causes[-1], None))
        for value in node.outputs if causes else ():
            if _what_is_missing(value.shape):
                self.by_value[value.name] = causes[0]
            if value.shape and any(dim is None for dim in value.shape.dims or ()):
                with_fresh_symbols(value)
        for name, reason in shape_env.fresh[fresh:]:
            if causes and why is not None:
                self.by_symbol[name] = causes[0]
            else:
                self.by_symbol[name] = self.data.cause(node, reason)
                self.losses.append((self.by_symbol[name], name))

    def _require_guards(self, pull: Node) -> None:
        for holds, sources, blamed in self.graph._signature.guards:
            if blamed == pull.name:
                lengths = {name: _size(self.graph, source) for name, source in sources.items()}
                is_sized = all(length is not None for length in lengths.values())
                if (truth := holds_at(holds, lengths) if is_sized else None) is None:
                    self.unsolved.append(Requirement(holds, pull.name))
                else:
                    require(truth, f"input {pull.name!r}: the program was exported for {holds}.")

    def _missing_rule(self, node: Node) -> str | None:
        if not self.rule.recognize(node.dialect):
            return f"no rule recognizes the dialect {node.dialect!r} of {node.op_name}."
        return dialect_of(node).why_unsupported(node)

    def _apply_rule(self, node: Node) -> str | None:
        """Attach the node's shapes, and say why if a rank or a length is missing."""
        if not self.rule.recognize(node.dialect):
            return self._missing_rule(node)
        if reason := annotate(node, self.rule):
            return reason.why
        for value in node.outputs:
            if value.shape is None:
                return f"the rule gave no shape for {node.op_name}."
            if missing := _what_is_missing(value.shape):
                why = f"{missing} is not {'known' if node.inputs else 'declared'}."
                return getattr(value.shape, "why", why)  # a function's body may have said more
        return None

    def unknowns(self) -> list[Unknown]:
        """The losses. A fresh symbol counts only if no condition has since replaced it."""
        shapes = {id(value.shape): value.shape for value in self.graph.values.values()}
        left = {name for shape in shapes.values() for name in symbols(shape)}
        return list(dict.fromkeys(loss for loss, name in self.losses if not name or name in left))


def _size(graph: Graph, source: Source) -> Any:
    dims, axis = graph[source.input].node.attributes["shape"].dims or (), source.axis
    return source.size(dims[axis]) if axis is not None and axis < len(dims) else None


def _what_is_missing(shape: TensorShape | None) -> str | None:
    if shape is None or shape.dims is None:
        return "its rank"
    return "one of its lengths" if any(dim is None for dim in shape.dims) else None


def _live(graph: Graph) -> set[Node]:
    """The nodes that feed an output or a check. While a graph has no output, all count."""
    live = {*(graph._all_pushes or graph.nodes), *graph._all_pulls, *filter(is_check, graph.nodes)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(value.node for value in node.inputs)
    return live


def _simplify_again(graph: Graph) -> None:
    """Conditions that came later simplify earlier lengths too. An input's own name stays."""
    shape_env, done = current(), dict[int, Any]()
    for node in graph.nodes if shape_env.conditions else ():
        for value in node.outputs if node.inputs else ():
            shape = value.shape
            if shape is None or not any(isinstance(dim, SymDim) for dim in shape.dims or ()):
                continue
            if id(shape) not in done:
                dims = [
                    dim if getattr(dim, "name", None) in shape_env.inputs else simplified(dim)
                    for dim in shape.dims or ()
                ]
                done[id(shape)] = shape, shape.with_dims(dims)
            value.shape = done[id(shape)][1]


def _attach_assumptions(graph: Graph) -> dict[Assumption, str]:
    """Give each shape its inputs' assumptions too. Returns each with the node that made it."""
    why = "as the program was exported for."
    guards = tuple(Assumption(guard.holds, why) for guard in graph._signature.guards)
    made: dict[Assumption, str] = {}
    resting: dict[Value, tuple[Assumption, ...]] = {}
    for node in graph.nodes:
        for value, shape in ((v, v.shape) for v in node.outputs if v.shape is not None):
            own = [each for each in shape._assumes if each in made or _is_open(each)]
            made |= {each: node.name for each in own if each not in made}
            inherited = (each for source in node.inputs for each in resting.get(source, guards))
            assumes = resting[value] = tuple(dict.fromkeys([*inherited, *own])) or guards
            if assumes or shape._assumes:
                value.shape = _with_assumptions(shape, assumes)
    return made


def _attach_narrow_types(graph: Graph) -> None:
    for name, dtype in graph._signature.narrow.items():
        if (value := graph.values.get(name)) is not None and value.shape is not None:
            value.shape = copy.copy(value.shape)  # nodes that are alike share one shape
            value.shape.narrow = dtype


def _is_open(assumption: Assumption) -> bool:
    """Whether the conditions leave room for a size that breaks it."""
    lengths = {name: symbol(name) for name in names_in(assumption.holds)}
    return holds_at(assumption.holds, lengths) is not True


def _with_assumptions(shape: TensorShape, assumes: tuple[Assumption, ...]) -> TensorShape:
    other = copy.copy(shape)  # nodes that are alike share one shape
    other._assumes = assumes
    other.dims = shape.dims and tuple(
        AssumingDim(dim, assumes) if isinstance(dim, SymDim) else dim for dim in shape.dims
    )
    return other


def _open_checks(graph: Graph) -> list[tuple[str, str]]:
    """What only a run can check. The checks that sizes settle have become conditions."""
    strides = graph._signature.strides.items()
    found = [(name, f"its strides must be {wanted}.") for name, wanted in strides]
    for node in filter(is_check, graph.nodes):
        if (shape := node.outputs[0].shape) is None or shape.contents is None:
            found.append((node.name, node.attributes["message"]))
    return found


def _defaults_that_decide_shapes(graph: Graph) -> list[str]:
    """The defaults whose lengths may vary, or whose elements inference may have used."""
    read = {value for node in graph.nodes if _reads_floats(node) for value in node.inputs}
    found = []
    for name, declared in graph._signature.defaults.items():
        if (shape := graph[name].shape) is not None:
            is_read = shape.dtype not in FLOATS or graph[name] in read
            if shape != declared or (is_read and (shape.contents is not None or shape.ends)):
                found.append(name)
    return found


def _reads_floats(node: Node) -> bool:
    """Whether floats among its operands may decide a length, here or further on."""
    has_elements = any(value.shape and value.shape.contents for value in node.outputs)
    return has_elements or dialect_of(node).shape_depends_on_floats(node)
