"""ONNX functions as protobuf messages: a model's own, and those that define standard operators.

A function's body is bound to the attributes, inputs and outputs of each call before it is imported.
Calls can multiply at every level, so this file also states the limits on that.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import checker, defs, helper, shape_inference

from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.files import descendants

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name and overload

MAX_DEPTH = 32  # of calls within calls, each of which takes some of Python's stack
MAX_CALLS = 5000  # that one call may expand into, plus one for each node in the functions
_MAX_PASSED_NODES = 2000  # in a call's graph attributes, which can double at each level
# What the exceptions of ONNX's C++ function builders become in Python.
_BUILDER_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    OverflowError,
    checker.ValidationError,
    defs.SchemaError,
    shape_inference.InferenceError,
)


def bound_body(
    function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]
) -> tuple[onnx.GraphProto, list[str]]:
    """The function's body for this call, and its names for the inputs that the call gives."""
    for what in ("input", "output"):
        given, most = len(getattr(call, what)), len(getattr(function, what))
        if any(getattr(call, what)[most:]):
            raise GraphError(f"it has {given} {what}s, but its function has {most}.")
    if sum(1 for _ in descendants(call, onnx.NodeProto)) > _MAX_PASSED_NODES:
        raise GraphError(
            f"the graphs that it passes on have more than {_MAX_PASSED_NODES:,} nodes."
        )
    inputs = [formal for formal, actual in zip(function.input, call.input, strict=False) if actual]
    count = max((place + 1 for place, name in enumerate(call.output) if name), default=1)
    outputs = [onnx.ValueInfoProto(name=name) for name in function.output[:count]]
    body = onnx.GraphProto(name=function.name, node=function.node, output=outputs)
    values = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
    _bind(body, values, set(function.input) - set(inputs))
    return body, inputs


def _bind(
    graph: onnx.GraphProto, values: Mapping[str, onnx.AttributeProto], absent: Container[str]
) -> None:
    """Fill in the call's attributes. Inputs and attributes that it omits are omitted here too."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for place, attribute in reversed(list(enumerate(node.attribute))):
            name, referred = attribute.name, attribute.ref_attr_name
            if referred in values:
                attribute.CopyFrom(values[referred])
                attribute.name = name
            elif referred:
                del node.attribute[place]
            elif attribute.HasField("g"):
                _bind(attribute.g, values, absent)


def callees(nodes: Iterable[onnx.NodeProto]) -> Counter[FunctionKey]:
    """How many of the nodes, and of those in their subgraphs, call each operator or function."""
    every = (each for node in nodes for each in (node, *descendants(node, onnx.NodeProto)))
    return Counter(key_of(node.domain, node.op_type, node.overload) for node in every)


def key_of(domain: str, name: str, overload: str) -> FunctionKey:
    return "" if domain == "ai.onnx" else domain, name, overload


class CallCounts:
    """Counts the calls that one call expands into, without expanding it.

    Twenty functions that each call the next twice would make a million calls.
    """

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self._callees = {key: callees(function.node) for key, function in functions.items()}
        self._most = MAX_CALLS + sum(each.total() for each in self._callees.values())
        self._verdicts: dict[FunctionKey, bool] = {}

    def is_too_many(self, key: FunctionKey) -> bool:
        """False for a recursive function, which the importer refuses with a better message."""
        if key not in self._verdicts:
            level, total = Counter([key]), 0
            for _ in range(MAX_DEPTH):
                level = self._called_by(level)
                total += level.total()
                if key in level:
                    break
            self._verdicts[key] = total > self._most and key not in level
        return self._verdicts[key]

    def _called_by(self, callers: Counter[FunctionKey]) -> Counter[FunctionKey]:
        called: Counter[FunctionKey] = Counter()
        for caller, times in callers.items():
            for callee, count in self._callees[caller].items():
                if callee in self._callees:
                    called[callee] += times * count
        return called


def standard_call(
    schema: defs.OpSchema, attributes: Mapping[str, object], given: Sequence[bool], outputs: int
) -> onnx.NodeProto:
    """A node for one of ONNX's own functions. `given` says which inputs it has."""
    inputs = [f"x{place}" if is_given else "" for place, is_given in enumerate(given)]
    call = helper.make_node(schema.name, inputs, [f"y{place}" for place in range(outputs)])
    for name, value in attributes.items():
        kind = schema.attributes[name].type.value  # type: ignore[attr-defined]
        call.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return call


def serialized_type(tensor: Tensor | None) -> bytes:
    """A tensor's type as ONNX's function builders take it. A symbolic length becomes unknown."""
    if tensor is None:
        return b""
    dims = [length if isinstance(length, int) else None for length in tensor.shape]
    kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)
    return bytes(kind.SerializeToString())


def standard_function(
    schema: defs.OpSchema, opset: int, call: onnx.NodeProto, types: Sequence[bytes]
) -> tuple[onnx.FunctionProto, int]:
    """ONNX's body for the call, and the opset that it is written in: the nearest to `opset`."""
    bodies: Any = schema  # onnx's type stubs lack the attributes used here
    varying = bodies.context_dependent_function_opset_versions
    versions = [*bodies.function_opset_versions, *varying]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version not in varying:
        data = bodies.get_function_with_opset_version(version)
    else:
        build = bodies.get_context_dependent_function_with_opset_version
        try:
            data = build(version, call.SerializeToString(), list(types))
        except _BUILDER_ERRORS as error:
            raise GraphError(f"ONNX has no body for it: {str(error).splitlines()[0]}") from None
    return onnx.FunctionProto.FromString(data), version
