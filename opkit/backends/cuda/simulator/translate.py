"""From a kernel's IR for the GPU to IR for this machine, and the facts that a launch needs."""

import re
import struct
from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.cuda.simulator import diagnostics
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.instrument import Instrumenter

# Where each lies in @opkit_position, which the runtime fills in.
_POSITION = {"@threadIdx": 0, "@blockIdx": 12, "@blockDim": 24, "@gridDim": 36, "@warpSize": 48}
_RECORD = re.compile(r"\{ " + ", ".join([r"i32 (\d+)"] * 5) + r" \}")
_SPARE_STACK = 128 * 1024  # for hooks and for recursion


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
    return (region << 48) + (1 << 47) + offset


def translate(text: str, source: str, name: str) -> tuple[str, Facts]:
    """Only what the kernel can reach is kept, so other kernels cannot be in its way."""
    module = ir.Module(text)
    entry = module.variables["@opkit_entry"].value
    symbols = module.reachable(entry)
    diagnostics.check_module(module, symbols, source, name)
    diagnostics.check_limits(module, name)
    variables = [each for each in symbols if each in module.variables and each not in _POSITION]
    pointers = {
        **{each: f"inttoptr (i64 {address(i + 1)} to ptr)" for i, each in enumerate(variables)},
        **{n: f"getelementptr (i8, ptr @opkit_position, i64 {at})" for n, at in _POSITION.items()},
    }

    def with_pointers(code: str) -> str:
        return re.sub(rf'\bc"[^"]*"|{ir.GLOBAL.pattern}', lambda m: pointers.get(m[0], m[0]), code)

    functions = [each for each in symbols if each in module.functions]
    instrumenter = Instrumenter(module, functions, source)
    parts = [f"{each} = type {kind}" for each, kind in module.types.items()]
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
    parts.append(_entry(module, entry, table, hooks))
    statics, dynamic_origin = _statics(module, variables)
    diagnostics.check_size(name, instrumenter.local_bytes, len(places))
    return "\n".join(parts), Facts(
        _signature(module),
        _most_threads(module, entry),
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


def _entry(module: ir.Module, kernel: str, table: list[str], hooks: list[str]) -> str:
    """What the library exports. `opkit_run` takes a pointer to each argument's bytes."""
    steps, arguments = [], []
    for i, parameter in enumerate(map(ir.operand, module.functions[kernel].parameters)):
        steps.append(f"%slot{i} = getelementptr ptr, ptr %arguments, i32 {i}")
        steps.append(f"%at{i} = load ptr, ptr %slot{i}")
        if not parameter.copied:
            steps.append(f"%value{i} = load {parameter.type}, ptr %at{i}")
        arguments.append(f"{parameter.type} %{'at' if parameter.copied else 'value'}{i}")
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


def _most_threads(module: ir.Module, kernel: str) -> int:
    """`__launch_bounds__`: an attribute since LLVM 21, and an annotation before."""
    name = re.escape(kernel)
    group = re.findall(rf"^define .*{name}\(.* (#\d+)", module.text, re.MULTILINE)[0]
    pattern = rf'attributes {group} = .*"nvvm.maxntid"="(\d+)|{name}, !"maxntidx", i32 (\d+)'
    found = re.search(pattern, module.text)
    return min(int(found[1] or found[2]), 1024) if found else 1024
