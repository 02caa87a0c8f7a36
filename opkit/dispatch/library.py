"""Libraries: registrations that belong together and are undone together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn, Self

from opkit.core.devices import DEVICES, Device, HostMemory, Memory
from opkit.core.errors import (
    ArgumentError,
    InvalidValueError,
    OpkitError,
    RegistrationError,
    did_you_mean,
)
from opkit.core.keys import AUTOGRAD_KEYS, KEY_BITS, KeySet
from opkit.dispatch import registry, sites
from opkit.dispatch.annotations import infer_schema, signature_of
from opkit.dispatch.binding import Binder, Stack
from opkit.dispatch.definition import Definition, Tag
from opkit.dispatch.operator import BoxedKernel, Declaration, Operator, refusal
from opkit.dispatch.parser import parse_name, parse_schema
from opkit.dispatch.schema import Schema
from opkit.dispatch.table import ALIAS_KEYS, IMPLICIT, Kernel, fallthrough

_open: dict[tuple[str, str | None], "Library"] = {}
# Called with each operator that is derived from a definition. Autograd adds its kernels so.
listeners: list[Callable[["Library", Operator], None]] = []


class Registration:
    """One thing that a library registered."""

    def __init__(self, what: str, undo: registry.Undo) -> None:
        self._what = what
        self._undo: registry.Undo | None = undo
        self._thread = threading.get_ident()

    def remove(self) -> None:
        """Undo just this, whatever came later. The newest kernel that is left takes over."""
        with registry.lock:
            undo, self._undo = self._undo, None
            if undo is not None:
                undo()

    def __repr__(self) -> str:
        return f"<{'registered' if self._undo else 'removed'}: {self._what}>"


class Library:
    """Registers operators and kernels in one namespace, until it is closed.

    Opening the same namespace and name again closes the earlier library, so a cell can be run
    twice. Libraries with different names live side by side.
    """

    _is_builtin = False

    def __init__(self, namespace: str, name: str | None = None) -> None:
        if not (isinstance(namespace, str) and namespace.isascii() and namespace.isidentifier()):
            raise InvalidValueError(f"a namespace is an identifier like 'demo', not {namespace!r}.")
        if not isinstance(name, str | None):
            raise ArgumentError(f"a library's name is a str or None, found {type(name).__name__}.")
        self.namespace = namespace
        self.name = name
        self._registrations: list[Registration] = []
        self._closed = False
        self._open()

    def _open(self) -> None:
        registry.load(self.namespace)  # first, so that an override is newer than the built-in
        with registry.lock:
            if earlier := _open.get((self.namespace, self.name)):
                earlier.close()
            _open[self.namespace, self.name] = self

    def define(self, schema: str | Schema) -> Operator:
        """Declare an operator, such as "scale(Tensor x, float k=2.) -> Tensor"."""
        return self._define(schema if isinstance(schema, Schema) else parse_schema(schema))

    def impl(
        self, name: str, kernel: Callable[..., Any], key: str | None = None, *, boxed: bool = False
    ) -> Registration:
        """Register a kernel under `key`, or with no key as the catch-all.

        A plain kernel is called with every argument of the schema, defaults filled in. A boxed
        one is called as `kernel(op, keys, stack)`. Both return what the operator returns.
        """
        return self._impl(name, kernel, IMPLICIT if key is None else key, boxed)

    def _impl(
        self, name: str, kernel: Callable[..., Any], key: str, boxed: bool, is_derived: bool = False
    ) -> Registration:
        full_name = self._qualified(parse_name(name))
        try:
            record = _kernel(kernel, key, boxed, ALIAS_KEYS)
        except OpkitError as error:
            raise error.within(full_name) from None
        record = replace(record, is_builtin=self._is_builtin, is_derived=is_derived)
        with self._changing():
            undo = registry.add_kernel(full_name, record)
            return self._keep(f"{full_name} on {record.key}", undo)

    def op(self, schema: str, kernel: Callable[..., Any]) -> Operator:
        """Define an operator with a catch-all kernel. A bare name infers the schema from it."""
        _check_callable(kernel)
        is_bare = isinstance(schema, str) and "(" not in schema
        with self.all_or_nothing():
            op = self.define(infer_schema(parse_name(schema), kernel) if is_bare else schema)
            self.impl(op.name, kernel)
        return op

    def fallback(self, kernel: Callable[..., Any], key: str) -> Registration:
        """Register a boxed kernel for every operator, in any namespace, that has none on `key`."""
        record = _kernel(kernel, key, True, ())
        with self._changing():
            return self._keep(f"the fallback of {key}", registry.add_fallback(record))

    def device(
        self, name: str, key: str = "PrivateUse1", memory: Memory | None = None
    ) -> Registration:
        """Add a device whose tensors dispatch to `key`. By default its memory is the host's.

        `memory` has `allocate(nbytes)`, which gives a buffer of any type, and `read(buffer)` and
        `write(buffer, data)`, which copy its bytes to and from a flat uint8 array.
        """
        if not (isinstance(name, str) and name.isidentifier()):
            raise InvalidValueError(f"a device's name is an identifier like 'npu', not {name!r}.")
        if key not in ("PrivateUse1", "FPGA", "CUDA"):
            raise InvalidValueError(f"a device's key is PrivateUse1, FPGA or CUDA, found {key!r}.")
        for method in () if memory is None else ("allocate", "read", "write"):
            if not callable(getattr(memory, method, None)):
                raise ArgumentError(
                    f"a device's memory needs allocate, read and write; {type(memory).__name__} "
                    f"has no method {method!r}."
                )

        def undo() -> None:
            del DEVICES[name]

        with self._changing():
            if name in DEVICES:
                raise RegistrationError(f"there is a device {name!r} already; choose another name.")
            DEVICES[name] = Device(name, key, HostMemory() if memory is None else memory)
            return self._keep(f"device {name!r}", undo)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, undo what it registered here."""
        start, thread = len(self._registrations), threading.get_ident()
        try:
            yield  # without the lock, since the block may import
        except BaseException:
            for registration in reversed(self._registrations[start:]):
                if registration._thread == thread:
                    registration.remove()
            raise

    def close(self) -> None:
        """Undo every registration."""
        with registry.lock:
            while self._registrations:
                self._registrations.pop().remove()
            self._closed = True
            if _open.get((self.namespace, self.name)) is self:
                del _open[self.namespace, self.name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Library({self.namespace!r}{'' if self.name is None else f', {self.name!r}'})"

    def _define(
        self, schema: Schema, definition: Definition | None = None, numbers_as_tensors: bool = False
    ) -> Operator:
        binder = Binder(replace(schema, name=self._qualified(schema.name)), numbers_as_tensors)
        site = definition.site if definition else sites.caller(__package__)
        tags = definition.tags if definition else frozenset()
        if self._is_builtin and not tags & {Tag.nondeterministic_seeded, Tag.uninitialized}:
            tags |= {Tag.pure}  # opkit can vouch for its own code, and for no one else's
        if schema.is_mutable or Tag.maybe_aliasing_or_mutating in tags:
            tags -= {Tag.pure}
        with self._changing():
            op, undo = registry.define(Declaration(binder, site, definition, tags))
            self._keep(op.name, undo)
        return op

    def _keep(self, what: str, undo: registry.Undo) -> Registration:
        self._registrations.append(Registration(what, undo))
        return self._registrations[-1]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with registry.lock:
            if self._closed:
                raise RegistrationError(
                    f"{self!r} was closed, or replaced by opening it again.\nOpen a new one."
                )
            yield

    def _qualified(self, name: str) -> str:
        namespace, _, bare = name.rpartition("::")
        if namespace not in ("", self.namespace):
            raise RegistrationError(
                f"{name} is outside the namespace of {self!r}.\nUse ok.Library({namespace!r})."
            )
        return f"{self.namespace}::{bare}"


class BuiltinLibrary(Library):
    """opkit's own registrations. It has no name to be opened again by, so nothing erases them."""

    _is_builtin = True

    def _open(self) -> None:
        _builtin.append(self)


_builtin: list[Library] = []  # the registry holds operators only as long as a library does


def derive(
    library: Library, schema: Schema, definition: Definition, numbers_as_tensors: bool = False
) -> Operator:
    """For the patterns: declare one overload of a definition, and tell the listeners."""
    with library.all_or_nothing():
        op = library._define(schema, definition, numbers_as_tensors)
        for listener in listeners:
            listener(library, op)
    return op


def impl_derived(library: Library, op: Operator, kernel: BoxedKernel, key: str = IMPLICIT) -> None:
    """For the patterns and autograd: register a boxed kernel that comes from a definition."""
    library._impl(op.name, kernel, key, True, is_derived=True)


def attach(library: Library, what: str, add: Callable[[], registry.Undo]) -> Registration:
    """For the layers above: `add` registers something of theirs, and returns what undoes that."""
    with library._changing():
        return library._keep(what, add())


def _check_callable(kernel: object) -> None:
    if not callable(kernel):
        raise ArgumentError(f"a kernel must be callable, found {type(kernel).__name__}.")


def _key_hint(key: object, keys: tuple[str, ...]) -> str:
    if key == "Autograd":
        return f" Name one of {', '.join(AUTOGRAD_KEYS)}."
    if isinstance(key, str) and key in DEVICES and key != DEVICES[key].key.lower():
        return f" That is a device, whose key is {DEVICES[key].key!r}."
    return did_you_mean(key, keys)


def _kernel(
    function: Callable[..., Any], key: str, boxed: bool, aliases: tuple[str, ...]
) -> Kernel:
    _check_callable(function)
    keys = (*(name for name in KEY_BITS if name != "Undefined"), *aliases)
    if not isinstance(key, str) or key not in keys:
        raise InvalidValueError(
            f"cannot register under key {key!r}.{_key_hint(key, keys)}\n"
            f"The keys are {', '.join(keys)}."
        )
    # A derived kernel is found where its definition is written, not in the code that derives it.
    site = getattr(getattr(function, "__self__", None), "site", None)
    if not isinstance(site, sites.Site):
        site = sites.site_of(function) or sites.caller(__package__)
    is_plain = not boxed and function is not fallthrough
    return Kernel(function, key, boxed, site, signature_of(function) if is_plain else None)


def missing_meta_kernel(op: Operator, keys: KeySet, stack: Stack) -> NoReturn:
    raise refusal(op, op.table()["Meta"], keys)


# The fallbacks that a dispatcher starts with. Autograd's and Python's are in transforms.
builtin = BuiltinLibrary("_")
builtin.fallback(missing_meta_kernel, "Meta")
# Every call carries these keys, or does under autocast, but few operators have a use for them.
for _key in ("BackendSelect", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"):
    builtin.fallback(fallthrough, _key)
