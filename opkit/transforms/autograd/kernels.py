"""The kernels on the Autograd keys. Each passes its call on, and records it if it must."""

from collections.abc import Mapping
from typing import Any

from opkit.core.errors import ArgumentError, RegistrationError, SchemaError, UnknownOperatorError
from opkit.core.keys import AUTOGRAD_KEYS, KeySet, bits_below
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.library import Library, builtin, impl_derived, listeners
from opkit.dispatch.lookup import find_op
from opkit.dispatch.nested import located, on_tensors
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Schema
from opkit.kernels.patterns.definition import ByName, Gradients, definition_of
from opkit.transforms.autograd.aliasing import (
    Roles,
    in_place_or_view,
    redispatch_unrecorded,
    roles_of,
)
from opkit.transforms.autograd.formulas import Formulas
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.recorder import pass_on, record
from opkit.transforms.autograd.views import edge_of, owner_of

_BELOW = bits_below("Autograd")


class Autograd:
    """The kernel of one operator. With no formulas it records a node that fails in backward."""

    def __init__(self, formulas: Formulas | None, schema: Schema | None = None) -> None:
        self.formulas = formulas
        self.schema = schema  # what the formulas were written for, if the operator can outlive it
        self.roles: Roles | None = None  # known ahead for an overload of a definition

    def kernel(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        roles = self.roles or roles_of(op.binder)
        for place in roles.tensors:
            value = stack[place]
            if type(value) is Tensor and (value.autograd is None or value.autograd.is_idle):
                continue
            if recording.enabled and _involves_gradients(value, place in roles.written):
                return self._record(op, keys, stack, roles)
        if roles is self.roles:  # ADInplaceOrView has a kernel, so `pass_on` would add nothing
            return redispatch_unrecorded(op, keys & _BELOW, stack)
        return pass_on(op, keys, stack, roles)

    def _record(self, op: Operator, keys: KeySet, stack: Stack, roles: Roles) -> Any:
        if self.schema not in (None, op.schema):
            raise RegistrationError(
                f"{op.name} has another schema since its gradient was registered.\n"
                "Call ok.register_gradient again."
            )
        return record(op, keys, stack, roles, self.formulas)


_no_formulas = Autograd(None)


def autograd_fallback(op: Operator, keys: KeySet, stack: Stack) -> Any:
    """Every call of a user's operator comes through here, so the common case is spelled out."""
    roles = roles_of(op.binder)
    if roles.has_aliases:
        return _no_formulas.kernel(op, keys, stack)
    for place in roles.tensors:
        value = stack[place]
        if type(value) is Tensor and value.autograd is None:
            continue
        if _requires_gradient(value):
            return _no_formulas.kernel(op, keys, stack)
    return op.redispatch(keys & _BELOW, stack)


def _requires_gradient(value: Any) -> bool:
    if isinstance(value, Tensor):
        return edge_of(value) is not None
    return isinstance(value, list | dict) and any(edge_of(tensor) for _, tensor in located(value))


def _involves_gradients(value: Any, is_written: bool) -> bool:
    # A write through a view changes its base, even if the view itself requires nothing.
    return _requires_gradient(value) or (
        is_written and _requires_gradient(on_tensors(owner_of, value))
    )


def register_gradient(library: Library, name: str, grad: Gradients) -> None:
    """Give a defined operator its gradient, for as long as `library` is open.

    `grad` is as in a definition: it maps an argument's name to a function over operators, which
    may ask for `grad`, `result`, any argument, or an argument's shape as `<name>_shape`.
    """
    op = _named(library, name)
    schema, roles = op.schema, roles_of(op.binder)
    returns_new = any(not each.type.is_written for each in schema.returns)
    if roles.written and (roles.written != (0,) or roles.has_out or returns_new):
        raise SchemaError(
            f"{op.name} cannot have a gradient: only a functional operator can, or one that "
            "writes to its first argument alone and returns nothing else."
        )
    if not isinstance(grad, Mapping) or not all(map(callable, grad.values())):
        raise ArgumentError(f"{op.name}: 'grad' must be a dict from argument names to functions.")
    names = [argument.name for argument in schema.arguments]
    tensors = [names[place] for place in roles.tensors]
    for key in grad:
        if key not in tensors:
            raise SchemaError(f"{op.name} has no Tensor argument {key!r}; it has {tensors}.")
    offered = [*names, *(f"{each}_shape" for each in names), "result", "grad"]
    formulas = {
        names.index(n): ByName(f, offered, f"gradient of {op.name}") for n, f in grad.items()
    }
    # Not on the Autograd alias: a catch-all kernel outranks that, and the formulas would be unused.
    with library.all_or_nothing():
        for key in AUTOGRAD_KEYS:
            impl_derived(library, op, Autograd(formulas, schema).kernel, key)


def _named(library: Library, name: str) -> Operator:
    if not isinstance(library, Library) or not isinstance(name, str):
        raise ArgumentError("register_gradient takes a Library, an operator's name and a dict.")
    op = find_op(name if "::" in name else f"{library.namespace}::{name}")
    if op is None:
        raise UnknownOperatorError(
            f"there is no operator {name!r} in {library!r}.\n"
            "Define it first, and name its overload if it has one, as in 'add.Tensor'."
        )
    return op


def _add_kernels(library: Library, op: Operator) -> None:
    """Serve an overload that has just been derived from a definition."""
    definition = definition_of(op)
    formulas = definition.gradients if definition else None
    roles = roles_of(op.binder)
    if roles.tensors:
        autograd = Autograd(formulas)
        autograd.roles = roles
        impl_derived(library, op, autograd.kernel, "Autograd")
    # A view through which no gradient flows, which is what detach is, has no tie to its base.
    if roles.written or (roles.viewed is not None and formulas != {}):
        impl_derived(library, op, in_place_or_view, "ADInplaceOrView")


listeners.append(_add_kernels)
for _key in AUTOGRAD_KEYS:
    builtin.fallback(autograd_fallback, _key)
