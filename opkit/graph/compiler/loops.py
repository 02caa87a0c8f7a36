"""From pointwise calls to the steps of one generated loop."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opkit.core import dtypes
from opkit.core.creation import from_numpy
from opkit.core.descriptor import TensorDescriptor
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.placeholders import results_of
from opkit.graph.compiler.purity import definition_of
from opkit.kernels.numbers import number_array
from opkit.kernels.patterns import compiled
from opkit.kernels.patterns.ordering import broadcast_strides
from opkit.kernels.patterns.pointwise import Pointwise

if TYPE_CHECKING:
    from opkit.backends.cpu.codegen import Step
    from opkit.backends.cpu.loops import Launcher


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


def fit_loop(walk: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Fit | None:
    """One loop for the calls that `walk` makes on these placeholders, if each can be a step."""
    from opkit.backends.cpu.codegen import Loop
    from opkit.backends.cpu.loops import Launcher

    found, made = [], []

    def visit(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
        found.append(step_of(op, args, kwargs))
        made.extend(results_of(op, args, kwargs))
        return made[-1:]

    outputs = walk(inputs, visit)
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
