"""What ONNX's schemas say about an operator: its inputs, their types, and whether it has a body.

`onnx` is imported inside the functions, because `import opkit.graph` must not load it. Its type
stubs lack a schema's attributes about bodies, which is the reason for the casts.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast, get_args, get_origin

from opkit.core import dtypes
from opkit.core.dtypes import DType
from opkit.core.errors import DTypeError, GraphError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.table import CustomOp, OnnxOp, OpFunction

if TYPE_CHECKING:
    from onnx.defs import OpSchema

# ONNX Runtime has these in ONNX's own domain at every opset, and its optimizer writes them.
_RUNTIME_OPERATORS = {
    "LayerNormalization": OnnxOp("LayerNormalization", 17),
    "SimplifiedLayerNormalization": OnnxOp("RMSNormalization", 23),
    "ThresholdedRelu": OnnxOp("ThresholdedRelu", 10),
}
EXTRAS = frozenset({"outputs", "device", "narrow"})  # keywords that are no attributes
_TYPE_NAMES = {"float32": "float", "float64": "double"}  # where ONNX's differ from NumPy's


class _FormalInput(NamedTuple):
    name: str
    type_variable: str  # empty where the dtypes of a variadic input may differ
    allowed: set[str]


def standard_form(op: OnnxOp | CustomOp) -> OnnxOp | None:
    """The standard operator for one that ONNX Runtime accepts although the opset lacks it."""
    return _RUNTIME_OPERATORS.get(op.name) if isinstance(op, CustomOp) else None


@functools.cache
def schema_of(op: OnnxOp | CustomOp) -> "OpSchema":
    from onnx import defs

    return defs.get_schema(op.name, op.opset)


@functools.cache
def has_body(op: OnnxOp | CustomOp) -> bool:
    """Whether ONNX defines the operator as a function, that is, as a graph of other operators."""
    from onnx import defs

    if not defs.has(op.name, op.opset):
        return False
    return bool(cast(Any, schema_of(op)).has_function) or has_varying_body(op)


def has_varying_body(op: OnnxOp | CustomOp) -> bool:
    """Whether its body is built anew from each node's attributes and input types."""
    return bool(cast(Any, schema_of(op)).has_context_dependent_function)


def dtype_of(code: int, attribute: str = "") -> DType:
    """The dtype for a value of ONNX's `TensorProto.DataType`."""
    from onnx import TensorProto, helper

    for dtype in dtypes.REAL:
        if helper.np_dtype_to_tensor_dtype(dtype) == code:
            return dtype
    if code not in TensorProto.DataType.values():
        raise InvalidValueError(f"ONNX has no element type {code}.")
    asked = f", which {attribute!r} asks for" if attribute else ""
    raise UnsupportedError(f"opkit has no dtype {TensorProto.DataType.Name(code).lower()}{asked}.")


def code_of(dtype: DType) -> int:
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(dtype))


def types_of(formal: "OpSchema.FormalParameter", schema: "OpSchema") -> set[str]:
    """The types that an input or output may have. Its own `types` is broken in onnx 1.20."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return set(allowed.get(formal.type_str, [formal.type_str]))


@functools.cache
def _formal_inputs(op: OnnxOp | CustomOp) -> list[_FormalInput]:
    schema = schema_of(op)
    return [
        _FormalInput(
            each.name, each.type_str if each.is_homogeneous else "", types_of(each, schema)
        )
        for each in schema.inputs
    ]


def check_dtypes(op: OnnxOp | CustomOp, inputs: Sequence[Tensor | None]) -> None:
    """Refuse dtypes that the schema does not allow. aten would promote them, and ONNX does not."""
    formals = _formal_inputs(op)
    chosen: dict[str, DType] = {}
    for place, tensor in enumerate(inputs):
        name, variable, allowed = formals[min(place, len(formals) - 1)]
        if tensor is None:
            if place >= len(formals) - 1 and len(inputs) > len(formals):
                raise GraphError(f"input {place} is left out, but {name!r} is not optional.")
            continue
        kind = f"tensor({_TYPE_NAMES.get(tensor.dtype.name, tensor.dtype)})"
        if (kind if isinstance(tensor, Tensor) else f"seq({kind})") not in allowed:
            found = tensor.dtype if isinstance(tensor, Tensor) else f"a sequence of {tensor.dtype}"
            remedy = " It must be a sequence." if f"seq({kind})" in allowed else ""
            raise DTypeError(f"in opset {op.opset}, {name!r} cannot be {found}.{remedy}")
        if variable and chosen.setdefault(variable, tensor.dtype) != tensor.dtype:
            raise DTypeError(
                f"its inputs must have one dtype, found {chosen[variable]} and {tensor.dtype}.\n"
                "ONNX does not promote: the model needs a Cast."
            )


@functools.cache
def _parameters(function: OpFunction) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def checked_call(
    function: OpFunction, inputs: Sequence[Tensor | None], attributes: Mapping[str, object]
) -> tuple[Tensor | None, ...]:
    """Hold a vendor's node to its function's signature. Returns an input for each parameter."""
    parameters = _parameters(function)
    formals = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    rest = next((each for each in parameters if each.kind is each.VAR_POSITIONAL), None)
    given = [*inputs, *[None] * (len(formals) - len(inputs))]
    for place, tensor in enumerate(given):
        formal = formals[place] if place < len(formals) else rest
        if formal is None and tensor is not None:
            raise UnsupportedError(
                f"opkit implements its first {len(formals)} inputs, not {place}."
            )
        if formal is not None and not isinstance(tensor, formal.annotation):
            raise GraphError(f"input {place}, {formal.name!r}, must be given, as a tensor.")
    for formal in (each for each in parameters if each.kind is each.KEYWORD_ONLY):
        if formal.name in attributes and not _fits(attributes[formal.name], formal.annotation):
            raise GraphError(f"attribute {formal.name!r} cannot be {attributes[formal.name]!r}.")
        if formal.default is formal.empty and formal.name not in (*attributes, *EXTRAS):
            raise GraphError(f"it needs the attribute {formal.name!r}.")
    return tuple(given if rest else given[: len(formals)])


def _fits(value: object, annotation: object) -> bool:
    if get_origin(annotation) is Sequence:
        return isinstance(value, list) and all(_fits(x, get_args(annotation)[0]) for x in value)
    if options := get_args(annotation):  # a union
        return any(_fits(value, option) for option in options)
    return type(value) is annotation or (annotation is float and type(value) is int)


def output_dtypes(op: OnnxOp | CustomOp, inputs: Sequence[Tensor | None]) -> list[DType]:
    """For each output, the dtype of the input with its type variable, or else of the first one."""
    pairs = zip(schema_of(op).inputs, inputs, strict=False)
    given = {formal.type_str: tensor.dtype for formal, tensor in pairs if tensor is not None}
    return [given.get(each.type_str, next(iter(given.values()))) for each in schema_of(op).outputs]
