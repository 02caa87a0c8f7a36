"""Reading `.pte` and `.ptd` files. Every index, offset and size is checked here, once.

Each file is a flatbuffer, and then *segments* of raw bytes. A header after the flatbuffer's first
eight bytes says where those begin. The field numbers are those of ExecuTorch's `program.fbs` and
`flat_tensor.fbs`.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opkit.core.errors import ArgumentError, GraphError, UnsupportedError, did_you_mean
from opkit.graph.pte.flatbuffer import Damaged, Flatbuffer, Table, part
from opkit.graph.pte.method import (
    DTYPES,
    FOREIGN_DTYPES,
    DelegateCall,
    EValue,
    Free,
    Indices,
    Instruction,
    JumpIfFalse,
    KernelCall,
    Method,
    Move,
    Place,
    TensorSpec,
)

T = TypeVar("T")

_MOST_AXES = 16  # ExecuTorch's own limit
_MOST_BYTES = 2**48  # of a tensor or an arena: more than an address can reach


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise GraphError(f"{path} is damaged: {damage}.\nCopy or export it again.") from None


def _read(path: Path, identifier: bytes, kind: str) -> memoryview:
    try:
        with path.open("rb") as file:
            found = file.read(8)[4:]
            if found == identifier:
                file.seek(0)
                return memoryview(file.read())
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}.") from None
    if found[:2] == identifier[:2] and found[2:].isdigit():
        raise UnsupportedError(
            f"{path} has format {found.decode()}, but opkit reads {identifier.decode()}.\n"
            "Export it with ExecuTorch 1."
        )
    raise GraphError(f"{path} is not {kind}: bytes 4 to 7 are not {identifier.decode()!r}.")


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise Damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _segments(data: memoryview, base: int, tables: Iterator[Table]) -> list[memoryview]:
    extents = [(base + each.number(0, "Q"), each.number(1, "Q")) for each in tables]
    return [part(data, start if size else 0, size, "a segment") for start, size in extents]


class ProgramFile:
    """`methods` has the table of each method by its name. Only the one that is wanted is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = _read(path, b"ET12", "an ExecuTorch program")
        size, base = len(data), 0
        if bytes(data[8:12]) == b"eh00":
            size, base = struct.unpack("<QQ", part(data, 16, 16, "its header"))
        self._buffer = Flatbuffer(part(data, 0, size, "the program"))
        root = self._buffer.root
        self.methods = {table.text(0): table for table in root.tables(1)}
        self._segments = _segments(data, base, root.tables(4))
        self._constants = [table.raw(0) for table in root.tables(2)]  # as old files have them
        if (constants := root.table(5)) is not None:
            self._constants = self._subsegments(constants) or self._constants
        self._initial_states = [self._subsegments(table) for table in root.tables(6)]

    def _subsegments(self, table: Table) -> list[memoryview]:
        """For each offset, the rest of the segment. Entry 0 stands for no data."""
        offsets = table.numbers(1, "Q")
        if len(offsets) < 2:
            return []
        segment = _item(self._segments, table.number(0, "I"), "segment")
        return [segment[min(offset, len(segment)) :] for offset in offsets]

    def method(self, name: str | None) -> Method:
        """With no name, "forward" or else the only method."""
        if not self.methods:
            raise Damaged("it has no method")
        if name is None:
            name = next(iter(self.methods)) if len(self.methods) == 1 else "forward"
        if name not in self.methods:
            raise ArgumentError(
                f"{self.path} has no method {name!r}; it has {[*self.methods]}."
                f"{did_you_mean(name, self.methods)}"
            )
        table = self.methods[name]
        arenas = (0, *table.numbers(8, "q")[1:])
        if not all(0 <= nbytes < _MOST_BYTES for nbytes in arenas):
            raise Damaged("the size of an arena is impossible")
        method = Method(
            name,
            tuple(self._value(each, arenas) for each in table.tables(2)),
            table.numbers(3, "i"),
            table.numbers(4, "i"),
            tuple(_instructions(table)),
            arenas,
        )
        self._check_indices(method)
        return method

    def _value(self, holder: Table, arenas: Sequence[int]) -> EValue:
        kind, table = holder.union(0)
        match kind:
            case 1:
                return None
            case 2 | 3 | 4:
                number: float = table.number(0, "q?d"[kind - 2])
                return number
            case 5:
                return self._tensor(table, arenas)
            case 6:
                return table.text(0)
            case 7 | 10:
                return Indices(table.numbers(0, "q" if kind == 7 else "i"))
            case 8 | 9:
                return list(table.numbers(0, "d" if kind == 8 else "?"))
            case 11:
                return Indices(tuple(None if i == -1 else i for i in table.numbers(0, "i")))
        raise Damaged(f"a value is of the unknown kind {kind}")

    def _tensor(self, table: Table, arenas: Sequence[int]) -> TensorSpec:
        place, extra = None, table.table(9)
        if (allocation := table.table(6)) is not None:
            arena, low, high = (allocation.number(field, "I") for field in range(3))
            place = Place(arena, high << 32 | low)
        spec = TensorSpec(
            scalar_type=table.number(0, "b"),
            sizes=table.numbers(2, "i"),
            dim_order=table.numbers(3, "B"),
            is_dynamic=table.number(8, "b") != 0,
            place=place,
            data=None,
            name=extra.text(1) if extra else "",
            is_external=extra is not None and extra.number(2, "b") == 1,
        )
        _check_layout(spec)
        if table.number(1, "i"):
            raise Damaged("a tensor has a storage offset, which ExecuTorch does not allow")
        if place and place.offset + spec.nbytes > _item(arenas, place.arena, "arena"):
            hint = ", as it may if a length was exported with no max" if spec.is_dynamic else ""
            raise Damaged(f"a tensor of {spec} lies outside its arena{hint}")
        if spec.is_external or not (index := table.number(5, "I")):
            return spec
        buffers = self._constants
        if place:
            buffers = _item(self._initial_states, extra.number(0, "Q") if extra else 0, "segment")
        data = part(_item(buffers, index, "constant"), 0, spec.nbytes, f"a constant of {spec}")
        return replace(spec, data=data)

    def _check_indices(self, method: Method) -> None:
        values = method.values
        for index in method.flattened(*range(len(values))):
            if isinstance(_item(values, index, "value"), Indices):
                raise Damaged("a list holds a list")
        used = [*method.inputs, *method.outputs]
        for instruction in method.instructions:
            match instruction:
                case KernelCall(args=args) | DelegateCall(args=args):
                    if not args:
                        raise Damaged("a call has no arguments")
                    used += args
                case JumpIfFalse(test, destination):
                    _item(range(len(method.instructions) + 1), destination, "instruction")
                    used.append(test)
                case _:
                    used += instruction
        for index in used:
            if isinstance(value := _item(values, index, "value"), Indices | list):
                self._buffer.spend(len(value.items if isinstance(value, Indices) else value))


