"""Putting the hooks of checks.h into a C++ kernel's LLVM IR.

Clang made the IR with no optimisation, so each access in the source is still one instruction.
"""

import re
from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends import sources
from opkit.backends.cpu import codegen
from opkit.backends.cpu.program import ENTRY_FILE, PRELUDE_FILE, SOURCE_FILE

# After a local variable, so that running off its end hits no other.
_PADDING = sources.constant(codegen.FOLDER / "checks.h", "padding")
_FUNCTION = re.compile(r"^(define [^\n]*!dbg (!\d+) \{\n)(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(rf"\s+(?:({ir.LOCAL}) = )?(?:tail )?(\w+) ?(.*?)(, !\w.*)?")
_GLOBAL = re.compile(r"^(@\S+) = (?!external|appending)(.*?)\b(global|constant) (.*)", re.MULTILINE)
_QUALIFIERS = re.compile(r"^((atomic|volatile|weak|inbounds|nuw|nusw|exact) )+")
_ORDERINGS = re.compile(r"( (monotonic|acquire|release|acq_rel|seq_cst|unordered))+$")
_ATTRIBUTES = re.compile(r"^ptr ((noundef|nonnull|align \d+|\w+\(\w+\)) )*")
_BLOCK_CALL = re.compile(r".*?@(?:llvm\.)?mem(cpy|move|set)\b[\w.]*\((.*)\)( #\d+)?")


class Variable(NamedTuple):
    """As far as a message needs it."""

    name: str
    length: int | None  # None where it is no array of a fixed length


class Instrumented(NamedTuple):
    code: str
    lines: list[int]  # of each site. Site 0 stands for any line outside the user's source
    variables: list[Variable]
    has_atomics: bool
    has_heap: bool  # whether it gets memory from a library, which no check can know of


class _Instrumenter:
    def __init__(self, code: str) -> None:
        self.metadata = dict(re.findall(r"^(!\d+) = (.*)$", code, re.MULTILINE))
        self.globals = {found[1]: found for found in _GLOBAL.finditer(code)}
        self.lines = [0]
        self.variables: list[Variable] = []
        self.has_atomics = False
        self._serial = 0

    def function(self, found: re.Match[str]) -> str:
        if self._field(found[2], "filename") in (f'"{PRELUDE_FILE}"', f'"{ENTRY_FILE}"'):
            return found[0]
        self._out: list[str] = []
        self._labels: set[str] = set()
        self._bases: dict[str, str] = {}  # the pointer that each address is computed from
        self._locals: set[str] = set()
        for row in found[3].splitlines():
            self._rewrite(row)
        return found[1] + "\n".join(self._out) + "\n}"

    def declare_globals(self) -> str:
        """The function that tells the checks of every global variable."""
        self._out = []
        shadows: list[str] = []
        for name, found in self.globals.items():
            if "thread_local" in found[2] or "2ok5check" in name:
                continue
            kind, shadow = ir.typed(found[4])[0], "null"
            if found[3] == "global":
                shadow = f"@opkit.shadow.{len(shadows)}"
                shadows.append(f"{shadow} = internal global {kind} zeroinitializer")
            self._declare(name, kind, shadow=shadow)
        head = "define void @opkit_declare_globals() {"
        return "\n".join([*shadows, head, *self._out, "ret void", "}\n"])

    def _field(self, node: str, name: str) -> str:
        """A field of a piece of debug information, or of the nearest file or scope that has it."""
        text = self.metadata[node]
        if found := re.search(rf'\b{name}: ("[^"]*"|\d+)', text):
            return found[1]
        link = re.search(r"\bfile: (!\d+)", text) or re.search(r"\bscope: (!\d+)", text)
        return self._field(link[1], name) if link else ""

    def _site(self, row: str) -> str:
        found = re.search(r"!dbg (!\d+)", row)
        line = int(self._field(found[1], "line")) if found else 0
        if not (found and line and self._field(found[1], "filename") == f'"{SOURCE_FILE}"'):
            return "i64 0"
        self.lines.append(line)
        return f"i64 {len(self.lines) - 1}"

    def _emit(self, instruction: str) -> str:
        self._serial += 1
        self._out.append(f"%opkit.{self._serial} = {instruction}")
        return f"%opkit.{self._serial}"

    def _hook(self, name: str, *arguments: str) -> None:
        self._out.append(f"call void @opkit_{name}({', '.join(arguments)})")

    def _size(self, kind: str, count: str = "i64 1") -> str:
        end = self._emit(f"getelementptr {kind}, ptr null, {count}")
        return f"i64 {self._emit(f'ptrtoint ptr {end} to i64')}"

    def _declare(self, pointer: str, kind: str, count: str = "", shadow: str = "null") -> None:
        shape = ir.array_shape(kind)[0]
        name = pointer if pointer.startswith("@") else pointer.removesuffix(".addr")
        length = shape[0] if shape and not count else None
        size = self._size(kind, count or "i64 1")
        self._hook(
            "variable", f"i64 {len(self.variables)}", f"ptr {pointer}", size, f"ptr {shadow}"
        )
        self.variables.append(Variable(ir.source_name(name), length))

    def _rewrite(self, row: str) -> None:
        if label := re.match(r"([\w.$-]+):", row):
            self._out.append(row)
            if not self._labels:
                self._out.append("%opkit.outer = call i64 @opkit_variable_count()")
                self._hook("enter")
            self._labels.add(label[1])
        elif not (found := _INSTRUCTION.fullmatch(row)):
            self._out.append(row)
        elif found[2] == "alloca":
            self._alloca(found[1], ir.split(found[3]))
        else:
            self._check(row, found[1], found[2], _QUALIFIERS.sub("", found[3]))
            self._out.append(row)
            if local := re.search(r"@llvm\.threadlocal\.address\S*\(.* (@\S+)\)", row):
                self._declare(found[1], ir.typed(self.globals[local[1]][4])[0])

    def _alloca(self, name: str, operands: list[str]) -> None:
        kind, *count, align = operands
        if count:
            longer = self._emit(f"add {count[0]}, {_PADDING}")
            self._out.append(f"{name} = alloca {kind}, {count[0].split()[0]} {longer}, {align}")
        else:
            self._out.append(f"{name} = alloca {{{kind}, [{_PADDING} x i8]}}, {align}")
            self._locals.add(name)
        self._declare(name, kind, *count)

    def _check(self, row: str, name: str, operation: str, text: str) -> None:
        operands = [_ORDERINGS.sub("", each) for each in ir.split(text)]
        is_atomic = operation in ("atomicrmw", "cmpxchg") or f"{operation} atomic " in row
        self.has_atomics |= is_atomic
        match operation:
            case "getelementptr" if operands[1].startswith("ptr "):
                self._bases[name] = self._bases.get(operands[1][4:], operands[1][4:])
            case "load":
                self._value_access(row, operands[1], operands[0], operands[2], False)
            case "store":
                self._value_access(row, operands[1], operands[0], operands[2], True)
            case "atomicrmw" | "cmpxchg":
                pointer = operands[0][operands[0].index("ptr ") :]
                self._value_access(row, pointer, operands[1], "align 1", True)
            case "sdiv" | "udiv" | "srem" | "urem" if text[0] == "i":
                is_zero = self._emit(f"icmp eq {text.split()[0]} {operands[1]}, 0")
                self._hook("divide", self._site(row), f"i1 zeroext {is_zero}")
            case "br" if self._labels.intersection(re.findall(r"label %([\w.$-]+)", text)):
                self._hook("loop", self._site(row))
            case "ret":
                self._hook("leave", "i64 %opkit.outer")
            case "unreachable":
                self._hook("at", self._site(row))
                self._out.append("call void @llvm.trap()")
            case "call":
                self._call(row, text)

    def _call(self, row: str, text: str) -> None:
        self._hook("at", self._site(row))
        if found := _BLOCK_CALL.fullmatch(text):
            target, source, size, *_ = ir.split(found[2])
            size = size.replace(" noundef", "")
            if found[1] != "set":
                self._access(row, _ATTRIBUTES.sub("", source), size, 1, False)
            self._access(row, _ATTRIBUTES.sub("", target), size, 1, True)
        elif re.search(r"@(_?exit|_Exit|quick_exit)\(", text):
            self._out.append("call void @llvm.trap()")
        elif found := re.search(r"@llvm\.stackrestore\S*\((.*)\)", text):
            self._hook("shrink_stack", found[1])

    def _value_access(self, row: str, pointer: str, value: str, align: str, is_write: bool) -> None:
        if pointer[4:] in self._locals:  # a variable, by its own name
            return
        kind = ir.typed(value)[0]
        is_vector = kind.startswith("<") and not kind.startswith("<{")
        self._access(
            row, pointer[4:], self._size(kind), int(align[6:]) if is_vector else 1, is_write
        )

    def _access(self, row: str, pointer: str, size: str, align: int, is_write: bool) -> None:
        base = self._bases.get(pointer, pointer)
        if constant := re.match(r"getelementptr [^@]*(@[^,]+),", base):
            base = constant[1]
        how = f"i64 {align}", f"i64 {int(is_write)}"
        self._hook("access", self._site(row), f"ptr {base}", f"ptr {pointer}", size, *how)


def instrument(code: str) -> Instrumented:
    """`code` is the IR of a kernel's whole text, followed by checks.h."""
    # A quoted name can hold any bracket or comma, so give types plain ones.
    for i, name in enumerate(re.findall(r'^(%"[^"]*") = type', code, re.MULTILINE)):
        code = code.replace(name, f"%type.{i}")
    rewriter = _Instrumenter(code)
    has_heap = bool(re.search(r"^declare [^@]*\bptr @(?!llvm\.|mem(cpy|move|set)\()", code, re.M))
    code = _FUNCTION.sub(rewriter.function, code)
    code = re.sub(r"^declare .*@opkit_declare_globals\(.*$", "", code, flags=re.MULTILINE)
    code += rewriter.declare_globals()
    return Instrumented(code, rewriter.lines, rewriter.variables, rewriter.has_atomics, has_heap)
