"""Following a range of integers through a graph, so that indexing a table with it bounds a length.

Positions 0 to `sequence - 1` that index a table of 1,024 rows show how long a sequence may be. Such
a tensor is too long for data propagation to hold its elements, so it gets `Ends` instead. Both ends
are elements that it really has, so no condition here rules out a size that works.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opkit.core import dtypes
from opkit.core.conditions import known, require
from opkit.core.dims import Dim, Shape, SymDim, Truth, maximum, minimum, select, total
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.graph.ir.fake_tensor import contents_of, ends_of, ends_of_elements, is_small
from opkit.graph.ir.shapes import Ends

Arguments: TypeAlias = dict[str, Any]  # of one call, by the names in its schema
Steps: TypeAlias = Sequence[int]

_INDEX_DTYPES = (dtypes.int32, dtypes.int64)
_MOST_PARTS = 4  # of a `cat`
_FILLS = {"full": "fill_value", "full_like": "fill_value", "ones": 1, "zeros": 0}
_ALONG_DIM = {"index_select", "index_copy", "index_add", "gather", "scatter", "scatter_add"}
_ALONG_DIM |= {"scatter_reduce"}


def result_ends(name: str, given: Arguments, result: Tensor) -> Ends | None:
    """The ends of the result of the aten operator `name`, if they can be told."""
    if name == "lt":  # as in `where(i < 0, i + n, i)`, which counts a negative index from the end
        a, b = _ends(given["self"]), _ends(given["other"])
        return Ends(0, 0) if a and b and known(a.low >= b.high) else None
    if result.dtype not in _INDEX_DTYPES:
        return None
    if name == "where":
        return _operand(given["other"], result.shape) if ends_of(given["condition"]) else None
    if name == "arange":
        start, step = given.get("start", 0), given.get("step", 1)
        is_whole = isinstance(start, int | SymDim) and isinstance(step, int)
        return _evenly_spaced(start, [step], result.shape) if is_whole else None
    if name in _FILLS:
        fill = given[key] if isinstance(key := _FILLS[name], str) else key
        return _operand(fill, result.shape)
    if name == "cat":
        return _of_parts(given["tensors"])
    if name in _MOVES:
        ends = _ends(given["self"])
        return ends and _MOVES[name](ends, given, result.shape)
    return _of_arithmetic(name, given, result.shape)


def _ends(operand: object) -> Ends | None:
    if not isinstance(operand, Tensor):
        number = int(operand) if isinstance(operand, bool) else operand
        return Ends(number, number, ()) if isinstance(number, int | SymDim) else None
    if operand.dtype not in _INDEX_DTYPES:
        return None
    if is_small(operand.shape):
        found = contents_of(operand)
        return ends_of_elements(found, operand.shape) or _of_expressions(found)
    return ends_of(operand)


def _of_expressions(elements: Sequence[object]) -> Ends | None:
    """Where they plainly rise, as the starts of a few rows do."""
    dims = [each for each in elements if isinstance(each, int | SymDim)]
    is_rising = len(dims) == len(elements) > 0 and all(
        known(a <= b) for a, b in itertools.pairwise(dims)
    )
    return Ends(dims[0], dims[-1]) if is_rising else None


def _evenly_spaced(first: Dim, steps: Steps, shape: Shape) -> Ends:
    return Ends(
        first + _reach(steps, shape, min), first + _reach(steps, shape, max), steps=tuple(steps)
    )


def _reach(steps: Steps, shape: Shape, side: Callable[[int, int], int]) -> Dim:
    """How far below (`min`) or above (`max`) the first element the others go."""
    return total([side(step, 0) * (n - 1) for step, n in zip(steps, shape, strict=True) if step])


def _first(ends: Ends, shape: Shape) -> Dim:
    return ends.low - _reach(ends.steps or (), shape, min)


def _reshaped(ends: Ends, given: Arguments, shape: Shape) -> Ends:
    """Every element stays. So do the steps, if only axes of length 1 come or go."""
    pairs = zip(given["self"].shape, ends.steps or (), strict=False)
    old = [(n, step) for n, step in pairs if not known(n == 1)]
    new = [n for n in shape if not known(n == 1)]
    if ends.steps is None or len(old) != len(new):
        return ends._replace(steps=None)
    if not all(known(n == length) for n, (length, _) in zip(new, old, strict=True)):
        return ends._replace(steps=None)
    steps = (step for _, step in old)
    return ends._replace(steps=tuple(0 if known(n == 1) else next(steps) for n in shape))


def _broadcast(ends: Ends, old: Shape, shape: Shape) -> Ends:
    """A named length that differs from the result's may be 1 or not, so its step is not known."""
    if ends.steps is None:
        return ends
    added = len(shape) - len(old)
    steps = [0 if known(n == 1) else step for n, step in zip(old, ends.steps, strict=True)]
    axes = zip(steps, old, shape[added:], strict=True)
    is_sure = all(not step or known(n == length) for step, n, length in axes)
    return ends._replace(steps=(*[0] * added, *steps) if is_sure else None)


