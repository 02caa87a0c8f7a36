"""Rewriting the LLVM IR of a program's host code, so that client.cpp can catch its slips.

The program then says which line it is at, shows each address that may be the device's before it
touches it, and tells the sizes of the blocks that it allocates.
"""

import re
from collections.abc import Callable

from opkit.backends import llvm_ir as ir

_NAME = r'%(?:[\w.$-]+|"[^"]*")'
_FUNCTION = re.compile(r"^define [^\n]*\{\n.*?^\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    rf"^  (?:({_NAME}) = )?(load|store|call|invoke) .*(?:\n +to label .*)?", re.MULTILINE
)
_ACCESSED = re.compile(rf"ptr ({_NAME})(?: \w+)?, align")
# A constant address, as of a global array's element, is no variable, though it may name a type.
_POINTER = re.compile(rf"[( ]ptr (?:(?!getelementptr)[^,%@])*({_NAME})")
_TOUCHES = re.compile(r"@(llvm\.mem\w+\.[\w.]+|mem(cpy|move|set|cmp)|fread|fwrite|qsort)\(")
_ALLOCATES = re.compile(rf"@(?:malloc|_Zn[wa][my])\(i64 noundef ({_NAME}|\d+)\)")
_FREES = re.compile(r"@(free|realloc|_Zd[la]Pv\w*)\(")
_SUPPORT = """
@opkit_site = external thread_local global ptr
@opkit_freed_low = external global i64
@opkit_freed_span = external global i64
declare void @opkit_suspect(ptr) cold nounwind
declare void @opkit_allocated(ptr, i64) nounwind
declare void @opkit_freed(ptr) nounwind

define internal void @opkit.check(ptr %pointer) alwaysinline nounwind {
  %address = ptrtoint ptr %pointer to i64
  %low = load i64, ptr @opkit_freed_low
  %span = load i64, ptr @opkit_freed_span
  %offset = sub i64 %address, %low
  %may_be_freed = icmp ult i64 %offset, %span
  %may_be_devices = icmp uge i64 %address, u0x1000000000000
  %is_suspect = or i1 %may_be_freed, %may_be_devices
  br i1 %is_suspect, label %suspect, label %fine
suspect:
  call void @opkit_suspect(ptr %pointer)
  br label %fine
fine:
  ret void
}
"""


def checked(code: str, is_users: Callable[[str], bool]) -> str:
    """Only a line of a file that `is_users` is named. In a library, its caller's line stands."""
    places = ir.Module(code).places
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

        def instruction(found: re.Match[str]) -> str:
            row, result, operation = found[0], found[1], found[2]
            is_access = operation in ("load", "store")
            pattern = _ACCESSED if is_access else _POINTER if _TOUCHES.search(row) else None
            pointers = [p for p in pattern.findall(row) if p not in variables] if pattern else []
            if not pointers and (is_access or "@llvm." in row):
                return row
            rows = [*say_where(row), *(f"call void @opkit.check(ptr {p})" for p in pointers)]
            if _FREES.search(row) and (block := _POINTER.search(row)):
                rows.append(f"call void @opkit_freed(ptr {block[1]})")
            rows.append(row)
            if operation == "call" and result and (size := _ALLOCATES.search(row)):
                rows.append(f"call void @opkit_allocated(ptr {result}, i64 {size[1]})")
            return "\n".join(rows)

        return _INSTRUCTION.sub(instruction, found[0])

    code = _FUNCTION.sub(function, code)
    code = code.replace('"Debug Info Version", i32 3', '"Debug Info Version", i32 0')  # drops it
    return "\n".join([code, _SUPPORT, *(_text(f"@opkit.site.{n}", s) for s, n in sites.items())])


def _text(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
