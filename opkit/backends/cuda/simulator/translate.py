"""From a kernel's IR for the GPU to IR for this machine, and the facts that a launch needs."""

import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.cuda.simulator import diagnostics
from opkit.backends.cuda.simulator.builder import Array, Builder
from opkit.backends.cuda.simulator.instrument import Instrumenter

# Where each lies in @opkit_position, which the runtime fills in.
_POSITION = {"@threadIdx": 0, "@blockIdx": 12, "@blockDim": 24, "@gridDim": 36, "@warpSize": 48}
_RECORD = re.compile(r"\{ " + ", ".join([r"i32 (\d+)"] * 5) + r" \}")
_SPARE_STACK = 128 * 1024  # for hooks and for recursion
REGION_SHIFT = 48  # as in runtime/interface.h
# Pinned and managed memory has the host's addresses, in a kernel too. The launch's last argument is
# a table of them: a start, a length and the region's address for each, and then zeros.
_VIEW = """@opkit.table = internal global ptr null
define internal ptr @opkit.view(ptr %pointer) #0 {
start:
  %address = ptrtoint ptr %pointer to i64
  %table = load ptr, ptr @opkit.table
  %is_hosts = icmp ult i64 %address, u0x1000000000000
  br i1 %is_hosts, label %search, label %unchanged
search:
  %row = phi ptr [ %table, %start ], [ %next, %onward ]
  %fields = load [3 x i64], ptr %row, align 1
  %low = extractvalue [3 x i64] %fields, 0
  %length = extractvalue [3 x i64] %fields, 1
  %offset = sub i64 %address, %low
  %is_inside = icmp ult i64 %offset, %length
  br i1 %is_inside, label %found, label %onward
onward:
  %next = getelementptr [3 x i64], ptr %row, i64 1
  %is_last = icmp eq i64 %low, 0
  br i1 %is_last, label %unchanged, label %search
found:
  %region = extractvalue [3 x i64] %fields, 2
  %sum = add i64 %region, %offset
  %view = inttoptr i64 %sum to ptr
  ret ptr %view
unchanged:
  ret ptr %pointer
}"""


class Static(NamedTuple):
    """A `__shared__`, `__constant__` or `__device__` variable, or a literal."""

    array: Array
    space: str
    size: int  # 0 for `extern __shared__`
    origin: int  # in shared memory


class Facts(NamedTuple):
    signature: bytes
    most_threads: int
    static_shared_bytes: int
    stack_bytes: int
    statics: list[Static]  # regions 1, 2, ...; the arguments' regions follow
    lines: list[int]
    locals: dict[int, Array]
    hooks: list[str]
    headers: dict[int, str]  # the file of each site whose line is not one of the source itself
    dynamic_origin: int  # where `extern __shared__` memory begins


def address(region: int, offset: int = 0) -> int:
    """The pointer that a kernel is given; see runtime/interface.h."""
    return (region << REGION_SHIFT) + (1 << REGION_SHIFT - 1) + offset


class _ViewingBuilder(Builder):
    """Gives a hook the region's address in place of the host's."""

    viewer = "@opkit.view"

    def hook(self, result: str, name: str, *arguments: object) -> str:
        return super().hook(result, name, *map(self._view, arguments))

    def _view(self, argument: object) -> object:
        if isinstance(argument, ir.Operand) and argument.type == "ptr":
            return argument._replace(value=self.value(f"call ptr {self.viewer}({argument})"))
        return argument


def translate(text: str, source: str, name: str) -> tuple[str, Facts]:
    """The kernel that compiler.py has marked as the entry."""
    module = ir.Module(text)
    entry = module.variables["@opkit_entry"].value
    diagnostics.check_module(module, module.reachable(entry), source, name)
    diagnostics.check_limits(module, name)
    code, facts = translate_kernel(module, entry, source, name, {})
    return code, facts._replace(signature=_signature(module))


def translate_kernel(
    module: ir.Module,
    entry: str,
    source: str,
    name: str,
    placed: Mapping[str, int],
    sees_host: bool = False,
) -> tuple[str, Facts]:
    """Only what the kernel can reach is kept, so other kernels cannot be in its way.

    The variables in `placed` are at those addresses. The others are the kernel's own.
    """
    symbols = module.reachable(entry)
    variables = [each for each in symbols if each in module.variables and each not in _POSITION]
    variables = [each for each in variables if each not in placed]
    addresses = {**placed, **{each: address(i + 1) for i, each in enumerate(variables)}}
    pointers = {
        **{each: f"inttoptr (i64 {number} to ptr)" for each, number in addresses.items()},
        **{n: f"getelementptr (i8, ptr @opkit_position, i64 {at})" for n, at in _POSITION.items()},
    }

    def with_pointers(code: str) -> str:
        return re.sub(rf'\bc"[^"]*"|{ir.GLOBAL.pattern}', lambda m: pointers.get(m[0], m[0]), code)

    functions = [each for each in symbols if each in module.functions]
    instrumenter = Instrumenter(module, functions, source)
    parts = [f"{each} = type {kind}" for each, kind in module.types.items()]
    if sees_host:
        instrumenter.builder = _ViewingBuilder()
        parts.append(_VIEW)
    parts += [_renamed(with_pointers(instrumenter.function(each)), module) for each in functions]
    table = []
    for i, symbol in enumerate(variables):
        space, kind, value, *_ = module.variables[symbol]
        table.append("ptr null" if space == "shared" else f"ptr @opkit.static.{i}")
        if space != "shared":
            value = _renamed(with_pointers(value), module)
            parts.append(f"@opkit.static.{i} = internal global {kind} {value}, align 16")
    hooks, places = instrumenter.builder.hooks, instrumenter.builder.places
    parts += [*_declarations(module, symbols), *instrumenter.declarations()]
    parts.append(_entry(module, entry, table, hooks, sees_host))
    statics, dynamic_origin = _statics(module, variables)
    diagnostics.check_size(name, instrumenter.local_bytes, len(places))
    return "\n".join(parts), Facts(
        b"",
        most_threads(module, entry),
        diagnostics.shared_bytes(module, variables),
        (2 * instrumenter.frame_bytes + _SPARE_STACK) // 4096 * 4096,
        statics,
        [place.line for place in places],
        instrumenter.locals,
        hooks,
        {site: place.file for site, place in enumerate(places) if place.file != sources.FILE},
        dynamic_origin,
    )


