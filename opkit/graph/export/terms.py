"""Terms: the values of the ONNX model that is being written. Arithmetic on them adds nodes.

ONNX does not promote, so a number beside a term takes the term's dtype. ONNX Runtime has few
kernels for narrow dtypes, so those are computed in 32 bits, with a Cast on either side.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from opkit.core import dtypes
from opkit.core.dims import Dim, Shape, SymDim, simplified
from opkit.core.dtypes import FLOATS, DType, bfloat16, bool_, float32, float64, int32, int64
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.export.builder import builder
from opkit.graph.ir.fake_tensor import FakeTensor, has_memory
from opkit.graph.ir.nodes import Constant, constant_of

Number: TypeAlias = "Term | Tensor | Dim | float"
Input: TypeAlias = "Number | Sequence[Dim] | None"  # a sequence becomes a vector of int64

# The operators that ONNX Runtime has for every dtype that their schemas allow.
_ANY_DTYPE = {"Concat", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Shape"}
_ANY_DTYPE |= {"Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "And", "Or", "Xor", "Not"}
_ANY_DTYPE |= {"MatMulInteger", "DequantizeLinear"}
_TO_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}


def _operator(op_type: str, is_reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    if is_reflected:
        return lambda self, other: node(op_type, term(other, self.dtype), self)
    return lambda self, other: node(op_type, self, term(other, self.dtype))


class Term:
    """`number` is the Python number that it was made from, if any."""

    def __init__(self, name: str, dtype: DType, number: float | None = None) -> None:
        self.name, self.dtype, self.number = name, dtype, number

    def to(self, dtype: DType) -> "Term":
        if dtype == self.dtype:
            return self
        return emit("Cast", [self], [dtype], to=helper.np_dtype_to_tensor_dtype(dtype))[0]

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", is_reflected=True)  # truncates
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals = _operator("Equal")

    def __invert__(self) -> "Term":
        return node("Not", self)

    def __neg__(self) -> "Term":
        return node("Neg", self)

    def __abs__(self) -> "Term":
        return node("Abs", self)

    def __mod__(self, other: Number) -> "Term":
        """With the sign of the divisor, as in Python."""
        divisor = term(other, self.dtype)
        if self.dtype not in FLOATS:
            return node("Mod", self, divisor)
        rest = node("Mod", self, divisor, fmod=1)
        return where(~rest.equals(0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)

    def __floordiv__(self, other: Number) -> "Term":
        divisor = term(other, self.dtype)
        rest = node("Mod", self, divisor, fmod=int(self.dtype in FLOATS))
        excess = (~rest.equals(0) & ((self < 0) ^ (divisor < 0))).to(self.dtype)
        if self.dtype not in FLOATS:
            return self / divisor - excess
        whole = node("Round", (self - rest) / divisor - excess)
        return where(divisor.equals(0), self / divisor, whole)


class Traced(FakeTensor):
    """A meta tensor that stands for a term. An aten call on it adds that call's translation.

    `weight` has the elements of a constant. A packed weight has no term, but `packed_from`.
    """

    __slots__ = ("packed_from", "term", "weight")
    term: Term | None
    weight: Constant | None
    packed_from: Sequence[Any] | None


def traced(value: Term | None, like: Tensor | Shape) -> Traced:
    """With these lengths, or with the dtype, lengths and strides of a meta tensor."""
    if not isinstance(like, Tensor):
        assert value is not None
        like = FakeTensor(like, value.dtype)
    fake = Traced.like(like, like.contents if isinstance(like, FakeTensor) else None)
    fake.term, fake.weight, fake.packed_from = value and value.to(like.dtype), None, None
    if fake.term is not None:
        note_lengths(fake.term.name, like.shape)
    return fake


def stored(real: Tensor) -> Traced:
    """A new weight."""
    weight = constant_of(real)
    name = builder().weight(weight, f"{builder().source}/weight")
    fake = traced(Term(name, real.dtype), real.shape)
    fake.weight = weight
    return fake


def emit(
    op_type: str, inputs: Sequence[Term | None], results: Sequence[DType], **attributes: Any
) -> list[Term]:
    """One node, just as it is given."""
    model = builder()
    outputs = [model.unused(f"{model.source}/{op_type}") for _ in results]
    names = ["" if each is None else each.name for each in inputs]
    model.add(helper.make_node(op_type, names, outputs, **attributes))
    model.own.update(outputs)
    return list(map(Term, outputs, results))


def node(op_type: str, x: Number, *others: Input, **kw: Any) -> Term:
    """A node with one output, which has the dtype of `x` unless `gives=` names another."""
    first = term(x)
    inputs = [first, *(_input(each, first.dtype) for each in others)]
    wide = _computed_in(op_type, first.dtype)
    widened = [each.to(wide) if each and each.dtype == first.dtype else each for each in inputs]
    gives = bool_ if op_type in _TO_BOOL else kw.pop("gives", None)
    (result,) = emit(op_type, widened, [wide if gives is None else gives], **kw)
    return result.to(first.dtype) if gives is None else result


def _computed_in(op_type: str, dtype: DType) -> DType:
    if dtype.itemsize >= 4 or op_type in _ANY_DTYPE or (op_type == "Expand" and dtype != bfloat16):
        return dtype
    return float32 if dtype in FLOATS else int32


def _input(given: Input, dtype: DType) -> Term | None:
    if isinstance(given, Sequence):
        return vector(given)
    if isinstance(given, Term | Tensor):
        return term(given)
    return None if given is None else term(given, dtype)


def where(condition: Term, a: Number, b: Number) -> Term:
    """`a` or `b` must be a term, to give the dtype."""
    dtype = next(each.dtype for each in (a, b) if isinstance(each, Term | Tensor))
    wide = _computed_in("Where", dtype)
    return emit("Where", [condition, term(a, wide), term(b, wide)], [wide])[0].to(dtype)


def term(given: Number, dtype: DType | None = None) -> Term:
    """A tensor, a length or a number as a term, cast to `dtype` if there is one."""
    if isinstance(given, Tensor):
        given = _term_of(given)
    elif isinstance(given, SymDim):
        given = node("Reshape", length(str(simplified(given))), [])
    elif not isinstance(given, Term):
        array = np.asarray(given) if dtype is None else dtypes.cast(np.asarray(given), dtype)
        return Term(builder().literal(array), array.dtype, given)
    return given if dtype is None else given.to(dtype)


def _term_of(tensor: Tensor) -> Term:
    if isinstance(tensor, Traced):
        if tensor.term is None:
            raise UnsupportedError("a packed weight has no form of its own in ONNX.")
        return tensor.term
    if tensor.is_cpu and has_memory(tensor):
        return term(stored(tensor))
    raise UnsupportedError("it reads a tensor that no operator has made.")


def vector(lengths: Sequence[Dim]) -> Term:
    lengths = [simplified(each) for each in lengths]
    if all(isinstance(each, int) for each in lengths):
        return Term(builder().literal(np.array(lengths, int64)), int64)
    parts = [vector([n]) if isinstance(n, int) else length(str(n)) for n in lengths]
    return parts[0] if len(parts) == 1 else node("Concat", *parts, axis=0)


def note_lengths(name: str, dims: Sequence[Dim | None]) -> None:
    """From now on, these lengths can be read from the value's shape."""
    for axis, dim in enumerate(dims):
        if isinstance(dim, SymDim):
            for each in (dim, simplified(dim)):
                builder().axes.setdefault(str(each), (name, axis))


