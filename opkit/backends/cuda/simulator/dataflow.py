"""Where a kernel's values can flow, worked out before it runs.

It answers two questions. Which values may be undefined? Only those need a shadow (shadows.py).
And which loads give an atomicCAS the value that it expects? Those may race with atomics.
The order of instructions is ignored, and pointers that may be equal share a target (Steensgaard's
method), so an answer can be too large.
"""

from collections import defaultdict
from collections.abc import Iterable

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda.simulator.control_flow import ARITHMETIC, ControlFlow

_PURE = (*ARITHMETIC, "@opkit_observed")
_UNDEFINED = "undefined"  # the node that every undefined value comes from
_INTEGERS = "integers"  # the node of all pointers that pass through an integer
_BY_POINTER = "*"  # stands for every function that is called through a pointer
_SWAP_BITS = 24  # Manner in runtime/memory.h has room for so many


def is_pure(instruction: ir.Instruction) -> bool:
    """Whether it computes its result from its operands, and does nothing else."""
    if instruction.operation == "call":
        return bool(instruction.name) and instruction.callee.startswith(_PURE)
    return bool(instruction.name) and instruction.operation not in ("alloca", "load")


def written_through(instruction: ir.Instruction) -> ir.Operand | None:
    """The pointer of a store, a copy or a fill."""
    if instruction.operation == "store":
        return instruction.operands[1]
    return instruction.operands[0] if instruction.is_copy or instruction.is_fill else None


