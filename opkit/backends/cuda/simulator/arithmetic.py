"""Where C++ leaves a result undefined and processors differ, do as a GPU does."""

from opkit.backends.cuda.simulator.builder import Builder
from opkit.backends.llvm_ir import Instruction, Operand


def divide(builder: Builder, instruction: Instruction, shadow: Operand) -> str:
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


def shift(builder: Builder, instruction: Instruction) -> str:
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


def to_integer(builder: Builder, instruction: Instruction) -> str:
    """PTX's `cvt` saturates. NaN becomes 0, or just the top bit if either type has 64 bits."""
    (value,), kind = instruction.operands, instruction.type
    bits = max(int(kind[1:]), 32)  # narrower ones are cut from an int
    operation, _, _, source = instruction.callee.removeprefix("@llvm.").split(".")
    result = builder.value(f"call i{bits} @llvm.{operation}.sat.i{bits}.{source}({value})")
    if bits == 64 or (bits == 32 and source == "f64"):
        is_nan = builder.value(f"fcmp uno {value}, 0.0")
        result = builder.value(f"select i1 {is_nan}, i{bits} {-(1 << bits - 1)}, i{bits} {result}")
    return f"{'bitcast' if kind == f'i{bits}' else 'trunc'} i{bits} {result} to {kind}"
