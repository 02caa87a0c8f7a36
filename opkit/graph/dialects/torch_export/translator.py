"""Translating the calls of an FX graph into nodes.

An operator that opkit has becomes one node. Any other is replaced by a decomposition in which opkit
has every operator, and if there is none it becomes one unknown node, which holds the reason.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opkit.core.errors import OpkitError, UnsupportedError
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import COND, NUMBER_OPS, SQUEEZE, add_check
from opkit.graph.dialects.torch_export.aliasing import (
    Example,
    Variable,
    View,
    add_call,
    laid_out,
)
from opkit.graph.dialects.torch_export.calls import (
    IN_PLACE_VIEWS,
    Call,
    as_view,
    has_no_elements,
    listed,
    plain,
    portable,
    resize_outs,
    returned,
    squeezed_axes,
    variables_in,
    why_foreign,
    why_not_held,
    why_not_whole,
)
from opkit.graph.dialects.torch_export.decomposition import Autocast, Decomposer
from opkit.graph.dialects.torch_export.squeezes import check_that_axes_stay, is_harmless
from opkit.graph.ir.graph import Graph, unused_name
from opkit.graph.ir.nodes import (
    ASSERT,
    ASSERT_SHAPE,
    ATEN,
    Constant,
    Node,
    Value,
    as_value,
    is_check,
    post_order,
    substituted,
)
from opkit.graph.ir.rewriter import copied
from opkit.graph.ir.shapes import TensorShape

_NUMBER_NAMES = {"_local_scalar_dense": "sym_item", "item": "sym_item"}
_ROUNDINGS = ("sym_item", "sym_int", "sym_trunc", "sym_floor", "sym_ceil", "sym_round")
_RANGE_CHECKS = ("sym_constrain_range", "sym_constrain_range_for_size")
_CHECKS = ("_assert_scalar", "_assert_async", "_assert_tensor_metadata", *_RANGE_CHECKS)


class _Undecomposable(Exception):
    """A decomposition needs something that opkit lacks."""


@dataclass(frozen=True)
class Translator:
    """Adds nodes to `graph`. A block or a decomposition gets a copy with other settings."""

    graph: Graph
    tracks_views: bool  # which takes time, and matters only to a program that writes
    decomposer: Decomposer = field(default_factory=Decomposer)
    autocast: Autocast | None = None
    is_trial: bool = False  # of a decomposition, which is given up if it needs an unknown node
    decomposing: tuple[OpOverload, ...] = ()  # so that no rule leads back to its own operator
    effects: list[Value] = field(default_factory=list)  # unknown nodes that may do anything
    modules: dict[Node, str] = field(default_factory=dict)  # the path of each node's nn.Module
    squeezes: dict[Node, Node] = field(default_factory=dict)  # the squeeze after each such check

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], name: str = "") -> Any:
        """Translate the module's graph, and return its outputs. `name` is for a decomposition."""
        env = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        outputs = module.graph.output_node().args[0]
        last = next(iter(listed(outputs)), None)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                env[node] = self._attribute(operator.attrgetter(node.target)(module), node)
            elif node.op not in ("placeholder", "output"):
                args, kwargs = _looked_up([node.args, node.kwargs], env)
                own = node.name if not name else name if node is last else f"{name}_{node.name}"
                start = len(self.graph.nodes)
                try:
                    env[node] = self._translate(
                        node.target, args, kwargs, node.meta.get("val"), own
                    )
                except OpkitError as error:
                    raise error.within(f"node {node.name!r}") from None
                self._note_module(node, start)
        return _looked_up(outputs, env)

    def _note_module(self, node: fx.Node, start: int) -> None:
        """The nodes since `start` come from `node`. Those of a block have their own modules."""
        if not self.is_trial and (stack := node.meta.get("nn_module_stack")):
            path, _ = [*stack.values()][-1]
            for made in self.graph.nodes[start:] if path else ():
                self.modules.setdefault(made, path)

    def constant(self, tensor: torch.Tensor, example: Example, name: str) -> Variable:
        """A copy of a weight, or an unknown node if opkit cannot hold it."""
        if why := why_not_held(tensor):
            return self.unknown("constant", [], example, name, why)  # type: ignore[no-any-return]
        data: object
        if has_no_elements(tensor):  # the shapes can still be inferred
            data = Constant(TensorShape(tuple(tensor.shape), plain(tensor.dtype)), _refuse_to_load)
        else:
            data = tensor.detach().cpu().resolve_neg()
        node = self.graph.constant(data, unused_name(name, self.graph.values))
        return Variable(as_value(node), example)

    def unknown(self, op: str, args: object, example: Example, name: str, why: str = "") -> Any:
        """A node that cannot run. Unless `why` is given, the reason is that opkit lacks `op`."""
        if self.is_trial:
            raise _Undecomposable
        return self._add(op, variables_in(args), {"why": why} if why else {}, example, name)

    def live_nodes(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes that the roots or a check need, in order."""
        spare = {check for check, node in self.squeezes.items() if is_harmless(node, self.graph)}
        checks = (node for node in self.graph.nodes if is_check(node) and node not in spare)
        live = set(post_order([*roots, *checks]))
        for value in (value for value in self.effects if value.node not in live):
            add_check(self.graph, ASSERT, [value], f"{value.name!r} must run: it may write.")
            live.update(post_order(self.graph.nodes[-1:]))
        return [node for node in self.graph.nodes if node in live]

    def _attribute(self, found: object, node: fx.Node) -> object:
        if isinstance(found, torch.Tensor):
            return self.constant(found, node.meta.get("val", found), "constant")
        return found

    def _translate(
        self, target: Any, args: list[Any], kwargs: dict[str, Any], example: Example, name: str
    ) -> Any:
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if isinstance(target, HigherOrderOperator):
            return self._higher_order(target._name, args, kwargs, example, name)
        if number_op := _number_op(target):
            is_length = number_op in _ROUNDINGS and _is_natural(example)
            return self._add(
                number_op, args, {"is_length": True} if is_length else {}, example, name
            )
        if not isinstance(target, OpOverload):
            return self.unknown(getattr(target, "__name__", str(target)), args, example, name)
        call = Call(target, args, kwargs)
        if call.name in _CHECKS:
            return self._check(call)
        if call.name == "copy_":
            return self._copy(call, name)
        if call.name in IN_PLACE_VIEWS:
            args[0].is_reshaped |= call.name not in ("detach_", "requires_grad_")
            call = as_view(call)
        if call.name == "as_strided":
            return self._as_strided(call, example, name)
        results = self._call(call, example, name)
        if call.written_names:
            return returned(call, results)
        return self._with_views(call, results, example, name) if self.tracks_views else results

    def _call(self, call: Call, example: Example, name: str) -> Any:
        """New variables for the results of a call. It writes to operands where the call does."""
        op, args, kwargs = call = portable(call, example)
        op_name = op._name
        if foreign := why_foreign(each.example for each in call.operands):
            # The node that made the operand has the reason, and this one adds none of its own.
            return self._unknown_call(call, example, name, foreign, is_blamed=False)
        if why := why_foreign(listed(example)):
            return self._unknown_call(call, example, name, why)
        if self.autocast and self.autocast.may_cast(call):
            module = self.decomposer.with_casts(call, self.autocast)
            if module and (results := self._expand(module, call, example, name)):
                return results[0]
            why = f"opkit cannot compute {op_name} under autocast."
            return self._unknown_call(call, example, name, why)
        if call.name == "squeeze" and (axes := squeezed_axes(call)):
            checks = [*check_that_axes_stay(self.graph, args[0], axes)]
            result = self._add(SQUEEZE, [args[0], axes], {}, example, name)
            self.squeezes.update(dict.fromkeys(checks, self.graph.nodes[-1]))
            return result
        ours = find_op(op_name)
        why = why_not_whole(ours, call) if ours else ""
        if ours and why is None:
            return self._add(ours, args, kwargs, example, name)
        if op not in self.decomposing:
            inner = replace(self, decomposing=(*self.decomposing, op))
            resize_outs(call, example)
            for module in self.decomposer.decompositions(call):
                if results := inner._expand(module, call, example, name):
                    return results[0]
        return self._unknown_call(call, example, name, why or "")

    def _add(
        self,
        op: Operator | str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        example: Example,
        name: str,
    ) -> Any:
        """Add one node. Returns a variable for each result, nested like the example."""
        is_many = isinstance(example, list | tuple)
        if is_many and not example and isinstance(op, Operator):
            return []
        count = sum(each is not None for each in example) if is_many else 0
        names = [f"{name}.{place}" for place in range(count)]
        outputs = [unused_name(each, self.graph.values) for each in names or [name]]
        args, kwargs = plain([list(args), kwargs])
        node = self.graph.add(ATEN, op, args, attributes=kwargs, outputs=outputs, name=name)
        if not is_many:
            return Variable(node.outputs[0], example)
        values = iter(node.outputs)
        return [None if each is None else Variable(next(values), each) for each in example]

    def _unknown_call(
        self, call: Call, example: Example, name: str, why: str, is_blamed: bool = True
    ) -> Any:
        """Whatever the call writes to is unknown from here on, like its results."""
        results = self.unknown(call.op._name, call.operands, example, name, why)
        node = self.graph.nodes[-1]
        if not is_blamed:
            node.attributes["follows"] = True
        for operand in call.written:
            operand.root.write(self.graph, node.outputs[0])
        return results

    def _expand(
        self, module: fx.GraphModule, call: Call, example: Example, name: str
    ) -> list[Any] | None:
        """A list that holds the results of a decomposition, or None if it will not do."""
        inputs = module.graph.find_nodes(op="placeholder")
        pairs = zip(call.operands, inputs, strict=True)
        copies = [Variable(each.read(), node.meta.get("val", each.example)) for each, node in pairs]
        start = len(self.graph.nodes)
        try:
            inner = replace(self, tracks_views=needs_views(module), autocast=None, is_trial=True)
            results = _like(inner.run(module, copies, name), example)
        except _Undecomposable:
            self.graph._truncate(start)
            return None
        for operand, copy in zip(call.operands, copies, strict=True):
            if copy.writes:
                operand.write(self.graph, copy.read())
        return [results]

    def _with_views(self, call: Call, results: Any, example: Example, name: str) -> Any:
        """The results, of which each that is a view now knows its base."""
        returns, operands = call.op._schema.returns, call.operands
        found = listed(results)
        is_view = bool(returns) and returns[0].alias_info is not None
        places = self.decomposer.viewed_operands(call) or [0 if is_view else None] * len(found)
        frozen = call.with_operands([Variable(each.read(), each.example) for each in operands])

        def view(result: int, place: int) -> View:
            def take(base: Value) -> Value:
                given = frozen.operands
                given[place] = Variable(base, given[place].example)
                again = replace(self, autocast=None)._call(call.with_operands(given), example, name)
                return listed(again)[result].read()  # type: ignore[no-any-return]

            arguments = [frozen.argument(each.name) for each in call.op._schema.arguments[1:]]
            return View(operands[place], call.name, plain(arguments), take)

        linked = [
            each if place is None else Variable(each.read(), each.example, view(result, place))
            for result, (each, place) in enumerate(zip(found, places, strict=True))
        ]
        return linked if isinstance(results, list) else linked[0]

    def _copy(self, call: Call, name: str) -> Variable:
        """Every other in-place operator is decomposed into a functional one and this."""
        target: Variable = call.args[0]
        source = call.args[1]
        if not isinstance(source, Variable) or not isinstance(source.example, torch.Tensor):
            source = self._add(ops.aten.fill.Scalar, [target, source], {}, target.example, name)
        elif _description(source.example) != _description(target.example):
            copy = Call(torch.ops.aten.copy.default, [target, source], {})
            source = self._call(copy, target.example, name)
        target.write(self.graph, source.read())
        return target

    def _as_strided(self, call: Call, example: Example, name: str) -> Any:
        """It reads the memory of its input's root, which must be laid out as it was in PyTorch."""
        given: Variable = call.args[0]
        root, offset = given.root, call.argument("storage_offset")
        if offset is None:
            offset = given.example.storage_offset()
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(root.example)
        is_whole = is_dense and statically_known_true(root.example.storage_offset() == 0)
        if isinstance(offset, torch.SymInt) or not is_whole:
            why = "opkit cannot tell where in memory the input of aten::as_strided lies."
            return self._unknown_call(call, example, name, why)
        window = plain([call.argument("size"), call.argument("stride"), offset])

        def take(base: Value) -> Value:
            memory = laid_out(self.graph, base, root.example)
            return add_call(self.graph, ops.aten.as_strided.default, memory, *window)

        return Variable(take(root.read()), example, View(root, call.name, window, take))

    def _check(self, call: Call) -> None:
        subject, *rest = plain(call.args)
        if not isinstance(subject, Value):  # a plain number, which export has checked
            return
        if call.name == "_assert_tensor_metadata":
            if (shape := plain(call.argument("size"))) is not None:
                message = f"the program asserts that {subject.name!r} has shape {shape}."
                add_check(self.graph, ASSERT_SHAPE, [subject], message, shape=shape)
        elif call.name in _RANGE_CHECKS:
            least = 0 if call.name == "sym_constrain_range_for_size" else None
            for op, word, limit in (
                ("ge", "least", call.kwargs.get("min", least)),
                ("le", "most", call.kwargs.get("max")),
            ):
                if limit is not None:
                    holds = add_call(self.graph, f"sym_{op}", subject, limit)
                    message = f"the program asserts that {subject.name!r} is at {word} {limit}."
                    add_check(self.graph, ASSERT, [holds], message)
        else:
            said = f", or the program fails with {rest[0]!r}" if rest else ""
            add_check(self.graph, ASSERT, [subject], f"{subject.name!r} must be true{said}.")

    # Higher-order operators, which take graphs.

    def _higher_order(
        self, op: str, args: list[Any], kwargs: dict[str, Any], example: Example, name: str
    ) -> Any:
        why = f"opkit has no higher-order operator {op}."
        if op == "wrap_with_set_grad_enabled":
            has_grad, body, *operands = args
            results = self.run(body, operands)
            return results if has_grad else substituted(results, Variable, self._detached)
        if op == "wrap_with_autocast":
            device, dtype, is_enabled, _, body, *operands = args
            autocast = Autocast(device, dtype or torch.get_autocast_dtype(device))
            is_other = self.autocast is not None and self.autocast.device != device
            outer = self.autocast if is_other else None
            return replace(self, autocast=autocast if is_enabled else outer).run(body, operands)
        if op == "cond":
            if (results := self._cond(args, example, name)) is not None:
                return results
            why = "a branch of cond writes to an operand, and opkit's subgraphs cannot."
        results = self.unknown(op, [args, kwargs], example, name, why)
        self.effects.append(self.graph.nodes[-1].outputs[0])
        return results

    def _detached(self, result: Variable) -> Variable:
        """No gradient flows out of a `no_grad` block."""
        if not isinstance(result.example, torch.Tensor) or not result.example.is_floating_point():
            return result
        detach, name = torch.ops.aten.detach.default, f"{result.read().name}_detach"
        return self._translate(detach, [result], {}, result.example, name)  # type: ignore[no-any-return]

    def _cond(self, args: list[Any], example: Example, name: str) -> Any:
        """None if a branch writes to an operand."""
        test, if_true, if_false, operands = args
        if not isinstance(test, Variable):
            return self.run(if_true if test else if_false, operands)
        branches = {
            "then_branch": self._subgraph(if_true, operands),
            "else_branch": self._subgraph(if_false, operands),
        }
        if None in branches.values():
            return None
        if isinstance(test.example, torch.Tensor) and test.example.dtype != torch.bool:
            test = self._add(ops.aten.ne.Scalar, [test, 0], {}, None, f"{name}_test")
        results = self._add(COND, [test, *variables_in(operands)], branches, example, name)
        return substituted(results, Variable, self._as_example)

    def _subgraph(self, module: fx.GraphModule, operands: list[Any]) -> Graph | None:
        """None if it writes to an operand."""
        inner = replace(self, graph=Graph(), effects=[], squeezes={})
        inputs, graph = list(operands), inner.graph
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if isinstance(operands[place], Variable):
                pull = as_value(graph.pull(node.name, None, None))
                example = node.meta.get("val", operands[place].example)
                inputs[place] = inner._as_example(Variable(pull, example))
        results = [each for each in listed(inner.run(module, inputs)) if each is not None]
        if any(each.writes for each in variables_in(inputs)):
            return None
        for result in results:
            value = result.read() if isinstance(result, Variable) else graph.constant(result)
            graph.push(as_value(value).name, value)
        inner.squeezes.clear()  # their checks stay, since the calls after the branch are not seen
        return copied(graph, inner.live_nodes([*graph.pulls, *graph.pushes]))

    def _as_example(self, given: Variable) -> Variable:
        """A number enters and leaves a subgraph as a 0-dim tensor."""
        if isinstance(given.example, torch.Tensor):
            return given
        return Variable(add_call(self.graph, "sym_item", given.read()), given.example)


def needs_views(module: fx.GraphModule) -> bool:
    """Whether it matters which tensors share memory: some call writes, or reads a whole storage."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    calls = (Call(n.target, [*n.args], n.kwargs) for n in nodes if isinstance(n.target, OpOverload))
    return any(
        call.name.startswith("as_strided")
        or (bool(call.written_names) and call.name not in IN_PLACE_VIEWS)
        for call in calls
    )


def _refuse_to_load() -> NoReturn:
    raise UnsupportedError("it has no elements: the model was exported without its weights.")


def _looked_up(item: Any, env: dict[fx.Node, Any]) -> Any:
    """FX's nested arguments as plain lists and dicts, with what each node stands for."""
    if isinstance(item, fx.Node):
        return env[item]
    if isinstance(item, list | tuple):
        return [_looked_up(part, env) for part in item]
    if isinstance(item, dict):
        return {name: _looked_up(part, env) for name, part in item.items()}
    return item


def _description(example: torch.Tensor) -> object:
    return example.dtype, [n if isinstance(n, int) else n.node.expr for n in example.shape]


def _like(results: Any, example: Example) -> Any:
    """A decomposition's results, as new variables with the call's own examples."""
    if example is None:
        return None
    found, examples = listed(results), listed(example)
    if len(found) != len(examples):
        raise _Undecomposable

    def checked(result: Any, wanted: Example) -> Any:
        if isinstance(wanted, torch.Tensor):
            made: Example = getattr(result, "example", None)
            if getattr(made, "dtype", None) != wanted.dtype or made.ndim != wanted.ndim:
                raise _Undecomposable
        return Variable(result.read(), wanted) if isinstance(result, Variable) else result

    variables = list(map(checked, found, examples))
    return variables if isinstance(example, list | tuple) else variables[0]


def _number_op(target: object) -> str | None:
    name = getattr(target, "__name__", "").partition(".")[0]
    if isinstance(target, OpOverload) and not name.startswith("sym_"):
        return _NUMBER_NAMES.get(name) if target.namespace == "aten" else None
    name = f"sym_{name.strip('_').removeprefix('sym_')}"
    return name if name in NUMBER_OPS else None


def _is_natural(example: Example) -> bool:
    return isinstance(example, torch.SymInt) and statically_known_true(example >= 0)
