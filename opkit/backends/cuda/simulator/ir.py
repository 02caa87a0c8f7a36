"""Reading the LLVM IR that Clang makes of a kernel: as much of it as instrument.py needs."""

import re
from typing import NamedTuple

GLOBAL = re.compile(r'@(?:"[^"]*"|[\w.$-]+)')
LOCAL = r"%[\w.$-]+"
_ARRAY = re.compile(r"\[(\d+) x (.*)\]$")
_SIZES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_DEFINITION = re.compile(r"^define (.*?)(@(?:\"[^\"]*\"|[\w.$-]+))\((.*)\)(.*) \{\n", re.MULTILINE)
_VARIABLE = re.compile(
    r'^(@(?:"[^"]*"|[\w.$-]+)) = ((?:[\w()]+ )*?)(global|constant) (.*)$', re.MULTILINE
)
_LINKAGE = re.compile(
    r"\b(dso_local|internal|private|linkonce_odr|weak_odr|weak|available_externally|hidden|"
    r"protected|ptx_kernel|ptx_device) "
)
_SPACES = {"addrspace(3)": "shared", "addrspace(4)": "constant"}


class Function(NamedTuple):
    result: str
    parameters: list[str]
    body: str


class Variable(NamedTuple):
    space: str  # "global", "shared" or "constant"
    type: str
    value: str  # empty if it is only declared


def split(text: str, separator: str = ",") -> list[str]:
    """Split where no bracket or quote is open."""
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf'"[^"]*"|[][(){{}}<>]|{separator}', text):
        depth += (found[0] in "[({<") - (found[0] in "])}>")
        if depth == 0 and found[0] == separator:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def typed(operand: str) -> tuple[str, str]:
    """The type that an operand begins with, and the rest."""
    kind = split(operand, " ")[0]
    return kind, operand[len(kind) :].strip()


def array_shape(kind: str) -> tuple[list[int], str]:
    """`[4 x [8 x float]]` gives [4, 8] and `float`."""
    shape = []
    while found := _ARRAY.match(kind):
        shape.append(int(found[1]))
        kind = found[2]
    return shape, kind


def source_name(symbol: str) -> str:
    """What the source calls a symbol: `tile` for `@_ZZ6matmulPfE4tile`."""
    name = symbol.strip('@%"')
    if not name.startswith("_Z"):
        return name.split(".")[2 if name.startswith("__const.") else 0] or "a string"
    # Each name is written after its length. A variable's own is the last, and ends the symbol.
    last = re.sub(r"(E|_\d|__\d+_)?(\.\d+)?$", "", name)
    for whole in (name, last):
        for found in re.finditer(r"(?=([1-9]\d*)([A-Za-z_]\w*)$)", whole):
            if int(found[1]) == len(found[2]):
                return found[2]
    first = re.search(r"(\d+)(.*)", name)
    return first[2][: int(first[1])] if first else name


class Module:
    """Types, variables, functions and source positions, with the GPU's address spaces removed."""

    def __init__(self, text: str) -> None:
        # A quoted name can hold any bracket or comma, so give types plain ones.
        for i, name in enumerate(re.findall(r'^(%"[^"]*") = type', text, re.MULTILINE)):
            text = text.replace(name, f"%type.{i}")
        text = re.sub(r"addrspacecast \(ptr addrspace\(\d\) (\S+) to ptr\)", r"\1", text)
        self.text = text
        self.types = dict(re.findall(rf"^({LOCAL}) = type (.*)$", text, re.MULTILINE))
        self.variables = {found[1]: _variable(found) for found in _VARIABLE.finditer(text)}
        self.functions = {
            found[2]: Function(
                _LINKAGE.sub("", found[1]).strip(),
                split(found[3]),
                text[found.end() : text.index("\n}\n", found.end() - 1)],
            )
            for found in _DEFINITION.finditer(text)
        }
        places = re.findall(r"^(!\d+) = .*!DILocation\(line: (\d+)(?:, column: (\d+))?", text, re.M)
        self.places = {name: (int(line), int(column or 1)) for name, line, column in places}
        self._layouts: dict[str, tuple[int, int]] = {}

    def reachable(self, root: str) -> list[str]:
        """The symbols that `root` needs. Each comes after those that it uses, so `root` is last."""
        order: list[str] = []
        seen = set()

        def visit(symbol: str) -> None:
            seen.add(symbol)
            function, variable = self.functions.get(symbol), self.variables.get(symbol)
            text = function.body if function else variable.value if variable else ""
            for used in GLOBAL.findall(re.sub(r'\bc"[^"]*"', "", text)):
                if used not in seen:
                    visit(used)
            order.append(symbol)

        visit(root)
        return order

    def size(self, kind: str) -> int:
        """In bytes."""
        return self._layout(kind)[0]

    def _layout(self, kind: str) -> tuple[int, int]:
        if kind not in self._layouts:
            self._layouts[kind] = self._measure(self.types.get(kind, kind))
        return self._layouts[kind]

    def _measure(self, kind: str) -> tuple[int, int]:
        if kind.startswith(("{", "<{")):
            size, align = 0, 1
            for field in split(kind.strip("<>")[1:-1]):
                length, step = self._layout(field)
                step = 1 if kind[0] == "<" else step  # packed
                size, align = -(-size // step) * step + length, max(align, step)
            return -(-size // align) * align, align
        if kind[0] in "[<":
            count, _, item = kind[1:-1].partition(" x ")
            size, align = self._layout(item)
            return int(count) * size, align if kind[0] == "[" else int(count) * size
        size = _SIZES.get(kind) or (int(kind[1:]) + 7) // 8
        return size, size


def _variable(found: re.Match[str]) -> Variable:
    space = next((name for mark, name in _SPACES.items() if mark in found[2]), None)
    kind, value = typed(split(found[4])[0])
    return Variable(space or ("constant" if found[3] == "constant" else "global"), kind, value)
