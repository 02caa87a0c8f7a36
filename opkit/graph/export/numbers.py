"""The aten nodes that are no operators: arithmetic on numbers, and checks.

ONNX has no assertion. A check becomes a Gather that is out of range where the check fails, and an
output is made to depend on it. So a runtime refuses the inputs that `graph.run` refuses.
"""

from collections.abc import Callable, Mapping

from onnx import helper

from opkit.core.conditions import wrap_axis
from opkit.core.dims import SymDim
from opkit.core.dtypes import FLOATS, bool_, float64, int64
from opkit.core.tensor import Tensor
from opkit.graph.execution import linear_parts
from opkit.graph.export.builder import builder
from opkit.graph.export.terms import Term, emit, evaluated, length, node, python_call, term, vector
from opkit.graph.ir.graph import Guard
from opkit.graph.ir.nodes import ASSERT, ASSERT_SHAPE, Node, Value, substituted
from opkit.graph.ir.shapes import TensorShape


def arithmetic(call: Node, tensor_of: Callable[[Value], Tensor]) -> Term:
    """A node named sym_*, as a 0-dim term."""
    name, args = call.op.removeprefix("sym_"), substituted(call.arguments, Value, tensor_of)
    if name == "size":
        axis = wrap_axis(args[1], args[0].ndim)
        return node("Reshape", node("Shape", args[0], gives=int64, start=axis, end=axis + 1), [])
    if name == "numel":
        return node("Size", args[0], gives=int64)
    if name == "item":
        kind = float64 if args[0].dtype in FLOATS else bool_ if args[0].dtype == bool_ else int64
        return node("Reshape", args[0], []).to(kind)
    return python_call(name, *map(term, args[0] if name == "sum" else args))


def note_number(name: str, shape: TensorShape | None) -> None:
    """A number that is a new length, such as a count from `item`, is where that length is read."""
    (element,) = (shape and shape.contents) or (None,)
    if isinstance(element, SymDim) and element.name and element.name not in builder().axes:
        builder().lengths.setdefault(element.name, node("Reshape", Term(name, int64), [1]).name)


def note_roots(shape: TensorShape) -> None:
    """An input of length `2*n + 1` gives `n`."""
    for dim in (dim for dim in shape.dims or () if isinstance(dim, SymDim)):
        root, factor, offset = linear_parts(dim)
        if root not in builder().axes and root not in builder().lengths:
            builder().lengths[root] = ((length(str(dim)) - offset) / factor).name


def check(call: Node, tensor_of: Callable[[Value], Tensor]) -> Term:
    x, *others = map(tensor_of, call.inputs)
    if call.op == ASSERT:
        holds = term(x, bool_)
    elif call.op == ASSERT_SHAPE:
        holds = node("Shape", x, gives=int64).equals(vector(call.attributes["shape"]))
    else:
        holds = _have_same_bits(term(x), term(others[0]))
    return require(holds, call.attributes["message"])


def _have_same_bits(a: Term, b: Term) -> Term:
    if a.dtype not in FLOATS:
        return a.equals(b)
    return (a.equals(b) & (1 / a).equals(1 / b)) | (node("IsNaN", a) & node("IsNaN", b))


def guard(condition: Guard, inputs: Mapping[str, Term]) -> None:
    def size(name: str) -> Term:
        source = condition.sources[name]
        given, axis = inputs[source.input], source.axis
        if axis is None:
            return given
        found = node("Shape", given, gives=int64, start=axis, end=axis + 1)
        is_plain = (source.factor, source.offset) == (1, 0)
        return found if is_plain else (found - source.offset) / source.factor

    holds = evaluated(condition.holds, size).to(bool_)
    require(holds, f"the program was exported for {condition.holds}.")


def require(holds: Term, message: str) -> Term:
    """A runtime's error names the node that fails, so that is named by the message."""
    model = builder()
    failures = node("ReduceSum", node("Reshape", (~holds).to(int64), [-1]), keepdims=0)
    model.checks.append(model.unused(f"{model.source}/check"))
    gather = helper.make_node("Gather", [vector([0]).name, failures.name], model.checks[-1:])
    model.add(gather, message)
    return Term(model.checks[-1], int64).equals(0)


def after_checks(name: str) -> str:
    """The same value, but computed only once the checks so far have passed."""
    if not builder().checks:
        return name
    zero = python_call("sum", *(Term(each, int64) for each in builder().checks))
    builder().checks.clear()
    value = Term(name, int64)  # neither node cares for the dtype
    return emit("Reshape", [value, node("Shape", value) + zero], [int64], allowzero=1)[0].name
