"""Which inputs, values and outputs of a graph correspond to which of its reference's."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from opkit.core.dtypes import BYTES, FLOATS
from opkit.core.errors import ArgumentError, OpkitError
from opkit.core.tensor import Tensor
from opkit.graph.comparison.recording import Recording, Region
from opkit.graph.comparison.references import Reference
from opkit.graph.comparison.rounding import kind_of
from opkit.graph.execution import as_tensor
from opkit.graph.inputs import Inputs, complete_inputs
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Value
from opkit.graph.ir.shapes import NUMBER, TensorShape

CLAMPS = ("relu", "clip")


def corresponding(ours: Sequence[str], theirs: Sequence[str]) -> dict[int, int]:
    """Places in `theirs` by places in `ours`: by name, and in order if as many are left over."""
    free: dict[str, list[int]] = {}
    for place, name in enumerate(theirs):
        free.setdefault(name, []).append(place)
    found = {place: free[name].pop(0) for place, name in enumerate(ours) if free.get(name)}
    left = [place for place in range(len(ours)) if place not in found]
    spare = sorted(place for places in free.values() for place in places)
    return found | (dict(zip(left, spare, strict=True)) if len(left) == len(spare) else {})


def inputs_for(graph: Graph, given: Inputs | None) -> dict[str, Tensor]:
    """Floats may be given in another precision, as those meant for a float32 original are."""
    if isinstance(given, Mapping):
        given = dict(given)
        for pull in (pull for pull in graph.pulls if hasattr(given.get(pull.name), "dtype")):
            try:
                tensor = as_tensor(given[pull.name], TensorShape(None)).detach()
            except OpkitError as error:
                raise error.within(f"input {pull.name!r}") from None
            dtype = pull.attributes["shape"].dtype
            given[pull.name] = tensor.to(dtype) if {tensor.dtype, dtype} <= {*FLOATS} else tensor
    return complete_inputs(graph, given)


def inputs_for_both(
    graph: Graph, other: Graph, given: Inputs | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The same inputs for each, under its own names. They are made for the stricter of the two."""
    ours, theirs = ([pull.name for pull in each.pulls] for each in (graph, other))
    names = {ours[a]: theirs[b] for a, b in corresponding(ours, theirs).items()}
    if ours and theirs and not names:
        raise ArgumentError(f"the graph takes {ours}, but the reference takes {theirs}.")
    if not isinstance(given, Mapping | None) or len(graph.symbols()) < len(other.symbols()):
        given = inputs_for(graph, given)
    given = dict(given or {})
    known = {*theirs, *other._signature.defaults}
    renamed = {names.get(name, name): each for name, each in given.items()}
    try:
        for_other = inputs_for(other, _converted(renamed, other, known))
    except OpkitError as error:
        raise error.within("the reference") from None
    made = {name: for_other[twin] for name, twin in names.items() if name not in given}
    own = {name: x for name, x in given.items() if name in graph.values or name not in known}
    return inputs_for(graph, _converted(made, graph, set(ours)) | own), for_other


def _converted(inputs: Inputs, graph: Graph, names: set[str]) -> dict[str, Tensor | ArrayLike]:
    """Those of `names`. One side may take as int32 what the other takes as int64."""
    dtypes = {pull.name: pull.attributes["shape"].dtype for pull in graph.pulls}
    return {
        name: as_tensor(x, TensorShape(None)).to(dtypes[name])
        if dtypes.get(name) is not None and hasattr(x, "dtype")
        else x
        for name, x in inputs.items()
        if name in names
    }


def matched_values(run: Recording, reference: Reference) -> tuple[dict[Value, str], set[Value]]:
    """The reference's name for each value that both compute, and the values that do not fit theirs.

    Such a misfit has another shape, or is codes on one side alone. It may be a fault, or the same
    thing in another layout, which only the nodes after it can tell.
    """
    pairs, misfits, theirs = {}, set(), reference.run
    for value in (v for node in filter(run.is_computed, run.nodes) for v in node.outputs):
        name = value.name
        if name not in run.values or name not in reference.values or value.domain == NUMBER:
            continue
        if any(kind_of(user) == "asstrided" for user in run.users[value]):
            continue  # it reads memory, and not elements
        if theirs is not None:
            twin = theirs.graph[name]
            if not theirs.is_computed(twin.node):
                continue
            value, name = _after_clamp(run, value, twin), _after_clamp(theirs, twin, value).name
        own, other = run.values.entries.get(value.name), reference.values.entries[name]
        if own is None:
            continue
        is_recoded = own.dtype != other.dtype and (own.dtype in BYTES or other.dtype in BYTES)
        if own.shape != other.shape or is_recoded:
            misfits.add(value)
        else:
            pairs[value] = name
    return pairs, misfits


def matched_in_order(ours: Region, theirs: Region) -> dict[Value, str]:
    """The inner values of two regions that have the same operators, but for one at most."""
    if len(ours.computing) != len(theirs.computing):
        return {}
    nodes = list(zip(ours.computing, theirs.computing, strict=True))
    if sum(kind_of(a) != kind_of(b) for a, b in nodes) > 1:
        return {}
    values = (pair for a, b in nodes[:-1] for pair in zip(a.outputs, b.outputs, strict=False))
    return {
        a: b.name
        for a, b in values
        if a.name in ours.run.values and a.domain != NUMBER and b.name in theirs.run.values
        if ours.run.entry(a).shape == theirs.run.entry(b).shape
    }


def _after_clamp(run: Recording, value: Value, twin: Value) -> Value:
    """A quantizer drops a Relu whose work the range of the codes does, and keeps its value's name.

    What the name stood for is then the dequantized value.
    """
    if kind_of(twin.node) not in CLAMPS or kind_of(value.node) in CLAMPS:
        return value
    found = value
    for kind in ("quantizelinear", "dequantizelinear"):
        users = run.users[found]
        if {kind_of(user) for user in users} != {kind}:
            return value
        found = users[0].outputs[0]
    return found
