"""From a kernel call to the operator of a node.

A program calls `out=` and in-place overloads, with every argument by position and enums as numbers.
A node calls the functional overload of the same operator, which is found by its arguments.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.dtypes import float32
from opkit.core.errors import ArgumentError, UnsupportedError
from opkit.dispatch import registry
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Argument
from opkit.graph.dialects.aten import without_defaults
from opkit.graph.dialects.out_call import OUT_CALL, Out
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.nodes import Value, substituted
from opkit.graph.ir.shapes import NUMBER
from opkit.graph.pte.flatbuffer import Damaged
from opkit.graph.pte.memory import Operand
from opkit.graph.pte.method import DTYPES, TensorSpec

_ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": {**DTYPES},
    "MemoryFormat": {0: "contiguous", 1: "preserve"},
    "Layout": {0: "strided"},
}
_FROM_OUT = {"dtype", "layout", "device", "pin_memory"}  # what `out` says in an out= overload
_FORMATS = {(0, 2, 3, 1): "channels_last", (0, 2, 3, 4, 1): "channels_last_3d"}
_TENSOR = FakeTensor((), float32)


class Call(NamedTuple):
    op: Operator | str
    args: list[object]
    kwargs: dict[str, object]


def is_in_place(name: str) -> bool:
    """Whether opkit has the operator, and it writes to its first argument and no other."""
    arguments = op.schema.arguments if (op := find_op(name)) else ()
    written = [place for place, each in enumerate(arguments) if each.type.is_written]
    return written == [0] and not arguments[0].kwarg_only


def _is_out(argument: Argument) -> bool:
    return argument.kwarg_only and argument.type.is_written


def functional_call(name: str, operands: list[Operand], outs: list[TensorSpec]) -> Call | None:
    """The call that returns what the operator `name` writes. `operands` leaves out the outs."""
    if name.startswith("dim_order_ops::"):
        return _dim_order_call(name, operands[0], outs[0]) if operands else None
    ours, stem = find_op(name), name.partition(".")[0]
    overloads = registry.overloads.get(stem.removesuffix("_") if is_in_place(name) else stem, ())
    candidates = list(filter(_is_functional, overloads))
    if ours is None:  # an operator needs no out= overload in opkit, so the operands must tell
        calls = (_by_position(op, operands, outs[0]) for op in candidates)
        return next((call for call in calls if call is not None), None)
    inputs = [each for each in ours.schema.arguments if not _is_out(each)]
    if len(inputs) != len(operands):
        raise UnsupportedError(f"it has {len(operands)} inputs, but opkit's is {ours.schema}")
    op = next((op for op in candidates if _is_functional_form(op, ours)), None)
    if op is None:
        return _out_call(ours, [*map(_decoded, inputs, operands)], outs)
    args, kwargs = _bound(op, inputs, operands, outs[0])
    if why := _why_refused(op, args, kwargs):
        raise UnsupportedError(f"opkit's {why}")
    return Call(op, args, kwargs)


def _is_functional(op: Operator) -> bool:
    kinds = {each.type.leaf.kind for each in op.schema.returns}
    return bool(op.kernels) and not op.schema.is_mutable and kinds == {"Tensor"}


def _is_functional_form(op: Operator, writing: Operator) -> bool:
    def types(arguments: Sequence[Argument]) -> dict[str, tuple[str, int]]:
        return {a.name: (a.type.leaf.kind, a.type.depth) for a in arguments if not _is_out(a)}

    own, given = types(op.schema.arguments), types(writing.schema.arguments)
    return given.items() <= own.items() and own.keys() - given.keys() <= _FROM_OUT


def _by_position(op: Operator, operands: list[Operand], out: TensorSpec) -> Call | None:
    own = op.schema.arguments
    for inputs in (own, [each for each in own if not (each.kwarg_only and each.name in _FROM_OUT)]):
        if len(inputs) == len(operands):
            args, kwargs = _bound(op, inputs, operands, out)
            if _why_refused(op, args, kwargs) is None:
                return Call(op, args, kwargs)
    return None


def _bound(
    op: Operator, inputs: Sequence[Argument], operands: list[Operand], out: TensorSpec
) -> tuple[list[object], dict[str, object]]:
    given = {a.name: _decoded(a, operand) for a, operand in zip(inputs, operands, strict=True)}
    own = op.schema.arguments
    if any(each.name == "dtype" for each in own):
        given.setdefault("dtype", out.dtype)
    args = [given.pop(each.name) for each in own if not each.kwarg_only and each.name in given]
    return args, without_defaults(op, given)


def _out_call(op: Operator, args: list[object], outs: list[TensorSpec]) -> Call | None:
    """For an operator with no functional overload. It may write to nothing but its outs."""
    written = [each.type.is_written for each in op.schema.arguments]
    if written != [False] * len(args) + [True] * len(outs):
        return None
    planned = [Out(spec.dtype, spec.sizes, spec.is_dynamic) for spec in outs]
    return Call(OUT_CALL, args, {"op": op, "outs": planned})


def _decoded(argument: Argument, operand: Operand) -> object:
    """An enum by its name. Any other operand is as operators take it already."""
    kind = argument.type.leaf.kind
    if kind not in _ENUMS or not isinstance(operand, int):
        return operand
    if operand not in _ENUMS[kind]:
        raise UnsupportedError(f"opkit has no {kind} {operand}, which {argument.name!r} asks for.")
    return _ENUMS[kind][operand]


def _why_refused(op: Operator, args: list[object], kwargs: dict[str, object]) -> str | None:
    def stand_in(value: Value) -> object:
        return 1 if value.domain == NUMBER else _TENSOR

    try:
        op.binder.bind(*substituted([args, kwargs], Value, stand_in))
    except ArgumentError as error:
        return str(error).splitlines()[0]
    return None


def _dim_order_call(name: str, first: Operand, result: TensorSpec) -> Call | None:
    """These are aten's cast, clone and empty, with a dim order in place of a memory format."""
    options: dict[str, object] = {"memory_format": _FORMATS.get(result.dim_order, "contiguous")}
    typed = {"dtype": result.dtype, **options}
    forms = {
        "dim_order_ops::_to_dim_order_copy.out": (ops.aten._to_copy.default, typed),
        "dim_order_ops::_clone_dim_order.out": (ops.aten.clone.default, options),
        "dim_order_ops::_empty_dim_order.out": (ops.aten.empty.memory_format, typed),
    }
    if name not in forms:
        return None
    op, kwargs = forms[name]
    if why := _why_refused(op, [first], kwargs):
        raise Damaged(why.removesuffix("."))
    return Call(op, [first], kwargs)


def why_missing(name: str) -> str:
    stem = name.partition(".")[0]
    if overloads := registry.overloads.get(stem):
        return f"no overload of {stem} returns what {name} writes; opkit has {overloads[0].schema}."
    return f"opkit has no operator {name}. Define {stem}, and then read the file again."
