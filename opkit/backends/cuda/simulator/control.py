"""A function's control flow: its loops, and which blocks depend on a branch."""

from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.core.locks import cached_property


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
