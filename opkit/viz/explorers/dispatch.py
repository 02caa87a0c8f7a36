"""The explorer of dispatch: a private copy of an operator, with switches for kernels and keys."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from opkit.core.devices import DEVICES, as_device
from opkit.core.errors import ArgumentError
from opkit.core.keys import AUTOCAST_KEYS, BACKEND_BITS, KEY_BITS, KeySet
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.explain import Explanation, explain
from opkit.dispatch.local import local
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.nested import on_tensors
from opkit.dispatch.operator import Operator
from opkit.dispatch.sites import Site
from opkit.dispatch.table import ALIAS_KEYS, EXPLICIT, IMPLICIT, Entry, Kernel, Table
from opkit.viz import style
from opkit.viz.canvas import Canvas, chip, shorten
from opkit.viz.dispatch import row_look
from opkit.viz.explorers.controls import Choice, Switches
from opkit.viz.explorers.explorer import Scene
from opkit.viz.picture import Picture

_Call: TypeAlias = tuple[tuple[object, ...], dict[str, object]]  # args and kwargs

_USUAL_KERNELS = ("CPU", "CUDA", "Meta", "AutogradCPU", "Autograd", IMPLICIT, EXPLICIT)
_AS_GIVEN = "as given"
_LAYERS = {  # what a thread can switch on and off, from the highest down
    "Autocast": KeySet.of(*AUTOCAST_KEYS),
    **{
        name: KeySet.of(name) for name in ("Autograd", "ADInplaceOrView", "Python", "BackendSelect")
    },
}
_FROM_THE_THREAD = KeySet.of("Python", "BackendSelect")  # no tensor brings these

_ROW, _SMALL = 19.0, 8.0
_KEYS, _SOURCES, _CALL = 10.0, 136.0, 300.0  # where each column starts
_RARE = ("PrivateUse1", "FPGA", "Other")  # such rows are shown only when they matter


class _StubKernel(Kernel):
    """Stands for a kernel that nobody has written. Above a backend, it passes the call on."""

    @property
    def name(self) -> str:
        return f"a new {self.key} kernel"

    def __repr__(self) -> str:
        return self.name


class _OperatorCopy(Operator):
    """A copy that is in no registry, so that no real call can reach it."""

    def __init__(self, original: Operator, kernels: Iterable[Kernel]) -> None:
        super().__init__(original.name)
        self.kernels = list(kernels)
        self.declare(original.declaration, dict(original._fallbacks))


class DispatchScene(Scene):
    """Nothing runs: the table and the path are worked out by the dispatcher's own functions."""

    def __init__(self, op: Operator | Overloads, /, *args: object, **kwargs: object) -> None:
        self.call: _Call | None = (args, kwargs)
        try:
            op, stack = resolve(op, args, kwargs)
        except ArgumentError:
            if args or kwargs:
                raise
            op, stack, self.call = (
                op if isinstance(op, Operator) else _default_overload(op),
                [],
                None,
            )
        self.real = _OperatorCopy(op, op.kernels)
        self.registered = {kernel.key: kernel for kernel in self.real.kernels}
        backends = {tensor.storage.device.key for tensor in tensors_in(stack)}
        offered = {*_USUAL_KERNELS, *self.registered, *backends}
        options = [key for key in (*KEY_BITS, *reversed(ALIAS_KEYS)) if key in offered]
        on = tuple(key for key in options if key in self.registered)
        self.controls = {"kernels": Switches("kernels", on, options=options, prefix="on ")}
        self.thread = local.state.included, local.state.allowed
        if self.call is not None:
            self.layers = tuple(name for name in _LAYERS if _is_on(name))
            self.controls["keys"] = Switches("keys", self.layers, options=[*_LAYERS], prefix="use ")
            devices = [name for name in DEVICES if name != "cuda"]  # "sim" has the same key
            self.controls["device"] = Choice("device", _AS_GIVEN, options=[_AS_GIVEN, *devices])

    def draw(self) -> Picture:
        op = _OperatorCopy(self.real, map(self._kernel, self["kernels"]))
        return _draw_table_and_path(op.table(), self.real.table(), self._explained(op))

    def _kernel(self, key: str) -> Kernel:
        return self.registered.get(key) or _StubKernel(_never_called, key, True, Site("", 0))

    def _explained(self, op: Operator) -> Explanation | None:
        if self.call is None:
            return None
        args, kwargs = self.call
        if self["device"] != _AS_GIVEN:
            args, kwargs = _on_device(self["device"], op, self.call)
        with self._thread_as_switched():
            return explain(op, *args, **kwargs)

    @contextmanager
    def _thread_as_switched(self) -> Iterator[None]:
        """Set the thread-local keys that `explore` was called with, as the switches change them."""
        state, (included, allowed) = local.state, self.thread
        for name in set(self["keys"]).symmetric_difference(self.layers):
            bits = _LAYERS[name] & ~BACKEND_BITS
            if name in self["keys"]:
                included, allowed = included | bits & _FROM_THE_THREAD, allowed | bits
            else:
                allowed &= ~bits
        before = state.included, state.allowed
        state.included, state.allowed = included, allowed
        try:
            yield
        finally:
            state.included, state.allowed = before


def _never_called() -> None:
    """The function of a stub kernel."""


