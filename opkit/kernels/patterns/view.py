"""The view pattern: a new descriptor and offset over the same storage. No data moves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Any, NamedTuple, TypeVar

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import DType
from opkit.core.errors import OpkitError, ShapeError
from opkit.core.keys import KeySet
from opkit.core.shape_env import has_hints
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Reasons, Tag
from opkit.dispatch.library import Library, derive, impl_derived
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Argument, Schema, Type
from opkit.dispatch.table import EXPLICIT
from opkit.kernels.patterns.composite import composite
from opkit.kernels.patterns.definition import Definition, Gradients, Plan
from opkit.kernels.patterns.outputs import common_device
from opkit.kernels.patterns.overloads import out_schema


class Window(NamedTuple):
    """What a view rule returns."""

    lens: Shape
    strides: Shape
    shift: Dim = 0  # added to the input's offset
    dtype: DType | None = None  # if the same bytes are read as another dtype


Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclass(frozen=True)
class ViewPlan(Plan):
    shifts: tuple[Dim, ...] = ()  # of each result's offset


class View(Definition[ViewPlan]):
    returns_lists = True

    def __init__(self, schema: str, window: Callable[..., Any], grad: Gradients | None) -> None:
        super().__init__(schema, grad, {Tag.view, Tag.pure})
        self.window = self.by_name(window, "view rule", "offset")
        self.is_list = self.schema.returns[0].type.kind == "List"
        if "offset" not in self.window.places:  # it follows the arguments
            self.any_value = {len(self.names)}
        # Only a rule that is given the offset can reach outside its input's elements.
        reads_storage = "offset" in self.window.places and "offset" not in self.names
        self.tags |= {Tag.reads_storage if reads_storage else Tag.data_movement}

    def rule(self, values: Stack) -> ViewPlan:
        found, dtype = self.window(values), values[0].dtype
        windows = [Window(*each) for each in (found if self.is_list else [found])]
        why = f"a view keeps {dtype}"
        if windows and windows[0].dtype is not None:
            dtype = windows[0].dtype
            why = f"the call asks for {dtype}"
        results = tuple(TensorDescriptor(dtype, w.lens, strides=w.strides) for w in windows)
        return ViewPlan(results, dtype, why, shifts=tuple(w.shift for w in windows))

    def any_device(self, op: Operator, keys: KeySet, stack: Stack) -> Tensor | list[Tensor]:
        base, views = stack[0], []
        try:
            plan = self.plan([*stack, base.offset])
            for descriptor, shift in zip(plan.results, plan.shifts, strict=True):
                views.append(Tensor(descriptor, base.storage, base.offset + shift, "static"))
                _check_bounds(views[-1])
        except OpkitError as error:
            raise error.within(op.name) from None
        return views if self.is_list else views[0]

    def explain(self, key: str, stack: Stack) -> Reasons:
        return Reasons(self.plan([*stack, stack[0].offset]).why)


def _check_bounds(view: Tensor) -> None:
    descriptor = view.descriptor
    is_symbolic = descriptor.is_symbolic or not isinstance(view.offset, int)
    if is_symbolic and view.storage.device is not META and not has_hints():
        raise ShapeError(
            f"a view of data cannot be symbolic, found shape {view.shape} with strides "
            f"{view.strides} at offset {view.offset}.\nUse device='meta'."
        )
    if descriptor.is_symbolic or descriptor.numel == 0:
        return
    first, size = view.offset + descriptor.lowest_offset, descriptor.dtype.itemsize
    if known(first < 0) or known(first * size + descriptor.nbytes > view.storage.nbytes):
        raise ShapeError(
            f"shape {view.shape} with strides {view.strides} at offset {view.offset} reaches "
            f"elements {first} to {first + descriptor.element_space - 1}, but the storage has "
            f"{view.storage.nbytes // size}."
        )


def _unaliased(argument: Argument) -> Argument:
    def plain(type_: Type) -> Type:
        return replace(type_, alias=None, items=tuple(map(plain, type_.items)))

    return replace(argument, type=plain(argument.type))


def _define_copy(library: Library, op: Operator) -> None:
    """`<name>_copy` and its `out=` form: the view, cloned. ExecuTorch runs these in its place."""
    schema = replace(
        op.schema,
        name=f"{op.schema.name}_copy",
        arguments=tuple(map(_unaliased, op.schema.arguments)),
        returns=tuple(map(_unaliased, op.schema.returns)),
    )

    def body(**arguments: Any) -> Any:
        found = op.call_boxed([arguments[each.name] for each in schema.arguments])[0]
        views = found if isinstance(found, list) else [found]
        copies = [ops.aten.clone(each, memory_format="contiguous") for each in views]
        return copies if isinstance(found, list) else copies[0]

    wanted = [Parameter(argument.name, Parameter.KEYWORD_ONLY) for argument in schema.arguments]
    body.__signature__ = Signature(wanted)  # type: ignore[attr-defined]
    out = f"{schema.overload_name}_out" if schema.overload_name else "out"
    tags = op.tags - {Tag.view}
    is_list = schema.returns[0].type.kind == "List"  # one `out` may overlap the next one's view
    composite(library, str(schema), out=out if is_list else None, tags=tags)(body)
    if not is_list:
        _define_direct_out(library, op, schema, out)


def _define_direct_out(library: Library, view_op: Operator, schema: Schema, name: str) -> None:
    """The view goes straight into `out`. A composite's own `out=` form would copy it twice."""

    def into_out(op: Operator, keys: KeySet, stack: Stack) -> Any:
        try:
            found, out = view_op.call_boxed(stack[:-1])[0], stack[-1]
            common_device([("the result", found), ("out", out)], ["the result", "out"])
            return ops.aten.clone.out(found, memory_format="contiguous", out=out)
        except OpkitError as error:
            raise error.within(op.name) from None

    functional: Any = find_op(f"{library.namespace}::{schema.full_name.rpartition('::')[2]}")
    op = derive(library, out_schema(schema, name), functional.definition)
    impl_derived(library, op, into_out, EXPLICIT)


def view(
    library: Library, schema: str, *, grad: Gradients | None = None, copy: bool = False
) -> Callable[[Rule], Rule]:
    """Decorate a rule over descriptors to define a view of the first argument, on every device.

    The rule returns `(lens, strides)` or `(lens, strides, shift)`, or a list of those where the
    schema returns a list, and may ask for `offset`. `copy` also defines `<name>_copy`, which
    returns the same elements in new, contiguous memory.
    """

    def define(window: Rule) -> Rule:
        definition = View(schema, window, grad)
        with library.all_or_nothing():
            op = derive(library, definition.schema, definition)
            impl_derived(library, op, definition.any_device, EXPLICIT)
            if copy:
                _define_copy(library, op)
        return window

    return define
