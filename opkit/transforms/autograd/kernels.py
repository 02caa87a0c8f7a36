"""The kernels on the Autograd keys, which PyTorch generates as VariableType.

Each redispatches its call. If an argument requires a gradient, it also records the call: it checks
what the call writes, saves what the formulas need, and points the results at a new node.
"""

from collections.abc import Iterable, Mapping

from opkit.core.dtypes import FLOATS
from opkit.core.errors import ArgumentError, RegistrationError, SchemaError, UnknownOperatorError
from opkit.core.keys import AUTOGRAD_KEYS, KeySet, bits_below
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.library import Library, builtin, impl_derived, listeners
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import find_op
from opkit.dispatch.nested import Path, located, on_tensors
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Schema
from opkit.kernels.patterns.definition import ByName, Gradients, definition_of
from opkit.kernels.typed import aten
from opkit.transforms.autograd.formulas import Formulas, Input, OperatorNode
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.nodes import AutogradError, autograd_meta, edge_to
from opkit.transforms.autograd.views import (
    AliasInfo,
    AsStridedBackward,
    alias_info,
    base_of,
    check_inplace,
    gradient_edge,
    in_place_or_view,
    is_view_of,
    rebase_history,
    redispatch_below_autograd,
    track_aliases,
    track_view,
)

_BELOW = bits_below("Autograd")


