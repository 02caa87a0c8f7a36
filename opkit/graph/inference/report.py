"""What inference found: shapes, the conditions that they assume, and where any was lost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opkit.core.conditions import known, readable, recording, require
from opkit.core.dims import Condition, Dim, SymDim, evaluated, simplified, symbol
from opkit.core.errors import GraphError, ShapeError, did_you_mean
from opkit.core.shape_env import ShapeEnv
from opkit.core.text import first_lines, more_line
from opkit.graph.ir.graph import Declared
from opkit.graph.ir.shapes import Assumption, TensorShape, symbols

_MOST_LISTED = 10
# Sizes at which two expressions are compared: the n-th named length is `first + n*step`. Most
# models take small sizes or multiples of 32.
_SAMPLES = [(first, step) for first in (2, 3, 4, 7, 12, 64, 96, 224) for step in (0, 1, 32)]


class Requirement(NamedTuple):
    """A condition on the inputs' sizes, as a Python expression, and the node that imposes it."""

    holds: str
    node: str


class Unknown(NamedTuple):
    """A node where a shape or a length was lost. Those that merely depend on it are not listed."""

    node: str
    why: str


class Disagreement(NamedTuple):
    """A value that is not what its model declares. Both shapes are text."""

    value: str
    declared: str
    computed: str


@dataclass(repr=False)
class Report:
    """The shape of each value by name, None where there is none, and what the shapes assume."""

    values: dict[str, TensorShape | None] = field(default_factory=dict)
    conditions: list[Requirement] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)
    _by_symbol: dict[str, Unknown] = field(default_factory=dict)  # where each fresh one arose
    _by_value: dict[str, Unknown] = field(default_factory=dict)  # where each lack began
    _assumptions: dict[Assumption, str] = field(default_factory=dict)  # and the node that makes it
    _checks: list[tuple[str, str]] = field(default_factory=list)  # a node, and what a run needs
    _defaults: list[str] = field(default_factory=list)  # whose overriding could change a shape
    _disagreements: list[Disagreement] = field(default_factory=list)
    _unsupported: set[str] = field(default_factory=set)  # the reasons that say what opkit lacks
    _taken_on_trust: dict[str, str] = field(default_factory=dict)  # stored shapes, and their nodes
    _conditions_on_trust: list[Requirement] = field(default_factory=list)

    def why(self, name: str) -> list[Unknown]:
        """Where what is unknown about a value was first lost. Empty if all of it is known."""
        if name not in self.values:
            raise GraphError(f"the graph has no value {name!r}.{did_you_mean(name, self.values)}")
        causes = [self._by_value.get(name), *map(self._by_symbol.get, symbols(self.values[name]))]
        return list(dict.fromkeys(cause for cause in causes if cause is not None))

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        nothing = TensorShape(None)
        remarks: dict[str, list[Any]] = {
            "assumptions": [{"node": n, **each._asdict()} for each, n in self._assumptions.items()],
            "checks": [{"node": node, "needs": needs} for node, needs in self._checks],
            "defaults": list(self._defaults),
            "disagreements": [each._asdict() for each in self._disagreements],
            "taken_on_trust": [{"value": v, "node": n} for v, n in self._taken_on_trust.items()],
            "conditions_on_trust": [each._asdict() for each in self._conditions_on_trust],
        }
        return {
            "values": {name: (shape or nothing).to_dict() for name, shape in self.values.items()},
            "conditions": [condition._asdict() for condition in self.conditions],
            "unknowns": [unknown._asdict() for unknown in self.unknowns],
            **{key: rows for key, rows in remarks.items() if rows},
        }

    def summary(self, most: int | None = None) -> str:
        """How many shapes were found, then the conditions and the unknowns."""
        needs = [f"node {node!r} needs {holds}" for holds, node in self.conditions]
        lines = [self._count_line(), *first_lines(needs, most)]
        return "\n".join(lines + self._unknown_lines(most) + self._remark_lines(most))

    def _count_line(self) -> str:
        found = [shape for shape in self.values.values() if shape and shape.dims is not None]
        line = f"{len(found):,} of {len(self.values):,} values have a shape"
        trusting = sum(shape.on_trust for shape in found)
        return line + f", {trusting:,} of them on trust" * bool(trusting)

    def _remark_lines(self, most: int | None) -> list[str]:
        lines = []
        for rows in (
            [f"the stored shape of {name!r} is taken on trust" for name in self._taken_on_trust],
            [f"on trust, node {node!r} needs {holds}" for holds, node in self._conditions_on_trust],
            [f"node {n!r} assumes {holds}, {why}" for (holds, why), n in self._assumptions.items()],
            [f"node {node!r} checks each run: {needs}" for node, needs in self._checks],
            [f"the shapes assume that input {name!r} keeps its default" for name in self._defaults],
            [
                f"a disagreement: the model declares {name!r} as {said}, but computes {found}"
                for name, said, found in self._disagreements
            ],
        ):
            lines += first_lines(rows, most)
        return lines

    def _unknown_lines(self, most: int | None) -> list[str]:
        """Past `most`, a line is still shown if it is the first to name a missing operator."""
        shown = self.unknowns[:most]
        reasons = {why for _, why in shown}
        for each in self.unknowns[len(shown) :]:
            if each.why in self._unsupported and each.why not in reasons:
                reasons.add(each.why)
                shown.append(each)
        lines = [f"node {node!r} is unknown: {why}" for node, why in shown]
        return lines + more_line(len(self.unknowns) - len(shown))

    def __repr__(self) -> str:
        return self.summary(_MOST_LISTED)