def length(text: str) -> Term:
    """An expression over named lengths, as a vector of one element."""
    model = builder()
    if text not in model.lengths:
        if text in model.axes:
            name, axis = model.axes[text]
            (found,) = emit("Shape", [Term(name, float32)], [int64], start=axis, end=axis + 1)
        elif text.isidentifier():
            raise UnsupportedError(f"it needs the length {text}, which no value before it has.")
        else:
            found = evaluated(text, length).to(int64)
        model.lengths[text] = found.name
    return Term(model.lengths[text], int64)


def evaluated(text: str, named: Callable[[str], Term]) -> Term:
    """A length or a condition, written in Python. `named` gives the term for a name in it."""

    def value(tree: ast.expr) -> Term:
        match tree:
            case ast.Constant(int(number) | float(number)):
                return term(number)
            case ast.Name(name):
                return named(name)
            case ast.UnaryOp(op, a):
                return python_call(_SPELLED[type(op)], value(a))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _SPELLED:
                return python_call(_SPELLED[type(op)], value(a), value(b))
            case ast.BoolOp(join, parts):
                truths = (value(part).to(bool_) for part in parts)
                return functools.reduce(_PYTHON[_SPELLED[type(join)]], truths)
            case ast.IfExp(test, a, b):
                return python_call("ite", value(test), value(a), value(b))
            case ast.Call(ast.Name(name), parts, []) if name in _PYTHON:
                return python_call(name, *map(value, parts))
        raise UnsupportedError(f"{text} cannot be written in ONNX.")

    return value(ast.parse(text, mode="eval").body)


