"""Putting numbers into what inference found: lengths, shapes and conditions."""

import ast
import functools
import operator
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opkit.core.dims import Condition, SymDim, evaluated
from opkit.core.errors import (
    ArgumentError,
    InvalidValueError,
    UndecidedError,
    ZeroDivisorError,
    did_you_mean,
)
from opkit.graph.report import Requirement
from opkit.graph.shapes import TensorShape

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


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
            return evaluated(item, sizes)
        case str():
            return _of_text(item, sizes)
        case Requirement():
            return _at(item.holds, sizes)
        case TensorShape():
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


def _of_text(text: str, sizes: dict[str, int]) -> Any:
    """The text is walked, not run: a model's author chose the names in it."""
    sizes = {unicodedata.normalize("NFKC", name): n for name, n in sizes.items()}  # as ast does
    try:
        tree, names = _parsed(text)
        _require_sizes(text, names, sizes)
        return _value(tree, sizes)
    except (SyntaxError, RecursionError, MemoryError):
        raise InvalidValueError(
            f"{text[:80]!r} is not a length or a condition.\n"
            "Those hold ints, names, + - * // %, min, max, if-else, comparisons, and, or, not."
        ) from None


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[ast.expr, set[str]]:
    tree = ast.parse(text, mode="eval").body
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return tree, {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in called}


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(a, sizes), _value(b, sizes))
        case ast.BoolOp(join, parts):
            return (all if isinstance(join, ast.And) else any)(_value(p, sizes) for p in parts)
        case ast.IfExp(test, a, b):
            return _value(a if _value(test, sizes) else b, sizes)
        case ast.Call(ast.Name("min" | "max" as name), [_, *_] as parts, []):
            return (min if name == "min" else max)(_value(part, sizes) for part in parts)
    raise SyntaxError