def _repeated(ends: Ends, given: Arguments, shape: Shape) -> Ends:
    return _broadcast(ends, given["self"].shape, shape)


def _permuted(ends: Ends, given: Arguments, shape: Shape) -> Ends:
    if not ends.steps:
        return ends
    order = list(given.get("dims", range(len(shape))))
    if "dims" not in given:  # `t` and `transpose`
        a, b = given.get("dim0", 0), given.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return ends._replace(steps=tuple(ends.steps[axis] for axis in order))


def _flipped(ends: Ends, given: Arguments, shape: Shape) -> Ends:
    if not ends.steps:
        return ends
    axes = {axis % len(shape) for axis in given["dims"]}
    return ends._replace(steps=tuple(-s if a in axes else s for a, s in enumerate(ends.steps)))


def _part(ends: Ends, given: Arguments, shape: Shape) -> Ends | None:
    """`slice`, `narrow` and `select`."""
    old = given["self"].shape
    axis, start = given["dim"] % len(old), given.get("index", given.get("start"))
    start = 0 if start is None else start
    if ends.steps is None or not isinstance(given.get("step", 1), int):
        return ends if known(old[axis] == (1 if "index" in given else shape[axis])) else None
    start = select(start < 0, maximum(start + old[axis], 0), start)
    first, steps = _first(ends, old) + start * ends.steps[axis], list(ends.steps)
    steps[axis : axis + 1] = [] if "index" in given else [steps[axis] * given.get("step", 1)]
    return _evenly_spaced(first, steps, shape)


def _summed_up(ends: Ends, given: Arguments, shape: Shape) -> Ends | None:
    """`cumsum` of a mask that is all ones is how some models count positions."""
    if not (ends.steps and isinstance(ends.low, int) and known(ends.low == ends.high)):
        return None
    axis = given["dim"] % len(shape)
    return _evenly_spaced(ends.low, [ends.low * (a == axis) for a in range(len(shape))], shape)


