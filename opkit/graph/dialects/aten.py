"""The aten dialect: calls of registered operators, arithmetic on lengths, and checks.

A program that is exported for any size computes with its sizes: `x.view(x.size(0) * 2, -1)`. The
nodes named sym_* do that. Each holds its number in a 0-dim tensor, which data propagation knows.

A check tests, each time the graph runs, what export or capture assumed about a value. It gives a
0-dim bool, which inference knows to be true if the inputs' sizes settle the check.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkit.core import dims
from opkit.core.conditions import fresh_dim, known, require, wrap_axis
from opkit.core.devices import META
from opkit.core.dims import Condition, Dim, SymDim, Truth
from opkit.core.dtypes import FLOATS, DType, bool_, tensor_dtype
from opkit.core.errors import InvalidValueError, UndecidedError, UnsupportedError, ZeroDivisorError
from opkit.core.shape_env import current
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Argument
from opkit.dispatch.table import ALIAS_KEYS
from opkit.graph.dialects.out_call import OUT_CALL, out_call
from opkit.graph.inference.element_rules import applied, converted
from opkit.graph.inference.meta_rule import list_length
from opkit.graph.inference.subgraphs import Body, branch
from opkit.graph.ir.dialect import NodeFunction, TensorDialect, dialect_of, dialects, is_pure
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    contents_of,
    is_small,
    not_known,
    partial_elements,
    tensor_of,
    truth,
)
from opkit.graph.ir.graph import Graph, subgraphs_of
from opkit.graph.ir.nodes import (
    ASSERT,
    ASSERT_EQUAL,
    ASSERT_SHAPE,
    ATEN,
    CONSTANT,
    PULL,
    PUSH,
    Node,
    Value,
    is_a,
    is_check,
    substituted,
)
from opkit.graph.ir.shapes import NUMBER, TENSOR, Element, Ratio, TensorShape, assume


class _Unknown(NamedTuple):
    """A number that data propagation could not work out."""

    name: str
    example: Any  # of the same type
    ratio: Ratio | None = None  # if it is a float that follows from the named lengths


def _number(tensor: Tensor, name: str) -> Any:
    (element,) = contents_of(tensor, name)
    kind = float if tensor.dtype in FLOATS else bool if tensor.dtype == bool_ else int
    if isinstance(element, SymDim) and kind is not float:
        return element if kind is int else truth(tensor, name)
    if isinstance(element, int | float):
        return kind(element)
    return _Unknown(name, kind(1), element if isinstance(element, Ratio) else None)


# The operators that work on symbolic lengths, and then those that need plain numbers.
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "sym_size": lambda x, dim: x.shape[wrap_axis(dim, x.ndim)],
    "sym_numel": lambda x: x.descriptor.numel,
    "sym_item": lambda x: _number(x, "item"),
    "sym_min": dims.minimum,
    "sym_max": dims.maximum,
    "sym_sum": sum,
    **{f"sym_{n}": getattr(operator, n) for n in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{f"sym_{n}": getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": dims.negated,
    "sym_ite": dims.select,
}
_PLAIN: dict[str, Callable[..., Any]] = {
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
    "sym_int": int,
    "sym_round": round,
    **{f"sym_{n}": getattr(math, n) for n in ("ceil", "floor", "trunc", "sqrt", "log2")},
    **{
        f"sym_{n}": getattr(operator, n)
        for n in ("truediv", "pow", "pos", "lshift", "rshift", "xor")
    },
    "sym_abs": abs,
}
# Those that data propagation follows through floats, by the names of its element rules.
_ON_RATIOS = {f"sym_{n}": n for n in ("add", "sub", "mul", "neg", "floor", "ceil", "trunc")}
_ON_RATIOS |= {"sym_truediv": "div", "sym_int": "trunc", "sym_min": "minimum", "sym_max": "maximum"}
NUMBER_OPS = {*_SYMBOLIC, *_PLAIN}
_SIZED_BY_SCALARS = {"aten::arange"}  # the others take their sizes as SymInts
# Values have no strides, so whether a view is possible must not matter.
_RESHAPES = {
    "aten::view": "reshape",
    "aten::_unsafe_view": "reshape",
    "aten::view_as": "reshape_as",
}
COND, SQUEEZE = "cond", "traced_squeeze"
_ROUNDED = "it is rounded from a float, which no integer formula gives at every size."


class Aten(TensorDialect):
    """A node's `op` is an Operator, or a name: of a number operator, a check, or a constant here.

    Any other name is that of something which opkit lacks. The attribute `why` may say more.
    """

    def function(self, node: Node) -> NodeFunction:
        if why := _why_missing(node):
            raise UnsupportedError(why)
        if is_check(node):
            return _check_function(node)
        if isinstance(node.op, str) and node.op in _FUNCTIONS:
            return _FUNCTIONS[node.op]
        has_numbers = any(value.domain == NUMBER for value in node.inputs)

        def call(*args: Any, device: str, **kwargs: Any) -> list[Tensor]:
            if has_numbers:
                args, kwargs = _read((node.arguments, node.attributes), (args, kwargs))
            if isinstance(node.op, Operator):
                return tensors_in(_call(node.op, args, kwargs, device, has_numbers))
            if node.op == OUT_CALL:
                return out_call(*args, **kwargs, device=device)
            return [_arithmetic(node.op, args, device, **kwargs)]

        return call

    def domain(self, node: Node) -> str | None:
        return NUMBER if isinstance(node.op, str) and node.op in NUMBER_OPS else TENSOR

    def is_pure(self, node: Node) -> bool:
        if isinstance(node.op, Operator):
            return is_pure_op(node.op)
        if node.op == COND:
            return all(map(is_pure, _inner_nodes(node)))
        return _is_builtin(node)  # a check, too, passes or fails alike each time

    def why_unsupported(self, node: Node) -> str | None:
        """A node that `follows` is unknown only because an input is, which has the reason."""
        return (
            None
            if isinstance(node.op, str) and "follows" in node.attributes
            else _why_missing(node)
        )

    def count_outputs(self, call: Node) -> int:
        return list_length(call)


dialects[ATEN] = Aten()
_CPU_PATH = {"CPU", "BackendSelect", "ADInplaceOrView", "AutogradCPU", *ALIAS_KEYS}


def _is_builtin(node: Node) -> bool:
    return is_check(node) or node.op in NUMBER_OPS or node.op in _FUNCTIONS


def _inner_nodes(node: Node) -> list[Node]:
    nodes = (each for graph in subgraphs_of(node) for each in graph.nodes)
    return [each for each in nodes if not is_a(each, PULL, PUSH, CONSTANT)]


def _why_missing(node: Node) -> str | None:
    if isinstance(node.op, Operator) or node.op == OUT_CALL:
        return None
    if not _is_builtin(node):
        return str(node.attributes.get("why", f"opkit has no operator {node.op}."))
    inner = (dialect_of(each).why_unsupported(each) for each in _inner_nodes(node))
    reasons = " ".join(dict.fromkeys(filter(None, inner)))
    return f"in a branch, {reasons}" if reasons else None


def has_known_kernels(op: Operator) -> bool:
    """Whether every kernel that a CPU call passes is opkit's own, or derived by a pattern."""
    kernels = [kernel for kernel in op.kernels if kernel.key in _CPU_PATH]
    return bool(kernels) and all(kernel.is_own for kernel in kernels)


