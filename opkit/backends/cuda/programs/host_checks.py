"""Rewriting the LLVM IR of a program's host code, so that client.cpp can catch its slips.

The program then says which line it is at, shows each address that may be the device's before it
touches it, tells the sizes of the blocks that it allocates, and notices a value that no one wrote.
"""

import re
from collections.abc import Callable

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
_DEVICE_VARIABLE = re.compile(rf"@__cudaRegisterVar\(ptr {_NAME}, ptr ({_GLOBAL})")
_TOUCHES = re.compile(r"@(llvm\.mem\w+\.[\w.]+|mem(cpy|move|set|cmp)|fread|fwrite|qsort)\(")
_ALLOCATES = re.compile(rf"@(?:malloc|_Zn[wa][my])\(i64 noundef ({_NAME}|\d+)\)")
_FREES = re.compile(r"@(free|realloc|_Zd[la]Pv\w*)\(")
_SUPPORT = """
@opkit_site = external thread_local global ptr
@opkit_suspect_low = external global i64
@opkit_suspect_span = external global i64
declare void @opkit_suspect(ptr, i64, i32, i32) cold nounwind
declare void @opkit_unwritten(ptr) cold nounwind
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
    module = ir.Module(code)
    places, stand_ins = module.places, set(_DEVICE_VARIABLE.findall(code))
    own = {file for file in {place.file for place in places.values()} if is_users(file)}
    sites: dict[str, int] = {}

    def say_where(row: str) -> list[str]:
        place = places.get(found[1]) if (found := re.search(r"!dbg (!\d+)", row)) else None
        if place is None or place.file not in own:
            return []
        number = sites.setdefault(f"{place.file}:{place.line}", len(sites))
        return [f"store volatile ptr @opkit.site.{number}, ptr @opkit_site"]

    def function(found: re.Match[str]) -> str:
        if "__device_stub__" in found[0].partition("\n")[0]:  # the line of the launch must stand
            return found[0]
        variables = set(re.findall(rf"({_NAME}) = alloca", found[0]))
        for arguments in re.findall(r"@\w*cudaMemcpy\w*(.*)", found[0]):
            variables -= set(_POINTER.findall(arguments))

        def may_be_cudas(pointer: str) -> bool:
            """Of the variables, only a `__managed__` one is."""
            if pointer.startswith("%"):
                return pointer not in variables
            return not stand_ins.isdisjoint(re.findall(_GLOBAL, pointer))

        def instruction(found: re.Match[str]) -> str:
            row, result, operation = found[0], found[1], found[2]
            touches = [each for each in _touches(module, operation, row) if may_be_cudas(each[0])]
            if not touches and (operation not in ("call", "invoke") or "@llvm." in row):
                return row
            where = say_where(row)
            rows = [*where, *(_check(row, *each) for each in touches)]
            if where and re.search(r"= load (i32|i64|float|double),", row):
                rows.append(
                    f"call void @opkit.check_value(ptr {touches[0][0]}, i32 {UNWRITTEN_WORD})"
                )
            if (free := _FREES.search(row)) and (block := _POINTER.search(row, free.start())):
                rows.append(f"call void @opkit_freed(ptr {block[1]})")
            rows.append(row)
            if operation == "call" and result and (size := _ALLOCATES.search(row)):
                rows.append(f"call void @opkit_allocated(ptr {result}, i64 {size[1]})")
            return "\n".join(rows)

        return _INSTRUCTION.sub(instruction, found[0])

    code = _FUNCTION.sub(function, code)
    code = code.replace('"Debug Info Version", i32 3', '"Debug Info Version", i32 0')  # drops it
    return "\n".join([code, _SUPPORT, *(_text(f"@opkit.site.{n}", s) for s, n in sites.items())])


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


def _check(row: str, pointer: str, size: str, writes: bool) -> str:
    is_signal = bool(_SIGNAL.search(row))
    return f"call void @opkit.check(ptr {pointer}, i64 {size}, i32 {writes:d}, i32 {is_signal:d})"


def _text(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
