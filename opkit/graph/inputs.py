"""Inputs for a graph whose user has none at hand: sizes that fit it, and elements that it accepts.

Sizes come from the conditions that inference finds. Elements come from what reads them, such as the
table that token ids index, and from the names by which exporters mark masks and positions.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opkit.core.creation import tensor
from opkit.core.dims import Dim, SymDim, evaluated
from opkit.core.dtypes import FLOATS, bool_, uint8
from opkit.core.errors import ArgumentError, OpkitError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.graph.execution import as_tensor
from opkit.graph.inference.driver import infer
from opkit.graph.inference.sizes import holds_at, names_in
from opkit.graph.ir.graph import Graph, check_graph
from opkit.graph.ir.nodes import Node, Value, short_name
from opkit.graph.ir.shapes import SEQUENCE, TensorShape, symbols

Inputs: TypeAlias = Mapping[str, Tensor | ArrayLike]

_BATCH, _SEQUENCE, _SIDE = 2, 8, 64
_LONGEST = 4096  # that is tried, beside the numbers that a condition itself holds
_MOST_ELEMENTS = 2**28
# Operators whose first argument is indexed by their second, each with its default axis.
_LOOKUPS = {"Gather": 0, "GatherElements": 0, "embedding": 0, "ScatterElements": 0}
_LOOKUPS_WITH_DIM = {"gather", "index_select", "index_copy", "index_add", "scatter", "scatter_add"}
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "nll_loss_forward"}
_NEED_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt"}
_NEED_UNIT = {"acos", "asin", "atanh", "logit", "bernoulli"}
_READ_NO_ELEMENTS = {"Shape", "Size", "sym_size"}


def complete_inputs(graph: Graph, given: Inputs | None = None, seed: int = 0) -> dict[str, Tensor]:
    """`given`, and a seeded random tensor for each input that it lacks."""
    check_graph(graph)
    given = {} if given is None else given
    declared = {pull.name: pull.attributes["shape"] for pull in graph.pulls}
    if not isinstance(given, Mapping):
        found = type(given).__name__
        raise ArgumentError(f"'inputs' must be a dict for {[*declared]}, found {found}.")
    # Any other name is a default or a mistake, which the run tells apart.
    plain = {n for n, x in declared.items() if x.domain != SEQUENCE} - {*graph._signature.narrow}
    known = {n: _converted(n, x, declared[n]) if n in plain else x for n, x in given.items()}
    if declared.keys() <= known.keys():
        return known  # type: ignore[return-value]
    generator = _Generator(graph, {n: x for n, x in known.items() if isinstance(x, Tensor)}, seed)
    return {n: generator.make(n) for n in declared if n not in known} | known  # type: ignore[return-value]


def set_input_shapes(graph: Graph, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Give dynamic lengths new names or numbers, in every input that has them."""
    declared = {pull.name: pull.attributes["shape"] for pull in graph.pulls}
    new: dict[str, Dim | None] = {}
    for name, lengths in shapes.items():
        if name not in declared:
            hint = did_you_mean(name, declared)
            raise ArgumentError(f"the model has no input {name!r}; it takes {[*declared]}.{hint}")
        old, given = declared[name].dims, TensorShape(lengths).dims or ()
        wanted = [
            new.setdefault(str(dim), length) if isinstance(dim, SymDim) else dim
            for dim, length in zip(old, given, strict=False)
        ]
        if len(old) != len(given) or TensorShape(wanted) != TensorShape(given):
            raise ArgumentError(
                f"input {name!r} was exported as {declared[name]}, which {list(given)} does not "
                "fit. Only dynamic lengths can change, and those of one name must stay equal."
            )
    for pull in graph.pulls:
        shape = declared[pull.name]
        pull.attributes["shape"] = shape.with_dims([new.get(str(dim), dim) for dim in shape.dims])


def _converted(name: str, data: Tensor | ArrayLike, declared: TensorShape) -> Tensor:
    try:
        return as_tensor(data, declared)
    except OpkitError as error:
        raise error.within(f"input {name!r}") from None


