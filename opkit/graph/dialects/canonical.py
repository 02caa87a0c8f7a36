"""loco's canonical dialect. Like ONNX's operators, each node is a function over aten operators.

loco copies shapes without comparing them, and asserts the rest only in debug builds. Here the
operators' own rules check every length.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from opkit.core.conditions import require, require_equal, wrap_axis
from opkit.core.dims import Dim, as_shape
from opkit.core.dtypes import FLOATS
from opkit.core.errors import DTypeError, InvalidValueError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.graph.ir.dialect import Dialect, NodeFunction, dialects
from opkit.graph.ir.nodes import CANONICAL, CONSTANT, PULL, Node, Value
from opkit.graph.ir.shapes import BIAS, DEPTHWISE_FILTER, FEATURE, FILTER, MATRIX, TENSOR
from opkit.kernels.typed import aten

ANY = "any"  # every input in one domain, which the result keeps
Function = TypeVar("Function", bound=Callable[..., Tensor])
Pair = Sequence[int]  # along the height, then the width
Pad = Sequence[int]  # top, bottom, left, right


class NodeType(NamedTuple):
    """The domains that a node takes and gives. Its attributes are its function's keywords."""

    takes: tuple[str, ...]
    gives: str
    function: Callable[..., Tensor]


NODE_TYPES: dict[str, NodeType] = {}  # Pull and ConstGen compute nothing, so they have none


