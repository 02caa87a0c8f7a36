"""Recording one call: check what it writes, save what formulas need, run it, link the results."""

from collections.abc import Iterable
from typing import Any

from opkit.core.dtypes import FLOATS
from opkit.core.keys import KeySet, bits_below
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import ops
from opkit.dispatch.nested import located, on_tensors
from opkit.dispatch.operator import Operator
from opkit.kernels.patterns.definition import definition_of
from opkit.transforms.autograd.aliasing import (
    Roles,
    is_view_of,
    note_aliases,
    redispatch_unrecorded,
)
from opkit.transforms.autograd.formulas import Formulas, Input, OperatorNode
from opkit.transforms.autograd.nodes import AutogradError, edge_to, history_of, track_view
from opkit.transforms.autograd.strided import AsStridedBackward
from opkit.transforms.autograd.views import check_writable, edge_of, owner_of, record_write

_BELOW = bits_below("Autograd")


def pass_on(op: Operator, keys: KeySet, stack: Stack, roles: Roles) -> Any:
    """Run the kernels below autograd."""
    result = redispatch_unrecorded(op, keys & _BELOW, stack)
    if roles.has_aliases and op.definition is None:  # it has no ADInplaceOrView kernel to do this
        note_aliases(roles, stack, result)
    return result


def record(
    op: Operator, keys: KeySet, stack: Stack, roles: Roles, formulas: Formulas | None
) -> Any:
    """Run a call in which some tensor requires a gradient."""
    tensors = [pair for place in roles.tensors for pair in located(stack[place], (place,))]
    written = {path: tensor for path, tensor in tensors if path[0] in roles.written}
    inputs = [
        # Where no gradient flows, a write still ends the history of what it overwrites.
        Input(path, edge_of(tensor) if formulas != {} or path in written else None)
        for path, tensor in tensors
    ]
    if roles.has_out:
        _check_out(op, inputs, list(written.values()))
    elif written:
        _check_in_place(op, inputs, written)
    if roles.has_out or not any(each.edge for each in inputs):
        return pass_on(op, keys, stack, roles)

    node = OperatorNode(op.schema, formulas, inputs)
    if written:
        with exclude_keys("Autograd"):  # it may copy the argument
            node.save_arguments(stack, roles.written)
    else:
        node.save_arguments(stack, ())
    parent = None if roles.viewed is None else stack[roles.viewed]
    result = pass_on(op, keys, stack, roles)
    result = _own_results(result, [tensor for _, tensor in tensors], written.values(), parent)
    node.save_result(stack[0] if written else result)
    definition = definition_of(op)
    constants = definition.constant_results if definition else ()
    _link(node, list(written.values()), result, parent, constants)
    return result


def _link(
    node: OperatorNode, written: list[Tensor], result: Any, parent: Any, constants: tuple[int, ...]
) -> None:
    """Point each floating output at the node. Those that were written come first."""
    new = [tensor for _, tensor in located(result) if all(tensor is not old for old in written)]
    for output, tensor in enumerate([*written, *new]):
        if tensor.dtype not in FLOATS or output in constants:
            continue
        if output < len(written):
            record_write(tensor, edge_to(node, output, tensor))
        elif node.formulas is None and isinstance(parent, Tensor) and is_view_of(tensor, parent):
            # A view needs no formula, since its strides say where each element came from.
            if edge := edge_of(parent):
                strided = AsStridedBackward([edge], parent, tensor)
                history_of(tensor).edge = edge_to(strided, 0, tensor)
        else:
            history_of(tensor).edge = edge_to(node, output, tensor)


def _own_results(result: Any, inputs: list[Tensor], written: Iterable[Tensor], parent: Any) -> Any:
    """A kernel may hand back an input, or one tensor twice. Each output needs its own history."""
    taken, kept = set(map(id, inputs)), set(map(id, written))

    def own(tensor: Tensor) -> Any:
        if id(tensor) in kept:
            return tensor
        is_view = isinstance(parent, Tensor) and tensor.storage is parent.storage
        if id(tensor) in taken or (tensor.autograd is not None and not is_view):
            with exclude_keys("Autograd"):
                tensor = ops.aten.detach(tensor)
            if is_view:
                track_view(tensor, parent)
        taken.add(id(tensor))
        return tensor

    return on_tensors(own, result)


def _check_in_place(op: Operator, inputs: list[Input], written: dict[Any, Tensor]) -> None:
    flows = any(each.edge for each in inputs)
    for each in inputs:
        tensor = written.get(each.path)
        if tensor is not None and tensor.dtype in FLOATS and (flows or edge_of(owner_of(tensor))):
            check_writable(tensor, f"{op.name}: '{each.name(op.schema)}'")


def _check_out(op: Operator, inputs: list[Input], outs: list[Tensor]) -> None:
    """Only a result that would have no gradient anyway may go into `out`."""
    names = [each.name(op.schema) for each in inputs if each.edge]
    if any(out.dtype in FLOATS and (names or edge_of(owner_of(out))) for out in outs):
        culprit = f"'{names[0]}'" if names else "the base of its output"
        raise AutogradError(
            f"{op.name}: out= has no gradient, but {culprit} requires one.\n"
            "Call it without out=, or inside `with ok.no_grad():`."
        )
