"""Inline PTX: each `asm` statement becomes ordinary instructions and calls of the runtime's hooks.

They are checked like the rest of the kernel. A statement with anything else in it is left as it is,
and diagnostics.py refuses it if the kernel can reach it. Every register is held as 64 bits.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from opkit.backends import llvm_ir as ir

_ASM = re.compile(
    r'^ *(?:(%\S+) = )?call (?:contract )?(.+?) asm (?:\w+ )*"([^"]*)", "([^"]*)"\((.*)\)(.*)$',
    re.MULTILINE,
)
_FUNCTION = re.compile(r"^(define .*\{\n.*:\n)((?:.*\n)*?)(?=\}$)", re.MULTILINE)
_STATEMENT = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_SPECIAL = [  # Special in runtime/registers.h
    *(f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", *(f"%lanemask_{how}" for how in ("eq", "lt", "le", "gt", "ge"))),
]
# In the order of Number in runtime/matrices.h, with their bits.
_NUMBERS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "s8": 8, "u8": 8, "s32": 32}
# For each type of the factors: the accumulators' types, and the first card with each shape.
_PRODUCTS = {
    "f16": ("f16 f32", {"m16n8k8": 75, "m16n8k16": 80}),
    "bf16": ("f32", {"m16n8k8": 80, "m16n8k16": 80}),
    "tf32": ("f32", {"m16n8k4": 80, "m16n8k8": 80}),
    "f64": ("f64", {"m8n8k4": 80}),
    "s8": ("s32", {"m8n8k16": 75, "m16n8k16": 80, "m16n8k32": 80}),
}
_BITS = {"float": "i32", "double": "i64"}
_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|wt|L1::\w+|L2::\d+B))*"  # about caches, and there are none here


class Refusal(Exception):
    """Why a statement cannot be lowered. With neither detail, the instruction is not modelled."""

    def __init__(self, instruction: str, *, mistake: str = "", architecture: int = 0) -> None:
        super().__init__(instruction)
        self.instruction, self.mistake, self.architecture = instruction, mistake, architecture


def lowered(code: str, source: str, name: str) -> str:
    """A module's IR, with calls of functions in place of the PTX that the simulator models."""
    if " asm " not in code:
        return code
    architecture, names = architecture_of(code), _names()

    def function(found: re.Match[str]) -> str:
        variables: list[str] = []

        def statement(asm: re.Match[str]) -> str:
            with contextlib.suppress(Refusal):
                return _Statement(asm, architecture, names, variables).lowered()
            return asm[0]

        body = _ASM.sub(statement, found[2]) if " asm " in found[2] else found[2]
        return found[1] + "".join(variables) + body

    return _FUNCTION.sub(function, code)


def refusal(row: str, architecture: int) -> Refusal | None:
    """Why `lowered` left this row of the IR alone."""
    try:
        if asm := _ASM.match(row):
            _Statement(asm, architecture, _names(), []).lowered()
    except Refusal as reason:
        return reason
    return None


def architecture_of(code: str) -> int:
    """That of the card which a module was compiled for."""
    found = re.search(r'"target-cpu"="sm_(\d+)', code)
    return int(found[1]) if found else 0


def _names() -> Iterator[str]:
    return (f"%registers.ptx{i}" for i in itertools.count())


def _instructions(template: str) -> list[str]:
    """Without comments, and without the braces of scopes."""
    text = unquote(template.replace("%", "%25").replace("\\\\", "\\5C").replace("\\", "%"))
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", " ", re.sub(r"\$\{(\d+)(?::\w+)?\}", r"$\1", text))
    found = (re.sub(r"^[\s{}]+", "", each).strip() for each in text.split(";"))
    return [each for each in found if each]


