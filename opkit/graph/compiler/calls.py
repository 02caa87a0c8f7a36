"""Placeholders: CPU tensors with a descriptor and a storage, but no memory.

Calls on them tell the strides of every result, and which results are views of which.
"""

from collections.abc import Sequence
from typing import Any

from opkit.backends.launch import Operand, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.keys import KeySet
from opkit.core.storage import Storage
from opkit.core.tensor import MOST_AXES, Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import is_stock
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import Definition, Plan, definition_of
from opkit.kernels.patterns.view import View

_MOST_BYTES = 1 << 40


class Fallback(Exception):
    """Says why a node must run as it is. No OpkitError, so that no operator's code catches it."""


def placeholder(descriptor: TensorDescriptor) -> Tensor:
    storage = Storage(CPU, None, descriptor.nbytes)
    return Tensor(descriptor, storage, -descriptor.lowest_offset, "unbound")


def results_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Placeholders for the results of a call."""
    if hasattr(op, "body"):  # a fused node
        return op.results_of(args)  # type: ignore[attr-defined, no-any-return]
    definition = stock_definition(op)
    if not isinstance(definition, View | Computation):
        raise Fallback(f"{op.name} runs a kernel that was not derived from a definition")
    if op.schema.is_mutable:
        raise Fallback(f"{op.name} writes to an argument")
    stack = op.binder.bind(args, kwargs)
    if isinstance(definition, View):
        if Tag.reads_storage in op.tags:
            raise Fallback(f"{op.name} reads its input's whole storage")
        return tensors_in(definition.any_device(op, KeySet.of("CPU"), stack))
    if kwargs.get("pin_memory") or str(kwargs.get("device") or CPU.name) != CPU.name:
        raise Fallback(f"{op.name} asks for memory other than the CPU's")
    plan = definition.plan(stack)
    if plan.open_axes:
        raise Fallback(f"the shape that {op.name} gives depends on data")
    if plan.masked:
        raise Fallback(f"{op.name} leaves some of its results out")
    for result in plan.results:
        if result.is_symbolic or len(result.lens) > MOST_AXES or int(result.nbytes) >= _MOST_BYTES:
            raise Fallback(f"no memory holds a result of shape {result.lens}")
    return [placeholder(result) for result in plan.results]


def specialized(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Schedule, list[Operand]]:
    """The schedule that an eager call would run, and its operands apart from the results."""
    definition, stack = stock_definition(op), op.binder.bind(args, kwargs)
    assert isinstance(definition, Computation)
    call = definition.specialization(stack, CPU)
    assert call.schedule is not None
    return call.schedule, call.operands(stack)


def stock_definition(op: Operator) -> Definition[Plan] | None:
    """The definition that a CPU call would run, or None."""
    return definition_of(op) if is_stock(op) else None
