"""Formulas: every integer that a program works out from its inputs' sizes.

A program that serves all sizes has expressions for its lengths, its guards, its arena's offsets and
its launches' parameters. Here they are one list of small steps, in which whatever they have in
common stands once. A call with new sizes runs through that list, and that is all it does anew.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Condition, Dim, SymDim, formula
from opkit.core.locks import new_lock


class Register(NamedTuple):
    """The result of the step at this place in the list."""

    place: int


Term: TypeAlias = int | Register
# A number, a symbol's name, or a function with the getter of its operands from earlier results.
_Step: TypeAlias = int | str | tuple[Callable[..., int], Callable[[list[int]], Sequence[int]]]


class Formulas:
    """The list only grows, so the results for some sizes can always be continued."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._registers: dict[Hashable, Register] = {}
        self._lock = new_lock()

    def term(self, item: Dim | Condition | Register) -> Term:
        """A number as it is, or the register of an expression."""
        if not isinstance(item, SymDim | Condition):
            return item
        if (register := self._registers.get(item.expr)) is None:
            step = formula(item)
            if isinstance(step, str):
                return self._add(item.expr, step)
            return self._call(item.expr, step[0], [*map(self.term, step[1])])
        return register

    def add(self, a: Term, b: Term) -> Term:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return b if a == 0 else self._call(("+", a, b), operator.add, [a, b])

    def maximum(self, terms: Iterable[Term]) -> Term:
        """Of sizes, so 0 if there are none."""
        distinct = set(terms)
        registers = sorted(each for each in distinct if isinstance(each, Register))
        largest = max((each for each in distinct if isinstance(each, int)), default=0)
        operands: list[Term] = [*registers, largest] if largest or not registers else [*registers]
        return operands[0] if len(operands) == 1 else self._call(("max", *operands), max, operands)

    def _call(self, key: Hashable, function: Callable[..., int], operands: list[Term]) -> Register:
        places = [self.register(each).place for each in operands]
        only = slice(places[0], places[0] + 1)  # of one place, itemgetter would give no sequence
        getter = operator.itemgetter(*places) if places[1:] else operator.itemgetter(only)
        return self._add(key, (function, getter))

    def register(self, term: Term) -> Register:
        """A register for a number too."""
        return term if isinstance(term, Register) else self._add(("number", term), term)

    def _add(self, key: Hashable, step: _Step) -> Register:
        with self._lock:
            if key not in self._registers:
                self._steps.append(step)
                self._registers[key] = Register(len(self._steps) - 1)
            return self._registers[key]

    def evaluate(self, sizes: Mapping[str, int], known: Sequence[int] = ()) -> list[int]:
        """The result of each step. `known` has those of the first ones."""
        results = [*known]
        for step in self._steps[len(results) :]:
            if isinstance(step, tuple):
                results.append(step[0](*step[1](results)))
            else:
                results.append(sizes[step] if isinstance(step, str) else step)
        return results


class Evaluation:
    """The formulas at one set of sizes."""

    def __init__(self, formulas: Formulas, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._formulas = formulas
        self._results: list[int] = []
        self._descriptors: dict[TensorDescriptor, TensorDescriptor] = {}

    def results(self) -> list[int]:
        """The value of each register."""
        self._results = self._formulas.evaluate(self.sizes, self._results)
        return self._results

    def number(self, item: Dim | Condition | Register) -> int:
        term = self._formulas.term(item)
        if isinstance(term, int):
            return term
        results = self._results
        return (results if term.place < len(results) else self.results())[term.place]

    def descriptor(self, symbolic: TensorDescriptor) -> TensorDescriptor:
        if not symbolic.is_symbolic:
            return symbolic
        if (found := self._descriptors.get(symbolic)) is None:
            lens, strides = (
                [*map(self.number, dims)] for dims in (symbolic.lens, symbolic.strides)
            )
            found = TensorDescriptor(symbolic.dtype, lens, strides=strides)
            self._descriptors[symbolic] = found
        return found
