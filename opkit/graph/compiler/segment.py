"""A segment: a stretch of a graph, compiled for all the sizes that pass its guards.

Most graphs are one segment. Where a shape depends on data, the first segment ends, and the rest is
compiled when a run has given that shape. Its lengths then become symbols, as an input's do.
TorchDynamo calls such a place a graph break.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from opkit.backends.launch import Buffer, Launch, Schedule
from opkit.core.cache import BoundedCache
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import Dim, SymDim, hint, simplified
from opkit.core.errors import OpkitError
from opkit.core.locks import new_lock
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, recording
from opkit.core.storage import Storage, allocate
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Declaration, Operator
from opkit.dispatch.table import Kernel
from opkit.graph.compiler.formulas import Formulas
from opkit.graph.compiler.fuse import WORTH_COMPILING, fuse
from opkit.graph.compiler.lower import Cut, Lowering, Source, opaque
from opkit.graph.compiler.memory import plan_arena
from opkit.graph.compiler.rewrites import REWRITES
from opkit.graph.compiler.runtime import Arena, Binding, Executable, Frame
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.compiler.simplify import (
    FoldCache,
    fold,
    load_constants,
    merge,
    remove_dead_pure,
    separate_outputs,
)
from opkit.graph.compiler.symbols import InputSymbols
from opkit.graph.execution import default_dispatch_state
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import CONSTANT, PULL, PUSH, Node, Value, is_a, substituted
from opkit.graph.ir.shapes import dense_descriptor
from opkit.graph.onnx.dialect import is_registered
from opkit.kernels import libraries
from opkit.kernels.numbers import number_array

_MOST_SEGMENTS = 16  # for one place in the graph
_MOST_BINDINGS = 32
Counts: TypeAlias = list[tuple[str, int]]  # how many nodes each pass left


class Shared:
    """What all the segments of one compiled graph have in common."""

    def __init__(self, source: Source, device: Device) -> None:
        self.source, self.device = source, device
        self.folds = FoldCache(source.graph)
        self.lock = new_lock()  # held while compiling
        self.arenas: list[Arena] = []  # the idle ones
        self._uploads: dict[Storage, Storage] = {}
        self._registrations: dict[Operator, tuple[Declaration | None, list[Kernel]]] = {}
        self._onnx_operators: frozenset[tuple[str, int]] = frozenset()

    def depend_on(self, lowering: Lowering) -> None:
        new = {op: (op.declaration, [*op.kernels]) for op in lowering.operators}
        self._registrations = new | self._registrations  # a new dict, as calls may be reading it
        self._onnx_operators |= lowering.onnx_operators

    def is_current(self) -> bool:
        """Whether no operator has been redefined or given another kernel since it was lowered."""
        return not is_registered(self._onnx_operators) and all(
            op.declaration is declaration and op.kernels == kernels
            for op, (declaration, kernels) in self._registrations.items()
        )

    def upload(self, constant: Tensor) -> Tensor:
        """The constant on the device, with its strides. Each storage is copied once."""
        own, memory = constant.storage, self.device.memory
        if self.device is CPU or memory is None:
            return constant
        if own not in self._uploads:
            self._uploads[own] = allocate(self.device, own.nbytes)
            memory.write(self._uploads[own].buffer, own.numpy())
        return Tensor(constant.descriptor, self._uploads[own], constant.offset, "static")

    def blamed(self, step: Node, error: OpkitError) -> OpkitError:
        """A planned step's error as `run` words it: the user's node, and then the operator."""
        if not str(error).startswith(f"{step.op_name}: "):
            error.within(step.op_name)
        nodes = (node for node in self.source.nodes if not is_a(node, PULL, PUSH, CONSTANT))
        return next((node for node in nodes if node.name == step.name), step).blame(error)


class Entry:
    """A place in the graph, and the segments that have been compiled to start there."""

    def __init__(self, shared: Shared, cut: Cut, before: "Segment | None" = None) -> None:
        self.shared, self.cut = shared, cut
        self.parent = before.shape_env if before else None
        self.library = before.scheduled.library if before else libraries.current_library()
        self.segments: list[Segment] = []  # the newest first
        self.latest: tuple[Segment, Binding] | None = None
        self._seen: BoundedCache[tuple[Segment, Binding]] = BoundedCache(_MOST_BINDINGS)

    def find(
        self, tensors: Mapping[Value, Tensor], sizes: Mapping[str, int]
    ) -> "tuple[Segment, Binding]":
        """The segment for a call, compiled now if there is none. `sizes` are the earlier ones'."""
        key = *sizes.values(), *[_measure(tensors[value]) for value in self.cut.unmeasured]
        found = self.latest = self._seen.get(key) or self._choose(key, tensors, sizes)
        return found

    def _choose(
        self, key: Hashable, tensors: Mapping[Value, Tensor], sizes: Mapping[str, int]
    ) -> "tuple[Segment, Binding]":
        with self.shared.lock:
            for segment in self.segments:
                if binding := segment.bind(tensors, sizes):
                    return self._seen.add(key, (segment, binding))
            segment = Segment(self, tensors, sizes)
            self.segments = [segment, *self.segments[: _MOST_SEGMENTS - 1]]
            binding = segment.bind(tensors, sizes)
            assert binding is not None, "its guards are about the sizes that it was compiled for"
            return self._seen.add(key, (segment, binding))