def python_call(name: str, *operands: Term) -> Term:
    """Python's operator or function of that name, on terms that hold bools, ints or floats."""
    if name == "ite":
        test, *choices = operands
        return where(test.to(bool_), *_alike(choices))
    return _PYTHON[name](*_alike(operands, name in ("and", "or", "xor", "not")))


def _alike(operands: Sequence[Term], keeps_bools: bool = False) -> list[Term]:
    if keeps_bools and all(each.dtype == bool_ for each in operands):
        return list(operands)
    dtype = float64 if any(each.dtype in FLOATS for each in operands) else int64
    return [each.to(dtype) for each in operands]


def _nonzero(divisor: Term) -> Term:
    """ONNX computes both sides of `a if c else b`, also the one that would divide by 0."""
    return divisor if divisor.number else divisor + divisor.equals(0).to(divisor.dtype)


def _whole(op_type: str) -> Callable[[Term], Term]:
    return lambda a: (node(op_type, a) if a.dtype in FLOATS else a).to(int64)


def _bitwise(op_type: str) -> Callable[[Term, Term], Term]:
    return lambda a, b: node(op_type if a.dtype == bool_ else f"Bitwise{op_type}", a, b)


_PYTHON: dict[str, Callable[..., Term]] = {
    **{n: getattr(Term, f"__{n}__") for n in ("add", "sub", "mul", "neg", "abs")},
    **{n: getattr(Term, f"__{n}__") for n in ("lt", "le", "gt", "ge")},
    **{n: _bitwise(n.title()) for n in ("and", "or", "xor")},
    **{n: _whole(n.title()) for n in ("floor", "ceil", "round")},
    **dict.fromkeys(("int", "trunc"), lambda a: a.to(int64)),
    "eq": Term.equals,
    "ne": lambda a, b: ~a.equals(b),
    "not": lambda a: ~a.to(bool_),
    "pos": lambda a: a,
    "float": lambda a: a.to(float64),
    "floordiv": lambda a, b: (a - a % b) / b if b.number and b.dtype == int64 else a // _nonzero(b),
    "mod": lambda a, b: a % _nonzero(b),
    "truediv": lambda a, b: a.to(float64) / b,
    "pow": lambda a, b: node("Pow", a, b),
    "lshift": lambda a, b: a * node("Pow", term(2), b),
    "rshift": lambda a, b: a // node("Pow", term(2), b),
    "sqrt": lambda a: node("Sqrt", a.to(float64)),
    "log2": lambda a: node("Log", a.to(float64)) / np.log(2).item(),
    "min": lambda *parts: node("Min", *parts),
    "max": lambda *parts: node("Max", *parts),
    "sum": lambda *parts: functools.reduce(Term.__add__, parts),
}
_SPELLED: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.USub: "neg",
    ast.Not: "not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
}
