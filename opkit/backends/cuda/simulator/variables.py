"""A module's variables on the simulator. Each is a buffer, and the same region in every launch."""

from pathlib import Path

import numpy as np

from opkit.backends import llvm_ir as ir
from opkit.backends.cpu import toolchain
from opkit.backends.cpu.targets import HOST
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import get_simulated_card
from opkit.backends.cuda.devices import Pointer, driver
from opkit.backends.cuda.programs.device_code import Compiled, Unit
from opkit.backends.cuda.simulator import compiler, diagnostics
from opkit.backends.cuda.simulator.driver import FIRST_VARIABLE, Program
from opkit.backends.cuda.simulator.translate import (
    REGION_SHIFT,
    Facts,
    _signature,
    address,
    translate_kernel,
)
from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import CompileError

_STALE = np.array([1 << 40], np.uint64).view(np.uint8)  # an address in no region, and not null


class SimulatedVariables:
    def __init__(self) -> None:
        self._pointers: dict[str, Pointer] = {}  # by symbol, in the order of their regions
        self._addresses: dict[str, list[int]] = {}  # the offsets at which a variable holds one

    def pointers(self) -> list[Pointer]:
        """A tensor's address lasts for one launch. If kept, it must not reach another tensor."""
        for symbol, offsets in self._addresses.items():
            buffer = self._pointers[symbol].buffer
            words = buffer.read()[np.add.outer(offsets, np.arange(8))].view(np.uint64).ravel()
            regions = words >> REGION_SHIFT
            for at in np.array(offsets)[(regions > 0) & (regions < FIRST_VARIABLE)].tolist():
                buffer.write(_STALE, at)
        return list(self._pointers.values())

    def compile(self, source: str, name: str) -> Program:
        unit = _unit(source, name)
        module, entry = unit.module, unit.module.variables["@opkit_entry"].value
        symbols, placed = module.reachable(entry), self._place(unit)

        def translated() -> tuple[str, Facts]:
            diagnostics.check_module(module, symbols, source, name)
            for symbol in symbols:
                each = None if symbol in placed else module.variables.get(symbol)
                if each and each.value and (each.space == "global" or each.is_declared_constant):
                    raise unit.function_pointer_error(symbol)
            code, facts = translate_kernel(module, entry, source, name, placed)
            return code, facts._replace(signature=_signature(module))

        built = compiler.instrumented(lambda: [module.text, source, repr(placed)], translated)
        program = Compiled(name, unit.card, *built)
        program.source, program.signature = source, program.facts.signature
        return program

    def find(self, source: str, probe: str) -> tuple[bytes, object] | None:
        unit = _unit(source, probe)
        self._place(unit)
        used = ir.GLOBAL.findall(unit.module.functions[f"@{probe}"].body)
        found = [self._pointers[symbol] for symbol in used if symbol in self._pointers]
        return (_signature(unit.module), found[0].buffer) if found else None

    def _place(self, unit: Unit) -> dict[str, int]:
        """Their addresses. One that no earlier kernel had gets a buffer, with its first value."""
        variables = {s: each for s, each in unit.variables.items() if s != "@opkit_signature"}
        new = [symbol for symbol in variables if symbol not in self._pointers]
        for number, symbol in enumerate([*self._pointers, *new], FIRST_VARIABLE):
            if symbol in variables:
                variables[symbol].number = number
        for symbol in new:
            each, simulator = variables[symbol], driver("sim")
            buffer = simulator.allocate(each.size)
            simulator.write(buffer, np.frombuffer(unit.first_value(symbol), np.uint8))
            if offsets := _pointer_offsets(unit.module, unit.module.variables[symbol].type):
                self._addresses[symbol] = offsets
            descriptor = TensorDescriptor("uint8", (each.size,))
            is_const = each.maker == "__constant__"
            self._pointers[symbol] = Pointer(buffer, 0, descriptor, each.name, is_const, each.array)
        return {symbol: address(each.number) for symbol, each in variables.items()}


def _pointer_offsets(module: ir.Module, kind: str) -> list[int]:
    kind = module.types.get(kind, kind)
    if kind.startswith(("{", "<{")):
        members = [module.member(kind, i) for i in range(len(ir.split(kind.strip("<>")[1:-1])))]
        return [start + at for member, start in members for at in _pointer_offsets(module, member)]
    shape, item = ir.array_shape(kind)
    if shape and (inner := _pointer_offsets(module, item)):
        return [i + at for i in range(0, module.size(kind), module.size(item)) for at in inner]
    return [0] if kind.startswith("ptr") else []


def _unit(source: str, name: str) -> Unit:
    """The source as LLVM IR for the GPU, before any kernel is instrumented."""
    card = get_simulated_card()

    def build() -> tuple[bytes, None]:
        options = [f"--cuda-gpu-arch=sm_{card.architecture}", "-S", "-emit-llvm"]
        options += ["--target=x86_64-windows-gnu"] if HOST.system == "win32" else []
        options += ["-iquote", str(Path.cwd()), "input.cu", "-o", toolchain.OUTPUT]
        text = (sources.complete(source, name) + compiler._ENTRY).encode(errors="replace")
        command = [compiler.zig(), *compiler._FRONT_END, *options]
        status, built = toolchain.run(
            "zig's Clang", command, {"input.cu": text}, compiler.SEARCH_PATHS
        )
        if status or diagnostics._first_not_in_nvrtc(source):
            compiler.host_ir(source, name, card)  # which raises the error that a lone kernel would
        if status:
            raise CompileError(f"{name} did not compile.")
        return built.text.encode(), None

    def key() -> list[str]:
        return ["module", source, name, repr(card), sources.header_fingerprint(source)]

    return Unit("", compiler.cached(key, build)[0].binary.decode(), card)
