"""Loop. While the graph runs, it loops. Inference looks for what holds in every iteration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opkit.core.conditions import fresh_dim, known, require_same_shape
from opkit.core.devices import META
from opkit.core.dims import Dim, SymDim, Truth, maximum, select, symbol
from opkit.core.dtypes import bool_, int64
from opkit.core.errors import DTypeError, GraphError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body
from opkit.graph.ir.fake_tensor import FakeTensor, is_small, partial_elements, shape_of, tensor_of
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.ops.branches import attempt, flag, only_element, shared_contents
from opkit.graph.onnx.ops.table import aten, operator

_MOST_UNROLLED = 16  # iterations that inference follows one by one
_VARIES = "a length changes from one iteration to the next."
_TRIPS = "the number of iterations is not known until the graph runs."
_ENDLESS = 2**63 - 1


class Loop(NamedTuple):
    """A call's operands. `limit` and `start` are None where data decides."""

    body: Body
    limit: Dim | None
    start: Truth | None
    initial: Sequence[Tensor]

    def inputs(self, number: int | None, carried: Sequence[Tensor]) -> list[Tensor]:
        """ONNX Runtime gives the first two one axis, unless the body declares them scalars."""
        declared = [pull.attributes["shape"].dims for pull in self.body.pulls[:2]]
        first, second = ((1,) if dims else () for dims in declared)
        counter = tensor_of([number], first, int64, self.body.device)
        return [counter, tensor_of([1], second, bool_, self.body.device), *carried]

    def split(self, results: list[Tensor]) -> tuple[Truth | None, list[Tensor], list[Tensor]]:
        """Whether to go on, the carried values and the scanned ones."""
        end = 1 + len(self.initial)
        for before, after in zip(self.initial, results[1:end], strict=True):
            if before.dtype != after.dtype:
                raise DTypeError(f"a carried value changes from {before.dtype} to {after.dtype}.")
        return flag(results[0], "cond"), results[1:end], results[end:]


@operator("Loop")
def loop(
    trips: Tensor | None = None, cond: Tensor | None = None, *initial: Tensor, body: Body
) -> Any:
    if len(body.pulls) != len(initial) + 2 or len(body.graph.pushes) <= len(initial):
        raise GraphError(
            f"for {len(initial)} carried values, its body needs {len(initial) + 2} inputs and at "
            f"least {len(initial) + 1} outputs; it has {len(body.pulls)} and "
            f"{len(body.graph.pushes)}."
        )
    if any(value is None for value in initial):
        raise GraphError("a carried value is left out.")
    limit: Dim | None = _ENDLESS
    if trips is not None:
        is_read = is_small(only_element(trips, "M").shape)
        limit = partial_elements(trips, "M")[0] if is_read else None
    call = Loop(body, limit, True if cond is None else flag(cond, "cond"), initial)
    found = _unrolled(call)
    return _inferred(call) if found is None else found


def _unrolled(call: Loop) -> list[Any] | None:
    """Iteration by iteration. Inference gives up once it cannot tell whether one follows."""
    is_meta = call.body.device == META.name
    if is_meta and not _is_short(call):
        return None
    limit: Any = call.limit
    going, carried = call.start, list(call.initial)
    rows: list[list[Tensor]] = []
    while going is True and len(rows) < limit:
        if is_meta and len(rows) == _MOST_UNROLLED:
            return None
        going, carried, scanned = call.split(call.body(*call.inputs(len(rows), carried)))
        rows.append(scanned)
    if going is not False and len(rows) < limit:
        return None
    return [*carried, *map(stacked, zip(*rows, strict=True))] if rows else _skipped(call)


def _is_short(call: Loop) -> bool:
    """Without a limit, the condition may end it soon. Nested loops would multiply the work."""
    attributes = (value for node in call.body.graph.nodes for value in node.attributes.values())
    if not isinstance(call.limit, int) or any(isinstance(value, Graph) for value in attributes):
        return False
    return call.limit <= _MOST_UNROLLED or call.limit == _ENDLESS


def stacked(rows: Sequence[Tensor], axis: int = 0) -> Any:
    for row in rows:
        problem = f"a scanned value changes from shape {rows[0].shape} to {row.shape}."
        require_same_shape(row.shape, rows[0].shape, problem)
    return aten.stack(list(rows), axis)


def _skipped(call: Loop) -> list[Any]:
    """No iteration runs, so only inference can tell the shapes of the scanned values."""
    if len(call.body.graph.pushes) == len(call.initial) + 1:
        return list(call.initial)
    device = call.body.device
    found = _as_declared(call)
    shapes = [([0, *(n if isinstance(n, int) else 0 for n in row.shape)], row) for row in found]
    return [*call.initial, *(aten.zeros(s, dtype=row.dtype, device=device) for s, row in shapes)]


