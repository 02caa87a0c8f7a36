"""The runtime: it runs a segment's launches over an arena.

A frame holds the tensors and the job records of one call, like ONNX Runtime's execution frame. Each
call under way has a frame and an arena to itself, so several threads can run one program. New sizes
only change some numbers in the records, and neighbouring launches are issued by one native call.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opkit.backends.cpu import threads
from opkit.backends.launch import Operand, Schedule, word
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device, address_of
from opkit.core.dims import Dim, SymDim
from opkit.core.dtypes import Array
from opkit.core.errors import OpkitError
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor, new_tensor
from opkit.graph.compiler.formulas import Evaluation, Formulas, Term
from opkit.graph.compiler.memory import ALIGNMENT, Layout
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.execution import default_dispatch_state, needs_dispatcher
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import Node, Value, has_symbols, substituted
from opkit.kernels.libraries import kernel_library
from opkit.kernels.patterns.ordering import is_laid_out_as

_LEAST_ARENA = 1 << 14  # bytes. From this size on, the CPU's memory starts on a cache line
_RECYCLED = range(1 << 14, 1 << 23)  # bytes. A frame holds on to no output that is larger
Held: TypeAlias = int | Value  # a slot, or a value that has none since its shape was not known


class UnexpectedResult(Exception):
    """A fallback node gave a result that the steps after it were not planned for."""


class Arena:
    """One block of a device's memory. It grows to the largest size that a call has needed."""

    def __init__(self, device: Device) -> None:
        self.storage = allocate(device, 0)

    def reserve(self, nbytes: int) -> Storage:
        if nbytes > self.storage.nbytes:
            # With room to spare, or a sequence that grows by one token would allocate each time.
            nbytes = max(nbytes, int(self.storage.nbytes) * 5 // 4, _LEAST_ARENA)
            self.storage = allocate(self.storage.device, nbytes)
        return self.storage


class Recycler:
    """Memory for one output, from the last two calls if nothing refers to that any more.

    A KV cache comes out as dozens of tensors, which all die a call later. The system's allocator
    would then give their pages back, and fetching them again costs more than filling them.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[Array, int]] = []  # each with its first byte on a cache line

    def tensor(self, descriptor: TensorDescriptor) -> Tensor:
        nbytes = int(descriptor.nbytes)
        if nbytes not in _RECYCLED:
            return new_tensor(descriptor, CPU)
        memory, start = self._free_block(nbytes)
        storage = Storage(CPU, memory[start : start + nbytes], nbytes)
        return Tensor(descriptor, storage, -descriptor.lowest_offset, "unbound")

    def _free_block(self, nbytes: int) -> tuple[Array, int]:
        for block in self._blocks:
            if len(block[0]) - block[1] >= nbytes and _references(block) == _UNUSED:
                return block
        is_growing = any(len(memory) - start < nbytes for memory, start in self._blocks)
        memory = np.empty(nbytes + nbytes // 4 * is_growing + ALIGNMENT, np.uint8)
        self._blocks = [(memory, -address_of(memory) % ALIGNMENT), *self._blocks[:1]]
        return self._blocks[0]


def _references(block: tuple[Array, int]) -> int:
    """Every view of an array refers to it, so this counts tensors, arrays and DLPack's exports."""
    return sys.getrefcount(block[0])


_UNUSED = _references((np.empty(0), 0))


class Step(NamedTuple):
    """A node that Python runs, or a row of nodes that native code does, after its checks."""

    node: Node
    first_job: int | None  # of the row, in the frame's table of jobs
    allocates: list[tuple[int, TensorDescriptor]]  # the slots outside the arena that it fills
    frees: list[Held]  # what no later step needs


class Executable:
    """A scheduled graph with its kernels compiled. `upload` gives a constant on the device."""

    def __init__(
        self,
        scheduled: GraphSchedule,
        layout: Layout,
        formulas: Formulas,
        upload: Callable[[Tensor], Tensor],
    ) -> None:
        self.scheduled, self.layout = scheduled, layout
        constants = scheduled.schedule.constants
        self.constants = {slot: upload(tensor) for slot, tensor in constants.items()}
        self.storages = {tensor.storage for tensor in self.constants.values()}
        records: list[Dim] = []  # of all jobs, one after another
        self.starts: list[int] = []  # where each job's record begins; -1 ends a step's jobs
        self.steps = list(self._steps(records))
        self.records = np.array([0 if isinstance(n, SymDim) else n for n in records], np.int64)
        self.fields = _Patch(formulas, {k: n for k, n in enumerate(records) if type(n) is SymDim})
        self.offsets = _Patch(formulas, layout.offsets)

    def _steps(self, records: list[Dim]) -> Iterator[Step]:
        scheduled = self.scheduled
        nodes = (*scheduled.steps, *scheduled.graph._all_pushes)
        last = {held: node for node in nodes for held in self._held((*node.inputs, *node.outputs))}
        for group in self._groups():
            values = [value for node in group for value in (*node.inputs, *node.outputs)]
            members = set(group)
            frees = [held for held in self._held(values) if last[held] in members]
            made = [v for node in group if node not in scheduled.fallbacks for v in node.outputs]
            slots = {scheduled.buffers[v].slot: scheduled.tensors[v].descriptor for v in made}
            allocates = [pair for pair in slots.items() if pair[0] not in self.layout.offsets]
            if group[0] not in scheduled.launches:
                yield Step(group[0], None, allocates, frees)
                continue
            yield Step(group[0], len(self.starts), allocates, frees)
            for launch in (launch for node in group for launch in scheduled.launches[node]):
                if isinstance(launch, threads.NativeLaunch):
                    self.starts.append(len(records))
                    records += launch.job().record
            self.starts.append(-1)

    def _groups(self) -> list[list[Node]]:
        groups: list[list[Node]] = []
        native, checks = self.scheduled.launches, self.scheduled.checks
        for node in self.scheduled.steps:
            if groups and groups[-1][0] in native and node in native and node not in checks:
                groups[-1].append(node)
            else:
                groups.append([node])
        return groups

    def _held(self, values: Iterable[Value]) -> list[Held]:
        """What a frame holds for these values during one call only."""
        buffers, offsets = self.scheduled.buffers, self.layout.offsets
        held = dict.fromkeys(buffers[value].slot if value in buffers else value for value in values)
        return [each for each in held if each not in offsets and each not in self.constants]


class _Patch:
    """The places in an array that depend on sizes, and the register for each."""

    def __init__(self, formulas: Formulas, terms: Mapping[int, Dim] | Mapping[int, Term]) -> None:
        registers = [formulas.register(formulas.term(each)).place for each in terms.values()]
        self.places, self.registers = np.array([*terms], np.intp), np.array(registers, np.intp)


class Binding(Evaluation):
    """A segment's formulas at one set of sizes, and the launches found for its deferred steps."""

    def __init__(self, formulas: Formulas, sizes: Mapping[str, int]) -> None:
        super().__init__(formulas, sizes)
        self.deferred: dict[Node, tuple[Schedule, list[Value | Operand]]] = {}


class Frame:
    """What each slot of the schedule holds in one call."""

    _binding: Binding

    def __init__(self, executable: Executable) -> None:
        self._executable, self._scheduled = executable, executable.scheduled
        self._device = executable.scheduled.device
        self._records = executable.records.copy()
        starts = np.array(executable.starts, np.int64)
        self._jobs = np.where(starts < 0, 0, self._records.ctypes.data + 8 * starts)
        self._words = np.zeros(len(self._scheduled.schedule.slots), np.int64)
        self._addresses = self._jobs.ctypes.data, ctypes.c_void_p(self._words.ctypes.data)
        self._bases: dict[Held, Tensor] = {}  # the tensor of each slot outside the arena
        buffers, pushes = self._scheduled.buffers, self._scheduled.graph._all_pushes
        outputs = (buffers[push.inputs[0]] for push in pushes if push.inputs[0] in buffers)
        self._recyclers = {each.slot: Recycler() for each in outputs if self._device is CPU}
        self._in_arena: dict[Value, Tensor] = {}
        self._arena: Storage | None = None
        for slot, tensor in executable.constants.items():
            self._words[slot] = word(tensor)

    def run(
        self,
        binding: Binding,
        arena: Arena,
        inputs: Iterable[Tensor],
        blame: Callable[[Node, OpkitError], OpkitError],
        advance: Callable[[], None],
    ) -> list[Tensor]:
        """The tensor at each push, for one at each pull."""
        graph, node = self._scheduled.graph, None
        self._bind(binding, arena.reserve(binding.number(self._executable.layout.nbytes)))
        try:
            for pull, tensor in zip(graph._all_pulls, inputs, strict=True):
                if isinstance(tensor, Tensor):
                    self._fill(self._scheduled.buffers[pull.outputs[0]].slot, tensor)
                else:  # a sequence
                    self._bases[pull.outputs[0]] = tensor
            for step in self._executable.steps:
                node = step.node
                self._run_step(step)
                advance()
            return [self._get(push.inputs[0]) for push in graph._all_pushes]
        except OpkitError as error:
            raise error if node is None else blame(node, error) from None
        finally:
            self._bases.clear()

    def _bind(self, binding: Binding, arena: Storage) -> None:
        """Write the numbers for these sizes into the jobs' records and the slots' addresses."""
        if arena is self._arena and binding is self._binding:
            return
        self._arena = None  # until all is written, since Stop may come at any moment
        fields, offsets = self._executable.fields, self._executable.offsets
        results = np.array([n if -(2**63) <= n < 2**63 else 0 for n in binding.results()], np.int64)
        self._records[fields.places] = results[fields.registers]
        self._words[offsets.places] = results[offsets.registers] + arena.address
        self._in_arena.clear()
        self._binding, self._arena = binding, arena

    def _fill(self, slot: int, tensor: Tensor) -> None:
        self._bases[slot], self._words[slot] = tensor, word(tensor)

    def _allocate(self, slot: int, descriptor: TensorDescriptor) -> Tensor:
        recycler = self._recyclers.get(slot)
        return recycler.tensor(descriptor) if recycler else new_tensor(descriptor, self._device)

    def _run_step(self, step: Step) -> None:
        for slot, descriptor in step.allocates:
            self._fill(slot, self._allocate(slot, self._binding.descriptor(descriptor)))
        if step.first_job is not None:
            for function, operands in self._scheduled.checks.get(step.node, ()):
                function(*self._operands(operands))
            jobs, words = self._addresses
            threads.runtime().run_all(ctypes.c_void_p(jobs + 8 * step.first_job), words)
        elif step.node in self._scheduled.fallbacks:
            results = evaluate(self._with_numbers(step.node), self._get, self._device.name)
            for value, result in zip(step.node.outputs, results, strict=True):
                self._put(value, result)
        else:
            self._run_deferred(step.node)
        for held in step.frees:
            del self._bases[held]

    def _operands(self, sources: list[Value | Operand]) -> list[Operand]:
        return [self._get(each) if isinstance(each, Value) else each for each in sources]

    def _with_numbers(self, node: Node) -> Node:
        """The call with this run's number in place of each symbolic length."""
        if not has_symbols(node):
            return node
        args, kwargs = substituted((node.arguments, node.attributes), SymDim, self._binding.number)
        return Node(node.name, node.dialect, node.op, args, kwargs, [v.name for v in node.outputs])

    def _run_deferred(self, node: Node) -> None:
        outs = [self._get(value) for value in node.outputs]
        if found := self._binding.deferred.get(node):
            schedule, sources = found
            schedule.run([*self._operands(sources), *outs])
            return
        call, tensors = self._with_numbers(node), {value: self._get(value) for value in node.inputs}
        args, kwargs = substituted((call.arguments, call.attributes), Value, tensors.get)
        with kernel_library(self._scheduled.library):
            own, operands = self._scheduled.specialize(node.op, args, kwargs)
        if own is None or not _can_write(own, len(operands), outs):
            with default_dispatch_state():
                results = evaluate(call, tensors.__getitem__, self._device.name)
                for out, result in zip(outs, results, strict=True):
                    out.copy_(result)
            return
        if self._device is CPU:  # on a GPU, the launches depend on the inputs' alignment too
            values = {id(tensor): value for value, tensor in tensors.items()}
            self._binding.deferred[node] = own, [values.get(id(x), x) for x in operands]
        own.run([*operands, *outs])

    def _put(self, value: Value, tensor: Tensor) -> None:
        """Take a fallback node's result."""
        if not isinstance(tensor, Tensor):  # a sequence
            self._bases[value] = tensor
            return
        is_plain = tensor.autograd is None or not needs_dispatcher([tensor])
        if tensor.storage.device is not self._device or not is_plain:
            raise UnexpectedResult(
                f"{value.node.label} gives a tensor that is not a plain one on {self._device.name}"
            )
        if value not in self._scheduled.tensors:
            self._bases[value] = tensor
            return
        expected = self._binding.descriptor(self._scheduled.tensors[value].descriptor)
        if (tensor.shape, tensor.dtype) != (expected.lens, expected.dtype):
            raise UnexpectedResult(f"{value.node.label} does not give the shape inferred for it")
        if not is_laid_out_as(tensor.descriptor, expected):
            with default_dispatch_state():
                tensor = new_tensor(expected, self._device).copy_(tensor)
        self._fill(self._scheduled.buffers[value].slot, tensor)

    def _get(self, value: Value) -> Tensor:
        """A value's tensor in this call."""
        if (tensor := self._in_arena.get(value)) is not None:
            return tensor
        planned = self._scheduled.tensors.get(value)
        if planned is None:
            return self._bases[value]
        binding, buffer = self._binding, self._scheduled.buffers[value]
        descriptor, shift = binding.descriptor(planned.descriptor), binding.number(buffer.offset)
        start = self._executable.layout.offsets.get(buffer.slot)
        if start is None:
            constants = self._executable.constants
            base = (constants if buffer.slot in constants else self._bases)[buffer.slot]
            return Tensor(descriptor, base.storage, base.offset + shift, planned.dynamism)
        assert self._arena is not None
        offset = binding.number(start) // buffer.dtype.itemsize + shift
        tensor = self._in_arena[value] = Tensor(descriptor, self._arena, offset, "static")
        return tensor


def _can_write(schedule: Schedule, first: int, outs: Sequence[Tensor]) -> bool:
    """Where two lengths happen to be equal, an operator may choose other strides than planned."""
    results = schedule.slots[first : first + len(outs)]
    return all(is_laid_out_as(a, b.descriptor) for a, b in zip(results, outs, strict=True))
