"""Data propagation: working out the elements of small tensors while a graph is inferred.

An ONNX model computes shapes as data, as in Shape -> Gather -> Concat -> Reshape, so inference must
know those elements. That happens here, in a dispatch mode that sees each aten call below the ONNX
functions, so that none of them needs a second version. For a pure operator:

- if all elements are numbers, its kernel runs on the CPU;
- if it only moves data, it moves symbols too;
- if it is arithmetic, element_rules.py says what it does to a symbol.

Of a range that is too long for that, index_ranges.py follows the least and the greatest element.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from opkit.core import dtypes
from opkit.core.devices import META
from opkit.core.dims import SymDim
from opkit.core.keys import BACKEND_BITS, KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import masked_keys
from opkit.dispatch.operator import Operator
from opkit.graph.inference.element_rules import ELEMENT_OPS, applied, converted
from opkit.graph.inference.index_ranges import Arguments, require_inside, result_ends
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    contents_of,
    fake_of,
    is_small,
    tensor_of,
)
from opkit.graph.ir.nodes import substituted
from opkit.graph.ir.shapes import Contents, Element
from opkit.kernels.libraries import kernel_library
from opkit.transforms.modes import DispatchMode

ElementRule: TypeAlias = Callable[[Arguments], Element]

# These tables go by an aten operator's name, without its overload.
_REDUCTIONS = {"sum": "add", "prod": "mul", "any": "logical_or"}  # and the step of each
_REDUCTIONS |= {"amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum"}
_FILL_ARGUMENTS = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
_ON_BOOLS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
# Floats propagate only through what every runtime rounds alike: one last bit can change a length.
_EXACT = {*_FILL_ARGUMENTS, *ELEMENT_OPS, "ones", "zeros"} - {"pow"}
_EXACT |= {"_to_copy", "amax", "amin", "clamp", "constant_pad_nd", "reciprocal", "sqrt"}

_AUTOGRAD = KeySet.of("Autograd") & ~BACKEND_BITS
_is_active = ContextVar("is_active", default=False)


@contextmanager
def data_propagation() -> Iterator[None]:
    """Propagate elements inside the block. A subgraph enters it again, which changes nothing."""
    if _is_active.get():
        yield
        return
    token = _is_active.set(True)
    try:
        # With the autograd keys, a catch-all such as `reshape` is seen as the calls of its body.
        with masked_keys(_AUTOGRAD, allow=True), _DataPropagation():
            yield
    finally:
        _is_active.reset(token)


class _DataPropagation(DispatchMode):
    """Gives the small results of calls on meta tensors the elements that can be known."""

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given = dict(zip((each.name for each in op.schema.arguments), args, strict=False)) | kwargs
        if op.schema.is_mutable:
            for argument in op.schema.arguments:
                for tensor in tensors_in(given[argument.name]) if argument.type.is_written else ():
                    tensor.storage.version += 1  # so that its elements are forgotten
            return result
        results, inputs, tags = tensors_in(result), tensors_in([*given.values()]), op.tags
        if Tag.pure not in tags or any(each.storage.device is not META for each in results):
            return result
        name = op.schema.name.removeprefix("aten::")  # another namespace's is in no table
        require_inside(name, given)
        if len(results) == 1 and not is_small(results[0].shape):
            ends = result_ends(name, given, results[0])
            if ends is not None:
                return FakeTensor.like(results[0], None, ends)
        if not results or not all(is_small(tensor.shape) for tensor in inputs):
            return result
        if Tag.dynamic_output_shape in tags and _is_concrete(given):
            real = iter(_on_cpu(op, given))
            return substituted(result, Tensor, lambda _: fake_of(next(real)))
        if not all(is_small(tensor.shape) for tensor in results):
            return result
        found = iter(result_elements(op, given, results) or ())
        return substituted(result, Tensor, lambda tensor: _with_elements(tensor, next(found, None)))


def _with_elements(tensor: Tensor, contents: Contents | None) -> Tensor:
    return tensor if contents is None else FakeTensor.like(tensor, contents)


def result_elements(op: Operator, given: Arguments, results: list[Tensor]) -> list[Contents] | None:
    """The elements of each result of a pure call on small tensors, or None if none is known."""
    name = op.schema.name.removeprefix("aten::")
    inputs, first = tensors_in([*given.values()]), results[0]
    moves_data = Tag.data_movement in op.tags
    if name in _FILL_ARGUMENTS and isinstance(fill := given[_FILL_ARGUMENTS[name]], SymDim):
        return [(converted(fill, first.dtype),) * int(first.descriptor.numel)]
    if _is_concrete(given):
        has_floats = any(tensor.dtype in dtypes.FLOATS for tensor in (*inputs, *results))
        if moves_data or name in _EXACT or not has_floats:
            return [contents_of(tensor) for tensor in _on_cpu(op, given)]
        return None
    if all(element is None for tensor in inputs for element in contents_of(tensor)):
        return None
    if moves_data:
        return _moved(op, given, first)
    if len(results) > 1:
        return None
    if name in _REDUCTIONS and first.descriptor.numel == 1 and len(inputs) == 1:
        head, *rest = (converted(element, first.dtype) for element in contents_of(inputs[0]))
        step = functools.partial(applied, _REDUCTIONS[name], dtype=first.dtype)
        return [(functools.reduce(lambda a, b: step([a, b]), rest, head),)]
    rule = _pointwise_rule(name, given, first.dtype)
    return None if rule is None else [_pointwise(op, given, first, rule)]


def _is_concrete(item: object) -> bool:
    if isinstance(item, Tensor):
        return all(isinstance(element, int | float) for element in contents_of(item))
    if isinstance(item, dict | list | tuple):
        return all(map(_is_concrete, item.values() if isinstance(item, dict) else item))
    return not isinstance(item, SymDim)


def _on_cpu(op: Operator, given: Arguments) -> list[Tensor]:
    """Run the call for real, with 1 in place of whatever is not a number."""

    def real(item: Tensor | SymDim) -> Tensor | int:
        if isinstance(item, SymDim):
            return 1
        found = [each if isinstance(each, int | float) else 1 for each in contents_of(item)]
        return tensor_of(found, item.shape, item.dtype, "cpu")

    given = substituted(given, Tensor | SymDim, real)
    with kernel_library("portable"):  # inference never waits for a compiler
        return tensors_in(op(**given | ({"device": "cpu"} if "device" in given else {})))


def _moved(op: Operator, given: Arguments, first: Tensor) -> list[Contents] | None:
    """An operator that only moves elements can move their serial numbers just as well."""
    data = {key: value for key, value in given.items() if key in ("self", "tensors", "src")}
    if not _is_concrete([value for key, value in given.items() if key not in data]):
        return None
    if any(tensor.dtype != first.dtype for tensor in tensors_in([*data.values()])):
        return None
    pool: list[Element] = []

    def numbered(tensor: Tensor) -> Tensor:
        start = len(pool)
        pool.extend(contents_of(tensor))
        return tensor_of(range(start, len(pool)), tensor.shape, dtypes.int64, "cpu")

    results = _on_cpu(op, given | substituted(data, Tensor, numbered))
    return [tuple(pool[place] for place in result.numpy().flat) for result in results]


def _pointwise_rule(name: str, given: Arguments, dtype: dtypes.DType) -> ElementRule | None:
    """A function from one element of each argument to one of the result."""
    if name == "_to_copy":
        return lambda at: converted(at["self"], dtype)
    if name == "clamp":
        return lambda at: _clamped(at, given, dtype)
    if dtype == dtypes.bool_:
        name = _ON_BOOLS.get(name, name)
    if given.get("rounding_mode"):
        name = f"{name}.{given['rounding_mode']}"
    alpha = given.get("alpha", 1)
    if name not in ELEMENT_OPS or isinstance(alpha, SymDim) or alpha != 1:
        return None
    keys = [key for key in given if key in ("condition", "self", "other", "exponent")]
    return lambda at: applied(name, [at[key] for key in keys], dtype)


def _clamped(at: Arguments, given: Arguments, dtype: dtypes.DType) -> Element:
    element: Element = at["self"]
    for limit, name in (("min", "maximum"), ("max", "minimum")):
        if given[limit] is not None:
            element = applied(name, [element, at[limit]], dtype)
    return element


def _pointwise(op: Operator, given: Arguments, result: Tensor, rule: ElementRule) -> Contents:
    """The real kernel computes the elements whose operands are numbers, and `rule` the rest."""
    columns = {key: _broadcast(value, result) for key, value in given.items()}
    operands = [key for key, value in given.items() if isinstance(value, Tensor | SymDim)]
    found = []
    for place, number in enumerate(contents_of(_on_cpu(op, given)[0])):
        at = {key: column[place] for key, column in columns.items()}
        is_plain = all(isinstance(at[key], int | float) for key in operands)
        found.append(number if is_plain else rule(at))
    return tuple(found)


def _broadcast(value: Any, result: Any) -> list[Any]:
    if not isinstance(value, Tensor):
        return [int(value) if isinstance(value, bool) else value] * int(result.descriptor.numel)
    found = contents_of(value)
    places = np.arange(len(found)).reshape([int(dim) for dim in value.shape])
    return [found[place] for place in np.broadcast_to(places, result.shape).flat]
