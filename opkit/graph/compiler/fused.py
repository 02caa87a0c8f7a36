"""The operator of a fused node: a small graph of pointwise calls, which becomes one C++ loop."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opkit.core import dtypes
from opkit.core.creation import from_numpy
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.local import ThreadState, local
from opkit.dispatch.operator import Operator
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Schema
from opkit.dispatch.tracing import TRACED
from opkit.graph.compiler.placeholders import placeholder, results_of
from opkit.graph.compiler.purity import definition_of, is_stock
from opkit.graph.compiler.rewriting import is_a
from opkit.graph.ir import Graph
from opkit.graph.nodes import PULL, PUSH, Node, Value, substituted
from opkit.kernels import libraries
from opkit.kernels.patterns import compiled
from opkit.kernels.patterns.numbers import number_array
from opkit.kernels.patterns.ordering import broadcast_strides
from opkit.kernels.patterns.pointwise import Pointwise
from opkit.transforms.autograd.grad_mode import recording

if TYPE_CHECKING:
    from opkit.backends.cpu.codegen import Step
    from opkit.backends.cpu.loops import Launcher

# Who compiles a graph is ready to wait for the compiler, so less work is enough than in one call.
WORTH_COMPILING = 4096
_MOST_FITS = 32
_SCHEMA = parse_schema("graph::fused(Tensor[] inputs) -> Tensor[]")
_PLAIN = ThreadState()


def is_compiled(numel: int) -> bool:
    """Whether a step of this size runs on the optimized library."""
    is_large = numel >= WORTH_COMPILING
    return numel > 0 and libraries.choose(libraries.WORTH_COMPILING * is_large)[0] == "optimized"


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, autocast or a mode wants to see each call."""
    state = local.state
    if state.included & ~TRACED != _PLAIN.included or state.allowed & ~_PLAIN.allowed:
        return True
    return recording.enabled and any(t.autograd is not None and t.requires_grad for t in tensors)


def step_of(op: object, args: Sequence[Any], kwargs: Any) -> "tuple[Step, list[Any]] | None":
    """A call as a step of a loop, with the tensor or number behind each parameter, if it is one."""
    definition = definition_of(op)
    if definition is None or not isinstance(op, Operator) or op.schema.is_mutable:
        return None
    stack = op.binder.bind(args, kwargs)
    if op.name in ("aten::clone", "aten::_to_copy"):
        return _copy_step(stack[0], definition.plan(stack).results[0].dtype)
    if not isinstance(definition, Pointwise):
        return None
    plan = definition.plan(stack)
    must_check = definition.divisor is not None and plan.common not in dtypes.FLOATS
    if plan.notes["c"] is None or must_check:  # a loop has no way to raise an error
        return None
    operands = [each for each, casts in zip(stack, plan.notes["casts"], strict=True) if casts]
    return compiled.step_of(definition.names, plan), operands


def _copy_step(source: Tensor, dtype: dtypes.DType) -> "tuple[Step, list[Any]] | None":
    from opkit.backends.cpu.codegen import Parameter, Step

    # C++ leaves floats that an integer cannot hold undefined, and would round a float64 twice.
    narrows = source.dtype == dtypes.float32 and dtype in dtypes.FLOATS
    if not (narrows or dtype in (source.dtype, dtypes.float32, dtypes.float64)):
        return None
    return Step("self", (Parameter("self", 0, (source.dtype,)),), source.dtype, dtype), [source]


class Fit(NamedTuple):
    """A loop for certain descriptors. It takes the inputs, then `numbers`, then the results."""

    launcher: "Launcher"
    numbers: list[Tensor]
    results: list[TensorDescriptor]


class Fused(Operator):
    """It is in no registry. Called on anything but plain CPU tensors, it makes its body's calls."""

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.calls = [node for node in body.nodes if not is_a(node, PULL, PUSH)]
        names = [node.op_name.partition("::")[2].partition(".")[0] for node in self.calls]
        super().__init__(f"fused[{', '.join(names)}]")
        self._fits: dict[Hashable, Fit | None] = {}

    @property
    def schema(self) -> Schema:
        return _SCHEMA

    def __call__(self, /, *inputs: Any, **_: Any) -> list[Tensor]:
        is_plain = all(each.storage.device is CPU for each in inputs)
        if is_plain and not needs_dispatcher(inputs) and all(is_stock(n.op) for n in self.calls):
            fit = self.fit([each.descriptor for each in inputs])
            if fit and is_compiled(int(fit.results[0].numel)):
                results = [new_tensor(result, CPU) for result in fit.results]
                fit.launcher(*inputs, *fit.numbers, *results)
                return results
        return self.walk(inputs, lambda op, args, kwargs: tensors_in(op(*args, **kwargs)))

    def walk(self, inputs: Sequence[Tensor], call: Callable[..., list[Tensor]]) -> list[Tensor]:
        """The body's outputs, where `call(op, args, kwargs)` gives each node's."""
        tensors = {p.outputs[0]: each for p, each in zip(self.body.pulls, inputs, strict=True)}
        for node in self.calls:
            args, kwargs = substituted((node.arguments, node.attributes), Value, tensors.get)
            (tensors[node.outputs[0]],) = call(node.op, args, kwargs)
        return [tensors[push.inputs[0]] for push in self.body.pushes]

    def results_of(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Placeholders, with the strides that the calls one by one would give."""
        return self.walk(inputs, results_of)

    def fit(self, inputs: Sequence[TensorDescriptor]) -> Fit | None:
        """Nothing is compiled until the loop runs."""
        key = tuple([each.key for each in inputs])
        fits = self._fits
        if key not in fits:
            fits = self._fits = {} if len(fits) >= _MOST_FITS else fits
            fits[key] = _fit(self, [placeholder(each) for each in inputs])
        return fits[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.body,)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def _fit(fused: Fused, inputs: list[Tensor]) -> Fit | None:
    from opkit.backends.cpu.codegen import Loop
    from opkit.backends.cpu.loops import Launcher

    found, made = [], []

    def visit(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
        found.append(step_of(op, args, kwargs))
        made.extend(results_of(op, args, kwargs))
        return made[-1:]

    outputs = fused.walk(inputs, visit)
    shape: Any = outputs[0].shape
    if None in found or 0 in shape or any(output.shape != shape for output in outputs):
        return None
    # Numbers are operands and not literals, so that x * 2 and x * 3 share one compiled loop.
    numbers = {
        _identity(operand): from_numpy(number_array(operand))
        for _, operands in filter(None, found)
        for operand in operands
        if not isinstance(operand, Tensor)
    }
    read = [*inputs, *numbers.values()]
    order = [*map(_identity, inputs), *numbers, *map(_identity, made)]
    places = {identity: place for place, identity in enumerate(order)}
    steps = tuple(
        step._replace(
            parameters=tuple(
                parameter._replace(value=places[_identity(operand)])
                for parameter, operand in zip(step.parameters, operands, strict=True)
            )
        )
        for step, operands in filter(None, found)
    )
    stored = tuple((places[_identity(output)], output.dtype) for output in outputs)
    strides: Any = [
        [stride * each.dtype.itemsize for stride in broadcast_strides(each.descriptor, len(shape))]
        for each in (*read, *outputs)
    ]
    launcher = Launcher(Loop(tuple(each.dtype for each in read), steps, stored), shape, strides)
    return Fit(launcher, list(numbers.values()), [output.descriptor for output in outputs])


def _identity(operand: object) -> Hashable:
    return id(operand) if isinstance(operand, Tensor) else repr(operand)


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