def _default_overload(overloads: Overloads) -> Operator:
    names = dir(overloads)
    if "default" not in names and len(names) != 1:
        raise ArgumentError(
            f"{overloads.__name__} has the overloads {', '.join(names)}.\n"
            "Name one, or give the arguments of a call."
        )
    op: Operator = getattr(overloads, "default" if "default" in names else names[0])
    return op


def _is_on(name: str) -> bool:
    bits, state = _LAYERS[name] & ~BACKEND_BITS, local.state
    return bool(bits & state.allowed & (state.included | ~_FROM_THE_THREAD))


def _on_device(name: str, op: Operator, call: _Call) -> _Call:
    """The same call on another device. Its tensors get no memory, since nothing will run."""
    device = as_device(name)
    storages: dict[Storage, Storage] = {}

    def moved(tensor: Tensor) -> Tensor:
        own = storages.setdefault(tensor.storage, Storage(device, None, tensor.storage.nbytes))
        fake = Tensor(tensor.descriptor, own, tensor.offset, tensor.dynamism)
        fake.bound = tensor.bound
        return fake

    args, kwargs = on_tensors(moved, call)
    if not storages and any(a.name == "device" and a.kwarg_only for a in op.schema.arguments):
        kwargs["device"] = name  # a factory
    return args, kwargs


def _draw_table_and_path(table: Table, real: Table, call: Explanation | None) -> Picture:
    """The table beside the call's path through it. Rows that differ from `real` are starred."""
    outcomes = _outcomes(call) if call else {}
    own = {key for each in (table, real) for key in each if each[key].source == key}
    keys = [key for key in table if key in outcomes or key in own or not key.endswith(_RARE)]
    title = shorten(f"{call.op}({call.call})" if call else table.name, 100)
    canvas, lines = Canvas(), [title]
    canvas.text(0, 0, title, bold=True)
    headings = {_KEYS: "key, highest first", _SOURCES: "the table: what serves it"}
    for x, heading in (headings | ({_CALL: "this call"} if call else {})).items():
        canvas.text(x, 20, heading, size=_SMALL, colour=style.MUTED)
    heights = {key: 37 + _ROW * row for row, key in enumerate(keys)}
    starred = [key for key in keys if _source(table[key]) != _source(real[key])]
    for key, y in heights.items():
        star, source = "*" * (key in starred), _source(table[key])
        canvas.text(0, y, star, bold=True, colour=style.ORANGE)
        chip(canvas, _KEYS, y, _SOURCES - _KEYS - 8, key, row_look(table[key]))
        ink = style.ORANGE if star else style.INK if table[key].kernel else style.MUTED
        canvas.text(_SOURCES, y, source, size=_SMALL, colour=ink, bold=bool(star))
        lines.append(f"{star:1} {key:19} {source:26} {outcomes.get(key, '')}".rstrip())
    notes = ["* differs from the real table, which is untouched"] * bool(starred)
    if call:
        _draw_path(canvas, call, outcomes, heights)
        notes += [f"{n}. {entry.key}: {entry.why}" for n, entry in enumerate(call.path, 1)]
        notes += [f"library: {call.library} ({call.library_why})"] * bool(call.library)
        notes += [f"dtype: {call.dtype_why}"] * bool(call.dtype_why)
    for place, note in enumerate(notes):
        canvas.paragraph(note, gap=1 if place else 8)
    if call and call.error:
        notes.append(f"refused: {call.error}")
        canvas.paragraph(notes[-1], colour=style.ORANGE)
    return canvas.picture("\n".join(lines + notes))


def _source(entry: Entry) -> str:
    if entry.kernel is None:
        return "nothing" if entry.rule == "missing" else entry.rule
    if entry.is_fallthrough:
        return "a fallthrough"
    if entry.source == "fallback":
        return "the key's fallback"
    return "its own kernel" if entry.source == entry.key else str(entry.source)


def _outcomes(call: Explanation) -> dict[str, str]:
    """What becomes of each key that the call has."""
    outcomes = {key: "not reached" for keys in call.brought.values() for key in keys}
    for key, why in call.masked.items():
        outcomes[key] = "skipped" if "fallthrough" in why else why.partition(",")[0]
    for number, entry in enumerate(call.path, 1):
        name = entry.kernel and not entry.is_fallthrough and shorten(entry.kernel.name, 38)
        outcomes[entry.key] = f"{number}. runs {name}" if name else f"{number}. the call fails here"
    return outcomes


def _draw_path(
    canvas: Canvas, call: Explanation, outcomes: dict[str, str], heights: dict[str, float]
) -> None:
    steps = [entry.key for entry in call.path]
    for key, outcome in outcomes.items():
        if key in steps:
            look = "fails" if call.error and key == steps[-1] else "runs"
            chip(
                canvas, _CALL, heights[key], 12 + len(outcome) * 9 * style.CHARACTER, outcome, look
            )
        else:
            canvas.text(_CALL + 6, heights[key], outcome, size=_SMALL, colour=style.MUTED)
    for above, below in itertools.pairwise(steps):
        start, end = heights[above] + 3, heights[below] - 3
        route = [(_CALL, start), (_CALL - 14, start), (_CALL - 14, end), (_CALL, end)]
        canvas.line(route, colour=style.BLUE, weight=1.3, arrow=True)
