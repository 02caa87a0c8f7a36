"""Reading the LLVM IR that Clang makes of a kernel: as much of it as instrumenting it needs."""

import re
from typing import NamedTuple
from urllib.parse import unquote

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
# Debug information, the GPU's attributes, and leave to fuse or to assume: results must not vary.
_DROPPED = re.compile(
    r", ![\w.]+ !\d+| #\d+| (contract|inbounds|nuw|nusw|nsw|exact|nneg)(?= )| addrspace\(\d\)"
)
_ATTRIBUTES = re.compile(
    r"\b(?:noundef|nonnull|noalias|signext|zeroext|inreg|readonly|writable|dead_on_\w+|align \d+"
    r"|\w+\((?:[^()]|\([^()]*\))*\)) "
)
_CALL = re.compile(r'(.*?) (@"[^"]*"|[@%][\w.$-]+)\((.*)\)$')
_BRACKET = re.compile(r'[]["(){}<>]')
CASTS = {
    *("trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"),
    *("ptrtoint", "inttoptr", "bitcast"),
}
ARITHMETIC = {
    *("add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr", "and", "or"),
    *("xor", "fadd", "fsub", "fmul", "fdiv", "frem", "fneg", "icmp", "fcmp"),
}


class Place(NamedTuple):
    """A position in the user's source, or in a header that it includes."""

    file: str
    line: int
    column: int


class Operand(NamedTuple):
    type: str
    value: str
    align: int = 1
    copied: str = ""  # for a struct that is passed by value, its type: `value` is its address

    def __str__(self) -> str:
        return f"{self.type} {self.value}"


class Instruction(NamedTuple):
    """`type` is the result's. For `alloca` and `getelementptr` it is what they point into."""

    name: str
    operation: str
    type: str
    operands: list[Operand]
    text: str
    place: Place | None
    callee: str
    declares: bool  # it stands for the declaration of a variable that has no value yet

    @property
    def result(self) -> Operand:
        is_address = self.operation in ("alloca", "getelementptr")
        return Operand("ptr" if is_address else self.type, self.name)

    @property
    def labels(self) -> list[str]:
        """Where a branch may go, or where each operand of a phi comes from."""
        pattern = r", %([\w.$-]+) \]" if self.operation == "phi" else r"label %([\w.$-]+)"
        return re.findall(pattern, self.text)

    @property
    def is_copy(self) -> bool:
        """How Clang assigns a struct, such as a float4."""
        return self.callee.startswith(("@llvm.memcpy", "@llvm.memmove"))

    @property
    def is_fill(self) -> bool:
        return self.callee.startswith("@llvm.memset")


class Code(NamedTuple):
    """A function, taken apart. The first block is its entry."""

    result: str
    parameters: list[Operand]
    blocks: dict[str, list[Instruction]]

    @property
    def instructions(self) -> list[Instruction]:
        return [each for block in self.blocks.values() for each in block]


class Function(NamedTuple):
    result: str
    parameters: list[str]
    body: str


class Variable(NamedTuple):
    space: str  # "global", "shared" or "constant"
    type: str
    value: str  # empty if it is only declared
    align: int
    is_declared_constant: bool  # with `__constant__`, which a mere `const` table is not


def split(text: str, separator: str = ",") -> list[str]:
    """Split where no bracket or quote is open."""
    if not _BRACKET.search(text):
        return [part.strip() for part in text.split(separator)] if text.strip() else []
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


def operand(text: str) -> Operand:
    """`ptr noundef align 4 %x`, or the like."""
    if text.count(" ") == 1:
        kind, value = text.split()
        return Operand(kind, value)
    align, copied = re.search(r"\balign (\d+)", text), re.search(r"byval\((.*?)\) ", text)
    kind, value = typed(_ATTRIBUTES.sub("", text))
    return Operand(kind, value, int(align[1]) if align else 1, copied[1] if copied else "")


def _result_type(text: str) -> str:
    return typed(_ATTRIBUTES.sub("", text + " ").strip())[0]


