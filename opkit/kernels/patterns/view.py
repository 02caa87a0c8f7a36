"""The view pattern: a new descriptor and offset over the same storage. No data moves."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.errors import OpkitError, ShapeError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Reasons
from opkit.dispatch.library import Library
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import EXPLICIT
from opkit.kernels.patterns.definition import Definition, Gradients, Plan


class Window(NamedTuple):
    """What a view rule returns."""

    lens: Shape
    strides: Shape
    shift: Dim = 0  # added to the input's offset


Rule = TypeVar("Rule", bound=Callable[..., Any])


class View(Definition):
    def __init__(self, schema: str, window: Callable[..., Any], grad: Gradients | None) -> None:
        super().__init__(schema, grad)
        self.window = self.by_name(window, "view rule", "offset")
        self.definition = self  # it has one overload, so it is its own

    def key(self, args: Stack) -> Hashable:
        return super().key(args if "offset" in self.window.places else args[:-1])

    def rule(self, values: list[Any]) -> Plan:
        lens, strides, shift = Window(*self.window(values))
        result = TensorDescriptor(values[0].dtype, lens, strides=strides)
        return Plan((result,), result.dtype, f"a view keeps {result.dtype}", {"shift": shift})

    def any_device(self, op: Operator, keys: KeySet, stack: Stack) -> Tensor:
        base = stack[0]
        try:
            plan = self.plan([*stack, base.offset])
            result = Tensor(
                plan.results[0], base.storage, base.offset + plan.notes["shift"], "static"
            )
            _check_bounds(result)
        except OpkitError as error:
            raise error.within(op.name) from None
        return result

    def explain(self, key: str, stack: Stack) -> Reasons:
        return Reasons(self.plan([*stack, stack[0].offset]).why)


def _check_bounds(view: Tensor) -> None:
    descriptor = view.descriptor
    if descriptor.is_symbolic or descriptor.numel == 0:
        return
    first, size = view.offset + descriptor.lowest_offset, descriptor.dtype.itemsize
    if known(first < 0) or known(first * size + descriptor.nbytes > view.storage.nbytes):
        raise ShapeError(
            f"shape {view.shape} with strides {view.strides} at offset {view.offset} reaches "
            f"elements {first} to {first + descriptor.element_space - 1}, but the storage has "
            f"{view.storage.nbytes // size}."
        )


def view(library: Library, schema: str, *, grad: Gradients | None = None) -> Callable[[Rule], Rule]:
    """Decorate a rule over descriptors to define a view of the first argument, on every device.

    The rule returns `(lens, strides)` or `(lens, strides, shift)`, and may ask for `offset`.
    """

    def define(window: Rule) -> Rule:
        definition = View(schema, window, grad)
        with library.all_or_nothing():
            op = library.define(definition.schema, definition=definition)
            library.impl(op.name, definition.any_device, EXPLICIT, boxed=True)
        return window

    return define
