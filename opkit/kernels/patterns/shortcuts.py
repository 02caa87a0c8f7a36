"""Calls that have been made before. What their descriptors decide is not decided again."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from opkit.core.devices import CPU
from opkit.core.storage import allocate
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack, tensors_in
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

    def operands(self, args: Stack, outs: Sequence[Tensor] = ()) -> list[Any]:
        """A list of tensors is spread out."""
        values = [*args, *outs]
        picked = [values[place] for place in self.places]
        return [item for each in picked for item in (tensors_in(each) or [each])]


class Places(NamedTuple):
    """Where an overload's stack has the functional arguments, and the tensors that it writes."""

    arguments: list[int]
    written: tuple[int, ...]


class Shortcut:
    """The last step of the long way, kept for the next call with the same descriptors."""

    def __init__(self, fitted: Fitted, plan: Plan, stack: Stack, places: Places) -> None:
        self.library, self.fill, self.in_place = fitted.library, fitted.fill, fitted.in_place
        self.results, self.written = plan.results, places.written
        count = len(places.arguments)
        outs = places.written or range(len(stack), len(stack) + len(plan.results))
        picked = tuple([[*places.arguments, *outs][place] for place in fitted.places])
        asked = [places.arguments[place] for place in fitted.places if place < count]
        self.read = [place for place in asked if isinstance(stack[place], Tensor)]
        self.read_lists = [place for place in asked if isinstance(stack[place], list)]
        self.pick: Callable[[Stack], Any] = itemgetter(*picked)
        if self.read_lists or len(picked) == 1:
            self.pick = fitted._replace(places=picked).operands

    def run(self, stack: Stack) -> Any:
        """The call's result; or None, with nothing done, if it must go the long way."""
        for place in self.written:
            if not self._can_write(stack[place], stack):
                return None
        if tracers:
            note_library(self.library)
        if self.written:
            self.fill(*self.pick(stack))
            return stack[self.written[0]]
        results = []
        for descriptor in self.results:
            results.append(Tensor(descriptor, allocate(CPU, descriptor.nbytes), 0, "unbound"))
        self.fill(*self.pick(stack + results))
        return results[0] if len(results) == 1 else tuple(results)

    def _can_write(self, out: Tensor, stack: Stack) -> bool:
        """Whether it is writable, and its storage lies apart from that of all that is read."""
        storage: Any = out.storage
        start = storage.host_address
        end = start + storage.nbytes
        read = map(stack.__getitem__, self.read)
        if self.read_lists:
            read = [*read, *tensors_in([stack[place] for place in self.read_lists])]
        for tensor in read:
            other = tensor.storage
            overlaps = other.host_address < end and start < other.host_address + other.nbytes
            if overlaps and not (tensor is out and self.in_place):
                return False
        return storage.writable


class Shortcuts:
    """Those of one overload, by kernel library and by everything that a plan depends on."""

    def __init__(self, definition: Definition, names: list[str], written: Sequence[int]) -> None:
        self.known: dict[Hashable, Shortcut | None] = {}
        # An `out` schema may lack an argument of the functional one.
        arguments = [names.index(name) if name in names else -1 for name in definition.names]
        self.places = Places(arguments, tuple(written))
        self.any_value = {arguments[place] for place in definition.any_value}

    def add(self, key: Hashable, fitted: Fitted | None, plan: Plan, stack: Stack) -> None:
        if len(self.known) >= _MOST:
            self.known.clear()
        lacking = {place for place, own in enumerate(self.places.arguments) if own < 0}
        # Several `out` tensors would have to be checked against one another too.
        if fitted is None or lacking & set(fitted.places) or len(self.places.written) > 1:
            self.known[key] = None
        else:
            self.known[key] = Shortcut(fitted, plan, stack, self.places)