def _parts(operation: str, text: str) -> tuple[str, list[Operand], str]:
    """The type, operands and callee of an instruction, from what follows its first word."""
    if operation == "call" and (call := _CALL.match(text)):
        return _result_type(call[1]), list(map(operand, split(call[3]))), call[2]
    if operation in CASTS:
        value, _, kind = text.rpartition(" to ")
        return kind, [operand(value)], ""
    if operation in ARITHMETIC:
        is_comparison = operation.endswith("cmp")
        left, *right = split(text.partition(" ")[2] if is_comparison else text)
        first = operand(left)
        operands = [first, *(Operand(first.type, value) for value in right)]
        return "i1" if is_comparison else first.type, operands, ""
    if operation == "phi":
        kind, choices = typed(text)
        return kind, [Operand(kind, split(each[1:-1])[0]) for each in split(choices)], ""
    fields = split(text.removeprefix("volatile "))
    if operation in ("load", "store"):
        pointer = operand(fields[1])._replace(align=int(fields[2].removeprefix("align ")))
        if operation == "load":
            return fields[0], [pointer], ""
        return "void", [operand(fields[0]), pointer], ""
    if operation == "alloca":
        return fields[0], [], ""
    if operation == "getelementptr":
        return fields[0], list(map(operand, fields[1:])), ""
    if operation in ("select", "insertvalue", "extractvalue"):
        operands = [operand(each) for each in fields if not each.isdigit()]
        return operands[operation == "select"].type, operands, ""
    if operation in ("br", "switch", "ret") and not text.startswith(("label", "void")):
        return "void", [operand(fields[0])], ""
    return "void", [], ""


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
        # The mark of a kernel is a calling convention since LLVM 20, and an annotation before.
        self.kernels = [
            found[2] for found in _DEFINITION.finditer(text) if "ptx_kernel" in found[1]
        ]
        self.kernels += re.findall(rf'({GLOBAL.pattern}), !"kernel"', text)
        self.places = _places(text)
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

    def code(self, symbol: str) -> Code:
        """The function `symbol`."""
        result, parameters, body = self.functions[symbol]
        # Clang makes `poison` of `1u << 32`, and LLVM could give that any value.
        body = re.sub(r"(?<= )poison\b", "zeroinitializer", _named(body))
        blocks: dict[str, list[Instruction]] = {}
        for row in re.sub(r"\n +(?=i\d+ |\])", " ", body).split("\n"):  # a switch has many rows
            if label := re.match(r"([\w.$-]+):", row):
                block = blocks[label[1]] = []
            elif row.strip():
                block.append(self._instruction(row))
        blocks = {label: _without_idle_declarations(block) for label, block in blocks.items()}
        return Code(_result_type(result), [operand(_named(p)) for p in parameters], blocks)

    def _instruction(self, row: str) -> Instruction:
        text = _DROPPED.sub("", row).strip()
        name, _, text = text.partition(" = ") if text[0] == "%" else ("", "", text)
        operation, _, rest = text.removeprefix("tail ").partition(" ")
        kind, operands, callee = _parts(operation, rest)
        if operation == "extractvalue":
            for index in re.findall(r", (\d+)(?=,|$)", rest):
                kind = self.member(kind, int(index))[0]
        place, declares = self.place_of(row), "!annotation" in row
        return Instruction(name, operation, kind, operands, text, place, callee, declares)

    def place_of(self, row: str) -> Place | None:
        found = re.search(r"!dbg (!\d+)", row)
        return self.places.get(found[1]) if found else None

    def member(self, kind: str, index: int) -> tuple[str, int]:
        """The type and the offset of a struct's field, or of an array's element."""
        kind = self.types.get(kind, kind)
        if not kind.startswith(("{", "<{")):
            item = kind[1:-1].partition(" x ")[2]
            return item, index * self.size(item)
        end = 0
        for field in split(kind.strip("<>")[1:-1])[: index + 1]:
            length, step = self._layout(field)
            start = end if kind[0] == "<" else -(-end // step) * step
            end = start + length
        return field, start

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
    align = re.search(r", align (\d+)", found[4])
    is_declared_constant = 'section "opkit.constant' in found[4]  # see include/cuda.h
    space = space or ("constant" if found[3] == "constant" else "global")
    return Variable(space, kind, value, int(align[1]) if align else 1, is_declared_constant)


def _without_idle_declarations(block: list[Instruction]) -> list[Instruction]:
    """Clang marks a struct as having no value even if a copy or a call then gives it one."""
    idle: set[int] = set()
    waiting: dict[str, int] = {}  # the declaration of each variable that nothing has touched since
    parts: dict[str, str] = {}  # the variable of each pointer to a field
    results: set[str] = set()  # the fields of structs that calls returned
    for i, each in enumerate(block):
        values = [operand.value for operand in each.operands]
        if each.declares and each.is_fill:
            waiting[values[0]] = i
        elif each.operation == "getelementptr" and values[0] in waiting:
            parts[each.name] = values[0]
        elif each.operation == "extractvalue":
            results.add(each.name)
        elif each.operation == "store" and values[0] in results and parts.get(values[1]) in waiting:
            idle.add(waiting.pop(parts[values[1]]))
        elif each.is_copy and values[0] in waiting:
            at = waiting.pop(values[0])
            idle |= {at} if block[at].operands[2] == each.operands[2] else set()
        else:
            for value in values:
                waiting.pop(parts.get(value, value), None)
    return [each for i, each in enumerate(block) if i not in idle]


def _named(text: str) -> str:
    """With a plain name for each numbered or quoted value, so that a suffix makes a new name."""
    text = re.sub(r'%"([^"]*)"', lambda found: "%" + re.sub(r"[^\w.]", "_", found[1]), text)
    return re.sub(r"(%|^(?=\d+:))(\d+)", r"\1opkit.v\2", text, flags=re.MULTILINE)


def _places(text: str) -> dict[str, Place]:
    files = dict(re.findall(r'^(!\d+) = !DIFile\(filename: "([^"]*)"', text, re.M))
    scopes = dict(re.findall(r"^(!\d+) = .*!DI(?:Subprogram|Lexical).* file: (!\d+)", text, re.M))
    pattern = r"^(!\d+) = .*!DILocation\(line: ([1-9]\d*)(?:, column: (\d+))?, scope: (!\d+)"
    return {
        name: Place(_unescaped(files[scopes[scope]]), int(line), int(column or 1))
        for name, line, column, scope in re.findall(pattern, text, re.M)
    }


def _unescaped(text: str) -> str:
    return unquote(re.sub(r"\\\\", r"\\5C", text).replace("%", "%25").replace("\\", "%"))
