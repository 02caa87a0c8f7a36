"""The aten dialect: calls of registered operators, and arithmetic on the lengths that they take.

A program that is exported for any size computes with its sizes: `x.view(x.size(0) * 2, -1)`. The
nodes named sym_* do that. Each holds its number in a 0-dim tensor, which inference follows.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from opkit.core import dims
from opkit.core.conditions import wrap_axis
from opkit.core.dims import Condition, SymDim
from opkit.core.dtypes import FLOATS, bool_
from opkit.core.errors import UndecidedError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Argument
from opkit.graph.contents import contents_of, not_known, tensor_of
from opkit.graph.domains import NUMBER
from opkit.graph.nodes import Node, Value, substituted


class _Unknown(NamedTuple):
    """A number that inference could not follow."""

    name: str
    example: Any  # of the same type


def _number(tensor: Tensor, name: str) -> Any:
    (element,) = contents_of(tensor, name)
    kind = float if tensor.dtype in FLOATS else bool if tensor.dtype == bool_ else int
    if isinstance(element, SymDim) and kind is not float:
        return element if kind is int else element != 0
    return kind(element) if isinstance(element, int | float) else _Unknown(name, kind(1))


# What keeps symbols, and then what can only be done on plain numbers.
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "sym_size": lambda x, dim: x.shape[wrap_axis(dim, x.ndim)],
    "sym_numel": lambda x: x.descriptor.numel,
    "sym_item": lambda x: _number(x, "item"),
    "sym_min": dims.minimum,
    "sym_max": dims.maximum,
    "sym_sum": sum,
    **{f"sym_{n}": getattr(operator, n) for n in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{f"sym_{n}": getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": dims.negated,
    "sym_ite": dims.select,
}
_PLAIN: dict[str, Callable[..., Any]] = {
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
    "sym_int": int,
    "sym_round": round,
    **{f"sym_{n}": getattr(math, n) for n in ("ceil", "floor", "trunc", "sqrt")},
    **{f"sym_{n}": getattr(operator, n) for n in ("truediv", "pow")},
    "sym_abs": abs,
}
NUMBER_OPS = {*_SYMBOLIC, *_PLAIN}


def function_of(node: Node) -> Callable[..., Any]:
    """The node's operator, taking tensors for its inputs and the graph's `device`."""
    if not isinstance(node.op, Operator) and node.op not in NUMBER_OPS:
        raise UnsupportedError(f"opkit has no operator {node.op}.")
    has_numbers = any(value.domain == NUMBER for value in node.inputs)

    def call(*args: Any, device: str, **kwargs: Any) -> Any:
        if has_numbers:
            args, kwargs = _read((node.arguments, node.attributes), (args, kwargs))
        if isinstance(node.op, Operator):
            return _call(node.op, args, kwargs, device, has_numbers)
        return _arithmetic(node.op, args, device)

    return call


def _read(written: Any, given: Any) -> Any:
    """The arguments, with a number in place of each tensor that holds one."""
    if isinstance(written, Value):
        return _number(given, written.name) if written.domain == NUMBER else given
    if isinstance(given, dict):
        return {name: _read(written[name], item) for name, item in given.items()}
    return type(given)(map(_read, written, given)) if type(given) in (list, tuple) else given


def _call(op: Operator, args: Any, kwargs: dict[str, Any], device: str, has_numbers: bool) -> Any:
    arguments = {argument.name: argument for argument in op.schema.arguments}
    if has_numbers:
        args = [_usable(op, each, arg) for each, arg in zip(arguments.values(), args, strict=False)]
        kwargs = {name: _usable(op, arguments[name], arg) for name, arg in kwargs.items()}
    if "device" in arguments and arguments["device"].kwarg_only:
        kwargs["device"] = device  # values have no device: a factory follows the graph
    if op.name == "aten::view":  # nor strides, so whether a view is possible must not matter
        return ops.aten.reshape(*args, *kwargs.values())
    return op(*args, **kwargs)


def _usable(op: Operator, argument: Argument, value: Any) -> Any:
    """An unknown operand changes no shape, so any of its type will do. An unknown size does."""
    is_operand = argument.type.leaf.kind in ("Tensor", "Scalar") and "arange" not in op.name

    def stand_in(unknown: _Unknown | Condition) -> Any:
        if not is_operand:
            raise UndecidedError(not_known(getattr(unknown, "name", argument.name)))
        return _example(unknown)

    return substituted(value, _Unknown | Condition, stand_in)


def _example(number: Any) -> Any:
    """A plain number of the same type."""
    if isinstance(number, _Unknown):
        return number.example
    return True if isinstance(number, Condition) else 1 if isinstance(number, SymDim) else number


def _keeps_symbols(name: str, numbers: list[Any]) -> bool:
    if name not in _SYMBOLIC or any(isinstance(n, float | _Unknown) for n in numbers):
        return False
    are_truths = [isinstance(n, bool | Condition) for n in numbers]
    if name in ("sym_and", "sym_or", "sym_not"):
        return all(are_truths)
    return name == "sym_item" or not any(are_truths[name == "sym_ite" :])


def _arithmetic(name: str, args: Any, device: str) -> Tensor:
    numbers = [n for arg in args for n in (arg if isinstance(arg, list) else [arg])]
    if all(isinstance(n, int | float) for n in numbers):
        result = (_PLAIN.get(name) or _SYMBOLIC[name])(*args)
    elif _keeps_symbols(name, numbers):
        result = _SYMBOLIC[name](*args)
    else:  # only its type can be had
        examples = substituted(args, SymDim | Condition | _Unknown, _example)
        result = _Unknown(name, (_PLAIN.get(name) or _SYMBOLIC[name])(*examples))
    dtype = {bool: "bool", float: "float64"}.get(type(_example(result)), "int64")
    if isinstance(result, Condition):
        result = dims.select(result, 1, 0)
    return tensor_of([None if isinstance(result, _Unknown) else result], (), dtype, device)
