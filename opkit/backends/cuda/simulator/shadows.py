"""Following undefined values: unwritten local variables, and shuffles from absent lanes.

To compute with one is harmless if the result is dropped, and right kernels do so. So each value
has a shadow with a byte for each of its own: 0 if that is defined, and otherwise a number for its
origin (runtime/origins.h). A shadow follows its value, and only a use of the value is a fault.
"""

from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda.simulator.builder import Builder, Frame, Slot
from opkit.backends.cuda.simulator.control_flow import Arms
from opkit.backends.cuda.simulator.dataflow import DataFlow, is_pure, written_through
from opkit.backends.llvm_ir import Instruction, Operand

DEFINED = "zeroinitializer"
UNWRITTEN = -1  # as in runtime/origins.h


class Doubt(NamedTuple):
    """The code that depends on some branches, up to the block where all their arms join."""

    flag: str  # it holds an origin, from a branch on an undefined value until the join
    blocks: set[str]
    skipped: set[str]  # those of the arms that are then not taken


class Shadows:
    """Those of one function's values. The shadow of `%x` is called `%x.opkit`."""

    def __init__(self, flow: DataFlow, symbol: str, builder: Builder, frame: Frame) -> None:
        self.flow, self.symbol, self.builder, self.frame = flow, symbol, builder, frame
        self.module, self.blocks = flow.module, flow.functions[symbol].blocks
        self._doubts: dict[str, Doubt] = {}  # by the block that ends it
        for label, block in self.blocks.items():
            is_doubtful = block[-1].operation == "br" and any(map(self.exists, block[-1].operands))
            if is_doubtful and (arms := flow.control[symbol].arms(label)):
                if arms.join not in self._doubts:
                    self._doubts[arms.join] = Doubt(frame.spare("i8", "0"), set(), set())
                self._doubts[arms.join].blocks.update(arms.true, arms.false)
                self._doubts[arms.join].skipped.update(arms.false if self._way(arms) else arms.true)

    def type(self, kind: str) -> str:
        """A bool's shadow is wide, so that it can keep that of whatever was compared."""
        kind = self.module.types.get(kind, kind)
        if kind.startswith(("{", "<{")):
            fields = ", ".join(map(self.type, ir.split(kind.strip("<>")[1:-1])))
            return f"<{{ {fields} }}>" if kind[0] == "<" else f"{{ {fields} }}"
        if kind[0] == "[":
            count, _, item = kind[1:-1].partition(" x ")
            return f"[{count} x {self.type(item)}]"
        return "i64" if kind == "i1" else f"i{8 * self.module.size(kind)}"

    def exists(self, value: Operand) -> bool:
        return self.flow.may_be_undefined(self.symbol, value)

    def of(self, value: Operand) -> Operand:
        return Operand(
            self.type(value.type), f"{value.value}.opkit" if self.exists(value) else DEFINED
        )

    def define(self, value: Operand, shadow: str) -> None:
        kind = self.type(value.type)
        self.builder.do(f"{value.value}.opkit = select i1 true, {kind} {shadow}, {kind} {DEFINED}")

    def resized(self, shadow: Operand, kind: str) -> Operand:
        """Cut short, or repeated."""
        have, want = int(shadow.type[1:]), int(kind[1:])
        if shadow.value == DEFINED or have == want:
            return Operand(kind, shadow.value)
        if have > want:
            return Operand(kind, self.builder.value(f"trunc {shadow} to {kind}"))
        wide = self.builder.value(f"zext {shadow} to {kind}")
        repeats = sum(1 << at for at in range(0, want, have))
        return Operand(kind, self.builder.value(f"mul {kind} {wide}, {repeats}"))

    def union(self, shadows: list[Operand], kind: str) -> Operand:
        found = [self.resized(each, kind) for each in shadows if each.value != DEFINED]
        while len(found) > 1:
            call = f"call {kind} @llvm.umax.{kind}({found.pop()}, {found.pop()})"
            found.append(Operand(kind, self.builder.value(call)))
        return found[0] if found else Operand(kind, DEFINED)

    def compute(self, instruction: Instruction) -> None:
        """Give a shadow to the result of an instruction that touches no memory."""
        result, operation = instruction.result, instruction.operation
        if not self.exists(result):
            return
        kind, shadows = self.type(result.type), [self.of(each) for each in instruction.operands]
        if operation in ("extractvalue", "insertvalue"):
            indices = [each for each in ir.split(instruction.text) if each.isdigit()]
            shadow = self.builder.value(f"{operation} {', '.join(map(str, shadows + indices))}")
        elif operation == "select":
            test = instruction.operands[0]
            shadow = self.builder.value(f"select {test}, {shadows[1]}, {shadows[2]}")
            shadow = self.union([Operand(kind, shadow), shadows[0]], kind).value
        elif instruction.name.startswith("%bf.clear"):
            shadow = DEFINED  # a bit-field is being written, and a shadow cannot tell bits apart
        elif operation in ("and", "mul"):
            a, b = instruction.operands
            shadow = self.union([self._unless_zero(a, b), self._unless_zero(b, a)], kind).value
        else:
            shadow = self.union(shadows, kind).value
        self.define(result, shadow)

    def _unless_zero(self, value: Operand, mask: Operand) -> Operand:
        """An integer is dropped by a product or an `and` with a zero that is itself defined."""
        shadow = self.of(value)
        if shadow.value == DEFINED:
            return shadow
        zero = self.builder.value(f"icmp eq {mask}, 0")
        if self.exists(mask):
            is_defined = self.builder.value(f"icmp eq {self.of(mask)}, 0")
            zero = self.builder.value(f"and i1 {zero}, {is_defined}")
        chosen = self.builder.value(f"select i1 {zero}, {shadow.type} 0, {shadow}")
        return Operand(shadow.type, chosen)

    def use(self, values: list[Operand]) -> None:
        """Fault if any of these is undefined."""
        shadow = self.union([self.of(each) for each in values], "i64")
        if shadow.value != DEFINED:
            with self.builder.when(shadow):
                self.builder.hook("void", "use", shadow)

    def load(self, result: Operand, slot: Slot, may_be_unwritten: bool) -> None:
        """An unwritten byte takes the first read of it for its origin."""
        builder, kind = self.builder, self.type(result.type)
        shadow = Operand(
            kind, builder.value(f"load {kind}, ptr {self.frame.shadow(slot)}, align 1")
        )
        if may_be_unwritten and kind in ("i8", "i16", "i32", "i64"):
            room = self.frame.spare(kind)
            builder.do(f"store {shadow}, ptr {room}")
            with builder.when(shadow):
                where = f"i32 {slot.local.site}", f"i32 {slot.offset}"
                named = builder.hook("i64", "unwritten", self.resized(shadow, "i64"), *where)
                builder.do(f"store {self.resized(Operand('i64', named), kind)}, ptr {room}")
            shadow = Operand(kind, builder.value(f"load {kind}, ptr {room}"))
        self.define(result, shadow.value)

    def fill(self, slot: Slot, size: int, byte: int | str) -> None:
        if slot.local.has_shadow:
            arguments = f"ptr {self.frame.shadow(slot)}, i8 {byte}, i64 {size}, i1 false"
            self.builder.do(f"call void @llvm.memset.p0.i64({arguments})")

    # `if (other > best) best = other;` does no harm either, in a lane whose `best` is dropped. So a
    # branch on an undefined value runs "in doubt" up to where its arms join. Whatever either arm
    # assigns is then undefined, and any effect that others could see is a fault.

    def branch(self, label: str, instruction: Instruction) -> str:
        """The new instruction."""
        for doubt in self._doubts.values():
            if label in doubt.blocks and (assigned := self._assigned({label})):
                origin = self._origin(doubt)
                with self.builder.when(origin):
                    self._undefine(assigned, origin)
        if not any(map(self.exists, instruction.operands)):
            return instruction.text
        builder, arms = self.builder, self.flow.control[self.symbol].arms(label)
        if arms is None or instruction.operation == "switch":
            self.use(instruction.operands)
            return instruction.text
        (test,), flag = instruction.operands, self._doubts[arms.join].flag
        with builder.when(self.of(test)):
            before = builder.value(f"zext i8 {builder.value(f'load i8, ptr {flag}')} to i32")
            after = builder.hook("i8", "doubt", self.of(test), f"i32 {before}")
            builder.do(f"store i8 {after}, ptr {flag}")
        is_defined = builder.value(f"icmp eq {self.of(test)}, 0")
        chosen = builder.value(f"select i1 {is_defined}, {test}, i1 {int(self._way(arms))}")
        return instruction.text.replace(str(test), f"i1 {chosen}", 1)

    def _way(self, arms: Arms) -> bool:
        """The branch could go either way, so it goes the one that is likelier to show a fault."""
        return self._effects(arms.true) >= self._effects(arms.false)

    def _effects(self, labels: set[str]) -> tuple[int, int, int]:
        """The numbers of writes through pointers, of calls, and of blocks."""
        writes = calls = 0
        for each in (each for label in labels for each in self.blocks[label]):
            if pointer := written_through(each):
                writes += not self.frame.is_slot(pointer.value)
            elif each.callee and not is_pure(each):
                writes += each.callee.startswith("@opkit_")
                calls += 1
        return writes, calls, len(labels)

    def join(self, label: str, phis: list[Instruction]) -> None:
        """At the start of a block, after its phis."""
        builder, merged = self.builder, []
        for phi in phis:
            if self.exists(phi.result):
                pairs = zip(phi.operands, phi.labels, strict=True)
                choices = ", ".join(f"[ {self.of(value).value}, %{way} ]" for value, way in pairs)
                kind = self.type(phi.type)
                merged.append((phi.result, Operand(kind, builder.value(f"phi {kind} {choices}"))))
        doubt = self._doubts.get(label)
        origin = self._origin(doubt) if doubt else Operand("i8", DEFINED)
        for result, shadow in merged:
            self.define(result, self.union([shadow, origin], shadow.type).value)
        if doubt:
            with builder.when(origin):
                builder.hook("void", "end_doubt")
                builder.do(f"store i8 0, ptr {doubt.flag}")
                self._undefine(self._assigned(doubt.skipped), origin)

    def _origin(self, doubt: Doubt) -> Operand:
        return Operand("i8", self.builder.value(f"load i8, ptr {doubt.flag}"))

    def _undefine(self, assigned: set[tuple[Slot, int]], origin: Operand) -> None:
        for slot, size in sorted(assigned):
            self.fill(slot, size, origin.value)

    def _assigned(self, labels: set[str]) -> set[tuple[Slot, int]]:
        found = set()
        for each in (each for label in labels for each in self.blocks[label]):
            if (pointer := written_through(each)) and (size := self.bytes_written(each)):
                found |= {(slot, size)} if (slot := self.frame.slot(pointer, size)) else set()
        return found

    def bytes_written(self, instruction: Instruction) -> int:
        """By a store, a copy or a fill. 0 if only the running kernel knows."""
        if instruction.operation == "store":
            return self.module.size(instruction.operands[0].type)
        size = instruction.operands[2].value
        return int(size) if size.isdigit() else 0
