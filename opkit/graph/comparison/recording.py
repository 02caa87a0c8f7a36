"""Running a graph so that every value is kept, and running one region of it again."""

import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple, cast

import numpy as np

from opkit.core.creation import from_numpy
from opkit.core.dtypes import FLOATS, Array, DType
from opkit.core.errors import AllocationError, why_not_written
from opkit.core.progress import slow
from opkit.core.tensor import Tensor
from opkit.graph.execution import checked_inputs
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.graph import Declared, Graph, Signature, running_order
from opkit.graph.ir.interpreter import Interpreter
from opkit.graph.ir.nodes import (
    CONSTANT,
    ONNX,
    PULL,
    PUSH,
    Node,
    Value,
    constant_of,
    is_a,
    post_order,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.graph.ir.sequences import TensorSequence
from opkit.graph.ir.shapes import NUMBER
from opkit.graph.onnx.table import OnnxOp
from opkit.kernels.generator import generator

MEMORY_BUDGET = 256 << 20  # bytes of values that one side holds in memory


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int


class Store(Mapping[str, Array]):
    """Arrays by name. Past the memory budget they go to a temporary file, which `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.entries: dict[str, Entry] = {}
        self._held: dict[str, Array] = {}
        self._spilled: dict[str, tuple[int, Array]] = {}  # an offset, and the axes' order there
        self._stack, self._room = stack, MEMORY_BUDGET
        self._file: IO[bytes] | None = None

    def add(self, name: str, array: Array) -> None:
        self.entries[name] = Entry(array.shape, array.dtype, array.nbytes)
        if array.nbytes <= max(self._room, 4096):
            self._held[name], self._room = array, self._room - array.nbytes
            return
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        try:
            self._file = self._file or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._spilled[name] = self._file.seek(0, 2), order
            self._file.write(np.ascontiguousarray(array.transpose(order)).view(np.uint8).data)
        except OSError as error:
            raise AllocationError(
                f"cannot keep the values in a temporary file: {why_not_written(error)}\n"
                "Use smaller inputs, or set TMPDIR to a folder with more room."
            ) from None

    def __getitem__(self, name: str) -> Array:
        if name in self._held or self._file is None:
            return self._held[name]
        (offset, order), entry = self._spilled[name], self.entries[name]
        self._file.seek(offset)
        flat = np.fromfile(self._file, np.uint8, entry.nbytes).view(entry.dtype)
        return flat.reshape([entry.shape[axis] for axis in order]).transpose(np.argsort(order))

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def array_of(tensor: Tensor | TensorSequence) -> Array:
    if isinstance(tensor, TensorSequence):
        return stacked([*map(array_of, tensor.items or ())], tensor.dtype)
    return tensor.detach().to(device="cpu").numpy()


def stacked(items: Sequence[Array], dtype: DType) -> Array:
    """A sequence is compared as one array, in which its smaller tensors are padded with zeros."""
    rank = max((item.ndim for item in items), default=0)
    items = [item.reshape((1,) * (rank - item.ndim) + item.shape) for item in items]
    lengths = map(max, zip(*(item.shape for item in items), strict=True))
    whole = np.zeros((len(items), *lengths), dtype)
    for place, item in enumerate(items):
        whole[place, ...][tuple(slice(length) for length in item.shape)] = item
    return whole


def has_nan(array: Array) -> bool:
    return array.dtype in FLOATS and bool(np.isnan(array).any())


class Recording(Interpreter):
    """One run of a graph. It goes on past a node that raises, with all that does not need it.

    A random node takes its results from `draws`, if they are there.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Tensor],
        stack: ExitStack,
        draws: Mapping[str, Array] | None = None,
    ) -> None:
        super().__init__()
        self.graph, self.values, self._draws = graph, Store(stack), draws or {}
        self.given = checked_inputs(graph, inputs)
        self._pushed = {push.inputs[0] for push in graph._all_pushes}
        live = {*running_order(graph), *self.given}
        self.nodes = [node for node in graph.nodes if node in live and not is_a(node, PUSH)]
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.users: dict[Value, list[Node]] = {v: [] for node in self.nodes for v in node.outputs}
        self.static: set[Value] = set()  # what depends on no input
        for node in self.nodes:
            for value in node.inputs:
                self.users[value].append(node)
            if node not in self.given and self.static.issuperset(node.inputs):
                self.static.update(node.outputs)
        self.sequences: set[Value] = set()  # they are compared, but never fed in
        self.errors: dict[Node, Exception] = {}
        self.finished: set[Node] = set()
        self.random: set[Node] = set()
        self.first_nan: Node | None = None
        with slow("running the graph", len(self.nodes)) as advance:
            self.run(self.nodes, advance)
        self.env.clear()

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if any(value not in self.env for value in node.inputs):
            return [None] * len(node.outputs)
        try:
            results = [self.given[node]] if node in self.given else self._computed(node)
        except Exception as error:  # the kernel may be the user's
            self.errors[node] = error.with_traceback(None)
            return [None] * len(node.outputs)
        self.finished.add(node)
        if node in self.given or not is_a(node, CONSTANT):
            for value, result in zip(node.outputs, results, strict=True):
                if isinstance(result, TensorSequence):
                    self.sequences.add(value)
                if result is not None and not self._is_growing(value):
                    self.values.add(value.name, array := array_of(result))
                    if self.first_nan is None and has_nan(array):
                        self.first_nan = node
        return results

    def _is_growing(self, value: Value) -> bool:
        """Keeping each stage of a sequence that is built tensor by tensor would be quadratic."""
        is_inner = value in self.sequences and value not in self._pushed
        return is_inner and any(user.op_name == "SequenceInsert" for user in self.users[value])

    def _computed(self, node: Node) -> Sequence[Tensor | None]:
        if is_a(node, CONSTANT) or is_pure(node):
            return super().run_node(node)
        # Dropout and attention are random only with some options, so watch for a draw.
        before = generator().bit_generator.state
        results = super().run_node(node)
        if generator().bit_generator.state == before:
            return results
        self.random.add(node)
        return [
            from_numpy(self._draws[value.name].astype(own.dtype))
            if own is not None and getattr(self._draws.get(value.name), "shape", None) == own.shape
            else own
            for value, own in zip(node.outputs, results, strict=True)
        ]

    def is_computed(self, node: Node) -> bool:
        return not is_a(node, PULL, CONSTANT)

    def array(self, value: Value) -> Array:
        """A value that the run reached, or a constant."""
        if value.name in self.values:
            return self.values[value.name]
        return array_of(value.node.attributes["value"].tensor)

    def reached(self, value: Value) -> bool:
        return value.node in self.finished

    def entry(self, value: Value) -> Entry:
        """A growing sequence has none of its own, and counts as an empty tensor."""
        if value.name in self.values:
            return self.values.entries[value.name]
        array = self.array(value) if is_a(value.node, CONSTANT) else np.empty(0, bool)
        return Entry(array.shape, array.dtype, array.nbytes)


