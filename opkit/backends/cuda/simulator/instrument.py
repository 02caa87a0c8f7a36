"""Rewriting a kernel's instructions so that they go through the runtime's hooks.

Clang compiled the kernel with no optimisation, so each access in the source is still one
instruction here.
"""

import functools
import re

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.cuda.simulator.builder import Array, Builder, Element, Fork, Frame
from opkit.backends.cuda.simulator.control_flow import BARRIER, COLLECTIVES, LoopCounters, reaching
from opkit.backends.cuda.simulator.dataflow import DataFlow, is_pure, written_through
from opkit.backends.cuda.simulator.flops import FlopCounter
from opkit.backends.cuda.simulator.shadows import DEFINED, UNWRITTEN, Shadows
from opkit.backends.cuda.simulator.tiles import TileLoops
from opkit.backends.llvm_ir import Instruction, Operand

VOLATILE, SHADOWED, WHOLE, SWAP_SHIFT = 1, 2, 4, 8  # Manner in runtime/memory.h
_POSITION = re.compile(r"@(threadIdx|blockIdx|blockDim|gridDim|warpSize)\b")
_RENAMED = {"@llvm.trap": "trap"}
_SIZES = (1, 2, 4, 8, 16)  # those that have hooks of their own, in runtime/windows.h
_TURNS = 64  # of an innermost loop, from one look at the time limit to the next
_ALL_DEFINED = "@opkit.defined"  # a shadow for any of those sizes
_READ_SHADOW = "@opkit_shadow"  # where the runtime points at the shadow of what was just read


class Instrumenter:
    """Collects the sites and hooks of all the functions that it rewrites. The kernel is last."""

    def __init__(self, module: ir.Module, symbols: list[str], source: str) -> None:
        self.module, self.source, self.kernel = module, source, symbols[-1]
        self.flow = DataFlow(module, {symbol: module.code(symbol) for symbol in symbols})
        self.waiting = reaching(self.flow.functions, {BARRIER})
        self.collective = reaching(self.flow.functions, COLLECTIVES)
        self.may_doubt = any(
            self.flow.may_be_undefined(symbol, test)
            for symbol, code in self.flow.functions.items()
            for block in code.blocks.values()
            if block[-1].operation == "br"
            for test in block[-1].operands
        )
        self.builder = Builder()
        self.locals: dict[int, Array] = {}  # by the site that declares it
        self.local_bytes = self.frame_bytes = 0
        self._passed: dict[str, int] = {}  # the size of each global that carries shadows

    def function(self, symbol: str) -> str:
        """The new definition."""
        return _Function(self, symbol).rewritten()

    def passing(self, index: int | str, size: int) -> str:
        """Where a caller leaves an argument's shadow, or a callee that of the "result"."""
        name = f"@opkit.passed.{index}"
        self._passed[name] = max(self._passed.get(name, 0), size)
        return name

    def declarations(self) -> list[str]:
        """What the rewritten functions refer to."""
        return [
            f"{_READ_SHADOW} = dllexport global ptr null",
            f"{_ALL_DEFINED} = internal constant [{max(_SIZES)} x i8] {DEFINED}",
            '!0 = !{!"branch_weights", i32 1, i32 2000}',
            '!1 = !{!"branch_weights", i32 2000, i32 1}',
            *(f"{n} = internal global [{size} x i8] {DEFINED}" for n, size in self._passed.items()),
        ]

    def is_return(self, place: ir.Place) -> bool:
        """Whether a `return` statement stands there. In the IR it is a jump like any other."""
        lines, pattern = _returns(sources.file_text(self.source, place.file))
        text = lines[place.line - 1] if 0 < place.line <= len(lines) else ""
        return bool(pattern.match(text.encode()[place.column - 1 :].decode(errors="ignore")))


@functools.lru_cache(maxsize=8)
def _returns(source: str) -> tuple[list[str], re.Pattern[str]]:
    code = sources.code_only(source)
    macros = re.findall(r"#\s*define\s+(\w+)(?:.*\\\n)*.*\breturn\b", code)
    return code.split("\n"), re.compile(rf"({'|'.join(['return', *macros])})\b")