class Segment:
    """`next` is where the rest of the graph starts, or None if this segment gives the outputs."""

    shape_env: ShapeEnv
    scheduled: GraphSchedule

    def __init__(
        self, entry: Entry, tensors: Mapping[Value, Tensor], sizes: Mapping[str, int]
    ) -> None:
        shared = self._shared = entry.shared
        self.shape_env, self.formulas = ShapeEnv(parent=entry.parent), Formulas()
        with (
            slow("compiling the graph") as advance,
            default_dispatch_state(),
            recording(self.shape_env),
        ):
            self._symbols = InputSymbols(self.shape_env, sizes)
            self.measured = {
                value: self._describe(value, tensors[value].descriptor, declared)
                for value, declared in entry.cut.unmeasured.items()
                if isinstance(tensors[value], Tensor)
            }
            self.given = {
                value: self.measured.get(value) or opaque(value, tensors[value].dtype)
                for value in entry.cut.unmeasured
            }
            lowering = Lowering(shared.source, entry.cut, self.given)
            graph, self.counts, self.why_unfused = optimized(lowering.graph, shared, advance)
            load_constants(graph)
            inputs = {
                v.name: _simplified(each) for v, each in lowering.inputs.items() if each is not None
            }
            with libraries.kernel_library(entry.library):
                self.scheduled = GraphSchedule(graph, inputs, shared.device)
            self.layout = plan_arena(self.scheduled, self.formulas)
        self.shape_env.hints = None  # the guards are complete: nothing may branch from here on
        self._guards = [*map(self.formulas.term, self.shape_env.conditions)]
        self.inputs, self.outputs = [*lowering.inputs], lowering.outputs
        self.next = None if lowering.is_whole else self._entry_after(lowering)
        reasons = {node.outputs[0].name: why for node, why in self.scheduled.fallbacks.items()}
        self.kept = {name: lowering.fallbacks.get(name, why) for name, why in reasons.items()}
        shared.depend_on(lowering)
        self._executable: Executable | None = None  # no kernel is compiled until the first run
        self._idle: list[Frame] = []

    def _describe(
        self, value: Value, found: TensorDescriptor, declared: Sequence[Dim | None] | None
    ) -> TensorDescriptor:
        if self._shared.source.strides_matter:
            return found
        return self._symbols.describe(value, found, declared)

    def _entry_after(self, lowering: Lowering) -> Entry:
        pushed = (
            self.scheduled.tensors.get(push.inputs[0]) for push in self.scheduled.graph.pushes
        )
        pairs = zip(self.outputs, pushed, strict=True)
        planned = {value: tensor.descriptor for value, tensor in pairs if tensor is not None}
        return Entry(self._shared, lowering.rest(planned), self)

    def bind(self, tensors: Mapping[Value, Tensor], sizes: Mapping[str, int]) -> Binding | None:
        """Its formulas at the sizes of a call, or None if it does not serve that call."""
        pairs = {(own, tensors[value].descriptor) for value, own in self.measured.items()}
        if any((a.dtype, len(a.lens)) != (b.dtype, len(b.lens)) for a, b in pairs):
            return None
        binding = Binding(self.formulas, {**sizes, **self._symbols.read(tensors)})
        for own, found in pairs:
            if (*map(binding.number, (*own.lens, *own.strides)),) != (*found.lens, *found.strides):
                return None
        return binding if all(map(binding.number, self._guards)) else None

    def run(
        self, binding: Binding, arena: Arena, tensors: Mapping[Value, Tensor]
    ) -> tuple[list[Tensor], set[Storage]]:
        """A tensor for each of `outputs`, and the constants' storages, which those may share."""
        executable = self._executable or self._load()
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(executable)
        try:
            with slow("running the graph", len(executable.steps)) as advance:
                inputs = map(tensors.__getitem__, self.inputs)
                return frame.run(binding, arena, inputs, self._blamed, advance), executable.storages
        finally:
            self._idle.append(frame)

    def launches(self, binding: Binding) -> list[Launch]:
        """At these sizes. Those of a deferred step are looked up as a run would."""
        found: list[Launch] = []
        for node in self.scheduled.planned:
            native = self.scheduled.launches.get(node)
            own = self._deferred(node, binding) if native is None else native
            found += [launch.with_numbers(binding.number) for launch in own]
        return found

    def _deferred(self, node: Node, binding: Binding) -> list[Launch]:
        scheduled, device = self.scheduled, self._shared.device
        buffers: dict[int, Buffer] = {}

        def resolved(item: Value | SymDim) -> Tensor | int:
            if isinstance(item, SymDim):
                return binding.number(item)
            descriptor = binding.descriptor(scheduled.tensors[item].descriptor)
            shift = binding.number(scheduled.buffers[item].offset)
            tensor = Tensor(descriptor, Storage(device, None, 0), shift, "static")
            buffers[id(tensor)] = scheduled.buffers[item]._replace(offset=shift)
            return tensor

        args, kwargs = substituted((node.arguments, node.attributes), Value | SymDim, resolved)
        with libraries.kernel_library(scheduled.library):
            own, operands = scheduled.specialize(node.op, args, kwargs)
        whole = Schedule(device)
        whole.slots = [*scheduled.schedule.slots]
        if own is not None:
            given = [buffers.get(id(x)) or whole.constant(number_array(x)) for x in operands]
            whole.extend(own, [*given, *map(scheduled.buffers.__getitem__, node.outputs)])
        return whole.launches

    def _load(self) -> Executable:
        with self._shared.lock, slow("compiling the kernels"), recording(self.shape_env):
            if self._executable is None:
                upload = self._shared.upload
                self._executable = Executable(self.scheduled, self.layout, self.formulas, upload)
            return self._executable

    def _blamed(self, step: Node, error: OpkitError) -> OpkitError:
        is_users_node = step in self.scheduled.fallbacks
        return step.blame(error) if is_users_node else self._shared.blamed(step, error)


