"""Checking a graph against a reference, one matched value at a time.

Each value is computed again from the reference's values before it. So an error that a node only
inherits, which is drift, does not count against it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opkit.core.dtypes import FLOATS, HALVES, Array, cast
from opkit.core.errors import GraphError
from opkit.core.progress import slow
from opkit.graph.comparison.difference import Difference, Sample, Tolerance, both_masked, widened
from opkit.graph.comparison.matching import CLAMPS, corresponding, matched_in_order, matched_values
from opkit.graph.comparison.recording import Entry, NodeFailure, Recording, Region, has_nan
from opkit.graph.comparison.references import Reference, weights_of
from opkit.graph.comparison.report import Check, Comparison, Verdict
from opkit.graph.comparison.rounding import OTHER_KERNEL, SAME_KERNEL, Rounding, kind_of
from opkit.graph.comparison.saturation import SCALE_PLACES
from opkit.graph.comparison.weights import changed_weight, rounded_constants
from opkit.graph.ir.graph import Declared, Graph, unused_name
from opkit.graph.ir.nodes import Node, Value
from opkit.graph.onnx.table import bodies_of

_CONVERSIONS = {"cast", "identity", "forward", "to", "tocopy", "quantizelinear", "dequantizelinear"}


class _Finding(NamedTuple):
    """The outcome for one value. `name` is the reference's for it."""

    verdict: Verdict
    node: Node
    value: Value
    name: str | None = None
    error: float | None = None
    why: str = ""


