"""Writing the instructions of the instrumented kernel, and its calls of the runtime's hooks."""

import contextlib
import re
from collections.abc import Iterator

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources


class Builder:
    """Each call of a hook gets a number, its site, by which the runtime names it in a fault."""

    def __init__(self) -> None:
        self.place = ir.Place(sources.FILE, 0, 1)  # of the instruction that is being rewritten
        self.places = [self.place]  # of each site. Site 0 is none
        self.hooks: list[str] = []
        self.rows: list[str] = []
        self._block = ""
        self._ends: dict[str, str] = {}  # `when` cuts a block in pieces: the last of each
        self._serial = 0

    def start_block(self, label: str) -> None:
        self._block = label
        self._start_piece(label)

    def _start_piece(self, label: str) -> None:
        self._ends[self._block] = label
        self.rows.append(f"{label}:")

    def fresh(self) -> str:
        """A name that nothing has yet."""
        self._serial += 1
        return f"%opkit.{self._serial}"

    def do(self, instruction: str) -> None:
        self.rows.append(instruction)

    def value(self, instruction: str) -> str:
        """Write an instruction, and give its result's name."""
        name = self.fresh()
        self.rows.append(f"{name} = {instruction}")
        return name

    def site(self) -> int:
        self.places.append(self.place)
        return len(self.places) - 1

    def hook(self, result: str, name: str, *arguments: object) -> str:
        """Call at a new site, through a table that the worker fills in."""
        if name not in self.hooks:
            self.hooks.append(name)
        slot = f"getelementptr (ptr, ptr @opkit_hooks, i32 {self.hooks.index(name)})"
        listed = ", ".join(map(str, [f"i32 {self.site()}", *arguments]))
        call = f"call {result} {self.value(f'load ptr, ptr {slot}')}({listed})"
        if result != "void":
            return self.value(call)
        self.do(call)
        return ""

    @contextlib.contextmanager
    def when(self, operand: ir.Operand) -> Iterator[None]:
        """What is written inside runs only if `operand` is not zero, which should be rare."""
        test, label = self.value(f"icmp ne {operand}, 0"), self.fresh()[1:]
        self.do(f"br i1 {test}, label %{label}.rare, label %{label}.on, !prof !0")
        self._start_piece(f"{label}.rare")
        yield
        self.do(f"br label %{label}.on")
        self._start_piece(f"{label}.on")

    def finish(self) -> list[str]:
        """The function's rows. A phi names the piece of a block that now holds its branch."""
        rows, ends, self.rows, self._ends = self.rows, self._ends, [], {}
        return [
            re.sub(r", %([\w.$-]+) \]", lambda m: f", %{ends.get(m[1], m[1])} ]", row)
            if " = phi " in row
            else row
            for row in rows
        ]