_MOVES: dict[str, Callable[[Ends, Arguments, Shape], Ends | None]] = {
    **dict.fromkeys(("alias", "detach", "clone", "_to_copy"), lambda ends, given, shape: ends),
    **dict.fromkeys(("view", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("permute", "transpose", "t"), _permuted),
    **dict.fromkeys(("slice", "narrow", "select"), _part),
    **dict.fromkeys(("expand", "repeat"), _repeated),
    "roll": lambda ends, given, shape: ends._replace(steps=None),
    "flip": _flipped,
    "cumsum": _summed_up,
}


def _of_parts(tensors: Sequence[Tensor]) -> Ends | None:
    """A part that may be empty counts only where it is not."""
    parts = [(ends, _is_empty([each])) for each in tensors[:_MOST_PARTS] if (ends := _ends(each))]
    found = next((ends for ends, is_empty in parts if is_empty is False), None)
    if found is None or len(parts) < len(tensors):
        return None
    low, high = found.low, found.high
    for ends, is_empty in parts:
        low = select(is_empty, low, minimum(low, ends.low))
        high = select(is_empty, high, maximum(high, ends.high))
    return Ends(low, high)


def _of_arithmetic(name: str, given: Arguments, shape: Shape) -> Ends | None:
    if (ends := _operand(given.get("self"), shape)) is None:
        return None
    if name == "neg":
        return _scaled(ends, -1)
    if name == "abs" and ends.steps is not None and set(ends.steps) <= {-1, 0, 1}:
        nearest = maximum(maximum(ends.low, -ends.high), 0)  # it skips no integer, so not 0 either
        return Ends(nearest, maximum(-ends.low, ends.high))
    if name == "clamp":
        for key, choose in (("min", maximum), ("max", minimum)):
            if ends and given[key] is not None:
                ends = _with_number(ends, _operand(given[key], shape), choose)
        return ends
    other, alpha = _operand(given.get("other"), shape), given.get("alpha", 1)
    if other is None or not isinstance(alpha, int):
        return None
    if name in ("add", "sub", "rsub"):
        ends, other = (other, ends) if name == "rsub" else (ends, other)
        other = _scaled(other, alpha if name == "add" else -alpha)
        if ends.steps is not None and other.steps is not None:
            steps = [i + j for i, j in zip(ends.steps, other.steps, strict=True)]
            return _evenly_spaced(_first(ends, shape) + _first(other, shape), steps, shape)
        # Otherwise the two least elements need not meet, unless every pair of elements does.
        all_meet = _is_one_number(ends) or _is_one_number(other) or _share_no_axis(given)
        return Ends(ends.low + other.low, ends.high + other.high) if all_meet else None
    if name in ("mul", "minimum", "maximum") and _is_one_number(ends):
        ends, other = other, ends
    if name in ("minimum", "maximum"):
        return _with_number(ends, other, minimum if name == "minimum" else maximum)
    if not _is_one_number(other):
        return None
    if not isinstance(other.low, int):  # as in `row * width`, to index a flattened matrix
        is_kept = name == "mul" and known(other.low >= 0)
        return Ends(ends.low * other.low, ends.high * other.low) if is_kept else None
    if name == "mul":
        return _scaled(ends, other.low)
    mode = "floor" if name == "floor_divide" else given.get("rounding_mode")
    if other.low > 0 and (mode == "floor" or (mode == "trunc" and known(ends.low >= 0))):
        return Ends(ends.low // other.low, ends.high // other.low)
    return None


def _operand(operand: object, shape: Shape) -> Ends | None:
    """Its ends once it is broadcast to the result's shape."""
    ends, old = _ends(operand), operand.shape if isinstance(operand, Tensor) else ()
    return _broadcast(ends, old, shape) if ends and len(old) <= len(shape) else None


def _is_one_number(ends: Ends) -> bool:
    return ends.steps is not None and not any(ends.steps)


def _with_number(ends: Ends, other: Ends | None, step: Callable[[Dim, Dim], Dim]) -> Ends | None:
    if other is None or not _is_one_number(other):
        return None
    return Ends(step(ends.low, other.low), step(ends.high, other.low))


def _scaled(ends: Ends, factor: int) -> Ends:
    low, high = (ends.low, ends.high) if factor >= 0 else (ends.high, ends.low)
    return Ends(low * factor, high * factor, ends.steps and tuple(s * factor for s in ends.steps))


def _share_no_axis(given: Arguments) -> bool:
    """Whether the two operands broadcast as a column and a row do."""
    axes = zip(given["self"].shape[::-1], given["other"].shape[::-1], strict=False)
    return all(known(m == 1) or known(n == 1) for m, n in axes)


def require_inside(name: str, given: Arguments) -> None:
    """The ends of an index must lie inside the axis that it indexes, unless nothing is read."""
    indices: list[Tensor | None]
    if name == "embedding":
        lengths, indices = given["weight"].shape, [given["indices"]]
    elif name == "one_hot" and not known(given["num_classes"] < 0):
        lengths, indices = [given["num_classes"]], [given["self"]]
    elif name in _ALONG_DIM and given["self"].ndim:
        lengths, indices = [given["self"].shape[given["dim"]]], [given["index"]]
    elif name in ("index", "index_put"):
        lengths, indices = given["self"].shape, given["indices"]
    else:
        return
    tensors = tensors_in(indices)
    if any(each.dtype not in _INDEX_DTYPES for each in tensors):
        return  # a mask may cover several axes, and select nothing
    for length, index in zip(lengths, indices, strict=False):
        if ends := ends_of(index):
            least = -length if name in ("index", "index_put") else 0
            require(
                ((ends.low >= least) & (ends.high < length)) | _is_empty(tensors),
                f"the indices {ends.low} to {ends.high} reach outside an axis of {length}.",
            )


def _is_empty(tensors: Sequence[Tensor]) -> Truth:
    found: Truth = False
    for length in itertools.chain.from_iterable(each.shape for each in tensors):
        found = found | (length == 0)
    return found