class DataFlow:
    """A graph with a node for each value, and one for each set of variables that may alias.

    The last of `functions` is the kernel.
    """

    def __init__(self, module: ir.Module, functions: dict[str, ir.Code]) -> None:
        self.module, self.functions = module, functions
        self.control = {symbol: ControlFlow(code) for symbol, code in functions.items()}
        self._merged: dict[str, str] = {}
        self._targets: dict[str, str] = {}
        self._moves: list[tuple[str, str]] = []  # from a value to one that is computed from it
        self._steers: list[tuple[str, str]] = []  # from an address or a condition
        self._variables: set[str] = set()
        self._copies: list[tuple[str, str]] = []
        self._expected: dict[str, str] = {}  # by the result of each atomicCAS
        self._by_pointer = self._taken_addresses()
        for symbol, code in functions.items():
            for i, parameter in enumerate(code.parameters):
                self._pass(f"{self._role(symbol)} {i}", self._node(symbol, parameter), parameter)
            for instruction in code.instructions:
                self._add(symbol, instruction)
        self._shared = {
            self._target(self._node("", ir.Operand("ptr", symbol)))
            for symbol, variable in module.variables.items()
            if variable.space == "shared"
        }
        self._add_holes()
        self._undefined = self._spread()
        self._swaps = self._guesses()

    def may_be_undefined(self, symbol: str, value: ir.Operand) -> bool:
        return self._node(symbol, value) in self._undefined

    def may_point_at_undefined(self, symbol: str, pointer: ir.Operand) -> bool:
        return self._target(self._node(symbol, pointer)) in self._undefined

    def may_point_at_shared(self, symbol: str, pointer: ir.Operand) -> bool:
        return self._target(self._node(symbol, pointer)) in self._shared

    def may_pass_undefined(self, callee: str, index: int | str, is_struct: bool = False) -> bool:
        """As the argument `index`, or as the "result". Caller and callee get the same answer."""
        node = f"{self._role(callee)} {index}"
        return (self._target(node) if is_struct else node) in self._undefined

    def swaps(self, symbol: str, instruction: ir.Instruction) -> int:
        """For an atomicCAS, its own bit. For a load, the bit of each atomicCAS that it feeds."""
        return self._swaps.get(self._node(symbol, instruction.result), 0)

    def _taken_addresses(self) -> set[str]:
        texts = [variable.value for variable in self.module.variables.values()]
        for code in self.functions.values():
            texts += [operand.value for each in code.instructions for operand in each.operands]
        return set(ir.GLOBAL.findall(" ".join(texts))) & self.functions.keys()

    def _role(self, callee: str) -> str:
        return _BY_POINTER if callee in self._by_pointer or callee[0] == "%" else callee

    def _node(self, symbol: str, operand: ir.Operand) -> str:
        if operand.value.startswith("%"):
            return symbol + operand.value
        if not (found := ir.GLOBAL.search(operand.value)):
            return ""
        variable = self.module.variables.get(found[0])
        return "extern __shared__" if variable and not variable.value else found[0]

    def _find(self, node: str) -> str:
        while node in self._merged:
            parent = self._merged[node]
            self._merged[node] = self._merged.get(parent, parent)  # shorter for the next search
            node = parent
        return node

    def _target(self, node: str) -> str:
        """The memory that a pointer points at, or that the pointers in some memory do."""
        node = self._find(node)
        return self._find(self._targets.setdefault(node, f"*{len(self._targets)}"))

    def _alias(self, first: str, second: str) -> None:
        """Both may hold the same pointer."""
        pending = [(self._target(first), self._target(second))] if first and second else []
        while pending:
            kept, gone = map(self._find, pending.pop())
            if kept != gone:
                self._merged[gone] = kept
                if gone in self._targets:
                    inner = self._targets[gone]
                    pending.append((self._targets.setdefault(kept, inner), inner))

    def _move(self, source: str, target: str, kind: str) -> None:
        self._moves.append((source, target))
        if kind == "ptr" or kind[0] in "%{[":
            self._alias(source, target)

    def _copy(self, source: str, target: str) -> None:
        self._move(self._target(source), self._target(target), "ptr")
        self._steers.append((source, self._target(target)))

    def _pass(self, source: str, target: str, operand: ir.Operand) -> None:
        if operand.copied:
            self._copy(source, target)
        else:
            self._move(source, target, operand.type)

    def _add(self, symbol: str, instruction: ir.Instruction) -> None:
        operation, result = instruction.operation, symbol + instruction.name
        nodes = [self._node(symbol, each) for each in instruction.operands]
        if instruction.declares and (variable := written_through(instruction)):
            self._steers.append((_UNDEFINED, self._target(self._node(symbol, variable))))
        elif operation == "alloca":
            self._variables.add(result)
        elif operation == "load":
            self._move(self._target(nodes[0]), result, instruction.type)
            self._steers.append((nodes[0], result))
        elif operation == "store":
            self._move(nodes[0], self._target(nodes[1]), instruction.operands[0].type)
        elif operation == "ret" and nodes:
            self._move(nodes[0], f"{self._role(symbol)} result", instruction.operands[0].type)
        elif is_pure(instruction):
            for node, operand in zip(nodes, instruction.operands, strict=True):
                self._move(node, result, "i1" if instruction.type == "i1" else operand.type)
            if operation in ("ptrtoint", "inttoptr"):
                self._alias(result, _INTEGERS)
        elif operation == "call":
            self._add_call(symbol, instruction, nodes)

    def _add_call(self, symbol: str, call: ir.Instruction, nodes: list[str]) -> None:
        callee, result = call.callee, symbol + call.name
        if call.is_copy or callee == "@opkit_copy":
            self._copy(nodes[1], nodes[0])
            self._copies.append((nodes[1], nodes[0]))
        elif callee == "@opkit_shuffle":
            self._moves.append((nodes[1], result))
            self._steers.append((_UNDEFINED, result))
        elif callee == "@opkit_atomic_swap":
            self._expected[result] = nodes[-1]
        elif callee in self.functions or callee.startswith("%"):
            for i, (node, operand) in enumerate(zip(nodes, call.operands, strict=True)):
                self._pass(node, f"{self._role(callee)} {i}", operand)
            if call.name:
                self._move(f"{self._role(callee)} result", result, call.type)

    def _add_holes(self) -> None:
        """A struct in shared or global memory may be partly written; see runtime/memory.h."""
        kernel, code = list(self.functions.items())[-1]
        tensors = {self._target(self._node(kernel, p)) for p in code.parameters if not p.copied}
        for source, target in self._copies:
            if self._target(source) in self._shared | tensors:
                self._steers.append((_UNDEFINED, self._target(target)))

    def _reach(self, start: str, edges: Iterable[tuple[str, str]]) -> set[str]:
        successors = defaultdict(list)
        for source, target in edges:
            successors[self._find(source)].append(self._find(target))
        found, pending = {""}, [start]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += successors[node]
        return found - {""}

    def _spread(self) -> set[str]:
        """What is computed from an undefined value, or assigned in a branch that tests one."""
        branches = {
            (symbol, label): self._node(symbol, block[-1].operands[0])
            for symbol, code in self.functions.items()
            for label, block in code.blocks.items()
            if block[-1].operation == "br" and block[-1].operands
        }
        while True:
            found = self._reach(_UNDEFINED, self._moves + self._steers)
            if not (new := [branch for branch, test in branches.items() if test in found]):
                return found
            for branch in new:
                del branches[branch]
                self._steers += [(_UNDEFINED, node) for node in self._assigned(*branch)]

    def _assigned(self, symbol: str, label: str) -> list[str]:
        blocks, arms = self.functions[symbol].blocks, self.control[symbol].arms(label)
        if arms is None:
            return []
        nodes = [symbol + each.name for each in blocks[arms.join] if each.operation == "phi"]
        for each in (each for block in arms.true | arms.false for each in blocks[block]):
            if pointer := written_through(each):
                pointers = [pointer]
            else:
                pointers = [p for p in each.operands if each.callee and p.type == "ptr"]
            nodes += [self._target(self._node(symbol, pointer)) for pointer in pointers]
        return nodes

    def _guesses(self) -> dict[str, int]:
        """Walk back from each atomicCAS, through values and local variables only."""
        local = {self._target(each) for each in self._variables}
        backwards = [
            (target, source)
            for source, target in self._moves
            if self._expected and (not source.startswith("*") or self._find(source) in local)
        ]
        found: dict[str, int] = defaultdict(int)
        bits = {swap: 1 << i % _SWAP_BITS for i, swap in enumerate(self._expected)}
        for swap, expected in self._expected.items():
            for node in self._reach(expected, backwards):
                found[node] |= bits[swap]
        return found | bits