class NodeFailure(Exception):
    """A node of a region has refused its inputs."""

    def __init__(self, node: Node, error: Exception) -> None:
        super().__init__(f"it raises {type(error).__name__}: {error}")
        self.node = node


class Region:
    """The nodes that compute `ends` from constants, the graph's inputs and values that are `known`.

    `inputs` are those values and graph inputs, and `computing` is `nodes` without the constants.
    """

    def __init__(self, run: Recording, ends: Sequence[Value], known: Container[Value]) -> None:
        def is_input(value: Value) -> bool:
            can_be_fed = value.domain != NUMBER and value not in run.sequences
            return value.node in run.given or (value in known and can_be_fed)

        self.run, self.ends = run, ends
        roots = [value.node for value in ends if value.node not in run.given]
        self.nodes = sorted(post_order(roots, is_input), key=run.places.__getitem__)
        self.computing = [node for node in self.nodes if not is_a(node, CONSTANT)]
        made = {value for node in self.nodes for value in node.outputs}
        read = [*(value for node in self.nodes for value in node.inputs), *ends]
        outer = [value for value in dict.fromkeys(read) if value not in made]
        self.inputs = [value for value in outer if value not in run.sequences]
        self._sequences = {v: run.given[v.node] for v in outer if v in run.sequences}

    @property
    def is_random(self) -> bool:
        return not self.run.random.isdisjoint(self.nodes)

    def evaluate(
        self, inputs: Mapping[Value, Array], change: Callable[[Value, Array], Array] | None = None
    ) -> Array:
        """The first of `ends`. `change` may replace each value before it is used."""
        runner = _RegionRunner(change)
        runner.env = {value: runner.changed(value, from_numpy(x)) for value, x in inputs.items()}
        runner.env |= self._sequences
        runner.run(self.nodes)
        return array_of(runner.env[self.ends[0]])

    def as_graph(self, inputs: Mapping[Value, Array]) -> Graph:
        """A graph that needs no input: each has its array as a default."""
        rewriter, entries = Rewriter(self.run.graph), self.run.values.entries
        for value in self.inputs:
            rewriter.replace_by_constant(value, constant_of(from_numpy(inputs[value])))
        for value, sequence in self._sequences.items():
            _replace_by_sequence(rewriter, value, cast(TensorSequence, sequence))
        for node in self.nodes:
            rewriter.copy(node)
        part, declared = rewriter.graph, dict(self.run.graph._signature.declared)
        for value in self.ends:
            part.push(value.name, rewriter.new[value])
            entry = value not in self.run.sequences and entries.get(value.name)
            if entry:  # for a rank that inference cannot find
                declared[value.name] = Declared(entry.dtype, (None,) * len(entry.shape))
        defaults = {v.name: part[v.name].node.attributes["value"].shape for v in self.inputs}
        weights = {node.name for node in self.nodes if is_a(node, CONSTANT)}
        narrow = {k: x for k, x in self.run.graph._signature.narrow.items() if k in weights}
        part._signature = Signature(defaults=defaults, declared=declared, narrow=narrow)
        part.state = {}
        return part


def _replace_by_sequence(rewriter: Rewriter, value: Value, sequence: TensorSequence) -> None:
    """No constant is a sequence, so it is split from one, or built from several."""
    tensors = sequence.items or [from_numpy(np.empty(0, sequence.dtype))]
    items = [rewriter.graph.constant(x, rewriter.unused(value.name)).outputs[0] for x in tensors]
    op = OnnxOp("SequenceConstruct" if sequence.items else "SplitToSequence", 11)
    rewriter.replace([value], ONNX, op, items, {}, value.name)


class _RegionRunner(Interpreter):
    def __init__(self, change: Callable[[Value, Array], Array] | None) -> None:
        super().__init__()
        self._change = change

    def changed(self, value: Value, tensor: Tensor) -> Tensor:
        if self._change is None or value.domain == NUMBER or not isinstance(tensor, Tensor):
            return tensor
        after = self._change(value, before := array_of(tensor))
        return tensor if after is before else from_numpy(after)

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        try:
            results = super().run_node(node)
        except Exception as error:  # the kernel may be the user's
            raise NodeFailure(node, error) from None
        pairs = zip(node.outputs, results, strict=True)
        return [None if each is None else self.changed(value, each) for value, each in pairs]
