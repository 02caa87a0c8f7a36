"""Calling an ONNX node. `function_of` chooses what computes it:

1. for a call of one of the model's own functions, that function's body;
2. a function that the user has given to `register_onnx`;
3. opkit's function in `ops/`;
4. the body by which ONNX defines the operator.

A body is a separate graph, and is not inlined, so reports name only the model's own values.
"""

import functools
import inspect
from collections.abc import Callable, Sequence

import opkit.graph.onnx.ops  # noqa: F401  (it fills FUNCTIONS)
from opkit.core.devices import META
from opkit.core.dtypes import float32
from opkit.core.errors import UndecidedError, UnsupportedError
from opkit.core.locks import new_lock
from opkit.core.tensor import Tensor
from opkit.graph.inference.subgraphs import Body
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node
from opkit.graph.ir.sequences import as_fake
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.ops.common import upcast
from opkit.graph.onnx.schemas import (
    EXTRAS,
    check_dtypes,
    checked_call,
    has_body,
    output_dtypes,
    schema_of,
    standard_form,
)
from opkit.graph.onnx.table import (
    FUNCTIONS,
    CustomOp,
    LocalFunction,
    OnnxOp,
    OpFunction,
    Output,
    is_vendors,
    registered,
)

_lock = new_lock()  # models share ONNX's bodies, and inference writes shapes on them


class UnknownRank(TensorShape):
    """An output of a body whose rank could not be inferred, although another output's could."""

    def __init__(self, why: str) -> None:
        super().__init__(None)
        self.why = why


def function_of(node: Node) -> Callable[..., Sequence[Output]]:
    """A function of the node's inputs, its attributes and `device`, which gives its outputs."""
    if isinstance(node.op, LocalFunction):
        return functools.partial(_call_body, node.op.body)
    if not isinstance(node.op, OnnxOp | CustomOp):
        raise UnsupportedError(f"opkit cannot represent {node.op}.")
    if theirs := registered(node.op.name, node.op.opset):
        return lambda *inputs, device, **options: theirs.call(node, inputs, options, device)
    op = standard_form(node.op) or node.op
    function, keywords = _lookup(op)
    if unknown := node.attributes.keys() - (keywords - EXTRAS):
        raise UnsupportedError(f"opkit's {node.op_name} has no attribute {min(unknown)!r}.")
    narrow = op.narrow if isinstance(op, CustomOp) else ()
    if narrow and "narrow" not in keywords:
        raise UnsupportedError(f"opkit's {node.op_name} takes no input of 4 or 2 bits.")

    def checked(*inputs: Tensor | None, device: str, **options: object) -> list[Output]:
        if is_vendors(op):
            inputs = checked_call(function, inputs, options)
        else:
            check_dtypes(op, inputs)
        extras = {"outputs": len(node.outputs), "device": device, "narrow": narrow}
        found = function(*inputs, **options, **{k: extras[k] for k in keywords & extras.keys()})
        results: list[Output] = [found] if isinstance(found, Tensor) else list(found)
        if len(results) < len(node.outputs):
            raise UnsupportedError(f"opkit's {node.op_name} gives only its first output.")
        return results[: len(node.outputs)]

    return checked


@functools.cache
def _lookup(op: OnnxOp | CustomOp) -> tuple[OpFunction, set[str]]:
    """The function for the operator at its opset, and the keywords that it takes."""
    versions = FUNCTIONS.get(op.name, {})
    if versions and isinstance(op, CustomOp) and not is_vendors(op):
        raise UnsupportedError(f"ONNX has no operator {op.name} in opset {op.opset}.")
    since = max((first for first in versions if first <= op.opset), default=None)
    if since is None and has_body(op):
        keywords = {*schema_of(op).attributes, "outputs", "device"}
        return functools.partial(_call_standard_body, op), keywords
    if since is None and op.name.startswith("com.microsoft.nchwc."):
        raise UnsupportedError(
            f"{op.name} has a layout for one kind of CPU, and the file does not say which. "
            "Optimize the model at ONNX Runtime's level ORT_ENABLE_EXTENDED instead."
        )
    if since is None:
        older = f" before opset {min(versions)}" if versions else ""
        raise UnsupportedError(
            f"opkit has no rule for the ONNX operator {op.name}{older}. "
            "Add one with graph.register_onnx."
        )
    parameters = inspect.signature(versions[since]).parameters.values()
    return versions[since], {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def _call_standard_body(
    op: OnnxOp | CustomOp,
    /,
    *inputs: Tensor | None,
    outputs: int,
    device: str,
    **attributes: object,
) -> Sequence[Output]:
    """A body rounds after each of its steps, so it gets 16-bit floats as float32."""
    from opkit.graph.onnx.importer import standard_body  # which loads onnx

    widened = [None if tensor is None else upcast(tensor) for tensor in inputs]
    results = _call_body(standard_body(op, attributes, widened, outputs), *widened, device=device)
    if all(new is old for new, old in zip(widened, inputs, strict=True)):
        return results
    return [
        result.to(dtype) if isinstance(result, Tensor) and result.dtype == float32 else result
        for result, dtype in zip(results, output_dtypes(op, inputs), strict=False)
    ]


def _call_body(graph: Graph, *inputs: Tensor | None, device: str) -> Sequence[Output]:
    given = [tensor for tensor in inputs if tensor is not None]
    body = Body(graph, dict(zip((pull.name for pull in graph.pulls), given, strict=True)), device)
    if device != META.name:
        return body()
    with _lock:
        try:
            return body()
        except UndecidedError as error:
            found = [_as_output(push.outputs[0].shape, str(error)) for push in graph.pushes]
            if all(isinstance(each, UnknownRank) for each in found):
                raise
            return found


def _as_output(shape: TensorShape | None, why: str) -> Output:
    if shape is None or shape.dims is None or shape.dtype is None:
        return UnknownRank(why)
    return as_fake(shape)
