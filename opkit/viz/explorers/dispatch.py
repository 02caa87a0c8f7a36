"""The explorer of dispatch: a private copy of an operator, with switches for kernels and keys."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opkit.core.devices import DEVICES, as_device
from opkit.core.errors import ArgumentError
from opkit.core.keys import AUTOCAST_KEYS, BACKEND_BITS, KEY_BITS, KeySet
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.explain import Explanation, explain
from opkit.dispatch.local import local
from opkit.dispatch.lookup import resolve
from opkit.dispatch.nested import on_tensors
from opkit.dispatch.operator import Operator
from opkit.dispatch.sites import Site
from opkit.dispatch.table import ALIAS_KEYS, EXPLICIT, IMPLICIT, Kernel
from opkit.viz.explorers.controls import Choice, Switches
from opkit.viz.explorers.explorer import Scene
from opkit.viz.explorers.routes import draw_route
from opkit.viz.picture import Picture

_USUAL_KERNELS = ("CPU", "CUDA", "Meta", "AutogradCPU", "Autograd", IMPLICIT, EXPLICIT)
_AS_GIVEN = "as given"
_LAYERS = {  # what a thread can switch on and off, from the highest down
    "Autocast": KeySet.of(*AUTOCAST_KEYS),
    **{
        name: KeySet.of(name) for name in ("Autograd", "ADInplaceOrView", "Python", "BackendSelect")
    },
}
_FROM_THE_THREAD = KeySet.of("Python", "BackendSelect")  # no tensor brings these


class _Imagined(Kernel):
    """Stands for a kernel that nobody has written. Above a backend, it passes the call on."""

    @property
    def name(self) -> str:
        return f"a new {self.key} kernel"

    def __repr__(self) -> str:
        return self.name


class _Copy(Operator):
    """It is in no registry, so no real call can reach it."""

    def __init__(self, original: Operator, kernels: Iterable[Kernel]) -> None:
        super().__init__(original.name)
        self.kernels = list(kernels)
        self.declare(original.declaration, dict(original._fallbacks))


class Dispatch(Scene):
    """Nothing runs: the table and the path are worked out by the dispatcher's own functions."""

    def __init__(self, op: Any, /, *args: Any, **kwargs: Any) -> None:
        self.call: tuple[Any, Any] | None = (args, kwargs)
        try:
            op, stack = resolve(op, args, kwargs)
        except ArgumentError:
            if args or kwargs:
                raise
            op, stack, self.call = op if isinstance(op, Operator) else _plainest(op), [], None
        self.real = _Copy(op, op.kernels)
        self.registered = {kernel.key: kernel for kernel in self.real.kernels}
        backends = {tensor.storage.device.key for tensor in tensors_in(stack)}
        offered = {*_USUAL_KERNELS, *self.registered, *backends}
        options = [key for key in (*KEY_BITS, *reversed(ALIAS_KEYS)) if key in offered]
        on = tuple(key for key in options if key in self.registered)
        self.controls = {"kernels": Switches("kernels", on, options=options)}
        self.thread = local.state.included, local.state.allowed
        if self.call is not None:
            self.layers = tuple(name for name in _LAYERS if _is_on(name))
            self.controls["keys"] = Switches("keys", self.layers, options=list(_LAYERS))
            devices = [name for name in DEVICES if name != "cuda"]  # "sim" has the same key
            self.controls["device"] = Choice("device", _AS_GIVEN, options=[_AS_GIVEN, *devices])

    def draw(self) -> Picture:
        op = _Copy(self.real, map(self._kernel, self["kernels"]))
        return draw_route(op.table(), self.real.table(), self._explained(op))

    def _kernel(self, key: str) -> Kernel:
        return self.registered.get(key) or _Imagined(_unwritten, key, True, Site("", 0))

    def _explained(self, op: Operator) -> Explanation | None:
        if self.call is None:
            return None
        args, kwargs = self.call
        if self["device"] != _AS_GIVEN:
            args, kwargs = _on_device(self["device"], op, args, kwargs)
        with self._thread_as_switched():
            return explain(op, *args, **kwargs)

    @contextmanager
    def _thread_as_switched(self) -> Iterator[None]:
        """The keys of the thread that began exploring, but for the switches that have moved."""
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


def _unwritten() -> None:
    """The function of an imagined kernel. Nothing calls it."""


def _plainest(overloads: Any) -> Operator:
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


def _on_device(name: str, op: Operator, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The same call on another device. Its tensors get no memory, since nothing will run."""
    device = as_device(name)
    storages: dict[Storage, Storage] = {}

    def moved(tensor: Tensor) -> Tensor:
        own = storages.setdefault(tensor.storage, Storage(device, None, tensor.storage.nbytes))
        stand_in = Tensor(tensor.descriptor, own, tensor.offset, tensor.dynamism)
        stand_in.bound = tensor.bound
        return stand_in

    args, kwargs = on_tensors(moved, (args, kwargs))
    if not storages and any(a.name == "device" and a.kwarg_only for a in op.schema.arguments):
        kwargs["device"] = name  # a factory
    return args, kwargs