class Checker:
    """`added` has the nodes that are not the user's, each with the one that answers for it."""

    def __init__(
        self,
        run: Recording,
        reference: Reference,
        tolerance: Tolerance | None,
        added: Mapping[Node, Node],
    ) -> None:
        self.run, self.reference, self.tolerance, self.added = run, reference, tolerance, added
        self.weights = weights_of(run.graph)
        self.pairs, self.misfits = matched_values(run, reference)
        theirs = reference.run
        self.their_pairs = {theirs.graph[name] for name in self.pairs.values()} if theirs else set()
        self.dtypes = {e.dtype for s in (run.values, reference.values) for e in s.entries.values()}
        self.halves = [dtype for dtype in HALVES if dtype in self.dtypes]
        self.has_halves = bool(self.halves)
        self.name_counts = Counter(node.name for node in run.nodes if run.is_computed(node))
        self.findings: dict[object, _Finding] = {}
        self.drifts: dict[Value, float] = {}
        self.step = SAME_KERNEL  # the largest that any region has needed

    def comparison(self) -> Comparison:
        outputs, run = self._outputs(), self.run
        with slow("comparing", len(self.pairs)) as advance:
            for value, name in sorted(self.pairs.items(), key=lambda p: run.places[p[0].node]):
                self.findings[value] = self._check_pair(value, name)
                advance()
            for label, value, name in outputs:
                if self.pairs.get(value) != name:
                    self.findings[label] = self._check(value, name)
            for node, error in run.errors.items():
                why = str(NodeFailure(node, error))
                misfit = self._first_misfit(Region(run, node.outputs[:1], self.pairs))
                self.findings[node] = misfit or _Finding("fault", node, node.outputs[0], why=why)
            if faults := self._faults():
                self._narrow(faults[0])
            else:
                self._check_whole(outputs)
        return self._report(outputs)

    def _faults(self) -> list[_Finding]:
        faults = (each for each in self.findings.values() if each.verdict == "fault")
        return sorted(faults, key=lambda each: self.run.places[each.node])

    def _narrow(self, fault: _Finding) -> None:
        """Find the node inside a faulty region, where the reference has it under another name."""
        if fault.name is None or (theirs := self._their_region(fault.name, True)) is None:
            return
        inner = matched_in_order(Region(self.run, [fault.value], self.pairs), theirs)
        self.pairs |= inner
        self.their_pairs |= {theirs.run.graph[name] for name in inner.values()}
        found = {value: self._check(value, name) for value, name in inner.items()}
        if any(each.verdict == "fault" for each in found.values()):
            key = next(key for key, each in self.findings.items() if each is fault)
            self.findings.update(found.items())
            self.findings[key] = self._check(fault.value, fault.name)

    def _outputs(self) -> list[tuple[str, Value, str]]:
        """Each output that the run reached, with its value and the reference's name for that."""
        pushes, theirs = self.run.graph._all_pushes, self.reference.outputs
        ours, names = [push.name for push in pushes], [name for name, _ in theirs]
        places = corresponding(ours, names)
        if not places:
            raise GraphError(
                f"nothing to compare: the graph gives {ours}, but the reference gives {names}.\n"
                "graph.extract can cut both down to the same outputs."
            )
        self.lone_outputs = [name for place, name in enumerate(ours) if place not in places]
        self.lone_outputs += [name for at, name in enumerate(names) if at not in places.values()]
        found = [(ours[a], pushes[a].inputs[0], theirs[b][1]) for a, b in sorted(places.items())]
        return [output for output in found if self.run.reached(output[1])]

    def _drift(self, value: Value, name: str) -> float:
        own, expected = self.run.array(value), self.reference.values[name]
        if own.shape != expected.shape:
            return math.inf
        return Difference(own, expected, self.has_halves).relative

    def _check_pair(self, value: Value, name: str) -> _Finding:
        self.drifts[value] = self._drift(value, name)
        finding = self._check(value, name)
        if finding.verdict == "fault" and (strays := self._strays(value)):
            # The graph is right here although it seemed wrong before: perhaps those names stand
            # for other things, such as another layout, and it was wrong to feed them in.
            names = {stray: self.pairs.pop(stray) for stray in strays}
            theirs = {each for each in self.their_pairs if each.name in names.values()}
            self.their_pairs -= theirs
            if (again := self._check(value, name)).verdict == "ok":
                for stray in strays:
                    del self.findings[stray]
                return again
            self.pairs |= names
            self.their_pairs |= theirs
        return finding

    def _strays(self, value: Value) -> list[Value]:
        """The matched values just before this one that are much further from the reference."""
        found: dict[Value, None] = {}
        waiting = [value] if self.drifts[value] < 0.5 and self.reference.run else []
        while waiting:
            for each in Region(self.run, [waiting.pop()], self.pairs).inputs:
                if each not in found and self.drifts.get(each, 0) > 2 * self.drifts[value] + 0.01:
                    found[each] = None
                    waiting.append(each)
        return list(found)

    def _fed(self, value: Value) -> Array:
        """The reference's array in the graph's own dtype and layout, and with its own masks."""
        own = self.run.array(value)
        if value not in self.pairs:
            return own
        expected, fed = self.reference.values[self.pairs[value]], np.empty_like(own)
        fed[...] = cast(expected, own.dtype)
        if own.dtype in FLOATS:
            np.copyto(fed, own, where=both_masked(widened(own), widened(expected), self.has_halves))
        return fed

    def _check(self, value: Value, name: str) -> _Finding:
        region, theirs = Region(self.run, [value], self.pairs), self._their_region(name, True)
        blamed, expected = self._blamed(region), self.reference.values[name]
        inputs = {each: self._fed(each) for each in region.inputs}
        if _are_random(region, theirs) and self.run.array(value).shape == expected.shape:
            return _Finding("random", blamed, value)
        is_spoiled = any(self._has_overflowed(*each) for each in inputs.items())
        if is_spoiled or self._reads_faulty_sequence(region):
            return _Finding("not checked", blamed, value)
        try:
            found = region.evaluate(inputs)
        except NodeFailure as failure:
            return _Finding("fault", failure.node, value, name, None, str(failure))
        is_twin = theirs is not None and _are_twins(region, theirs)
        step = SAME_KERNEL if is_twin else OTHER_KERNEL
        sides, self.step = self._roundings(region, inputs, theirs, step), max(self.step, step)
        if found.shape != expected.shape:
            if not is_twin and self._is_tied_shape(sides, found, expected):
                return _Finding("not checked", blamed, value)
            misfit = _Finding("fault", blamed, value, name, why=_why_misshapen(found, expected))
            return self._first_misfit(region) or misfit
        difference = Difference(found, expected, self.has_halves)
        if self.tolerance is not None:
            why = difference.why_beyond(difference.allowed(self.tolerance))
        else:
            is_exact = is_twin and found.dtype not in FLOATS  # the same kernel breaks ties alike
            is_exact |= region.is_random or bool(theirs and theirs.is_random)
            moves = () if is_exact else _moves(sides, [found, expected])
            why = difference.why_unexplained(_floor(sides, found, expected), moves)
            weight = changed_weight(region, theirs, bool(why)) if theirs else ""
            why = " ".join(filter(None, [why, weight, why and self._why_saturated(sides)]))
        if not why and _shows_nothing(inputs.values(), expected):
            return _Finding("not checked", blamed, value)  # any operator would give that
        if not why:
            return _Finding("ok", blamed, value, name, difference.relative)
        if difference.special.any():
            blamed = self._first_to_overflow(region, inputs) or blamed
        elif misreader := _misreader(region):
            blamed = misreader
            why = f"its scale or zero point is not that of its quantizer. So in {name!r}, {why}"
        fault = _Finding("fault", blamed, value, name, difference.relative, why)
        return self._first_misfit(region) or fault

    def _why_saturated(self, sides: Sequence[Rounding]) -> str:
        """A quantizer may be meant to cut off half its numbers, in place of a Relu."""
        for side, other in itertools.permutations(sides, 2):
            clamps = any(kind_of(node) in CLAMPS for node in other.region.computing)
            for node, share in () if clamps or other.saturated else side.saturated.items():
                return (
                    f"The range of {self.added.get(node, node).name!r} cuts off {share:.0%} of its "
                    "numbers: it is wrong, or was calibrated on other inputs."
                )
        return ""

    def _has_overflowed(self, value: Value, fed: Array) -> bool:
        """Whether the reference's array is too large for the value, so that it cannot be fed."""
        if value not in self.pairs or fed.dtype not in FLOATS or not np.isinf(fed).any():
            return False
        return bool(Difference(fed, self.reference.values[self.pairs[value]]).special.any())

    def _reads_faulty_sequence(self, region: Region) -> bool:
        """The reference's sequence is not fed in, so its readers would inherit the blame."""
        read = (v for node in region.computing for v in node.inputs if v in self.run.sequences)
        return any(v in self.findings and self.findings[v].verdict == "fault" for v in read)

    def _their_region(self, name: str, is_local: bool) -> Region | None:
        if (theirs := self.reference.run) is None:
            return None
        return Region(theirs, [theirs.graph[name]], self.their_pairs if is_local else ())

    def _roundings(
        self, region: Region, inputs: dict[Value, Array], theirs: Region | None, step: float
    ) -> list[Rounding]:
        """Another runtime is taken to round in the same places as the graph."""
        halved = rounded_constants(region, theirs, self.halves) if theirs else {}
        sides = [
            Rounding(region, inputs, step, self.reference.weights, self.reference.values, halved)
        ]
        if theirs is not None:
            given = {each: theirs.run.array(each) for each in theirs.inputs}
            halved = rounded_constants(theirs, region, self.halves)
            sides.append(Rounding(theirs, given, step, self.weights, self.run.values, halved))
        return sides

    def _is_tied_shape(self, sides: list[Rounding], found: Array, expected: Array) -> bool:
        """Whether data decides the shape, as in NonZero, and rounding is enough to change it."""
        bases = zip(sides, (found.shape, expected.shape), strict=False)
        return self.tolerance is None and any(s != base for x, base in bases for s in x.shapes())

    def _blamed(self, region: Region) -> Node:
        """The region's last node, less any conversions at its end."""
        node = region.ends[0].node
        while kind_of(node) in _CONVERSIONS and node.inputs[0].node in region.computing:
            node = node.inputs[0].node
        return node

    def _first_misfit(self, region: Region) -> _Finding | None:
        """In a region that has failed, the first value that has not the reference's shape."""
        for value in (v for node in region.computing for v in node.outputs if v in self.misfits):
            own, other = (s.entries[value.name] for s in (self.run.values, self.reference.values))
            if own.shape != other.shape:
                why = _why_misshapen(own, other)
                return _Finding("fault", value.node, value, value.name, None, why)
        return None

    def _first_to_overflow(self, region: Region, inputs: dict[Value, Array]) -> Node | None:
        """The region's first node whose result holds a NaN or +inf. A mask may hold -inf."""
        found: list[Node] = []

        def watch(value: Value, array: Array) -> Array:
            if value.node in region.computing and array.dtype in FLOATS and not found:
                found.extend([value.node] * (not (array < np.inf).all()))
            return array

        region.evaluate(inputs, watch)
        return next(iter(found), None)

    def _check_whole(self, outputs: Sequence[tuple[str, Value, str]]) -> None:
        """No node is at fault alone. But their errors may add up, or lead to a NaN."""
        for value, name in [*self.pairs.items(), *((value, name) for _, value, name in outputs)]:
            drift = self.drifts[value] if value in self.drifts else self._drift(value, name)
            own, expected = self.run.array(value), self.reference.values[name]
            if drift == math.inf and own.shape == expected.shape:
                why = Difference(own, expected, self.has_halves).why_beyond(np.array(np.inf))
                why = f"it is right on the reference's inputs, but on the graph's own, {why}"
                self.findings[None] = _Finding("fault", value.node, value, name, None, why)
                return
        by_chance = 2 * math.hypot(*(each.error or 0 for each in self.findings.values()))
        for _, value, name in outputs if self.tolerance is None else ():
            if self._drift(value, name) <= by_chance:  # independent errors add up like this
                continue
            region, theirs = Region(self.run, [value], ()), self._their_region(name, False)
            own, expected = self.run.array(value), self.reference.values[name]
            if own.shape != expected.shape or _are_random(region, theirs):
                continue
            inputs = {each: self.run.array(each) for each in region.inputs}
            sides = self._roundings(region, inputs, theirs, self.step)
            moves = _moves(sides, [own, expected], margin=2)
            difference = Difference(own, expected, self.has_halves)
            if why := difference.why_unexplained(_floor(sides, own, expected), moves):
                why = (
                    f"no node is wrong alone, but their errors add up to more than rounding: {why}"
                )
                self.findings[None] = _Finding(
                    "fault", self._blamed(region), value, name, None, why
                )
                return

    def _report(self, outputs: Sequence[tuple[str, Value, str]]) -> Comparison:
        run, faults = self.run, self._faults()
        by_node: dict[Node, list[_Finding]] = {}
        for finding in self.findings.values():
            by_node.setdefault(self.added.get(finding.node, finding.node), []).append(finding)
        rows = [
            self._row(node, by_node.get(node, []))
            for node in run.nodes
            if (run.is_computed(node) and node not in self.added) or node in by_node
        ]
        return Comparison(
            rows=rows,
            first_nan=run.first_nan.name if run.first_nan else None,
            outputs={label: self._drift(value, name) for label, value, name in outputs},
            reproducer=self._reproducer(faults[0]) if faults else None,
            _against=self.reference.title,
            _lone_outputs=self.lone_outputs,
        )

    def _row(self, node: Node, findings: list[_Finding]) -> Check:
        if not findings:
            has_run = node in self.run.finished
            return Check(node.name, node.op_name, "unmatched" if has_run else "not checked")
        worst = max(findings, key=lambda each: (each.verdict == "fault", each.error or 0))
        drift = self.drifts.get(worst.value)
        if drift is None and worst.name and self.run.reached(worst.value):
            drift = self._drift(worst.value, worst.name)
        why = worst.why
        if why and self.name_counts[node.name] > 1:
            why += f" Several nodes have this name; this one gives {node.outputs[0].name!r}."
        return Check(node.name, node.op_name, worst.verdict, worst.error, drift, why)

    def _reproducer(self, fault: _Finding) -> Graph:
        """A fault that needs drift to show needs all the nodes before it too."""
        known: Container[Value] = () if fault is self.findings.get(None) else self.pairs
        if fault.name is None:  # it raised in the run, on the graph's own values
            known = {value for value in fault.node.inputs if value.name in self.run.values}
        region = Region(self.run, [fault.value], known)
        read = self._fed if fault.name else self.run.array
        part = region.as_graph({value: read(value) for value in region.inputs})
        if fault.name is not None:
            name = unused_name("expected", part.values)
            part.push(name, part.constant(self.reference.values[fault.name], name))
        elif entry := self.reference.values.entries.get(fault.value.name):  # it has no shape here
            declared = {fault.value.name: Declared(entry.dtype, (None,) * len(entry.shape))}
            signature = part._signature
            part._signature = replace(signature, declared={**signature.declared, **declared})
        return part


