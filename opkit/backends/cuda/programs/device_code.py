"""The device's side of a program: its variables, which all kernels share, and its kernels."""

import re
import struct
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import Card
from opkit.backends.cuda.programs.messages import refusal
from opkit.backends.cuda.simulator import compiler, diagnostics, ptx
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.driver import Program
from opkit.backends.cuda.simulator.regions import Allocation
from opkit.backends.cuda.simulator.translate import Facts, address, most_threads, translate_kernel
from opkit.core.errors import OpkitError, UnsupportedError
from opkit.core.locks import cached_property


class Parameter(NamedTuple):
    name: str
    size: int
    itemsize: int  # of what it points at: 0 if that is not known, or if it is no pointer
    is_pointer: bool
    is_only_read: bool  # the kernel does nothing with this pointer but load through it


class Unit:
    """The device code of one .cu file."""

    def __init__(self, key: str, code: str, card: Card) -> None:
        self.key, self.card = key, card
        self.module = module = ir.Module(ptx.lowered(code, "", "the program"))
        diagnostics.check_limits(module, "the program")
        roots = [
            symbol
            for symbol, each in module.variables.items()
            if each.value and each.space != "shared" and not symbol.startswith("@llvm.")
            if each.space == "global" or each.is_declared_constant or not _is_literal(symbol)
        ]
        # Each kernel has its own copy of the functions, and so of a table that points at them.
        needs = [module.reachable(root) for root in roots]
        needs = [each for each in needs if module.functions.keys().isdisjoint(each)]
        found = (symbol for each in needs for symbol in each if symbol in module.variables)
        self.variables = {symbol: self._variable(symbol) for symbol in found}

    def _variable(self, symbol: str) -> Allocation:
        variable = self.module.variables[symbol]
        maker = "__constant__" if variable.space == "constant" else "__device__"
        if re.search(rf'^{re.escape(symbol)} = .*"opkit.managed"', self.module.text, re.MULTILINE):
            maker = "__managed__"
        shape, item = ir.array_shape(variable.type)
        array = Array(ir.source_name(symbol), shape, max(self.module.size(item), 1))
        return Allocation(array.name, maker, "", self.module.size(variable.type), array=array)

    def function_pointer_error(self, symbol: str) -> UnsupportedError:
        """For a variable that the kernels cannot share."""
        return UnsupportedError(
            f"the simulator does not model a variable that points at a function, as "
            f"{ir.source_name(symbol)!r} does.\nPass a number, and choose the function by it."
        )

    def first_value(self, symbol: str) -> bytes:
        variable = self.module.variables[symbol]
        return self._bytes(variable.type, variable.value)

    def _bytes(self, kind: str, value: str) -> bytes:
        """Of a constant in the IR."""
        size = self.module.size(kind)
        if value in ("zeroinitializer", "undef", "poison", "null", "false"):
            return bytes(size)
        if value.startswith('c"'):
            text = value[2:-1].replace("\\\\", "\\5C").replace("%", "%25")
            return unquote_to_bytes(text.replace("\\", "%"))
        if value[0] in "[{<":
            data = bytearray(size)
            for i, item in enumerate(ir.split(value[2:-2] if value[:2] == "<{" else value[1:-1])):
                part, start = self._bytes(*ir.typed(item)), self.module.member(kind, i)[1]
                data[start : start + len(part)] = part
            return bytes(data)
        if kind in ("float", "double"):
            bits = bytes.fromhex(value[2:].zfill(16)) if value.startswith("0x") else b""
            number = struct.unpack(">d", bits)[0] if bits else float(value)
            return struct.pack(f"<{kind[0]}", number)
        return (self._integer(value) % (1 << 8 * size)).to_bytes(size, "little")

    def _integer(self, value: str) -> int:
        if value in self.variables:
            return address(self.variables[value].number)
        if found := re.fullmatch(r"getelementptr [\w ]*\((.*)\)", value):
            kind, base, *indices = ir.split(found[1])
            number, kind = self._integer(ir.typed(base)[1]), f"[0 x {kind}]"
            for index in indices:
                kind, step = self.module.member(kind, int(index.split()[1]))
                number += step
            return number
        if found := re.fullmatch(r"(?:inttoptr|ptrtoint) \(\w+ (.*) to \w+\)", value):
            return self._integer(found[1])
        if not re.fullmatch(r"-?\d+|true", value):
            raise UnsupportedError(f"the simulator cannot give a variable the value {value}.")
        return 1 if value == "true" else int(value)


def _is_literal(symbol: str) -> bool:
    return symbol.startswith(("@.str", "@__const", "@__PRETTY", "@__func", "@__FUNC", "@_ZT"))


class Compiled(Program):
    """A kernel that is ready for the simulator."""

    def __init__(self, name: str, card: Card, library: compiler.Library, facts: Facts) -> None:
        self.source, self.name, self.card, self.library, self.facts = "", name, card, library, facts
        self.most_threads, self.static_shared_bytes = facts.most_threads, facts.static_shared_bytes


