"""If, Loop and Scan.

On real tensors they run their subgraphs. On meta tensors they infer what holds for both branches of
an If, or for every iteration of a loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.conditions import (
    fresh_dim,
    known,
    require,
    require_equal,
    require_same_shape,
    wrap_axis,
)
from opkit.core.devices import META
from opkit.core.dims import Dim, Truth, maximum, select, symbol
from opkit.core.dtypes import bool_, int64
from opkit.core.errors import (
    DTypeError,
    GraphError,
    InvalidValueError,
    OpkitError,
    UndecidedError,
)
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import (
    Body,
    branch,
    condition_of,
    names_of,
    only_element,
    shared_contents,
    symbols_in,
    try_body,
)
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    is_small,
    partial_elements,
    shape_of,
    tensor_of,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.sequences import (
    SequenceShape,
    TensorSequence,
    as_fake,
    described,
    either,
    require_same_type,
)
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.ops.common import Ints
from opkit.graph.onnx.ops.sequences import only_steady
from opkit.graph.onnx.table import Output, operator
from opkit.kernels.typed import aten

_MAX_UNROLLED = 16  # iterations that inference unrolls
_VARIES = "a length changes from one iteration to the next."
_TRIPS = "the number of iterations is not known until the graph runs."
_ENDLESS = 2**63 - 1


@operator("If")
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body, outputs: int) -> Sequence[Output]:
    for body in (then_branch, else_branch):
        if (count := len(body.graph.pushes)) != outputs:
            raise GraphError(f"it has {outputs} outputs, but one of its branches gives {count}.")
    return branch(cond, then_branch, else_branch)


class LoopCall(NamedTuple):
    """A Loop's operands. Its trip count `limit` and condition `start` are None if data decides."""

    body: Body
    limit: Dim | None
    start: Truth | None
    initial: Sequence[Tensor]

    def inputs(self, number: int | None, carried: Sequence[Tensor]) -> list[Tensor]:
        """The body's inputs. In ONNX Runtime the first two are 1-dim, unless declared 0-dim."""
        declared = [pull.attributes["shape"].dims for pull in self.body.pulls[:2]]
        first, second = ((1,) if dims else () for dims in declared)
        counter = tensor_of([number], first, int64, self.body.device)
        return [counter, tensor_of([1], second, bool_, self.body.device), *carried]

    def split(self, results: list[Tensor]) -> tuple[Truth | None, list[Tensor], list[Tensor]]:
        """Whether to go on, the carried values and the scanned ones."""
        end = 1 + len(self.initial)
        for before, after in zip(self.initial, results[1:end], strict=True):
            require_same_type(before, after, "a carried value changes from {} to {}.")
        return condition_of(results[0], "cond"), results[1:end], results[end:]


@operator("Loop")
def loop(
    trips: Tensor | None = None, cond: Tensor | None = None, *initial: Tensor, body: Body
) -> list[Tensor]:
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
    call = LoopCall(body, limit, True if cond is None else condition_of(cond, "cond"), initial)
    found = _unrolled(call)
    return _inferred(call) if found is None else found


def _unrolled(call: LoopCall) -> list[Tensor] | None:
    """Run one iteration after another. None if inference cannot tell whether another follows."""
    is_meta = call.body.device == META.name
    limit = call.limit
    if limit is None or (is_meta and not _is_short(call)):
        return None
    limit = limit if is_meta else int(limit)  # no program is unrolled for one symbolic count
    goes_on, carried = call.start, list(call.initial)
    rows: list[list[Tensor]] = []
    while goes_on is True and len(rows) < limit:
        if is_meta and len(rows) == _MAX_UNROLLED:
            return None
        goes_on, carried, scanned = call.split(call.body(*call.inputs(len(rows), carried)))
        rows.append(scanned)
    if goes_on is not False and len(rows) < limit:
        return None
    return [*carried, *map(_stacked, zip(*rows, strict=True))] if rows else _skipped(call)


def _is_short(call: LoopCall) -> bool:
    """Whether inference should try to unroll it. Nested subgraphs would multiply the work.

    A loop without a trip count is tried too, since its condition may end it soon.
    """
    attributes = (value for node in call.body.graph.nodes for value in node.attributes.values())
    if not isinstance(call.limit, int) or any(isinstance(value, Graph) for value in attributes):
        return False
    return call.limit <= _MAX_UNROLLED or call.limit == _ENDLESS


