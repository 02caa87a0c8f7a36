"""Schema text to `Schema`: tokens, then recursive descent with a function for each grammar rule."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from opkit.core.errors import ArgumentError, SchemaError, did_you_mean
from opkit.dispatch.converters import TYPE_NAMES, Mismatch, default_value
from opkit.dispatch.schema import Alias, Argument, Schema, Type

MAX_LENGTH = 10_000  # characters; PyTorch's longest schema has under 1,000

_TOKEN = re.compile(
    r"""(?P<number>-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<name>[A-Za-z_]\w*)
      | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<unclosed>["'].*)
      | (?P<mark>->|::|\S)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_CONTEXT = 45  # characters shown on each side of an error


class Token(NamedTuple):
    kind: str  # "number", "name", "string", "unclosed" (a string), "mark" or "end"
    text: str
    start: int


class Tokens:
    """A cursor over the tokens of one schema."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise SchemaError(f"a schema may have {MAX_LENGTH:,} characters, found {len(text):,}.")
        self.text = text
        self.rest = [Token("end", "", len(text))]
        self.rest += reversed(
            [Token(str(m.lastgroup), m[0], m.start()) for m in _TOKEN.finditer(text)]
        )

    @property
    def next(self) -> Token:
        return self.rest[-1]

    def take(self) -> Token:
        return self.rest.pop() if len(self.rest) > 1 else self.next

    def skip(self, text: str) -> bool:
        """Take the next token if it is `text`."""
        found = self.next.text == text
        if found:
            self.take()
        return found

    def expect(self, text: str, hint: str = "") -> None:
        if not self.skip(text):
            raise self.unexpected(f"'{text}'", hint)

    def name(self, what: str, hint: str = "") -> str:
        if self.next.kind != "name":
            raise self.unexpected(what, hint)
        return self.take().text

    def unexpected(self, wanted: str, hint: str = "") -> SchemaError:
        found = repr(self.next.text[:_CONTEXT]) if self.next.text else "the end"
        return self.error(self.next, f"expected {wanted}, found {found}.", hint)

    def error(self, token: Token, problem: str, hint: str = "") -> SchemaError:
        """An error that shows the text around `token`, with a caret under it."""
        first, last = max(token.start - _CONTEXT, 0), token.start + _CONTEXT
        before = "..." * (first > 0) + self.text[first : token.start]
        line = before + self.text[token.start : last] + "..." * (last < len(self.text))
        shown = "".join(char if char.isprintable() else " " for char in line)
        return SchemaError(
            f"bad schema: {problem}\n  {shown}\n  {' ' * len(before)}^\n{hint}".strip()
        )


T = TypeVar("T")

MAX_DEPTH = 16  # of types within types, and of lists within a default
MAX_LIST_LENGTH = 1024  # in `int[N]`, which one number is expanded to

_EXAMPLE = 'A schema reads like "scale(Tensor x, float k=2.) -> Tensor".'
# What people bring along from C++ and Python.
_FOREIGN_TYPES = {
    "double": "float",
    "int64_t": "int",
    "long": "int",
    "string": "str",
    "IntArrayRef": "int[]",
    "TensorList": "Tensor[]",
    "List": "T[]",
    "list": "T[]",
    "Optional": "T?",
    "dtype": "ScalarType",
    "None": "()",
    "void": "()",
}
_CONSTANTS = {
    "None": None,
    "True": True,
    "False": False,
    "Mean": 1,
    "contiguous_format": "contiguous",
    "strided": "strided",
    **{name: name for name in ("half", "float", "double", "short", "int", "long", "bool")},
}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "f": "\f", "v": "\v"}
_DICT_KEYS = ("int", "float", "bool", "str", "Tensor")
_DICT_KEYS_HINT = f"A key is one of {', '.join(_DICT_KEYS)}."


def parse_schema(text: str) -> Schema:
    """Parse a PyTorch schema, such as "demo::scale(Tensor x, float k=2.) -> Tensor"."""
    if not isinstance(text, str):
        raise ArgumentError(f"a schema is a str, found {type(text).__name__}.\n{_EXAMPLE}")
    tokens = Tokens(text)
    name, overload = _operator_name(tokens)
    tokens.expect("(", _EXAMPLE)
    arguments = _arguments(tokens)
    tokens.expect("->", "Write '-> Tensor', or '-> ()' if it returns nothing.")
    if tokens.skip("("):
        returns = _separated(tokens, lambda: _return(tokens), ")")
    else:
        returns = [_return(tokens)]
    if tokens.next.kind != "end":
        raise tokens.unexpected("the end", "Several returns go in brackets: -> (Tensor, Tensor).")
    return Schema(name, overload, tuple(arguments), tuple(returns))


def parse_name(text: str) -> str:
    """Check a name without a signature, such as "aten::exp.out". ".default" is dropped."""
    if not isinstance(text, str):
        raise ArgumentError(f"an operator's name is a str, found {type(text).__name__}.")
    tokens = Tokens(text.removesuffix(".default"))
    name, overload = _operator_name(tokens)
    if tokens.next.kind != "end":
        raise tokens.unexpected("the end", "Give the name alone, such as 'scale' or 'exp.out'.")
    return f"{name}.{overload}" if overload else name


def _separated(tokens: Tokens, item: Callable[[], T], closing: str) -> list[T]:
    items: list[T] = []
    while not tokens.skip(closing):
        if items and not tokens.skip(","):
            raise tokens.unexpected(f"',' or '{closing}'", _EXAMPLE)
        items.append(item())
    return items


def _operator_name(tokens: Tokens) -> tuple[str, str]:
    name = tokens.name("an operator's name", _EXAMPLE)
    if tokens.skip("::"):
        name += "::" + tokens.name("a name after '::'", _EXAMPLE)
    if not tokens.skip("."):
        return name, ""
    token = tokens.next
    overload = tokens.name("an overload's name", "Leave out the dot if there is none.")
    if overload == "default" or overload.startswith("__"):
        hint = "'.default' is how Python reaches the overload that has no name; choose another."
        raise tokens.error(token, f"an overload cannot be called {overload!r}.", hint)
    return name, overload


def _arguments(tokens: Tokens) -> list[Argument]:
    found: dict[str, Argument] = {}
    kwarg_only = after_default = False

    def one() -> None:
        nonlocal kwarg_only, after_default
        if not kwarg_only and tokens.skip("*"):
            kwarg_only = True
            tokens.expect(",", "At least one keyword-only argument must follow '*'.")
        start = tokens.next
        argument = _argument(tokens, kwarg_only)
        if argument.name in found:
            raise tokens.error(start, f"two arguments are called {argument.name!r}.", "Rename one.")
        if after_default and argument.default_text is None and not kwarg_only:
            problem = f"{argument.name!r} has no default, but follows an argument that has one."
            raise tokens.error(
                start, problem, "Give it one, move it forward, or put '*' before it."
            )
        after_default |= argument.default_text is not None
        found[argument.name] = argument

    _separated(tokens, one, ")")
    return list(found.values())


def _argument(tokens: Tokens, kwarg_only: bool) -> Argument:
    type_ = _type(tokens, 0)
    name = tokens.name("an argument's name", f"Each argument has a name: '{type_} x'.")
    if not tokens.skip("="):
        return Argument(name, type_, kwarg_only)
    start = tokens.next
    text, literal = _literal(tokens, 0)
    try:
        return Argument(name, type_, kwarg_only, text, default_value(type_, literal))
    except Mismatch:
        hint = f"Write '{type_}?' to allow None." if literal is None else "Change one of the two."
        raise tokens.error(
            start, f"the default of {name!r} is not of type {type_}.", hint
        ) from None


def _return(tokens: Tokens) -> Argument:
    type_ = _type(tokens, 0)
    return Argument(tokens.take().text if tokens.next.kind == "name" else "", type_)


def _check_depth(tokens: Tokens, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise tokens.error(tokens.next, f"nested more than {MAX_DEPTH} deep.", "Flatten it.")


def _type(tokens: Tokens, depth: int) -> Type:
    """A base type and its suffixes, which bind from left to right."""
    _check_depth(tokens, depth)
    type_ = _base_type(tokens, depth)
    while tokens.next.text in ("?", "["):
        _check_depth(tokens, depth + type_.depth + 1)
        if tokens.take().text == "?":
            type_ = Type("Optional", (type_,))
        else:
            type_ = Type("List", (type_,), _list_length(tokens), _alias(tokens))
    return type_


def _base_type(tokens: Tokens, depth: int) -> Type:
    start = tokens.next
    name = tokens.name("a type", _EXAMPLE)
    if name == "Dict":
        hint = "Write Dict(str, Tensor), with round brackets."
        tokens.expect("(", hint)
        key_token, key = tokens.next, _type(tokens, depth + 1)
        if key.kind not in _DICT_KEYS:
            raise tokens.error(key_token, f"{key} cannot be a key.", _DICT_KEYS_HINT)
        tokens.expect(",", hint)
        value = _type(tokens, depth + 1)
        tokens.expect(")", hint)
        return Type("Dict", (key, value), alias=_alias(tokens))
    if name == "__torch__":  # a C++ class, such as __torch__.torch.classes.rnn.CellParamsBase
        while tokens.skip("."):
            name += "." + tokens.name("the rest of a class's name", "Leave out the last dot.")
    elif name not in TYPE_NAMES:
        hint = did_you_mean(name[:40], TYPE_NAMES).strip() or f"The type comes first. {_EXAMPLE}"
        if name in _FOREIGN_TYPES:
            hint = f"Write '{_FOREIGN_TYPES[name]}' instead."
        raise tokens.error(start, f"unknown type {name[:40]!r}.", hint)
    return Type(name, alias=_alias(tokens))


def _list_length(tokens: Tokens) -> int | None:
    if tokens.skip("]"):
        return None
    text = tokens.next.text
    if not (re.fullmatch("[0-9]{1,4}", text) and int(text) <= MAX_LIST_LENGTH):
        raise tokens.unexpected(
            f"']' or a length up to {MAX_LIST_LENGTH}", "Write int[] or int[2]."
        )
    tokens.take()
    tokens.expect("]", "Write int[] or int[2].")
    return int(text)


def _alias(tokens: Tokens) -> Alias | None:
    hint = "An alias mark reads (a), (a!) or (a -> *)."

    def sets() -> tuple[str, ...]:
        names: list[str] = []
        while not names or tokens.skip("|"):
            names.append("*" if tokens.skip("*") else tokens.name("an alias set", hint))
        return tuple(names)

    if not tokens.skip("("):
        return Alias((), writes=True) if tokens.skip("!") else None
    alias = Alias(sets(), tokens.skip("!"), sets() if tokens.skip("->") else ())
    tokens.expect(")", hint)
    return alias


def _literal(tokens: Tokens, depth: int) -> tuple[str, object]:
    """A default: its text, so that it prints back as written, and its value."""
    _check_depth(tokens, depth)
    token = tokens.next
    if tokens.skip("["):
        items = _separated(tokens, lambda: _literal(tokens, depth + 1), "]")
        return f"[{', '.join(text for text, _ in items)}]", [value for _, value in items]
    value: object
    if token.kind == "number":
        value = int(token.text) if re.fullmatch(r"-?\d{1,30}", token.text) else float(token.text)
    elif token.kind == "string":
        value = re.sub(r"\\([0-7]{3}|.)", _unescape, token.text[1:-1], flags=re.DOTALL)
    elif token.text in _CONSTANTS:
        value = _CONSTANTS[token.text]
    else:
        close = token.kind == "name" and did_you_mean(token.text[:40], _CONSTANTS).strip()
        raise tokens.unexpected("a default value", close or "Text goes between two quotes.")
    return tokens.take().text, value


def _unescape(match: re.Match[str]) -> str:
    return chr(int(match[1], 8)) if len(match[1]) == 3 else _ESCAPES.get(match[1], match[1])
