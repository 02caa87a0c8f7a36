"""The inner loop of a tiled kernel, whose reads of shared memory mostly need no call at all.

This writes `repeat` of runtime/windows.h into the kernel itself. That costs time to compile, so it
is done only in innermost loops, and only for pointers that may be to shared memory.
"""

from opkit.backends.cuda.simulator.builder import Builder, Fork, Frame
from opkit.backends.cuda.simulator.dataflow import DataFlow
from opkit.backends.llvm_ir import Instruction, Operand

_WINDOW_BYTES, _FIRST, _TILE_COUNT, _READS, _DATA = 64, 0, 8, 16, 24  # Window in runtime/races.h
# Seen in runtime/ordering.h. A repeated read has the same time, follows_write and is_settled.
_SITE_SHIFT, _THREAD, _SAME = 32, 0x3FF << 48, 0xFFFFFFFF | 3 << 59


class TileLoops:
    """Those of one function. No thread synchronises inside one, so the time stands still there."""

    def __init__(self, flow: DataFlow, symbol: str, builder: Builder, frame: Frame) -> None:
        self.flow, self.symbol, self.builder = flow, symbol, builder
        code = flow.functions[symbol]
        self._blocks: set[str] = set()
        for labels in flow.control[symbol].innermost(code):
            inside = [each for label in labels for each in code.blocks[label]]
            loads = [each.operands[0] for each in inside if each.operation == "load"]
            if any(map(self._may_be_shared, loads)) and not any(map(_is_volatile, inside)):
                self._blocks.update(labels)
        self._stamp = frame.spare("i64", "0") if self._blocks else ""

    def _may_be_shared(self, pointer: Operand) -> bool:
        return self.flow.may_point_at_shared(self.symbol, pointer)

    def reads_a_tile(self, label: str, pointer: Operand) -> bool:
        return label in self._blocks and self._may_be_shared(pointer)

    def branch(self, label: str, targets: list[str]) -> None:
        """Before a jump into such a loop, ask how the history would record this thread's reads."""
        if label not in self._blocks and not self._blocks.isdisjoint(targets):
            self.builder.do(f"store i64 {self.builder.hook('i64', 'stamp')}, ptr {self._stamp}")

    def read(self, fork: Fork, pointer: Operand, size: int) -> str:
        """Where the bytes are. The other way of `fork` must begin with the read's own hook."""
        value, site = self.builder.value, self.builder.next_site
        windows = self.builder.exported("windows")

        def field(offset: int, kind: str) -> str:
            at = value(f"getelementptr i8, ptr {windows}, i64 {site * _WINDOW_BYTES + offset}")
            return value(f"load {kind}, ptr {at}")

        offset = value(f"sub i64 {value(f'ptrtoint {pointer} to i64')}, {field(_FIRST, 'i64')}")
        turn = f"i64 {offset}, i64 {offset}, i64 {size.bit_length() - 1}"
        index = value(f"call i64 @llvm.fshr.i64({turn})")
        fork.require(value(f"icmp ult i64 {index}, {field(_TILE_COUNT, 'i64')}"))
        first = value(f"getelementptr [2 x i64], ptr {field(_READS, 'ptr')}, i64 {index}")
        stamp = value(f"load i64, ptr {self._stamp}")
        differences = value(f"xor i64 {value(f'load i64, ptr {first}')}, {stamp}")
        fork.require(value(f"icmp eq i64 {value(f'and i64 {differences}, {_SAME}')}, 0"))
        fork.require(value(f"icmp ne i64 {value(f'and i64 {differences}, {_THREAD}')}, 0"))
        seen = value(f"or i64 {stamp}, {site << _SITE_SHIFT}")
        self.builder.do(f"store i64 {seen}, ptr {value(f'getelementptr i64, ptr {first}, i64 1')}")
        return value(f"getelementptr i8, ptr {field(_DATA, 'ptr')}, i64 {offset}")


def _is_volatile(instruction: Instruction) -> bool:
    """Such an access may let other threads run, or raise a flag."""
    if instruction.is_copy or instruction.is_fill:
        return instruction.operands[-1].value == "true"
    return instruction.text.startswith(("load volatile", "store volatile"))