class Kernel:
    """A `__global__` function. It is instrumented and compiled when it is first needed."""

    def __init__(self, unit: Unit, symbol: str) -> None:
        self.unit, self.symbol, self.name = unit, symbol, _function_name(symbol)
        self.most_dynamic_bytes: int | None = None  # once cudaFuncSetAttribute has set it
        self._compiled: dict[bool, Compiled] = {}

    @cached_property
    def parameters(self) -> list[Parameter]:
        module = self.unit.module
        code = module.code(self.symbol)
        return [_parameter(module, code, each) for each in code.parameters]

    @cached_property
    def _symbols(self) -> list[str]:
        return self.unit.module.reachable(self.symbol)

    @cached_property
    def variables(self) -> list[Allocation]:
        """Those of the program's that it uses."""
        return [self.unit.variables[each] for each in self._symbols if each in self.unit.variables]

    @cached_property
    def most_threads(self) -> int:
        return most_threads(self.unit.module, self.symbol)

    @cached_property
    def static_bytes(self) -> int:
        """Of shared memory."""
        return diagnostics.shared_bytes(self.unit.module, self._symbols)

    @cached_property
    def has_only_its_parameters(self) -> bool:
        """Whether its pointer parameters are its only way to global memory.

        They are if it has no __device__ variable, and loads pointers only from local ones.
        """
        module = self.unit.module
        if any(each.maker != "__constant__" for each in self.variables):
            return False
        for symbol in filter(module.functions.__contains__, self._symbols):
            body = module.functions[symbol].body
            variables = set(re.findall(rf"({ir.LOCAL}) = alloca ptr,", body))
            loaded = re.findall(r"= load (?:volatile )?ptr, ptr ([^,]*),", body)
            if "inttoptr" in body or not variables.issuperset(loaded):
                return False
        return True

    def compiled(self, sees_host: bool) -> Compiled:
        """Only a kernel that `sees_host` pays for looking up pinned and managed addresses."""
        if sees_host not in self._compiled:
            unit = self.unit
            placed = {symbol: address(each.number) for symbol, each in unit.variables.items()}
            built = compiler.instrumented(
                lambda: [unit.key, self.symbol, repr(placed), repr(sees_host)],
                lambda: self._translate(placed, sees_host),
            )
            self._compiled[sees_host] = Compiled(self.name, unit.card, *built)
        return self._compiled[sees_host]

    def _translate(self, placed: Mapping[str, int], sees_host: bool) -> tuple[str, Facts]:
        module, symbols = self.unit.module, self._symbols
        self._check(symbols)
        for symbol in symbols:
            each = None if symbol in placed else module.variables.get(symbol)
            if each and each.value and (each.space == "global" or each.is_declared_constant):
                raise self.unit.function_pointer_error(symbol)
        if _calls_unknown_function(module, symbols):
            raise UnsupportedError(
                f"{self.name}: the simulator does not model a call through a pointer that the "
                "kernel has not made itself.\nPass a number, and choose the function by it."
            )
        return translate_kernel(module, self.symbol, "", self.name, placed, sees_host)

    def _check(self, symbols: list[str]) -> None:
        """One function at a time, so that a refusal quotes the file that the function is in."""
        module = self.unit.module
        others = [each for each in symbols if each not in module.functions]
        try:
            diagnostics.check_module(module, symbols, "", self.name)
        except OpkitError:
            for symbol in filter(module.functions.__contains__, symbols):
                place = module.place_of(module.functions[symbol].body)
                file = place.file if place else ""
                text = sources.file_text("", file)
                try:
                    diagnostics.check_module(
                        module, [*others, symbol, self.symbol], text, self.name
                    )
                except OpkitError as error:
                    raise refusal(error, file) from None
            raise


def _function_name(symbol: str) -> str:
    """`scale` for `@_ZN3ops5scaleIfEEv4Span`. Each part of a name comes after its length."""
    name = rest = symbol.strip('@"')
    start = re.match(r"_Z(N?)", rest)
    rest = rest[start.end() :] if start else ""
    while start and (length := re.match(r"L?(\d+)", rest)):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:] if start[1] else ""
    return name


def _calls_unknown_function(module: ir.Module, symbols: list[str]) -> bool:
    """Whether the code calls through a pointer, and yet takes the address of no function."""
    texts = [module.functions[each].body for each in symbols if each in module.functions]
    texts += [module.variables[each].value for each in symbols if each in module.variables]
    text = "\n".join(texts)
    addresses = re.findall(rf"({ir.GLOBAL.pattern})(?![\w.$(-])", text)
    is_indirect = re.search(rf"\bcall [^@\n]* {ir.LOCAL}\(", text)
    return bool(is_indirect) and module.functions.keys().isdisjoint(addresses)


def _parameter(module: ir.Module, code: ir.Code, parameter: ir.Operand) -> Parameter:
    """Unoptimised code keeps a parameter in a variable, and loads it from there for each use."""
    name, size = parameter.value[1:], module.size(parameter.copied or parameter.type)
    if parameter.copied or parameter.type != "ptr":
        return Parameter(name, size, 0, False, False)
    home, derived, itemsize, is_only_read = f"{parameter.value}.addr", set(), 0, True
    for each in code.instructions:
        values = [operand.value for operand in each.operands]
        if each.operation == "load" and values == [home]:
            derived.add(each.name)
        elif each.operation == "getelementptr" and values[0] in derived:
            derived.add(each.name)
            itemsize = itemsize or module.size(each.type)
        elif each.operation == "store" and values[1] == home:
            continue  # its first value, or `x += offset`
        elif each.is_copy and values[0] not in derived and home not in values:
            continue
        elif home in values or (each.operation != "load" and not derived.isdisjoint(values)):
            is_only_read = False
    return Parameter(name, size, itemsize, True, is_only_read)