def is_pure_op(op: Operator) -> bool:
    """Whether it is tagged pure, and nobody has overridden one of its kernels since."""
    return Tag.pure in op.tags and all(k.is_own for k in op.kernels if k.key in _CPU_PATH)


def without_defaults(op: Operator, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults, which a mode gets too but a reader of the graph does not need."""
    defaults = {a.name: repr(a.default) for a in op.schema.arguments if a.default_text}
    return {name: value for name, value in kwargs.items() if repr(value) != defaults.get(name)}


def _read(written: Any, given: Any) -> Any:
    """The arguments, with a number in place of each tensor that holds one."""
    if isinstance(written, Value):
        return _number(given, written.name) if written.domain == NUMBER else given
    if isinstance(given, dict):
        return {name: _read(written[name], item) for name, item in given.items()}
    return type(given)(map(_read, written, given)) if type(given) in (list, tuple) else given


def _call(op: Operator, args: Any, kwargs: dict[str, Any], device: str, has_numbers: bool) -> Any:
    arguments = {argument.name: argument for argument in op.schema.arguments}
    unknown: list[object] = []
    if has_numbers:
        substituted((args, kwargs), _Unknown | Condition, unknown.append)
        args = [_usable(op, each, arg) for each, arg in zip(arguments.values(), args, strict=False)]
        kwargs = {name: _usable(op, arguments[name], arg) for name, arg in kwargs.items()}
    if "device" in arguments and arguments["device"].kwarg_only:
        kwargs["device"] = device  # values have no device: a factory follows the graph
    if op.name in _RESHAPES:
        return getattr(ops.aten, _RESHAPES[op.name])(*args, *kwargs.values())
    results = op(*args, **kwargs)
    # Elements that were propagated from a number's stand-in are not the real ones.
    return substituted(results, Tensor, FakeTensor.like) if unknown else results


def _usable(op: Operator, argument: Argument, value: Any) -> Any:
    """An unknown operand is replaced by any number of its type. An unknown size is an error."""
    is_option = str(argument.type) in ("float", "float?") and not argument.name.startswith("scales")
    is_operand = is_option or (
        argument.type.leaf.kind in ("Tensor", "Scalar") and op.schema.name not in _SIZED_BY_SCALARS
    )

    def example(unknown: _Unknown | Condition) -> Any:
        if not is_operand:
            raise UndecidedError(not_known(getattr(unknown, "name", argument.name)))
        return _example(unknown)

    return substituted(value, _Unknown | Condition, example)


def _example(number: Any) -> Any:
    """A plain number of the same type."""
    if isinstance(number, _Unknown):
        return number.example
    return True if isinstance(number, Condition) else 1 if isinstance(number, SymDim) else number


def _keeps_symbols(name: str, numbers: list[Any]) -> bool:
    if name not in _SYMBOLIC or any(isinstance(n, float | _Unknown) for n in numbers):
        return False
    are_truths = [isinstance(n, bool | Condition) for n in numbers]
    if name in ("sym_and", "sym_or", "sym_not"):
        return all(are_truths)
    return name == "sym_item" or not any(are_truths[name == "sym_ite" :])


def _arithmetic(name: str, args: Any, device: str, is_length: bool = False) -> Tensor:
    """`is_length` says that the result is never negative, so a fresh symbol can stand for it."""
    numbers = [n for arg in args for n in (arg if isinstance(arg, list) else [arg])]
    numbers = [n for n in numbers if n is not None]  # as in round(x, None)
    if all(isinstance(n, int | float) for n in numbers):
        result: object = _on_plain_numbers(name, args)
    elif _keeps_symbols(name, numbers):
        result = _SYMBOLIC[name](*args)
    else:  # only its type can be had
        examples = substituted(args, SymDim | Condition | _Unknown, _example)
        result = _Unknown(name, (_PLAIN.get(name) or _SYMBOLIC[name])(*examples))
    dtype = {bool: "bool", float: "float64"}.get(type(_example(result)), "int64")
    if isinstance(result, Condition):
        result = dims.select(result, 1, 0)
    elif isinstance(result, _Unknown):
        result = _through_floats(name, numbers, tensor_dtype(dtype))
    if result is None and is_length:
        result = fresh_dim(not_known("item") if name == "sym_item" else _ROUNDED)
    return tensor_of([result], (), dtype, device)


def _on_plain_numbers(name: str, args: Sequence[object]) -> object:
    try:
        return (_PLAIN.get(name) or _SYMBOLIC[name])(*args)
    except ZeroDivisionError:
        raise ZeroDivisorError(f"it divides by 0, with the operands {list(args)}.") from None
    except (OverflowError, ValueError) as error:
        raise InvalidValueError(f"it has no result for {list(args)}: {error}.") from None


def _through_floats(name: str, numbers: list[Any], dtype: DType) -> Element:
    """Such as `int(0.5 * n)`. None unless floats compute it exactly."""
    operands = [each.ratio if isinstance(each, _Unknown) else each for each in numbers]
    if any(isinstance(each, Condition) for each in operands):
        return None
    if name == "sym_float":
        return converted(operands[0], dtype)
    return applied(_ON_RATIOS[name], operands, dtype) if name in _ON_RATIOS else None


def _cond(
    test: Tensor, *operands: Tensor, then_branch: Graph, else_branch: Graph, device: str
) -> Sequence[Tensor | TensorShape]:
    """`torch.cond`. Its branches take the operands, and read nothing else from outside."""
    return branch(test, Body(then_branch, {}, device), Body(else_branch, {}, device), *operands)


def _traced_squeeze(x: Tensor, axes: list[int], *, device: str) -> list[Tensor]:
    """Export traces a dynamic length as 2 or more, so its later calls expect that axis to stay."""
    dropped = [axis for axis in axes if known(x.shape[axis] == 1)]
    for axis in (axis for axis in axes if axis not in dropped):
        assume(x.shape[axis] != 1, "as an axis of length 1 would be squeezed away.")
    return [ops.aten.squeeze.dims(x, dropped)]


_FUNCTIONS: dict[str, Callable[..., Sequence[Tensor | TensorShape]]] = {
    COND: _cond,
    SQUEEZE: _traced_squeeze,
}


def _is_true(x: Tensor) -> Truth | None:
    if x.storage.device is not META:
        return all(contents_of(x)) if is_small(x.shape) else bool(x.numpy().all())
    found = partial_elements(x, "it") if is_small(x.shape) and x.dtype.kind == "b" else ()
    return found[0] != 0 if len(found) == 1 and found[0] is not None else None


def _are_equal(x: Tensor, other: Tensor) -> Truth | None:
    """Compares bits, since Python code can tell 0.0 from -0.0, and NaN must match itself."""
    if META in (x.storage.device, other.storage.device):
        return None
    return x.shape == other.shape and np.array_equal(_bits(x), _bits(other))


def _bits(x: Tensor) -> Any:
    return x.numpy().view(f"u{x.dtype.itemsize}")


def _has_shape(x: Tensor, *, shape: Sequence[Dim]) -> Truth:
    holds: Truth = x.ndim == len(shape)
    for length, wanted in zip(x.shape, shape, strict=False):
        holds = holds & (length == wanted)
    return holds


_TESTS: dict[str, Callable[..., Truth | None]] = {
    ASSERT: _is_true,
    ASSERT_EQUAL: _are_equal,
    ASSERT_SHAPE: _has_shape,
}


def add_check(graph: Graph, op: str, values: Sequence[Value], message: str, **options: Any) -> None:
    """`message` says what is needed, as a sentence."""
    graph.add(ATEN, op, values, attributes={**options, "message": message})


def _check_function(node: Node) -> NodeFunction:
    def check(*inputs: Tensor, device: str, **options: Any) -> list[Tensor]:
        message = options.pop("message")
        holds = _TESTS[node.op](*inputs, **options)
        if holds is False:
            raise InvalidValueError(message)
        if isinstance(holds, Condition):
            require(holds, message)
            holds = True if holds.symbols <= current().inputs.keys() else None
        return [tensor_of([1 if holds else None], (), "bool", device)]

    return check
