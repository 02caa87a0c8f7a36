"""Which function stands for an ONNX operator, and the checks that all of them share.

How to write one (the readers are in `opkit.graph.ir.fake_tensor`):

- Inputs come in order, None where left out, and attributes by keyword. The keywords `outputs` and
  `device`, if the function has them, bring the node's number of outputs and where it runs.
- Lengths may be symbolic: compare them only through known, require, require_equal, broadcast and
  select. Require only what ONNX Runtime does, since every condition is reported and built upon.
- Read an operand with `partial_elements` (ints and expressions), `numbers` (floats too) or `truth`.
  Each gives None for what is unknown, which happens on "meta" alone. Where that decides a length,
  use `unknown_length(name)` and return `FakeTensor(dims, dtype)`, so that the rank and the other
  lengths survive; `lengths` does the first by itself. `elements` raises instead, which loses the
  whole shape, and so suits operands such as axes. Read nothing on "meta" that only values need.
- The elements of small results are followed through the aten calls. `tensor_of` makes a tensor.
- A subgraph arrives as a `subgraphs.Body`: `body(*inputs, when=...)` runs it, or infers it.
- On "meta", a result of unknown rank may be returned as `TensorShape(None, dtype)`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from opkit.core.errors import DTypeError, GraphError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.dispatch.lookup import ops
from opkit.graph.ir.nodes import Node
from opkit.graph.onnx.ops.bodies import LocalFunction, defining_schema, from_body
from opkit.graph.onnx.ops.registered import registered

Function = TypeVar("Function", bound=Callable[..., Any])

aten = ops.aten
NEWEST_OPSET = 29  # that the functions have been held to
FUNCTIONS: dict[str, dict[int, Callable[..., Any]]] = {}  # by name, then by the first opset
TAGS: dict[str, frozenset[Tag]] = {}  # by name


class OnnxOp(NamedTuple):
    """An operator as one model means it: the same name has meant different things over time."""

    name: str
    opset: int


class CustomOp(NamedTuple):
    """An operator for which ONNX has no schema, such as a vendor's. Its name holds its domain."""

    name: str
    opset: int
    omitted: tuple[int, ...] = ()  # the places of the outputs that the node leaves out


# ONNX Runtime has these in ONNX's own domain at every opset, and its optimizer writes them.
_RUNTIME_OPERATORS = {
    "LayerNormalization": OnnxOp("LayerNormalization", 17),
    "SimplifiedLayerNormalization": OnnxOp("RMSNormalization", 23),
    "ThresholdedRelu": OnnxOp("ThresholdedRelu", 10),
}


def standard_form(op: OnnxOp | CustomOp) -> OnnxOp | None:
    """For an operator that the runtime has and the model's opset lacks, ONNX's of that meaning."""
    return _RUNTIME_OPERATORS.get(op.name) if isinstance(op, CustomOp) else None


def operator(name: str, since: int = 1, tags: Iterable[Tag] = ()) -> Callable[[Function], Function]:
    """Decorate a function that takes the inputs in order and the attributes by keyword.

    It returns all the outputs that it can give; a node takes as many as it has.
    """

    def register(function: Function) -> Function:
        FUNCTIONS.setdefault(name, {})[since] = function
        TAGS[name] = TAGS.get(name, frozenset()).union(tags)
        return function

    return register


def function_of(node: Node) -> Callable[..., Any]:
    """The function for a node, with the checks of ONNX's own schema in front."""
    if isinstance(node.op, LocalFunction):
        return node.op
    if not isinstance(node.op, OnnxOp | CustomOp):
        raise UnsupportedError(f"opkit cannot represent {node.op}.")
    if theirs := registered(node.op.name, node.op.opset):
        return lambda *inputs, device, **options: theirs.call(node, inputs, options, device)
    op = standard_form(node.op) or node.op
    function, attributes = _lookup(op)
    if unknown := node.attributes.keys() - (attributes - {"outputs", "device"}):
        raise UnsupportedError(f"opkit's {node.op.name} has no attribute {min(unknown)!r}.")

    def checked(*inputs: Tensor | None, device: str, **options: Any) -> list[Any]:
        _check_dtypes(op, inputs)
        extras = {"outputs": len(node.outputs), "device": device}
        found = function(*inputs, **options, **{k: extras[k] for k in attributes & extras.keys()})
        results = list(found) if isinstance(found, list | tuple) else [found]
        if len(results) < len(node.outputs):
            raise UnsupportedError(f"opkit's {node.op.name} gives only its first output.")
        return results[: len(node.outputs)]

    return checked


@functools.cache
def _lookup(op: OnnxOp | CustomOp) -> tuple[Callable[..., Any], set[str]]:
    versions = FUNCTIONS.get(op.name, {})
    if versions and isinstance(op, CustomOp):
        raise UnsupportedError(f"ONNX has no operator {op.name} in opset {op.opset}.")
    since = max((first for first in versions if first <= op.opset), default=None)
    if since is None and (schema := defining_schema(op.name, op.opset)):
        return from_body(op.name, op.opset), {*schema.attributes, "outputs", "device"}
    if since is None:
        older = f" before opset {min(versions)}" if versions else ""
        raise UnsupportedError(
            f"opkit has no rule for the ONNX operator {op.name}{older}. "
            "Add one with graph.register_onnx."
        )
    parameters = inspect.signature(versions[since]).parameters.values()
    return versions[since], {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


@functools.cache
def _formal_inputs(op: OnnxOp | CustomOp) -> list[tuple[str, str, set[str]]]:
    """Each input's name, type variable (none where dtypes may differ) and allowed types."""
    from onnx import defs

    schema = defs.get_schema(op.name, op.opset)
    return [
        (formal.name, formal.type_str if formal.is_homogeneous else "", types_of(formal, schema))
        for formal in schema.inputs
    ]


def types_of(formal: Any, schema: Any) -> set[str]:
    """The types that an input or output may have. Its own `types` is broken in onnx 1.20."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return set(allowed.get(formal.type_str, [formal.type_str]))


def _check_dtypes(op: OnnxOp | CustomOp, inputs: Sequence[Tensor | None]) -> None:
    """ONNX never promotes, where the aten operators behind it would."""
    formals = _formal_inputs(op)
    chosen: dict[str, Any] = {}
    for place, tensor in enumerate(inputs):
        name, variable, allowed = formals[min(place, len(formals) - 1)]
        if tensor is None:
            if place >= len(formals) - 1 and len(inputs) > len(formals):
                raise GraphError(f"input {place} is left out, but {name!r} is not optional.")
            continue
        spelled = {"float32": "float", "float64": "double"}.get(tensor.dtype.name, tensor.dtype)
        if f"tensor({spelled})" not in allowed:
            raise DTypeError(f"in opset {op.opset}, {name!r} cannot be {tensor.dtype}.")
        if variable and chosen.setdefault(variable, tensor.dtype) != tensor.dtype:
            raise DTypeError(
                f"its inputs must have one dtype, found {chosen[variable]} and {tensor.dtype}.\n"
                "ONNX does not promote: the model needs a Cast."
            )