def _own(symbol: str) -> str:
    """A kernel may be called `exp` or `memset`, and must not be taken for the C library's."""
    return '@"kernel.{}"'.format(symbol.strip('@"'))


def _renamed(code: str, module: ir.Module) -> str:
    code = ir.GLOBAL.sub(lambda m: _own(m[0]) if m[0] in module.functions else m[0], code)
    return code.replace("@opkit_c_", "@")


def _declarations(module: ir.Module, symbols: list[str]) -> list[str]:
    """Of the C library's functions. LLVM declares its own intrinsics."""
    pattern = r"^declare (?:dso_local )?(.* )@opkit_c_(\w+)(\(.*\))"
    return [
        f"declare {result}@{name}{parameters} nobuiltin"
        for result, name, parameters in re.findall(pattern, module.text, re.MULTILINE)
        if f"@opkit_c_{name}" in symbols
    ]


def _entry(
    module: ir.Module, kernel: str, table: list[str], hooks: list[str], sees_host: bool
) -> str:
    """What the library exports. `opkit_run` takes a pointer to each argument's bytes."""
    steps, arguments = [], []
    for i, parameter in enumerate(map(ir.operand, module.functions[kernel].parameters)):
        steps.append(f"%slot{i} = getelementptr ptr, ptr %arguments, i32 {i}")
        steps.append(f"%at{i} = load ptr, ptr %slot{i}")
        if not parameter.copied:
            steps.append(f"%value{i} = load {parameter.type}, ptr %at{i}")
        arguments.append(f"{parameter.type} %{'at' if parameter.copied else 'value'}{i}")
    if sees_host:
        steps.append(f"%last = getelementptr ptr, ptr %arguments, i32 {len(arguments)}")
        steps += ["%table = load ptr, ptr %last", "store ptr %table, ptr @opkit.table"]
    return "\n".join([
        f"@opkit_position = dllexport global [13 x i32] [{'i32 0, ' * 12}i32 32]",
        f"@opkit_hooks = dllexport global [{len(hooks)} x ptr] zeroinitializer",
        f"@opkit_statics = dllexport global [{len(table) + 1} x ptr] "
        f"[{', '.join([*table, 'ptr null'])}]",
        "define dllexport void @opkit_run(ptr %arguments) #0 {",
        *steps,
        f"call void {_own(kernel)}({', '.join(arguments)})",
        "ret void\n}",
        'attributes #0 = { nounwind "no-stack-arg-probe" }\n',
    ])  # fmt: skip


def _statics(module: ir.Module, variables: list[str]) -> tuple[list[Static], int]:
    """Shared variables are laid end to end, and every `extern __shared__` begins after them."""
    statics, end = [], 0
    for symbol in variables:
        space, kind, value, *_ = module.variables[symbol]
        shape, item = ir.array_shape(kind)
        size = module.size(kind) if value else 0
        array = Array(ir.source_name(symbol), shape, max(module.size(item), 1))
        statics.append(Static(array, space, size, end if space == "shared" else 0))
        end += -(-size // 16) * 16 if space == "shared" else 0
    return [each if each.size else each._replace(origin=end) for each in statics], end


def _signature(module: ir.Module) -> bytes:
    records = _RECORD.findall(module.variables["@opkit_signature"].value)
    numbers = [len(records), *(int(field) for record in records for field in record)]
    return struct.pack(f"<{len(numbers)}i", *numbers)


def most_threads(module: ir.Module, kernel: str) -> int:
    """`__launch_bounds__`: an attribute since LLVM 21, and an annotation before."""
    name = re.escape(kernel)
    group = re.findall(rf"^define .*{name}\(.* (#\d+)", module.text, re.MULTILINE)[0]
    pattern = rf'attributes {group} = .*"nvvm.maxntid"="(\d+)|{name}, !"maxntidx", i32 (\d+)'
    found = re.search(pattern, module.text)
    return min(int(found[1] or found[2]), 1024) if found else 1024
