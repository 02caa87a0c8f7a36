"""Operators that are graphs of other operators: ONNX's own functions, and a model's.

A call stays one node. Its body is a graph apart, so the model's values are the only ones in sight.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opkit.core.devices import META
from opkit.core.dtypes import DType, float32
from opkit.core.errors import GraphError, UndecidedError
from opkit.core.locks import new_lock
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.ops.common import upcast

if TYPE_CHECKING:
    from onnx.defs import OpSchema

_lock = new_lock()  # models share ONNX's bodies, and inference writes shapes on them


class LocalFunction:
    """One call of a model's function. No two are equal, since a body may draw random numbers."""

    def __init__(self, name: str, body: Graph) -> None:
        self.name = name
        self.body = body

    def __call__(self, *inputs: Tensor | None, device: str) -> list[Any]:
        return _called(self.body, inputs, device)

    def __repr__(self) -> str:
        return self.name


class Lost(TensorShape):
    """An output whose rank the body lost, while it kept that of another."""

    why = ""


def _called(graph: Graph, inputs: Sequence[Tensor | None], device: str) -> list[Any]:
    given = [tensor for tensor in inputs if tensor is not None]
    body = Body(graph, dict(zip((pull.name for pull in graph.pulls), given, strict=True)), device)
    if device != META.name:
        return body()
    with _lock:
        try:
            return body()
        except UndecidedError as error:
            found = [_kept(push.outputs[0].shape, str(error)) for push in graph.pushes]
            if all(isinstance(each, Lost) for each in found):
                raise
            return found


def _kept(shape: Any, why: str) -> Tensor | Lost:
    if shape is not None and shape.dims is not None and shape.dtype is not None:
        return FakeTensor(shape.dims, shape.dtype, shape.contents)
    lost = Lost(None)
    lost.why = why
    return lost


@functools.cache
def defining_schema(name: str, opset: int) -> Any:
    """ONNX's schema for the operator if that has a body, or else None."""
    from onnx import defs

    if not defs.has(name, opset):
        return None
    schema: Any = defs.get_schema(name, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def from_body(name: str, opset: int) -> Callable[..., Any]:
    """The function for an operator that has a `defining_schema`."""
    from opkit.graph.onnx.functions import type_of

    varies = defining_schema(name, opset).has_context_dependent_function

    def call(*inputs: Tensor | None, outputs: int, device: str, **attributes: Any) -> list[Any]:
        """A body rounds each of its steps, so it gets 16-bit floats as float32."""
        widened = [None if tensor is None else upcast(tensor) for tensor in inputs]
        results = from_its_nodes(widened, outputs, device, attributes)
        if all(new is old for new, old in zip(widened, inputs, strict=True)):
            return results
        dtypes = _result_dtypes(defining_schema(name, opset), inputs)
        return [
            result.to(dtype) if isinstance(result, Tensor) and result.dtype == float32 else result
            for result, dtype in zip(results, dtypes, strict=False)
        ]

    def from_its_nodes(
        inputs: Sequence[Tensor | None], outputs: int, device: str, attributes: Mapping[str, object]
    ) -> list[Tensor | Lost]:
        fixed = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items())
        types = tuple(type_of(tensor) for tensor in inputs) if varies else ()
        given = tuple(tensor is not None for tensor in inputs)
        graph = _standard_body(name, opset, fixed, given, types, outputs)
        if graph is not None:
            return _called(graph, inputs, device)
        if all(isinstance(n, int) for each in inputs if each is not None for n in each.shape):
            raise GraphError("ONNX has no body for it with these attributes and inputs.")
        raise UndecidedError("ONNX has no body for it while its inputs' lengths are names.")

    return call


def _result_dtypes(schema: "OpSchema", inputs: Sequence[Tensor | None]) -> list[DType]:
    """For each output, that of the input with its type variable, or else of the first input."""
    pairs = zip(schema.inputs, inputs, strict=False)
    given = {formal.type_str: tensor.dtype for formal, tensor in pairs if tensor is not None}
    return [given.get(formal.type_str, next(iter(given.values()))) for formal in schema.outputs]


@functools.lru_cache(maxsize=256)
def _standard_body(
    name: str,
    opset: int,
    attributes: tuple[tuple[str, Any], ...],
    given: tuple[bool, ...],
    types: tuple[bytes, ...],
    outputs: int,
) -> Graph | None:
    from opkit.graph.onnx import functions
    from opkit.graph.onnx.importer import standard_body  # which imports this package

    schema = defining_schema(name, opset)
    call = functions.standard_call(schema, dict(attributes), given, outputs)
    function, version = functions.standard_function(schema, opset, call, types)
    defaults = [each.default_value for each in schema.attributes.values()]
    return standard_body(function, call, defaults, version) if function.node else None