class _Function:
    def __init__(self, owner: Instrumenter, symbol: str) -> None:
        self.owner, self.symbol, self.builder = owner, symbol, owner.builder
        self.module, self.flow = owner.module, owner.flow
        self.code, self.control = self.flow.functions[symbol], self.flow.control[symbol]
        self.frame = Frame(self.module, self.builder)
        instructions = self.code.instructions
        self.builder.place = next((e.place for e in instructions if e.place), self.builder.place)
        self._lay_out(instructions)
        self.shadows = Shadows(self.flow, symbol, self.builder, self.frame)
        self.loop_counters = LoopCounters(
            self.code, self.control, owner.waiting, self.builder, self.frame
        )
        self._declared = {p.value for e in instructions if e.declares and (p := written_through(e))}
        self._used = {operand.value for each in instructions for operand in each.operands}
        self._rooms: dict[tuple[str, int], str] = {}
        self.tile_loops = TileLoops(self.flow, symbol, self.builder, self.frame)
        body = self.module.functions[symbol].body
        self.flops = FlopCounter(self.code, body, self.builder, self.frame)
        self._innermost = {label for loop in self.control.innermost(self.code) for label in loop}
        self._turns = self.frame.spare("i32", "0") if self._innermost else ""

    def _lay_out(self, instructions: list[Instruction]) -> None:
        for parameter in self.code.parameters:
            if parameter.copied:
                self.frame.declare(parameter.value, parameter.copied, self._is_shadowed(parameter))
        for each in instructions:
            if each.operation == "alloca":
                self.frame.declare(each.name, each.type, self._is_shadowed(each.result))
            elif each.operation == "getelementptr":
                self.frame.locate(each)
        for local in self.frame.locals:
            self.owner.locals[local.site] = self.frame.array(local)
            self.owner.local_bytes += local.size
            self.owner.frame_bytes += local.size * (1 + local.has_shadow) + 32

    def rewritten(self) -> str:
        for i, (label, block) in enumerate(self.code.blocks.items()):
            self.label = label
            self.builder.start_block(label)
            if i == 0:
                self._enter()
            phis = [each for each in block if each.operation == "phi"]
            for phi in phis:
                self.builder.do(f"{phi.name} = {phi.text}")
            self.shadows.join(self.label, phis)
            self.flops.count(label)
            for each in block[len(phis) :]:
                self.builder.place = each.place or self.builder.place
                if not self.frame.is_slot(each.name) and (text := self._rewrite(each, block)):
                    self.builder.do(f"{each.name} = {text}" if each.name else text)
        label, *body = self.builder.finish()
        parameters = [f"{p}.opkit.passed" if p.copied else str(p) for p in self.code.parameters]
        head = f"define internal {self.code.result} {self.symbol}({', '.join(parameters)}) #0 {{"
        return "\n".join([head, label, *self.frame.entry(body), *body, "}"])

    def _rewrite(self, each: Instruction, block: list[Instruction]) -> str:
        """The text that takes its place, after whatever this writes. Empty if none does."""
        if is_pure(each):
            self.shadows.compute(each)
            return self._arithmetic(each)
        if each.operation == "load":
            return self._load(each)
        if each.operation in ("br", "switch"):
            return self._branch(each)
        if each.operation == "call" and not written_through(each):
            return self._call(each, block)
        if each.operation == "ret":
            self._leave(each)
        elif each.operation == "store":
            self._store(each)
        elif each.is_copy:
            self._copy(each)
        elif each.is_fill:
            self._fill(each)
        return "" if written_through(each) else each.text

    def _arithmetic(self, each: Instruction) -> str:
        if each.operation in ("sdiv", "udiv", "srem", "urem"):
            return _divide(self.builder, each, self.shadows.of(each.operands[1]))
        if each.operation in ("shl", "lshr", "ashr"):
            return _shift(self.builder, each)
        if each.callee.startswith(("@llvm.fptosi.sat", "@llvm.fptoui.sat")):
            return _to_integer(self.builder, each)
        if each.callee.startswith("@opkit_observed"):
            if each.name in self._used:
                self.builder.hook("void", "observe")
            return f"freeze {each.operands[0]}"
        if each.callee in ("@opkit_widen", "@opkit_narrow"):
            result = self.builder.hook(each.type, each.callee[7:], *each.operands)
            return f"freeze {each.type} {result}"
        return each.text

    # Memory

    def _is_shadowed(self, pointer: Operand) -> bool:
        return self.flow.may_point_at_undefined(self.symbol, pointer)

    def _room(self, purpose: str, size: int) -> str:
        """Where a value waits while a hook takes it."""
        size = max(size, 16)
        if (purpose, size) not in self._rooms:
            self._rooms[purpose, size] = self.frame.spare(f"[{size} x i8]")
            self.owner.frame_bytes += size
        return self._rooms[purpose, size]

    def _read(self, pointer: Operand, size: int, manner: int) -> tuple[str, str]:
        """Where the bytes are, and their shadow: "null" if they need none."""
        if slot := self.frame.slot(pointer, size):
            return self.frame.data(slot), self.frame.shadow(
                slot
            ) if slot.local.has_shadow else "null"
        if _POSITION.search(pointer.value):
            return pointer.value, "null"
        is_in_tile = self.tile_loops.reads_a_tile(self.label, pointer)
        element = self.frame.element(pointer, size) if size in _SIZES else None
        if not (element or (is_in_tile and _is_plain(pointer, size, manner))):
            return self._read_by_hook(pointer, size, manner)
        # The runtime is called only if something is wrong, undefined or new.
        fork = Fork(self.builder)
        if self.shadows.exists(pointer):
            fork.require(_is_zero(self.builder, self.shadows.of(pointer)).value)
        if element:
            usual = self._read_element(fork, element, size)
        else:
            usual = self.tile_loops.read(fork, pointer, size)
        fork.otherwise()
        data, shadow = self._read_by_hook(pointer, size, manner)
        fork.join()
        data = fork.either("ptr", usual, data)
        return data, fork.either("ptr", _ALL_DEFINED, shadow) if manner & SHADOWED else "null"

    def _read_by_hook(self, pointer: Operand, size: int, manner: int) -> tuple[str, str]:
        builder, shadow = self.builder, self.shadows.of(pointer)
        how = f"i32 {min(pointer.align, 16)}", f"i32 {manner}"
        if not _is_plain(pointer, size, manner):
            data = builder.hook("ptr", "read", pointer, f"i64 {size}", *how, shadow)
        elif manner or pointer.align != size or shadow.value != DEFINED:
            data = builder.hook("ptr", f"read_as{size}", pointer, *how, shadow)
        else:
            data = builder.hook("ptr", f"read{size}", pointer)
        return data, builder.value(f"load ptr, ptr {_READ_SHADOW}") if manner & SHADOWED else "null"

    def _read_element(self, fork: Fork, element: Element, size: int) -> str:
        builder, kind = self.builder, f"i{8 * size}"
        fork.require(element.is_valid)
        if element.local.has_shadow:
            at = builder.value(element.address("shadow"))
            shadow = builder.value(f"load {kind}, ptr {at}, align 1")
            fork.require(_is_zero(builder, Operand(kind, shadow)).value)
        return builder.value(element.address("data"))

    def _write(self, pointer: Operand, data: str, shadow: str, size: int, manner: int) -> None:
        self.shadows.use([pointer])
        element = self.frame.element(pointer, size)
        # Only the runtime knows whether a thread is in doubt, which undefines what it stores.
        if element is None or (element.local.has_shadow and self.owner.may_doubt):
            self._write_by_hook(pointer, data, shadow, size, manner)
            return
        builder, fork = self.builder, Fork(self.builder)
        fork.require(element.is_valid)
        self._move(builder.value(element.address("data")), data, size)
        if element.local.has_shadow:
            self._move(builder.value(element.address("shadow")), shadow, size)
        fork.otherwise()
        self._write_by_hook(pointer, data, shadow, size, manner)
        fork.join()

    def _write_by_hook(
        self, pointer: Operand, data: str, shadow: str, size: int, manner: int
    ) -> None:
        what = pointer, f"ptr {data}", f"ptr {shadow}"
        how = f"i32 {min(pointer.align, 16)}", f"i32 {manner}"
        if _is_plain(pointer, size, manner):
            self.builder.hook("void", f"write{size}", *what, *how)
        else:
            self.builder.hook("void", "write", *what, f"i64 {size}", *how)

    def _move(self, target: str, source: str, size: int) -> None:
        """A source of "null" gives zeros, which is the shadow of what is defined."""
        operation = "memset.p0" if source == "null" else "memmove.p0.p0"
        source = "i8 0" if source == "null" else f"ptr {source}"
        arguments = f"ptr {target}, {source}, i64 {size}, i1 false"
        self.builder.do(f"call void @llvm.{operation}.i64({arguments})")

    def _load(self, load: Instruction) -> str:
        (pointer,), size, result = load.operands, self.module.size(load.type), load.result
        manner = VOLATILE * load.text.startswith("load volatile") | WHOLE * (load.type[0] in "%{[")
        manner |= SHADOWED * self.shadows.exists(result)
        manner |= self.flow.swaps(self.symbol, load) << SWAP_SHIFT
        data, shadow = self._read(pointer, size, manner)
        slot, kind = self.frame.slot(pointer, size), self.shadows.type(load.type)
        if slot and slot.local.has_shadow:
            local = slot.local
            self.shadows.load(result, slot, local.name in self._declared or local.type[0] in "%{[")
        elif manner & SHADOWED:
            loaded = f"load {kind}, ptr {shadow}, align 1"
            self.shadows.define(result, DEFINED if shadow == "null" else self.builder.value(loaded))
        return f"load {load.type}, ptr {data}, align 1"

    def _store(self, store: Instruction) -> None:
        (value, pointer), size = store.operands, self.shadows.bytes_written(store)
        slot, shadow = self.frame.slot(pointer, size), self.shadows.of(value)
        data = self.frame.data(slot) if slot else self._room("data", size)
        self.builder.do(f"store {value}, ptr {data}, align 1")
        if slot and store.declares:
            self.shadows.fill(slot, size, UNWRITTEN)
        elif slot and slot.local.has_shadow:
            self.builder.do(f"store {shadow}, ptr {self.frame.shadow(slot)}, align 1")
        elif not slot:
            room = self._room("shadow", size) if self.shadows.exists(value) else "null"
            if room != "null":
                self.builder.do(f"store {shadow}, ptr {room}, align 1")
            manner = VOLATILE * store.text.startswith("store volatile")
            self._write(pointer, data, room, size, manner | WHOLE * (value.type[0] in "%{["))

    def _copy(self, copy: Instruction) -> None:
        target, source, count, volatile = copy.operands
        if not (size := self.shadows.bytes_written(copy)):
            self._hook("copy", [target, source, count], "void")
            return
        manner = VOLATILE * (volatile.value == "true") | WHOLE
        reading = manner | SHADOWED * self._is_shadowed(target)
        self._put(target, *self._read(source, size, reading), size, manner)

    def _put(self, target: Operand, data: str, shadow: str, size: int, manner: int) -> None:
        if not (slot := self.frame.slot(target, size)):
            self._write(target, data, shadow, size, manner)
            return
        self._move(self.frame.data(slot), data, size)
        if slot.local.has_shadow:
            self._move(self.frame.shadow(slot), shadow, size)

    def _fill(self, fill: Instruction) -> None:
        (target, byte, count, _), size = fill.operands, self.shadows.bytes_written(fill)
        if size and (slot := self.frame.slot(target, size)):
            arguments = f"ptr {self.frame.data(slot)}, {byte}, {count}, i1 false"
            self.builder.do(f"call void @llvm.memset.p0.i64({arguments})")
            self.shadows.fill(slot, size, UNWRITTEN if fill.declares else 0)
        else:
            self.shadows.use([target, byte, count])
            self.builder.hook(
                "void", "fill", target, f"i32 {self.builder.value(f'zext {byte} to i32')}", count
            )

    # Calls

    def _hook(self, name: str, operands: list[Operand], result: str, *more: object) -> str:
        self.shadows.use(operands)
        value = self.builder.hook(result, name, *operands, *more)
        if name == "copy":
            self.builder.site()  # that of its store
        return value and f"freeze {result} {value}"

    def _call(self, call: Instruction, block: list[Instruction]) -> str:
        callee, operands = call.callee, call.operands
        if callee in self.flow.functions or callee.startswith("%"):
            return self._call_function(call)
        if callee == "@llvm.trap" and block[-1].operation == "unreachable":
            return self._hook("no_return", [], "void")
        if callee == BARRIER:
            return self._hook("barrier", operands, call.type, self.loop_counters.at(self.label))
        if callee == "@opkit_shuffle":
            return self._shuffle(call)
        if callee == "@opkit_atomic_swap":
            bit = self.flow.swaps(self.symbol, call)
            return self._hook("atomic_swap", operands, call.type, f"i32 {bit}")
        if callee == "@vprintf":  # a string's address is among the packed arguments
            return self._hook("printf", operands, call.type, f"ptr {self.builder.viewer}")
        if callee in _RENAMED or callee.startswith("@opkit_"):
            return self._hook(_RENAMED.get(callee, callee[7:]), operands, call.type)
        return call.text

    def _shuffle(self, call: Instruction) -> str:
        (mask, value, lane), shadows, room = call.operands, self.shadows, self._room("shadow", 8)
        self.builder.do(f"store {shadows.of(value)}, ptr {room}")
        text = self._hook("shuffle", [mask], call.type, value, lane, f"ptr {room}")
        moved = Operand("i64", self.builder.value(f"load i64, ptr {room}"))
        shadows.define(call.result, shadows.union([moved, shadows.of(lane)], "i64").value)
        return text

    def _call_function(self, call: Instruction) -> str:
        builder, callee = self.builder, call.callee
        self.shadows.use([Operand("ptr", callee)])
        arguments = [self._argument(callee, i, each) for i, each in enumerate(call.operands)]
        is_waiting = callee in self.owner.waiting
        path = builder.hook("i64", "call", self.loop_counters.at(self.label)) if is_waiting else ""
        text = f"call {call.type} {callee}({', '.join(arguments)})"
        builder.do(f"{call.name} = {text}" if call.name else text)
        if call.name and self.shadows.exists(call.result):
            self._receive(call.result, "result")
        if is_waiting:
            builder.hook("void", "back", f"i64 {path}")
        return ""

    def _argument(self, callee: str, index: int, argument: Operand) -> str:
        """The callee copies a struct, so it gets a real address."""
        is_shadowed = self.flow.may_pass_undefined(callee, index, bool(argument.copied))
        if not argument.copied:
            if is_shadowed:
                self._send(argument, index)
            return str(argument)
        size = self.module.size(argument.copied)
        data, shadow = self._read(argument, size, WHOLE | SHADOWED * is_shadowed)
        if is_shadowed:
            self._move(self.owner.passing(index, size), shadow, size)
        return f"ptr {data}"

    def _send(self, value: Operand, index: int | str) -> None:
        shadow = self.shadows.of(value)
        room = self.owner.passing(index, self.module.size(shadow.type))
        self.builder.do(f"store {shadow}, ptr {room}, align 1")

    def _receive(self, value: Operand, index: int | str) -> None:
        kind = self.shadows.type(value.type)
        room = self.owner.passing(index, self.module.size(kind))
        self.shadows.define(value, self.builder.value(f"load {kind}, ptr {room}, align 1"))

    def _enter(self) -> None:
        is_kernel = self.symbol == self.owner.kernel
        for i, parameter in enumerate(self.code.parameters):
            if parameter.copied:
                size, shadow = self.module.size(parameter.copied), "null"
                if not is_kernel and self.flow.may_pass_undefined(self.symbol, i, True):
                    shadow = self.owner.passing(i, size)
                self._put(parameter, f"{parameter.value}.opkit.passed", shadow, size, WHOLE)
            elif self.shadows.exists(parameter) and is_kernel:
                self.shadows.define(parameter, DEFINED)
            elif self.shadows.exists(parameter):
                self._receive(parameter, i)
        self.builder.hook("void", "enter")

    def _leave(self, leave: Instruction) -> None:
        self.flops.leave()
        if self.label.startswith(("if.then", "if.else")):  # the function's only way out
            self._note_return()
        if leave.operands and self.flow.may_pass_undefined(self.symbol, "result"):
            self._send(leave.operands[0], "result")

    def _branch(self, branch: Instruction) -> str:
        order, targets = self.control.order, self.control.successors[self.label]
        self.loop_counters.branch(self.label, targets)
        self.tile_loops.branch(self.label, targets)
        if any(order[target] <= order[self.label] for target in targets):
            self._turn()
        elif not branch.operands:
            self._note_return()
        return self.shadows.branch(self.label, branch)

    def _turn(self) -> None:
        """Each loop reports its turns, so that one which never ends can be stopped and named."""
        builder = self.builder
        if self.label not in self._innermost:
            builder.hook("void", "loop")
            return
        count = builder.value(f"add i32 {builder.value(f'load i32, ptr {self._turns}')}, 1")
        builder.do(f"store i32 {count}, ptr {self._turns}")
        rest = Operand("i32", builder.value(f"urem i32 {count}, {_TURNS}"))
        with builder.when(_is_zero(builder, rest)):
            builder.hook("void", "turns", f"i32 {_TURNS}")

    def _note_return(self) -> None:
        """Only a `return` that may skip a barrier or a warp operation excuses a thread from it."""
        if self.symbol in self.owner.collective and self.owner.is_return(self.builder.place):
            self.builder.hook("void", "returning")


