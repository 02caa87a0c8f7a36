"""Writing the instrumented kernel's LLVM IR: instructions, calls of hooks, and stack frames."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources

# LocalHeader in runtime/addresses.h, and the pointer that leads to it.
_HEADER_BYTES, _MAGIC = 16, 0x2C5A3B
_TAG, _HEADER_SHIFT = -(1 << 63) + (1 << 39), 36


class Builder:
    """Each call of a hook gets a number, its site, by which the runtime names it in a fault."""

    viewer = "null"  # the function that finds the region of a host's address, if one is needed

    def __init__(self) -> None:
        self.place = ir.Place(sources.FILE, 0, 1)  # of the instruction that is being rewritten
        self.places = [self.place]  # of each site. Site 0 means no site
        self.hooks: list[str] = []
        self.rows: list[str] = []
        self._block = ""
        self._ends: dict[str, str] = {}  # `when` cuts a block in pieces: the last of each
        self._serial = 0

    def start_block(self, label: str) -> None:
        self._block = label
        self.start_piece(label)

    def start_piece(self, label: str) -> None:
        self._ends[self._block] = label
        self.rows.append(f"{label}:")

    def fresh(self) -> str:
        """A name that nothing has yet."""
        self._serial += 1
        return f"%opkit.{self._serial}"

    def do(self, instruction: str) -> None:
        self.rows.append(instruction)

    def value(self, instruction: str) -> str:
        """Write an instruction, and return its result's name."""
        name = self.fresh()
        self.rows.append(f"{name} = {instruction}")
        return name

    @property
    def next_site(self) -> int:
        return len(self.places)

    def site(self) -> int:
        self.places.append(self.place)
        return len(self.places) - 1

    def exported(self, name: str) -> str:
        """The address of the runtime's `opkit_<name>`, from a table that the worker fills in."""
        if name not in self.hooks:
            self.hooks.append(name)
        slot = f"getelementptr (ptr, ptr @opkit_hooks, i32 {self.hooks.index(name)})"
        return self.value(f"load ptr, ptr {slot}")

    def hook(self, result: str, name: str, *arguments: object) -> str:
        """Call the runtime, at a new site."""
        listed = ", ".join(map(str, [f"i32 {self.site()}", *arguments]))
        call = f"call {result} {self.exported(name)}({listed})"
        if result != "void":
            return self.value(call)
        self.do(call)
        return ""

    @contextlib.contextmanager
    def when(self, operand: ir.Operand) -> Iterator[None]:
        """What is written inside runs only if `operand` is not zero, which should be rare."""
        test, label = self.value(f"icmp ne {operand}, 0"), self.fresh()[1:]
        self.do(f"br i1 {test}, label %{label}.rare, label %{label}.on, !prof !0")
        self.start_piece(f"{label}.rare")
        yield
        self.do(f"br label %{label}.on")
        self.start_piece(f"{label}.on")

    @property
    def piece(self) -> str:
        """The label under which rows are being written, as a phi names it."""
        return self._ends[self._block]

    def finish(self) -> list[str]:
        """The function's rows. A phi names the piece of a block that now holds its branch."""
        rows, ends, self.rows, self._ends = self.rows, self._ends, [], {}
        return [
            re.sub(r", %([\w.$-]+) \]", lambda m: f", %{ends.get(m[1], m[1])} ]", row)
            if " = phi " in row
            else row
            for row in rows
        ]


