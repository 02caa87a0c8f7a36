"""Rewriting the LLVM IR of a program's host code, so that client.cpp can catch its slips.

The program then says which line it is at, shows each address that may be the device's before it
touches it, tells the sizes of the blocks that it allocates, and notices a value that no one wrote.
"""

import re
from collections.abc import Callable, Iterator

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda.simulator.heap import UNWRITTEN_WORD

_NAME = r'%(?:[\w.$-]+|"[^"]*")'
_GLOBAL = ir.GLOBAL.pattern
_FUNCTION = re.compile(r"^define [^\n]*\{\n.*?^\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    rf"^  (?:({_NAME}) = )?(load|store|atomicrmw|cmpxchg|call|invoke) .*(?:\n +to label .*)?",
    re.MULTILINE,
)
# A constant address, as of a global array's element, is an expression.
_POINTER = re.compile(
    rf"[( ]ptr (?:\w+(?:\(\d+\))? )*?({_NAME}|{_GLOBAL}|getelementptr [\w ]*\((?:[^()]|\(.*?\))*\))"
)
_LENGTH = re.compile(rf"i64 (?:noundef )?({_NAME}|\d+)(?=, (?:i1|ptr) |\)(?: #\d+)?(?:, !|$))")
_NUMBER = re.compile(r"(?:load|store) (?:atomic |volatile )*(i\d+|float|double|ptr)\b")
_SIGNAL = re.compile(r"\b(?:(?:load|store) (?:atomic|volatile)|atomicrmw|cmpxchg) ")
_ELEMENT = re.compile(rf"({_NAME}) = getelementptr .*?, ptr ({_NAME}|{_GLOBAL}),")
_CONST_STAND_IN = re.compile(rf"^({_GLOBAL}) = internal constant (.*) undef,", re.MULTILINE)
_STAND_IN = re.compile(rf"@__cudaRegisterVar\(ptr {_NAME}, ptr ({_GLOBAL})")
_TOUCHES = re.compile(r"@(llvm\.mem\w+\.[\w.]+|mem(cpy|move|set|cmp)|fread|fwrite|qsort)\(")
_ALLOCATES = re.compile(rf"@(?:malloc|_Zn[wa][my])\(i64 noundef ({_NAME}|\d+)\)")
_FREES = re.compile(r"@(free|realloc|_Zd[la]Pv\w*)\(")
_SUPPORT = """
@opkit_site = external thread_local global ptr
@opkit_suspect_low = external global i64
@opkit_suspect_span = external global i64
declare void @opkit_suspect(ptr, i64, i32, i32) cold nounwind
declare void @opkit_unwritten(ptr) cold nounwind
declare void @opkit_stand_in(ptr) nounwind
declare void @opkit_register_const(ptr, ptr, ptr, ptr, i32, i64, i32, i32)
declare void @opkit_allocated(ptr, i64) nounwind
declare void @opkit_freed(ptr) nounwind

define internal void @opkit.check(ptr %pointer, i64 %size, i32 %writes, i32 %is_signal)
    alwaysinline nounwind {
  %address = ptrtoint ptr %pointer to i64
  %low = load i64, ptr @opkit_suspect_low
  %span = load i64, ptr @opkit_suspect_span
  %end = add i64 %address, %size
  %offset = sub i64 %end, %low
  %reach = add i64 %span, %size
  %is_in_span = icmp ult i64 %offset, %reach
  %may_be_devices = icmp uge i64 %address, u0x1000000000000
  %is_suspect = or i1 %is_in_span, %may_be_devices
  br i1 %is_suspect, label %suspect, label %fine
suspect:
  call void @opkit_suspect(ptr %pointer, i64 %size, i32 %writes, i32 %is_signal)
  br label %fine
fine:
  ret void
}

define internal void @opkit.check_value(ptr %pointer, i32 %unwritten) alwaysinline nounwind {
  %word = load i32, ptr %pointer, align 1
  %is_unwritten = icmp eq i32 %word, %unwritten
  br i1 %is_unwritten, label %suspect, label %fine
suspect:
  call void @opkit_unwritten(ptr %pointer)
  br label %fine
fine:
  ret void
}
"""


def checked(code: str, is_users: Callable[[str], bool]) -> str:
    """Only a line of a file that `is_users` is named. In a library, its caller's line stands."""
    rewriter = _Rewriter(code := _with_const_values(code), is_users)
    code = _FUNCTION.sub(rewriter.function, code)
    code = code.replace('"Debug Info Version", i32 3', '"Debug Info Version", i32 0')  # drops it
    sites = (_text(f"@opkit.site.{number}", site) for site, number in rewriter.sites.items())
    return "\n".join([code, _SUPPORT, *sites])


