"""A function's control flow: its loops, the blocks that depend on a branch, and its barriers.

Two threads are at the same barrier only if the same calls led them there, in the same iteration of
each loop around it.
"""

from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda.simulator.builder import Builder, Frame
from opkit.core.locks import cached_property

BARRIER = "@opkit_barrier"
ARITHMETIC = ("@llvm.", "@opkit_c_", "@opkit_widen", "@opkit_narrow")  # how such callees begin
COLLECTIVES = {BARRIER, "@opkit_warp", "@opkit_shuffle"}


class Arms(NamedTuple):
    """The blocks that each way of a branch may run, before the ways meet again at `join`."""

    true: set[str]
    false: set[str]
    join: str


class ControlFlow:
    def __init__(self, code: ir.Code) -> None:
        self.successors = {label: block[-1].labels for label, block in code.blocks.items()}
        self.order = {label: i for i, label in enumerate(code.blocks)}
        self._exits = {
            label for label, block in code.blocks.items() if block[-1].operation == "ret"
        }

    def loops(self) -> dict[str, list[str]]:
        """The blocks of each loop, by its first. Clang writes them one after another."""
        labels = list(self.order)
        return {
            first: labels[self.order[first] : self.order[last] + 1]
            for last, targets in self.successors.items()
            for first in targets
            if self.order[first] <= self.order[last]
        }

    def innermost(self, code: ir.Code) -> list[list[str]]:
        """The loops that hold no other loop, and call nothing but arithmetic and copies."""
        loops = self.loops()
        return [
            labels
            for labels in loops.values()
            if loops.keys().isdisjoint(labels[1:])
            and all(
                not each.callee or each.callee.startswith(ARITHMETIC)
                for label in labels
                for each in code.blocks[label]
            )
        ]

    def arms(self, label: str) -> Arms | None:
        """Of the branch that ends this block. None for a switch, or the test that ends a loop."""
        after = self._post_dominators[label] & ~(1 << self.order[label])
        join = next((each for each in self.order if self._post_dominators[each] == after), None)
        if join is None or len(self.successors[label]) != 2:
            return None
        true, false = (self._reached(start, join) for start in self.successors[label])
        return None if label in true | false else Arms(true, false, join)

    def _reached(self, start: str, end: str) -> set[str]:
        found, pending = {end}, [start]
        while pending:
            if (label := pending.pop()) not in found:
                found.add(label)
                pending += self.successors[label]
        return found - {end}

    @cached_property
    def _post_dominators(self) -> dict[str, int]:
        """For each block, a bit for every block that lies on all its ways to the `ret`."""
        found = dict.fromkeys(self.order, -1)
        changed = True
        while changed:
            changed = False
            for label in reversed(self.order):
                common = 0 if label in self._exits else -1
                for successor in self.successors[label]:
                    common &= found[successor]
                common |= 1 << self.order[label]
                changed |= common != found[label]
                found[label] = common
        return found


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


class LoopCounters:
    """Counts the iterations of each loop of one function that has a barrier inside."""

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
        """Update the counters, before a jump from the block `label`."""
        for first, (labels, counter) in self._loops.items():
            if first in targets:
                count = self.builder.value(f"load i64, ptr {counter}")
                count = self.builder.value(f"add i64 {count}, 1") if label in labels else "0"
                self.builder.do(f"store i64 {count}, ptr {counter}")

    def at(self, label: str) -> ir.Operand:
        """A hash of the iteration counts of all the loops around this block."""
        mixed = "0"
        for labels, counter in self._loops.values():
            if label in labels:
                mixed = self.builder.value(f"mul i64 {mixed}, 1000003")
                count = self.builder.value(f"load i64, ptr {counter}")
                mixed = self.builder.value(f"add i64 {mixed}, {count}")
        return ir.Operand("i64", mixed)