class Fork:
    """Two ways to do one thing. Write the usual one, `otherwise`, the rare one, and `join`."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self._label = builder, builder.fresh()[1:]
        self._ends: list[str] = []

    def require(self, test: str) -> None:
        """Leave the usual way for the rare one, unless `test` holds."""
        on = self.builder.fresh()
        self.builder.do(f"br i1 {test}, label {on}, label %{self._label}.rare, !prof !1")
        self.builder.start_piece(on[1:])

    def otherwise(self) -> None:
        self._go_on("rare")

    def join(self) -> None:
        self._go_on("on")

    def either(self, kind: str, usual: str, rare: str) -> str:
        """Straight after `join`, the value of the way that was taken."""
        first, second = self._ends
        return self.builder.value(f"phi {kind} [ {usual}, %{first} ], [ {rare}, %{second} ]")

    def _go_on(self, piece: str) -> None:
        self._ends.append(self.builder.piece)
        self.builder.do(f"br label %{self._label}.on")
        self.builder.start_piece(f"{self._label}.{piece}")


class Array(NamedTuple):
    """An argument or a variable, as far as a message needs it."""

    name: str
    shape: list[int]
    itemsize: int


class Local(NamedTuple):
    name: str
    type: str
    size: int
    site: int
    has_shadow: bool


class Slot(NamedTuple):
    """A place in a local variable that is known before the kernel runs."""

    local: Local
    offset: int


class Element(NamedTuple):
    """A place in a local variable that the kernel computes. The last two are names of values."""

    local: Local
    offset: str
    is_valid: str

    def address(self, part: str) -> str:
        """The instruction that finds its "data" or its "shadow"."""
        return f"getelementptr i8, ptr {self.local.name}.opkit.{part}, i64 {self.offset}"


class Frame:
    """A function's local variables, their shadows, and the pointers to them.

    An access to a slot or a valid element goes straight to memory. Any other passes a pointer to
    the runtime. That pointer names a header in front of the variable, so its bounds hold wherever
    it is passed.
    """

    def __init__(self, module: ir.Module, builder: Builder) -> None:
        self.module, self.builder = module, builder
        self.locals: list[Local] = []
        self._slots: dict[str, Slot] = {}
        self._indexed: dict[str, Local] = {}  # the variable of each pointer with a computed index
        self._entry: list[str] = []
        self._parts: dict[str, str] = {}

    def declare(self, name: str, kind: str, has_shadow: bool) -> None:
        local = Local(name, kind, self.module.size(kind), self.builder.site(), has_shadow)
        self.locals.append(local)
        self._slots[name] = Slot(local, 0)

    def locate(self, address: ir.Instruction) -> None:
        """Note the slot that a `getelementptr` gives, if it gives one."""
        base, *indices = (operand.value for operand in address.operands)
        if base in self._slots and all(index.isdigit() for index in indices):
            local, offset = self._slots[base]
            kind = f"[0 x {address.type}]"
            for index in indices:
                kind, step = self.module.member(kind, int(index))
                offset += step
            self._slots[address.name] = Slot(local, offset)
        elif base in self._slots:
            self._indexed[address.name] = self._slots[base].local
        elif base in self._indexed:
            self._indexed[address.name] = self._indexed[base]

    def element(self, pointer: ir.Operand, size: int) -> Element | None:
        """For an access such as `a[i]`, write the test of its bounds and its alignment."""
        local, value = self._indexed.get(pointer.value), self.builder.value
        if local is None or size > local.size:
            return None
        start = value(f"ptrtoint ptr {local.name}.opkit.pointer to i64")
        offset = value(f"sub i64 {value(f'ptrtoint {pointer} to i64')}, {start}")
        is_inside = value(f"icmp ule i64 {offset}, {local.size - size}")
        excess = value(f"and i64 {offset}, {min(pointer.align, 16) - 1}")
        is_valid = value(f"and i1 {is_inside}, {value(f'icmp eq i64 {excess}, 0')}")
        return Element(local, offset, is_valid)

    def is_slot(self, name: str) -> bool:
        return name in self._slots

    def slot(self, pointer: ir.Operand, size: int) -> Slot | None:
        """None if the access needs the runtime's checks."""
        slot = self._slots.get(pointer.value)
        if slot is None or slot.offset + size > slot.local.size or slot.offset % pointer.align:
            return None
        return slot

    def data(self, slot: Slot) -> str:
        return self._part(f"{slot.local.name}.opkit.data", slot.offset)

    def shadow(self, slot: Slot) -> str:
        return self._part(f"{slot.local.name}.opkit.shadow", slot.offset)

    def _part(self, base: str, offset: int) -> str:
        if offset:
            self._parts[f"{base}.{offset}"] = f"getelementptr i8, ptr {base}, i64 {offset}"
        return f"{base}.{offset}" if offset else base

    def spare(self, kind: str, start: str = "") -> str:
        """Room for the instrumented code's own use."""
        name = self.builder.fresh()
        self._entry.append(f"{name} = alloca {kind}, align 16")
        if start:
            self._entry.append(f"store {kind} {start}, ptr {name}")
        return name

    def entry(self, body: list[str]) -> list[str]:
        """The rows that go before `body`. LLVM keeps a variable with no header in registers."""
        named = set(re.findall(ir.LOCAL, "\n".join(body)))
        pointers = {name: slot for name, slot in self._slots.items() if name in named}
        escaped = {slot.local for slot in pointers.values()}
        rows = list(self._entry)
        for local in self.locals:
            rows += _with_header(local) if local in escaped else _bare(local)
            if local.has_shadow:
                arguments = f"ptr {local.name}.opkit.shadow, i8 0, i64 {local.size}, i1 false"
                rows.append(f"call void @llvm.memset.p0.i64({arguments})")
        for name, (local, offset) in pointers.items():
            rows.append(f"{name} = getelementptr i8, ptr {local.name}.opkit.pointer, i64 {offset}")
        return rows + [f"{name} = {text}" for name, text in self._parts.items()]

    def array(self, local: Local) -> Array:
        shape, item = ir.array_shape(local.type)
        name = re.sub(r"^(retval|(agg|ref)\.tmp).*", "a temporary", local.name[1:])
        return Array(ir.source_name(name), shape, max(self.module.size(item), 1))


def _bare(local: Local) -> list[str]:
    parts = ("data", "shadow") if local.has_shadow else ("data",)
    return [f"{local.name}.opkit.{part} = alloca [{local.size} x i8], align 16" for part in parts]


def _with_header(local: Local) -> list[str]:
    name, size = f"{local.name}.opkit", local.size
    header = size | local.site << 24 | local.has_shadow << 40 | _MAGIC << 41
    return [
        f"{name}.header = alloca [{_HEADER_BYTES + size * (1 + local.has_shadow)} x i8], align 16",
        f"store i64 {header}, ptr {name}.header",
        f"{name}.data = getelementptr i8, ptr {name}.header, i64 {_HEADER_BYTES}",
        f"{name}.shadow = getelementptr i8, ptr {name}.data, i64 {size}",
        f"{name}.address = ptrtoint ptr {name}.header to i64",
        f"{name}.shifted = shl i64 {name}.address, {_HEADER_SHIFT}",
        f"{name}.tagged = or i64 {name}.shifted, {_TAG}",
        f"{name}.pointer = inttoptr i64 {name}.tagged to ptr",
    ]