def _misreader(region: Region) -> Node | None:
    """The first DequantizeLinear with another scale or zero point than the quantizer before it."""
    for node in region.computing:
        if kind_of(node) != "dequantizelinear" or node.inputs[0].node not in region.computing:
            continue
        maker = node.inputs[0].node
        if (place := SCALE_PLACES.get(kind_of(maker))) is None:
            continue
        for a, b in zip(node.arguments[1:], maker.arguments[place:], strict=False):
            if a and b and region.run.array(a).tobytes() != region.run.array(b).tobytes():
                return node
    return None


def _shows_nothing(inputs: Collection[Array], result: Array) -> bool:
    """Whether it only passes on NaNs, or an empty tensor, as when a detector has found nothing."""
    if not result.size:
        return any(not each.size for each in inputs)
    return has_nan(result) and bool(np.isnan(result).all()) and any(map(has_nan, inputs))


def _why_misshapen(found: Array | Entry, expected: Array | Entry) -> str:
    return f"its result has shape {found.shape} in place of {expected.shape}."


def _are_random(ours: Region, theirs: Region | None) -> bool:
    """A node that is random on one side alone is a fault, like dropout that was left on."""
    return ours.is_random and (theirs is None or theirs.is_random)


def _are_twins(ours: Region, theirs: Region) -> bool:
    """Whether each is one call of the same kernel, on operands of the same shapes and dtypes."""

    def call(region: Region) -> object:
        (node,), run = region.computing, region.run
        return node.op_name, [run.entry(value) for value in node.inputs]

    are_single = len(ours.computing) == len(theirs.computing) == 1
    return are_single and not bodies_of(ours.computing[0]) and call(ours) == call(theirs)


def _floor(sides: Sequence[Rounding], found: Array, expected: Array) -> Tolerance:
    floors = [side.floor(x.dtype) for side in sides for x in (found, expected)]
    return Tolerance(*map(max, zip(*floors, strict=True)))


def _moves(
    sides: Sequence[Rounding], results: Sequence[Array], margin: int = 1
) -> Iterator[Sample]:
    """The two sides round independently."""
    samples = [side.samples(result) for side, result in zip(sides, results, strict=False)]
    for both in zip(*samples, strict=True):
        moves = functools.reduce(np.hypot, (each.moves for each in both))
        yield Sample(margin * moves, any(each.is_rough for each in both))