def _stacked(rows: Sequence[Tensor], axis: int = 0) -> Tensor:
    for row in rows:
        problem = f"a scanned value changes from shape {rows[0].shape} to {row.shape}."
        require_same_shape(row.shape, rows[0].shape, problem)
    return aten.stack(list(rows), axis)


def _skipped(call: LoopCall) -> list[Tensor]:
    """No iteration runs, so only inference can tell the shapes of the scanned values."""
    if len(call.body.graph.pushes) == len(call.initial) + 1:
        return list(call.initial)
    device = call.body.device
    found = _as_declared(call)
    shapes = [([0, *(n if isinstance(n, int) else 0 for n in row.shape)], row) for row in found]
    return [*call.initial, *(aten.zeros(s, dtype=row.dtype, device=device) for s, row in shapes)]


def _as_declared(call: LoopCall) -> list[Tensor]:
    """The scanned values as ONNX Runtime knows them, from the shapes that the body declares.

    With no iterations it gives the lengths that are numbers here, and 0 for all others.
    """
    body, carried = call.body.inferring(), []
    for pull, value in zip(body.pulls[2:], call.initial, strict=True):
        if isinstance(value, TensorSequence):
            carried.append(as_fake(described(value)))
            continue
        declared = pull.attributes["shape"].dims
        dims = value.shape if declared is None else declared
        lens = (
            n if isinstance(n, int) else symbol(f"{pull.name}[{a}]") for a, n in enumerate(dims)
        )
        carried.append(FakeTensor(tuple(lens), value.dtype))
    call = call._replace(body=body)
    results = try_body(body, *call.inputs(None, carried), when=None)
    if isinstance(results, OpkitError):
        raise UndecidedError(f"its body cannot run, so what it scans has no shape: {results}")
    return call.split(results)[2]


def _inferred(call: LoopCall) -> list[Tensor]:
    """The outputs of a loop that is not unrolled, from what holds in every iteration."""
    runs = _runs_once(call)
    if runs is False:
        return _skipped(call)
    # Only the first iteration is sure to run, so only its conditions are the model's.
    if isinstance(try_body(call.body, *call.inputs(0, call.initial), when=runs), OpkitError):
        return _skipped(call)
    state, goes_on, carried, scanned = _fixed_point(call)
    count = _count(call, goes_on, runs)
    runs = count > 0 if runs is None else runs
    steady = symbols_in([*call.initial, *call.body.captured.values()])

    def final(first: Dim, entering: Dim, leaving: Dim) -> Dim:
        if names_of(leaving - entering) <= steady:  # it grows by the same step each time
            return first + (leaving - entering) * count
        return select(runs, leaving, first) if names_of(leaving) <= steady else fresh_dim(_VARIES)

    results: list[Tensor] = []
    for first, entering, leaving in zip(call.initial, state, carried, strict=True):
        if isinstance(first, TensorSequence):
            length = final(first.length, entering.length, leaving.length)
            results.append(either(entering, entering, length))
            continue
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


def _runs_once(call: LoopCall) -> Truth | None:
    """Whether the body runs at least once."""
    allowed = None if call.limit is None else call.limit > 0
    if allowed is False or call.start is False:
        return False
    return None if allowed is None or call.start is None else allowed & call.start


def _fixed_point(call: LoopCall) -> tuple[list[Tensor], Truth | None, list[Tensor], list[Tensor]]:
    """Carried values that stand for those of every iteration, and the body's outputs for them.

    Each pass forgets the lengths and elements that changed. None becomes known again, so this ends.
    """
    state, varying = list(call.initial), set()
    while True:
        goes_on, carried, scanned = call.split(call.body(*call.inputs(None, state), when=None))
        widened = []
        for place, (before, after) in enumerate(zip(state, carried, strict=True)):
            if isinstance(before, TensorSequence):
                if (place, 0) not in varying and not known(before.length == after.length):
                    varying.add((place, 0))
                    length = fresh_dim(_VARIES)
                else:
                    length = before.length
                widened.append(_widened_sequence(call, before, after, length))
                continue
            if before.ndim != after.ndim:
                raise UndecidedError("the rank of a carried value changes between iterations.")
            dims = list(before.shape)
            for axis, length in enumerate(after.shape):
                if (place, axis) not in varying and not known(length == dims[axis]):
                    varying.add((place, axis))
                    dims[axis] = fresh_dim(_VARIES)
            contents = shared_contents(before, after) if is_small(dims) else None
            widened.append(FakeTensor(tuple(dims), before.dtype, contents))
        if list(map(_knowledge, widened)) == list(map(_knowledge, state)):
            return state, goes_on, carried, scanned
        state = list(widened)