class _Statement:
    """One `asm`. `variables` collects the `alloca`s, which belong at the top of the function."""

    def __init__(
        self, asm: re.Match[str], architecture: int, names: Iterator[str], variables: list[str]
    ) -> None:
        self.name, self.type, self.template, self.constraints, self.arguments, rest = asm.groups()
        self.architecture, self.names, self.variables = architecture, names, variables
        self.place = "".join(re.findall(r", !dbg !\d+", rest))
        self.rows: list[str] = []
        self.registers: dict[str, str] = {}
        self.predicates: set[str] = set()
        self.constants: dict[str, int] = {}
        self.opcode, self.guard = "", "true"  # of the instruction that is being lowered

    def lowered(self) -> str:
        outputs = self._take_inputs()
        for instruction in _instructions(self.template):
            self._lower(instruction)
        if self.type.startswith("{"):
            whole = "zeroinitializer"
            for i, kind in enumerate(outputs):
                part = self._from_bits(self.registers[f"${i}"], kind)
                whole = self._value(f"insertvalue {self.type} {whole}, {kind} {part}, {i}")
        elif outputs:
            part = self._from_bits(self.registers["$0"], self.type)
            whole = self._value(f"bitcast {self.type} {part} to {self.type}")
        if outputs:
            self.rows[-1] = self.rows[-1].replace(whole, self.name, 1)
        return "\n".join(self.rows)

    def _take_inputs(self) -> list[str]:
        """Returns the types of the outputs, which are numbered before the inputs."""
        if "*" in self.constraints:
            raise Refusal("with an operand in memory")
        outputs = [] if self.type == "void" else ir.split(self.type.strip("{}"))
        self.registers = {f"${i}": "0" for i in range(len(outputs))}
        constraints = self.constraints.split(",")[len(outputs) :]  # clobbers follow the inputs'
        inputs = zip(constraints, ir.split(self.arguments), strict=False)
        for i, (constraint, argument) in enumerate(inputs, len(outputs)):
            kind, value = ir.typed(argument)
            register = f"${constraint if constraint.isdigit() else i}"  # a digit stands for "+"
            self.registers[register] = self._to_bits(value, kind)
            if constraint in ("n", "i") and re.fullmatch(r"-?\d+", value):
                self.registers[register], self.constants[register] = value, int(value)
        return outputs

    def _lower(self, instruction: str) -> None:
        if not (parts := _STATEMENT.fullmatch(instruction)):
            raise Refusal(instruction.split()[0])
        is_negated, guard, self.opcode, operands = parts.groups()
        if self.opcode.startswith(".reg"):
            names = ir.split(re.sub(r"^\.\w+", "", operands))
            self.registers |= dict.fromkeys(names, "0")
            self.predicates.update(names if ".pred" in instruction else ())
            return
        self.guard = "true"
        if guard:
            test = "eq" if is_negated else "ne"
            self.guard = self._value(f"icmp {test} i64 {self._read(guard)}, 0")
        for pattern, (counts, may_be_guarded, lower) in _INSTRUCTIONS.items():
            if found := re.fullmatch(pattern, self.opcode):
                if guard and not may_be_guarded:
                    raise Refusal(f"{self.opcode} under a predicate")
                self._require(len(ir.split(operands)) in counts, "has the wrong number of operands")
                lower(self, found, *ir.split(operands))
                return
        raise Refusal(self.opcode)

    def _require(self, condition: bool, mistake: str) -> None:
        if not condition:
            raise Refusal(self.opcode, mistake=mistake)

    def _require_card(self, architecture: int) -> None:
        if self.architecture < architecture:
            raise Refusal(self.opcode, architecture=architecture)

    # Writing IR

    def _do(self, instruction: str) -> None:
        self.rows.append(f"  {instruction}{self.place}")

    def _value(self, instruction: str) -> str:
        name = next(self.names)
        self._do(f"{name} = {instruction}")
        return name

    def _cast(self, operation: str, kind: str, value: str, target: str) -> str:
        return value if kind == target else self._value(f"{operation} {kind} {value} to {target}")

    def _to_bits(self, value: str, kind: str) -> str:
        if kind == "ptr":
            return self._cast("ptrtoint", kind, value, "i64")
        bits = _BITS.get(kind, kind)
        return self._cast("zext", bits, self._cast("bitcast", kind, value, bits), "i64")

    def _from_bits(self, value: str, kind: str) -> str:
        if kind == "ptr":
            return self._cast("inttoptr", "i64", value, kind)
        bits = _BITS.get(kind, kind)
        return self._cast("bitcast", bits, self._cast("trunc", "i64", value, bits), kind)

    def _cut(self, value: str, bits: str) -> str:
        return self._to_bits(self._from_bits(value, f"i{bits}"), f"i{bits}")

    def _flag(self) -> str:
        return self._value(f"zext i1 {self.guard} to i32")

    # Operands

    def _constant(self, operand: str) -> int | None:
        if found := re.fullmatch(r"0[xXfFdD]([\da-fA-F]+)U?|(-?(?:0|[1-9]\d*))U?", operand):
            return int(found[1], 16) if found[1] else int(found[2])
        return self.constants.get(operand)

    def _read(self, operand: str) -> str:
        if operand in self.registers:
            return self.registers[operand]
        if operand in _SPECIAL:
            return self._value(f"call i64 @opkit_special(i32 {_SPECIAL.index(operand)})")
        if (constant := self._constant(operand)) is None:
            raise Refusal(f"{self.opcode} of {operand.replace('$', '%')}")
        return str(constant)

    def _write(self, register: str, value: str) -> None:
        if register not in self.registers:
            raise Refusal(f"{self.opcode} to {register.replace('$', '%')}")
        if self.guard != "true":
            old = self.registers[register]
            value = self._value(f"select i1 {self.guard}, i64 {value}, i64 {old}")
        self.registers[register] = value

    def _address(self, operand: str) -> str:
        self._require(operand[0] + operand[-1] == "[]", "needs an address in square brackets")
        base, *offsets = (self._read(each.strip()) for each in operand[1:-1].split("+"))
        for offset in offsets:
            base = self._value(f"add i64 {base}, {offset}")
        return base

    def _vector(self, operand: str, count: int) -> list[str]:
        names = ir.split(operand.strip("{}"))
        self._require(len(names) == count, f"needs {count} registers where it has {len(names)}")
        return names

    def _in_memory(self, values: list[str], bits: int) -> tuple[str, list[str]]:
        """A new array with these values, for a hook or a copy to use, and its elements."""
        array, kind = next(self.names), f"[{len(values)} x i{bits}]"
        self.variables.append(f"  {array} = alloca {kind}, align 16\n")
        elements = []
        for i, value in enumerate(values):
            elements.append(self._value(f"getelementptr {kind}, ptr {array}, i64 0, i64 {i}"))
            value = self._from_bits(value, f"i{bits}")
            self._do(f"store i{bits} {value}, ptr {elements[-1]}, align 1")
        return array, elements

    def _from_memory(self, registers: list[str], elements: list[str], bits: int) -> None:
        for register, element in zip(registers, elements, strict=True):
            value = self._value(f"load i{bits}, ptr {element}, align 1")
            self._write(register, self._to_bits(value, f"i{bits}"))

    # Instructions

    def move(self, opcode: re.Match[str], target: str, source: str) -> None:
        self._write(target, self._cut(self._read(source), min(opcode.groups(), key=int)))

    def compare(self, opcode: re.Match[str], target: str, a: str, b: str) -> None:
        how, letter, bits = opcode.groups()
        test = how if how in ("eq", "ne") else ("s" if letter == "s" else "u") + how
        a, b = (self._from_bits(self._read(each), f"i{bits}") for each in (a, b))
        self._write(target, self._to_bits(self._value(f"icmp {test} i{bits} {a}, {b}"), "i1"))

    def round_to_tf32(self, opcode: re.Match[str], target: str, source: str) -> None:
        self._require_card(80)
        bits = self._read(source)
        rounded = self._value(f"and i64 {self._value(f'add i64 {bits}, 4096')}, {2**32 - 8192}")
        magnitude = self._value(f"and i64 {bits}, {2**31 - 1}")
        is_nan = self._value(f"icmp ugt i64 {magnitude}, {0x7F800000}")
        self._write(target, self._value(f"select i1 {is_nan}, i64 {0x7FFFE000}, i64 {rounded}"))

    def convert_address(self, opcode: re.Match[str], target: str, source: str) -> None:
        value = self._read(source)
        if opcode[2] == "shared":
            hook = "to_shared" if opcode[1] else "from_shared"
            value = self._value(f"call i64 @opkit_{hook}(i64 {value})")
        self._write(target, value)

    def load_or_store(self, opcode: re.Match[str], first: str, second: str) -> None:
        """One copy between memory and an array. If the guard is false, the array is both."""
        is_load, count, bits = opcode[1] == "ld", int(opcode[3] or 1), int(opcode[4])
        registers = self._vector(first if is_load else second, count)
        address = self._address(second if is_load else first)
        if opcode[2] == "shared":
            address = self._value(
                f"call i64 @opkit_shared_operand(i64 {address}, i32 {self._flag()})"
            )
        values = ["0" if is_load else self._read(each) for each in registers]
        array, elements = self._in_memory(values, bits)
        pointer, size = self._from_bits(address, "ptr"), count * bits // 8
        if self.guard != "true":
            pointer = self._value(f"select i1 {self.guard}, ptr {pointer}, ptr {array}")
        if count == 1 and is_load:
            value = self._value(f"load i{bits}, ptr {pointer}, align {size}")
            self._write(registers[0], self._to_bits(value, f"i{bits}"))
            return
        ends = [f"ptr align {min(size, 16)} {each}" for each in (array, pointer)]
        listed = ", ".join(ends if is_load else reversed(ends))
        self._do(f"call void @llvm.memmove.p0.p0.i64({listed}, i64 {size}, i1 false)")
        if is_load:
            self._from_memory(registers, elements, bits)

    def copy(self, opcode: re.Match[str], to: str, source: str, size: str, part: str = "") -> None:
        self._require_card(80)
        sizes = (16,) if opcode[1] == "cg" else (4, 8, 16)
        self._require(self._constant(size) in sizes, f"copies {' or '.join(map(str, sizes))} bytes")
        filled = self._read(part or size)
        if part in self.predicates:
            ignores = self._value(f"icmp ne i64 {filled}, 0")  # a predicate says "copy zeros"
            filled = self._value(f"select i1 {ignores}, i64 0, i64 {self._read(size)}")
        values = self._address(to), self._address(source), self._read(size), filled
        listed = ", ".join(f"i64 {each}" for each in values)
        self._do(f"call void @opkit_cp_async({listed}, i32 {self._flag()})")

    def commit(self, opcode: re.Match[str]) -> None:
        self._require_card(80)
        self._do("call void @opkit_commit_copies()")

    def wait(self, opcode: re.Match[str], pending: str) -> None:
        self._require_card(80)
        self._require(self._constant(pending) is not None, "needs a constant")
        self._do(f"call void @opkit_wait_copies(i32 {self._constant(pending)})")

    def wait_for_all(self, opcode: re.Match[str]) -> None:
        self.commit(opcode)
        self.wait(opcode, "0")

    def load_matrices(self, opcode: re.Match[str], targets: str, address: str) -> None:
        words = self.opcode.split(".")
        count = next((int(word[1]) for word in words if word in ("x1", "x2", "x4")), 0)
        is_whole = count > 0 and {"sync", "aligned", "m8n8", "b16"} <= set(words)
        self._require(is_whole, "needs .sync, .aligned, .m8n8, .b16 and one of .x1, .x2 and .x4")
        array, elements = self._in_memory(["0"] * count, 32)
        how = f"i32 {count}, i32 {int('trans' in words)}"
        self._do(f"call void @opkit_ldmatrix(ptr {array}, i64 {self._address(address)}, {how})")
        self._from_memory(self._vector(targets, count), elements, 32)

    def multiply(self, opcode: re.Match[str], *operands: str) -> None:
        shape, types = opcode["shape"], opcode["types"].split(".")[1:]
        d, a, b, c = (each.replace("u8", "s8") for each in types)
        sums, shapes = _PRODUCTS.get(a, ("", {}))
        if shape not in shapes or a != b or not {c, d} <= set(sums.split()):
            raise Refusal(self.opcode)
        self._require_card(shapes[shape])
        m, n, k = map(int, re.findall(r"\d+", shape))
        bits, vectors = max(_NUMBERS[a], 32), []
        for operand, kind, size in zip(operands, types, (m * n, m * k, n * k, m * n), strict=True):
            vectors.append(self._vector(operand, size // 32 * _NUMBERS[kind] // bits))
        result, elements = self._in_memory(["0"] * len(vectors[0]), bits)
        inputs = [self._in_memory(list(map(self._read, each)), bits)[0] for each in vectors[1:]]
        numbers = m, n, k, *map(list(_NUMBERS).index, types), int("satfinite" in self.opcode)
        listed = [*(f"ptr {each}" for each in (result, *inputs)), *(f"i32 {i}" for i in numbers)]
        self._do(f"call void @opkit_mma({', '.join(listed)})")
        self._from_memory(vectors[0], elements, bits)


# By opcode: the numbers of operands, whether `@p` may stand before it, and what lowers it.
_INSTRUCTIONS: dict[str, tuple[tuple[int, ...], bool, Callable[..., None]]] = {
    r"mov\.[busf](16|32|64)": ((2,), True, _Statement.move),
    r"cvt\.u(32|64)\.u(32|64)": ((2,), True, _Statement.move),
    r"cvt\.rna\.tf32\.f32": ((2,), True, _Statement.round_to_tf32),
    r"setp\.(eq|ne|lt|le|gt|ge)\.([bus])(32|64)": ((3,), True, _Statement.compare),
    r"cvta(\.to)?\.(shared|global)(?:::cta)?\.u64": ((2,), True, _Statement.convert_address),
    rf"(ld|st)(?:\.(shared|global)(?:::cta)?)?{_HINTS}(?:\.v([24]))?\.[buf](32|64)": (
        (2,),
        True,
        _Statement.load_or_store,
    ),
    r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?": ((3, 4), True, _Statement.copy),
    r"cp\.async\.commit_group": ((0,), False, _Statement.commit),
    r"cp\.async\.wait_group": ((1,), False, _Statement.wait),
    r"cp\.async\.wait_all": ((0,), False, _Statement.wait_for_all),
    r"ldmatrix(?:\.(?:sync|aligned|m8n8|x[124]|trans|shared(?:::cta)?|b16))+": (
        (2,),
        False,
        _Statement.load_matrices,
    ),
    r"mma\.sync\.aligned\.(?P<shape>m\d+n\d+k\d+)\.row\.col(?:\.satfinite)?"
    r"(?P<types>(?:\.\w+\d){4})(?:\.satfinite)?": ((4,), False, _Statement.multiply),
}