def _is_plain(pointer: Operand, size: int, manner: int) -> bool:
    """Whether an access may take the hooks of runtime/windows.h."""
    return size in _SIZES and min(pointer.align, 16) <= size and not manner & ~(SHADOWED | WHOLE)


# Where C++ leaves a result undefined and processors differ, these three do as a GPU does.


def _divide(builder: Builder, instruction: Instruction, shadow: Operand) -> str:
    """`shadow` is the divisor's: one that is undefined is not known to be zero."""
    operation, (a, b) = instruction.operation, instruction.operands
    if b.value.isdigit() and b.value != "0":
        return instruction.text
    traps = builder.value(f"icmp eq {b}, 0")  # whether an x86 would
    with builder.when(Operand("i1", traps)), builder.when(_is_zero(builder, shadow)):
        builder.hook("void", "divide_by_zero")
    if operation[0] == "s":  # the lowest number over -1 wraps
        is_lowest = builder.value(f"icmp eq {a}, {-(2 ** (int(a.type[1:]) - 1))}")
        wraps = builder.value(f"and i1 {is_lowest}, {builder.value(f'icmp eq {b}, -1')}")
        traps = builder.value(f"or i1 {traps}, {wraps}")
    return f"{operation} {a}, {builder.value(f'select i1 {traps}, {b.type} 1, {b}')}"