def _widened_sequence(
    call: LoopCall, before: TensorSequence, after: TensorSequence, length: Dim
) -> TensorSequence:
    if (both := either(before, after, length)).items == ():
        return both
    steady = symbols_in([*call.initial, *call.body.captured.values()])
    return TensorSequence(both.dtype, length, None, only_steady(both.common, steady))


def _knowledge(tensor: Tensor) -> tuple[TensorShape, int, bool]:
    shape = described(tensor)
    is_listed = isinstance(shape, SequenceShape) and shape.items is not None
    return shape, sum(element is not None for element in shape.contents or ()), is_listed


def _count(call: LoopCall, goes_on: Truth | None, runs: Truth | None) -> Dim:
    """The number of iterations."""
    if runs is not None and goes_on is False:
        return select(runs, 1, 0)
    if (
        call.start is None
        or call.limit is None
        or goes_on is not True
        or known(call.limit == _ENDLESS)
    ):
        return fresh_dim(_TRIPS)
    return select(call.start, maximum(call.limit, 0), 0)


def _per_scan_value(values: Ints, count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise InvalidValueError(f"{name!r} needs {count} values, found {values}.")
    return values or [0] * count


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Tensor]:
    """A loop over slices of the inputs. Unlike Loop's, its states must keep their shapes."""
    state_count = len(inputs) - num_scan_inputs
    if not 0 <= state_count < len(inputs) or len(body.graph.pushes) < state_count:
        raise GraphError(f"its inputs and its body do not fit 'num_scan_inputs' {num_scan_inputs}.")
    if any(value is None for value in inputs):
        raise GraphError("one of its inputs is left out.")
    output_count = len(body.graph.pushes) - state_count
    axes = _per_scan_value(scan_input_axes, num_scan_inputs, "scan_input_axes")
    backwards = _per_scan_value(scan_input_directions, num_scan_inputs, "scan_input_directions")
    sequences = list(map(_steps_first, inputs[state_count:], axes, backwards))
    count = sequences[0].shape[0]
    for sequence in sequences:
        count = require_equal(count, sequence.shape[0], "the lengths of the scanned axes")
    require(count > 0, "the scanned axis is empty.")
    states, rows = _scanned(body, inputs[:state_count], sequences, count)
    axes = _per_scan_value(scan_output_axes, output_count, "scan_output_axes")
    backwards = _per_scan_value(scan_output_directions, output_count, "scan_output_directions")
    return [*states, *map(_steps_at, rows, axes, backwards)]


def _scanned(
    body: Body, states: Sequence[Tensor], sequences: list[Tensor], count: Dim
) -> tuple[Sequence[Tensor], list[Tensor]]:
    if body.device == META.name:  # with the elements forgotten, one step stands for all
        slices = [FakeTensor(sequence.shape[1:], sequence.dtype) for sequence in sequences]
        states = [FakeTensor(state.shape, state.dtype) for state in states]
        _, row = _step(body, states, slices)
        return states, [FakeTensor((count, *each.shape), each.dtype) for each in row]
    rows = []
    for step in range(count):
        states, row = _step(body, states, [sequence[step] for sequence in sequences])
        rows.append(row)
    return states, list(map(_stacked, zip(*rows, strict=True)))


def _step(
    body: Body, states: Sequence[Tensor], slices: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    results = body(*states, *slices)
    for before, after in zip(states, results, strict=False):
        if before.dtype != after.dtype:
            raise DTypeError(f"a state changes from {before.dtype} to {after.dtype}.")
        problem = f"a state changes from shape {before.shape} to {after.shape}."
        require_same_shape(before.shape, after.shape, problem)
    return results[: len(states)], results[len(states) :]


def _steps_first(x: Tensor, axis: int, backwards: int) -> Tensor:
    require(x.ndim > 0, "a scanned input needs an axis, found a 0-dim tensor.")
    axis = wrap_axis(axis, x.ndim, "scan_input_axes")
    x = aten.permute(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
    return aten.flip(x, [0]) if backwards else x


def _steps_at(x: Tensor, axis: int, backwards: int) -> Tensor:
    axis = wrap_axis(axis, x.ndim, "scan_output_axes")
    x = aten.flip(x, [0]) if backwards else x
    return aten.permute(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
