"""Calls that have been made before. What their descriptors decide is not decided again."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from opkit.core.devices import CPU
from opkit.core.storage import allocate
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.operator import Express
from opkit.dispatch.tracing import note_library, tracers
from opkit.kernels.patterns.definition import Definition, Plan

_MOST = 512  # for each overload


class Fitted(NamedTuple):
    """A kernel that is ready for one set of descriptors, and fills tensors that exist."""

    library: str
    fill: Callable[..., object]
    # What `fill` is called with, by place among the arguments and then the results.
    places: tuple[int, ...]
    in_place: bool = False  # whether a result may be an input, element for element
    make: Callable[[Stack], Tensor] | None = None  # a quicker way to a new result, if there is one

    def operands(self, args: Stack, outs: Sequence[Tensor] = ()) -> list[Any]:
        """A list of tensors is spread out."""
        values = [*args, *outs]
        picked = [values[place] for place in self.places]
        return [item for each in picked for item in (tensors_in(each) or [each])]


class Shortcut:
    """The last step of the long way, kept for the next call with the same descriptors."""

    def __init__(self, fitted: Fitted, plan: Plan, stack: Stack, out: int | None) -> None:
        """The fitted kernel's places, and `out`, are those of an overload's stack."""
        self.library, self.fill, self.in_place = fitted.library, fitted.fill, fitted.in_place
        self.places, self.results, self.out = fitted.places, plan.results, out
        self.uses = 0
        self.express: Express | None = None
        self.routes: object = None  # those of its operator when `express` was made
        self.make = fitted.make if out is None else None
        read = [place for place in fitted.places if place < len(stack)]
        if out in read:
            read.remove(out)  # once: in place, it is an input too
        self.read = [place for place in read if isinstance(stack[place], Tensor)]
        self.read_lists = [place for place in read if isinstance(stack[place], list)]
        is_flat = len(fitted.places) > 1 and not self.read_lists
        self.pick: Any = itemgetter(*fitted.places) if is_flat else fitted.operands

    def run(self, stack: Stack) -> Any:
        """The call's result; or None, with nothing done, if it must go the long way."""
        if tracers:
            note_library(self.library)
        if self.make:
            return self.make(stack)
        if self.out is None:
            results = []
            for descriptor in self.results:
                results.append(Tensor(descriptor, allocate(CPU, descriptor.nbytes), 0, "unbound"))
            self.fill(*self.pick(stack + results))
            return results[0] if len(results) == 1 else tuple(results)
        out = stack[self.out]
        storage = out.storage
        for place in self.read:
            tensor = stack[place]
            if tensor.storage.meets(storage) and not (tensor is out and self.in_place):
                return None
        for place in self.read_lists:
            if any(tensor.storage.meets(storage) for tensor in tensors_in(stack[place])):
                return None
        if not storage.writable:
            return None
        self.fill(*self.pick(stack))
        return out


class Shortcuts:
    """Those of one overload, by kernel library and by everything that a plan depends on."""

    def __init__(self, definition: Definition, names: list[str], written: list[int]) -> None:
        self.known: dict[Hashable, Shortcut | None] = {}
        # Where the stack has the functional arguments. An `out` schema may lack some.
        arguments = [names.index(name) if name in names else None for name in definition.names]
        new = range(len(names), len(names) + len(definition.schema.returns))
        self._places = [*arguments, *(written or new)]
        self._written = written
        self.any_value: Any = {arguments[place] for place in definition.any_value}

    def add(self, key: Hashable, fitted: Fitted | None, plan: Plan, stack: Stack) -> None:
        if len(self.known) >= _MOST:
            self.known.clear()
        shortcut = None
        # Several `out` tensors would have to be checked against one another too.
        if fitted is not None and len(self._written) <= 1:
            places: Any = tuple([self._places[place] for place in fitted.places])
            if None not in places:
                out = self._written[0] if self._written else None
                shortcut = Shortcut(fitted._replace(places=places), plan, stack, out)
        self.known[key] = shortcut