def optimized(
    graph: Graph, shared: Shared, advance: Callable[[], None]
) -> tuple[Graph, Counts, str | None]:
    """A lowered graph after all passes, how many nodes each left, and why nothing is fused."""
    counts = [("lower", count_calls(graph))]

    def after(name: str, result: Graph) -> Graph:
        counts.append((name, count_calls(result)))
        return result

    graph = after("fold_constants", fold(graph, shared.folds, advance))
    graph = after("remove_dead_nodes", remove_dead_pure(graph))
    graph = merged = after("merge_repeated_nodes", merge(graph))
    why_unfused = _why_no_loops(graph) if shared.device is CPU else None
    if why_unfused is not None:
        return graph, counts, why_unfused
    for name, rewrite in REWRITES.items() if shared.device is CPU else ():
        if (result := rewrite(graph)) is not graph:
            graph = after(name, result)
    if graph is not merged:
        graph = after("fold_constants", remove_dead_pure(fold(graph, shared.folds, advance)))
    return separate_outputs(after("fuse_pointwise", fuse(graph))), counts, None


def _measure(value: Tensor) -> Hashable:
    """What a segment depends on. One serves all sequences."""
    return value.descriptor.key if isinstance(value, Tensor) else None


def _why_no_loops(graph: Graph) -> str | None:
    """Why fusion is skipped, if it is. Unfused, a chain's inner values can share the arena."""
    made = (dense_descriptor(v.shape) for node in graph.nodes if node.inputs for v in node.outputs)
    is_large = any(each is not None and hint(each.numel) >= WORTH_COMPILING for each in made)
    if not is_large and libraries.current_library() == "auto":  # no need to look for a compiler
        return None
    library, why = libraries.choose(libraries.WORTH_COMPILING)
    return None if library == "optimized" else f"the kernels are portable ({why})"


def _simplified(descriptor: TensorDescriptor) -> TensorDescriptor:
    """Lowering may have found two symbols to be equal."""
    lens, strides = ([*map(simplified, dims)] for dims in (descriptor.lens, descriptor.strides))
    return TensorDescriptor(descriptor.dtype, lens, strides=strides)


def count_calls(graph: Graph) -> int:
    return sum(not is_a(node, PULL, PUSH, CONSTANT) for node in graph.nodes)
