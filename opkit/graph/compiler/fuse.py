"""Fusion: connected pointwise nodes become one loop, and the values between them registers.

`fuse` groups the nodes, and `Fused` is the operator of a group. A group stays open until a node
outside it reads one of its values, and is written out just before that node. So no other node lies
on a path between two members, and no cycle can form.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from opkit.backends.launch import Buffer, Operand, Schedule
from opkit.backends.loop_ir import Loop, Parameter, Step
from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import Dim, hint
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Schema
from opkit.graph.compiler.specialize import fake_results, known_definition, specialize_call
from opkit.graph.dialects.aten import has_known_kernels
from opkit.graph.execution import needs_dispatcher
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Interpreter
from opkit.graph.ir.nodes import (
    ATEN,
    PULL,
    PUSH,
    Node,
    Value,
    has_symbols,
    is_a,
    is_described,
    short_name,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.kernels import elementwise, libraries
from opkit.kernels.numbers import number_array
from opkit.kernels.patterns.definition import cache, remember
from opkit.kernels.patterns.pointwise import Pointwise

# Past these, registers spill and the C++ compiler slows down, for hardly any less memory traffic.
_MOST_NODES, _MOST_INPUTS = 64, 16
CallOperator: TypeAlias = Callable[[Operator, Sequence[Any], dict[str, Any]], list[Tensor]]
# Elements from which a step is compiled. It is lower than for an eager call, because a user who
# compiles a graph is ready to wait for the C++ compiler.
WORTH_COMPILING = 4096
_SCHEMA = parse_schema("graph::fused(Tensor[] inputs) -> Tensor[]")
_COPIES = ("aten::clone", "aten::_to_copy")  # not pointwise, but a loop can do them


def fuse(graph: Graph) -> Graph:
    """The graph must have its shapes. Only nodes of equal shape join, so no work is repeated."""
    rewriter = Rewriter(graph)
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    open_groups: dict[Node, list[Node]] = {}  # the group of each member, in running order

    def close(group: list[Node]) -> None:
        for member in group:
            del open_groups[member]
        _write(group, uses, rewriter)

    for node in graph.nodes:
        read = {id(group): group for v in node.inputs if (group := open_groups.get(v.node))}
        joined, fusable = [node], is_fusable(node)
        for group in read.values():
            is_alike = fusable and group[0].outputs[0].shape == node.outputs[0].shape
            if is_alike and _is_small(group + joined):
                joined = group + joined
            else:
                close(group)
        if fusable:
            open_groups.update(dict.fromkeys(joined, joined))
        else:
            rewriter.copy(node)
    while open_groups:  # dead nodes
        close(next(iter(open_groups.values())))
    return rewriter.graph


def _is_small(group: list[Node]) -> bool:
    inputs = {v for node in group for v in node.inputs} - {node.outputs[0] for node in group}
    return len(group) <= _MOST_NODES and len(inputs) <= _MOST_INPUTS


def _write(group: list[Node], uses: Counter[Value], rewriter: Rewriter) -> None:
    if len(group) == 1:
        rewriter.copy(group[0])
        return
    inside = Counter(value for node in group for value in node.inputs)
    values = [node.outputs[0] for node in group]
    outputs = [value for value in values if uses[value] > inside[value] or not uses[value]]
    op, inputs = fused_from(group, outputs)
    rewriter.replace(outputs, ATEN, op, rewriter.translated(inputs), {}, group[-1].name)


def is_fusable(node: Node) -> bool:
    """Whether it has a C expression. That depends on dtypes and options, but not on lengths."""
    if node.dialect != ATEN or len(node.outputs) != 1 or not node.inputs:
        return False
    if has_symbols(node) or not all(map(is_described, (*node.inputs, *node.outputs))):
        return False
    with suppress(OpkitError):  # a call that its operator refuses stays apart, and fails there
        given = substituted((node.arguments, node.attributes), Value, _one_element)
        return step_of(node.op, *given) is not None
    return False


def _one_element(value: Value) -> Tensor:
    assert value.shape is not None and value.shape.dims is not None
    return FakeTensor.on_cpu(TensorDescriptor(value.shape.dtype, (1,) * len(value.shape.dims)))


def is_compiled(numels: Sequence[Dim]) -> bool:
    """Whether tensors of these sizes call for the optimized library.

    What is compiled stays so at any size. What is too small gets guards, which say that it is.
    """
    largest = max(map(hint, numels), default=0)
    is_large = largest >= WORTH_COMPILING
    if libraries.current_library() == "auto" and not is_large:
        return not all(numel < WORTH_COMPILING for numel in numels)
    return largest > 0 and libraries.choose(libraries.WORTH_COMPILING * is_large)[0] == "optimized"


class _Call(NamedTuple):
    """One call of a fused node's body, on fake tensors."""

    op: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor


class _BodyInterpreter(Interpreter):
    frees_values = False

    def __init__(self, call: CallOperator) -> None:
        super().__init__()
        self._call = call

    def run_node(self, node: Node) -> list[Tensor]:
        args, kwargs = substituted((node.arguments, node.attributes), Value, self.env.__getitem__)
        return self._call(node.op, args, kwargs)


class Fused(Operator):
    """The operator of a fused node: a small graph of pointwise calls that becomes one C++ loop.

    It is not in the registry. Where the loop will not do, as for meta tensors or under autograd,
    calling it makes the body's calls one by one.
    """

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.calls = [node for node in body.nodes if not is_a(node, PULL, PUSH)]
        names = [short_name(node.op) for node in self.calls]
        super().__init__(f"fused[{', '.join(names)}]")

    @property
    def schema(self) -> Schema:
        return _SCHEMA

    @property
    def tags(self) -> frozenset[Tag]:
        return frozenset({Tag.pointwise, *[Tag.pure] * all(map(is_pure, self.body.nodes))})

    def __call__(self, /, *inputs: Any, **_: Any) -> list[Tensor]:
        is_plain = all(each.storage.device is CPU for each in inputs)
        if (
            not is_plain
            or needs_dispatcher(inputs)
            or not all(has_known_kernels(n.op) for n in self.calls)
        ):
            return self.interpret(inputs, lambda op, args, kwargs: tensors_in(op(*args, **kwargs)))
        key = self, libraries.current_library(), *[each.descriptor.key for each in inputs]
        schedule, descriptors = cache.get(key) or remember(key, self._specialize_eagerly(inputs))
        results = [new_tensor(descriptor, CPU) for descriptor in descriptors]
        schedule.run([*inputs, *results])
        return results

    def _specialize_eagerly(
        self, inputs: Sequence[Tensor]
    ) -> tuple[Schedule, list[TensorDescriptor]]:
        results = [each.descriptor for each in self.interpret(inputs, fake_results)]
        schedule = self.specialize(inputs, is_compiled([results[0].numel]), CPU)
        assert schedule is not None
        return schedule, results

    def interpret(self, inputs: Sequence[Tensor], call: CallOperator) -> list[Tensor]:
        """The body's outputs, where `call(op, args, kwargs)` gives each node's results."""
        interpreter = _BodyInterpreter(call)
        interpreter.env.update(zip((p.outputs[0] for p in self.body.pulls), inputs, strict=True))
        interpreter.run(self.calls)
        return [interpreter.env[push.inputs[0]] for push in self.body.pushes]

    def specialize(
        self, inputs: Sequence[Tensor], as_loop: bool, device: Device
    ) -> Schedule | None:
        """Its launches, on the inputs and then the outputs: one loop, or those of each call.

        Off the CPU there is only the loop, and None if the calls cannot be one.
        """
        calls: list[_Call] = []

        def record(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
            calls.append(_Call(op, args, kwargs, fake_results(op, args, kwargs)[0]))
            return [calls[-1].result]

        fakes = [FakeTensor.on_cpu(each.descriptor) for each in inputs]
        outputs, schedule = self.interpret(fakes, record), Schedule(device)
        buffers = {id(fake): schedule.operand(x) for fake, x in zip(fakes, inputs, strict=True)}
        buffers |= {id(each): schedule.operand(each.descriptor) for each in outputs}
        if as_loop and _add_loop(schedule, calls, fakes, outputs, buffers):
            return schedule
        if device is not CPU:
            return None
        _add_one_by_one(schedule, calls, buffers)
        return schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.body,)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def _add_loop(
    schedule: Schedule,
    calls: list[_Call],
    inputs: Sequence[Tensor],
    outputs: list[Tensor],
    buffers: dict[int, Buffer],
) -> bool:
    """Add one loop for all the calls. False, with nothing added, if they cannot be one."""
    found = [step for call in calls if (step := step_of(call.op, call.args, call.kwargs))]
    if len(found) < len(calls) or any(output.shape != outputs[0].shape for output in outputs):
        return False
    # Numbers are operands and not literals, so that x * 2 and x * 3 share one compiled loop.
    numbers = {_identity(x): x for _, given in found for x in given if not isinstance(x, Tensor)}
    read = [buffers[id(each)] for each in inputs]
    read += [schedule.constant(number_array(number)) for number in numbers.values()]
    order = [*map(id, inputs), *numbers, *(id(call.result) for call in calls)]
    values = {identity: number for number, identity in enumerate(order)}

    def numbered(step: Step, operands: list[Operand]) -> Step:
        pairs = zip(step.parameters, operands, strict=True)
        return step._replace(
            parameters=tuple(p._replace(value=values[_identity(x)]) for p, x in pairs)
        )

    stored = tuple((values[id(output)], output.dtype) for output in outputs)
    loop = Loop(tuple(x.dtype for x in read), tuple(numbered(*each) for each in found), stored)
    elementwise.run_loop(schedule, loop, *read, *(buffers[id(output)] for output in outputs))
    return True