def requirements(shape_env: ShapeEnv, nodes: Iterable[str]) -> list[Requirement]:
    """The conditions on the inputs' sizes, each with its node, less those that others imply.

    Each was simplified by the earlier ones when it arose, so this goes through them backwards.
    If several come down to a bound that none gave alone, the shape environment learns it.
    """
    kept = []
    with recording(shape_env.restarted()) as later:
        for original, node in reversed(list(zip(shape_env.conditions, nodes, strict=True))):
            condition = simplified(original)
            if not isinstance(condition, Condition) or condition.symbols <= shape_env.inputs.keys():
                count = len(later.conditions)
                try:
                    require(condition, f"it needs {original}, which later nodes rule out.")
                except ShapeError as error:
                    raise error.within(f"node {node!r}") from None
                kept += [(each, node) for each in later.conditions[count:]]
    kept.reverse()
    clearest = readable([condition for condition, _ in kept], shape_env.inputs)
    with recording(shape_env):
        for each in (each for each in clearest if each is not None and len(each.symbols) == 1):
            require(simplified(each), f"the model needs {each}, which other nodes rule out.")
    pairs = zip(clearest, kept, strict=True)
    return [Requirement(str(each), node) for each, (_, node) in pairs if each is not None]


def disagreements(
    declared: Mapping[str, Declared], values: Mapping[str, TensorShape | None], shape_env: ShapeEnv
) -> Iterator[Disagreement]:
    """Each value whose dtype, rank or length is not what the model's file declares.

    A name that no input has stands for the length where it first appears.
    """
    samples = list(_allowed_sizes(shape_env)) if declared else []
    lengths: dict[str, Dim] = {name: symbol(name) for name in shape_env.inputs}
    for name, (dtype, dims) in declared.items():
        if (found := values.get(name)) is None:
            continue
        differs = dtype is not None and found.dtype is not None and dtype != found.dtype
        if dims is not None and found.dims is not None:
            differs = differs or len(dims) != len(found.dims)
            for said, length in zip(dims, found.dims, strict=True) if not differs else ():
                if said is not None and length is not None:
                    wanted = lengths.setdefault(said, length) if isinstance(said, str) else said
                    differs = differs or _differ(wanted, length, samples)
        if differs:
            yield Disagreement(name, str(TensorShape(dims, dtype)), str(found))


def _allowed_sizes(shape_env: ShapeEnv) -> Iterator[dict[str, int]]:
    """A few sizes for the inputs at which the conditions hold."""
    conditions = [each for each in shape_env.conditions if each.symbols <= shape_env.inputs.keys()]
    for first, step in _SAMPLES:
        sizes = {name: first + place * step for name, place in shape_env.inputs.items()}
        try:
            if all(evaluated(condition, sizes) for condition in conditions):
                yield sizes
        except ZeroDivisionError:
            continue


def _differ(a: Dim, b: Dim, samples: Sequence[dict[str, int]]) -> bool:
    """Two expressions may be equal beyond proof, so it takes a size at which they are not."""
    if known(a != b):
        return True
    gap = a - b
    if not isinstance(gap, SymDim):
        return False
    try:
        return any(evaluated(gap, sizes) for sizes in samples if gap.symbols <= sizes.keys())
    except ZeroDivisionError:
        return False