class _Generator:
    def __init__(self, graph: Graph, given: Mapping[str, Tensor], seed: int) -> None:
        self.graph, self.rng = graph, np.random.default_rng(seed)
        self.shapes, conditions = _inferred(graph)
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        self.sizes, fixed = _preferred_sizes(graph), _given_sizes(graph, given)
        self.numbers = {}  # the inputs that are ints, each with its name in export's guards
        for guard in graph._signature.guards:
            for name, source in guard.sources.items():
                if source.axis is None:
                    self.numbers[source.input] = name
                    self.sizes[name] = _SEQUENCE // 2
        self.sizes |= fixed
        usable = [holds for holds in conditions if names_in(holds) <= self.sizes.keys()]
        _solve(usable, self.sizes, self.sizes.keys() - fixed.keys())

    def make(self, name: str) -> Tensor:
        declared: TensorShape = self.graph[name].node.attributes["shape"]
        if declared.domain == SEQUENCE or name in self.graph._signature.narrow:
            raise ArgumentError(
                f"input {name!r} is no plain tensor, so it is not made up. Give it."
            )
        dims = [self._length(dim) for dim in declared.dims or ()]
        shape = tuple(dim for dim in dims if dim is not None)
        if declared.dims is None or declared.dtype is None or len(shape) < len(dims):
            raise ArgumentError(f"input {name!r} is {declared}, which is too vague. Give it.")
        if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
            raise ArgumentError(f"input {name!r} of shape {shape} is too large to make. Give it.")
        if name in self.numbers:
            elements = np.full(shape, self.sizes[self.numbers[name]])
        elif "mask" in name.lower():
            elements = np.ones(shape)
            if shape and shape[-1] > 1:
                elements[..., -1] = 0  # so the masking is exercised, whichever value hides
        elif declared.dtype in FLOATS:
            elements = self._floats(self.graph[name], shape)
        elif declared.dtype == bool_:
            elements = self.rng.integers(0, 2, shape) if np.prod(shape) > 1 else np.ones(shape)
        else:
            elements = self._integers(self.graph[name], shape, declared.dtype == uint8)
        return tensor(np.asarray(elements)).to(declared.dtype)

    def _length(self, dim: Dim | None) -> int | None:
        if isinstance(dim, SymDim):
            return evaluated(dim, self.sizes) if dim.symbols <= self.sizes.keys() else None
        return dim

    def _floats(self, value: Value, shape: tuple[int, ...]) -> NDArray[np.generic]:
        readers = {short_name(node.op).lower() for node in self.users[value]}
        is_setting = len(shape) < 2 and np.prod(shape) <= 4  # such as a temperature or a scale
        if is_setting or readers & (_NEED_POSITIVE | _NEED_UNIT):
            return self.rng.uniform(0.5, 0.95, shape)
        return self.rng.standard_normal(shape, np.float32)

    def _integers(self, value: Value, shape: tuple[int, ...], is_byte: bool) -> NDArray[np.generic]:
        name, limit = value.name.lower(), min(self._table_lengths(value), default=None)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (limit or _LONGEST), shape).copy()
        if re.search(r"len(gth)?s?($|[^a-z])", name) and len(shape) < 2:
            length = self._shortest_sequence()
            return np.full(shape, min(length, limit - 1) if limit else length)
        if limit:
            return self.rng.integers(0, min(limit, 256) if is_byte else limit, shape)
        return self.rng.integers(0, 256, shape) if is_byte else self.rng.integers(1, 3, shape)

    def _shortest_sequence(self) -> int:
        """A length that is within every input's sequence, whichever axis that is."""
        inputs = [list(pull.attributes["shape"].dims or ()) for pull in self.graph.pulls]
        batches = {str(dims[0]) for dims in inputs if len(dims) == 1}
        axes = [d for dims in inputs if len(dims) > 1 for d in dims[:2] if str(d) not in batches]
        return min((self._length(dim) or 1 for dim in axes), default=1)

    def _table_lengths(self, start: Value) -> Iterator[int]:
        """The length of each axis that these integers index, at once or after other operators."""
        waiting, seen = [start], {start}
        while waiting:
            value = waiting.pop()
            for node in self.users[value]:
                if (indexed := _indexed_axis(node, value)) is not None:
                    table = self.shapes[indexed[0].name]
                    if table and table.dims and (length := self._length(table.dims[indexed[1]])):
                        yield length
                elif short_name(node.op) not in _READ_NO_ELEMENTS:
                    later = [v for v in node.outputs if v not in seen and self._is_integer(v)]
                    seen.update(later)
                    waiting += later

    def _is_integer(self, value: Value) -> bool:
        shape = self.shapes[value.name]
        return shape is None or shape.dtype not in (*FLOATS, bool_)


