"""Counting a kernel's floating-point operations, for its profile.

Every launch counts, so that a profile needs no build of its own. That costs one addition to a
local variable in each basic block that has any, and one to the runtime's total at a return.
"""

import re

from opkit.backends.cuda.simulator.builder import Builder, Frame
from opkit.backends.llvm_ir import LOCAL, Code, Instruction

_SINGLE = ("fadd", "fsub", "fmul", "fdiv")
_FUSED = ("@opkit_c_fma", "@llvm.fma.", "@llvm.fmuladd.")
_IN_MATHS = re.compile(rf"({LOCAL}) = f(?:add|sub|mul|div) contract ")  # see include/maths.h


class FlopCounter:
    """That of one function, whose body as Clang wrote it is `text`."""

    def __init__(self, code: Code, text: str, builder: Builder, frame: Frame) -> None:
        self.builder = builder
        marked = set(_IN_MATHS.findall(text))
        self._in_block = {
            label: sum(_flops(each) for each in block if each.name not in marked)
            for label, block in code.blocks.items()
        }
        self._count = frame.spare("i64", "0") if any(self._in_block.values()) else ""

    def count(self, label: str) -> None:
        """Once in each block, after its phis."""
        if self._in_block[label]:
            self._add(self._count, self._in_block[label])

    def leave(self) -> None:
        """Before a return."""
        if self._count:
            own = self.builder.value(f"load i64, ptr {self._count}")
            self._add(self.builder.exported("flops"), own)

    def _add(self, total: str, amount: int | str) -> None:
        value = self.builder.value
        after = value(f"add i64 {value(f'load i64, ptr {total}')}, {amount}")
        self.builder.do(f"store i64 {after}, ptr {total}")


def _flops(instruction: Instruction) -> int:
    return 2 if instruction.callee.startswith(_FUSED) else int(instruction.operation in _SINGLE)
