"""Putting numbers into what inference found: lengths, shapes and conditions."""

import ast
import functools
import math
import operator
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opkit.core.dims import (
    Condition,
    Dim,
    SymDim,
    Truth,
    evaluated,
    maximum,
    minimum,
    negated,
    select,
)
from opkit.core.errors import (
    ArgumentError,
    InvalidValueError,
    UndecidedError,
    ZeroDivisorError,
    did_you_mean,
)
from opkit.graph.inference.report import Requirement
from opkit.graph.ir.shapes import AssumingDim, Assumption, TensorShape

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: lambda a: negated(a) if isinstance(a, Condition) else not a,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Export's guards may hold these too. They work on numbers, but not on named lengths.
_NUMERIC_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}
_OPERATORS |= _NUMERIC_OPERATORS
_FUNCTIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (int, round, float, math.log2)}


def at(item: Any, /, **sizes: int) -> Any:
    """A length as an int, a condition as a bool, or a shape as a tuple, at these sizes.

    It also takes their text, as in a report's `holds` and `to_dict()`. Spare names are ignored.
    """
    numbers = {name: _size(name, size) for name, size in sizes.items()}
    try:
        return _at(item, numbers)
    except ZeroDivisionError:
        raise ZeroDivisorError(f"{item} divides by 0 at {numbers}.") from None


def _size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise ArgumentError(f"the size {name!r} must be an int, found {type(size).__name__}.")
    if size < 0:
        raise InvalidValueError(f"the size {name!r} cannot be negative, found {size}.")
    return operator.index(size)


def _at(item: Any, sizes: dict[str, int]) -> Any:
    match item:
        case int():
            return item
        case SymDim() | Condition():
            _require_sizes(item, item.symbols, sizes)
            _require_assumed(item, item.assumes if isinstance(item, AssumingDim) else (), sizes)
            return evaluated(item, sizes)
        case str():
            return _of_text(item, sizes)
        case Requirement():
            return _at(item.holds, sizes)
        case TensorShape():
            _require_assumed(item, item._assumes, sizes)
            return _at(item.dims, sizes)
        case tuple() | list():
            return tuple(_at(each, sizes) for each in item)
        case None:
            raise UndecidedError("it is unknown at every size; report.why(name) says why.")
    raise ArgumentError(f"expected a length, a shape or a condition, found {type(item).__name__}.")


def _require_sizes(item: object, names: Iterable[str], sizes: Mapping[str, int]) -> None:
    if missing := sorted(set(names) - sizes.keys()):
        hint = did_you_mean(missing[0], sizes.keys() - set(names))
        given = ", ".join(sizes) or "none"
        raise ArgumentError(f"{item} needs a size for {missing[0]!r}; given: {given}.{hint}")


def _require_assumed(item: object, assumed: Iterable[Assumption], sizes: dict[str, int]) -> None:
    for holds, why in assumed:
        if names_in(holds) <= sizes.keys() and not holds_at(holds, sizes):
            raise UndecidedError(f"{item} is not known at {sizes}: it needs {holds}, {why}")


def holds_at(text: str, sizes: Mapping[str, Dim]) -> Truth | None:
    """One of opkit's own conditions, at numbers or lengths. None if lengths cannot express it."""
    tree, names = _parsed(text)
    if not all(isinstance(sizes[name], int) for name in names) and _needs_numbers(tree):
        return None
    try:
        found = _value(tree, sizes)
    except UndecidedError:
        return None
    except (ArithmeticError, ValueError):  # where it has no value, the traced code had none either
        return False
    return found if isinstance(found, Condition) else found != 0


def names_in(text: str) -> set[str]:
    return _parsed(text)[1]


def _needs_numbers(tree: ast.expr) -> bool:
    return any(
        type(node) in _NUMERIC_OPERATORS
        or (isinstance(node, ast.Constant) and isinstance(node.value, float))
        or (isinstance(node, ast.Name) and node.id in _FUNCTIONS)
        for node in ast.walk(tree)
    )


def _of_text(text: str, sizes: dict[str, int]) -> Any:
    """The text is walked, not run: a model's author chose the names in it."""
    sizes = {unicodedata.normalize("NFKC", name): n for name, n in sizes.items()}  # as ast does
    try:
        tree, names = _parsed(text)
        _require_sizes(text, names, sizes)
        found = _value(tree, sizes)
    except ArgumentError:
        raise
    except (SyntaxError, RecursionError, MemoryError, OverflowError, TypeError, ValueError):
        found = None
    if not isinstance(found, int):
        raise InvalidValueError(
            f"{text[:80]!r} is not a length or a condition.\n"
            "Those hold ints, names, + - * // %, min, max, if-else, comparisons, and, or, not."
        )
    return found


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[ast.expr, set[str]]:
    tree = ast.parse(text, mode="eval").body
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return tree, {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in called}


def _value(node: ast.expr, sizes: Mapping[str, Dim]) -> Any:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(a, sizes), _value(b, sizes))
        case ast.BoolOp(join, parts):
            return _joined(isinstance(join, ast.And), (_value(part, sizes) for part in parts))
        case ast.IfExp(test, a, b):
            if isinstance(taken := _value(test, sizes), Condition):
                return select(taken, _value(a, sizes), _value(b, sizes))
            return _value(a if taken else b, sizes)
        case ast.Call(ast.Name("min" | "max" as name), [_, *_] as parts, []):
            found = [_value(part, sizes) for part in parts]
            if any(isinstance(each, SymDim) for each in found):
                return functools.reduce(minimum if name == "min" else maximum, found)
            return (min if name == "min" else max)(found)
        case ast.Call(ast.Name(name), [operand], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_value(operand, sizes))
    raise SyntaxError


def _joined(is_and: bool, parts: Iterable[Any]) -> Truth:
    """As in Python, the parts after one that decides are not evaluated."""
    found: Truth = is_and
    for part in parts:
        truth = part if isinstance(part, Condition) else part != 0
        found = found & truth if is_and else found | truth
        if found is (not is_and):
            break
    return found
