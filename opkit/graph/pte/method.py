"""One method of an ExecuTorch program, as its file has it: a table of values, and instructions.

An instruction refers to values by their index in the table, and so does a list.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opkit.core.dtypes import DType, tensor_dtype

# PyTorch's numbers for its dtypes, which kernel keys use too.
_NAMES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
DTYPES = {n: tensor_dtype(name) for n, name in [*enumerate(_NAMES), (11, "bool"), (15, "bfloat16")]}
# Those that opkit lacks, with the bytes of an element.
FOREIGN_DTYPES = {
    12: ("qint8", 1),
    13: ("quint8", 1),
    14: ("qint32", 4),
    16: ("quint4x2", 1),
    17: ("quint2x4", 1),
    22: ("bits16", 2),
    23: ("float8_e5m2", 1),
    24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1),
    26: ("float8_e4m3fnuz", 1),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
    8: ("complex32", 4),
    9: ("complex64", 8),
    10: ("complex128", 16),
}


class Place(NamedTuple):
    """Where the memory plan puts a tensor. Arenas are numbered from 1."""

    arena: int
    offset: int


@dataclass(frozen=True)
class TensorSpec:
    """A constant has `data`, and an intermediate a `place`. A buffer may have both."""

    scalar_type: int
    sizes: tuple[int, ...]  # the upper bounds, if it is dynamic
    dim_order: tuple[int, ...]  # its axes as they lie in memory, outermost first
    is_dynamic: bool
    place: Place | None
    data: memoryview | None
    name: str  # in the module. Most tensors have none
    is_external: bool  # its data is in a .ptd file, under its name

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(self.scalar_type)

    @property
    def nbytes(self) -> int:
        itemsize = self.dtype.itemsize if self.dtype else FOREIGN_DTYPES[self.scalar_type][1]
        return math.prod(self.sizes) * itemsize

    @property
    def is_constant(self) -> bool:
        return self.place is None and (self.data is not None or self.is_external)

    def __str__(self) -> str:
        dtype = self.dtype or FOREIGN_DTYPES[self.scalar_type][0]
        return f"{'at most ' * self.is_dynamic}{dtype}{list(self.sizes)}"


class Indices(NamedTuple):
    """A list of ints or of tensors, each of which is a value of its own. None is no tensor."""

    items: tuple[int | None, ...]


EValue: TypeAlias = bool | int | float | str | list[float] | TensorSpec | Indices | None


class KernelCall(NamedTuple):
    """`args` has every argument of the schema, `out` included, and then the result."""

    operator: str  # such as "aten::add.out"
    args: tuple[int, ...]


class DelegateCall(NamedTuple):
    """A part of the model that a backend has compiled. `args` has its inputs, then its outputs."""

    backend: str
    args: tuple[int, ...]


class Move(NamedTuple):
    source: int
    target: int


class JumpIfFalse(NamedTuple):
    test: int
    destination: int


class Free(NamedTuple):
    value: int


Instruction: TypeAlias = KernelCall | DelegateCall | Move | JumpIfFalse | Free


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[EValue, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    arenas: tuple[int, ...]  # the bytes of each. There is no arena 0

    def flattened(self, *indices: int) -> list[int]:
        """The values, with each list's items in its place."""
        values = [(index, self.values[index]) for index in indices]
        lists = [value.items if isinstance(value, Indices) else (i,) for i, value in values]
        return [item for items in lists for item in items if item is not None]

    def tensors(self, *indices: int) -> dict[int, TensorSpec]:
        """The tensors among the values, and in their lists."""
        found = {index: self.values[index] for index in self.flattened(*indices)}
        return {index: value for index, value in found.items() if isinstance(value, TensorSpec)}

    def kernel_keys(self) -> dict[str, tuple[str, ...]]:
        """Each operator, with the distinct keys of its calls."""
        keys: dict[str, dict[str, None]] = {}
        for call in self.instructions:
            if isinstance(call, KernelCall):
                keys.setdefault(call.operator, {})[self._kernel_key(call)] = None
        return {operator: tuple(found) for operator, found in sorted(keys.items())}

    def _kernel_key(self, call: KernelCall) -> str:
        """The dtype and dim order of each tensor. The first of a list stands for the list."""
        firsts = (spec for arg in call.args for spec in [*self.tensors(arg).values()][:1])
        parts = [f"{spec.scalar_type};{','.join(map(str, spec.dim_order))}" for spec in firsts]
        return f"v1/{'|'.join(parts)}" if parts else "v1"
