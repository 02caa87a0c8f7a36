"""The lengths of a method's inputs, and whether its tensors fit what the file has planned.

A file marks a whole tensor as dynamic, and keeps only its upper bounds. So each of its axes begins
as a symbol. Inference then shows which axes can only have their bound, and which must be equal.
"""

import math
import re
from collections.abc import Iterator, Mapping

from opkit.core.dims import Condition, SymDim, evaluated, product, symbol
from opkit.core.shape_env import recording
from opkit.core.symbolic.expr import Zero
from opkit.core.symbolic.terms import ONE, terms
from opkit.graph.inference.driver import infer
from opkit.graph.inference.rules import shape_erase
from opkit.graph.inference.sizes import holds_at, names_in
from opkit.graph.ir.graph import Graph, Guard, Source, subgraphs_of
from opkit.graph.ir.nodes import Value
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.pte.flatbuffer import Damaged
from opkit.graph.pte.method import TensorSpec

_IS_0_OR_1 = re.compile(r"\w+ == [01]")


def settle_lengths(
    graph: Graph, inputs: Mapping[str, TensorSpec], planned: Mapping[Value, TensorSpec]
) -> tuple[Guard, ...]:
    """Narrow the pulls' shapes, and return a guard for the bound of each length that is left."""
    while True:
        sources = dict(reversed([*_sources(graph)]))
        bounds = {name: inputs[each.input].sizes[each.axis or 0] for name, each in sources.items()}
        conditions = [each.holds for each in infer(graph).conditions]
        if not (settled := _settled(conditions, bounds) if bounds else {}):
            break
        for pull in graph.pulls:
            shape: TensorShape = pull.attributes["shape"]
            dims = [settled.get(str(dim), dim) for dim in shape.dims or ()]
            pull.attributes["shape"] = TensorShape(dims, shape.dtype)
    limits = [f"{name} <= {bounds[name]}" for name in sorted(sources, key=sources.__getitem__)]
    limits += _capacities(graph, planned, bounds)
    for node in graph.nodes:
        shape_erase(node)
    return tuple(_guard(holds, sources) for holds in dict.fromkeys(limits))


def _guard(holds: str, sources: Mapping[str, Source]) -> Guard:
    read = {name: sources[name] for name in sorted(names_in(holds))}
    return Guard(holds, read, max(source.input for source in read.values()))


def _sources(graph: Graph) -> Iterator[tuple[str, Source]]:
    for pull in graph.pulls:
        for axis, dim in enumerate(pull.attributes["shape"].dims):
            if isinstance(dim, SymDim):
                yield str(dim), Source(pull.name, axis)


def _settled(conditions: list[str], bounds: Mapping[str, int]) -> dict[str, int | str]:
    """The number, or the other symbol, that some symbols must equal."""
    found: dict[str, int | str] = {}
    for condition in conditions:
        for name, value in _solved(condition, bounds).items():
            if isinstance(value, int) or (name not in found and value not in found):
                found[name] = value
    # One step at a time: a symbol that is replaced itself cannot stand for another yet.
    return {name: value for name, value in found.items() if value not in found}


def _solved(condition: str, bounds: Mapping[str, int]) -> Mapping[str, int | str]:
    """`h*w == 40` settles both lengths if their bounds are 5 and 8, since neither can be more."""
    # Export traces a dynamic length as 2 or more, so it never counted on one that is 0 or 1.
    cases = [each for each in condition.split(" or ") if not _IS_0_OR_1.fullmatch(each)]
    sides = cases[0].split(" == ") if len(cases) == 1 else []
    if len(sides) != 2 or not all(_is_polynomial(side, bounds) for side in sides):
        return {}
    if all(side in bounds for side in sides):
        first, second = sorted(sides)
        return {second: first} if bounds[first] == bounds[second] else {}
    with recording(None):
        equal = holds_at(cases[0], {name: symbol(name) for name in bounds})
    if not isinstance(equal, Condition) or not isinstance(equal.expr, Zero):
        return {}
    (difference,) = equal.expr.args
    signs = {n > 0 for monomial, n in terms(difference).items() if monomial is not ONE}
    is_settled = len(signs) == 1 and evaluated(equal, dict(bounds))
    return {name: bounds[name] for name in sorted(equal.symbols)} if is_settled else {}


def _is_polynomial(text: str, names: Mapping[str, int]) -> bool:
    words = text.translate(str.maketrans("+-*()", "     ")).split()
    return all(word in names or word.isdecimal() for word in words)


def _capacities(
    graph: Graph, planned: Mapping[Value, TensorSpec], bounds: dict[str, int]
) -> Iterator[str]:
    """A condition for each tensor that would outgrow its memory before the inputs reach theirs.

    Export plans so for a length with no `max`. And a damaged length could ask for any amount.
    """
    used = {value for node in graph.nodes for value in node.inputs}
    for node in graph.nodes:
        for inner in subgraphs_of(node):
            yield from _capacities(inner, planned, bounds)
        for value in node.outputs:
            spec, shape = planned.get(value), value.shape
            if spec is None or shape is None or shape.dims is None or shape.dtype is None:
                continue
            if len(node.outputs) > 1 and value not in used:  # such as a norm's statistics
                continue
            count, most = product([n for n in shape.dims if n is not None]), math.prod(spec.sizes)
            if not _is_like(shape, spec) or (isinstance(count, int) and count > most):
                raise Damaged(f"{node.label} gives {shape}, where the file has planned {spec}")
            is_sized = isinstance(count, SymDim) and count.symbols <= bounds.keys()
            if is_sized and holds_at(f"{count} <= {most}", bounds) is False:
                yield f"{count} <= {most}"


def _is_like(shape: TensorShape, spec: TensorSpec) -> bool:
    dims = shape.dims or ()
    if shape.dtype != spec.dtype or len(dims) != len(spec.sizes):
        return False
    pairs = zip(dims, spec.sizes, strict=True)
    return spec.is_dynamic or all(n == size for n, size in pairs if isinstance(n, int))
