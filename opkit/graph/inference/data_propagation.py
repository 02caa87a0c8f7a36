"""Following the elements of small tensors through aten operators, while a graph is inferred.

It happens below the ONNX functions, in a dispatch mode, so none of them needs a second version.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.devices import META
from opkit.core.dims import SymDim
from opkit.core.keys import BACKEND_BITS, KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.local import masked_keys
from opkit.dispatch.operator import Operator
from opkit.graph.inference.element_rules import ELEMENT_OPS, applied, converted
from opkit.graph.ir.fake_tensor import (
    Ends,
    FakeTensor,
    contents_of,
    ends_of,
    is_small,
    shape_of,
    tensor_of,
)
from opkit.graph.ir.nodes import substituted
from opkit.graph.ir.shapes import Contents
from opkit.kernels.libraries import kernel_library
from opkit.transforms.modes import DispatchMode

_MOVERS = {
    *("alias", "cat", "clone", "detach", "diagonal", "expand", "flip", "gather", "index"),
    *("index_select", "narrow", "permute", "repeat", "roll", "select", "select_scatter", "slice"),
    *("slice_scatter", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose"),
    *("unbind", "unsqueeze", "view"),
}
_REDUCERS = {"sum": "add", "prod": "mul", "any": "logical_or", "all": "logical_and"}
_REDUCERS |= {"amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum"}
_FILLERS = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
_SIZED_BY_DATA = {"nonzero", "masked_select"}
_UNREPEATABLE = ("rand", "empty", "bernoulli", "multinomial", "dropout")
# With floats, only what every runtime rounds alike: one last bit can change a length.
_EXACT = {*_MOVERS, *_FILLERS, *_SIZED_BY_DATA, *ELEMENT_OPS} - {"pow"}
_EXACT |= {"_to", "amax", "amin", "clamp", "constant_pad_nd", "ones", "reciprocal", "sqrt", "zeros"}


_AUTOGRAD = KeySet.of("Autograd") & ~BACKEND_BITS
_is_following = ContextVar("is_following", default=False)


@contextmanager
def data_propagation() -> Iterator[None]:
    """Follow elements inside the block. A subgraph enters it again, which adds nothing."""
    if _is_following.get():
        yield
        return
    token = _is_following.set(True)
    try:
        # With the autograd keys, a catch-all such as `reshape` is seen as the calls of its body.
        with masked_keys(_AUTOGRAD, allow=True), _Following():
            yield
    finally:
        _is_following.reset(token)


class _Following(DispatchMode):
    """Gives the small results of calls on meta tensors the elements that can be known."""

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given = dict(zip((each.name for each in op.schema.arguments), args, strict=False)) | kwargs
        if op.schema.is_mutable:
            for argument in op.schema.arguments:
                for tensor in tensors_in(given[argument.name]) if argument.type.is_written else ():
                    tensor.storage.version += 1
            return result
        namespace, _, name = op.name.partition(".")[0].removesuffix("_copy").partition("::")
        results, inputs = tensors_in(result), tensors_in([*given.values()])
        if namespace != "aten" or any(each.storage.device is not META for each in results):
            return result
        if len(results) == 1 and not is_small(results[0].shape):
            ends = ends_after(name, given, results[0])
            if ends is not None:
                return FakeTensor.like(results[0], None, ends)
        if not all(is_small(tensor.shape) for tensor in inputs):
            return result
        if name in _SIZED_BY_DATA and _is_concrete(given):
            shape: Any = shape_of(_on_cpu(op, given)[0])
            return FakeTensor(shape.dims, shape.dtype, shape.contents)
        if not all(is_small(tensor.shape) for tensor in results):
            return result
        found = iter(_followed(op, name, given, results) or ())
        return substituted(result, Tensor, lambda tensor: _knowing(tensor, next(found, None)))


def _knowing(tensor: Tensor, contents: Contents | None) -> Tensor:
    return tensor if contents is None else FakeTensor.like(tensor, contents)


def _followed(
    op: Operator, name: str, given: dict[str, Any], results: list[Tensor]
) -> list[Contents] | None:
    inputs, first = tensors_in([*given.values()]), results[0] if results else None
    if first is None:
        return None
    if name in _FILLERS and isinstance(fill := given[_FILLERS[name]], SymDim):
        return [(converted(fill, first.dtype),) * int(first.descriptor.numel)]
    if _is_concrete(given):
        has_floats = any(tensor.dtype in dtypes.FLOATS for tensor in (*inputs, *results))
        if name in _EXACT or not (has_floats or any(word in name for word in _UNREPEATABLE)):
            return [contents_of(tensor) for tensor in _on_cpu(op, given)]
        return None
    if all(element is None for tensor in inputs for element in contents_of(tensor)):
        return None
    if name in _MOVERS:
        return _moved(op, given, first)
    if len(results) > 1:
        return None
    if name in _REDUCERS and first.descriptor.numel == 1 and len(inputs) == 1:
        head, *rest = (converted(e, first.dtype) for e in contents_of(inputs[0]))
        step = functools.partial(applied, _REDUCERS[name], dtype=first.dtype)
        return [(functools.reduce(lambda a, b: step([a, b]), rest, head),)]
    rule = _pointwise_rule(name, given, first.dtype)
    return None if rule is None else [_pointwise(op, given, first, rule)]


def _is_concrete(item: Any) -> bool:
    if isinstance(item, Tensor):
        return all(isinstance(element, int | float) for element in contents_of(item))
    if isinstance(item, dict | list | tuple):
        return all(map(_is_concrete, item.values() if isinstance(item, dict) else item))
    return not isinstance(item, SymDim)


def _on_cpu(op: Operator, given: dict[str, Any]) -> list[Tensor]:
    """Run the call for real, with 1 in place of whatever is not a number."""

    def real(item: Tensor | SymDim) -> Any:
        if isinstance(item, SymDim):
            return 1
        found = [each if isinstance(each, int | float) else 1 for each in contents_of(item)]
        return tensor_of(found, item.shape, item.dtype, "cpu")

    given = substituted(given, Tensor | SymDim, real)
    with kernel_library("portable"):  # inference never waits for a compiler
        return tensors_in(op(**given | ({"device": "cpu"} if "device" in given else {})))


def _moved(op: Operator, given: dict[str, Any], first: Tensor) -> list[Contents] | None:
    """An operator that only moves elements can move their serial numbers just as well."""
    data = {key: value for key, value in given.items() if key in ("self", "tensors", "src")}
    if not _is_concrete([value for key, value in given.items() if key not in data]):
        return None
    if any(tensor.dtype != first.dtype for tensor in tensors_in([*data.values()])):
        return None
    pool: list[Any] = []

    def numbered(tensor: Tensor) -> Tensor:
        start = len(pool)
        pool.extend(contents_of(tensor))
        return tensor_of(range(start, len(pool)), tensor.shape, dtypes.int64, "cpu")

    results = _on_cpu(op, given | substituted(data, Tensor, numbered))
    return [tuple(pool[place] for place in result.numpy().flat) for result in results]


def _pointwise_rule(
    name: str, given: dict[str, Any], dtype: dtypes.DType
) -> Callable[[dict[str, Any]], Any] | None:
    """A function from one element of each argument to one of the result."""
    if name == "_to":
        return lambda at: converted(at["self"], dtype)
    if name == "clamp":
        return lambda at: _clamped(at, given, dtype)
    if dtype == dtypes.bool_:
        name = name.replace("bitwise", "logical")
    if given.get("rounding_mode"):
        name = f"{name}.{given['rounding_mode']}"
    alpha = given.get("alpha", 1)
    if name not in ELEMENT_OPS or isinstance(alpha, SymDim) or alpha != 1:
        return None
    keys = [key for key in given if key in ("condition", "self", "other", "exponent")]
    return lambda at: applied(name, [at[key] for key in keys], dtype)


def _clamped(at: dict[str, Any], given: dict[str, Any], dtype: dtypes.DType) -> Any:
    element = at["self"]
    for limit, name in (("min", "maximum"), ("max", "minimum")):
        if given[limit] is not None:
            element = applied(name, [element, at[limit]], dtype)
    return element


def _pointwise(
    op: Operator, given: dict[str, Any], result: Tensor, rule: Callable[[dict[str, Any]], Any]
) -> Contents:
    """The real kernel does the places that hold numbers alone, and `rule` the others."""
    columns = {key: _stretched(value, result) for key, value in given.items()}
    operands = [key for key, value in given.items() if isinstance(value, Tensor | SymDim)]
    found = []
    for place, number in enumerate(contents_of(_on_cpu(op, given)[0])):
        at = {key: column[place] for key, column in columns.items()}
        is_plain = all(isinstance(at[key], int | float) for key in operands)
        found.append(number if is_plain else rule(at))
    return tuple(found)


def _stretched(value: Any, result: Any) -> list[Any]:
    if not isinstance(value, Tensor):
        return [int(value) if isinstance(value, bool) else value] * int(result.descriptor.numel)
    found = contents_of(value)
    places = np.arange(len(found)).reshape([int(dim) for dim in value.shape])
    return [found[place] for place in np.broadcast_to(places, result.shape).flat]


_KEEPING_ALL = {
    "_to",
    "alias",
    "clone",
    "expand",
    "permute",
    "repeat",
    "squeeze",
    "unsqueeze",
    "view",
}


def ends_after(name: str, given: dict[str, Any], result: Tensor) -> Ends:
    """The ends of the result of the aten operator `name`, or None."""
    if result.dtype not in (dtypes.int32, dtypes.int64):
        return None
    if name == "arange" and "start" not in given:
        return 0, result.shape[0] - 1
    ends, other = ends_of(given.get("self")), given.get("other")
    if name in _KEEPING_ALL:
        return ends
    if ends is None and name in ("add", "mul"):
        ends, other = ends_of(other), given["self"]
    number, alpha = _only_element(other), given.get("alpha", 1)
    if ends is None or number is None or not (isinstance(alpha, int) and alpha == 1):
        return None
    if name in ("add", "sub"):
        shift = number if name == "add" else -number
        return ends[0] + shift, ends[1] + shift
    if name == "mul" and isinstance(number, int):
        low, high = ends if number >= 0 else ends[::-1]
        return low * number, high * number
    return None


def _only_element(operand: Any) -> Any:
    if isinstance(operand, Tensor) and is_small(operand.shape):
        operand = contents_of(operand)[0] if operand.descriptor.numel == 1 else None
    return operand if isinstance(operand, int | SymDim) else None