class Autograd:
    """The kernel of one operator. With no formulas it records a node that fails in backward."""

    def __init__(self, formulas: Formulas | None, schema: Schema | None = None) -> None:
        self.formulas = formulas
        self.schema = schema  # what the formulas were written for, if the operator can outlive it
        self.aliases: AliasInfo | None = None  # set ahead of time for a derived overload

    def kernel(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        aliases = self.aliases or alias_info(op.binder)
        for place in aliases.tensors:
            value = stack[place]
            if type(value) is Tensor:
                if value.autograd is None or value.autograd.is_idle:
                    continue
            elif value is None or type(value) is float:
                continue
            if recording.enabled and _involves_gradients(value, place in aliases.written):
                return self._record(op, keys, stack, aliases)
        if self.aliases is not None:
            # A derived overload has an ADInplaceOrView kernel to count its writes and note views.
            return redispatch_below_autograd(op, keys & _BELOW, stack)
        return _redispatch(op, keys, stack, aliases)

    def _record(self, op: Operator, keys: KeySet, stack: Stack, aliases: AliasInfo) -> object:
        if self.schema not in (None, op.schema):
            raise RegistrationError(
                f"{op.name} has another schema since its gradient was registered.\n"
                "Call ok.register_gradient again."
            )
        return _record_call(op, keys, stack, aliases, self.formulas)


_no_formulas = Autograd(None)


def autograd_fallback(op: Operator, keys: KeySet, stack: Stack) -> object:
    """The kernel of operators that have no formulas. It is quick where no gradient is needed."""
    aliases = alias_info(op.binder)
    if aliases.has_aliases:
        return _no_formulas.kernel(op, keys, stack)
    for place in aliases.tensors:
        value = stack[place]
        if type(value) is Tensor and value.autograd is None:
            continue
        if _requires_gradient(value):
            return _no_formulas.kernel(op, keys, stack)
    return op.redispatch(keys & _BELOW, stack)


def _requires_gradient(value: object) -> bool:
    if isinstance(value, Tensor):
        return gradient_edge(value) is not None
    return isinstance(value, list | dict) and any(
        gradient_edge(tensor) for _, tensor in located(value)
    )


def _involves_gradients(value: object, is_written: bool) -> bool:
    # A write through a view changes its base, even if the view itself requires nothing.
    return _requires_gradient(value) or (
        is_written and _requires_gradient(on_tensors(base_of, value))
    )


def _redispatch(op: Operator, keys: KeySet, stack: Stack, aliases: AliasInfo) -> object:
    """Run the kernels below autograd."""
    result = redispatch_below_autograd(op, keys & _BELOW, stack)
    if aliases.has_aliases and op.definition is None:  # it has no ADInplaceOrView kernel to do this
        track_aliases(aliases, stack, result)
    return result


def _record_call(
    op: Operator, keys: KeySet, stack: Stack, aliases: AliasInfo, formulas: Formulas | None
) -> object:
    """Run a call in which some tensor requires a gradient."""
    tensors = [pair for place in aliases.tensors for pair in located(stack[place], (place,))]
    written = {path: tensor for path, tensor in tensors if path[0] in aliases.written}
    inputs = [
        # Where no gradient flows, a write still ends the history of what it overwrites.
        Input(path, gradient_edge(tensor) if formulas != {} or path in written else None)
        for path, tensor in tensors
    ]
    if aliases.has_out:
        _check_out(op, inputs, list(written.values()))
    elif written:
        _check_in_place(op, inputs, written)
    if aliases.has_out or not any(each.edge for each in inputs):
        return _redispatch(op, keys, stack, aliases)

    node = OperatorNode(op.schema, formulas, inputs)
    if written:
        with exclude_keys("Autograd"):  # it may copy the argument
            node.save_arguments(stack, aliases.written)
    else:
        node.save_arguments(stack, ())
    viewed = None if aliases.viewed is None else stack[aliases.viewed]
    parent = viewed if isinstance(viewed, Tensor) else None
    result = _redispatch(op, keys, stack, aliases)
    result = _own_results(result, [tensor for _, tensor in tensors], written.values(), parent)
    node.save_result(stack[0] if written else result)
    definition = definition_of(op)
    constants = definition.constant_results if definition else ()
    _link(node, list(written.values()), result, parent, constants)
    return result


def _link(
    node: OperatorNode,
    written: list[Tensor],
    result: object,
    parent: Tensor | None,
    constants: tuple[int, ...],
) -> None:
    """Point each floating output at the node. Those that were written come first."""
    new = [tensor for _, tensor in located(result) if all(tensor is not old for old in written)]
    for output, tensor in enumerate([*written, *new]):
        if tensor.dtype not in FLOATS or output in constants:
            continue
        if output < len(written):
            rebase_history(tensor, edge_to(node, output, tensor))
        elif node.formulas is None and parent is not None and is_view_of(tensor, parent):
            # A view needs no formula, since its strides say where each element came from.
            if edge := gradient_edge(parent):
                strided = AsStridedBackward([edge], parent, tensor)
                autograd_meta(tensor).edge = edge_to(strided, 0, tensor)
        else:
            autograd_meta(tensor).edge = edge_to(node, output, tensor)


def _own_results(
    result: object, inputs: list[Tensor], written: Iterable[Tensor], parent: Tensor | None
) -> object:
    """A kernel may hand back an input, or one tensor twice. Each output needs its own history."""
    taken, kept = set(map(id, inputs)), set(map(id, written))

    def own(tensor: Tensor) -> Tensor:
        if id(tensor) in kept:
            return tensor
        is_view = parent is not None and tensor.storage is parent.storage
        if id(tensor) in taken or (tensor.autograd is not None and not is_view):
            with exclude_keys("Autograd"):
                tensor = aten.detach(tensor)
            if parent is not None and is_view:
                track_view(tensor, parent)
        taken.add(id(tensor))
        return tensor

    return on_tensors(own, result)


def _check_in_place(op: Operator, inputs: list[Input], written: dict[Path, Tensor]) -> None:
    flows = any(each.edge for each in inputs)
    for each in inputs:
        tensor = written.get(each.path)
        if (
            tensor is not None
            and tensor.dtype in FLOATS
            and (flows or gradient_edge(base_of(tensor)))
        ):
            check_inplace(tensor, f"{op.name}: '{each.name(op.schema)}'")


def _check_out(op: Operator, inputs: list[Input], outs: list[Tensor]) -> None:
    """Only a result that would have no gradient anyway may go into `out`."""
    names = [each.name(op.schema) for each in inputs if each.edge]
    if any(out.dtype in FLOATS and (names or gradient_edge(base_of(out))) for out in outs):
        culprit = f"'{names[0]}'" if names else "the base of its output"
        raise AutogradError(
            f"{op.name}: out= has no gradient, but {culprit} requires one.\n"
            "Call it without out=, or inside `with ok.no_grad():`."
        )


def register_gradient(library: Library, name: str, grad: Gradients) -> None:
    """Give a defined operator its gradient, for as long as `library` is open.

    `grad` is as in a definition: it maps an argument's name to a function over operators, which
    may ask for `grad`, `result`, any argument, or an argument's shape as `<name>_shape`.
    """
    op = _named(library, name)
    schema, aliases = op.schema, alias_info(op.binder)
    returns_new = any(not each.type.is_written for each in schema.returns)
    if aliases.written and (aliases.written != (0,) or aliases.has_out or returns_new):
        raise SchemaError(
            f"{op.name} cannot have a gradient: only a functional operator can, or one that "
            "writes to its first argument alone and returns nothing else."
        )
    if not isinstance(grad, Mapping) or not all(map(callable, grad.values())):
        raise ArgumentError(f"{op.name}: 'grad' must be a dict from argument names to functions.")
    names = [argument.name for argument in schema.arguments]
    tensors = [names[place] for place in aliases.tensors]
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
    """Register the kernels of an overload that has just been derived from a definition."""
    definition = definition_of(op)
    formulas = definition.gradients if definition else None
    aliases = alias_info(op.binder)
    if aliases.tensors:
        autograd = Autograd(formulas)
        autograd.aliases = aliases
        impl_derived(library, op, autograd.kernel, "Autograd")
    # A view through which no gradient flows, which is what detach is, has no tie to its base.
    if aliases.written or (aliases.viewed is not None and formulas != {}):
        impl_derived(library, op, in_place_or_view, "ADInplaceOrView")


listeners.append(_add_kernels)
for _key in AUTOGRAD_KEYS:
    builtin.fallback(autograd_fallback, _key)