def _indexed_axis(node: Node, index: Value) -> tuple[Value, int] | None:
    """The table and the axis in which the node looks `index` up, if it does."""
    op = short_name(node.op)
    match node.arguments:
        case [Value() as table, second, *_] if second is index and op in _LOOKUPS:
            return table, node.attributes.get("axis", _LOOKUPS[op])
        case [Value() as scores, second, *_] if second is index and op in _LOSSES:
            return scores, 1 if scores.shape and len(scores.shape.dims or ()) > 1 else 0
        case [Value() as table, int(dim), third, *_] if third is index and op in _LOOKUPS_WITH_DIM:
            return table, dim
        case [Value() as table, [*places], *_] if index in places and op in ("index", "index_put"):
            return table, places.index(index)
    return None


def _inferred(graph: Graph) -> tuple[dict[str, TensorShape | None], list[str]]:
    """The shapes and the conditions. A graph that inference refuses still gets inputs, and fails
    where it is run."""
    try:
        report = infer(graph)
    except OpkitError:
        return {name: value.shape for name, value in graph.values.items()}, []
    return report.values, [holds for holds, _ in (*report.conditions, *report._assumptions)]


def _preferred_sizes(graph: Graph) -> dict[str, int]:
    """Small, and above 1, at which a length would broadcast and hide a mistake."""
    sizes: dict[str, int] = {}
    for pull in graph.pulls:
        dims = pull.attributes["shape"].dims or ()
        for axis, dim in enumerate(dims):
            for name in sorted(dim.symbols) if isinstance(dim, SymDim) else ():
                is_sequence = re.search("seq|past|token", name.lower())
                if "batch" in name.lower() or (axis == 0 and len(dims) > 1 and not is_sequence):
                    sizes.setdefault(name, _BATCH)
                else:
                    is_side = len(dims) == 4 and not is_sequence
                    sizes.setdefault(name, _SIDE if is_side else _SEQUENCE)
    return sizes


def _given_sizes(graph: Graph, given: Mapping[str, Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for pull in (pull for pull in graph.pulls if pull.name in given):
        declared = pull.attributes["shape"]
        for dim, length in zip(declared.dims or (), map(int, given[pull.name].shape), strict=False):
            if len(names := symbols(TensorShape([dim]))) == 1:
                fits = (n for n in range(length + 1) if evaluated(dim, {names[0]: n}) == length)
                sizes[names[0]] = length if dim.name else next(fits, length)
    return sizes


def _solve(conditions: Sequence[str], sizes: dict[str, int], free: set[str]) -> None:
    """Change one size at a time, until every condition holds."""
    for _ in range(4 * len(conditions) + 1):
        broken = [holds for holds in conditions if not holds_at(holds, sizes)]
        if not broken:
            return
        for holds in broken:
            if change := _mend(holds, conditions, sizes, free):
                sizes |= change
                break
        else:
            break
    raise ArgumentError(
        f"found no sizes at which the model works: it needs {broken[0]}.\n"
        "Give the inputs, or their lengths."
    )


def _mend(
    holds: str, conditions: Sequence[str], sizes: Mapping[str, int], free: set[str]
) -> dict[str, int] | None:
    """The nearest size that makes a condition hold. The best breaks no other, and is not 1."""
    stated = {int(number) + step for number in re.findall(r"\b\d+\b", holds) for step in (0, 1)}
    options: list[tuple[bool, int, bool, int, dict[str, int]]] = []
    for name in sorted(names_in(holds) & free):
        kept = [each for each in conditions if name in names_in(each) and holds_at(each, sizes)]
        now = sizes[name]
        lengths = sorted({*range(_LONGEST + 1), *stated} - {0, 1}, key=lambda n: abs(n - now))
        for length in (*lengths, 1, 0):
            if holds_at(holds, trial := {**sizes, name: length}):
                breaks = sum(not holds_at(each, trial) for each in kept)
                options.append((length == 0, breaks, length == 1, len(options), {name: length}))
                if not breaks:
                    break
    return min(options)[-1] if options else None
