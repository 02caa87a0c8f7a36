"""Rewriting a kernel's instructions so that they go through the runtime's hooks.

Clang compiled the kernel with no optimisation, so each access in the source is still one
instruction here. Each gets a number, its site, by which the runtime names it in a fault.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from opkit.backends.cuda import sources
from opkit.backends.cuda.simulator import ir
from opkit.backends.cuda.simulator.ir import LOCAL

VOLATILE, PEEK, WHOLE = 1, 2, 4  # Manner in runtime/memory.h
_PEEK_LINES = 6  # how far before an atomicCAS a plain load may be its first guess
# Debug information, the GPU's attributes, and leave to fuse or to assume: results must not vary.
_DROPPED = re.compile(r", ![\w.]+ !\d+| #\d+| (contract|inbounds|nuw|nusw)(?= )| addrspace\(\d\)")
_POINTER = re.compile(r"ptr (?:(?:noundef|nonnull|align \d+|\w+\(\d+\)) )*(.*)")


class Array(NamedTuple):
    """An argument or a variable, as far as a message needs it."""

    name: str
    shape: list[int]
    itemsize: int


class Instrumenter:
    """Collects the sites and hooks of all the functions that it rewrites."""

    def __init__(self, module: ir.Module, source: str) -> None:
        self.module = module
        self.lines = [0]  # of each site. Site 0 is none
        self.locals: dict[int, Array] = {}  # by the site that declares it
        self.hooks: list[str] = []
        self.frame_bytes = 0
        code = sources.code_only(source)
        self._source = code.split("\n")
        macros = re.findall(r"#\s*define\s+(\w+)(?:.*\\\n)*.*\breturn\b", code)
        self._return = re.compile(rf"({'|'.join(['return', *macros])})\b")
        self._serial = 0
        self._rules: dict[str, Callable[[str, str], str | None]] = {
            "alloca": self._alloca,
            "getelementptr": self._address,
            "load": self._load,
            "store": self._store,
            "call": self._call,
            "br": self._branch,
            "ret": self._leave,
            **dict.fromkeys(("sdiv", "udiv", "srem", "urem"), self._divide),
            **dict.fromkeys(("shl", "lshr", "ashr"), self._shift),
            **dict.fromkeys(("fptosi", "fptoui"), self._saturate),
        }

    def function(self, function: ir.Function) -> str:
        """The new body."""
        self._out: list[str] = []
        self._labels: list[str] = []
        # Pointers to plain local variables, which need no check.
        self._safe = {each.split()[-1] for each in function.parameters if "byval(" in each}
        rows = function.body.split("\n")
        places = [self._place_of(row) for row in rows]
        self._place = next((place for place in places if place), (0, 1))
        self._peeks = _before_comparing_atomics(rows, places)
        for self._row, (row, place) in enumerate(zip(rows, places, strict=True)):
            self._place = place or self._place
            self._rewrite(_DROPPED.sub("", row))
        return "\n".join(self._out)

    def _place_of(self, row: str) -> tuple[int, int] | None:
        found = re.search(r"!dbg (!\d+)", row)
        place = self.module.places.get(found[1]) if found else None
        return place if place and place[0] else None

    def _rewrite(self, row: str) -> None:
        if label := re.match(r"([\w.$-]+):", row):
            self._labels.append(label[1])
            self._out.append(label[0])
            if len(self._labels) == 1:
                self._out.append("%opkit.value = alloca [256 x i8], align 16")
                self._out.append(self._hook("void", "enter"))
            return
        found = re.match(rf"\s*(?:({LOCAL}) = )?(?:tail )?((\w+).*)", row)
        if found and found[3] in self._rules:
            new = self._rules[found[3]](found[1], found[2])
            row = row if new is None else f"{found[1]} = {new}" if found[1] else new
        self._out.append(row)

    def _emit(self, instruction: str) -> str:
        self._serial += 1
        self._out.append(f"%opkit.{self._serial} = {instruction}")
        return f"%opkit.{self._serial}"

    def _hook(self, result: str, name: str, *arguments: str) -> str:
        """A call, at a new site. It goes through a table that the worker fills in."""
        if name not in self.hooks:
            self.hooks.append(name)
        slot = f"getelementptr (ptr, ptr @opkit_hooks, i32 {self.hooks.index(name)})"
        self.lines.append(self._place[0])
        site = f"i32 {len(self.lines) - 1}"
        return (
            f"call {result} {self._emit(f'load ptr, ptr {slot}')}({', '.join([site, *arguments])})"
        )

    def _is_safe(self, pointer: str) -> bool:
        return pointer in self._safe or "@opkit_position" in pointer

    def _alloca(self, name: str, text: str) -> str | None:
        kind = ir.split(text.removeprefix("alloca "))[0]
        size, (shape, item) = self.module.size(kind), ir.array_shape(kind)
        self.frame_bytes += size + 16
        if not shape:
            self._safe.add(name)
            return None
        self.locals[len(self.lines)] = Array(ir.source_name(name), shape, self.module.size(item))
        return self._hook(
            "ptr", "local", f"ptr {self._emit(f'alloca {kind}, align 16')}", f"i64 {size}"
        )

    def _address(self, name: str, text: str) -> None:
        _, base, *indices = ir.split(text)
        if self._is_safe(base[4:]) and indices[0].endswith(" 0") and "%" not in "".join(indices):
            self._safe.add(name)

    def _read(self, pointer: str, size: str, align: int, manner: int) -> str:
        if self._is_safe(pointer):
            return pointer
        how = f"i32 {min(align, 16)}", f"i32 {manner}"
        return self._emit(self._hook("ptr", "read", f"ptr {pointer}", size, *how))

    def _write(self, pointer: str, value: str, size: str, align: int, manner: int) -> str:
        how = f"i32 {min(align, 16)}", f"i32 {manner}"
        return self._hook("void", "write", f"ptr {pointer}", f"ptr {value}", size, *how)

    def _load(self, name: str, text: str) -> str:
        kind, pointer, align = ir.split(re.sub(r"^load (volatile )?", "", text))
        manner = VOLATILE * text.startswith("load volatile") | PEEK * (self._row in self._peeks)
        manner |= WHOLE * (kind[0] in "%{[")
        size = f"i64 {self.module.size(kind)}"
        return f"load {kind}, ptr {self._read(pointer[4:], size, int(align[6:]), manner)}, align 1"

    def _store(self, name: str, text: str) -> str:
        value, pointer, align = ir.split(re.sub(r"^store (volatile )?", "", text))
        if self._is_safe(pointer[4:]):
            return f"store {value}, {pointer}, align 1"
        size = self.module.size(ir.typed(value)[0])
        spare = "%opkit.value"
        if size > 256:
            spare = f"%opkit.value.{self._row}"
            self._out.insert(1, f"{spare} = alloca [{size} x i8], align 16")
        self._out.append(f"store {value}, ptr {spare}, align 1")
        manner = VOLATILE * text.startswith("store volatile")
        return self._write(pointer[4:], spare, f"i64 {size}", int(align[6:]), manner)

    def _call(self, name: str, text: str) -> str | None:
        found = re.match(r'call (.*?) (@"[^"]*"|[@%][\w.$-]+)\((.*)\)$', text)
        if not found:
            return None
        result, callee, arguments = found[1], found[2], ir.split(found[3])
        if callee.startswith(("@llvm.memcpy", "@llvm.memmove")):
            return self._copy(text, *arguments)
        if callee.startswith("@llvm.memset") and not self._is_safe(_pointer(arguments[0])[0]):
            byte = self._emit(f"zext {arguments[1]} to i32")
            return self._hook("void", "fill", arguments[0], f"i32 {byte}", arguments[2])
        if callee.startswith("@opkit_c_"):
            return text
        hook = {"@vprintf": "printf", "@llvm.trap": "trap"}.get(callee)
        if hook or (callee.startswith("@opkit_") and callee not in self.module.functions):
            call = self._hook(result, hook or callee.removeprefix("@opkit_"), *arguments)
            self.lines.extend([self._place[0]] * (callee == "@opkit_copy"))  # its store's site
            return call
        return f"call {result} {callee}({', '.join(map(self._by_value, arguments))})"

    def _copy(self, text: str, target: str, source: str, size: str, volatile: str) -> str:
        """How Clang assigns a struct, such as a float4."""
        (to, to_align), (origin, origin_align) = _pointer(target), _pointer(source)
        manner = VOLATILE * volatile.endswith("true")
        value = self._read(origin, size, origin_align, manner | WHOLE)
        if self._is_safe(to):
            return f"{text.partition('(')[0]}(ptr {to}, ptr {value}, {size}, i1 false)"
        return self._write(to, value, size, to_align, manner)

    def _by_value(self, argument: str) -> str:
        """A struct argument is copied by the call itself, which needs its real address."""
        found = re.fullmatch(r"(.*byval\((.*?)\) align (\d+)) (.*)", argument)
        if not found:
            return argument
        size = f"i64 {self.module.size(found[2])}"
        return f"{found[1]} {self._read(found[4], size, int(found[3]), WHOLE)}"

    def _branch(self, name: str, text: str) -> None:
        if any(label in self._labels for label in re.findall(r"label %([\w.$-]+)", text)):
            self._out.append(self._hook("void", "loop"))
        elif text.startswith("br label"):
            self._note_return()

    def _leave(self, name: str, text: str) -> None:
        if self._labels[-1].startswith(("if.then", "if.else")):  # the function's only way out
            self._note_return()

    def _note_return(self) -> None:
        line, column = self._place
        text = self._source[line - 1] if 0 < line <= len(self._source) else ""
        if self._return.match(text.encode()[column - 1 :].decode(errors="ignore")):
            self._out.append(self._hook("void", "returning"))

    # Where C++ leaves a result undefined and processors differ, do as a GPU does.

    def _divide(self, name: str, text: str) -> str | None:
        operation, kind, a, b = _binary(text)
        if b.isdigit() and b != "0":
            return None
        is_zero = self._emit(f"zext i1 {self._emit(f'icmp eq {kind} {b}, 0')} to i32")
        self._out.append(self._hook("void", "divide", f"i32 {is_zero}"))
        if operation[0] == "s":  # the lowest number over -1 wraps; an x86 would trap
            is_lowest = self._emit(f"icmp eq {kind} {a}, {-(2 ** (int(kind[1:]) - 1))}")
            wraps = self._emit(f"and i1 {is_lowest}, {self._emit(f'icmp eq {kind} {b}, -1')}")
            b = self._emit(f"select i1 {wraps}, {kind} 1, {kind} {b}")
        return f"{operation} {kind} {a}, {b}"

    def _shift(self, name: str, text: str) -> str:
        operation, kind, a, b = _binary(text)
        fits = self._emit(f"icmp ult {kind} {b}, {kind[1:]}")  # `1u << 32` is 0
        beyond = self._emit(f"ashr {kind} {a}, {int(kind[1:]) - 1}") if operation == "ashr" else 0
        return f"select i1 {fits}, {kind} {self._emit(text)}, {kind} {beyond}"

    def _saturate(self, name: str, text: str) -> str:
        operation, source, *value, _, target = text.split()
        wide = target if int(target[1:]) >= 32 else "i32"  # narrower ones are cut from an int
        intrinsic = f"@llvm.{operation}.sat.{wide}.f{8 * self.module.size(source)}"
        call = f"call {wide} {intrinsic}({source} {' '.join(value)})"
        return call if wide == target else f"trunc i32 {self._emit(call)} to {target}"


def _pointer(operand: str) -> tuple[str, int]:
    """The value of a pointer argument, and the alignment that it promises."""
    align = re.search(r"\balign (\d+)", operand)
    return _POINTER.sub(r"\1", operand, count=1), int(align[1]) if align else 1


def _binary(text: str) -> tuple[str, str, str, str]:
    left, b = ir.split(re.sub(r" (exact|nsw)(?= )", "", text))
    operation, kind, a = left.split(" ", 2)
    return operation, kind, a, b


def _before_comparing_atomics(rows: list[str], places: list[tuple[int, int] | None]) -> set[int]:
    """The rows shortly before an atomicCAS, atomicMin or atomicMax, with no barrier between.

    `old = *p` before a loop of atomicCAS races in the letter, but a stale value only costs a turn.
    """
    found, line = set(), None
    for index in reversed(range(len(rows))):
        place = places[index]
        if "@opkit_atomic_compare" in rows[index] and place:
            line = place[0]
        elif "@opkit_barrier" in rows[index]:
            line = None
        elif line and place and 0 <= line - place[0] <= _PEEK_LINES:
            found.add(index)
    return found