def _identity(operand: Operand) -> Hashable:
    return id(operand) if isinstance(operand, Tensor) else repr(operand)


def _add_one_by_one(schedule: Schedule, calls: list[_Call], buffers: dict[int, Buffer]) -> None:
    """Add each call's own launches. The values between the calls are scratch memory."""
    for op, args, kwargs, result in calls:
        if id(result) not in buffers:
            lens = tuple(map(int, result.shape))
            buffers[id(result)] = schedule.scratch(result.dtype, lens, result.descriptor.dim_order)
        own, operands = specialize_call(op, args, kwargs)
        assert own is not None
        given = [
            buffers[id(x)] if isinstance(x, Tensor) else schedule.constant(number_array(x))
            for x in (*operands, result)
        ]
        schedule.extend(own, given)


def step_of(
    op: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Step, list[Operand]] | None:
    """A call as a step of a loop, with the tensor or number behind each parameter, if it is one."""
    if not isinstance(op, Operator) or op.schema.is_mutable:
        return None
    definition, stack = known_definition(op), op.binder.bind(args, kwargs)
    if definition is not None and op.name in _COPIES:
        return _copy_step(stack[0], definition.plan(stack).results[0].dtype)
    if not isinstance(definition, Pointwise):
        return None
    plan = definition.plan(stack)
    if plan.step is None or definition.divides_integers(plan):  # a loop cannot raise an error
        return None
    return plan.step, [stack[place] for place in plan.operand_places]


def _copy_step(source: Tensor, dtype: dtypes.DType) -> tuple[Step, list[Operand]] | None:
    # C++ leaves floats that an integer cannot hold undefined, and would round a float64 twice.
    narrows = source.dtype == dtypes.float32 and dtype in dtypes.FLOATS
    if not (narrows or dtype in (source.dtype, dtypes.float32, dtypes.float64)):
        return None
    return Step("self", (Parameter("self", 0, (source.dtype,)),), source.dtype, dtype), [source]


def without_device(op: Operator, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A value has no device. The graph's is passed in when the node runs."""
    is_option = any(each.name == "device" and each.kwarg_only for each in op.schema.arguments)
    return {name: value for name, value in kwargs.items() if not is_option or name != "device"}


def fused_from(nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[Fused, list[Value]]:
    """The operator that computes these nodes' `outputs`, and the values that it takes."""
    body, inside = Graph(), set(nodes)
    inputs = list(dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in inside))
    new = {v: body.pull(v.name, v.shape and v.shape.dtype, None).outputs[0] for v in inputs}
    for node in nodes:
        arguments, attributes = substituted((node.arguments, node.attributes), Value, new.get)
        (old,), attributes = node.outputs, without_device(node.op, attributes)
        (new[old],) = body.add(
            node.dialect, node.op, arguments, attributes=attributes, outputs=[old.name]
        ).outputs
    for old, twin in new.items():
        twin.shape = old.shape
    for value in outputs:
        body.push(value.name, new[value])
    return Fused(body), inputs


def results_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """`fake_results`, for fused nodes too. Theirs have the strides that separate calls give."""
    if isinstance(op, Fused):
        return op.interpret(args, fake_results)
    return fake_results(op, args, kwargs)