def _with_const_values(code: str) -> str:
    """Under nvcc, the host sees the value of a `__device__ const`. Clang leaves it undefined."""
    for name, kind in _CONST_STAND_IN.findall(code):
        code = code.replace(
            f"{name} = internal constant {kind}", f"{name} = internal global {kind}"
        )
        call = rf"@__cudaRegisterVar(?=\(ptr {_NAME}, ptr {re.escape(name)},)"
        code = re.sub(call, "@opkit_register_const", code)
    return code


class _Rewriter:
    def __init__(self, code: str, is_users: Callable[[str], bool]) -> None:
        self.module, self.sites = ir.Module(code), dict[str, int]()
        self._own = set(filter(is_users, {place.file for place in self.module.places.values()}))
        self._stand_ins = set(_STAND_IN.findall(code))  # for the device's variables
        self._variables: set[str] = set()  # the function's own, which CUDA does not touch
        self._bases: dict[str, str] = {}  # for each of its addresses of an element, the array's

    def function(self, found: re.Match[str]) -> str:
        if "__device_stub__" in found[0].partition("\n")[0]:  # the line of the launch must stand
            return found[0]
        self._variables = set(re.findall(rf"({_NAME}) = alloca", found[0]))
        for arguments in re.findall(r"@\w*cudaMemcpy\w*(.*)", found[0]):
            self._variables -= set(_POINTER.findall(arguments))
        self._bases = dict(_ELEMENT.findall(found[0])) if self._stand_ins else {}
        return _INSTRUCTION.sub(self._instruction, found[0])

    def _instruction(self, found: re.Match[str]) -> str:
        row, result, operation = found[0], found[1], found[2]
        touches = _touches(self.module, operation, row)
        checks = [line for touch in touches for line in self._checks(row, *touch)]
        if not checks and (operation not in ("call", "invoke") or "@llvm." in row):
            return row
        rows = [*self._say_where(row), *checks]
        free = _FREES.search(row)
        # A program's own `operator delete` may call cudaFree.
        if free and f"@{free[1]}" not in self.module.functions:
            blocks = _POINTER.findall(row, free.start())[:1]
            rows += [f"call void @opkit_freed(ptr {block})" for block in blocks]
        rows.append(row)
        if operation == "call" and result and (size := _ALLOCATES.search(row)):
            rows.append(f"call void @opkit_allocated(ptr {result}, i64 {size[1]})")
        return "\n".join(rows)

    def _checks(self, row: str, pointer: str, size: str, writes: bool) -> Iterator[str]:
        if stand_in := self._stand_in(pointer):
            yield f"call void @opkit_stand_in(ptr {stand_in})"
        elif pointer in self._variables or not pointer.startswith("%"):
            return
        how = f"i64 {size}, i32 {writes:d}, i32 {bool(_SIGNAL.search(row)):d}"
        yield f"call void @opkit.check(ptr {pointer}, {how})"
        if re.search(r"= load (i32|i64|float|double),", row):
            yield f"call void @opkit.check_value(ptr {pointer}, i32 {UNWRITTEN_WORD})"

    def _stand_in(self, pointer: str) -> str:
        """The one that it points into, if that can be seen in this function."""
        while pointer in self._bases:
            pointer = self._bases[pointer]
        return min(self._stand_ins.intersection(ir.GLOBAL.findall(pointer)), default="")

    def _say_where(self, row: str) -> list[str]:
        found = re.search(r"!dbg (!\d+)", row)
        place = self.module.places.get(found[1]) if found else None
        if place is None or place.file not in self._own:
            return []
        number = self.sites.setdefault(f"{place.file}:{place.line}", len(self.sites))
        return [f"store volatile ptr @opkit.site.{number}, ptr @opkit_site"]


def _touches(module: ir.Module, operation: str, row: str) -> list[tuple[str, str, bool]]:
    """Each pointer, a size that it touches at least, and whether it surely writes."""
    pointers = _POINTER.findall(row)
    if operation in ("load", "store"):
        size = module.size(found[1]) if (found := _NUMBER.search(row)) else 1
        return [(pointer, str(size), operation == "store") for pointer in pointers[-1:]]
    if operation in ("atomicrmw", "cmpxchg"):
        return [(pointer, "1", True) for pointer in pointers[:1]]
    if not (called := _TOUCHES.search(row)):
        return []
    pointers = _POINTER.findall(row, called.start())
    length = found[1] if (found := _LENGTH.search(row)) else "1"
    writes = called[1] not in ("memcmp", "fwrite", "qsort")
    return [(pointer, length, writes and i == 0) for i, pointer in enumerate(pointers)]


def _text(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
