"""A schema's text as tokens, and errors that point into it."""

import re
from typing import NamedTuple

from opkit.core.errors import SchemaError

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