def _check_layout(spec: TensorSpec) -> None:
    if spec.scalar_type not in DTYPES and spec.scalar_type not in FOREIGN_DTYPES:
        raise Damaged(f"a tensor has the unknown dtype {spec.scalar_type}")
    if len(spec.sizes) > _MOST_AXES:
        raise Damaged(f"a tensor has {len(spec.sizes):,} axes")
    dense = replace(spec, sizes=tuple(size or 1 for size in spec.sizes))
    if min(spec.sizes, default=0) < 0 or dense.nbytes >= _MOST_BYTES:
        raise Damaged(f"a tensor has the sizes {list(spec.sizes)}")
    if sorted(spec.dim_order) != list(range(len(spec.sizes))):
        raise Damaged(f"a tensor of {spec} has the dim order {list(spec.dim_order[:_MOST_AXES])}")


def _instructions(method: Table) -> Iterator[Instruction]:
    """The chains run one after another, so they are joined. A jump counts within its own."""
    operators = [f"{each.text(0)}.{each.text(1)}".removesuffix(".") for each in method.tables(6)]
    backends = [each.text(0) for each in method.tables(7)]
    start = 0
    for chain in method.tables(5):
        instructions = [each.union(0) for each in chain.tables(2)]
        for kind, table in instructions:
            first = table.number(0, "i")
            match kind:
                case 1:
                    yield KernelCall(_item(operators, first, "operator"), table.numbers(1, "i"))
                case 2:
                    yield DelegateCall(_item(backends, first, "delegate"), table.numbers(1, "i"))
                case 3:
                    yield Move(first, table.number(1, "i"))
                case 4:
                    yield JumpIfFalse(first, start + table.number(1, "i"))
                case 5:
                    yield Free(first)
                case _:
                    raise Damaged(f"an instruction is of the unknown kind {kind}")
        start += len(instructions)


def with_external_data(method: Method, paths: Sequence[Path]) -> Method:
    """The method, with the data of each external tensor that one of these `.ptd` files has."""
    values = list(method.values)
    for path in paths:
        with reporting_damage(path):
            stored = dict(_named_data(path))
            for index, spec in enumerate(values):
                if isinstance(spec, TensorSpec) and spec.is_external and spec.name in stored:
                    values[index] = _with_data(spec, *stored[spec.name], path)
    return replace(method, values=tuple(values))


def _named_data(path: Path) -> Iterator[tuple[str, tuple[memoryview, Table | None]]]:
    data = _read(path, b"FT01", "a file of ExecuTorch tensors")
    magic, _, _, _, base = struct.unpack("<4sIQQQ", part(data, 8, 32, "its header"))
    if magic != b"FH01":
        raise Damaged("it has no header")
    root = Flatbuffer(data).root
    segments = _segments(data, base, root.tables(1))
    for table in root.tables(2):
        yield table.text(0), (_item(segments, table.number(1, "I"), "segment"), table.table(2))


def _with_data(spec: TensorSpec, data: memoryview, layout: Table | None, path: Path) -> TensorSpec:
    """Only the dtype and the bytes are compared, since a view of a weight has the weight's name."""
    if len(data) != spec.nbytes or (layout and layout.number(0, "b") != spec.scalar_type):
        raise GraphError(
            f"{spec.name!r} in {path} is not the {spec} that the program needs.\n"
            "Pass the .ptd file that was exported with it, as data=."
        )
    return replace(spec, data=data)