def _is_zero(builder: Builder, value: Operand) -> Operand:
    return Operand("i1", builder.value(f"icmp eq {value}, 0"))


def _shift(builder: Builder, instruction: Instruction) -> str:
    """PTX takes the count as 32 unsigned bits, and clamps it to the width: `1u << 32` is 0."""
    operation, (a, count) = instruction.operation, instruction.operands
    kind, bits = a.type, int(a.type[1:])
    if count.value.isdigit() and int(count.value) < bits:
        return instruction.text
    if bits == 64:
        count = Operand(kind, builder.value(f"and {count}, {2**32 - 1}"))
    fits = builder.value(f"icmp ult {count}, {bits}")
    shifted = builder.value(f"{operation} {a}, {count.value}")
    beyond = builder.value(f"ashr {a}, {bits - 1}") if operation == "ashr" else 0
    return f"select i1 {fits}, {kind} {shifted}, {kind} {beyond}"


def _to_integer(builder: Builder, instruction: Instruction) -> str:
    """PTX's `cvt` saturates. NaN becomes 0, or just the top bit if either type has 64 bits."""
    (value,), kind = instruction.operands, instruction.type
    bits = max(int(kind[1:]), 32)  # narrower ones are cut from an int
    operation, _, _, source = instruction.callee.removeprefix("@llvm.").split(".")
    result = builder.value(f"call i{bits} @llvm.{operation}.sat.i{bits}.{source}({value})")
    if bits == 64 or (bits == 32 and source == "f64"):
        is_nan = builder.value(f"fcmp uno {value}, 0.0")
        result = builder.value(f"select i1 {is_nan}, i{bits} {-(1 << bits - 1)}, i{bits} {result}")
    return f"{'bitcast' if kind == f'i{bits}' else 'trunc'} i{bits} {result} to {kind}"
