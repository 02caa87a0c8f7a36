"""Telling barriers apart: by the calls that lead to one, and the turns of the loops around it."""

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda.simulator.builder import Builder
from opkit.backends.cuda.simulator.control import ControlFlow
from opkit.backends.cuda.simulator.frames import Frame

BARRIER = "@opkit_barrier"
COLLECTIVES = {BARRIER, "@opkit_warp", "@opkit_shuffle"}


def reaching(functions: dict[str, ir.Code], hooks: set[str]) -> set[str]:
    """The hooks, and the functions that may call one of them. Empty if none does."""
    callees = {
        name: {each.callee for each in code.instructions} for name, code in functions.items()
    }
    if not any(hooks & each for each in callees.values()):
        return set()
    # A call through a pointer may go anywhere.
    found = {*hooks, *(name for each in callees.values() for name in each if name.startswith("%"))}
    while new := {symbol for symbol, each in callees.items() if each & found} - found:
        found |= new
    return found


class Turns:
    """Counts the turns of each loop of one function that has a barrier inside."""

    def __init__(
        self, code: ir.Code, control: ControlFlow, waiting: set[str], builder: Builder, frame: Frame
    ) -> None:
        self.builder = builder
        self._loops = {
            first: (set(labels), frame.spare("i64", "0"))
            for first, labels in control.loops().items()
            if any(each.callee in waiting for label in labels for each in code.blocks[label])
        }

    def branch(self, label: str, targets: list[str]) -> None:
        """Before a jump from the block `label`."""
        for first, (labels, counter) in self._loops.items():
            if first in targets:
                count = self.builder.value(f"load i64, ptr {counter}")
                count = self.builder.value(f"add i64 {count}, 1") if label in labels else "0"
                self.builder.do(f"store i64 {count}, ptr {counter}")

    def at(self, label: str) -> ir.Operand:
        """One number for the turns of all the loops around this block."""
        mixed = "0"
        for labels, counter in self._loops.values():
            if label in labels:
                mixed = self.builder.value(f"mul i64 {mixed}, 1000003")
                count = self.builder.value(f"load i64, ptr {counter}")
                mixed = self.builder.value(f"add i64 {mixed}, {count}")
        return ir.Operand("i64", mixed)