def _node(name: str, takes: Sequence[str], gives: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        NODE_TYPES[name] = NodeType(tuple(takes), gives, function)
        return function

    return register


def _eltwise(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @_node(f"Eltwise{name}", [ANY, ANY], ANY)
    def without_broadcasting(lhs: Tensor, rhs: Tensor) -> Tensor:
        both = f"shapes {lhs.shape} and {rhs.shape}"
        require(lhs.ndim == rhs.ndim, f"{both} must be equal; loco never broadcasts unasked.")
        for axis, lengths in enumerate(zip(lhs.shape, rhs.shape, strict=True)):
            require_equal(*lengths, f"the lengths on axis {axis} of {both}")
        return function(lhs, rhs)


_node("Push", [ANY], ANY)(lambda x: x)
_node("Forward", [ANY], ANY)(lambda x: x)
_node("ReLU", [ANY], ANY)(lambda x: aten.relu(x))
_node("ReLU6", [ANY], ANY)(lambda x: aten.clamp(x, 0, 6))
_node("Tanh", [ANY], ANY)(lambda x: aten.tanh(x))
_node("EltwiseSqrt", [ANY], ANY)(lambda x: aten.sqrt(x))
_eltwise("Add", lambda a, b: a + b)
_eltwise("Sub", lambda a, b: a - b)
_eltwise("Mul", lambda a, b: a * b)
_eltwise("Div", lambda a, b: aten.div(a, b, rounding_mode=None if a.dtype in FLOATS else "trunc"))
_eltwise("Max", lambda a, b: aten.maximum(a, b))
_node("MatMul", [MATRIX, MATRIX], MATRIX)(lambda lhs, rhs: aten.mm(lhs, rhs))


def _codec(name: str, domain: str, letters: str) -> None:
    """`layout` spells the tensor's axes in the domain's `letters`, such as "NHWC"."""

    def checked(layout: str) -> str:
        if not isinstance(layout, str) or sorted(layout) != sorted(letters):
            raise InvalidValueError(f"'layout' must be an order of {letters!r}, found {layout!r}.")
        return layout

    @_node(f"{name}Encode", [TENSOR], domain)
    def encode(x: Tensor, *, layout: str = letters) -> Tensor:
        require(x.ndim == len(letters), f"shape {x.shape} does not have the axes {layout}.")
        return aten.permute(x, [checked(layout).index(letter) for letter in letters])

    @_node(f"{name}Decode", [domain], TENSOR)
    def decode(x: Tensor, *, layout: str = letters) -> Tensor:
        return aten.permute(x, [letters.index(letter) for letter in checked(layout)])


_codec("Feature", FEATURE, "NCHW")
_codec("Filter", FILTER, "NCHW")
_codec("DepthwiseFilter", DEPTHWISE_FILTER, "MCHW")
_codec("Matrix", MATRIX, "HW")
_codec("Bias", BIAS, "C")


@_node("TensorBiasAdd", [TENSOR, BIAS], TENSOR)
def bias_add(value: Tensor, bias: Tensor, *, axis: int) -> Tensor:
    require(value.ndim > 0, "a 0-dim tensor has no axis to add a bias along.")
    axis = wrap_axis(axis, value.ndim, "axis")
    require_equal(bias.shape[0], value.shape[axis], f"the bias and axis {axis} of {value.shape}")
    return value + aten.reshape(bias, [value.shape[axis], *[1] * (value.ndim - axis - 1)])


_node("FeatureBiasAdd", [FEATURE, BIAS], FEATURE)(lambda value, bias: bias_add(value, bias, axis=1))


def _ints(values: Any, count: int, least: int, name: str) -> list[int]:
    is_list = isinstance(values, list | tuple) and len(values) == count
    if not is_list or not all(isinstance(n, int) and n >= least for n in values):
        raise InvalidValueError(f"{name!r} needs {count} ints of {least} or more, not {values!r}.")
    return list(values)


def _padded(ifm: Tensor, window: Sequence[Dim], stride: Pair, pad: Pad, value: float = 0) -> Tensor:
    """loco wants the last window to end exactly at the edge, where ONNX would drop a remainder."""
    top, bottom, left, right = _ints(pad, 4, 0, "pad")
    padded = aten.constant_pad_nd(ifm, [left, right, top, bottom], value)
    steps = _ints(stride, 2, 1, "stride")
    for length, size, step in zip(padded.shape[2:], window, steps, strict=True):
        require(
            (length - size) % step == 0,
            f"windows of {size} at stride {step} do not tile a padded length of {length}.",
        )
    return padded


_NO_PAD = (0, 0, 0, 0)


@_node("MaxPool2D", [FEATURE], FEATURE)
def max_pool(ifm: Tensor, *, window: Pair, stride: Pair = (1, 1), pad: Pad = _NO_PAD) -> Tensor:
    padded = _padded(ifm.to("float64"), _ints(window, 2, 1, "window"), stride, pad, -float("inf"))
    return aten.max_pool2d_with_indices(padded, window, stride)[0].to(ifm.dtype)


@_node("AvgPool2D", [FEATURE], FEATURE)
def avg_pool(
    ifm: Tensor,
    *,
    window: Pair,
    stride: Pair = (1, 1),
    pad: Pad = _NO_PAD,
    convention: str = "valid",
) -> Tensor:
    """With "full" the padding counts as zeros; with "valid" it does not count."""
    if convention not in ("valid", "full"):
        raise InvalidValueError(f"'convention' must be 'valid' or 'full', found {convention!r}.")
    size = _ints(window, 2, 1, "window")

    def means(x: Tensor) -> Tensor:
        return aten.avg_pool2d(_padded(x, size, stride, pad), size, stride)

    return means(ifm) if convention == "full" else means(ifm) / means(aten.full_like(ifm, 1))


@_node("Conv2D", [FEATURE, FILTER], FEATURE)
def conv(ifm: Tensor, ker: Tensor, *, stride: Pair = (1, 1), pad: Pad = _NO_PAD) -> Tensor:
    padded = _padded(ifm, ker.shape[2:], stride, pad)
    return aten.convolution(padded, ker, None, stride, [0], [1], False, [0], 1)


@_node("DepthwiseConv2D", [FEATURE, DEPTHWISE_FILTER], FEATURE)
def depthwise(ifm: Tensor, ker: Tensor, *, stride: Pair = (1, 1), pad: Pad = _NO_PAD) -> Tensor:
    multiplier, depth, *window = ker.shape
    require_equal(ifm.shape[1], depth, "the depths of the feature and the filter")
    weight = aten.reshape(aten.transpose(ker, 0, 1), [depth * multiplier, 1, *window])
    padded = _padded(ifm, window, stride, pad)
    return aten.convolution(padded, weight, None, stride, [0], [1], False, [0], depth)


@_node("TransposedConv2D", [FEATURE, FILTER], FEATURE)
def transposed(ifm: Tensor, ker: Tensor, *, stride: Pair = (1, 1), pad: Pad = _NO_PAD) -> Tensor:
    top, bottom, left, right = _ints(pad, 4, 0, "pad")
    weight, steps = aten.transpose(ker, 0, 1), _ints(stride, 2, 1, "stride")
    whole = aten.convolution(ifm, weight, None, steps, [0], [1], True, [0], 1)
    return aten.constant_pad_nd(whole, [-left, -right, -top, -bottom])


@_node("FixedReshape", [TENSOR], TENSOR)
def fixed_reshape(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return aten.reshape(x, _ints(dims, len(as_shape(dims, "dims")), 0, "dims"))


@_node("TensorSoftmax", [TENSOR], TENSOR)
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return aten._softmax(x, axis, False)


@_node("TensorConcat", [TENSOR, TENSOR], TENSOR)
def concat(lhs: Tensor, rhs: Tensor, *, axis: int) -> Tensor:
    require(lhs.ndim == rhs.ndim, f"shapes {lhs.shape} and {rhs.shape} must have the same rank.")
    return aten.cat([lhs, rhs], axis)


@_node("TensorBroadcast", [TENSOR], TENSOR)
def broadcast(x: Tensor, *, mapping: Mapping[int, int]) -> Tensor:
    """`mapping` gives the new length of each axis that stretches."""
    if not isinstance(mapping, Mapping) or not all(axis in range(x.ndim) for axis in mapping):
        raise InvalidValueError(f"'mapping' must map axes of {x.shape} to lengths: {mapping!r}.")
    return aten.expand(x, [mapping.get(axis, -1) for axis in range(x.ndim)])


@_node("TensorReduce", [TENSOR], TENSOR)
def reduce(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """The mean, which is loco's only reduction. The axes stay, at length 1."""
    return aten.mean(x, axes, True) if axes else x


@_node("TensorTranspose", [TENSOR], TENSOR)
def transpose(x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return aten.permute(x, perm)


@_node("TensorConstantPad", [TENSOR, TENSOR], TENSOR)
def constant_pad(x: Tensor, constant: Tensor, *, padding: Sequence[Pair]) -> Tensor:
    """`padding` has a pair (front, back) for each axis."""
    require(constant.descriptor.numel == 1, f"the constant has shape {constant.shape}, not one.")
    is_list = isinstance(padding, list | tuple) and len(padding) == x.ndim
    require(is_list, f"'padding' needs a pair for each axis of {x.shape}, found {padding!r}.")
    pad = [width for pair in reversed(padding) for width in _ints(pair, 2, 0, "padding")]
    inside = aten.constant_pad_nd(aten.full_like(x, True, dtype="bool"), pad, False)
    return aten.where(inside, aten.constant_pad_nd(x, pad), aten.reshape(constant, []))


class Canonical(Dialect):
    """Pull and ConstGen nodes belong to it too, though the interpreter gives them their tensors."""

    def function(self, node: Node) -> NodeFunction:
        """It is held to loco's type rule: one dtype goes in, and the same comes out."""

        def checked(*inputs: Tensor, device: str, **attributes: object) -> list[Tensor]:
            first, *others = (tensor.dtype for tensor in inputs)
            if any(dtype != first for dtype in others):
                raise DTypeError(f"its inputs must have one dtype, found {first} and {others[0]}.")
            result = NODE_TYPES[node.op].function(*inputs, **attributes)
            if result.dtype != first:
                raise DTypeError(f"its input must be floating, found {first}.")
            return [result]

        return checked

    def domain(self, node: Node) -> str | None:
        gives = NODE_TYPES[node.op].gives if node.op in NODE_TYPES else TENSOR
        return next((value.domain for value in node.inputs), None) if gives == ANY else gives

    def problems(self, node: Node) -> Iterator[str]:
        if node.op in NODE_TYPES:
            yield from _argument_problems(node)
            yield from _attribute_problems(node)
        elif not (node.op in (PULL, CONSTANT) and node.attributes):
            hint = did_you_mean(node.op, NODE_TYPES)
            advice = "for data, use g.pull or g.constant"
            yield f"there is no canonical node {node.op!r}; {advice}.{hint}"

    def is_pure(self, node: Node) -> bool:
        return True


dialects[CANONICAL] = Canonical()


def _argument_problems(node: Node) -> Iterator[str]:
    takes = NODE_TYPES[node.op].takes
    if len(node.arguments) > len(takes):
        yield f"it takes {len(takes)} arguments, found {len(node.arguments)}."
    for place, wanted in enumerate(takes):
        value = node.arguments[place] if place < len(node.arguments) else None
        if not isinstance(value, Value):
            yield f"argument {place} is missing."
            continue
        domain = node.outputs[0].domain if wanted == ANY else wanted
        if None not in (domain, value.domain) and value.domain != domain:
            yield f"argument {place} must be a {domain}, but {value.name!r} is a {value.domain}."


def _attribute_problems(node: Node) -> Iterator[str]:
    required = _attributes(node.op)
    for name in node.attributes:
        if name not in required:
            yield f"it has no attribute {name!r}.{did_you_mean(name, required)}"
    for name, is_required in required.items():
        if is_required and name not in node.attributes:
            yield f"attribute {name!r} is missing."


@functools.cache
def _attributes(op: str) -> dict[str, bool]:
    parameters = inspect.signature(NODE_TYPES[op].function).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}