def _as_declared(call: Loop) -> list[Tensor]:
    """The scanned values as ONNX Runtime knows them, from the shapes that the body declares.

    With no iterations it gives the lengths that are numbers here, and 0 for all others.
    """
    body, carried = call.body.inferring(), []
    for pull, value in zip(body.pulls[2:], call.initial, strict=True):
        declared = pull.attributes["shape"].dims
        dims = value.shape if declared is None else declared
        lens = (
            n if isinstance(n, int) else symbol(f"{pull.name}[{a}]") for a, n in enumerate(dims)
        )
        carried.append(FakeTensor(tuple(lens), value.dtype))
    call = call._replace(body=body)
    results = attempt(body, *call.inputs(None, carried), when=None)
    if isinstance(results, Exception):
        raise UndecidedError(f"its body cannot run, so what it scans has no shape: {results}")
    return call.split(results)[2]


def _inferred(call: Loop) -> list[Any]:
    runs = _runs(call)
    if runs is False:
        return _skipped(call)
    # Only the first iteration is sure to run, so only its conditions are the model's.
    if isinstance(attempt(call.body, *call.inputs(0, call.initial), when=runs), Exception):
        return _skipped(call)
    state, going, carried, scanned = _fixed_point(call)
    count = _count(call, going, runs)
    runs = count > 0 if runs is None else runs
    steady = _symbols([*call.initial, *call.body.captured.values()])

    def final(first: Dim, entering: Dim, leaving: Dim) -> Dim:
        if _names(leaving - entering) <= steady:  # it grows by the same step each time
            return first + (leaving - entering) * count
        return select(runs, leaving, first) if _names(leaving) <= steady else fresh_dim(_VARIES)

    results = []
    for first, entering, leaving in zip(call.initial, state, carried, strict=True):
        dims = tuple(map(final, first.shape, entering.shape, leaving.shape))
        results.append(FakeTensor(dims, first.dtype, shape_of(entering).contents))
    declared = _as_declared(call) if scanned and runs is not True else scanned
    for row, seen in zip(scanned, declared, strict=True):
        results.append(FakeTensor((count, *_row_lengths(row, seen, runs)), row.dtype))
    return results


def _row_lengths(row: Tensor, seen: Tensor, runs: Truth) -> list[Dim]:
    if row.ndim != seen.ndim:
        raise UndecidedError("the rank of a scanned value depends on whether the loop runs.")
    lens = []
    for length, declared in zip(row.shape, seen.shape, strict=True):
        if not isinstance(declared, int):  # the body may yet declare a number for its output
            declared = fresh_dim(_TRIPS) if isinstance(length, int) else 0
        lens.append(select(runs, length, declared))
    return lens


def _names(item: Any) -> frozenset[str]:
    return item.symbols if isinstance(item, SymDim) else frozenset()


def _symbols(tensors: Sequence[Tensor]) -> set[str]:
    items = [item for each in tensors for item in (*each.shape, *(shape_of(each).contents or ()))]
    return {name for item in items for name in _names(item)}


def _runs(call: Loop) -> Truth | None:
    """Whether the body runs at least once."""
    allowed = None if call.limit is None else call.limit > 0
    if allowed is False or call.start is False:
        return False
    return None if allowed is None or call.start is None else allowed & call.start


def _fixed_point(call: Loop) -> tuple[list[Tensor], Truth | None, list[Tensor], list[Tensor]]:
    """Carried values that stand for every iteration's, and what the body makes of them.

    Each pass forgets the lengths and elements that changed. Nothing comes back, so this ends.
    """
    state, loose = list(call.initial), set()
    while True:
        going, carried, scanned = call.split(call.body(*call.inputs(None, state), when=None))
        widened = []
        for place, (before, after) in enumerate(zip(state, carried, strict=True)):
            if before.ndim != after.ndim:
                raise UndecidedError("the rank of a carried value changes between iterations.")
            dims = list(before.shape)
            for axis, length in enumerate(after.shape):
                if (place, axis) not in loose and not known(length == dims[axis]):
                    loose.add((place, axis))
                    dims[axis] = fresh_dim(_VARIES)
            contents = shared_contents(before, after) if is_small(dims) else None
            widened.append(FakeTensor(tuple(dims), before.dtype, contents))
        if list(map(_knowledge, widened)) == list(map(_knowledge, state)):
            return state, going, carried, scanned
        state = list(widened)


def _knowledge(tensor: Tensor) -> tuple[TensorShape, int]:
    shape = shape_of(tensor)
    return shape, sum(element is not None for element in shape.contents or ())


def _count(call: Loop, going: Truth | None, runs: Truth | None) -> Dim:
    if runs is not None and going is False:
        return select(runs, 1, 0)
    if runs is None or call.limit is None or going is not True or known(call.limit == _ENDLESS):
        return fresh_dim(_TRIPS)
    start: Any = call.start
    return select(start, maximum(call.limit, 0), 0)
