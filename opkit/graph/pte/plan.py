"""The memory plan that a file holds. It has only offsets: the instructions give the lifetimes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

from opkit.graph.compiler.memory import Block, MemoryPlan
from opkit.graph.pte.method import (
    DelegateCall,
    Instruction,
    JumpIfFalse,
    KernelCall,
    Method,
    Move,
    Place,
    TensorSpec,
)


@dataclass(frozen=True, repr=False)
class FilePlan(MemoryPlan):
    """A step is an instruction. If there are several `arenas`, each lies above the one before."""

    arenas: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """What the file asks the runtime for, padding included."""
        return sum(self.arenas)


@dataclass(eq=False)
class _Lifetime:
    name: str
    place: Place
    nbytes: int
    first: int
    last: int


def file_plan(
    method: Method,
    names: Mapping[int, str],
    made: Mapping[int, Collection[int]],
    state: Collection[int],
) -> FilePlan:
    """`names` has the graph's name for a value, and `made` the values that each step makes."""
    count = len(method.instructions)
    lifetimes = _Lifetimes(method, names)
    lifetimes.begin(method.tensors(*method.inputs, *state), 0)
    for step, instruction in enumerate(method.instructions):
        match instruction:
            case KernelCall(args=args) | DelegateCall(args=args):
                results = method.tensors(*made.get(step, ()))
                lifetimes.use([i for i in method.tensors(*args) if i not in results], step)
                lifetimes.begin(results, step)
            case Move(source, target):
                lifetimes.use([source], step)
                lifetimes.moved[target] = lifetimes.of(source)  # of two branches, the later stays
            case JumpIfFalse(test, destination):
                lifetimes.use([test], step)
                if destination <= step:
                    lifetimes.repeat(destination, step)
    lifetimes.use([*method.outputs, *state], count - 1)

    starts, change, blocks = [0, *accumulate(method.arenas)], [0] * (count + 1), []
    for each in lifetimes.all if count else ():
        offset = starts[each.place.arena] + each.place.offset
        blocks.append(Block((each.name,), offset, each.nbytes, each.first, each.last))
        change[each.first] += each.nbytes
        change[each.last + 1] -= each.nbytes
    steps = tuple(map(_step_name, method.instructions))
    return FilePlan(tuple(blocks), steps, tuple(accumulate(change[:-1])), method.arenas[1:])


class _Lifetimes:
    """A use of a tensor prolongs what was last made at its place, so a view prolongs its base."""

    def __init__(self, method: Method, names: Mapping[int, str]) -> None:
        self._method, self._names = method, names
        self._latest: dict[Place, _Lifetime] = {}
        self.all: list[_Lifetime] = []
        self.moved: dict[int, _Lifetime | None] = {}  # a move copies a pointer, and no elements

    def begin(self, tensors: Mapping[int, TensorSpec], step: int) -> None:
        for index, spec in tensors.items():
            if spec.place and spec.nbytes:
                self.all.append(_Lifetime(self._names[index], spec.place, spec.nbytes, step, step))
                self._latest[spec.place] = self.all[-1]

    def of(self, index: int) -> _Lifetime | None:
        spec = self._method.values[index]
        if index in self.moved or not isinstance(spec, TensorSpec) or not spec.nbytes:
            return self.moved.get(index)
        return self._latest.get(spec.place) if spec.place else None

    def use(self, indices: Collection[int], step: int) -> None:
        for index in indices:
            if lifetime := self.of(index):
                lifetime.last = step

    def repeat(self, first: int, last: int) -> None:
        """What a loop reads from before it, it needs in every round."""
        for lifetime in self._latest.values():
            if lifetime.first < first <= lifetime.last:
                lifetime.last = last


def _step_name(instruction: Instruction) -> str:
    if isinstance(instruction, KernelCall):
        return instruction.operator
    if isinstance(instruction, DelegateCall):
        return f"delegate {instruction.backend}"
    return "jump" if isinstance(instruction, JumpIfFalse) else type(instruction).__name__.lower()
